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

pub const TOTAL: Duration = Duration::from_secs(460);
pub const BRIEF_STEP: Duration = Duration::from_secs(40);
/// A step that is out of time is asked to stop, so that a burn-in still reports, and then killed.
const GRACE: Duration = Duration::from_secs(5);

pub struct Runner {
    pub own_program: PathBuf,
    /// Where the children's loader looks first.
    pub library_path: Option<OsString>,
    folder: TempDir,
    began: Instant,
}

#[derive(Default)]
pub struct Ran {
    pub succeeded: bool,
    pub out_of_time: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Runner {
    pub fn new() -> io::Result<Self> {
        let own_program = std::env::current_exe()?;
        Ok(Self {
            own_program,
            library_path: None,
            folder: tempfile::tempdir()?,
            began: Instant::now(),
        })
    }

    pub fn spent(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn time_left(&self) -> Duration {
        TOTAL.saturating_sub(self.spent())
    }

    /// One of this program's hidden steps.
    pub fn own_step(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.own_program);
        command.args(arguments);
        command
    }

    /// Keeps stdout in the file `name`, and stderr beside it.
    pub fn start(&self, name: &str, mut command: Command) -> io::Result<Child> {
        let path = self.folder.path().join(name);
        command.stdin(Stdio::null());
        command.stdout(File::create(&path)?);
        command.stderr(File::create(path.with_extension("log"))?);
        command.envs(
            self.library_path
                .iter()
                .map(|folders| ("LD_LIBRARY_PATH", folders)),
        );
        command.process_group(0).spawn()
    }

    pub fn stop(mut child: Child) -> io::Result<()> {
        for signal in [Signal::TERM, Signal::KILL] {
            if child.try_wait()?.is_none() {
                kill_process_group(Pid::from_child(&child), signal)?;
                child.wait_timeout(GRACE)?;
            }
        }
        Ok(())
    }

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
        archive.into_inner()?.finish().map(drop)
    }
}
