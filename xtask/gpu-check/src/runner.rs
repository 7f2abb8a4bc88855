//! Runs the steps as children, within the check's time, and keeps what they print for one archive.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use wait_timeout::ChildExt;

/// The whole check ends after this long.
pub const TOTAL: Duration = Duration::from_secs(460);
/// A step that is not a burn-in may take this long.
pub const BRIEF_STEP: Duration = Duration::from_secs(40);
/// A step that is out of time is asked to stop, so that a burn-in still reports, and then killed.
const GRACE: Duration = Duration::from_secs(5);

/// Starts the steps, and keeps their output in a temporary folder.
pub struct Runner {
    /// The path of this program, beside which fleetctl lies.
    pub own_program: PathBuf,
    /// Where the children's loader looks first.
    pub library_path: Option<OsString>,
    folder: TempDir,
    began: Instant,
}

/// How a step ended.
#[derive(Default)]
pub struct Ran {
    /// Whether it exited with status 0.
    pub succeeded: bool,
    /// Whether it was stopped, or never started, for want of time.
    pub out_of_time: bool,
    /// What it printed on standard output.
    pub stdout: String,
    /// What it printed on standard error.
    pub stderr: String,
}

impl Runner {
    /// Starts the check's clock.
    pub fn new() -> io::Result<Self> {
        let own_program = std::env::current_exe()?;
        Ok(Self {
            own_program,
            library_path: None,
            folder: tempfile::tempdir()?,
            began: Instant::now(),
        })
    }

    /// How long the check has run.
    pub fn spent(&self) -> Duration {
        self.began.elapsed()
    }

    /// How much longer the check may run.
    pub fn time_left(&self) -> Duration {
        TOTAL.saturating_sub(self.spent())
    }

    /// The command for one of this program's hidden steps.
    pub fn own_step(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.own_program);
        command.args(arguments);
        command
    }

    /// Starts a step in a process group of its own. Its stdout is kept in the file `name`, and
    /// its stderr beside that.
    pub fn start(&self, name: &str, mut command: Command) -> io::Result<Child> {
        let path = self.folder.path().join(name);
        command.stdin(Stdio::null());
        command.stdout(File::create(&path)?);
        command.stderr(File::create(path.with_extension("log"))?);
        if let Some(folders) = &self.library_path {
            command.env("LD_LIBRARY_PATH", folders);
        }
        command.process_group(0).spawn()
    }

    /// Ends a step's process group, if the step still runs.
    pub fn stop(mut child: Child) -> io::Result<()> {
        for signal in [Signal::TERM, Signal::KILL] {
            if child.try_wait()?.is_none() {
                kill_process_group(Pid::from_child(&child), signal)?;
                child.wait_timeout(GRACE)?;
            }
        }
        Ok(())
    }

    /// Runs a step to its end, or for at most `limit`.
    pub fn run(&self, name: &str, command: Command, limit: Duration) -> io::Result<Ran> {
        if self.time_left().is_zero() {
            return Ok(Ran {
                out_of_time: true,
                ..Ran::default()
            });
        }
        let mut child = self.start(name, command)?;
        let status = child.wait_timeout(limit.min(self.time_left()))?;
        Self::stop(child)?;
        let path = self.folder.path().join(name);
        let text =
            |path: &Path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(Ran {
            succeeded: status.is_some_and(|status| status.success()),
            out_of_time: status.is_none(),
            stdout: text(&path)?,
            stderr: text(&path.with_extension("log"))?,
        })
    }

    /// Writes all that the steps have printed so far.
    pub fn archive(&self, path: &Path) -> io::Result<()> {
        let mut archive =
            tar::Builder::new(GzEncoder::new(File::create(path)?, Compression::default()));
        archive.append_dir_all("details", self.folder.path())?;
        archive.into_inner()?.finish()?;
        Ok(())
    }
}
