//! A private PostgreSQL server for one test, on a Unix socket. Internal to fleetctl.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};
use tempfile::TempDir;

/// With it set, a test that lacks something fails. CI sets it.
const NO_SKIPPING: &str = "FLEETCTL_TEST_NO_SKIPPING";

/// Says so past the test runner, which keeps what a passing test prints.
pub fn skip(what: &str, lacking: &str) -> Result<()> {
    ensure!(
        std::env::var_os(NO_SKIPPING).is_none(),
        "{what} needs {lacking}"
    );
    Ok(writeln!(
        std::io::stderr(),
        "SKIPPED: {what}, which needs {lacking}"
    )?)
}

pub struct Postgres {
    programs: PathBuf,
    folder: TempDir,
    /// The server refuses to run as root.
    user: Option<User>,
}

fn programs() -> Option<PathBuf> {
    let of_debian = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let on_path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders = of_debian
        .map(|it| it.path().join("bin"))
        .chain(std::env::split_paths(&on_path));
    folders.find(|folder| folder.join("initdb").exists())
}

impl Postgres {
    /// `None`, and a line that says what was skipped, where PostgreSQL is not installed.
    pub fn start_for(what: &str) -> Result<Option<Self>> {
        let Some(programs) = programs() else {
            return skip(what, "PostgreSQL").map(|()| None);
        };
        let root = Uid::effective().is_root();
        let user = root
            .then(|| User::from_name("nobody")?.context("there is no user nobody"))
            .transpose()?;
        let server = Self {
            programs,
            folder: tempfile::tempdir()?,
            user,
        };
        std::os::unix::fs::chown(
            server.folder(),
            server.user.as_ref().map(|it| it.uid.as_raw()),
            None,
        )?;
        server.run(
            "initdb",
            &[
                "--username=fleetctl",
                "--auth=trust",
                "--no-sync",
                "--encoding=UTF8",
                "--locale=C",
            ],
        )?;
        server.control("start").map(|()| Some(server))
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn url(&self, database: &str) -> String {
        format!(
            "postgres://fleetctl@localhost/{database}?host={}",
            self.folder().display()
        )
    }

    /// One of PostgreSQL's programs, on this server.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(self.programs.join(program));
        command
            .args(arguments)
            .current_dir(self.folder())
            .env_clear();
        command
            .env("PGDATA", self.folder().join("data"))
            .env("PGHOST", self.folder())
            .env("PGUSER", "fleetctl");
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        let output = command.output()?;
        ensure!(
            output.status.success(),
            "{program}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }

    /// `start`, or `stop` or `restart` as after a crash.
    pub fn control(&self, verb: &str) -> Result<()> {
        let options = format!("-c listen_addresses='' -k {}", self.folder().display());
        self.run(
            "pg_ctl",
            &[
                verb,
                "--wait",
                "--mode=immediate",
                "--log=log",
                "-o",
                &options,
            ],
        )
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.control("stop").ok();
    }
}
