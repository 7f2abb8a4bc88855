//! Links, power, peers, and what the hardware says of itself.

use fleet_proto::Load;
use prost::Message;
use serde_json::{Value, json};

use crate::harness::*;

fn node(names: &str, model: &str, cards: usize) -> String {
    format!(
        "[[node]]\nnames = '{names}'\ngpus = {:?}\n",
        vec![model; cards]
    )
}

#[test]
fn a_bad_link_is_blamed_on_the_link_and_names_both_ends() {
    let riser = fault("n1/gpu0", "copy-corruption", "rate = 0.0005");
    burn_in(&cluster(&[PAIR, &riser])).expect(10, &["fail pcie-damages-copies", "pass"]);

    let bridge = fault(
        "n1/gpu2",
        "copy-corruption",
        "rate = 0.0005, peer = 'n1/gpu0'",
    );
    let outcome = burn_in_with(
        &cluster(&[&node("n1", "TITAN Xp", 3), &bridge]),
        "copy,peer",
    );
    outcome.expect(
        10,
        &[
            "suspect link-damages-copies",
            "pass",
            "suspect link-damages-copies",
        ],
    );
    let links = outcome.json["links"].as_array().unwrap();
    assert!(
        links.len() == 3
            && links
                .iter()
                .all(|link| link["direct"] == true && link["gb_per_s"].is_f64())
    );
}

#[test]
fn counters_are_read_against_their_limits_and_one_that_a_card_lacks_is_null() {
    let faults = [
        fault("a/gpu0", "ecc-corrected", "rate = 0.001"),
        fault("a/gpu1", "ecc-uncorrected", "at = 0.5"),
        fault("a/gpu2", "retired-pages", "pages = 61"),
        fault("a/gpu3", "retired-pages", "pages = 3"),
        fault("b/gpu0", "pcie-replays", "a_second = 5000"),
    ];
    let cluster = cluster(&[
        &node("a", "Tesla T4", 4),
        &node("b", "TITAN Xp", 1),
        &faults.concat(),
    ]);
    let outcome = burn_in_with(&cluster, "march");
    let verdicts = [
        "suspect ecc-rising",
        "fail ecc-failed",
        "fail memory-beyond-repair",
        "pass",
        "suspect pcie-replays",
    ];
    let corrected = |card: usize| &outcome.json["devices"][card]["health"]["ecc_corrected"];
    outcome.expect(10, &verdicts);
    assert_eq!((corrected(3), corrected(4)), (&json!(0), &Value::Null));
}

#[test]
fn sram_errors_past_their_threshold_fail_a_card_whose_results_are_right() {
    let worn = fault("a/gpu1", "sram-threshold", "");
    let outcome = burn_in_with(
        &cluster(&[&node("a", "A10", 2), &node("b", "TITAN Xp", 1), &worn]),
        "copy",
    );
    outcome
        .expect(10, &["pass", "fail memory-beyond-repair", "pass"])
        .says("SRAM");
    let flag =
        |card: usize| outcome.json["devices"][card]["health"]["sram_threshold_exceeded"].clone();
    assert_eq!(
        [0, 1, 2].map(flag),
        [json!(false), json!(true), Value::Null]
    );
}

#[test]
fn an_xid_from_before_the_run_fails_no_card() {
    let world = world(&[PAIR]);
    let line = "4,1,1000,-;NVRM: Xid (PCI:0000:1a:00): 79, pid=1, GPU has fallen off the bus.\n";
    std::fs::write(world.kernel_log("n1").unwrap(), line).unwrap();
    burn_in_with(&gpu_sim::Cluster::start(world).unwrap(), "march").expect(0, &["pass"; 2]);
}

#[test]
fn a_card_is_compared_with_its_peers() {
    let faults = [
        fault("n1/gpu0", "slow", "speed = 0.75"),
        fault("n1/gpu1", "narrow-link", "width = 4"),
        fault("n2/gpu0", "nvlink-down", ""),
        fault("n2/gpu1", "nvlink-errors", "a_second = 50"),
    ];
    let cluster = cluster(&[&node("n[1-3]", "Tesla V100-SXM2-16GB", 2), &faults.concat()]);
    let verdicts = [
        "suspect straggler",
        "suspect pcie-narrow",
        "suspect nvlink-down",
        "suspect nvlink-errors",
        "pass",
        "pass",
    ];
    burn_in_with(&cluster, "march").expect(10, &verdicts);
}

#[test]
fn lasting_heat_dead_nvlinks_and_a_slow_link_are_found_on_modules() {
    let faults = [
        fault("n1/gpu0", "thermal-cap", "clock = 0.55"),
        fault("n1/gpu1", "nvlink-down", "links = 6"),
        fault("n2/gpu2", "nvlink-slow", "speed = 0.3"),
    ];
    let cluster = cluster(&[
        &node("n1", "Tesla V100-SXM2-16GB", 3),
        &node("n2", "A100-SXM4-40GB", 4),
        &faults.concat(),
    ]);
    let verdicts = [
        "suspect slowed-by-heat",
        "suspect nvlink-down",
        "pass",
        "pass",
        "pass",
        "suspect straggler",
        "pass",
    ];
    burn_in_with(&cluster, "march,peer")
        .expect(10, &verdicts)
        .says("It has 0 NVLinks up");
}

#[test]
fn the_far_end_of_a_link_reports_its_own_errors() {
    let cluster = cluster(&[
        &node("n1", "A100-SXM4-40GB", 2),
        &fault("n1/gpu1", "nvlink-errors", "a_second = 500"),
    ]);
    // A link gets a sixtieth of the duration, and the simulator looks for load only every 25 ms.
    let outcome = Outcome::of(start_burn_in(
        &cluster,
        "--nodes all --duration 8s --tests peer",
    ));
    let report = &outcome.expect(10, &["pass", "suspect nvlink-errors"]).json;
    let in_its_own_test = report["devices"][1]["health"]["nvlink_errors"].as_u64();
    let in_all = report["findings"][0]["summary"]
        .as_str()
        .unwrap()
        .split(' ')
        .find_map(|word| word.parse().ok());
    assert!(
        in_all > in_its_own_test && in_its_own_test > Some(0),
        "{in_all:?}"
    );
}

#[test]
fn blackwells_fields_are_read_and_those_that_a_driver_lacks_are_listed() {
    let faults = [
        fault("a/gpu0", "nvlink-errors", "a_second = 50"),
        fault("a/gpu1", "part-repair-pending", ""),
        fault("a/gpu2", "unrepairable-memory", ""),
        fault("a/gpu3", "recovery-action", "action = 1"),
        fault("a/gpu4", "fabric-degraded", ""),
    ];
    let new = node("a", "B200", 6) + "driver = '590.48.01'\n";
    let old = node("b", "H100 80GB HBM3", 1) + "driver = '535.161.08'\n";
    let outcome = burn_in_with(&cluster(&[&new, &old, &faults.concat()]), "copy");
    let verdicts = [
        "suspect nvlink-errors",
        "suspect memory-repair-due",
        "fail memory-beyond-repair",
        "untested recovery-needed",
        "untested fabric-unhealthy",
        "pass",
        "pass",
    ];
    let not_tested = outcome.expect(10, &verdicts).json["not_tested"]
        .as_array()
        .unwrap();
    let mut unread = not_tested
        .iter()
        .filter_map(Value::as_str)
        .filter(|it| it.contains("the recovery action"));
    assert!(
        unread.next().unwrap().contains("on 1 card of b") && unread.next().is_none(),
        "{not_tested:?}"
    );
}

#[test]
fn a_missing_card_and_a_slow_or_dead_port_name_their_nodes() {
    let ports = |names, rates| node(names, "TITAN Xp", 2) + &format!("infiniband = {rates}\n");
    let fleet = [
        ports("n[1-2]", "[400, 400]"),
        ports("n3", "[100, 0]"),
        fault("n1/gpu1", "missing", ""),
    ];
    let outcome = burn_in_with(&cluster(&[&fleet.concat()]), "copy");
    let findings = outcome.json["findings"].as_array().unwrap();
    let named: Vec<_> = findings
        .iter()
        .map(|it| json!([it["code"], it["nodes"]]))
        .collect();
    assert_eq!(
        named,
        [
            json!(["card-missing", ["n1"]]),
            json!(["infiniband-port", ["n3"]])
        ]
    );
    outcome.says("runs at 100 Gbit/s").says("is down");
}

#[test]
fn cards_that_fail_only_together_blame_the_box() {
    let outcome = burn_in_with(
        &cluster(&[PAIR, &fault("n1", "weak-psu", "cards = 2")]),
        "heat,march",
    );
    let finding = &outcome.json["findings"][0];
    assert_eq!(
        json!([finding["component"], finding["nodes"], finding["devices"]]),
        json!(["power", ["n1"], []])
    );
    assert!(
        outcome.json["devices"]
            .as_array()
            .unwrap()
            .iter()
            .all(|card| card["verdict"] != "fail")
    );
}

#[test]
fn a_node_that_went_down_says_under_what_load_and_does_not_resume_it() {
    let mut cluster = cluster(&[PAIR]);
    let child = start_burn_in(&cluster, "--nodes all --duration 1h");
    let journal = cluster.world.folder_of("n1").unwrap().join("state/load");
    let load = || Load::decode(&*std::fs::read(&journal).unwrap_or_default()).unwrap();
    eventually("both cards are on record", || {
        load().cards == 2 && load().watts > 0
    });
    cluster.kill(Some("n1")).unwrap();
    wait_for_rest(&cluster.world, "n1/gpu1");
    std::fs::write(
        &journal,
        Load {
            boot_id: "an earlier boot".into(),
            ..load()
        }
        .encode_to_vec(),
    )
    .unwrap();
    cluster.start_agent("n1").unwrap();

    let outcome = Outcome::of(child);
    assert_eq!(
        (outcome.status, &outcome.json["findings"][0]["code"]),
        (10, &json!("node-went-down"))
    );
    outcome.says("went down when the second card joined, at ");
    assert!(!cluster.world.card("n1/gpu0").unwrap().loaded());
}
