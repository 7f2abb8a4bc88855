//! Each planted fault ends in the right verdict, and no sound card is blamed.

use std::collections::BTreeSet;

use fleet_proto::{Gpu, Test};
use serde_json::{Value, json};

use crate::harness::*;
use crate::scenario::Scenario;

scenarios!(
    sound_cards_pass_from_maxwell_on_driver_470_to_hopper,
    memory_faults_are_told_apart,
    a_data_line_that_damages_the_tests_own_counters_is_named,
    the_march_finds_coupled_bits,
    the_retention_test_finds_a_cell_that_leaks,
    a_bad_cell_under_a_compute_test_is_not_blamed_on_an_sm,
    a_fault_that_needs_heat_is_found_and_retested_hot,
    a_bad_sm_is_named,
    a_bad_fp64_unit_is_named,
    a_bad_special_function_unit_is_named,
    bad_shared_memory_is_named,
    a_bad_tensor_core_is_named_in_fp16_on_volta,
    a_bad_tensor_core_is_named_in_int8_on_turing,
    a_bad_tensor_core_is_named_by_random_data_on_turing,
    a_bad_tensor_core_is_named_in_bf16_and_tf32_on_ampere,
    a_bad_tensor_core_is_named_in_fp64_on_an_a100,
    a_bad_tensor_core_is_named_in_fp8_on_ada,
    a_miscompiling_driver_is_not_blamed_on_its_cards,
    a_card_that_crashes_fails_beside_a_clean_control,
    a_card_that_gives_no_temperature_is_not_loaded_further,
    a_driver_that_does_not_start_leaves_its_cards_untested,
);

fn sound_cards_pass_from_maxwell_on_driver_470_to_hopper(scenario: Scenario) {
    let outcome = scenario.burn_in(&[
        &nodes("old", &["GeForce GTX 950M"]),
        "driver = '470.256.02'\n",
        &nodes("young", &["H100 80GB HBM3", "GeForce RTX 2080 Ti"]),
    ]);
    outcome.expect(OK, &["pass"; 3]);
    assert_eq!(outcome.json["simulated"], true);
    for card in outcome.devices() {
        assert_was_tested_hot_with_proof(card);
        let ran = BTreeSet::from_iter(tests_of(card));
        assert_eq!(ran, tests_due(&outcome, card));
    }

    let [maxwell, hopper, turing] = outcome.devices() else {
        panic!("there are three cards");
    };
    assert!(!tests_of(maxwell).contains(&"tensor-fp16"));
    assert!(tests_of(turing).contains(&"tensor-int8"));
    assert!(!tests_of(turing).contains(&"tensor-bf16"));
    assert!(tests_of(hopper).contains(&"tensor-fp64"));

    let power = &maxwell["telemetry"]["power_w"];
    assert!(power.is_null(), "the 950M has no power sensor");
    assert!(hopper["serial"].is_string());
    assert!(turing["serial"].is_null(), "a GeForce has no serial number");
}

/// Asserts that nearly all memory was tested on a hot card, and that each test caught its planted
/// errors.
fn assert_was_tested_hot_with_proof(card: &Value) {
    let tested = card["coverage"]["tested_bytes"].as_f64().unwrap();
    let free = card["coverage"]["free_bytes"].as_f64().unwrap();
    assert!(tested >= 0.99 * free, "{card:#}");
    let heated_to_c = card["telemetry"]["heated_to_c"].as_i64().unwrap();
    assert!(heated_to_c >= 68, "{card:#}");
    for test in card["tests"].as_array().unwrap() {
        assert!(test["planted"].as_u64().unwrap() > 0, "{test}");
        assert_eq!(test["planted"], test["planted_caught"], "{test}");
    }
}

/// The run's tests that apply to the card, on a node with no cuBLAS.
fn tests_due<'a>(outcome: &'a Outcome, card: &Value) -> BTreeSet<&'a str> {
    let gpu = Gpu {
        arch: card["arch"].as_str().unwrap().into(),
        model: card["model"].as_str().unwrap().into(),
        ..Gpu::default()
    };
    let mut due = BTreeSet::new();
    for name in outcome.json["scope"]["tests"].as_array().unwrap() {
        let name = name.as_str().unwrap();
        let test: Test = name.parse().unwrap();
        // On Hopper, fp8 reaches the tensor cores only through cuBLAS.
        let needs_cublas = matches!(test, Test::Cublas | Test::TensorFp8);
        if test.applies_to(&gpu) && !needs_cublas {
            due.insert(name);
        }
    }
    due
}

fn memory_faults_are_told_apart(scenario: Scenario) {
    let outcome = scenario.burn_in(&[
        &nodes("n1", &["GeForce GTX 1080 Ti", "TITAN Xp"]),
        &nodes("n[2-5]", &["GeForce GTX 1080 Ti"]),
        // These two are at the top of an 11 GB and a 12 GB card, where other testers do not reach.
        &fault("n1/gpu0", "stuck-bit", "at = 0.998, bit = 63, value = 0"),
        &fault("n1/gpu1", "stuck-bit", "at = 0.95, bit = 0, value = 1"),
        &fault("n2", "address-alias", "at = 0.2, victim = 0.8"),
        &fault("n3", "address-line", "bit = 12"),
        &fault("n4", "data-line", "bit = 31, rate = 0.0001"),
    ]);
    let verdicts = [
        "fail memory-stuck-bit",
        "fail memory-stuck-bit",
        "fail memory-address-alias",
        "fail memory-address-line",
        "fail memory-data-line",
        "pass",
    ];
    outcome
        .expect(HARDWARE, &verdicts)
        .says("Bit 63 reads 0")
        .says("Bit 0 reads 1")
        .says("slot 2");
}

fn a_data_line_that_damages_the_tests_own_counters_is_named(scenario: Scenario) {
    let frequent = fault("n1/gpu1", "data-line", "bit = 3, rate = 0.1");
    scenario
        .burn_in(&[PAIR, &frequent])
        .expect(HARDWARE, &["pass", "fail memory-data-line"]);
}

fn the_march_finds_coupled_bits(scenario: Scenario) {
    let coupled = fault(
        "n1/gpu0",
        "coupled-bits",
        "at = 0.41, victim = 0.40, bit = 5",
    );
    let options = "--suite standard --duration 1s --tests march";
    let outcome = scenario.burn_in_as(options, &[PAIR, &coupled]);
    assert_eq!(outcome.devices()[0]["verdict"], "fail");
    assert_eq!(outcome.devices()[1]["verdict"], "pass");
    assert_eq!(outcome.findings()[0]["component"], "memory");
}

fn the_retention_test_finds_a_cell_that_leaks(scenario: Scenario) {
    let leak = fault("n1/gpu1", "weak-cell", "at = 0.3, bit = 7, hold_ms = 700");
    scenario
        .burn_in_with("retention", &[PAIR, &leak])
        .expect(HARDWARE, &["pass", "fail memory-weak-cell"]);
}

fn a_bad_cell_under_a_compute_test_is_not_blamed_on_an_sm(scenario: Scenario) {
    // With so many, some lie in the matrices wherever those are.
    const CELLS: u32 = 40;
    let mut cells = String::new();
    for cell in 1..CELLS {
        let at = f64::from(cell) / f64::from(CELLS);
        let keys = format!("at = {at}, bit = 3, value = 1");
        cells += &fault("n1/gpu0", "stuck-bit", &keys);
    }
    let outcome = scenario.burn_in_with("matmul", &[PAIR, &cells]);
    let finding = &outcome.findings()[0];
    assert_eq!(finding["component"], "memory", "{finding:#}");
}

fn a_fault_that_needs_heat_is_found_and_retested_hot(scenario: Scenario) {
    let when_hot = "at = 0.5, bit = 9, value = 0, above_c = 82";
    let fleet = [
        PAIR,
        &fault("n1", "runs-hot", "load_c = 85"),
        &fault("n1/gpu1", "stuck-bit", when_hot),
    ];
    let outcome = scenario.burn_in_with("heat,march", &fleet);
    outcome.expect(HARDWARE, &["pass", "fail memory-stuck-bit"]);

    let errors = outcome.devices()[1]["errors"].as_array().unwrap();
    assert!(!errors.is_empty());
    for error in errors {
        assert!(error["temperature_c"].as_i64().unwrap() >= 82, "{error}");
    }
}

/// The bad SM also makes inputs and checks tiles for the others. Neither they nor the driver must
/// take the blame.
fn a_bad_sm_is_named(scenario: Scenario) {
    let bad_sm = fault("n1/gpu1", "bad-sm", "sm = 10, unit = 'fp32', rate = 0.002");
    scenario
        .burn_in(&[PAIR, &bad_sm])
        .expect(HARDWARE, &["pass", "fail compute-bad-unit"])
        .says("SM 10 computes")
        .says("n1/gpu0 stayed clean");
}

/// Asserts that the tests find the SM of which one unit is bad, on a lone card of that model.
#[track_caller]
fn find_bad_unit(scenario: Scenario, model: &str, unit: &str, tests: &str) -> Outcome {
    let keys = format!("sm = 3, unit = '{unit}', rate = 0.002");
    let node = nodes("n1", &[model]);
    let outcome = scenario.burn_in_with(tests, &[&node, &fault("n1", "bad-sm", &keys)]);
    outcome
        .expect(HARDWARE, &["fail compute-bad-unit"])
        .says("SM 3 computes");
    outcome
}

fn a_bad_fp64_unit_is_named(scenario: Scenario) {
    find_bad_unit(scenario, "TITAN Xp", "fp64", "fp64").says("wrong fp64");
}

fn a_bad_special_function_unit_is_named(scenario: Scenario) {
    find_bad_unit(scenario, "TITAN Xp", "special", "special").says("wrong special");
}

fn bad_shared_memory_is_named(scenario: Scenario) {
    find_bad_unit(scenario, "TITAN Xp", "shared", "shared,atomics").says("wrong shared");
}

fn a_bad_tensor_core_is_named_in_fp16_on_volta(scenario: Scenario) {
    find_bad_unit(scenario, "TITAN V", "tensor", "tensor-fp16").says("wrong tensor");
}

fn a_bad_tensor_core_is_named_in_int8_on_turing(scenario: Scenario) {
    find_bad_unit(scenario, "GeForce RTX 2080", "tensor", "tensor-int8").says("wrong tensor");
}

fn a_bad_tensor_core_is_named_by_random_data_on_turing(scenario: Scenario) {
    find_bad_unit(scenario, "GeForce RTX 2080", "tensor", "tensor-entropy").says("wrong tensor");
}

fn a_bad_tensor_core_is_named_in_bf16_and_tf32_on_ampere(scenario: Scenario) {
    let tests = "tensor-bf16,tensor-tf32";
    find_bad_unit(scenario, "GeForce RTX 3060", "tensor", tests).says("wrong tensor");
}

fn a_bad_tensor_core_is_named_in_fp64_on_an_a100(scenario: Scenario) {
    find_bad_unit(scenario, "A100-PCIE-40GB", "tensor", "tensor-fp64").says("tensor-fp64 results");
}

fn a_bad_tensor_core_is_named_in_fp8_on_ada(scenario: Scenario) {
    find_bad_unit(scenario, "L40S", "tensor", "tensor-fp8").says("wrong tensor");
}

fn a_miscompiling_driver_is_not_blamed_on_its_cards(scenario: Scenario) {
    let miscompile = fault("n2", "miscompile", "unit = 'fp32'");
    scenario
        .burn_in_with("heat,matmul,vote", &[TWO_NODES, &miscompile])
        .expect(ENVIRONMENT, &["pass", "untested wrong-on-every-unit"])
        .says("Replace no hardware");
}

#[test]
#[ignore = "slow"]
fn a_card_that_hangs_fails_beside_a_clean_control() {
    // A round of the vote takes the sound card far less than the stall, however slow the machine.
    let cluster = cluster_with_timings("stall=6s", &[PAIR, &fault("n1/gpu0", "hang", "")]);
    burn_in_with(&cluster, "vote")
        .expect(HARDWARE, &["fail device-hangs", "pass"])
        .says("no kernel finished for 6 s");
}

fn a_card_that_crashes_fails_beside_a_clean_control(scenario: Scenario) {
    // Wrong integers make wrong addresses.
    let bad_sm = fault("n1/gpu0", "bad-sm", "sm = 0, unit = 'int', rate = 1");
    scenario
        .burn_in_with("heat,march", &[PAIR, &bad_sm])
        .expect(HARDWARE, &["fail device-crashes", "pass"])
        .says("CUDA error 7");
}

fn a_card_that_gives_no_temperature_is_not_loaded_further(scenario: Scenario) {
    let when_warm = fault("n1/gpu0", "nvml-hang", "above_c = 60");
    scenario
        .burn_in_with("heat,march", &[PAIR, &when_warm])
        .expect(UNDETERMINED, &["untested no-temperature", "pass"]);
}

fn a_driver_that_does_not_start_leaves_its_cards_untested(scenario: Scenario) {
    let mismatch = fault("n1", "driver-mismatch", "");
    let outcome = scenario.burn_in_with("copy", &[TWO_NODES, &mismatch]);
    outcome
        .expect(ENVIRONMENT, &["untested driver-unusable", "pass"])
        .says("Reboot the node");
    assert_eq!(outcome.findings()[0]["nodes"], json!(["n1"]));
}

#[test]
#[ignore = "slow"]
fn the_guard_stops_a_fanless_card_before_its_shutdown() {
    // The first card states its limits as temperatures, and the second as T.Limit offsets.
    let node = nodes("n1", &["GeForce GTX 1080 Ti", "H100 80GB HBM3"]);
    let cluster = cluster(&[&node, &fault("n1", "fan-stopped", "")]);
    burn_in(&cluster, "--nodes all --duration 1s")
        .expect(HARDWARE, &["suspect node-too-hot"; 2])
        .says("fix-cooling");
    for (card, slowdown_c, shutdown_c) in [("n1/gpu0", 93.0, 96.0), ("n1/gpu1", 89.0, 95.0)] {
        wait_for_rest(&cluster.world, card);
        let state = cluster.world.card(card).unwrap();
        assert!(state.peak_c >= slowdown_c - 1.0, "{state:?}");
        assert!(state.peak_c < shutdown_c, "{state:?}");
        assert!(!state.lost && state.xids.is_empty(), "{state:?}");
    }
}

#[test]
#[ignore = "slow"]
fn a_card_that_falls_off_the_bus_fails_now_and_in_the_next_run() {
    let cluster = cluster(&[PAIR, &fault("n1/gpu1", "falls-off-bus", "after_s = 1")]);
    burn_in_with(&cluster, "heat,march").expect(HARDWARE, &["pass", "fail device-lost"]);
    burn_in_with(&cluster, "copy").expect(HARDWARE, &["pass", "fail device-lost"]);
}
