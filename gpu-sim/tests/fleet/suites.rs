//! Suites as files, acceptance, and running again what did not pass.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
#[ignore = "slow"]
fn acceptance_holds_nodes_to_the_majority_or_to_what_is_stated() {
    let odd_node = nodes("n3", &["TITAN Xp"]) + "driver = '535.161.08'\n";
    let cluster = cluster(&[TWO_NODES, &odd_node]);
    let acceptance = "--nodes all --suite acceptance --duration 1s --tests copy";
    let outcome = burn_in(&cluster, acceptance);
    outcome
        .exits_with(ENVIRONMENT)
        .says("driver is 535.161.08, where most have 550.54.15");
    assert_eq!(outcome.findings()[0]["nodes"], json!(["n3"]));

    // The retest takes the sound nodes too, since they make the majority.
    let again = run(&cluster, "burn-in --retest 1 --only n3 --format json");
    assert_eq!(again.findings()[0]["nodes"], json!(["n3"]));
    assert_eq!(again.json["scope"]["hostlist"], "n[1-3]");

    let suite = cluster.world.folder().join("order.toml");
    let order = "duration = '1s'\ntests = ['march']\n[expect]\ngpus = 2\nmemory_gb_per_s = 9000";
    std::fs::write(&suite, order).unwrap();
    burn_in(&cluster, &format!("--nodes n1 --suite {}", suite.display()))
        .expect(HARDWARE, &["suspect below-spec"])
        .says("gpus is 1, where the suite asks for 2");
}

/// Nodes with one card and that many InfiniBand ports.
fn with_ports(names: &str, count: usize) -> String {
    let rates = vec![400; count];
    format!("{}infiniband = {rates:?}\n", nodes(names, &["TITAN Xp"]))
}

/// For each finding, the list of the nodes that it names.
fn nodes_named(outcome: &Outcome) -> Value {
    let findings = outcome.findings().iter();
    findings.map(|finding| finding["nodes"].clone()).collect()
}

#[test]
#[ignore = "slow"]
fn a_retest_does_not_take_a_node_of_a_smaller_build_for_one_that_lost_an_adapter() {
    let cluster = cluster(&[&with_ports("n[1-2]", 2), &with_ports("z[1-2]", 1)]);
    burn_in_with(&cluster, "copy").expect(OK, &["pass"; 4]);
    // The second is a retest of a retest.
    for earlier_run in [1, 2] {
        let retest = format!("burn-in --retest {earlier_run} --only n1,n2,z1 --format json");
        let again = run(&cluster, &retest);
        again.expect(OK, &["pass"; 3]);
        let notes = again.json["notes"].to_string();
        assert!(notes.contains("InfiniBand ports than z1"), "{notes}");
    }
}

#[test]
#[ignore = "slow"]
fn a_node_that_lost_an_adapter_is_retested_beside_sound_nodes_of_its_own_build() {
    // The smaller build and the other odd node both come before the sound nodes by name.
    let cluster = cluster(&[
        &with_ports("a[1-3]", 1),
        &with_ports("b[1-2]", 4),
        &with_ports("n[1-3]", 5),
    ]);
    let first = burn_in_with(&cluster, "copy");
    assert_eq!(nodes_named(&first), json!([["b1"], ["b2"]]));

    let again = run(&cluster, "burn-in --retest 1 --only b1 --format json");
    assert_eq!(again.json["scope"]["hostlist"], "b1,n[1-3]");
    assert_eq!(nodes_named(&again), json!([["b1"]]));
}

#[test]
#[ignore = "slow"]
fn a_finding_is_replayed_on_its_one_card_and_a_retest_takes_only_what_did_not_pass() {
    let cluster = cluster(&[PAIR, &stuck_bit("n1/gpu1")]);
    let first = burn_in_with(&cluster, "march");
    let bad_offset = first.devices()[1]["errors"][0]["offset"].as_u64().unwrap();
    let replay = first.findings()[0]["replay"].as_str().unwrap();
    let replay = replay.strip_prefix("fleetctl ").unwrap();

    for command in [replay, "burn-in --retest 1"] {
        let again = run(&cluster, &format!("{command} --format json"));
        again.expect(HARDWARE, &["fail memory-stuck-bit"]);
        assert_eq!(again.devices()[0]["errors"][0]["offset"], bad_offset);
    }
}

#[test]
#[ignore = "slow"]
fn a_card_whose_links_are_all_bad_is_named_alone_and_retested_with_its_partners() {
    let bad_link = |peer: &str| {
        let keys = format!("rate = 0.0005, peer = '{peer}'");
        fault("n1/gpu2", "copy-corruption", &keys)
    };
    let cards = nodes("n1", &["TITAN Xp"; 3]);
    let cluster = cluster(&[&cards, &bad_link("n1/gpu0"), &bad_link("n1/gpu1")]);
    let verdicts = ["pass", "pass", "suspect card-links-damage-copies"];
    let first = burn_in_with(&cluster, "copy,peer");
    first.expect(HARDWARE, &verdicts);

    let replay = first.findings()[0]["replay"].as_str().unwrap();
    let replay = replay.strip_prefix("fleetctl ").unwrap();
    run(&cluster, &format!("{replay} --format json")).expect(HARDWARE, &verdicts);

    // Alone it has no link to fail on, so that pass must not clear it.
    let alone = "--nodes n1 --only n1/gpu2 --duration 1s --tests copy,peer";
    burn_in(&cluster, alone).expect(OK, &["pass"]);
    run(&cluster, "report --fleet")
        .exits_with(HARDWARE)
        .says("card-links-damage-copies");
}

#[test]
#[ignore = "slow"]
fn a_replay_of_one_cards_errors_on_a_link_takes_a_partner_that_did_not_pass_either() {
    let bad_cells = |card| fault(card, "address-alias", "at = 0.06, victim = 0.08");
    let cluster = cluster(&[PAIR, &bad_cells("n1/gpu0"), &bad_cells("n1/gpu1")]);
    let verdicts = ["suspect memory-wrong-in-link-test"; 2];
    burn_in_with(&cluster, "int,peer").expect(HARDWARE, &verdicts);
    run(&cluster, "burn-in --retest 1 --only n1/gpu0 --format json").expect(HARDWARE, &verdicts);
}
