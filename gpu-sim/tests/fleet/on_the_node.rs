//! Commands that run beside a standing agent: `health`, `doctor`, `let-go`, and a second agent.

use gpu_sim::Cluster;

use crate::harness::*;

fn on(cluster: &Cluster, node: &str, arguments: &str) -> Outcome {
    let command = cluster
        .world
        .command_on(node, gpu_sim::beside_this_program("fleetctl").unwrap());
    Outcome::of(spawn(command.unwrap(), arguments))
}

/// The processes that have loaded the node's simulated driver.
fn with_cards_open(cluster: &Cluster, node: &str) -> usize {
    let folder = cluster.world.folder_of(node).unwrap().to_str().unwrap();
    let has = |entry: &std::fs::DirEntry, file, text: &str| {
        std::fs::read(entry.path().join(file))
            .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
    };
    std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter(|it| has(it, "environ", folder) && has(it, "maps", "libgpu_sim"))
        .count()
}

#[test]
fn health_answers_each_caller_in_its_own_statuses() {
    let mut cluster = cluster(&[
        TWO_NODES,
        &fault("n2/gpu0", "stuck-bit", "at = 0.5, bit = 3, value = 1"),
    ]);
    let statuses = |cluster: &Cluster, node| {
        ["nagios", "npd", "slurm", "container"]
            .map(|it| on(cluster, node, &format!("health --for {it}")).status)
    };
    eventually("it is untested", || {
        on(&cluster, "n1", "health").stdout.contains("never tested")
    });
    assert_eq!(statuses(&cluster, "n1"), [3, 2, 0, 0]);
    burn_in_with(&cluster, "march");
    eventually("the verdicts arrive", || {
        [statuses(&cluster, "n1"), statuses(&cluster, "n2")] == [[0; 4], [2, 1, 1, 0]]
    });
    cluster.kill(None).unwrap();
    eventually("a pass has lapsed", || statuses(&cluster, "n1")[0] == 3);
    on(&cluster, "n2", "health").says("GPU CRITICAL - gpu0 memory-stuck-bit (simulated)");
    assert_eq!(
        [
            on(&cluster, "n1", "health --no-such-flag").status,
            on(&cluster, "n1", "epilog").status
        ],
        [3, 0]
    );
}

#[test]
fn an_agent_lets_go_of_its_cards_and_takes_them_up_again() {
    let cluster = cluster(&[PAIR]);
    let running = start_burn_in(&cluster, "--nodes all --duration 10m");
    wait_for_load(&cluster.world, "n1/gpu1", 200);
    assert!(with_cards_open(&cluster, "n1") > 0);
    on(&cluster, "n1", "let-go").says("has closed its cards");
    assert_eq!(with_cards_open(&cluster, "n1"), 0);
    Outcome::of(running).expect(14, &["untested busy"; 2]);
    burn_in_with(&cluster, "march")
        .expect(14, &["untested busy"; 2])
        .says("let-go --resume");
    on(&cluster, "n1", "let-go --resume").says("watching its cards again");
    burn_in_with(&cluster, "march").expect(0, &["pass"; 2]);
}

#[test]
fn a_card_that_another_agent_has_locked_is_not_loaded() {
    let cluster = cluster(&[PAIR]);
    let job = "reproduce --yes --share-node --suspect n1/gpu0 --max-trials 1 -- sleep 600";
    let mut second = spawn(
        cluster
            .world
            .command_on("n1", gpu_sim::beside_this_program("fleetctl").unwrap())
            .unwrap(),
        job,
    );
    let locks = cluster.world.folder_of("n1").unwrap().join("locks");
    eventually("its trial has begun", || {
        std::fs::read_dir(&locks).is_ok_and(|mut all| all.next().is_some())
    });
    let outcome = Outcome::of(start_burn_in(
        &cluster,
        "--nodes all --share-node --tests march --duration 1s",
    ));
    second.kill().and_then(|()| second.wait()).unwrap();
    outcome
        .expect(14, &["untested busy", "pass"])
        .says("nother fleetctl on its node");
}

#[test]
fn doctor_names_what_is_wrong_and_the_way_out() {
    let cluster = cluster(&[TWO_NODES, &fault("n2", "driver-mismatch", "")]);
    let doctor = format!(
        "doctor --coordinator unix:{}/socket",
        cluster.world.folder().display()
    );
    assert_eq!(
        on(&cluster, "n1", &doctor)
            .says("ok       clock")
            .says("ok       cuda")
            .status,
        0
    );
    assert_eq!(
        on(&cluster, "n2", &doctor).says("PROBLEM  driver").status,
        13
    );
    let lost = on(
        &cluster,
        "n1",
        "doctor --coordinator unix:/nowhere --kernel-log /nowhere",
    );
    assert_eq!(
        lost.says("PROBLEM  coordinator")
            .says("warning  kernel log")
            .says("CAP_SYSLOG")
            .status,
        13
    );
}
