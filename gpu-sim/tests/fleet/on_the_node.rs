//! Commands that run beside an agent's daemon: `health`, `doctor`, `let-go`, and a second agent.

use std::path::Path;

use gpu_sim::World;

use crate::harness::*;

/// How many processes have loaded the node's simulated driver.
fn processes_with_cards_open(world: &World, node: &str) -> usize {
    let node_folder = world.folder_of(node).unwrap().to_str().unwrap();
    let mut count = 0;
    for entry in std::fs::read_dir("/proc").unwrap().flatten() {
        let has_driver = file_contains(&entry.path().join("maps"), "libgpu_sim");
        if has_driver && file_contains(&entry.path().join("environ"), node_folder) {
            count += 1;
        }
    }
    count
}

/// A file that cannot be read contains nothing, since its process may have ended.
fn file_contains(path: &Path, text: &str) -> bool {
    let bytes = std::fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).contains(text)
}

/// The exit status of `fleetctl health` for each kind of caller.
#[derive(Debug, PartialEq)]
struct HealthStatuses {
    nagios: i32,
    npd: i32,
    slurm: i32,
    container: i32,
}

impl HealthStatuses {
    const PASSED: Self = Self {
        nagios: 0,
        npd: 0,
        slurm: 0,
        container: 0,
    };
    const UNKNOWN: Self = Self {
        nagios: 3,
        npd: 2,
        ..Self::PASSED
    };
    const FAILED: Self = Self {
        nagios: 2,
        npd: 1,
        slurm: 1,
        container: 0,
    };

    fn of(world: &World, node: &str) -> Self {
        let status = |caller| run_on(world, node, &format!("health --for {caller}")).status;
        Self {
            nagios: status("nagios"),
            npd: status("npd"),
            slurm: status("slurm"),
            container: status("container"),
        }
    }
}

#[test]
#[ignore = "slow"]
fn health_answers_each_caller_in_its_own_statuses() {
    let mut cluster = cluster(&[TWO_NODES, &stuck_bit("n2/gpu0")]);
    eventually("it is untested", || {
        let health = run_on(&cluster.world, "n1", "health");
        health.stdout.contains("never tested")
    });
    let before_any_test = HealthStatuses::of(&cluster.world, "n1");
    assert_eq!(before_any_test, HealthStatuses::UNKNOWN);

    burn_in_with(&cluster, "march");
    eventually("the verdicts arrive", || {
        HealthStatuses::of(&cluster.world, "n1") == HealthStatuses::PASSED
            && HealthStatuses::of(&cluster.world, "n2") == HealthStatuses::FAILED
    });

    // With no coordinator a pass lapses, and a failure stands.
    cluster.kill_coordinator().unwrap();
    let world = &cluster.world;
    let unknown = HealthStatuses::UNKNOWN.nagios;
    eventually("the pass has lapsed", || {
        run_on(world, "n1", "health --for nagios").status == unknown
    });
    run_on(world, "n2", "health").says("GPU CRITICAL - gpu0 memory-stuck-bit (simulated)");

    // A mistake in the command must not look like a bad node, or make Slurm drain one.
    run_on(world, "n1", "health --no-such-flag").exits_with(unknown);
    run_on(world, "n1", "epilog").exits_with(OK);
}

#[test]
#[ignore = "slow"]
fn an_agent_lets_go_of_its_cards_and_takes_them_up_again() {
    let cluster = cluster(&[PAIR]);
    let world = &cluster.world;
    let running = start_burn_in(&cluster, "--nodes all --duration 10m");
    wait_for_load(world, "n1/gpu1", 200);
    assert!(processes_with_cards_open(world, "n1") > 0);

    run_on(world, "n1", "let-go").says("has closed its cards");
    assert_eq!(processes_with_cards_open(world, "n1"), 0);
    Outcome::of(running).expect(UNDETERMINED, &["untested busy"; 2]);
    burn_in_with(&cluster, "march")
        .expect(UNDETERMINED, &["untested busy"; 2])
        .says("let-go --resume");

    run_on(world, "n1", "let-go --resume").says("watching its cards again");
    burn_in_with(&cluster, "march").expect(OK, &["pass"; 2]);
}

#[test]
#[ignore = "slow"]
fn a_card_that_another_agent_has_locked_is_not_loaded() {
    let cluster = cluster(&[PAIR]);
    let job = "reproduce --yes --share-node --suspect n1/gpu0 --max-trials 1 -- sleep 600";
    let mut second_agent = spawn(fleetctl_on(&cluster.world, "n1"), job);
    let locks = cluster.world.folder_of("n1").unwrap().join("locks");
    eventually("its trial has begun", || {
        std::fs::read_dir(&locks).is_ok_and(|mut files| files.next().is_some())
    });

    let options = "--nodes all --share-node --tests march --duration 1s";
    let outcome = burn_in(&cluster, options);
    kill(&mut second_agent);
    outcome
        .expect(UNDETERMINED, &["untested busy", "pass"])
        .says("nother fleetctl on its node");
}

#[test]
#[ignore = "slow"]
fn a_link_is_not_loaded_when_its_far_card_is_taken_before_the_step() {
    let cluster = cluster(&[PAIR]);
    let first = burn_in_with(&cluster, "peer");
    first.expect(OK, &["pass"; 2]);
    let far_uuid = first.devices()[1]["uuid"].as_str().unwrap();
    let locks = cluster.world.folder_of("n1").unwrap().join("locks");
    let far_lock = std::fs::File::open(locks.join(far_uuid)).unwrap();

    let second = start_burn_in(&cluster, "--nodes all --tests peer --duration 4s");
    eventually("the far card's own test has begun", || {
        !workers_on(&cluster.world, "n1/gpu1").is_empty()
    });
    // This waits for that test to end, and so gets the card before the link's step does.
    far_lock.lock().unwrap();

    let outcome = Outcome::of(second);
    outcome
        .expect(UNDETERMINED, &["untested busy"; 2])
        .says("nother fleetctl on its node");
    assert_eq!(outcome.list("links")[0]["checked"], 0);
}

#[test]
fn doctor_names_what_is_wrong_and_the_way_out() {
    let cluster = cluster(&[TWO_NODES, &fault("n2", "driver-mismatch", "")]);
    let world = &cluster.world;
    let socket = world.folder().join("socket");
    let doctor = format!("doctor --coordinator unix:{}", socket.display());
    run_on(world, "n1", &doctor)
        .exits_with(OK)
        .says("ok       clock")
        .says("ok       cuda");
    run_on(world, "n2", &doctor)
        .exits_with(ENVIRONMENT)
        .says("PROBLEM  driver");

    let nowhere = world.folder().join("nowhere");
    let nowhere = nowhere.display();
    let misdirected = format!("doctor --coordinator unix:{nowhere} --kernel-log {nowhere}");
    run_on(world, "n1", &misdirected)
        .exits_with(ENVIRONMENT)
        .says("PROBLEM  coordinator")
        .says("warning  kernel log")
        .says("CAP_SYSLOG");
}
