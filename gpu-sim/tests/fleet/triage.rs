//! "Which node killed my job?"

use std::fs::File;
use std::io::Write;

use gpu_sim::{CardState, Cluster, Xid};

use crate::harness::*;

const TIMEOUT: &str = "[rank0]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)\n";
const XID_48: &str = "NVRM: Xid (PCI:0000:1a:00): 48, pid=7, name=train, a double bit error\n";

#[test]
fn what_an_agent_saw_explains_a_timeout_and_nothing_is_loaded() {
    let cluster = cluster(&[TWO_NODES, &fault("n2/gpu0", "busy", "share = 0.5")]);
    let job_log = cluster.world.folder().join("job.log");
    std::fs::write(&job_log, TIMEOUT).unwrap();
    let triage = |nodes: &str| {
        let arguments = format!("triage --format json --nodes {nodes} {}", job_log.display());
        run(&cluster, &arguments)
    };
    run(&cluster, "triage --nodes all")
        .exits_with(OK)
        .says("No failure found");

    let kernel_log = cluster.world.kernel_log("n2").unwrap();
    let mut kernel_log = File::options().append(true).open(kernel_log).unwrap();
    kernel_log.write_all(XID_48.as_bytes()).unwrap();
    eventually("the Xid is known", || triage("all").status == HARDWARE);

    let outcome = triage("all");
    outcome.says("n2/gpu0 was held by pid");
    assert_eq!(outcome.findings()[0]["devices"][0], "n2/gpu0");
    assert_eq!(outcome.json["exclude"], "n2");
    assert_eq!(triage("n1").findings()[0]["code"], "collective-timeout");
    assert_eq!(loaded_ms(&cluster.world, "n1/gpu0"), 0);
}

#[test]
fn a_node_that_is_silent_or_cannot_read_its_log_is_not_called_clean() {
    let world = world(&[TWO_NODES]);
    std::fs::remove_file(world.kernel_log("n1").unwrap()).unwrap();
    let mut cluster = Cluster::start(world).unwrap();
    run(&cluster, "triage --nodes n1")
        .exits_with(UNDETERMINED)
        .says("log-unreadable")
        .says("CAP_SYSLOG");

    // NVML tells only of the Xids that come after the agent has begun to listen, so each try
    // raises another.
    eventually("NVML gives the Xid instead", || {
        let xid = Xid::new(Xid::DOUBLE_BIT_ERROR, "");
        let raise_xid = |card: &mut CardState| card.xids.push(xid);
        cluster.world.change("n1/gpu0", raise_xid).unwrap();
        let outcome = run(&cluster, "triage --nodes n1");
        outcome.stdout.contains("n1/gpu0: ecc-uncorrected")
    });

    cluster.kill_agent("n2").unwrap();
    eventually("n2 is missed", || {
        let outcome = run(&cluster, "triage --nodes n2");
        outcome.stdout.contains("Exclude: n2")
    });
}

#[test]
fn with_no_coordinator_this_machine_is_read() {
    let world = world(&[PAIR]);
    let line = "NVRM: Xid (PCI:0000:28:00): 79, pid=0, gone\n";
    std::fs::write(world.kernel_log("n1").unwrap(), line).unwrap();
    run_on(&world, "n1", "triage --nodes all")
        .exits_with(HARDWARE)
        .says("n1/gpu1: card-lost");
}
