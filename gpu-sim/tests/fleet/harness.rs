use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use gpu_sim::{Cluster, Fleet, World};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const PAIR: &str =
    "[[node]]\nnames = 'n1'\ngpus = ['GeForce GTX 1080 Ti', 'GeForce GTX 1080 Ti']\n";
pub const TWO_NODES: &str = "[[node]]\nnames = 'n[1-2]'\ngpus = ['TITAN Xp']\n";

/// `keys` are separated by commas.
pub fn fault(on: &str, kind: &str, keys: &str) -> String {
    format!(
        "[[fault]]\non = '{on}'\nkind = '{kind}'\n{}\n",
        keys.replace(", ", "\n")
    )
}

pub fn world(parts: &[&str]) -> World {
    World::create(Fleet::parse(&parts.concat()).unwrap()).unwrap()
}

pub fn cluster(parts: &[&str]) -> Cluster {
    Cluster::start(world(parts)).unwrap()
}

pub fn spawn(mut command: Command, arguments: &str) -> Child {
    command
        .args(arguments.split(' '))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

pub fn run(cluster: &Cluster, arguments: &str) -> Outcome {
    Outcome::of(spawn(cluster.fleetctl(), arguments))
}

pub fn start_burn_in(cluster: &Cluster, options: &str) -> Child {
    spawn(
        cluster.fleetctl(),
        &format!("burn-in --format json --devices gpu --seed 1 {options}"),
    )
}

pub fn burn_in(cluster: &Cluster) -> Outcome {
    Outcome::of(start_burn_in(cluster, "--nodes all --duration 1s"))
}

pub fn burn_in_with(cluster: &Cluster, tests: &str) -> Outcome {
    Outcome::of(start_burn_in(
        cluster,
        &format!("--nodes all --duration 1s --tests {tests}"),
    ))
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < Duration::from_secs(90),
            "it never came to be that {what}"
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Returns the pid of the card's worker.
pub fn wait_for_load(world: &World, card: &str, milliseconds: u64) -> u32 {
    eventually("the card is loaded", || {
        world
            .card(card)
            .is_ok_and(|state| state.loaded_ms > milliseconds && !state.clients.is_empty())
    });
    world.card(card).unwrap().clients[0].0
}

pub fn wait_for_rest(world: &World, card: &str) {
    eventually("the card is at rest", || {
        !world.card(card).unwrap().loaded()
    });
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// Null unless stdout is JSON.
    pub json: Value,
}

impl Outcome {
    pub fn of(child: Child) -> Self {
        let Output {
            status,
            stdout,
            stderr,
        } = child.wait_with_output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self {
            status: status.code().unwrap(),
            json: serde_json::from_str(&stdout).unwrap_or_default(),
            stdout,
            stderr,
        }
    }

    /// Each device's verdict, with the code of its finding if it has one.
    #[track_caller]
    pub fn expect(&self, status: i32, verdicts: &[&str]) -> &Self {
        let verdict = |device: &Value| {
            format!(
                "{} {}",
                device["verdict"].as_str().unwrap(),
                device["reason"].as_str().unwrap_or("")
            )
        };
        let found: Vec<_> = self.json["devices"]
            .as_array()
            .into_iter()
            .flatten()
            .map(verdict)
            .collect();
        let found: Vec<_> = found.iter().map(|text| text.trim()).collect();
        assert_eq!(
            (self.status, &found[..]),
            (status, verdicts),
            "{}\n{:#}",
            self.stderr,
            self.json["findings"]
        );
        self
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        assert!(
            self.stdout.contains(words) || self.stderr.contains(words),
            "{words:?} is not in:\n{}{}",
            self.stderr,
            self.stdout
        );
        self
    }
}
