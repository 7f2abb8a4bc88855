//! The benchmark's processes: the coordinator, its clients and the generators.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use wait4::Wait4;

use super::generator::NodeRecord;

const NODES_A_GENERATOR: usize = 2500;
const PATIENCE: Duration = Duration::from_secs(1800);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Asks until there is an answer.
pub fn wait_for<T>(what: &str, mut answer: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(answer) = answer()? {
            return Ok(answer);
        }
        ensure!(began.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// What some processes took.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub cpu_seconds: f64,
    /// Of the largest.
    pub peak_mib: f64,
}

impl Cost {
    /// Waits for a process to end, and adds what it took.
    fn add(&mut self, process: &mut Child) -> Result<()> {
        let used = process.wait4()?.rusage;
        self.cpu_seconds += (used.utime + used.stime).as_secs_f64();
        self.peak_mib = self.peak_mib.max(used.maxrss as f64 / f64::from(1 << 20));
        Ok(())
    }
}

/// The release binary, with the folder's coordinator as its own. `arguments` are separated by spaces.
pub fn fleetctl(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(crate::target_dir().join("release/fleetctl"));
    command
        .current_dir(folder)
        .args(arguments.split(' '))
        .env("FLEETCTL_COORDINATOR", "unix:socket")
        .stdin(Stdio::piped());
    command
}

/// A coordinator with its data and its log in one folder. It stops when this is dropped.
pub struct Coordinator<'a> {
    folder: &'a Path,
    address: String,
    process: Child,
    /// That of the processes before this one.
    cost: Cost,
}

fn spawn_coordinator(folder: &Path, address: &str) -> Result<Child> {
    let log = folder.join("log");
    let log = File::options().create(true).append(true).open(log)?;
    let arguments = format!("coordinator --listen {address} --data-dir . --until-stdin-closes");
    let mut command = fleetctl(folder, &arguments);
    Ok(command.stderr(log).stdout(Stdio::null()).spawn()?)
}

impl<'a> Coordinator<'a> {
    /// Returns once it listens.
    pub fn start(folder: &'a Path) -> Result<Self> {
        let mut process = spawn_coordinator(folder, "127.0.0.1:0")?;
        let address = wait_for("the coordinator listens", || {
            let log = fs::read_to_string(folder.join("log"))?;
            ensure!(
                process.try_wait()?.is_none(),
                "the coordinator ended: {log}"
            );
            let rest = log.split_once("listening on ").map(|(_, rest)| rest);
            let address = rest.and_then(|rest| rest.split_once(' '));
            Ok(address.map(|(address, _)| address.to_owned()))
        })?;
        Ok(Self {
            folder,
            address,
            process,
            cost: Cost::default(),
        })
    }

    /// Kills it as a crash would, and starts another on the same store and port.
    pub fn restart(&mut self) -> Result<()> {
        self.process.kill()?;
        self.cost.add(&mut self.process)?;
        self.process = spawn_coordinator(self.folder, &self.address)?;
        Ok(())
    }

    pub fn stop(mut self) -> Result<Cost> {
        drop(self.process.stdin.take());
        self.cost.add(&mut self.process)?;
        Ok(self.cost)
    }
}

/// The processes that play the nodes. They stop when this is dropped.
pub struct Generators(Vec<(Child, BufReader<ChildStdout>)>);

impl Generators {
    pub fn start(folder: &Path, nodes: usize) -> Result<Self> {
        let mut generators = Vec::new();
        for first in (0..nodes).step_by(NODES_A_GENERATOR) {
            let count = NODES_A_GENERATOR.min(nodes - first);
            let mut process = Command::new(std::env::current_exe()?)
                .args(["generator", &first.to_string(), &count.to_string()])
                .arg(folder)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let answers = process.stdout.take().context("no stdout")?;
            generators.push((process, BufReader::new(answers)));
        }
        Ok(Self(generators))
    }

    /// What each node has been through so far.
    pub fn records(&mut self) -> Result<Vec<NodeRecord>> {
        let mut records = Vec::new();
        for (process, answers) in &mut self.0 {
            writeln!(process.stdin.as_mut().context("no stdin")?)?;
            let mut line = String::new();
            answers.read_line(&mut line)?;
            let its_own: Vec<_> = serde_json::from_str(&line).context("a generator has ended")?;
            records.extend(its_own);
        }
        Ok(records)
    }

    /// Waits until the coordinator has answered every node on a new stream since that time. Gives
    /// how long after it the last answer came.
    pub fn wait_for_answers(&mut self, since_ms: u64) -> Result<Duration> {
        wait_for("every node has joined", || {
            let records = self.records()?;
            let mut longest_ms = 0;
            for record in records {
                let Some(after_ms) = record.answered_ms.checked_sub(since_ms) else {
                    return Ok(None);
                };
                longest_ms = longest_ms.max(after_ms);
            }
            Ok(Some(Duration::from_millis(longest_ms)))
        })
    }

    pub fn stop(self) -> Result<Cost> {
        let mut cost = Cost::default();
        for (mut process, _) in self.0 {
            drop(process.stdin.take());
            cost.add(&mut process)?;
        }
        Ok(cost)
    }
}
