//! The heater, cuBLAS, and the faults that a steady load misses.

use serde_json::Value;

use crate::harness::*;

const WITH_CUBLAS: &str = "[[node]]\nnames = 'n1'\ngpus = ['L40S', 'L40S']\ncublas = '12.4'\n";

fn tests_of(card: &Value) -> Vec<&str> {
    card["tests"]
        .as_array()
        .unwrap()
        .iter()
        .map(|test| test["name"].as_str().unwrap())
        .collect()
}

#[test]
fn cublas_heats_where_a_node_has_it_and_the_report_gives_the_share_of_the_limit() {
    let without = "[[node]]\nnames = 'n2'\ngpus = ['L40S']\n";
    let outcome = burn_in_with(&cluster(&[WITH_CUBLAS, without]), "heat,cublas,tensor-fp8");
    let cards = outcome
        .expect(0, &["pass"; 3])
        .says("the node has no cuBLAS")
        .json["devices"]
        .as_array()
        .unwrap();
    for (card, heater, tests) in [
        (
            &cards[0],
            "cublas+memory",
            &["heat", "tensor-fp8", "cublas"][..],
        ),
        (&cards[2], "tensor+memory", &["heat", "tensor-fp8"]),
    ] {
        let telemetry = &card["telemetry"];
        assert_eq!(
            (telemetry["heater"].as_str(), &tests_of(card)[..]),
            (Some(heater), tests)
        );
        assert!(
            (80..=100).contains(&telemetry["heating_power_percent"].as_u64().unwrap()),
            "{telemetry}"
        );
    }
}

#[test]
fn a_cublas_that_surprises_is_left_out_and_blames_nothing() {
    for surprise in ["refusal", "rounding", "crash"] {
        let cluster = cluster(&[
            WITH_CUBLAS,
            &fault("n1/gpu0", "cublas-surprise", &format!("by = '{surprise}'")),
        ]);
        let outcome = burn_in_with(&cluster, "cublas,tensor-fp16");
        let cards = &outcome
            .expect(0, &["pass"; 2])
            .says("cublas on 1 card of n1")
            .json["devices"];
        assert_eq!(
            [0, 1].map(|card| tests_of(&cards[card]).contains(&"cublas")),
            [false, true],
            "{surprise}"
        );
    }
}

#[test]
fn a_wrong_product_of_cublas_is_traced_to_its_sm() {
    let cluster = cluster(&[
        WITH_CUBLAS,
        &fault("n1/gpu1", "bad-sm", "sm = 5, unit = 'tensor', rate = 0.01"),
    ]);
    burn_in_with(&cluster, "cublas")
        .expect(10, &["pass", "fail compute-bad-unit"])
        .says("SM 5 computes");
}

#[test]
fn an_sm_that_is_wrong_only_for_some_values_is_found_by_the_ranges_alone() {
    for (unit, values, plain, ranges) in [
        ("fp32", "subnormal", "vote", "fp32-ranges"),
        ("fp64", "huge", "fp64", "fp64-ranges"),
        ("tensor", "huge", "tensor-fp16", "tensor-ranges"),
    ] {
        let keys = format!("sm = 3, unit = '{unit}', rate = 0.05, values = '{values}'");
        let cluster = cluster(&[
            "[[node]]\nnames = 'n1'\ngpus = ['GeForce RTX 3060']\n",
            &fault("n1", "bad-sm", &keys),
        ]);
        burn_in_with(&cluster, plain).expect(0, &["pass"]);
        burn_in_with(&cluster, ranges)
            .expect(10, &["fail compute-bad-unit"])
            .says("SM 3 computes");
    }
}

#[test]
fn speeds_stand_beside_the_rating_and_the_peers_in_the_terminal_the_sheet_and_the_page() {
    let cluster = cluster(&[PAIR]);
    let outcome = burn_in_with(&cluster, "march,copy");
    let memory = &outcome.expect(0, &["pass"; 2]).json["devices"][0]["speeds"]["memory_gb_per_s"];
    let [measured, rated] = ["measured", "rated"].map(|key| memory[key].as_f64().unwrap());
    assert!(
        (0.8..1.0).contains(&(measured / rated)) && memory["peers"].is_f64(),
        "{memory}"
    );
    run(&cluster, "report 1")
        .says("Simulated speeds")
        .says(&format!("GTX 1080 Ti, rated  {rated:.0} "));
    run(&cluster, "report 1 --format csv")
        .says(",rated_memory_gb_per_s,")
        .says(&format!(",{measured},{rated},"));
    run(&cluster, "report 1 --format html").says(&format!("<td>{rated:.0}</td>"));
}
