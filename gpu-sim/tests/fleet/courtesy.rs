//! A burn-in harms no one's work.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use rustix::pty;

use crate::harness::*;

#[test]
fn a_node_with_a_busy_card_is_left_alone_unless_it_is_shared() {
    let cluster = cluster(&[PAIR, &fault("n1/gpu1", "busy", "share = 0.01")]);
    let loaded =
        || ["n1/gpu0", "n1/gpu1"].map(|card| cluster.world.card(card).unwrap().loaded_ms > 0);
    run(&cluster, "burn-in --nodes all --format json")
        .expect(14, &["untested busy"; 3])
        .says("--share-node");
    assert_eq!(loaded(), [false, false]);
    run(
        &cluster,
        "burn-in --nodes all --format json --share-node --duration 1s",
    )
    .expect(14, &["pass", "untested busy", "untested busy"]);
    assert_eq!(loaded(), [true, false]);
}

#[test]
fn a_desktop_is_not_busy_and_keeps_some_memory() {
    let outcome = burn_in(&cluster(&[PAIR, &fault("n1/gpu0", "desktop", "")]));
    outcome
        .expect(0, &["pass"; 2])
        .says("left free for the desktop");
    let coverage = |key: &str| {
        outcome.json["devices"][0]["coverage"][key]
            .as_u64()
            .unwrap()
    };
    assert!(
        coverage("headroom_bytes") > 0
            && coverage("tested_bytes") + coverage("headroom_bytes") <= coverage("free_bytes")
    );
}

#[test]
fn a_worker_gives_its_card_up_to_a_newcomer_and_the_node_with_it() {
    let cluster = cluster(&[
        PAIR,
        &fault("n1/gpu0", "busy", "share = 0.001, after_s = 1"),
    ]);
    Outcome::of(start_burn_in(&cluster, "--nodes all --duration 1h"))
        .expect(14, &["untested busy"; 2])
        .says("gave it up");
    assert!(
        ["n1/gpu0", "n1/gpu1"].iter().all(|card| cluster
            .world
            .card(card)
            .unwrap()
            .clients
            .is_empty())
    );
}

#[test]
fn on_a_terminal_several_nodes_are_loaded_only_after_a_yes() {
    let cluster = cluster(&[TWO_NODES]);
    let answering = |answer: &str| {
        let keyboard = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
        pty::unlockpt(&keyboard).unwrap();
        let terminal =
            pty::ioctl_tiocgptpeer(&keyboard, pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY)
                .unwrap();
        let mut keyboard = File::from(keyboard);
        let mut command = cluster.fleetctl();
        command.args(
            "burn-in --nodes all --devices gpu --duration 1s --tests vote --format json".split(' '),
        );
        keyboard.write_all(answer.as_bytes()).unwrap();
        Outcome::of(
            command
                .stdin(terminal)
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    };
    answering("\n")
        .expect(1, &[])
        .says("2 nodes (n[1-2])")
        .says("0.50 kW")
        .says("and end at 2")
        .says("Start? [y/N]");
    assert_eq!(cluster.world.card("n1/gpu0").unwrap().loaded_ms, 0);
    answering("y\n").expect(0, &["pass"; 2]);
}
