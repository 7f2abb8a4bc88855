//! Choosing nodes, and looking after runs.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::*;

const RACKS: &str = "[[node]]\nnames = 'gpu[09-10]'\ngpus = ['TITAN Xp']\nlabels = { rack = 'r1' }\n\
                     [[node]]\nnames = 'gpu11'\ngpus = ['TITAN V']\nlabels = { rack = 'r2' }\n\
                     [[node]]\nnames = 'login'\n";

#[test]
fn nodes_are_chosen_by_hostlist_or_label_and_a_typo_starts_nothing() {
    let cluster = cluster(&[RACKS]);
    run(&cluster, "nodes").says("gpu[09-10]  online  1 x TITAN Xp");
    run(&cluster, "burn-in --nodes gpu[09-10],gpu1")
        .expect(1, &[])
        .says("no node is called gpu1. The nearest names: gpu10, gpu11");
    run(&cluster, "burn-in --nodes gpu[10-09]")
        .expect(2, &[])
        .says("runs backwards");
    run(&cluster, "runs").says("No run yet");

    let outcome = Outcome::of(start_burn_in(
        &cluster,
        "--nodes rack=r2 --duration 1s --tests patterns",
    ));
    outcome
        .expect(0, &["pass"])
        .says("heat, copy, march, address,")
        .says("host memory and cores (left out");
    assert_eq!(
        (
            outcome.json["scope"]["hostlist"].as_str(),
            cluster.world.card("gpu09/gpu0").unwrap().loaded_ms
        ),
        (Some("gpu11"), 0)
    );
    Outcome::of(start_burn_in(&cluster, "--nodes login"))
        .expect(13, &[])
        .says("nothing-to-test");
}

#[test]
fn offline_and_absent_nodes_are_untested() {
    let mut cluster = cluster(&[TWO_NODES]);
    cluster.kill(Some("n2")).unwrap();
    cluster.wait_for_agents().unwrap();
    let outcome = Outcome::of(start_burn_in(
        &cluster,
        "--nodes all --expect-nodes n[1-3] --duration 1s --tests vote",
    ));
    outcome
        .expect(
            14,
            &[
                "pass",
                "untested node-unreachable",
                "untested node-unreachable",
            ],
        )
        .says("is offline")
        .says("has joined");
}

#[test]
fn max_parallel_loads_one_node_after_the_other() {
    let cluster = cluster(&[TWO_NODES]);
    let mut child = start_burn_in(
        &cluster,
        "--nodes all --max-parallel 1 --duration 1s --tests vote",
    );
    eventually("the run ends", || {
        // In this order, a hand-over between the two looks is not taken for an overlap.
        assert!(
            ["n2/gpu0", "n1/gpu0"].iter().any(|card| cluster
                .world
                .card(card)
                .unwrap()
                .clients
                .is_empty())
        );
        child.try_wait().unwrap().is_some()
    });
    Outcome::of(child)
        .expect(0, &["pass"; 2])
        .says("up to 0.25 kW");
}

#[test]
fn a_cap_in_kilowatts_holds_and_a_dry_run_shows_it() {
    let cluster = cluster(&[RACKS]);
    let options = "--nodes gpu[09-11] --duration 1s --tests vote --max-kw-per rack=0.3";
    let plan = Outcome::of(start_burn_in(&cluster, &format!("{options} --dry-run"))).json;
    assert_eq!(
        (plan["peak_gpu_kw"].as_f64(), plan["seconds"].as_f64()),
        (Some(0.55), Some(2.0))
    );
    run(&cluster, "burn-in --nodes all --max-kw 0.2")
        .expect(1, &[])
        .says("may draw 250 W, past the limit");
    run(&cluster, "runs").says("No run yet");

    let mut child = start_burn_in(&cluster, options);
    eventually("the run ends", || {
        assert!(
            ["gpu10/gpu0", "gpu09/gpu0"].iter().any(|card| cluster
                .world
                .card(card)
                .unwrap()
                .clients
                .is_empty())
        );
        child.try_wait().unwrap().is_some()
    });
    Outcome::of(child)
        .expect(0, &["pass"; 3])
        .says("at most 0.3 kW for each rack");
}

#[test]
fn ctrl_c_stops_the_load_everywhere_and_keeps_what_was_found() {
    let cluster = cluster(&[
        TWO_NODES,
        &fault("n1", "bad-sm", "sm = 3, unit = 'fp32', rate = 0.01"),
    ]);
    let child = start_burn_in(&cluster, "--nodes all --duration 1h --tests vote");
    eventually("the error is stored", || {
        run(&cluster, "report --format json").json["devices"][0]["verdict"] == "suspect"
    });
    wait_for_load(&cluster.world, "n2/gpu0", 3000);
    signal(child.id(), Signal::INT);
    let outcome = Outcome::of(child);
    outcome.expect(10, &["suspect error-not-confirmed", "untested cancelled"]);
    assert!(
        outcome.json["run"]["state"] == "cancelled"
            && outcome.json["devices"][0]["tests"][0]["rounds"].as_u64() > Some(0)
    );
    assert!(
        ["n1/gpu0", "n2/gpu0"].iter().all(|card| cluster
            .world
            .card(card)
            .unwrap()
            .clients
            .is_empty())
    );
}

#[test]
fn a_detached_run_is_listed_watched_and_reported_and_another_cancelled() {
    let cluster = cluster(&[PAIR]);
    assert_eq!(
        run(
            &cluster,
            "burn-in --nodes all --devices gpu --duration 1s --tests march --detach"
        )
        .stdout,
        "1\n"
    );
    let watched = run(&cluster, "watch 1 --format json");
    assert_eq!(
        watched.expect(0, &["pass"; 2]).stdout,
        run(&cluster, "report 1 --format json").stdout
    );

    assert_eq!(
        Outcome::of(start_burn_in(&cluster, "--nodes n1 --suite soak --detach")).json["id"],
        2
    );
    wait_for_load(&cluster.world, "n1/gpu0", 0);
    run(&cluster, "report --format json").expect(14, &["untested not-finished"; 2]);
    run(&cluster, "nodes").says("in run 2");
    run(&cluster, "cancel 2").says("Run 2 is cancelled");
    run(&cluster, "cancel 1").says("had already finished");
    run(&cluster, "report 3")
        .expect(1, &[])
        .says("the newest is 2");
    let runs = run(&cluster, "runs --format json").json;
    assert_eq!(
        [
            &runs[0]["state"],
            &runs[0]["cause"],
            &runs[1]["state"],
            &runs[1]["cause"]
        ],
        ["cancelled", "undetermined", "finished", "none"]
    );
}

#[test]
fn the_runner_passes_on_output_and_status_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-sim"));
    command
        .current_dir(&folder)
        .env("TMPDIR", folder.path())
        .arg("run")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/fleets/demo.toml"));
    let outcome = Outcome::of(spawn(
        command,
        "-- burn-in --nodes n02 --devices gpu --duration 1s",
    ));
    outcome
        .expect(10, &[])
        .says("SIMULATED")
        .says("Next: Drain n02");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
