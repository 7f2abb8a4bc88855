//! Each planted fault ends in the right verdict, and no sound card is blamed.

use crate::harness::*;

#[test]
fn sound_cards_pass_with_proof_from_maxwell_on_driver_470_to_hopper() {
    let old = "[[node]]\nnames = 'old'\ngpus = ['GeForce GTX 950M']\ndriver = '470.256.02'\n";
    let outcome = burn_in(&cluster(&[
        old,
        "[[node]]\nnames = 'young'\ngpus = ['H100 80GB HBM3', 'GeForce RTX 2080 Ti']\n",
    ]));
    assert_eq!(outcome.expect(0, &["pass"; 3]).json["simulated"], true);
    for (card, applying) in outcome.json["devices"]
        .as_array()
        .unwrap()
        .iter()
        .zip([16, 23, 20])
    {
        let [tested, free] =
            ["tested_bytes", "free_bytes"].map(|key| card["coverage"][key].as_f64().unwrap());
        assert!(
            tested >= 0.99 * free && card["telemetry"]["heated_to_c"].as_i64().unwrap() >= 68,
            "{card:#}"
        );
        let tests = card["tests"].as_array().unwrap();
        assert_eq!(tests.len(), applying);
        assert!(
            tests
                .iter()
                .all(|test| test["planted"] != 0 && test["planted"] == test["planted_caught"]),
            "{card:#}"
        );
    }
    assert!(
        outcome.json["devices"][0]["telemetry"]["power_w"].is_null(),
        "the 950M has no power sensor"
    );
    assert!(
        outcome.json["devices"][1]["serial"].is_string()
            && outcome.json["devices"][2]["serial"].is_null()
    );
}

#[test]
fn a_stuck_bit_is_found_at_the_top_of_an_11_gb_and_a_12_gb_card() {
    let node = "[[node]]\nnames = 'n1'\ngpus = ['GeForce GTX 1080 Ti', 'TITAN Xp']\n";
    let faults = [
        fault("n1/gpu0", "stuck-bit", "at = 0.998, bit = 63, value = 0"),
        fault("n1/gpu1", "stuck-bit", "at = 0.95, bit = 0, value = 1"),
    ];
    burn_in(&cluster(&[node, &faults[0], &faults[1]]))
        .expect(10, &["fail memory-stuck-bit"; 2])
        .says("Bit 63 reads 0")
        .says("Bit 0 reads 1")
        .says("slot 2");
}

#[test]
fn memory_faults_are_told_apart() {
    for (kind, keys, code) in [
        (
            "address-alias",
            "at = 0.2, victim = 0.8",
            "fail memory-address-alias",
        ),
        (
            "data-line",
            "bit = 31, rate = 0.0001",
            "fail memory-data-line",
        ),
        ("address-line", "bit = 12", "fail memory-address-line"),
        // This one damages the test's own counters too.
        ("data-line", "bit = 3, rate = 0.1", "fail memory-data-line"),
    ] {
        burn_in(&cluster(&[PAIR, &fault("n1/gpu1", kind, keys)])).expect(10, &["pass", code]);
    }
}

#[test]
fn the_march_finds_coupled_bits() {
    let cluster = cluster(&[
        PAIR,
        &fault(
            "n1/gpu0",
            "coupled-bits",
            "at = 0.41, victim = 0.40, bit = 5",
        ),
    ]);
    let outcome = Outcome::of(start_burn_in(
        &cluster,
        "--nodes all --suite standard --duration 1s --tests march",
    ));
    let verdicts = [0, 1].map(|card| outcome.json["devices"][card]["verdict"].as_str());
    assert_eq!(
        (verdicts, outcome.json["findings"][0]["component"].as_str()),
        ([Some("fail"), Some("pass")], Some("memory"))
    );
}

/// It also makes inputs and checks tiles for the other SMs, and neither they nor the driver take the blame.
#[test]
fn a_bad_sm_is_named() {
    let cluster = cluster(&[
        PAIR,
        &fault("n1/gpu1", "bad-sm", "sm = 10, unit = 'fp32', rate = 0.002"),
    ]);
    burn_in(&cluster)
        .expect(10, &["pass", "fail compute-bad-unit"])
        .says("SM 10 computes")
        .says("n1/gpu0 stayed clean");
}

#[test]
fn the_bad_unit_of_an_sm_is_named_on_every_generation_of_tensor_core() {
    for (model, unit, test, words) in [
        ("TITAN Xp", "fp64", "fp64", "wrong fp64"),
        ("TITAN Xp", "special", "special", "wrong special"),
        ("TITAN Xp", "shared", "shared,atomics", "wrong shared"),
        ("TITAN V", "tensor", "tensor-fp16", "wrong tensor"),
        ("GeForce RTX 2080", "tensor", "tensor-int8", "wrong tensor"),
        (
            "GeForce RTX 3060",
            "tensor",
            "tensor-bf16,tensor-tf32",
            "wrong tensor",
        ),
        (
            "A100-PCIE-40GB",
            "tensor",
            "tensor-fp64",
            "tensor-fp64 results",
        ),
        ("L40S", "tensor", "tensor-fp8", "wrong tensor"),
        (
            "GeForce RTX 2080",
            "tensor",
            "tensor-entropy",
            "wrong tensor",
        ),
    ] {
        let node = format!("[[node]]\nnames = 'n1'\ngpus = ['{model}']\n");
        let cluster = cluster(&[
            &node,
            &fault(
                "n1",
                "bad-sm",
                &format!("sm = 3, unit = '{unit}', rate = 0.002"),
            ),
        ]);
        burn_in_with(&cluster, test)
            .expect(10, &["fail compute-bad-unit"])
            .says("SM 3 computes")
            .says(words);
    }
}

#[test]
fn a_cell_that_leaks_is_found_by_the_retention_test() {
    let cluster = cluster(&[
        PAIR,
        &fault("n1/gpu1", "weak-cell", "at = 0.3, bit = 7, hold_ms = 700"),
    ]);
    burn_in_with(&cluster, "retention").expect(10, &["pass", "fail memory-weak-cell"]);
}

#[test]
fn a_bad_cell_under_a_compute_test_is_not_blamed_on_an_sm() {
    let cells: Vec<_> = (1..40)
        .map(|at| {
            fault(
                "n1/gpu0",
                "stuck-bit",
                &format!("at = {}, bit = 3, value = 1", f64::from(at) / 40.0),
            )
        })
        .collect();
    let outcome = Outcome::of(start_burn_in(
        &cluster(&[PAIR, &cells.concat()]),
        "--nodes all --duration 1s --tests matmul",
    ));
    assert_eq!(
        outcome.json["findings"][0]["component"], "memory",
        "{}",
        outcome.stdout
    );
}

#[test]
fn a_fault_that_needs_heat_is_found_and_retested_hot() {
    let faults = [
        fault("n1", "runs-hot", "load_c = 85"),
        fault(
            "n1/gpu1",
            "stuck-bit",
            "at = 0.5, bit = 9, value = 0, above_c = 82",
        ),
    ];
    let outcome = burn_in(&cluster(&[PAIR, &faults[0], &faults[1]]));
    let errors =
        outcome.expect(10, &["pass", "fail memory-stuck-bit"]).json["devices"][1]["errors"]
            .as_array()
            .unwrap();
    assert!(
        errors
            .iter()
            .all(|error| error["temperature_c"].as_i64().unwrap() >= 82)
    );
}

#[test]
fn the_guard_stops_a_fanless_card_before_its_shutdown() {
    // The first card states its limits as temperatures, and the second as T.Limit offsets.
    let node = "[[node]]\nnames = 'n1'\ngpus = ['GeForce GTX 1080 Ti', 'H100 80GB HBM3']\n";
    let cluster = cluster(&[node, &fault("n1", "fan-stopped", "")]);
    burn_in(&cluster)
        .expect(10, &["suspect node-too-hot"; 2])
        .says("fix-cooling");
    for (card, slowdown_c, shutdown_c) in [("n1/gpu0", 93.0, 96.0), ("n1/gpu1", 89.0, 95.0)] {
        wait_for_rest(&cluster.world, card);
        let state = cluster.world.card(card).unwrap();
        assert!(
            state.peak_c >= slowdown_c - 1.0
                && state.peak_c < shutdown_c
                && !state.lost
                && state.xids.is_empty(),
            "{state:?}"
        );
    }
}

#[test]
fn a_miscompiling_driver_is_not_blamed_on_its_cards() {
    let cluster = cluster(&[TWO_NODES, &fault("n2", "miscompile", "unit = 'fp32'")]);
    burn_in(&cluster)
        .expect(13, &["pass", "untested wrong-on-every-unit"])
        .says("Replace no hardware");
}

#[test]
fn a_card_that_hangs_fails_beside_a_clean_control() {
    burn_in(&cluster(&[PAIR, &fault("n1/gpu0", "hang", "")]))
        .expect(10, &["fail device-hangs", "pass"])
        .says("no kernel finished for 30 s");
}

#[test]
fn a_card_that_crashes_fails_beside_a_clean_control() {
    let cluster = cluster(&[
        PAIR,
        &fault("n1/gpu0", "bad-sm", "sm = 0, unit = 'int', rate = 1"),
    ]);
    burn_in(&cluster)
        .expect(10, &["fail device-crashes", "pass"])
        .says("CUDA error 7");
}

#[test]
fn a_card_that_falls_off_the_bus_fails_now_and_in_the_next_run() {
    let cluster = cluster(&[PAIR, &fault("n1/gpu1", "falls-off-bus", "after_s = 1")]);
    burn_in(&cluster).expect(10, &["pass", "fail device-lost"]);
    burn_in(&cluster).expect(10, &["pass", "fail device-lost"]);
}

#[test]
fn a_card_that_gives_no_temperature_is_not_loaded_further() {
    let cluster = cluster(&[PAIR, &fault("n1/gpu0", "nvml-hang", "above_c = 60")]);
    burn_in(&cluster).expect(14, &["untested no-temperature", "pass"]);
}

#[test]
fn a_driver_that_does_not_start_leaves_its_cards_untested() {
    let outcome = burn_in(&cluster(&[TWO_NODES, &fault("n1", "driver-mismatch", "")]));
    outcome
        .expect(13, &["untested driver-unusable", "pass"])
        .says("Reboot the node");
    assert_eq!(
        outcome.json["findings"][0]["nodes"],
        serde_json::json!(["n1"])
    );
}
