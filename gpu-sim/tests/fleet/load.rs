//! The heater, cuBLAS, and the faults that a steady load misses.

use serde_json::Value;

use crate::harness::*;
use crate::scenario::Scenario;

scenarios!(
    cublas_heats_where_a_node_has_it,
    a_cublas_that_surprises_is_left_out_and_blames_nothing,
    a_wrong_product_of_cublas_is_traced_to_its_sm,
);

/// The key that gives the nodes above it cuBLAS.
const CUBLAS: &str = "cublas = '12.4'\n";

fn cublas_heats_where_a_node_has_it(scenario: Scenario) {
    let fleet = [&nodes("n1", &["L40S"]), CUBLAS, &nodes("n2", &["L40S"])];
    let outcome = scenario.burn_in_with("heat,cublas,tensor-fp8", &fleet);
    outcome
        .expect(OK, &["pass"; 2])
        .says("the node has no cuBLAS");

    let with_cublas = &outcome.devices()[0];
    assert_heated_by(with_cublas, "cublas+memory");
    assert_eq!(tests_of(with_cublas), ["heat", "tensor-fp8", "cublas"]);
    let without_cublas = &outcome.devices()[1];
    assert_heated_by(without_cublas, "tensor+memory");
    assert_eq!(tests_of(without_cublas), ["heat", "tensor-fp8"]);
}

/// Asserts which heater the card got, and that it drew most of the card's power limit.
#[track_caller]
fn assert_heated_by(card: &Value, heater: &str) {
    let telemetry = &card["telemetry"];
    assert_eq!(telemetry["heater"], heater);
    let percent = telemetry["heating_power_percent"].as_u64().unwrap();
    assert!((80..=100).contains(&percent), "{telemetry}");
}

fn a_cublas_that_surprises_is_left_out_and_blames_nothing(scenario: Scenario) {
    let fleet = [
        &nodes("n[1-2]", &["L40S"; 2]),
        CUBLAS,
        &fault("n1/gpu0", "cublas-surprise", "by = 'refusal'"),
        &fault("n1/gpu1", "cublas-surprise", "by = 'rounding'"),
        &fault("n2/gpu0", "cublas-surprise", "by = 'crash'"),
    ];
    let outcome = scenario.burn_in_with("cublas,tensor-fp16", &fleet);
    outcome
        .expect(OK, &["pass"; 4])
        .says("cublas on 1 card of n1")
        .says("cublas on 1 card of n2");

    let cards = outcome.devices().iter();
    let ran_cublas: Vec<_> = cards
        .map(|card| tests_of(card).contains(&"cublas"))
        .collect();
    assert_eq!(ran_cublas, [false, false, false, true]);
}

fn a_wrong_product_of_cublas_is_traced_to_its_sm(scenario: Scenario) {
    let bad_sm = fault("n1/gpu1", "bad-sm", "sm = 5, unit = 'tensor', rate = 0.01");
    scenario
        .burn_in_with("cublas", &[&nodes("n1", &["L40S"; 2]), CUBLAS, &bad_sm])
        .expect(HARDWARE, &["pass", "fail compute-bad-unit"])
        .says("SM 5 computes");
}

/// Asserts that an SM which is wrong only for such values passes the plain test of its unit, and
/// fails the test of ranges.
#[track_caller]
fn assert_found_only_by(ranges_test: &str, plain_test: &str, unit: &str, values: &str) {
    let keys = format!("sm = 3, unit = '{unit}', rate = 0.05, values = '{values}'");
    let node = nodes("n1", &["GeForce RTX 3060"]);
    let cluster = cluster(&[&node, &fault("n1", "bad-sm", &keys)]);
    burn_in_with(&cluster, plain_test).expect(OK, &["pass"]);
    burn_in_with(&cluster, ranges_test)
        .expect(HARDWARE, &["fail compute-bad-unit"])
        .says("SM 3 computes");
}

#[test]
#[ignore = "slow"]
fn wrong_subnormal_fp32_results_are_found_by_the_ranges_alone() {
    assert_found_only_by("fp32-ranges", "vote", "fp32", "subnormal");
}

#[test]
#[ignore = "slow"]
fn wrong_huge_fp64_results_are_found_by_the_ranges_alone() {
    assert_found_only_by("fp64-ranges", "fp64", "fp64", "huge");
}

#[test]
#[ignore = "slow"]
fn wrong_huge_tensor_results_are_found_by_the_ranges_alone() {
    assert_found_only_by("tensor-ranges", "tensor-fp16", "tensor", "huge");
}

#[test]
#[ignore = "slow"]
fn speeds_stand_beside_the_rating_and_the_peers_in_the_terminal_the_csv_and_the_page() {
    let cluster = cluster(&[PAIR]);
    let outcome = burn_in_with(&cluster, "march,copy");
    outcome.expect(OK, &["pass"; 2]);
    let memory = &outcome.devices()[0]["speeds"]["memory_gb_per_s"];
    let measured = memory["measured"].as_f64().unwrap();
    let rated = memory["rated"].as_f64().unwrap();
    assert!((0.8..1.0).contains(&(measured / rated)), "{memory}");
    assert!(memory["peers"].is_f64(), "{memory}");

    run(&cluster, "report 1")
        .says("Simulated speeds")
        .says(&format!("GTX 1080 Ti, rated  {rated:.0} "));
    run(&cluster, "report 1 --format csv")
        .says(",rated_memory_gb_per_s,")
        .says(&format!(",{measured},{rated},"));
    run(&cluster, "report 1 --format html").says(&format!("<td>{rated:.0}</td>"));
}

#[test]
fn only_the_soak_has_power_pulses() {
    let cluster = cluster(&[PAIR]);
    let has_pulses = |suite: &str| {
        let dry_run = format!("burn-in --nodes all --dry-run --suite {suite}");
        let plan = run(&cluster, &dry_run);
        plan.exits_with(OK).stdout.contains("pulses")
    };
    assert!(!has_pulses("quick"));
    assert!(!has_pulses("standard"));
    assert!(has_pulses("soak"));
}
