//! Links, power, peers, and what the hardware says of itself.

use fleet_proto::Load;
use gpu_sim::Cluster;
use prost::Message;
use serde_json::{Value, json};

use crate::harness::*;
use crate::scenario::Scenario;

scenarios!(
    a_bad_riser_is_blamed_on_the_pcie_link,
    a_bad_link_between_cards_names_both_ends,
    bad_cells_at_either_end_of_a_link_leave_the_other_card_alone,
    the_buffer_that_a_damaged_word_came_from_gets_a_march,
    a_card_that_misreads_what_arrives_leaves_the_other_card_alone,
    a_cards_own_errors_do_not_hide_a_bad_link,
    counters_and_flags_are_read_against_their_limits,
    a_card_is_compared_with_its_peers,
    a_straggler_is_found_by_the_compute_tests_alone,
    lasting_heat_dead_nvlinks_and_a_slow_link_are_found_on_modules,
    the_far_end_of_a_link_reports_its_own_errors,
    blackwells_fields_are_read_and_those_that_a_driver_lacks_are_listed,
    a_missing_card_and_a_slow_or_dead_port_name_their_nodes,
    cards_that_fail_only_together_blame_the_box,
);

const V100: &str = "Tesla V100-SXM2-16GB";

fn a_bad_riser_is_blamed_on_the_pcie_link(scenario: Scenario) {
    // Every test runs, since they all copy their results over the bad link.
    let riser = fault("n1/gpu0", "copy-corruption", "rate = 0.0005");
    scenario
        .burn_in(&[PAIR, &riser])
        .expect(HARDWARE, &["fail pcie-damages-copies", "pass"]);
}

fn a_bad_link_between_cards_names_both_ends(scenario: Scenario) {
    let keys = "rate = 0.0005, peer = 'n1/gpu0'";
    let bridge = fault("n1/gpu2", "copy-corruption", keys);
    let outcome = scenario.burn_in_with("copy,peer", &[&nodes("n1", &["TITAN Xp"; 3]), &bridge]);
    let end = "suspect link-damages-copies";
    outcome.expect(HARDWARE, &[end, "pass", end]);

    let links = outcome.list("links");
    assert_eq!(links.len(), 3, "three cards make three pairs");
    for link in links {
        assert_eq!(link["direct"], true, "{link}");
        assert!(link["gb_per_s"].is_f64(), "{link}");
    }
}

fn bad_cells_at_either_end_of_a_link_leave_the_other_card_alone(scenario: Scenario) {
    // The first fault lies in the buffer that a card sends from, and the second in the one that it
    // receives in. With this seed, both show in the first round of the link, and neither earlier.
    let fleet: [&str; _] = [
        &nodes("n[1-2]", &["TITAN Xp"; 2]),
        &fault("n1/gpu0", "address-alias", "at = 0.06, victim = 0.08"),
        &fault("n2/gpu1", "stuck-bit", "at = 0.2, bit = 2, value = 1"),
    ];
    let culprit = "suspect memory-wrong-in-link-test";
    let outcome = scenario.burn_in_with("int,peer", &fleet);
    outcome.expect(HARDWARE, &[culprit, "pass", "pass", culprit]);
    for link in outcome.list("links") {
        assert_ne!(link["wrong"], 0, "{link}");
    }
}

fn the_buffer_that_a_damaged_word_came_from_gets_a_march(scenario: Scenario) {
    // Both cells lie in the buffer that the card sends from. The victim is filled after the other,
    // so no copy is spoilt by them, and only a march finds them.
    let cells = "at = 0.06, victim = 0.12, bit = 5";
    let bridge = "rate = 0.0005, peer = 'n1/gpu0'";
    let fleet: [&str; _] = [
        PAIR,
        &fault("n1/gpu0", "coupled-bits", cells),
        &fault("n1/gpu1", "copy-corruption", bridge),
    ];
    let outcome = scenario.burn_in_with("int,peer", &fleet);
    outcome.expect(HARDWARE, &["suspect link-damages-copies"; 2]);
    let is_of_memory = |finding: &&Value| finding["code"] == "memory-wrong-in-link-test";
    let of_memory = outcome.findings().iter().find(is_of_memory);
    assert_eq!(of_memory.unwrap()["devices"], json!(["n1/gpu0"]));
}

fn a_card_that_misreads_what_arrives_leaves_the_other_card_alone(scenario: Scenario) {
    // At this size each copy has about a dozen misreads, and the card's own test seldom has one.
    let line = fault("n1/gpu0", "data-line", "bit = 14, rate = 0.00003");
    let outcome = scenario.burn_in_with("int,peer", &["scale = 256\n", PAIR, &line]);
    outcome.exits_with(HARDWARE);
    assert_eq!(outcome.devices()[1]["verdict"], "pass");
    assert_eq!(outcome.findings().len(), 1);
    assert_eq!(outcome.findings()[0]["devices"], json!(["n1/gpu0"]));
    assert_eq!(outcome.findings()[0]["component"], "memory");
}

fn a_cards_own_errors_do_not_hide_a_bad_link(scenario: Scenario) {
    let fleet: [&str; _] = [
        PAIR,
        &fault("n1/gpu1", "stuck-bit", "at = 0.2, bit = 2, value = 1"),
        &fault("n1/gpu0", "stuck-bit", "at = 0.2, bit = 2, value = 1"),
        &fault(
            "n1/gpu1",
            "copy-corruption",
            "rate = 0.0005, peer = 'n1/gpu0'",
        ),
    ];
    let outcome = scenario.burn_in_with("int,peer", &fleet);
    outcome
        .expect(HARDWARE, &["suspect link-damages-copies"; 2])
        .says("memory-wrong-in-link-test");
}

fn counters_and_flags_are_read_against_their_limits(scenario: Scenario) {
    let fleet: [&str; _] = [
        &nodes("a", &["Tesla T4"; 4]),
        &nodes("b", &["TITAN Xp"]),
        &nodes("c", &["A10"; 2]),
        &fault("a/gpu0", "ecc-corrected", "rate = 0.001"),
        &fault("a/gpu1", "ecc-uncorrected", "at = 0.5"),
        &fault("a/gpu2", "retired-pages", "pages = 61"),
        &fault("a/gpu3", "retired-pages", "pages = 3"),
        &fault("b/gpu0", "pcie-replays", "a_second = 5000"),
        &fault("c/gpu1", "sram-threshold", ""),
    ];
    let verdicts = [
        "suspect ecc-rising",
        "fail ecc-failed",
        "fail memory-beyond-repair",
        "pass",
        "suspect pcie-replays",
        "pass",
        "fail memory-beyond-repair",
    ];
    let outcome = scenario.burn_in_with("march", &fleet);
    outcome.expect(HARDWARE, &verdicts).says("SRAM");

    // What a card does not report is null, and never 0 or false.
    let health = |id: &str| {
        let card = outcome.devices().iter().find(|card| card["id"] == id);
        &card.unwrap()["health"]
    };
    assert_eq!(health("a/gpu3")["ecc_corrected"], 0);
    assert_eq!(health("b/gpu0")["ecc_corrected"], Value::Null);
    assert_eq!(health("c/gpu0")["sram_threshold_exceeded"], false);
    assert_eq!(health("c/gpu1")["sram_threshold_exceeded"], true);
    assert_eq!(health("b/gpu0")["sram_threshold_exceeded"], Value::Null);
}

fn a_card_is_compared_with_its_peers(scenario: Scenario) {
    let fleet: [&str; _] = [
        &nodes("n[1-3]", &[V100; 2]),
        &fault("n1/gpu0", "slow", "speed = 0.75"),
        &fault("n1/gpu1", "narrow-link", "width = 4"),
        &fault("n2/gpu0", "nvlink-down", ""),
        &fault("n2/gpu1", "nvlink-errors", "a_second = 50"),
    ];
    let verdicts = [
        "suspect straggler",
        "suspect pcie-narrow",
        "suspect nvlink-down",
        "suspect nvlink-errors",
        "pass",
        "pass",
    ];
    scenario
        .burn_in_with("march", &fleet)
        .expect(HARDWARE, &verdicts);
}

fn a_straggler_is_found_by_the_compute_tests_alone(scenario: Scenario) {
    let fleet: [&str; _] = [
        &nodes("n[1-3]", &["GeForce RTX 3060"]),
        &fault("n3", "slow", "speed = 0.5"),
    ];
    let outcome = scenario.burn_in_with("matmul,tensor-fp16", &fleet);
    outcome.expect(HARDWARE, &["pass", "pass", "suspect straggler"]);

    let evidence = outcome.findings()[0]["evidence"].to_string();
    assert!(evidence.contains("matmul"), "{evidence}");
    assert!(evidence.contains("tensor-fp16"), "{evidence}");
}

fn lasting_heat_dead_nvlinks_and_a_slow_link_are_found_on_modules(scenario: Scenario) {
    let fleet: [&str; _] = [
        &nodes("n1", &[V100; 3]),
        &nodes("n2", &["A100-SXM4-40GB"; 4]),
        &fault("n1/gpu0", "thermal-cap", "clock = 0.55"),
        &fault("n1/gpu1", "nvlink-down", "links = 6"),
        &fault("n2/gpu2", "nvlink-slow", "speed = 0.3"),
    ];
    let verdicts = [
        "suspect slowed-by-heat",
        "suspect nvlink-down",
        "pass",
        "pass",
        "pass",
        "suspect straggler",
        "pass",
    ];
    scenario
        .burn_in_with("march,peer", &fleet)
        .expect(HARDWARE, &verdicts)
        .says("It has 0 NVLinks up");
}

fn the_far_end_of_a_link_reports_its_own_errors(scenario: Scenario) {
    let fleet: [&str; _] = [
        &nodes("n1", &["A100-SXM4-40GB"; 2]),
        &fault("n1/gpu1", "nvlink-errors", "a_second = 500"),
    ];
    // A link gets a sixtieth of the duration, and the simulator looks for load only every 25 ms.
    let outcome = scenario.burn_in_as("--duration 8s --tests peer", &fleet);
    outcome.expect(HARDWARE, &["pass", "suspect nvlink-errors"]);

    let health = &outcome.devices()[1]["health"];
    let in_its_own_test = health["nvlink_errors"].as_u64().unwrap();
    let summary = outcome.findings()[0]["summary"].as_str().unwrap();
    let first_number = summary.split(' ').find_map(|word| word.parse().ok());
    let in_all_tests: u64 = first_number.unwrap();
    assert!(in_its_own_test > 0);
    assert!(in_all_tests > in_its_own_test, "{summary}");
}

fn blackwells_fields_are_read_and_those_that_a_driver_lacks_are_listed(scenario: Scenario) {
    let fleet = [
        &nodes("a", &["B200"; 6]),
        "driver = '590.48.01'\n",
        &nodes("b", &["H100 80GB HBM3"]),
        "driver = '535.161.08'\n",
        &fault("a/gpu0", "nvlink-errors", "a_second = 50"),
        &fault("a/gpu1", "part-repair-pending", ""),
        &fault("a/gpu2", "unrepairable-memory", ""),
        &fault("a/gpu3", "recovery-action", "action = 1"),
        &fault("a/gpu4", "fabric-degraded", ""),
    ];
    let verdicts = [
        "suspect nvlink-errors",
        "suspect memory-repair-due",
        "fail memory-beyond-repair",
        "untested recovery-needed",
        "untested fabric-unhealthy",
        "pass",
        "pass",
    ];
    let outcome = scenario.burn_in_with("copy", &fleet);
    outcome.expect(HARDWARE, &verdicts);

    let not_tested = outcome.list("not_tested").iter().filter_map(Value::as_str);
    let unread: Vec<_> = not_tested
        .filter(|line| line.contains("the recovery action"))
        .collect();
    assert_eq!(unread.len(), 1, "{unread:?}");
    assert!(unread[0].contains("on 1 card of b"), "{unread:?}");
}

fn a_missing_card_and_a_slow_or_dead_port_name_their_nodes(scenario: Scenario) {
    let fleet = [
        &nodes("n[1-2]", &["TITAN Xp"; 2]),
        "infiniband = [400, 400]\n",
        &nodes("n3", &["TITAN Xp"; 2]),
        "infiniband = [100, 0]\n",
        &fault("n1/gpu1", "missing", ""),
    ];
    let outcome = scenario.burn_in_with("copy", &fleet);
    outcome.says("runs at 100 Gbit/s").says("is down");

    let [card, ports] = outcome.findings() else {
        panic!("there should be two findings: {}", outcome.stdout);
    };
    assert_eq!(card["code"], "card-missing");
    assert_eq!(card["nodes"], json!(["n1"]));
    assert_eq!(ports["code"], "infiniband-port");
    assert_eq!(ports["nodes"], json!(["n3"]));
}

fn cards_that_fail_only_together_blame_the_box(scenario: Scenario) {
    let supply = fault("n1", "weak-psu", "cards = 2");
    let outcome = scenario.burn_in_with("heat,march", &[PAIR, &supply]);
    outcome.fails_no_device();

    let finding = &outcome.findings()[0];
    assert_eq!(finding["component"], "power");
    assert_eq!(finding["nodes"], json!(["n1"]));
    assert_eq!(finding["devices"], json!([]));
}

#[test]
#[ignore = "slow"]
fn an_xid_from_before_the_run_fails_no_card() {
    let world = world(&[PAIR]);
    let line = "4,1,1000,-;NVRM: Xid (PCI:0000:1a:00): 79, pid=1, GPU has fallen off the bus.\n";
    std::fs::write(world.kernel_log("n1").unwrap(), line).unwrap();
    let cluster = Cluster::start(world).unwrap();
    burn_in_with(&cluster, "march").expect(OK, &["pass"; 2]);
}

#[test]
#[ignore = "slow"]
fn a_node_that_went_down_says_under_what_load_and_does_not_resume_it() {
    let mut cluster = cluster(&[PAIR]);
    let client = start_burn_in(&cluster, "--nodes all --duration 1h");
    let journal = cluster.world.folder_of("n1").unwrap().join("state/load");
    let noted_load = || {
        let bytes = std::fs::read(&journal).unwrap_or_default();
        Load::decode(&*bytes).unwrap()
    };
    eventually("both cards are on record", || {
        let load = noted_load();
        load.cards == 2 && load.watts > 0
    });

    // To the next agent, a load from another boot means that the node went down under it.
    cluster.kill_agent("n1").unwrap();
    wait_for_rest(&cluster.world, "n1/gpu1");
    let before_the_crash = Load {
        boot_id: "an earlier boot".into(),
        ..noted_load()
    };
    std::fs::write(&journal, before_the_crash.encode_to_vec()).unwrap();
    cluster.start_agent("n1").unwrap();

    let outcome = Outcome::of(client);
    outcome
        .exits_with(HARDWARE)
        .says("went down when the second card joined, at ");
    assert_eq!(outcome.findings()[0]["code"], "node-went-down");
    assert!(!cluster.world.card("n1/gpu0").unwrap().loaded());
}
