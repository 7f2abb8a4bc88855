//! The binary on this machine's own memory and cores, with any real GPU hidden from it.
#![allow(clippy::unwrap_used)]

mod guards;
mod outputs;
mod pages;
mod site;
mod standing;

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("bus/pci/devices")).unwrap();
        // A library that cannot be loaded stands in front of any real one.
        fs::write(folder.path().join("libnvidia-ml.so.1"), "").unwrap();
        Self(folder)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fleetctl"));
        command
            .env_clear()
            .env("FLEETCTL_NODE", "box")
            .args(arguments.split(' '))
            .stdin(Stdio::null());
        command
            .envs(["HOME", "LD_LIBRARY_PATH", "FLEETCTL_SYSFS"].map(|name| (name, self.0.path())));
        command.current_dir(self.0.path());
        command
    }

    fn write(&self, name: &str, text: &str) -> std::path::PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(&path, text))
            .unwrap();
        path
    }

    /// Checks the exit status and some words, and returns stdout.
    #[track_caller]
    fn expect(&self, arguments: &str, status: i32, words: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let all = format!("{stderr}{stdout}")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        assert!(
            output.status.code() == Some(status)
                && all.contains(words)
                && !all.contains("panicked"),
            "{}\n{stderr}{stdout}",
            output.status
        );
        stdout
    }
}

#[test]
fn with_no_gpu_the_host_is_tested_and_the_report_says_so() {
    let machine = Machine::new();
    machine.expect(
        "burn-in --nodes all --duration 1s",
        0,
        "No GPU was found on box.",
    );
    let report: Value =
        serde_json::from_str(&machine.expect("report --format json", 0, "box/host")).unwrap();
    let host = &report["devices"][0];
    assert_eq!(
        [&report["cause"], &host["id"], &host["verdict"]],
        ["none", "box/host", "pass"]
    );
    assert_eq!(
        (
            report["simulated"].as_bool(),
            host["tests"].as_array().unwrap().len()
        ),
        (Some(false), 7)
    );
    machine.expect(
        "burn-in --nodes all --devices gpu",
        13,
        "Nothing was tested",
    );
}

#[test]
fn a_card_with_no_driver_is_untested_for_its_environment() {
    let machine = Machine::new();
    let card = machine.0.path().join("bus/pci/devices/0000:65:00.0");
    fs::create_dir(&card).unwrap();
    fs::write(card.join("vendor"), "0x10de\n").unwrap();
    fs::write(card.join("class"), "0x030200\n").unwrap();
    machine.expect(
        "burn-in --nodes all --devices gpu",
        13,
        "Next: Install the NVIDIA driver.",
    );
    machine.expect("nodes", 0, "1 on the PCI bus no NVIDIA driver is installed");
}

#[test]
fn a_run_detaches_with_no_coordinator_and_keeps_a_second_one_out() {
    let machine = Machine::new();
    assert_eq!(
        machine.expect(
            "burn-in --nodes all --tests vote --detach",
            0,
            "fleetctl watch 1"
        ),
        "1\n"
    );
    machine.expect("burn-in --nodes all", 1, "already running");
    machine.expect("runs", 0, "running");
    machine.expect("cancel 1", 0, "Run 1 is cancelled");
    machine.expect(
        "burn-in --nodes all --tests vote --duration 2s --detach",
        0,
        "fleetctl watch 2",
    );
    machine.expect("watch", 0, "No fault found");
}

#[test]
fn mistakes_get_their_cause_and_the_way_out() {
    let machine = Machine::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let nowhere = machine.0.path().join("socket");
    for (arguments, status, words) in [
        (
            &*format!("coordinator --listen {}", taken.local_addr().unwrap()),
            1,
            "it is in use. Stop whatever holds it, or choose another with --listen",
        ),
        (
            "coordinator --listen http://127.0.0.1:0",
            1,
            "pass --insecure",
        ),
        (
            "coordinator --listen 127.0.0.1:0 --database postgres://me:secret@localhost/fleet",
            1,
            "put it in PGPASSWORD",
        ),
        ("burn-in --nodes all --max-kw-per rack", 2, "KEY=VALUE"),
        (
            "burn-in --nodes all --max-parallel-per rack=2",
            1,
            "none of these nodes has the label rack",
        ),
        (
            &format!(
                "burn-in --nodes all --coordinator unix:{}",
                nowhere.display()
            ),
            1,
            "cannot reach the coordinator",
        ),
        ("burn-in --nodes bax", 1, "The nearest names: box"),
        ("burn-in --nodes all --duration 10", 2, "such as 90s"),
        (
            "burn-in --nodes all --duration 100years",
            2,
            "at most 30 days",
        ),
        (
            "burn-in --nodes all --tests marsh",
            2,
            "the tests are heat, copy, march",
        ),
        (
            "burn-in --nodes all --devices host --tests heat",
            2,
            "applies to a host",
        ),
        (
            "burn-in --nodes all --expect-nodes 16",
            2,
            "names and not a count",
        ),
        (
            "runs --data-dir /dev/null/store",
            1,
            "choose another with --data-dir",
        ),
        ("report", 1, "there is no run yet"),
        ("worker box/host", 1, "for the agent's own use"),
    ] {
        assert_eq!(machine.expect(arguments, status, words), "");
    }
}

#[test]
fn triage_reads_folders_and_standard_input_and_keeps_the_terminal_safe() {
    let machine = Machine::new();
    let crash = machine.write(
        "job/rank1/err",
        "ok\n\x1b]0;title\x07CUDA error: out of memory \u{9b}2J\n",
    );
    machine.write("job/empty", "");
    let out = machine.expect("triage job", 12, "job/rank1/err:2:");
    assert!(
        out.contains("job/empty: it is empty")
            && !out.contains(|c: char| c.is_control() && c != '\n'),
        "{out:?}"
    );
    let piped = machine
        .command("triage")
        .stdin(fs::File::open(crash).unwrap())
        .output()
        .unwrap();
    assert_eq!(piped.status.code(), Some(12));
    machine.expect("triage job/empty", 14, "it is empty");
    machine.expect("triage nowhere", 1, "cannot find nowhere");
}

#[test]
fn operators_add_rules_and_their_mistakes_are_named() {
    let machine = Machine::new();
    machine.write("log", "lic: no seats left\n");
    let signature =
        "[[signature]]\ncode = 'no-seat'\npattern = 'no seats'\nexample = 'no seats left'\n";
    let finding = "[[finding]]\ncode = 'no-seat'\ncause = 'capacity'\naction = 'raise-limit'\n\
                   summary = 'No licence is free.'\nnext_step = 'Wait.'\n";
    machine.expect("triage log", 0, "No failure found");
    for (rules, status, words) in [
        (format!("{signature}{finding}"), 12, "No licence is free."),
        (signature.into(), 1, "Add a [[finding]] for it"),
        (
            signature.replace("'no seats'", "'(no'") + finding,
            1,
            "is not a regex",
        ),
        (
            signature.replace("'no seats'", "'seats$'") + finding,
            1,
            "does not match its own example",
        ),
        (finding.replace("no-seat", "card-lost"), 1, "is taken"),
        (finding.replace("cause", "couse"), 1, "line 3"),
    ] {
        machine.write("rules.toml", &rules);
        machine.expect("triage log --rules rules.toml", status, words);
    }
}

#[test]
fn explain_takes_xids_cuda_errors_and_finding_codes() {
    let machine = Machine::new();
    machine.expect("explain xid 79", 0, "fallen off the bus");
    machine.expect("explain 77", 0, "cudaErrorIllegalAddress");
    machine.expect("explain CUDA_ERROR_LAUNCH_FAILED", 0, "Only a new process");
    machine.expect("explain memory-stuck-bit", 0, "One bit at one address");
    machine.expect("explain card-lots", 1, "The nearest is card-lost");
    machine.expect("explain xid 9999", 1, "unknown, and not harmless");
}

#[test]
fn a_table_is_judged_as_a_file_and_from_the_store_where_it_counts_once() {
    let machine = Machine::new();
    let rows = "a,n1,0,fail\n".repeat(12) + &"a,n1,1,pass\na,n2,0,pass\n".repeat(40);
    machine.write("jobs.csv", &format!("job,node,gpu,outcome\n{rows}"));
    machine.expect("analyze", 14, "No run passed or failed");
    machine.expect("analyze jobs.csv", 10, "n1/gpu0: failures-follow-card");
    machine.expect("analyze --import jobs.csv", 0, "Stored 92 runs");
    machine.expect("analyze --import jobs.csv", 0, "Stored 0 runs; 92 had been");
    machine.expect("analyze", 10, "12 of 12 runs failed, and 0 of 80 others");
    machine.expect("history n1/gpu0", 0, "12 of 12 jobs on it failed");
}

#[test]
fn jobs_are_refused_without_tls_and_where_there_is_no_card() {
    let machine = Machine::new();
    machine.expect(
        "agent --coordinator http://127.0.0.1:1 --allow-jobs",
        1,
        "needs TLS or a Unix socket",
    );
    machine.expect(
        "agent --coordinator unix:socket --allow-jobs --job-user no-such-user",
        1,
        "there is no user",
    );
    if rustix::process::geteuid().is_root() {
        machine.expect(
            "agent --coordinator unix:socket --allow-jobs",
            1,
            "say with --job-user",
        );
    }
    machine.expect("reproduce -- true", 1, "no node of box has 1 GPU");
    machine.expect("reproduce --vary BATCH=2 -- true", 2, "two or more values");
}
