//! "Which node killed my job?"

use std::io::Write;

use crate::harness::*;

const TIMEOUT: &str = "[rank0]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)\n";

#[test]
fn the_agents_word_explains_a_timeout_and_nothing_is_loaded() {
    let cluster = cluster(&[TWO_NODES, &fault("n2/gpu0", "busy", "share = 0.5")]);
    let job = cluster.world.folder().join("job.log");
    std::fs::write(&job, TIMEOUT).unwrap();
    let triage = |nodes: &str| {
        run(
            &cluster,
            &format!("triage --format json --nodes {nodes} {}", job.display()),
        )
    };
    assert_eq!(
        run(&cluster, "triage --nodes all")
            .says("No failure found")
            .status,
        0
    );

    let mut kernel_log = std::fs::File::options()
        .append(true)
        .open(cluster.world.kernel_log("n2").unwrap())
        .unwrap();
    writeln!(
        kernel_log,
        "NVRM: Xid (PCI:0000:1a:00): 48, pid=7, name=train, a double bit error"
    )
    .unwrap();
    eventually("the Xid is known", || triage("all").status == 10);
    let outcome = triage("all");
    assert_eq!(
        [
            &outcome.json["findings"][0]["devices"][0],
            &outcome.json["exclude"]
        ],
        ["n2/gpu0", "n2"]
    );
    outcome.says("n2/gpu0 was held by pid");
    assert_eq!(
        triage("n1").json["findings"][0]["code"],
        "collective-timeout"
    );
    assert_eq!(cluster.world.card("n1/gpu0").unwrap().loaded_ms, 0);
}

#[test]
fn a_node_that_is_silent_or_cannot_read_its_log_is_not_called_clean() {
    let world = world(&[TWO_NODES]);
    std::fs::remove_file(world.kernel_log("n1").unwrap()).unwrap();
    let mut cluster = gpu_sim::Cluster::start(world).unwrap();
    assert_eq!(
        run(&cluster, "triage --nodes n1")
            .says("log-unreadable")
            .says("CAP_SYSLOG")
            .status,
        14
    );
    eventually("NVML gives the Xid instead", || {
        cluster
            .world
            .change("n1/gpu0", |card| card.xids.push((48, String::new())))
            .unwrap();
        run(&cluster, "triage --nodes n1")
            .stdout
            .contains("n1/gpu0: ecc-uncorrected")
    });
    cluster.kill(Some("n2")).unwrap();
    eventually("n2 is missed", || {
        run(&cluster, "triage --nodes n2")
            .stdout
            .contains("Exclude: n2")
    });
}

#[test]
fn with_no_coordinator_this_machine_is_read() {
    let world = world(&[PAIR]);
    std::fs::write(
        world.kernel_log("n1").unwrap(),
        "NVRM: Xid (PCI:0000:28:00): 79, pid=0, gone\n",
    )
    .unwrap();
    let command = world
        .command_on("n1", gpu_sim::beside_this_program("fleetctl").unwrap())
        .unwrap();
    assert_eq!(
        Outcome::of(spawn(command, "triage --nodes all"))
            .says("n1/gpu1: card-lost")
            .status,
        10
    );
}
