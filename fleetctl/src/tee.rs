//! Passes a job's output on, and copies it for reading.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::Weak;

use fleet_agent::Stream;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};
use tokio::sync::mpsc;

/// A job that had a terminal still has one, or it would buffer its output and drop its progress bars.
fn terminal_like(real: &File) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    let mut modes = tcgetattr(real)?;
    modes.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&theirs, OptionalActions::Now, &modes)
        .and(tcsetwinsize(&theirs, tcgetwinsize(real)?))?;
    Ok((ours, theirs))
}

type Copies = mpsc::Sender<(Stream, Vec<u8>)>;

/// Its two files live for as long as the job's end is open.
pub struct Tee(Weak<(File, File)>);

impl Tee {
    /// A process that the job left running still needs a reader once this one has gone.
    pub fn hand_over(self) {
        let relay = |ends: Arc<(File, File)>| {
            Command::new("cat")
                .stdin(ends.0.try_clone()?)
                .stdout(ends.1.try_clone()?)
                .stderr(File::create("/dev/null")?)
                .spawn()
        };
        self.0.upgrade().map(relay);
    }
}

/// With the job's standard output and error. Where those are one file they stay one, and keep their order.
pub fn both(copies: Copies) -> io::Result<(Vec<Tee>, [OwnedFd; 2])> {
    let [out, err] = [
        io::stdout().as_fd().try_clone_to_owned()?,
        io::stderr().as_fd().try_clone_to_owned()?,
    ]
    .map(File::from);
    let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino()));
    let are_one = identity(&out)? == identity(&err)?;
    let (first, stdout) = start(out, Stream::Out, copies.clone())?;
    if are_one {
        return Ok((vec![first], [stdout.try_clone()?, stdout]));
    }
    start(err, Stream::Err, copies).map(|(second, stderr)| (vec![first, second], [stdout, stderr]))
}

/// When `to` closes, the job finds its own end closed, as it would with nothing between.
fn start(to: File, stream: Stream, copies: Copies) -> io::Result<(Tee, OwnedFd)> {
    let pipe = || io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()));
    let (ours, theirs) = if to.is_terminal() {
        terminal_like(&to).or_else(|_| pipe())
    } else {
        pipe()
    }?;
    let ends = Arc::new((File::from(ours), to));
    let tee = Tee(Arc::downgrade(&ends));
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(bytes @ 1..) = (&ends.0).read(&mut buffer) {
            let passed_on = (&ends.1).write_all(&buffer[..bytes]);
            copies.blocking_send((stream, buffer[..bytes].into())).ok();
            if passed_on.is_err() {
                break;
            }
        }
        drop(ends);
    })?;
    Ok((tee, theirs))
}
