//! What `analyze` concludes from seeded clusters whose failures come in bursts.

use crate::analyze::analyze;
use crate::seeded::blamed;
use crate::seeded::bursty::{Columns, History, Scenario};
use crate::told;

fn check_sound_fleets(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let scenario = Scenario::SOUND[seed as usize % Scenario::SOUND.len()];
        let report = analyze(&History::new(scenario, seed).csv(Columns::All));
        assert_eq!(blamed(&report), [""; 0], "{scenario}, seed {seed}");
    }
}

#[test]
fn no_sound_fleet_is_blamed() {
    check_sound_fleets(0..13);
}

#[test]
#[ignore = "slow"]
fn none_of_many_more_sound_fleets_is_blamed() {
    check_sound_fleets(13..65);
}

#[test]
fn each_kind_of_fault_is_found() {
    for scenario in Scenario::FAULTY {
        let history = History::new(scenario, 1);
        let report = analyze(&history.csv(Columns::All));
        let mut found = blamed(&report);
        let mut bad: Vec<_> = history.truth.bad.iter().map(|bad| bad.name()).collect();
        found.sort_unstable();
        bad.sort_unstable();
        assert_eq!(found, bad, "{scenario}: {}", told(&report));
    }
}

#[test]
fn the_order_of_rows_changes_nothing() {
    for columns in [Columns::All, Columns::NoUser, Columns::NoUserOrTimes] {
        let mut history = History::new(Scenario::LemonAmidNoise, 2);
        let as_json =
            |history: &History| serde_json::to_value(analyze(&history.csv(columns))).unwrap();
        let in_order = as_json(&history);
        history.shuffle(7);
        assert_eq!(in_order, as_json(&history), "{columns}");
    }
}

#[test]
fn a_bursty_table_with_no_times_says_so_and_only_watches() {
    let history = History::new(Scenario::LemonNode, 1);
    let report = analyze(&history.csv(Columns::NoTimes));
    assert_eq!(blamed(&report), [""; 0]);
    assert!(crate::watched(&report).contains(&history.truth.bad[0].name().as_str()));
    assert!(
        report
            .not_tested
            .iter()
            .any(|line| line.contains("no times"))
    );
}

#[test]
fn without_lengths_only_a_node_that_ran_well_before_is_blamed() {
    let report_of = |scenario, seed| analyze(&History::new(scenario, seed).csv(Columns::OnlyStart));
    // The bursts of some of these fleets are weak, and others seem to have a beginning by chance.
    for seed in [0, 1, 57, 161, 421] {
        let report = report_of(Scenario::LongJobNodes, seed);
        assert_eq!(blamed(&report), [""; 0], "seed {seed}");
    }
    assert_eq!(blamed(&report_of(Scenario::NewFault, 0)).len(), 1);
}
