//! All-reduces through the simulator's NCCL, within nodes and across them.

use gpu_sim::Cluster;
use serde_json::{Value, json};

use crate::harness::*;

/// Nodes that have two cards and NCCL.
fn nccl_nodes(names: &str) -> String {
    nodes(names, &["TITAN Xp", "TITAN Xp"]) + "nccl = '2.27.5'\n"
}

fn test_nccl(cluster: &Cluster) -> Outcome {
    let options = "--nodes all --devices network --transports nccl --duration 1s";
    run(cluster, &format!("burn-in --format json {options}"))
}

fn collectives(outcome: &Outcome) -> &[Value] {
    let listed = outcome.json["network"]["collectives"].as_array();
    listed.unwrap_or_else(|| panic!("{}{}", outcome.stderr, outcome.stdout))
}

/// Asserts each all-reduce's nodes and outcome, and each finding's code and nodes.
#[track_caller]
fn expect(outcome: &Outcome, all_reduces: &str, findings: Value) {
    let describe = |collective: &Value| {
        let word = |key: &str| collective[key].as_str().unwrap();
        format!("{} {}", word("nodes"), word("outcome"))
    };
    let ran: Vec<_> = collectives(outcome).iter().map(describe).collect();
    assert_eq!(ran.join("; "), all_reduces, "{}", outcome.stdout);
    let culprits = |finding: &Value| json!([finding["code"], finding["nodes"]]);
    let found: Value = outcome.findings().iter().map(culprits).collect();
    assert_eq!(found, findings, "{}", outcome.stdout);
}

/// Whether the simulated nodes would find a real NCCL, as this machine's own programs do.
fn machine_has_nccl() -> bool {
    let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
    let path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut folders = std::env::split_paths(&path).chain(["/usr/local/cuda/lib64".into()]);
    String::from_utf8_lossy(&cache).contains("libnccl.so.2")
        || folders.any(|folder| folder.join("libnccl.so.2").exists())
}

#[test]
fn sound_nodes_pass_alone_and_together() {
    let outcome = test_nccl(&cluster(&[&nccl_nodes("n[1-2]"), "infiniband = [40]"]));
    expect(&outcome, "n1 clean; n2 clean; n[1-2] clean", json!([]));
    outcome.exits_with(OK);
    assert_eq!(outcome.json["nodes"][0]["verdict"], "pass");

    let across = &collectives(&outcome)[2];
    assert_eq!(across["ranks"], 4);
    assert_eq!(across["nccl_version"], "2.27.5");
    // Four ranks check every word of at least four rounds.
    let words = across["bytes"].as_u64().unwrap() / 4;
    assert!(words > 0 && across["checked"].as_u64().unwrap() >= 16 * words);
    // The simulated link carries 85% of its 5 GB/s.
    let bus_gb_per_s = across["bus_gb_per_s"].as_f64().unwrap();
    assert!((bus_gb_per_s - 4.25).abs() < 0.05, "{bus_gb_per_s}");
}

#[test]
fn nodes_without_the_library_or_a_card_are_listed_and_are_no_finding() {
    if machine_has_nccl() {
        return;
    }
    let fleet = [nccl_nodes("a"), nodes("cpu", &[]), TWO_NODES.into()];
    let outcome = test_nccl(&cluster(&[&fleet.concat()]));
    expect(&outcome, "a clean", json!([]));
    outcome
        .exits_with(OK)
        .says("NCCL on n[1-2] (libnccl.so.2 was not found")
        .says("NCCL on cpu (no GPU)");
}

#[test]
fn a_node_with_wrong_sums_is_named_and_kept_out_of_the_group() {
    let wrong = fault("n2/gpu1", "nccl-wrong-sums", "rate = 0.001");
    let cluster = cluster(&[&nccl_nodes("n[1-3]"), &wrong]);
    let outcome = test_nccl(&cluster);
    expect(
        &outcome,
        "n1 clean; n2 wrong-data; n2 wrong-data; n3 clean; n[1,3] clean",
        json!([["all-reduce-wrong-sums", ["n2"]]]),
    );
    outcome.exits_with(HARDWARE);
    assert_eq!(outcome.json["exclude"], "n2");

    // The finding's own command brings a sound node along, as the control.
    let replay = outcome.findings()[0]["replay"].as_str().unwrap();
    let arguments = replay.replace("fleetctl", "") + " --format json";
    expect(
        &run(&cluster, &arguments),
        "n1 clean; n2 wrong-data; n2 wrong-data",
        json!([["all-reduce-wrong-sums", ["n2"]]]),
    );
}

#[test]
fn an_error_between_nodes_ends_every_rank_and_blames_no_hardware() {
    let error = fault("n2/gpu0", "nccl-error", "code = 6, across = true");
    let outcome = test_nccl(&cluster(&[&nccl_nodes("n[1-2]"), &error]));
    expect(
        &outcome,
        "n1 clean; n2 clean; n[1-2] failed; n[1-2] failed",
        json!([["all-reduce-failed", ["n1", "n2"]]]),
    );
    outcome.exits_with(UNDETERMINED).says("a planted fault");
}

#[test]
fn a_system_error_is_set_up_and_a_slow_node_is_undetermined() {
    let error = fault("n1", "nccl-error", "code = 2, at_start = true");
    let slow = fault("n2/gpu0", "nccl-slow", "speed = 0.5");
    let outcome = test_nccl(&cluster(&[&nccl_nodes("n[1-3]"), &error, &slow]));
    expect(
        &outcome,
        "n1 failed; n1 failed; n2 slow; n2 slow; n3 clean",
        json!([["all-reduce-setup", ["n1"]], ["all-reduce-slow", ["n2"]]]),
    );
    outcome
        .exits_with(ENVIRONMENT)
        .says("ncclCommInitRank gave NCCL error 2");
}

#[test]
#[ignore = "slow"]
fn a_card_that_falls_off_the_bus_while_its_all_reduce_hangs_is_reported() {
    let hang = fault("n1/gpu0", "nccl-hang", "");
    let falls = fault("n1/gpu1", "falls-off-bus", "after_s = 1");
    let outcome = test_nccl(&cluster(&[&nccl_nodes("n1"), &hang, &falls]));
    outcome
        .exits_with(HARDWARE)
        .says("n1/gpu1 fell off the bus during an all-reduce");
    assert_eq!(outcome.findings().len(), 1, "{}", outcome.stdout);
}
