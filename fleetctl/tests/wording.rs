//! What a new user meets first: the defaults on a lone machine, names that must not be confused,
//! and what is said about a run's length. It also covers `--timings`.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// A machine called `box` with no GPU, no coordinator and a home of its own.
struct Workstation {
    home: TempDir,
}

/// What a command printed, and how it ended.
struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Workstation {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir_all(home.path().join("bus/pci/devices")).unwrap();
        // A library that cannot be loaded hides any real GPU.
        fs::write(home.path().join("libnvidia-ml.so.1"), "").unwrap();
        Self { home }
    }

    fn run(&self, arguments: &str) -> Outcome {
        self.run_with(&[], arguments)
    }

    fn run_with(&self, variables: &[(&str, &str)], arguments: &str) -> Outcome {
        let home = self.home.path();
        let output = Command::new(env!("CARGO_BIN_EXE_fleetctl"))
            .args(arguments.split(' '))
            .env_clear()
            .env("FLEETCTL_NODE", "box")
            .envs(["HOME", "LD_LIBRARY_PATH", "FLEETCTL_SYSFS"].map(|name| (name, home)))
            .envs(variables.iter().copied())
            .current_dir(home)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        Outcome {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    /// Checks the exit status, and that some words were printed, however they were wrapped.
    #[track_caller]
    fn expect(&self, status: i32, words: &str) -> &Self {
        let printed = format!("{}{}", self.stderr, self.stdout);
        let unwrapped = printed.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(self.status, Some(status), "{printed}");
        assert!(unwrapped.contains(words), "no {words:?} in:\n{printed}");
        self
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

#[test]
fn burn_in_needs_no_nodes_on_a_lone_machine_and_says_that_it_may_run_over() {
    Workstation::new()
        .run("burn-in --duration 5s --dry-run")
        .expect(0, "Burn-in of 1 node (box)")
        .expect(0, "Planned time: 5s")
        .expect(0, "It takes longer if");
}

#[test]
fn burn_in_never_loads_a_fleet_or_an_allocation_by_default() {
    let machine = Workstation::new();
    machine
        .run("burn-in --coordinator unix:socket")
        .expect(2, "`--nodes all` tests the coordinator's whole fleet");
    let allocation = [("SLURM_JOB_ID", "7"), ("SLURM_JOB_NODELIST", "n[1-2]")];
    machine
        .run_with(&allocation, "burn-in")
        .expect(2, "`--nodes all` tests this Slurm allocation");
}

#[test]
fn the_latest_run_and_the_fleets_state_have_different_names() {
    let machine = Workstation::new();
    machine
        .run("burn-in --tests vote --duration 1s")
        .expect(0, "Burn-in of 1 node (box)");
    let kind_of =
        |what: &str| machine.run(&format!("report {what} --format json")).json()["kind"].take();
    assert_eq!(kind_of("latest"), "burn-in");
    assert_eq!(kind_of("--fleet"), "fleet");
    assert_eq!(kind_of("--latest"), "fleet");
    assert_eq!(kind_of("--latest --nodes box"), "fleet");
    machine
        .run("report latest --fleet")
        .expect(2, "cannot be used with");
    machine
        .run("report --help")
        .expect(0, "`latest` for the newest run")
        .expect(0, "--latest is this flag's older name");
}

#[test]
fn timings_are_checked_as_a_flag_a_variable_and_a_config_key() {
    let machine = Workstation::new();
    machine
        .run("agent --coordinator unix:socket --timings stal=1s")
        .expect(2, "is not a timing");
    machine
        .run_with(&[("FLEETCTL_TIMINGS", "lease=1s")], "nodes")
        .expect(2, "FLEETCTL_TIMINGS: silence and lease must");
    let config = "[agent]\ntimings = { stall = '2h' }\n";
    fs::write(machine.home.path().join("config.toml"), config).unwrap();
    machine
        .run("agent --coordinator unix:socket --config config.toml")
        .expect(2, "line 2: timings: stall needs a duration");
}
