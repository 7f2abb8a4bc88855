//! What an experiment concludes, with the trials that it picks itself.

use std::cell::Cell;

use fleet_diagnosis::{Placement, Report};
use fleet_logs::Signatures;
use fleet_proto::reproduce_spec::Variable;
use fleet_proto::{JobEnd, ReproduceSpec};

use crate::seeded::blamed;
use crate::seeded::trials::{Fleet, MAX_TRIALS, SUSPECT, experiment, on, run_trials, spec};
use crate::told;

const LONE_CARD: Fleet = Fleet::new(1, 1);
const FOUR_CARDS: Fleet = Fleet::new(2, 2);
const EIGHT_CARDS: Fleet = Fleet::new(4, 2);

/// Checks the findings with several seeds, and that the experiment ends by itself.
#[track_caller]
pub fn check(
    spec: &ReproduceSpec,
    fleet: Fleet,
    chance: impl Fn(&Placement<'_>) -> f64,
    wanted: &str,
) {
    for seed in 0..3 {
        let report = experiment(seed, spec, fleet, &chance);
        let trials = report.trials.len();
        assert_eq!(told(&report), wanted, "seed {seed}, after {trials} trials");
        assert!(trials < MAX_TRIALS as usize, "seed {seed} used every trial");
    }
}

pub fn mostly_if(condition: bool) -> f64 {
    if condition { 0.8 } else { 0.0 }
}

fn always_if(condition: bool) -> f64 {
    condition.into()
}

fn on_four_cards() -> ReproduceSpec {
    ReproduceSpec {
        gpus: 4,
        ..spec(None)
    }
}

#[test]
fn a_bad_card_is_found_whether_or_not_it_is_the_suspect() {
    for bad in [SUSPECT, "n3/gpu0"] {
        let wanted = format!("failures-follow-card device {bad}");
        check(
            &spec(Some(SUSPECT)),
            EIGHT_CARDS,
            |trial| mostly_if(on(trial, bad)),
            &wanted,
        );
    }
}

#[test]
fn a_bad_node_is_found() {
    check(
        &spec(None),
        EIGHT_CARDS,
        |trial| mostly_if(on(trial, "n2")),
        "failures-follow-node node n2",
    );
}

#[test]
fn a_job_that_fails_anywhere_or_nowhere_blames_no_card() {
    check(
        &spec(Some(SUSPECT)),
        EIGHT_CARDS,
        |_| 0.5,
        "failures-follow-job job",
    );
    check(&spec(Some(SUSPECT)), EIGHT_CARDS, |_| 0.0, "not-reproduced");
}

#[test]
fn a_card_that_fails_only_when_hot_is_found_by_heating_it() {
    let spec = ReproduceSpec {
        heat: true,
        ..spec(Some(SUSPECT))
    };
    let chance = |trial: &Placement<'_>| mostly_if(on(trial, SUSPECT) && trial.heat_first);
    check(
        &spec,
        FOUR_CARDS,
        chance,
        "fails-when-hot device+temp_c n1/gpu1",
    );
}

#[test]
fn an_input_that_the_job_fails_on_is_found_by_varying_it() {
    let vary = vec![Variable {
        name: "BATCH".into(),
        values: vec!["2".into(), "4".into()],
    }];
    let spec = ReproduceSpec { vary, ..spec(None) };
    let chance = |trial: &Placement<'_>| mostly_if(trial.varied["BATCH"] == "4");
    check(&spec, FOUR_CARDS, chance, "failures-follow-job job+BATCH");
}

#[test]
fn a_failing_group_is_narrowed_down() {
    let spec = on_four_cards();
    let with_suspect = |trial: &Placement<'_>| always_if(on(trial, SUSPECT));
    check(
        &spec,
        Fleet::new(2, 4),
        with_suspect,
        "failures-follow-card device n1/gpu1",
    );
    let at_full_size = |trial: &Placement<'_>| always_if(trial.gpus().count() == 4);
    check(
        &spec,
        Fleet::new(2, 4),
        at_full_size,
        "failures-follow-job job+gpus",
    );
    check(&spec, Fleet::new(1, 4), at_full_size, "no-control gpus");
}

#[test]
fn a_bad_card_is_found_even_if_the_job_needs_all_its_cards() {
    let chance = |trial: &Placement<'_>| always_if(trial.gpus().count() < 4 || on(trial, SUSPECT));
    check(
        &on_four_cards(),
        Fleet::new(3, 8),
        chance,
        "failures-follow-card device n1/gpu1",
    );
}

#[test]
fn a_lone_card_shows_heat_and_nothing_else() {
    check(&spec(None), LONE_CARD, |_| 0.6, "no-control");
    let heated = ReproduceSpec {
        heat: true,
        ..spec(None)
    };
    check(
        &heated,
        LONE_CARD,
        |trial| always_if(trial.heat_first),
        "fails-when-hot device+temp_c n1/gpu0",
    );
}

#[test]
fn a_job_that_goes_bad_everywhere_at_some_trial_blames_no_hardware() {
    for onset in [4, 9, 14, 20, 25] {
        let trials_done = Cell::new(0);
        let report = experiment(1, &spec(Some(SUSPECT)), EIGHT_CARDS, |_| {
            let before = trials_done.replace(trials_done.get() + 1);
            always_if(before >= onset)
        });
        assert_eq!(blamed(&report), [""; 0], "from trial {onset}");
    }
}

/// An experiment whose job always fails with this output.
fn always_failing_with(output: &str) -> Report {
    let signatures = Signatures::new(Vec::new()).unwrap();
    let end = JobEnd {
        exit_status: Some(1),
        logs: vec![fleet_logs::read("stderr", output.as_bytes(), &signatures)],
        ..JobEnd::default()
    };
    run_trials(&spec(None), LONE_CARD, |_| end.clone())
}

#[test]
fn a_traceback_is_quoted_by_its_exception_and_not_by_its_first_line() {
    let report = always_failing_with(concat!(
        "Traceback (most recent call last):\n",
        "  File \"train.py\", line 9, in <module>\n",
        "    raise RuntimeError(\"the check failed\")\n",
        "RuntimeError: the check failed\n",
    ));
    let quoted = &report.findings[0].evidence[0].text;
    assert!(
        quoted.ends_with("first in trial 1: RuntimeError: the check failed"),
        "{quoted}"
    );
}
