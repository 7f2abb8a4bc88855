//! A private PostgreSQL server for one test, on a Unix socket. Internal to fleetctl.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};
use tempfile::TempDir;

/// With this variable set, a test that lacks something fails and is not skipped. CI sets it.
const NO_SKIPPING: &str = "FLEETCTL_TEST_NO_SKIPPING";
/// Debian keeps the server's programs off the PATH, in a folder for each version under this one.
const DEBIAN_VERSIONS: &str = "/usr/lib/postgresql";

/// Says that the test `what` is skipped for lack of something, or fails if skipping is forbidden.
pub fn skip(what: &str, lacking: &str) -> Result<()> {
    let may_skip = std::env::var_os(NO_SKIPPING).is_none();
    ensure!(may_skip, "{what} needs {lacking}");
    // The test runner hides what a passing test gives to `eprintln!`, but not this.
    writeln!(std::io::stderr(), "SKIPPED: {what}, which needs {lacking}")?;
    Ok(())
}

/// A running server with its files in a temporary folder. Both go when this is dropped.
pub struct Postgres {
    /// The folder of initdb, pg_ctl and the other programs.
    programs: PathBuf,
    folder: TempDir,
    /// The account that it runs as, if not the caller's. The server refuses to run as root.
    user: Option<User>,
}

/// The folder of PostgreSQL's programs, if they are installed.
fn find_programs() -> Option<PathBuf> {
    let mut folders = Vec::new();
    if let Ok(versions) = std::fs::read_dir(DEBIAN_VERSIONS) {
        folders.extend(versions.flatten().map(|version| version.path().join("bin")));
    }
    if let Some(search_path) = std::env::var_os("PATH") {
        folders.extend(std::env::split_paths(&search_path));
    }
    folders
        .into_iter()
        .find(|folder| folder.join("initdb").exists())
}

impl Postgres {
    /// Starts a server for the test `what`. Where PostgreSQL is not installed, it calls [`skip`]
    /// and returns `None`.
    pub fn start_for(what: &str) -> Result<Option<Self>> {
        let Some(programs) = find_programs() else {
            skip(what, "PostgreSQL")?;
            return Ok(None);
        };
        let folder = tempfile::tempdir()?;
        let mut user = None;
        if Uid::effective().is_root() {
            let nobody = User::from_name("nobody")?.context("there is no user nobody")?;
            std::os::unix::fs::chown(folder.path(), Some(nobody.uid.as_raw()), None)?;
            user = Some(nobody);
        }

        let server = Self {
            programs,
            folder,
            user,
        };
        let options = [
            "--username=fleetctl",
            "--auth=trust",
            "--no-sync",
            "--encoding=UTF8",
            "--locale=C",
        ];
        server.run("initdb", &options)?;
        server.control("start")?;
        Ok(Some(server))
    }

    /// The folder of its socket and its data, and the working directory of [`Self::run`].
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The URL of one of its databases. The one called `postgres` exists from the start.
    pub fn url(&self, database: &str) -> String {
        let socket_folder = self.folder().display();
        format!("postgres://fleetctl@localhost/{database}?host={socket_folder}")
    }

    /// Runs one of PostgreSQL's programs, such as `createdb`, against this server.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(self.programs.join(program));
        command.args(arguments).current_dir(self.folder());
        command
            .env_clear()
            .env("PGDATA", self.folder().join("data"))
            .env("PGHOST", self.folder())
            .env("PGUSER", "fleetctl");
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        let output = command.output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{program}: {complaint}");
        Ok(())
    }

    /// Has pg_ctl `start`, `stop` or `restart` the server. A stop is abrupt, as in a crash.
    pub fn control(&self, verb: &str) -> Result<()> {
        let only_on_socket = format!("-c listen_addresses='' -k {}", self.folder().display());
        let arguments = [
            verb,
            "--wait",
            "--mode=immediate",
            "--log=log",
            "-o",
            &only_on_socket,
        ];
        self.run("pg_ctl", &arguments)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // A test may have stopped it already.
        self.control("stop").ok();
    }
}
