//! Passes a child's output on to this process's own, and hands over a copy of it on the way.
//!
//! A child dies of writing to a pipe that nobody reads. So each stream has a standby: a process
//! that holds the pipe too, and takes over the copying when this one has ended or was killed.
//! It also copies while this one is stopped, or the child would block on a full pipe.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

use crate::process::{start_in_own_group, this_program};
use crate::processes::{self, Activity};
use crate::signal_relay;

const BUFFER_BYTES: usize = 64 << 10;
/// The argument that makes this program a standby.
const STANDBY_ROLE: &str = "output-standby";
/// How long to wait before a destination that does not block is tried again.
const PAUSE_WHEN_FULL: Duration = Duration::from_millis(10);
/// How often a standby looks whether this process is stopped.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// The threads that copy one child's output.
#[derive(Clone)]
pub struct Tee {
    counts: Arc<Counts>,
}

/// What the child must be given as its output.
pub struct ChildStreams {
    /// Its standard output.
    pub stdout: Stdio,
    /// Its standard error.
    pub stderr: Stdio,
}

#[derive(Default)]
struct Counts {
    unfinished_writes: AtomicU64,
    lost_bytes: AtomicU64,
}

/// The way of one stream through this process.
struct Route {
    from_child: File,
    destination: File,
    counts: Arc<Counts>,
}

/// The process that takes over a route.
struct Standby {
    process: Child,
    /// Nothing is written to it. The standby starts to copy when it closes.
    _lifeline: PipeWriter,
}

/// The two ends of a pipe or a pseudo-terminal.
struct Ends {
    ours: OwnedFd,
    childs: OwnedFd,
}

impl Tee {
    /// Starts copying. Each function is called on another thread with each piece of its stream, and
    /// is dropped at the stream's end. The program's `main` must call [`stand_by_if_asked`].
    ///
    /// If this process's standard output and error are one file, the child's are one stream too, so
    /// that its lines keep their order. Then everything goes to `on_stdout`.
    pub fn start(
        on_stdout: impl FnMut(&[u8]) + Send + 'static,
        on_stderr: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<(Self, ChildStreams)> {
        let own_stdout = duplicate(io::stdout())?;
        let own_stderr = duplicate(io::stderr())?;
        let are_one = is_same_file(&own_stdout, &own_stderr)?;
        let tee = Self {
            counts: Arc::default(),
        };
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

    /// Whether some output is waiting for its reader, as it does for a pager or after Ctrl-S.
    pub fn is_held_up(&self) -> bool {
        self.counts.unfinished_writes.load(Ordering::Relaxed) > 0
    }

    /// How much of the output its destination has refused, as a full disk does.
    pub fn lost_bytes(&self) -> u64 {
        self.counts.lost_bytes.load(Ordering::Relaxed)
    }

    /// Returns the end that the child writes to.
    fn add_route(
        &self,
        destination: File,
        mut on_bytes: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<OwnedFd> {
        // A job that had a terminal still gets one, or it would buffer its output and drop its
        // progress bars.
        let ends = if destination.is_terminal() {
            terminal_like(&destination).or_else(|_| pipe())?
        } else {
            pipe()?
        };
        let route = Route {
            from_child: ends.ours.into(),
            destination,
            counts: self.counts.clone(),
        };
        // A job with no standby is better than no job.
        let standby = Standby::start(&route).ok();
        std::thread::Builder::new().spawn(move || {
            route.copy(&mut on_bytes);
            // It goes before `on_bytes` does, so whoever sees the stream end leaves no process.
            if let Some(standby) = standby {
                standby.dismiss();
            }
        })?;
        Ok(ends.childs)
    }
}

impl Route {
    /// Copies until the child's end closes, or the destination's reader has gone. In that case the
    /// child finds its own end closed, just as it would with nothing in between.
    fn copy(mut self, mut on_bytes: impl FnMut(&[u8])) {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let bytes = match self.from_child.read(&mut buffer) {
                Ok(length @ 1..) => &buffer[..length],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                // A pseudo-terminal gives an error at its end.
                Ok(0) | Err(_) => return,
            };
            let counts = &self.counts;
            counts.unfinished_writes.fetch_add(1, Ordering::Relaxed);
            let passed_on = self.pass_on(bytes);
            on_bytes(bytes);
            counts.unfinished_writes.fetch_sub(1, Ordering::Relaxed);
            if passed_on.is_err() {
                return;
            }
        }
    }

    /// Passes on what is waiting now, and says whether there was any.
    fn copy_waiting(&mut self) -> bool {
        let waiting = rustix::io::ioctl_fionread(&self.from_child).unwrap_or(0);
        let mut buffer = vec![0; BUFFER_BYTES.min(waiting as usize)];
        match self.from_child.read(&mut buffer) {
            Ok(length @ 1..) => self.pass_on(&buffer[..length]).is_ok(),
            Ok(0) | Err(_) => false,
        }
    }

    /// It fails only if the reader has gone. What is refused for any other reason is dropped.
    fn pass_on(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.destination).write(bytes) {
                Ok(0) => break,
                Ok(written) => bytes = &bytes[written..],
                Err(error) => match error.kind() {
                    ErrorKind::BrokenPipe => return Err(error),
                    ErrorKind::Interrupted => {}
                    ErrorKind::WouldBlock => std::thread::sleep(PAUSE_WHEN_FULL),
                    _ => break,
                },
            }
        }
        let lost = bytes.len() as u64;
        self.counts.lost_bytes.fetch_add(lost, Ordering::Relaxed);
        Ok(())
    }
}

impl Standby {
    /// It gets the route's two ends as its input and output, and the lifeline as its standard error.
    fn start(route: &Route) -> io::Result<Self> {
        let (its_end, lifeline) = io::pipe()?;
        let mut command = this_program();
        command.arg(STANDBY_ROLE);
        command.stdin(route.from_child.try_clone()?);
        command.stdout(route.destination.try_clone()?);
        command.stderr(its_end);
        start_in_own_group(&mut command);
        Ok(Self {
            process: command.spawn()?,
            _lifeline: lifeline,
        })
    }

    fn dismiss(mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// Plays the standby, if the program's arguments ask for that.
pub fn stand_by_if_asked(arguments: &[String]) -> Option<ExitCode> {
    if arguments != [STANDBY_ROLE] {
        return None;
    }
    Some(match stand_by() {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    })
}

fn stand_by() -> io::Result<()> {
    // A scheduler signals every process of a job, and the job may well go on after that.
    signal_relay::outlive_relayed_signals()?;
    signal_relay::outlive_file_size_limit()?;
    let mut route = Route {
        from_child: duplicate(io::stdin())?,
        destination: duplicate(io::stdout())?,
        counts: Arc::default(),
    };
    let mut lifeline = duplicate(io::stderr())?;
    let (closed_sender, closed) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        io::copy(&mut lifeline, &mut io::sink()).ok();
        closed_sender.send(()).ok();
    })?;
    let mut pause = LOOK_INTERVAL;
    while closed.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        pause = if !is_parent_stopped() {
            LOOK_INTERVAL
        } else if route.copy_waiting() {
            Duration::ZERO
        } else {
            PAUSE_WHEN_FULL
        };
    }
    route.copy(|_bytes| {});
    Ok(())
}

fn is_parent_stopped() -> bool {
    let status = processes::status(std::os::unix::process::parent_id());
    status.is_some_and(|status| status.activity == Activity::Stopped)
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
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
