//! Finds the fixtures, and runs a binary on them in a private folder.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use sqlx::{AnyConnection, Connection};
use tempfile::TempDir;
use test_postgres::Postgres;

/// Far longer than anything takes, so that a busy machine fails no test.
const PATIENCE: Duration = Duration::from_secs(60);
/// The coordinator's socket, relative to the private folder.
const SOCKET: &str = "socket";

/// The fixtures that one release made.
pub struct Release {
    folder: PathBuf,
}

/// A command that a release ran with `--format json`, and what came of it.
#[derive(Deserialize)]
pub struct Printed {
    pub arguments: String,
    pub status: i32,
    pub stdout: Value,
}

impl Release {
    fn fixtures() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/release/fixtures")
    }

    pub fn named(name: &str) -> Self {
        let folder = Self::fixtures().join(name);
        Self { folder }
    }

    /// Every release that has been pinned. There is at least one.
    pub fn all() -> Vec<Self> {
        let mut releases = Vec::new();
        for entry in fs::read_dir(Self::fixtures()).unwrap() {
            let folder = entry.unwrap().path();
            if folder.is_dir() {
                releases.push(Self { folder });
            }
        }
        assert!(!releases.is_empty(), "no release is pinned");
        releases
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.join(file)
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    fn unzip(&self, file: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut decoder = flate2::read::GzDecoder::new(File::open(self.path(file)).unwrap());
        decoder.read_to_end(&mut bytes).unwrap();
        bytes
    }

    /// What the release printed of the files in one of its folders.
    pub fn printed(&self, folder: &str) -> Vec<Printed> {
        let lines = self.read(&format!("{folder}/printed.jsonl"));
        let stream = serde_json::Deserializer::from_slice(&lines).into_iter();
        let printed: Vec<Printed> = stream.map(Result::unwrap).collect();
        assert!(!printed.is_empty());
        printed
    }
}

/// How a command ended.
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn json(&self) -> Value {
        let parsed = serde_json::from_str(&self.stdout);
        parsed.unwrap_or_else(|error| panic!("{error}:\n{}{}", self.stderr, self.stdout))
    }
}

/// A private folder in which a binary runs, with no GPU, no config file and no variables of ours.
pub struct Machine {
    program: PathBuf,
    folder: TempDir,
}

impl Machine {
    /// A machine with today's binary.
    pub fn new() -> Self {
        Self::with_program(env!("CARGO_BIN_EXE_fleetctl").into())
    }

    pub fn with_program(program: PathBuf) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // An empty file in the driver's place keeps a real card out of the test.
        for name in [
            "libcuda.so",
            "libcuda.so.1",
            "libnvidia-ml.so.1",
            "config.toml",
            "kmsg",
        ] {
            File::create(folder.path().join(name)).unwrap();
        }
        Self { program, folder }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn write(&self, file: &str, bytes: &[u8]) {
        let path = self.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// The address of this machine's coordinator, as `--coordinator` and tonic both take it.
    pub fn address(&self) -> String {
        format!("unix:{}", self.path(SOCKET).display())
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(arguments.split_whitespace())
            .current_dir(self.folder.path())
            .env_clear()
            .env("HOME", self.folder.path())
            .env("LD_LIBRARY_PATH", self.folder.path())
            .env("FLEETCTL_SYSFS", self.folder.path())
            .env("FLEETCTL_CONFIG", self.path("config.toml"))
            .env("FLEETCTL_KERNEL_LOG", self.path("kmsg"))
            .env("FLEETCTL_LOCK_DIR", self.path("locks"))
            .env("FLEETCTL_NODE", "n1")
            .env("FLEETCTL_COORDINATOR", self.address());
        command
    }

    /// Runs a command to its end. The arguments are separated by spaces.
    pub fn run(&self, arguments: &str) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        Outcome {
            status: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Starts `agent` or `coordinator`, with more arguments.
    pub fn start(&self, verb: &str, arguments: &str) -> Daemon {
        let log = self.path(&format!("{verb}.log"));
        let child = self
            .command(&format!("{verb} {arguments} --until-stdin-closes"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        Daemon { child, log }
    }
}

/// An agent or a coordinator, which ends when this is dropped.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for something that the daemon should bring about. It fails at once if the daemon ends.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut() -> bool) {
        let began = Instant::now();
        while !holds() {
            let is_running = self.child.try_wait().unwrap().is_none();
            assert!(
                is_running && began.elapsed() < PATIENCE,
                "waited in vain until {what}:\n{}",
                self.log()
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// A copy of a release's store, ready for a coordinator to open.
pub struct Store {
    /// The release's folder that it came from: `sqlite` or `postgres`.
    pub folder: &'static str,
    url: String,
    server: Option<Postgres>,
}

impl Store {
    pub fn on_sqlite(release: &Release, machine: &Machine) -> Self {
        machine.write("store/fleet.db", &release.unzip("sqlite/fleet.db.gz"));
        Self {
            folder: "sqlite",
            url: format!("sqlite://{}", machine.path("store/fleet.db").display()),
            server: None,
        }
    }

    /// Gives `None`, and says that the test is skipped, where PostgreSQL is not installed.
    pub fn on_postgres(release: &Release) -> Option<Self> {
        let server = Postgres::start_for("opening a release's store on PostgreSQL").unwrap()?;
        let dump = release.unzip("postgres/dump.sql.gz");
        fs::write(server.folder().join("dump.sql"), dump).unwrap();
        let arguments = [
            "--set=ON_ERROR_STOP=1",
            "--single-transaction",
            "--file=dump.sql",
            "postgres",
        ];
        server.run("psql", &arguments).unwrap();
        Some(Self {
            folder: "postgres",
            url: server.url("postgres"),
            server: Some(server),
        })
    }

    /// Has today's binary copy the release's SQLite store into a new PostgreSQL server, if that is
    /// installed. It checks that the file stays as it was.
    pub fn moved_to_postgres(release: &Release, machine: &Machine) -> Option<Self> {
        let server = Postgres::start_for("moving a release's store to PostgreSQL").unwrap()?;
        let url = server.url("postgres");
        let file = release.unzip("sqlite/fleet.db.gz");
        machine.write("old/fleet.db", &file);
        let outcome = machine.run(&format!("backup --data-dir old --to-postgres {url}"));
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
        assert!(fs::read(machine.path("old/fleet.db")).unwrap() == file);
        Some(Self {
            folder: "sqlite",
            url,
            server: Some(server),
        })
    }

    /// Starts the machine's coordinator on this store, and returns once that answers.
    pub fn serve(&self, machine: &Machine) -> Daemon {
        // With the default, the store's telemetry would go a week after it was pinned.
        let mut arguments = format!(
            "--listen {} --data-dir store --web 127.0.0.1:0 --keep-telemetry 1000y",
            machine.address()
        );
        if self.server.is_some() {
            arguments += &format!(" --database {}", self.url);
        }
        let mut coordinator = machine.start("coordinator", &arguments);
        coordinator.wait_until("the coordinator answers", || {
            machine.path(SOCKET).exists() && machine.run("runs").status == 0
        });
        coordinator
    }

    /// The rows of a query that selects one column of bytes.
    pub fn select(&self, query: &'static str) -> Vec<Vec<u8>> {
        sqlx::any::install_default_drivers();
        block_on(async {
            let mut connection = AnyConnection::connect(&self.url).await.unwrap();
            let rows = sqlx::query_scalar(query).fetch_all(&mut connection).await;
            connection.close().await.unwrap();
            rows.unwrap()
        })
    }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build().unwrap().block_on(future)
}
