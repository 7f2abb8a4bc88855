//! Sockets that have a path, and so can be reached only from this machine.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use tokio::io::{AsyncRead, AsyncWrite};

const BUFFER_BYTES: usize = 16 << 10;

/// Connects to the socket at `path`.
pub async fn connect(path: &Path) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
    tokio::net::UnixStream::connect(path).await
}

/// Whether some process accepts connections at `path`.
pub fn is_listening(path: &Path) -> bool {
    UnixStream::connect(path).is_ok()
}

/// Listens at `path`, and joins the first connection to this process's standard input and output.
///
/// It writes `greeting` to standard output, and then returns while other threads do the copying.
/// They call `on_close` when either direction ends, so it may be called twice.
pub fn bridge_to_stdio(
    path: &Path,
    greeting: &[u8],
    on_close: impl Fn() + Send + Sync + 'static,
) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    // Rust's own handle would hold bytes back until the end of a line.
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    stdout.write_all(greeting)?;
    let on_close = Arc::new(on_close);
    thread::Builder::new().spawn(move || {
        bridge(&listener, stdout, on_close.clone()).ok();
        on_close();
    })?;
    Ok(())
}

fn bridge(
    listener: &UnixListener,
    stdout: File,
    on_stdin_closed: Arc<impl Fn() + Send + Sync + 'static>,
) -> io::Result<()> {
    let (from_socket, _address) = listener.accept()?;
    let to_socket = from_socket.try_clone()?;
    thread::Builder::new().spawn(move || {
        copy(io::stdin(), to_socket).ok();
        on_stdin_closed();
    })?;
    copy(from_socket, stdout)
}

/// Copies with plain reads and writes. `io::copy` may splice, which holds a pipe's lock while it
/// waits.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = [0; BUFFER_BYTES];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => to.write_all(&buffer[..length])?,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
