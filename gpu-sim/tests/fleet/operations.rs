//! Choosing nodes, and looking after runs.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::*;
use crate::stored::StoredRun;

/// Two nodes in one rack, a third in another, and a node with no card.
const RACKS: &str = "
[[node]]
names = 'gpu[09-10]'
gpus = ['TITAN Xp']
labels = { rack = 'r1' }

[[node]]
names = 'gpu11'
gpus = ['TITAN V']
labels = { rack = 'r2' }

[[node]]
names = 'login'
";

/// The burn-in of the README, from end to end: every default test, a retest and its control.
#[test]
fn the_runner_finds_the_demos_bad_card_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut runner = Command::new(program("gpu-sim"));
    runner.current_dir(&folder).env("TMPDIR", folder.path());
    runner.args([
        "run",
        concat!(env!("CARGO_MANIFEST_DIR"), "/fleets/demo.toml"),
    ]);

    let burn_in = "-- burn-in --nodes n02 --devices gpu --duration 1s";
    Outcome::of(spawn(runner, burn_in))
        .exits_with(HARDWARE)
        .says("SIMULATED")
        .says("n02/gpu0: memory-stuck-bit")
        .says("Next: Drain n02");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn nodes_are_chosen_by_hostlist_or_label_and_a_typo_starts_nothing() {
    let cluster = cluster(&[RACKS]);
    run(&cluster, "nodes").says("gpu[09-10]  online  1 x TITAN Xp");
    run(&cluster, "burn-in --nodes gpu[09-10],gpu1")
        .is_refused_with(ERROR)
        .says("no node is called gpu1. The nearest names: gpu10, gpu11");
    run(&cluster, "burn-in --nodes gpu[10-09]")
        .is_refused_with(USAGE)
        .says("runs backwards");
    run(&cluster, "runs").says("No run yet");

    let outcome = burn_in(&cluster, "--nodes rack=r2 --duration 1s --tests patterns");
    outcome
        .expect(OK, &["pass"])
        .says("heat, copy, march, address,")
        .says("host memory and cores (left out");
    assert_eq!(outcome.json["scope"]["hostlist"], "gpu11");
    assert_eq!(loaded_ms(&cluster.world, "gpu09/gpu0"), 0);

    burn_in(&cluster, "--nodes login")
        .expect(ENVIRONMENT, &[])
        .says("nothing-to-test");
}

#[test]
#[ignore = "slow"]
fn offline_and_absent_nodes_are_untested() {
    let mut cluster = cluster_with_timings(SHORT_LEASE, &[TWO_NODES]);
    cluster.kill_agent("n2").unwrap();
    cluster.wait_for_agents().unwrap();
    let options = "--nodes all --expect-nodes n[1-3] --duration 1s --tests vote";
    let unreachable = "untested node-unreachable";
    burn_in(&cluster, options)
        .expect(UNDETERMINED, &["pass", unreachable, unreachable])
        .says("is offline")
        .says("has joined");
}

#[test]
#[ignore = "slow"]
fn max_parallel_loads_one_node_after_the_other() {
    let cluster = cluster(&[TWO_NODES]);
    let options = "--nodes all --max-parallel 1 --duration 1s --tests vote";
    burn_in(&cluster, options)
        .expect(OK, &["pass"; 2])
        .says("up to 0.25 kW");
    assert!(!StoredRun::newest(&cluster).tested_at_once("n1", "n2"));
}

#[test]
#[ignore = "slow"]
fn a_cap_in_kilowatts_holds_and_a_dry_run_shows_it() {
    let cluster = cluster(&[RACKS]);
    let options = "--nodes gpu[09-11] --duration 1s --tests vote --max-kw-per rack=0.3";
    let plan = burn_in(&cluster, &format!("{options} --dry-run")).json;
    assert_eq!(plan["peak_gpu_kw"], 0.55);
    assert_eq!(plan["seconds"], 2.0);
    run(&cluster, "burn-in --nodes all --max-kw 0.2")
        .is_refused_with(ERROR)
        .says("may draw 250 W, past the limit");
    run(&cluster, "runs").says("No run yet");

    burn_in(&cluster, options)
        .expect(OK, &["pass"; 3])
        .says("at most 0.3 kW for each rack");
    let stored = StoredRun::newest(&cluster);
    assert!(!stored.tested_at_once("gpu09", "gpu10"));
    assert!(stored.tested_at_once("gpu09", "gpu11"), "in two racks");
}

#[test]
#[ignore = "slow"]
fn ctrl_c_stops_the_load_everywhere_and_keeps_what_was_found() {
    let bad_sm = fault("n1", "bad-sm", "sm = 3, unit = 'fp32', rate = 0.01");
    let cluster = cluster(&[TWO_NODES, &bad_sm]);
    let client = start_burn_in(&cluster, "--nodes all --duration 1h --tests vote");
    eventually("the error is stored", || {
        let report = run(&cluster, "report --format json").json;
        report["devices"][0]["verdict"] == "suspect"
    });
    wait_for_load(&cluster.world, "n2/gpu0", 3000);
    signal(client.id(), Signal::INT);

    let outcome = Outcome::of(client);
    let verdicts = ["suspect error-not-confirmed", "untested cancelled"];
    outcome.expect(HARDWARE, &verdicts);
    assert_eq!(outcome.json["run"]["state"], "cancelled");
    let rounds = &outcome.devices()[0]["tests"][0]["rounds"];
    assert!(rounds.as_u64().unwrap() > 0);
    assert!(workers_on(&cluster.world, "n1/gpu0").is_empty());
    assert!(workers_on(&cluster.world, "n2/gpu0").is_empty());
}

#[test]
#[ignore = "slow"]
fn a_detached_run_is_listed_watched_and_reported_and_another_cancelled() {
    let cluster = cluster(&[PAIR]);
    let detach = "burn-in --nodes all --devices gpu --duration 1s --tests march --detach";
    assert_eq!(run(&cluster, detach).stdout, "1\n");
    let watched = run(&cluster, "watch 1 --format json");
    watched.expect(OK, &["pass"; 2]);
    let reported = run(&cluster, "report 1 --format json");
    assert_eq!(watched.stdout, reported.stdout);

    let loaded_before_ms = loaded_ms(&cluster.world, "n1/gpu0");
    let soak = burn_in(&cluster, "--nodes n1 --suite soak --detach");
    assert_eq!(soak.json["id"], 2);
    wait_for_load(&cluster.world, "n1/gpu0", loaded_before_ms);
    run(&cluster, "report --format json").expect(UNDETERMINED, &["untested not-finished"; 2]);
    run(&cluster, "nodes").says("in run 2");
    run(&cluster, "cancel 2").says("Run 2 is cancelled");
    run(&cluster, "cancel 1").says("had already finished");
    run(&cluster, "report 3")
        .is_refused_with(ERROR)
        .says("the newest is 2");

    let newest_first = run(&cluster, "runs --format json").json;
    assert_eq!(newest_first[0]["state"], "cancelled");
    assert_eq!(newest_first[0]["cause"], "undetermined");
    assert_eq!(newest_first[1]["state"], "finished");
    assert_eq!(newest_first[1]["cause"], "none");
}
