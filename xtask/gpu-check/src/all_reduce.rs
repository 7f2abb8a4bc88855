//! Tries the product's all-reduce with the real NCCL, as several ranks on one card.
//!
//! NCCL refuses two ranks on one card of one host. So each rank is a process with a host id of its
//! own, and they reach each other through sockets on the loopback interface.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{AllReduce, AllReduceResult, Ending, Gpu, Task, Traffic, task, traffic};
use fleet_traffic::Rendezvous;
use serde_json::{Value, json};
use stress_kernels::Supervisor;

use crate::runner::Runner;
use crate::summary::Summary;

const RANKS: u32 = 3;
/// The ranks take turns on the card, which makes them slow.
const TIME_LIMIT: Duration = Duration::from_secs(80);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What older and newer versions of NCCL say if they refuse the shared card after all.
const REFUSALS: [&str; 2] = ["Duplicate GPU", "the same GPU"];
const WHAT: &str = "an all-reduce through NCCL";

/// Runs the ranks on this card, and says how that went.
pub fn check(runner: &Runner, summary: &mut Summary, name: &str, uuid: &str) -> Result<()> {
    let step = runner.own_step(&["all-reduce", uuid]);
    let ran = runner.run(&format!("{name}-all-reduce.json"), step, TIME_LIMIT)?;
    if ran.out_of_time && runner.time_left().is_zero() {
        summary.skip(WHAT, "no time was left");
        return Ok(());
    }
    let ranks: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap_or_default();
    let first_text = |key: &str| ranks.iter().find_map(|rank| rank[key].as_str());
    if let Some(reason) = first_text("skipped") {
        summary.skip(WHAT, reason);
        return Ok(());
    }
    if let Some(problem) = first_text("problem") {
        return summary.judge(false, &format!("{WHAT}: {problem}"));
    }
    if ranks.len() != RANKS as usize {
        return summary.judge(false, &format!("{WHAT}: its ranks gave no result"));
    }
    let checked = ranks.iter().filter_map(|rank| rank["checked"].as_u64());
    let claim = format!(
        "{WHAT} {}, with {RANKS} ranks on one card: all {} sums were right",
        ranks[0]["version"],
        checked.sum::<u64>()
    );
    summary.judge(true, &claim)
}

/// Starts a process for each rank, and gives their reports up to the first that is not clean.
pub fn run_ranks(uuid: &str) -> Result<Value> {
    let folder = tempfile::tempdir()?;
    let mut children = Vec::new();
    for rank in 0..RANKS {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["rank", uuid, &rank.to_string()]);
        command.arg(folder.path());
        command.env("NCCL_HOSTID", format!("gpu-check-{rank}"));
        command.env("NCCL_SOCKET_IFNAME", "lo");
        command.env("NCCL_NET", "Socket");
        command.env("NCCL_DEBUG", "INFO");
        // NCCL logs on stdout, which here is for the reports.
        children.push(command.stdout(io::stderr()).spawn()?);
    }
    let reports = wait_for_reports(&mut children, folder.path());
    // A rank that hangs would not end by itself.
    for child in &mut children {
        child.kill()?;
    }
    Ok(reports?.into())
}

fn wait_for_reports(children: &mut [Child], folder: &Path) -> Result<Vec<Value>> {
    loop {
        let mut reports = Vec::new();
        for (rank, child) in (0..).zip(&mut *children) {
            let status = child.try_wait()?;
            let report: Value = match (fs::read(file(folder, "report", rank)), status) {
                (Ok(text), _) => serde_json::from_slice(&text)?,
                (_, Some(status)) => json!({ "problem": format!("a rank ended with {status}") }),
                (_, None) => continue,
            };
            let is_clean = report["problem"].is_null() && report["skipped"].is_null();
            reports.push(report);
            if !is_clean {
                return Ok(reports);
            }
        }
        if reports.len() == children.len() {
            return Ok(reports);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn file(folder: &Path, kind: &str, rank: u32) -> PathBuf {
    folder.join(format!("{kind}-{rank}"))
}

/// Writes a file so that no reader sees a part of it.
fn publish(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, text)?;
    fs::rename(draft, path)
}

/// Stands in for the agent and the coordinator. The ranks meet through files.
struct FolderAgent<'a> {
    folder: &'a Path,
    rank: u32,
    began: Instant,
    result: Mutex<AllReduceResult>,
}

impl Supervisor for FolderAgent<'_> {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn alive(&self) {}

    fn observe(&self, fact: Fact) {
        if let (Fact::AllReduceResult(result), Ok(mut kept)) = (fact, self.result.lock()) {
            *kept = result;
        }
    }

    fn temperature(&self, _: Duration) -> Option<i32> {
        None
    }
}

impl Rendezvous for FolderAgent<'_> {
    fn meet(&self, address: String) -> Vec<String> {
        let address_file = |rank| file(self.folder, "address", rank);
        let is_published = publish(&address_file(self.rank), &address).is_ok();
        while is_published && self.elapsed() < TIME_LIMIT {
            let addresses = (0..RANKS).map(|rank| fs::read_to_string(address_file(rank)));
            match addresses.collect() {
                Ok(addresses) => return addresses,
                Err(_) => std::thread::sleep(POLL_INTERVAL),
            }
        }
        Vec::new()
    }
}

/// Plays one rank as a node's worker would, and leaves its report in the folder.
pub fn run_rank(uuid: String, rank: u32, folder: &Path) -> Result<()> {
    let work = AllReduce {
        first_rank: rank,
        ranks: RANKS,
        nodes: (0..RANKS).map(|rank| rank.to_string()).collect(),
        ..AllReduce::default()
    };
    let traffic = Traffic {
        gpus: vec![Gpu {
            uuid,
            ..Gpu::default()
        }],
        kind: Some(traffic::Kind::AllReduce(work)),
    };
    let task = Task {
        seed: 1,
        work: Some(task::Work::Traffic(Box::new(traffic))),
        ..Task::default()
    };
    let agent = FolderAgent {
        folder,
        rank,
        began: Instant::now(),
        result: Mutex::default(),
    };
    let ending = fleet_traffic::run(&task, &agent);
    let report = report(&agent.result.into_inner()?, &ending);
    Ok(publish(&file(folder, "report", rank), &report.to_string())?)
}

/// A rank's figures, with the reason if it was `skipped` or had a `problem`.
fn report(result: &AllReduceResult, ending: &Ending) -> Value {
    let mut report = json!({
        "version": result.version,
        "bytes": result.bytes,
        "rounds": result.rounds,
        "ns": result.ns,
        "checked": result.checked,
    });
    let (key, reason) = if result.wrong > 0 {
        ("problem", format!("{} sums were wrong", result.wrong))
    } else if !result.unavailable.is_empty() {
        ("skipped", result.unavailable.clone())
    } else if ending.kind() == Kind::Busy {
        // A card in exclusive mode takes only one process.
        ("skipped", ending.detail.clone())
    } else if ending.kind() != Kind::Completed {
        ("problem", ending.detail.clone())
    } else if REFUSALS.iter().any(|words| result.detail.contains(words)) {
        ("skipped", result.detail.clone())
    } else if result.error.is_some() {
        ("problem", result.detail.clone())
    } else if result.planted == 0 || result.planted_caught != result.planted {
        ("problem", "the check missed a planted error".into())
    } else {
        return report;
    };
    report[key] = reason.into();
    report
}
