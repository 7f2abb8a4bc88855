//! A two-way pipe between a process and its child.
//!
//! It is a socket on the child's stdin. Stdout would not do, because libraries print there.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use tokio::process::Child;

/// The parent's end. Use it only through `AsyncRead` and `AsyncWrite`.
pub type PipeToChild = tokio::net::UnixStream;

/// Starts a child with a pipe to it, which the child opens with [`PipeToParent::open`].
/// It must be called within a Tokio runtime.
pub fn spawn_with_pipe(mut command: Command) -> io::Result<(Child, PipeToChild)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let pipe = PipeToChild::from_std(ours)?;
    // The command holds a copy of the child's end. It goes with the command, or the child's exit
    // would not close the pipe.
    command.stdin(OwnedFd::from(theirs));
    let child = tokio::process::Command::from(command).spawn()?;
    Ok((child, pipe))
}

/// The child's end, whose reads and writes block.
pub struct PipeToParent(UnixStream);

impl PipeToParent {
    /// Opens the pipe that this process was started with. It fails if there is none.
    pub fn open() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        // Only a socket has an address.
        socket.local_addr()?;
        Ok(Self(socket))
    }

    /// A second handle to the same pipe, for another thread.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Makes a read fail if nothing arrives for this long.
    pub fn set_read_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(timeout))
    }
}

impl Read for PipeToParent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for PipeToParent {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
