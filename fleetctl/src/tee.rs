//! Passes one of a job's output streams on, and copies it for reading.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use fleet_agent::Stream;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};
use tokio::sync::mpsc;

/// A job that had a terminal still has one, or it would buffer its output and drop its progress bars.
fn terminal_like(real: &File) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let (theirs, mut modes) = (ioctl_tiocgptpeer(&ours, flags)?, tcgetattr(real)?);
    modes.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&theirs, OptionalActions::Now, &modes).and(tcsetwinsize(&theirs, tcgetwinsize(real)?))?;
    Ok((ours, theirs))
}

/// Returns the job's end. When `to` closes, the job finds its own end closed, as it would with nothing between.
pub fn start(to: impl AsFd, stream: Stream, copies: mpsc::Sender<(Stream, Vec<u8>)>) -> io::Result<OwnedFd> {
    let mut to = File::from(to.as_fd().try_clone_to_owned()?);
    let pipe = || io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()));
    let (ours, theirs) = if to.is_terminal() { terminal_like(&to).or_else(|_| pipe()) } else { pipe() }?;
    std::thread::Builder::new().spawn(move || {
        let (mut from, mut buffer) = (File::from(ours), vec![0; 64 << 10]);
        while let Ok(bytes @ 1..) = from.read(&mut buffer) {
            let passed_on = to.write_all(&buffer[..bytes]);
            copies.blocking_send((stream, buffer[..bytes].into())).ok();
            if passed_on.is_err() {
                return;
            }
        }
    })?;
    Ok(theirs)
}
