//! Suites as files, acceptance, and running again what did not pass.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_mistake_in_a_suite_names_its_line_and_the_nearest_right_word() {
    let cluster = cluster(&[PAIR]);
    let file = cluster.world.folder().join("own.toml");
    for (rest, message) in [
        (
            "[thresholds]\nslower_precent = 5",
            "line 3: \"slower_precent\" is unknown; the nearest is slower_percent",
        ),
        (
            "tests = ['marsh']",
            "line 2: \"marsh\" is no test; the nearest is march",
        ),
        (
            "[expect]\n\nvbois = '1'",
            "line 4: \"vbois\" is unknown; the nearest is vbios",
        ),
    ] {
        std::fs::write(
            &file,
            format!("\u{feff}duration = '1s'\n{rest}").replace('\n', "\r\n"),
        )
        .unwrap();
        assert_ne!(
            run(&cluster, &format!("suites {}", file.display()))
                .says(message)
                .status,
            0
        );
    }
    run(&cluster, "suites").says("acceptance");
}

#[test]
fn acceptance_holds_nodes_to_the_majority_or_to_what_is_stated() {
    let odd = "[[node]]\nnames = 'n3'\ngpus = ['TITAN Xp']\ndriver = '535.161.08'\n";
    let cluster = cluster(&[TWO_NODES, odd]);
    let outcome = Outcome::of(start_burn_in(
        &cluster,
        "--nodes all --suite acceptance --duration 1s --tests copy",
    ));
    assert_eq!(
        (outcome.status, &outcome.json["findings"][0]["nodes"]),
        (13, &json!(["n3"]))
    );
    outcome.says("driver is 535.161.08, where most have 550.54.15");
    let again = run(&cluster, "burn-in --retest 1 --only n3 --format json");
    assert_eq!(
        (
            &again.json["findings"][0]["nodes"],
            &again.json["scope"]["hostlist"]
        ),
        (&json!(["n3"]), &json!("n[1-3]"))
    );

    let file = cluster.world.folder().join("order.toml");
    std::fs::write(
        &file,
        "duration = '1s'\ntests = ['march']\n[expect]\ngpus = 2\nmemory_gb_per_s = 9000",
    )
    .unwrap();
    Outcome::of(start_burn_in(
        &cluster,
        &format!("--nodes n1 --suite {}", file.display()),
    ))
    .expect(10, &["suspect below-spec"])
    .says("gpus is 1, where the suite asks for 2");
}

fn with_ports(names: &str, count: usize) -> String {
    format!(
        "[[node]]\nnames = '{names}'\ngpus = ['TITAN Xp']\ninfiniband = {:?}\n",
        vec![400; count]
    )
}

#[test]
fn a_retest_does_not_take_a_node_of_a_smaller_build_for_one_that_lost_an_adapter() {
    let cluster = cluster(&[&with_ports("n[1-2]", 2), &with_ports("z[1-2]", 1)]);
    burn_in_with(&cluster, "copy").expect(0, &["pass"; 4]);
    for earlier in [1, 2] {
        let again = run(
            &cluster,
            &format!("burn-in --retest {earlier} --only n1,n2,z1 --format json"),
        );
        again.expect(0, &["pass"; 3]);
        assert!(
            again.json["notes"]
                .to_string()
                .contains("InfiniBand ports than z1"),
            "{}",
            again.json
        );
    }
}

#[test]
fn a_node_that_lost_an_adapter_is_retested_beside_sound_nodes_of_its_own_build() {
    // The smaller build and the other odd node both come before the sound nodes by name.
    let fleet = [
        with_ports("a[1-3]", 1),
        with_ports("b[1-2]", 4),
        with_ports("n[1-3]", 5),
    ];
    let cluster = cluster(&[&fleet.concat()]);
    let named = |outcome: &Outcome| -> Vec<_> {
        outcome.json["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["nodes"].clone())
            .collect()
    };
    assert_eq!(
        named(&burn_in_with(&cluster, "copy")),
        [json!(["b1"]), json!(["b2"])]
    );
    let again = run(&cluster, "burn-in --retest 1 --only b1 --format json");
    assert_eq!(again.json["scope"]["hostlist"], "b1,n[1-3]");
    assert_eq!(named(&again), [json!(["b1"])]);
}

#[test]
fn a_finding_is_replayed_on_its_one_card_and_a_retest_takes_only_what_did_not_pass() {
    let cluster = cluster(&[
        PAIR,
        &fault("n1/gpu1", "stuck-bit", "at = 0.5, bit = 1, value = 1"),
    ]);
    let first = burn_in_with(&cluster, "march");
    let replay = first.json["findings"][0]["replay"]
        .as_str()
        .unwrap()
        .strip_prefix("fleetctl ")
        .unwrap();
    for command in [replay, "burn-in --retest 1"] {
        let again = run(&cluster, &format!("{command} --format json"));
        again.expect(10, &["fail memory-stuck-bit"]);
        assert_eq!(
            again.json["devices"][0]["errors"][0]["offset"],
            first.json["devices"][1]["errors"][0]["offset"]
        );
    }
}
