//! Whatever dies, no load is left running, no card is blamed, and none passes untested.

use rustix::process::Signal;

use crate::harness::*;

#[test]
#[ignore = "slow"]
fn a_worker_that_is_killed_is_tried_once_more_and_then_leaves_its_card_untested() {
    let cluster = cluster(&[PAIR]);
    let world = &cluster.world;
    let client = start_burn_in(&cluster, "--nodes all --duration 4s --tests march");
    let first_worker = wait_for_load(world, "n1/gpu0", 300);
    let neighbour = wait_for_load(world, "n1/gpu1", 300);
    signal(first_worker, Signal::KILL);
    signal(neighbour, Signal::KILL);

    let mut second_worker = None;
    eventually("the second try begins", || {
        let workers = workers_on(world, "n1/gpu0");
        second_worker = workers.into_iter().find(|&pid| pid != first_worker);
        second_worker.is_some()
    });
    signal(second_worker.unwrap(), Signal::KILL);
    Outcome::of(client)
        .expect(UNDETERMINED, &["untested tool-failed", "pass"])
        .says("worker was killed by signal 9");
}

#[test]
#[ignore = "slow"]
fn a_killed_agent_takes_its_load_with_it_and_its_successor_does_not_resume_it() {
    let mut cluster = cluster(&[PAIR]);
    let client = start_burn_in(&cluster, "--nodes all --duration 1h");
    wait_for_load(&cluster.world, "n1/gpu0", 500);
    cluster.kill_agent("n1").unwrap();
    wait_for_rest(&cluster.world, "n1/gpu0");
    cluster.start_agent("n1").unwrap();
    Outcome::of(client)
        .expect(UNDETERMINED, &["untested node-unreachable"; 2])
        .says("restarted during the test");
}

#[test]
#[ignore = "slow"]
fn a_run_goes_on_from_the_store_after_the_coordinator_is_killed() {
    let mut cluster = cluster(&[TWO_NODES, &stuck_bit("n1")]);
    let options = "--nodes all --duration 2s --tests march --max-parallel 1";
    let client = start_burn_in(&cluster, options);
    wait_for_load(&cluster.world, "n1/gpu0", 500);
    cluster.kill_coordinator().unwrap();
    wait_for_rest(&cluster.world, "n1/gpu0");
    cluster.start_coordinator().unwrap();
    Outcome::of(client).expect(HARDWARE, &["fail memory-stuck-bit", "pass"]);
}

#[test]
#[ignore = "slow"]
fn after_a_restart_a_run_waits_for_a_node_that_is_late_to_rejoin() {
    let mut cluster = cluster_with_timings("lease=2m,stall=3m", &[TWO_NODES]);
    let options = "--nodes all --duration 2s --tests march --max-parallel 1";
    let client = start_burn_in(&cluster, options);
    wait_for_load(&cluster.world, "n1/gpu0", 0);
    cluster.kill_coordinator().unwrap();
    cluster.kill_agent("n2").unwrap();
    cluster.start_coordinator().unwrap();
    eventually("n1 has passed", || {
        let report = run(&cluster, "report --format json").json;
        report["devices"][0]["verdict"] == "pass"
    });
    cluster.start_agent("n2").unwrap();
    Outcome::of(client).expect(OK, &["pass"; 2]);
}

#[test]
#[ignore = "slow"]
fn without_a_coordinator_the_lease_runs_out_and_the_load_stops() {
    let mut cluster = cluster_with_timings(SHORT_LEASE, &[&nodes("n1", &["TITAN Xp"])]);
    burn_in(&cluster, "--nodes all --duration 1h --detach").exits_with(OK);
    wait_for_load(&cluster.world, "n1/gpu0", 0);
    cluster.kill_coordinator().unwrap();
    wait_for_rest(&cluster.world, "n1/gpu0");
    cluster.start_coordinator().unwrap();
    cluster.wait_for_agents().unwrap();
    run(&cluster, "watch --format json")
        .expect(UNDETERMINED, &["untested node-unreachable"])
        .says("lost the coordinator");
}

#[test]
#[ignore = "slow"]
fn a_frozen_or_killed_lone_command_leaves_no_load_and_its_run_is_closed() {
    let world = world(&[PAIR]);
    let arguments = "burn-in --nodes all --devices gpu --duration 1h";
    let mut lone = spawn(fleetctl_on(&world, "n1"), arguments);
    wait_for_load(&world, "n1/gpu0", 500);
    signal(lone.id(), Signal::STOP);
    wait_for_rest(&world, "n1/gpu0");
    kill(&mut lone);
    run_on(&world, "n1", "report --format json")
        .expect(UNDETERMINED, &["untested cancelled"; 2])
        .says("was killed, or its machine went down");
}
