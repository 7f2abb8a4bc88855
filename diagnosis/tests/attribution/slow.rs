//! What an experiment makes of the time that its trials take.

use std::collections::BTreeSet;

use fleet_diagnosis::{Confidence, Placement};
use fleet_proto::{JobEnd, ReproduceSpec, Slowness};

use crate::seeded::blamed;
use crate::seeded::trials::{Fleet, SUSPECT, on, run_trials, spec, timed_experiment, wide_spec};
use crate::told;

const EIGHT_CARDS: Fleet = Fleet::new(4, 2);
const SLOW_CARD: &str = "failures-follow-card device n1/gpu1";

fn slow(spec: ReproduceSpec) -> ReproduceSpec {
    ReproduceSpec {
        slow: Some(Slowness::by_wall_time()),
        ..spec
    }
}

/// A minute, or 30% more if the trial has that card or node.
fn slower_on(trial: &Placement<'_>, name: &str) -> f64 {
    if on(trial, name) { 78.0 } else { 60.0 }
}

#[test]
fn a_slow_card_or_node_is_found_and_is_not_called_broken() {
    for suspect in [None, Some(SUSPECT), Some("n2")] {
        let spec = slow(spec(suspect));
        let report = timed_experiment(&spec, EIGHT_CARDS, |trial, _| slower_on(trial, SUSPECT));
        assert_eq!(told(&report), SLOW_CARD, "{suspect:?}");
        let finding = &report.findings[0];
        assert_eq!(finding.confidence, Confidence::Likely);
        assert!(
            finding.summary.contains("1.30 times as long"),
            "{}",
            finding.summary
        );
    }
    for spec in [spec(None), wide_spec(4, 2)] {
        let report = timed_experiment(&slow(spec), Fleet::alike(8, 2), |trial, _| {
            slower_on(trial, "n3")
        });
        assert_eq!(told(&report), "failures-follow-node node n3");
    }
}

#[test]
fn a_slow_rack_is_not_taken_for_one_of_its_nodes() {
    let is_in_r2 = |trial: &Placement<'_>| {
        trial
            .shares
            .iter()
            .any(|share| share.node.labels["rack"] == "r2")
    };
    for spec in [spec(None), wide_spec(2, 2)] {
        let fleet = Fleet::alike(12, 2).in_racks_of(4);
        let report = timed_experiment(&slow(spec), fleet, |trial, _| {
            if is_in_r2(trial) { 90.0 } else { 60.0 }
        });
        assert_eq!(told(&report), "failures-follow-setup rack");
    }
}

#[test]
fn warming_up_drifting_and_a_slower_model_are_not_slowness() {
    for (spec, has_slow_card) in [
        (spec(None), false),
        (spec(Some(SUSPECT)), false),
        (wide_spec(2, 2), false),
        (spec(None), true),
    ] {
        for drift in [0.99_f64, 1.0, 1.01] {
            let mut used = BTreeSet::new();
            let report =
                timed_experiment(&slow(spec.clone()), Fleet::new(6, 2), |trial, number| {
                    let used_before = used.len();
                    used.extend(trial.devices());
                    let of_warm_up = if used.len() > used_before { 3.0 } else { 1.0 };
                    let has_turing = trial.gpus().any(|gpu| gpu.arch == "sm_75");
                    let of_model = if has_turing { 2.0 } else { 1.0 };
                    let of_card = if has_slow_card && on(trial, SUSPECT) {
                        1.5
                    } else {
                        1.0
                    };
                    60.0 * of_warm_up * of_model * of_card * drift.powi(number as i32)
                });
            let wanted = if has_slow_card {
                SLOW_CARD
            } else {
                "not-reproduced"
            };
            assert_eq!(told(&report), wanted, "drift {drift}, {spec:?}");
        }
    }
}

#[test]
fn a_job_that_changes_its_pace_everywhere_blames_no_hardware() {
    for spec in [spec(Some(SUSPECT)), wide_spec(2, 2)] {
        for (from, factor) in [(6, 2.0), (6, 0.5), (12, 0.5), (18, 2.0)] {
            let seconds =
                |_: &Placement<'_>, number| if number < from { 60.0 } else { 60.0 * factor };
            let report = timed_experiment(&slow(spec.clone()), Fleet::alike(6, 2), seconds);
            assert_eq!(blamed(&report), [""; 0], "{factor} times from trial {from}");
        }
    }
}

#[test]
fn a_metric_is_judged_in_place_of_the_wall_time() {
    for (higher_is_faster, figure_on_slow_card) in
        [(false, Some(1.5)), (true, Some(0.5)), (false, None)]
    {
        let slowness = Slowness {
            metric: "(.*)".into(),
            higher_is_faster,
            ..Slowness::by_wall_time()
        };
        let spec = ReproduceSpec {
            slow: Some(slowness),
            ..spec(None)
        };
        let report = run_trials(&spec, EIGHT_CARDS, |trial| JobEnd {
            exit_status: Some(0),
            ms: if on(trial, "n2") { 9000 } else { 1000 },
            figure: figure_on_slow_card.map(|figure| if on(trial, SUSPECT) { figure } else { 1.0 }),
            ..JobEnd::default()
        });
        if figure_on_slow_card.is_some() {
            assert_eq!(told(&report), SLOW_CARD);
        } else {
            assert_eq!(told(&report), "too-few-runs");
            assert!(report.findings[0].next_step.contains("--metric"));
        }
    }
}

#[test]
fn without_the_flag_a_clear_difference_is_a_note() {
    for (spec, slow_part) in [
        (spec(None), SUSPECT),
        (spec(None), "n3"),
        (wide_spec(2, 2), "n3"),
    ] {
        let report = timed_experiment(&spec, Fleet::alike(6, 2), |trial, _| {
            slower_on(trial, slow_part)
        });
        assert_eq!(told(&report), "not-reproduced");
        let [note] = &report.notes[..] else {
            panic!("{:?}", report.notes);
        };
        assert!(
            note.contains(&format!("1.3 times as long with {slow_part} as")),
            "{note}"
        );
        assert!(
            note.contains(&format!("--suspect {slow_part} ")) && note.contains("--slow=20 -- job`"),
            "{note}"
        );
    }
    let even = timed_experiment(&spec(None), EIGHT_CARDS, |_, _| 60.0);
    assert_eq!(even.notes, [""; 0]);
}

#[test]
fn a_slow_node_or_rack_is_found_even_if_nearly_every_group_has_it() {
    for nodes in [8, 9] {
        let spec = slow(wide_spec(8, 1));
        let report = timed_experiment(&spec, Fleet::alike(nodes, 1), |trial, _| {
            slower_on(trial, "n3")
        });
        assert_eq!(
            told(&report),
            "failures-follow-node node n3",
            "of {nodes} nodes"
        );
    }
    let fleet = Fleet::alike(8, 1).in_racks_of(4);
    let report = timed_experiment(&slow(wide_spec(4, 1)), fleet, |trial, _| {
        let is_in_r2 = trial
            .shares
            .iter()
            .any(|share| share.node.labels["rack"] == "r2");
        if is_in_r2 { 90.0 } else { 60.0 }
    });
    assert_eq!(told(&report), "failures-follow-setup rack");
}

#[test]
fn a_slow_node_is_found_among_more_cards_than_there_are_trials() {
    for suspect in [None, Some("n3")] {
        let report = timed_experiment(&slow(spec(suspect)), Fleet::alike(32, 8), |trial, _| {
            slower_on(trial, "n3")
        });
        assert_eq!(told(&report), "failures-follow-node node n3", "{suspect:?}");
    }
}

#[test]
fn one_crash_does_not_make_a_slow_card_a_broken_one() {
    let mut trials_on_it = 0;
    let report = run_trials(&slow(spec(Some(SUSPECT))), EIGHT_CARDS, |trial| {
        trials_on_it += u32::from(on(trial, SUSPECT));
        let crashes = on(trial, SUSPECT) && trials_on_it == 3;
        JobEnd {
            exit_status: Some(crashes.into()),
            ms: (1000.0 * slower_on(trial, SUSPECT)) as u64,
            ..JobEnd::default()
        }
    });
    assert_eq!(told(&report), SLOW_CARD);
    assert_eq!(report.findings[0].confidence, Confidence::Likely);
}

#[test]
fn times_that_the_timeout_has_set_compare_nothing() {
    let spec = ReproduceSpec {
        timeout_ms: 90_000,
        ..slow(wide_spec(4, 1))
    };
    for (hangs_below, untested) in [(5, "speed, since every trial"), (4, "the speed of n[1-4]")] {
        let report = run_trials(&spec, Fleet::alike(4, 1), |trial| {
            let timed_out = trial.shares.len() < hangs_below;
            JobEnd {
                exit_status: (!timed_out).then_some(0),
                timed_out,
                ms: if timed_out { 90_000 } else { 60_000 },
                ..JobEnd::default()
            }
        });
        let lines = &report.not_tested;
        assert!(
            lines.iter().any(|line| line.starts_with(untested)),
            "{lines:?}"
        );
    }
}

#[test]
fn trials_on_fewer_cards_are_no_controls_for_a_job_that_drifts() {
    for seed in [44, 129, 193, 256, 261] {
        let spec = ReproduceSpec {
            suspects: (seed % 2 == 1).then(|| "n1".into()).into_iter().collect(),
            ..slow(wide_spec(1, 2))
        };
        let mut random = fastrand::Rng::with_seed(seed);
        let report = timed_experiment(&spec, Fleet::alike(6, 2), |_, number| {
            60.0 * (1.0 + 0.01 * f64::from(number) + 0.3 * random.f64())
        });
        assert!(blamed(&report).is_empty(), "{seed}: {}", told(&report));
    }
}

#[test]
fn a_slow_card_or_node_is_found_in_noisy_trials_that_take_whole_nodes() {
    for culprit in ["n1", SUSPECT] {
        for cards in [2, 8] {
            let mut random = fastrand::Rng::with_seed(1);
            let spec = slow(wide_spec(1, cards));
            let report = timed_experiment(&spec, Fleet::alike(4, cards), |trial, _| {
                slower_on(trial, culprit) * (1.0 + 0.15 * random.f64())
            });
            assert_eq!(blamed(&report), [culprit], "with {cards} cards");
        }
    }
}
