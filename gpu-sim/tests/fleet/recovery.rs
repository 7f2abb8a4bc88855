//! Whatever dies, no load is left running, no card is blamed, and none passes untested.

use gpu_sim::beside_this_program;
use rustix::process::Signal;

use crate::harness::*;

#[test]
fn a_worker_that_is_killed_is_tried_once_more_and_then_leaves_its_card_untested() {
    let cluster = cluster(&[PAIR]);
    let child = start_burn_in(&cluster, "--nodes all --duration 4s --tests march");
    let workers = ["n1/gpu0", "n1/gpu1"].map(|card| wait_for_load(&cluster.world, card, 300));
    workers
        .into_iter()
        .for_each(|worker| signal(worker, Signal::KILL));
    let next_worker = || {
        cluster
            .world
            .card("n1/gpu0")
            .unwrap()
            .clients
            .iter()
            .map(|it| it.0)
            .find(|&pid| pid != workers[0])
    };
    eventually("the second try begins", || next_worker().is_some());
    signal(next_worker().unwrap(), Signal::KILL);
    Outcome::of(child)
        .expect(14, &["untested tool-failed", "pass"])
        .says("worker was killed by signal 9");
}

#[test]
fn a_killed_agent_takes_its_load_with_it_and_its_successor_does_not_resume_it() {
    let mut cluster = cluster(&[PAIR]);
    let child = start_burn_in(&cluster, "--nodes all --duration 1h");
    wait_for_load(&cluster.world, "n1/gpu0", 500);
    cluster.kill(Some("n1")).unwrap();
    wait_for_rest(&cluster.world, "n1/gpu0");
    cluster.start_agent("n1").unwrap();
    Outcome::of(child)
        .expect(14, &["untested node-unreachable"; 2])
        .says("restarted during the test");
}

#[test]
fn a_run_goes_on_from_the_store_after_the_coordinator_is_killed() {
    let mut cluster = cluster(&[
        TWO_NODES,
        &fault("n1", "stuck-bit", "at = 0.5, bit = 1, value = 1"),
    ]);
    let child = start_burn_in(&cluster, "--nodes all --duration 2s --max-parallel 1");
    wait_for_load(&cluster.world, "n1/gpu0", 500);
    cluster.kill(None).unwrap();
    wait_for_rest(&cluster.world, "n1/gpu0");
    cluster.start_coordinator().unwrap();
    Outcome::of(child).expect(10, &["fail memory-stuck-bit", "pass"]);
}

#[test]
fn without_a_coordinator_the_lease_runs_out_and_the_load_stops() {
    let mut cluster = cluster(&["[[node]]\nnames = 'n1'\ngpus = ['TITAN Xp']\n"]);
    Outcome::of(start_burn_in(
        &cluster,
        "--nodes all --duration 1h --detach",
    ));
    wait_for_load(&cluster.world, "n1/gpu0", 0);
    cluster.kill(None).unwrap();
    wait_for_rest(&cluster.world, "n1/gpu0");
    cluster.start_coordinator().unwrap();
    cluster.wait_for_agents().unwrap();
    run(&cluster, "watch --format json")
        .expect(14, &["untested node-unreachable"])
        .says("lost the coordinator");
}

#[test]
fn a_frozen_or_killed_lone_command_leaves_no_load_and_its_run_is_closed() {
    let world = world(&[PAIR]);
    let fleetctl = |arguments| {
        spawn(
            world
                .command_on("n1", beside_this_program("fleetctl").unwrap())
                .unwrap(),
            arguments,
        )
    };
    let mut child = fleetctl("burn-in --nodes all --devices gpu --duration 1h");
    wait_for_load(&world, "n1/gpu0", 500);
    signal(child.id(), Signal::STOP);
    wait_for_rest(&world, "n1/gpu0");
    child.kill().and_then(|()| child.wait()).unwrap();
    Outcome::of(fleetctl("report --format json"))
        .expect(14, &["untested cancelled"; 2])
        .says("was killed, or its machine went down");
}
