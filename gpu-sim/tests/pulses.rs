//! Power pulses, in a program of their own so that no other test runs beside them.
//!
//! A simulated card is loaded for as long as its kernels take to interpret. When other tests take the processors away,
//! a pulse overruns and fills the pause that this supply trips on.
#![allow(clippy::unwrap_used, clippy::panic)]

#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "fleet/harness.rs"]
mod harness;

use crate::harness::*;

#[test]
fn pulses_in_step_find_a_supply_that_a_steady_load_does_not_and_only_some_suites_have_them() {
    // Small cards, so that a sweep of their memory ends with its pulse.
    let cluster = cluster(&["scale = 32768\n", PAIR, &fault("n1", "surge-trips-psu", "")]);
    let plan = |suite: &str| {
        run(
            &cluster,
            &format!("burn-in --nodes all --dry-run --suite {suite}"),
        )
        .stdout
    };
    assert_eq!(
        ["quick", "standard", "soak"].map(|suite| plan(suite).contains("pulses")),
        [false, false, true]
    );
    burn_in_with(&cluster, "march").expect(0, &["pass"; 2]);

    // Two rounds always hold the long pause after which the supply trips.
    let suite = cluster.world.folder().join("surge.toml");
    std::fs::write(
        &suite,
        "duration = '1s'\npulses = true\n[rounds]\npulse = 2\n",
    )
    .unwrap();
    let outcome = Outcome::of(start_burn_in(
        &cluster,
        &format!("--nodes all --tests pulse --suite {}", suite.display()),
    ));
    let finding = &outcome.json["findings"][0];
    assert_eq!(
        (finding["code"].as_str(), finding["nodes"][0].as_str()),
        (Some("cards-fail-together"), Some("n1")),
        "{finding}"
    );
    assert!(
        outcome.json["devices"]
            .as_array()
            .unwrap()
            .iter()
            .all(|card| card["verdict"] != "fail")
    );
}
