//! The commands that need no daemon, and what each says of a mistake.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::TcpListener;

use fleet_proto::Test;

use crate::machine::*;

#[test]
fn with_no_gpu_the_host_is_tested_and_the_report_says_so() {
    let machine = Machine::new();
    let burn_in = "burn-in --nodes all --duration 1s";
    machine.expect(burn_in, OK, "No GPU was found on box.");

    let report = machine.json("report");
    assert_eq!(report["cause"], "none");
    assert_eq!(report["simulated"], false);
    let host = &report["devices"][0];
    assert_eq!(host["id"], "box/host");
    assert_eq!(host["verdict"], "pass");

    let mut due = BTreeSet::new();
    for name in report["scope"]["tests"].as_array().unwrap() {
        let name = name.as_str().unwrap();
        if name.parse::<Test>().unwrap().applies_to_host() {
            due.insert(name);
        }
    }
    let tests = host["tests"].as_array().unwrap().iter();
    let ran: BTreeSet<_> = tests.map(|test| test["name"].as_str().unwrap()).collect();
    assert_eq!(ran, due);
    assert!(ran.contains("march") && ran.contains("matmul"), "{ran:?}");

    let cards_only = "burn-in --nodes all --devices gpu";
    machine.expect(cards_only, ENVIRONMENT, "Nothing was tested");
}

#[test]
fn a_card_with_no_driver_is_untested_for_its_environment() {
    let machine = Machine::new();
    machine.write("bus/pci/devices/0000:65:00.0/vendor", "0x10de\n");
    machine.write("bus/pci/devices/0000:65:00.0/class", "0x030200\n");
    machine.expect(
        "burn-in --nodes all --devices gpu",
        ENVIRONMENT,
        "Next: Install the NVIDIA driver.",
    );
    machine.expect("nodes", OK, "1 on the PCI bus");
    machine.expect("nodes", OK, "no NVIDIA driver is installed");
}

#[test]
fn a_run_detaches_with_no_coordinator_and_keeps_a_second_one_out() {
    let machine = Machine::new();
    let detach = "burn-in --nodes all --tests vote --detach";
    assert_eq!(machine.expect(detach, OK, "fleetctl watch 1"), "1\n");
    machine.expect("burn-in --nodes all", ERROR, "already running");
    machine.expect("runs", OK, "running");
    machine.expect("cancel 1", OK, "Run 1 is cancelled");
    machine.expect(&format!("{detach} --duration 2s"), OK, "fleetctl watch 2");
    machine.expect("watch", OK, "No fault found");
}

#[test]
fn mistakes_get_their_cause_and_the_way_out() {
    let machine = Machine::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let on_a_taken_port = format!("coordinator --listen {}", taken.local_addr().unwrap());
    let nowhere = machine.path("socket");
    let with_no_coordinator = format!(
        "burn-in --nodes all --coordinator unix:{}",
        nowhere.display()
    );
    let refused = |arguments: &str, status, words| {
        assert_eq!(machine.expect(arguments, status, words), "", "{arguments}");
    };

    refused(
        &on_a_taken_port,
        ERROR,
        "it is in use. Stop whatever holds it, or choose another with --listen",
    );
    refused(
        "coordinator --listen http://127.0.0.1:0",
        ERROR,
        "pass --insecure",
    );
    refused(
        "coordinator --listen 127.0.0.1:0 --database postgres://me:secret@localhost/fleet",
        ERROR,
        "put it in PGPASSWORD",
    );
    refused(&with_no_coordinator, ERROR, "cannot reach the coordinator");
    refused("burn-in --nodes bax", ERROR, "The nearest names: box");
    refused(
        "burn-in --nodes all --max-parallel-per rack=2",
        ERROR,
        "none of these nodes has the label rack",
    );
    refused(
        "runs --data-dir /dev/null/store",
        ERROR,
        "choose another with --data-dir",
    );
    refused("report", ERROR, "there is no run yet");
    refused("worker box/host", ERROR, "for the agent's own use");

    for (options, words) in [
        ("--max-kw-per rack", "KEY=VALUE"),
        ("--duration 10", "such as 90s"),
        ("--duration 100years", "at most 30 days"),
        ("--tests marsh", "the tests are heat, copy, march"),
        ("--devices host --tests heat", "applies to a host"),
        ("--expect-nodes 16", "names and not a count"),
    ] {
        refused(&format!("burn-in --nodes all {options}"), USAGE, words);
    }
}

#[test]
fn a_mistake_in_a_suite_names_its_line_and_the_nearest_right_word() {
    let machine = Machine::new();
    for (mistake, words) in [
        (
            "[thresholds]\nslower_precent = 5",
            "line 3: \"slower_precent\" is unknown; the nearest is slower_percent",
        ),
        (
            "tests = ['marsh']",
            "line 2: \"marsh\" is no test; the nearest is march",
        ),
        (
            "[expect]\n\nvbois = '1'",
            "line 4: \"vbois\" is unknown; the nearest is vbios",
        ),
    ] {
        // As Windows would save it, which must not shift the lines' numbers.
        let suite = format!("\u{feff}duration = '1s'\n{mistake}").replace('\n', "\r\n");
        machine.write("own.toml", &suite);
        machine.expect("suites own.toml", ERROR, words);
    }
    machine.expect("suites", OK, "acceptance");
}

#[test]
fn triage_reads_folders_and_standard_input_and_keeps_the_terminal_safe() {
    let machine = Machine::new();
    let with_escapes = "ok\n\x1b]0;title\x07CUDA error: out of memory \u{9b}2J\n";
    let crash = machine.write("job/rank1/err", with_escapes);
    machine.write("job/empty", "");

    let printed = machine.expect("triage job", CAPACITY, "job/rank1/err:2:");
    assert!(printed.contains("job/empty: it is empty"), "{printed}");
    let is_unsafe = |character: char| character.is_control() && character != '\n';
    assert!(!printed.contains(is_unsafe), "{printed:?}");

    let mut piped = machine.command("triage");
    piped.stdin(File::open(crash).unwrap());
    assert_eq!(piped.output().unwrap().status.code(), Some(CAPACITY));
    machine.expect("triage job/empty", UNDETERMINED, "it is empty");
    machine.expect("triage nowhere", ERROR, "cannot find nowhere");
}

#[test]
fn operators_add_rules_and_their_mistakes_are_named() {
    const SIGNATURE: &str =
        "[[signature]]\ncode = 'no-seat'\npattern = 'no seats'\nexample = 'no seats left'\n";
    const FINDING: &str = "[[finding]]\ncode = 'no-seat'\ncause = 'capacity'\n\
        action = 'raise-limit'\nsummary = 'No licence is free.'\nnext_step = 'Wait.'\n";
    let machine = Machine::new();
    machine.write("log", "lic: no seats left\n");
    machine.expect("triage log", OK, "No failure found");

    let triage_with = |rules: &str, status, words| {
        machine.write("rules.toml", rules);
        machine.expect("triage log --rules rules.toml", status, words);
    };
    let with_pattern = |pattern| SIGNATURE.replace("'no seats'", pattern) + FINDING;
    triage_with(&with_pattern("'no seats'"), CAPACITY, "No licence is free.");
    triage_with(SIGNATURE, ERROR, "Add a [[finding]] for it");
    triage_with(&with_pattern("'(no'"), ERROR, "is not a regex");
    let never_matches = with_pattern("'seats$'");
    triage_with(&never_matches, ERROR, "does not match its own example");
    triage_with(&FINDING.replace("no-seat", "card-lost"), ERROR, "is taken");
    triage_with(&FINDING.replace("cause", "couse"), ERROR, "line 3");
}

#[test]
fn explain_takes_xids_cuda_errors_and_finding_codes() {
    let machine = Machine::new();
    machine.expect("explain xid 79", OK, "fallen off the bus");
    machine.expect("explain 77", OK, "cudaErrorIllegalAddress");
    machine.expect("explain CUDA_ERROR_LAUNCH_FAILED", OK, "Only a new process");
    machine.expect("explain memory-stuck-bit", OK, "One bit at one address");
    machine.expect("explain card-lots", ERROR, "The nearest is card-lost");
    machine.expect("explain xid 9999", ERROR, "unknown, and not harmless");
}

#[test]
fn a_table_is_judged_as_a_file_and_from_the_store_where_it_counts_once() {
    let machine = Machine::new();
    let failures = "a,n1,0,fail\n".repeat(12);
    let passes = "a,n1,1,pass\na,n2,0,pass\n".repeat(40);
    let table = format!("job,node,gpu,outcome\n{failures}{passes}");
    machine.write("jobs.csv", &table);

    machine.expect("analyze", UNDETERMINED, "No run passed or failed");
    let blame = "n1/gpu0: failures-follow-card";
    machine.expect("analyze jobs.csv", HARDWARE, blame);
    let import = "analyze --import jobs.csv";
    machine.expect(import, OK, "Stored 92 runs");
    machine.expect(import, OK, "Stored 0 runs; 92 had been");
    let counts = "12 of 12 runs failed, and 0 of 80 others";
    machine.expect("analyze", HARDWARE, counts);
    machine.expect("history n1/gpu0", OK, "12 of 12 jobs on it failed");
}

#[test]
fn jobs_are_refused_without_tls_and_where_there_is_no_card() {
    let machine = Machine::new();
    let plain = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = plain.local_addr().unwrap();
    let without_tls = format!("agent --coordinator http://{address} --allow-jobs");
    machine.expect(&without_tls, ERROR, "needs TLS or a Unix socket");

    let agent = "agent --coordinator unix:socket --allow-jobs";
    let as_no_one = format!("{agent} --job-user no-such-user");
    machine.expect(&as_no_one, ERROR, "there is no user");
    if rustix::process::geteuid().is_root() {
        machine.expect(agent, ERROR, "say with --job-user");
    }

    machine.expect("reproduce -- true", ERROR, "no node of box has 1 GPU");
    let one_value = "reproduce --vary BATCH=2 -- true";
    machine.expect(one_value, USAGE, "two or more values");
}

#[test]
fn quarantine_needs_a_scheduler() {
    let machine = Machine::new();
    machine.expect("quarantine", USAGE, "fleetctl: say with --scheduler");
    machine.expect(
        "coordinator --quarantine",
        ERROR,
        "--quarantine needs --scheduler",
    );
}
