//! Passes a child's output on to this process's own, and hands over a copy of it on the way.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

const BUFFER_BYTES: usize = 64 << 10;

/// The threads that copy one child's output.
pub struct Tee {
    /// Each is alive for as long as its thread is copying.
    routes: Vec<Weak<Route>>,
}

/// What the child must be given as its output.
pub struct ChildStreams {
    /// Its standard output.
    pub stdout: Stdio,
    /// Its standard error.
    pub stderr: Stdio,
}

/// The way of one stream through this process.
struct Route {
    from_child: File,
    destination: File,
}

/// The two ends of a pipe or a pseudo-terminal.
struct Ends {
    ours: OwnedFd,
    childs: OwnedFd,
}

impl Tee {
    /// Starts copying. Each function is called on another thread with each piece of its stream, and
    /// is dropped at the stream's end.
    ///
    /// If this process's standard output and error are one file, the child's are one stream too, so
    /// that its lines keep their order. Then everything goes to `on_stdout`.
    pub fn start(
        on_stdout: impl FnMut(&[u8]) + Send + 'static,
        on_stderr: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<(Self, ChildStreams)> {
        let own_stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let own_stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let are_one = is_same_file(&own_stdout, &own_stderr)?;
        let mut tee = Self { routes: Vec::new() };
        let stdout = tee.add_route(own_stdout, on_stdout)?;
        let stderr = if are_one {
            stdout.try_clone()?
        } else {
            tee.add_route(own_stderr, on_stderr)?
        };
        let streams = ChildStreams {
            stdout: stdout.into(),
            stderr: stderr.into(),
        };
        Ok((tee, streams))
    }

    /// Leaves a `cat` on each stream that is still open. A process that the child left running
    /// needs a reader after this one has gone.
    pub fn hand_over(self) {
        for route in self.routes.iter().filter_map(Weak::upgrade) {
            route.spawn_cat().ok();
        }
    }

    /// Returns the end that the child writes to.
    fn add_route(
        &mut self,
        destination: File,
        on_bytes: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<OwnedFd> {
        // A job that had a terminal still gets one, or it would buffer its output and drop its
        // progress bars.
        let ends = if destination.is_terminal() {
            terminal_like(&destination).or_else(|_| pipe())?
        } else {
            pipe()?
        };
        let route = Arc::new(Route {
            from_child: ends.ours.into(),
            destination,
        });
        self.routes.push(Arc::downgrade(&route));
        std::thread::Builder::new().spawn(move || copy(route, on_bytes))?;
        Ok(ends.childs)
    }
}

impl Route {
    fn spawn_cat(&self) -> io::Result<std::process::Child> {
        Command::new("cat")
            .stdin(self.from_child.try_clone()?)
            .stdout(self.destination.try_clone()?)
            .stderr(Stdio::null())
            .spawn()
    }
}

/// Copies until either side closes. If the destination does, the child finds its own end closed,
/// just as it would with nothing in between.
fn copy(route: Arc<Route>, mut on_bytes: impl FnMut(&[u8])) {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(length @ 1..) = (&route.from_child).read(&mut buffer) {
        let bytes = &buffer[..length];
        let passed_on = (&route.destination).write_all(bytes);
        on_bytes(bytes);
        if passed_on.is_err() {
            break;
        }
    }
    // The route goes before `on_bytes` does, so whoever sees the stream end has none to hand over.
    drop(route);
}

fn is_same_file(one: &File, other: &File) -> io::Result<bool> {
    let one = one.metadata()?;
    let other = other.metadata()?;
    Ok(one.dev() == other.dev() && one.ino() == other.ino())
}

fn pipe() -> io::Result<Ends> {
    let (reader, writer) = io::pipe()?;
    Ok(Ends {
        ours: reader.into(),
        childs: writer.into(),
    })
}

/// Opens a pseudo-terminal with the modes and the size of a real one.
fn terminal_like(real: &File) -> io::Result<Ends> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let childs = ioctl_tiocgptpeer(&ours, flags)?;
    let mut modes = tcgetattr(real)?;
    // The real terminal translates line ends, so this one must not do it as well.
    modes.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&childs, OptionalActions::Now, &modes)?;
    tcsetwinsize(&childs, tcgetwinsize(real)?)?;
    Ok(Ends { ours, childs })
}
