//! `reproduce --trial-nodes` and `--slow`, with real jobs on several agents.

use std::fs;

use gpu_sim::Cluster;
use rustix::process::Signal;

use crate::harness::*;
use crate::jobs::{is_alive, reproduce_script, start_script};

const ONE_CARD: [&str; 1] = ["TITAN Xp"];
/// It notes its pid and that of a daemon in files named for its node, and then waits.
const WAITING_JOB: &str = "node=${FLEETCTL_DEVICE%%/*}
    setsid sleep 600 & echo $! > $node.new; mv $node.new $node.daemon
    echo $node is waiting
    echo $$ > $node.new; mv $node.new $node.pid
    wait";

fn one_card_nodes(names: &str) -> Cluster {
    cluster(&[&nodes(names, &ONE_CARD)])
}

fn wait_for_jobs(cluster: &Cluster, nodes: &[&str]) {
    let has_started = |node: &&str| cluster.world.folder().join(format!("{node}.pid")).exists();
    eventually("the jobs run", || nodes.iter().all(has_started));
}

fn has_processes(cluster: &Cluster, node: &str) -> bool {
    let folder = cluster.world.folder();
    let files = ["pid", "daemon"].map(|kind| folder.join(format!("{node}.{kind}")));
    files.iter().any(|file| file.exists() && is_alive(file))
}

#[test]
fn each_node_is_told_how_to_meet_the_others() {
    let cluster = cluster(&[&nodes("n[1-2]", &["TITAN Xp"; 2])]);
    let job = "env > ${FLEETCTL_DEVICE%%/*}.env";
    reproduce_script(&cluster, "--trial-nodes 2 --gpus 2 --max-trials 1", job)
        .concludes(UNDETERMINED, "not-reproduced")
        .says("n[1-2]: trial 1 passed");

    let variable = |node: &str, name: &str| {
        let all = fs::read_to_string(cluster.world.folder().join(format!("{node}.env"))).unwrap();
        let value = all
            .lines()
            .find_map(|line| line.strip_prefix(&format!("{name}=")));
        value.unwrap().to_owned()
    };
    for (rank, node) in ["n1", "n2"].into_iter().enumerate() {
        assert_eq!(variable(node, "FLEETCTL_NODES"), "n1,n2");
        assert_eq!(
            variable(node, "FLEETCTL_DEVICE"),
            format!("{node}/gpu0,{node}/gpu1")
        );
        assert_eq!(variable(node, "PET_NODE_RANK"), rank.to_string());
        assert_eq!(variable(node, "PET_NNODES"), "2");
        assert_eq!(variable(node, "PET_NPROC_PER_NODE"), "2");
        let endpoint = format!("127.0.0.1:{}", variable("n1", "MASTER_PORT"));
        assert_eq!(variable(node, "PET_RDZV_ENDPOINT"), endpoint);
    }
}

#[test]
fn when_one_node_fails_or_the_time_is_up_all_are_stopped_and_their_output_is_kept() {
    let cluster = one_card_nodes("n[1-3]");
    let job = format!(
        "if test $NODE_RANK = 1; then
            until test -e n1.pid -a -e n3.pid; do sleep 0.1; done
            echo 'CUDA error: an illegal memory access was encountered'; exit 3
        fi; {WAITING_JOB}"
    );
    let outcome = reproduce_script(&cluster, "--trial-nodes 3 --max-trials 1", &job);
    let trial = &outcome.json["trials"][0];
    assert_eq!(trial["outcome"], "fail");
    assert_eq!(trial["exit_status"], 3);
    let output = trial["output"].as_str().unwrap();
    assert!(output.starts_with("==> n2 <==\nCUDA error"), "{output}");
    assert!(output.contains("n3 is waiting"), "{output}");
    assert!(!has_processes(&cluster, "n1") && !has_processes(&cluster, "n3"));

    let cluster = one_card_nodes("n[1-3]");
    let options = "--trial-nodes 3 --max-trials 1 --timeout 3s --hang";
    let outcome = reproduce_script(&cluster, options, WAITING_JOB);
    assert_eq!(outcome.json["trials"][0]["reason"], "hang");
    assert!(
        ["n1", "n2", "n3"]
            .iter()
            .all(|node| !has_processes(&cluster, node))
    );
}

#[test]
fn too_few_nodes_and_bad_flags_are_refused_before_anything_runs() {
    let cluster = one_card_nodes("n[1-2]");
    for (options, message) in [
        (
            "--trial-nodes 3",
            "a trial needs 3 nodes, and only 2 can run the job (n[1-2])",
        ),
        ("--trial-nodes 257", "--trial-nodes goes from 1 to 256"),
        (
            "--trial-nodes 2 --min-trial-nodes 3",
            "cannot be more than --trial-nodes",
        ),
        ("--slow 0", "a percentage from 1 to 1000"),
        ("--metric took", "needs brackets around the figure"),
        ("--metric (took", "unclosed group"),
    ] {
        reproduce_script(&cluster, options, "touch ran").says(message);
    }
    assert!(!cluster.world.folder().join("ran").exists());
}

#[test]
fn a_job_that_cannot_start_says_where_and_why() {
    let cluster = one_card_nodes("n[1-2]");
    let outcome = run(
        &cluster,
        "reproduce --format json --trial-nodes 2 -- ./no-such-program",
    );
    outcome
        .exits_with(ENVIRONMENT)
        .says("cannot start ./no-such-program");
    assert_eq!(outcome.findings()[0]["code"], "job-cannot-run");
}

#[test]
#[ignore = "slow"]
fn a_node_that_dies_or_is_cut_off_is_named_and_no_job_is_left() {
    for harm in [Signal::KILL, Signal::STOP] {
        let cluster = cluster_with_timings(SHORT_LEASE, &[&nodes("n[1-2]", &ONE_CARD)]);
        let client = start_script(&cluster, "--trial-nodes 2", WAITING_JOB);
        wait_for_jobs(&cluster, &["n1", "n2"]);
        let agent = cluster.agent_pid("n2").unwrap();
        signal(agent, harm);
        let outcome = Outcome::of(client);
        assert!(!has_processes(&cluster, "n1"));
        if harm == Signal::STOP {
            signal(agent, Signal::CONT);
        }
        eventually("the lost node's job has ended", || {
            !has_processes(&cluster, "n2")
        });

        outcome.concludes(UNDETERMINED, "node-lost-in-trial n2");
        assert_eq!(outcome.findings()[1]["code"], "too-few-nodes");
        let trial = &outcome.json["trials"][0];
        assert_eq!(trial["outcome"], "no-evidence");
        assert!(trial["output"].as_str().unwrap().contains("n1 is waiting"));
    }
}

#[test]
#[ignore = "slow"]
fn a_bad_node_is_found_and_only_the_same_wide_job_clears_it() {
    const JOB: &str = "test $FLEETCTL_DEVICE != n3/gpu0 || test -e mended";
    let cluster = one_card_nodes("n[1-5]");
    reproduce_script(&cluster, "--trial-nodes 2 --parallel", JOB)
        .concludes(HARDWARE, "failures-follow-node node n3");
    let open_findings = || {
        run(&cluster, "report --fleet --format json")
            .findings()
            .to_vec()
    };
    let is_of_node = |finding: &serde_json::Value| finding["code"] == "failures-follow-node";
    let finding = open_findings().into_iter().find(is_of_node).unwrap();
    let retest = finding["open"]["retest"].as_str().unwrap();
    assert!(
        retest.starts_with("fleetctl reproduce --suspect n3 --trial-nodes=2 -- sh"),
        "{retest}"
    );

    fs::write(cluster.world.folder().join("mended"), "").unwrap();
    reproduce_script(
        &cluster,
        "--suspect n3 --trial-nodes 2 --max-trials 12",
        JOB,
    );
    assert!(!open_findings().iter().any(is_of_node));
}

#[test]
#[ignore = "slow"]
fn a_slow_node_is_found_by_the_rate_that_its_job_prints_and_cannot_clear_itself() {
    const OPTIONS: &str = "--trial-nodes 2 --metric ([0-9,]+)tokens/s";
    let cluster = one_card_nodes("n[1-4]");
    let job = "test $FLEETCTL_DEVICE = n2/gpu0 && echo 700tokens/s || echo 1,000tokens/s";
    reproduce_script(&cluster, OPTIONS, job)
        .concludes(HARDWARE, "failures-follow-node node n2")
        .says("taken as a rate")
        .says("1.43 times as long");

    let with_no_baseline =
        format!("{OPTIONS} --nodes n[1-2] --min-trial-nodes 2 --suspect n2 --max-trials 11");
    reproduce_script(&cluster, &with_no_baseline, job).says("for want of a trial without them");
    run(&cluster, "report --fleet").says("failures-follow-node");
}
