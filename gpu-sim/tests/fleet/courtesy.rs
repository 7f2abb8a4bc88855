//! A burn-in harms no one's work.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use gpu_sim::Cluster;
use rustix::pty;

use crate::harness::*;
use crate::scenario::Scenario;

scenarios!(a_desktop_is_not_busy_and_keeps_some_memory);

fn a_desktop_is_not_busy_and_keeps_some_memory(scenario: Scenario) {
    let outcome = scenario.burn_in(&[PAIR, &fault("n1/gpu0", "desktop", "")]);
    outcome
        .expect(OK, &["pass"; 2])
        .says("left free for the desktop");

    let coverage = &outcome.devices()[0]["coverage"];
    let headroom = coverage["headroom_bytes"].as_u64().unwrap();
    let tested = coverage["tested_bytes"].as_u64().unwrap();
    let free = coverage["free_bytes"].as_u64().unwrap();
    assert!(headroom > 0, "{coverage}");
    assert!(tested + headroom <= free, "{coverage}");
}

#[test]
#[ignore = "slow"]
fn a_node_with_a_busy_card_is_left_alone_unless_it_is_shared() {
    let cluster = cluster(&[PAIR, &fault("n1/gpu1", "busy", "share = 0.01")]);
    let was_loaded = |card| loaded_ms(&cluster.world, card) > 0;

    // The third device is the host, which the busy card's job needs too.
    run(&cluster, "burn-in --nodes all --format json")
        .expect(UNDETERMINED, &["untested busy"; 3])
        .says("--share-node");
    assert!(!was_loaded("n1/gpu0"));
    assert!(!was_loaded("n1/gpu1"));

    let sharing = "burn-in --nodes all --format json --share-node --duration 1s --tests march";
    run(&cluster, sharing).expect(UNDETERMINED, &["pass", "untested busy", "untested busy"]);
    assert!(was_loaded("n1/gpu0"));
    assert!(!was_loaded("n1/gpu1"));
}

#[test]
#[ignore = "slow"]
fn a_worker_gives_its_card_up_to_a_newcomer_and_the_node_with_it() {
    let newcomer = fault("n1/gpu0", "busy", "share = 0.001, after_s = 1");
    let cluster = cluster(&[PAIR, &newcomer]);
    burn_in(&cluster, "--nodes all --duration 1h")
        .expect(UNDETERMINED, &["untested busy"; 2])
        .says("gave it up");
    assert!(workers_on(&cluster.world, "n1/gpu0").is_empty());
    assert!(workers_on(&cluster.world, "n1/gpu1").is_empty());
}

/// Runs a burn-in whose standard input is a terminal, on which `answer` has been typed.
fn burn_in_on_a_terminal(cluster: &Cluster, answer: &str) -> Outcome {
    let flags = pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY;
    let keyboard = pty::openpt(flags).unwrap();
    pty::unlockpt(&keyboard).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    let mut keyboard = File::from(keyboard);
    keyboard.write_all(answer.as_bytes()).unwrap();

    let arguments = "burn-in --nodes all --devices gpu --duration 1s --tests vote --format json";
    let mut command = cluster.fleetctl();
    command.args(arguments.split(' '));
    command.stdin(terminal);
    command.stdout(Stdio::piped());
    command.stderr(Stdio::piped());
    Outcome::of(command.spawn().unwrap())
}

#[test]
#[ignore = "slow"]
fn on_a_terminal_several_nodes_are_loaded_only_after_a_yes() {
    let cluster = cluster(&[TWO_NODES]);
    burn_in_on_a_terminal(&cluster, "\n")
        .is_refused_with(ERROR)
        .says("2 nodes (n[1-2])")
        .says("0.50 kW")
        .says(", until 2")
        .says("Start? [y/N]");
    assert_eq!(loaded_ms(&cluster.world, "n1/gpu0"), 0);
    burn_in_on_a_terminal(&cluster, "y\n").expect(OK, &["pass"; 2]);
}
