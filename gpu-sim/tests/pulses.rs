//! Power pulses, in a program of their own so that no other test runs beside them.
//!
//! A simulated card is loaded for as long as its kernels take to interpret. When other tests take
//! the processors away, a pulse overruns and fills the pause that this supply trips on.
#![allow(clippy::unwrap_used, clippy::panic)]

#[allow(dead_code, reason = "the other tests use the rest")]
mod harness;

use serde_json::json;

use crate::harness::*;

#[test]
#[ignore = "slow"]
fn pulses_in_step_find_a_supply_that_a_steady_load_does_not() {
    // The cards are small, so that a sweep of their memory ends with its pulse.
    let cluster = cluster(&["scale = 32768\n", PAIR, &fault("n1", "surge-trips-psu", "")]);
    burn_in_with(&cluster, "march").expect(OK, &["pass"; 2]);

    // Two rounds always hold the long pause after which the supply trips.
    let suite = cluster.world.folder().join("surge.toml");
    let two_rounds = "duration = '1s'\npulses = true\n[rounds]\npulse = 2\n";
    std::fs::write(&suite, two_rounds).unwrap();
    let options = format!("--nodes all --tests pulse --suite {}", suite.display());
    let outcome = burn_in(&cluster, &options);

    outcome.fails_no_device();
    let finding = &outcome.json["findings"][0];
    assert_eq!(finding["code"], "cards-fail-together", "{finding}");
    assert_eq!(finding["nodes"], json!(["n1"]));
}
