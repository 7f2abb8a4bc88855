//! What an experiment concludes when each trial runs on several nodes.

use std::cell::Cell;
use std::collections::BTreeSet;

use fleet_diagnosis::{Confidence, Placement, Report};
use fleet_logs::Signatures;
use fleet_proto::reproduce_spec::Variable;
use fleet_proto::{JobEnd, ReproduceSpec};

use crate::reproduce::{check, mostly_if};
use crate::seeded::blamed;
use crate::seeded::trials::{Fleet, experiment, on, run_trials, run_trials_by_node, wide_spec};
use crate::told;

const EIGHT: Fleet = Fleet::alike(8, 2);
const SIXTEEN: Fleet = Fleet::alike(16, 2);
const FOUR_RACKS: Fleet = SIXTEEN.in_racks_of(4);

fn racks<'a>(trial: &Placement<'a>) -> BTreeSet<&'a str> {
    let shares = trial.shares.iter();
    shares
        .map(|share| share.node.labels["rack"].as_str())
        .collect()
}

fn widths(report: &Report) -> BTreeSet<usize> {
    let trials = report.trials.iter();
    trials.map(|trial| trial.devices.len() / 2).collect()
}

#[test]
fn a_bad_node_is_found_at_the_jobs_full_width() {
    let chance = |trial: &Placement<'_>| mostly_if(on(trial, "n3"));
    for fleet in [EIGHT, FOUR_RACKS, Fleet::new(8, 2), Fleet::alike(5, 2)] {
        check(
            &wide_spec(4, 2),
            fleet,
            chance,
            "failures-follow-node node n3",
        );
    }
    let report = experiment(1, &wide_spec(4, 2), EIGHT, chance);
    assert!(report.trials.iter().all(|trial| trial.devices.len() >= 4));
    assert!(
        report.findings[0]
            .next_step
            .contains("`fleetctl burn-in --nodes n3 --suite standard`")
    );
}

#[test]
fn a_wrong_suspect_is_not_blamed() {
    let spec = ReproduceSpec {
        suspects: vec!["n5".into()],
        ..wide_spec(4, 2)
    };
    let chance = |trial: &Placement<'_>| mostly_if(on(trial, "n3"));
    check(&spec, SIXTEEN, chance, "failures-follow-node node n3");
}

#[test]
fn a_bad_card_is_found_where_the_job_allows() {
    let chance = |trial: &Placement<'_>| mostly_if(on(trial, "n3/gpu1"));
    let card = "failures-follow-card device n3/gpu1";
    check(&wide_spec(4, 1), EIGHT, chance, card);
    check(&wide_spec(4, 2), EIGHT, chance, card);
    check(&wide_spec(2, 8), Fleet::alike(6, 8), chance, card);

    let needs_all_cards = |trial: &Placement<'_>| match trial.gpus().count() {
        8 => chance(trial),
        _ => 1.0,
    };
    check(
        &wide_spec(4, 2),
        EIGHT,
        needs_all_cards,
        "failures-follow-node node n3",
    );
}

#[test]
fn several_bad_nodes_are_all_found() {
    for bad in [&["n3", "n6"][..], &["n2", "n3", "n7"]] {
        for seed in 0..3 {
            let chance = |trial: &Placement<'_>| mostly_if(bad.iter().any(|node| on(trial, node)));
            let report = experiment(seed, &wide_spec(4, 1), Fleet::alike(12, 1), chance);
            let mut found = blamed(&report);
            found.sort_unstable();
            assert_eq!(found, bad, "seed {seed}: {}", told(&report));
        }
    }
}

#[test]
fn a_rack_is_told_from_its_nodes() {
    let chance = |trial: &Placement<'_>| mostly_if(racks(trial).contains("r2"));
    for fleet in [FOUR_RACKS, EIGHT.in_racks_of(2), EIGHT.in_racks_of(4)] {
        check(
            &wide_spec(2, 2),
            fleet,
            chance,
            "failures-follow-setup rack",
        );
    }
    check(
        &wide_spec(4, 2),
        FOUR_RACKS,
        chance,
        "failures-follow-setup rack",
    );
}

#[test]
fn a_job_that_fails_across_racks_blames_no_node() {
    let chance = |trial: &Placement<'_>| mostly_if(racks(trial).len() > 1);
    check(
        &wide_spec(4, 2),
        FOUR_RACKS,
        chance,
        "failures-follow-setup rack",
    );
}

#[test]
fn a_leaf_switch_can_come_from_a_topology() {
    let leaf_of = |number: u32| (format!("n{number}"), format!("s{}", number.div_ceil(4)));
    let spec = ReproduceSpec {
        leaves: (1..=16).map(leaf_of).collect(),
        ..wide_spec(2, 2)
    };
    let chance =
        |trial: &Placement<'_>| mostly_if(trial.nodes().any(|node| spec.leaves[node] == "s3"));
    check(&spec, SIXTEEN, chance, "failures-follow-setup leaf");
    let next_step = &experiment(0, &spec, SIXTEEN, chance).findings[0].next_step;
    assert!(
        next_step.contains("--devices network --only n9,n10,n11,n12`"),
        "{next_step}"
    );
}

#[test]
fn two_nodes_that_fail_only_together_are_not_blamed() {
    let chance = |trial: &Placement<'_>| mostly_if(on(trial, "n2") && on(trial, "n5"));
    check(
        &wide_spec(4, 2),
        EIGHT,
        chance,
        "failures-follow-pair node n2 n5",
    );
}

#[test]
fn a_model_or_an_input_is_the_jobs_own_fault() {
    let on_turing = |trial: &Placement<'_>| mostly_if(trial.gpus().any(|gpu| gpu.arch == "sm_75"));
    check(
        &wide_spec(2, 2),
        Fleet::new(8, 2),
        on_turing,
        "failures-follow-job job+arch",
    );

    let vary = vec![Variable {
        name: "BATCH".into(),
        values: vec!["2".into(), "4".into()],
    }];
    let spec = ReproduceSpec {
        vary,
        ..wide_spec(4, 2)
    };
    let on_input = |trial: &Placement<'_>| mostly_if(trial.varied["BATCH"] == "4");
    check(&spec, EIGHT, on_input, "failures-follow-job job+BATCH");
}

#[test]
fn a_card_that_fails_only_when_hot_is_found_by_heating_it() {
    let spec = ReproduceSpec {
        heat: true,
        ..wide_spec(2, 1)
    };
    let chance = |trial: &Placement<'_>| f64::from(on(trial, "n2/gpu0") && trial.heat_first);
    check(
        &spec,
        Fleet::alike(4, 2),
        chance,
        "fails-when-hot device+temp_c n2/gpu0",
    );
}

#[test]
fn a_job_that_fails_anywhere_or_nowhere_blames_no_node() {
    for rate in [0.4, 1.0] {
        check(&wide_spec(4, 2), EIGHT, |_| rate, "failures-follow-job job");
    }
    check(&wide_spec(4, 2), EIGHT, |_| 0.0, "not-reproduced");
}

#[test]
fn the_width_itself_is_found_unless_the_user_forbids_fewer_nodes() {
    for fewest_that_fail in [4, 2] {
        let chance = |trial: &Placement<'_>| mostly_if(trial.shares.len() >= fewest_that_fail);
        check(
            &wide_spec(4, 2),
            EIGHT,
            chance,
            "failures-follow-job job+gpus",
        );
    }
    let spec = ReproduceSpec {
        min_trial_nodes: 4,
        ..wide_spec(4, 2)
    };
    assert_eq!(widths(&experiment(0, &spec, EIGHT, |_| 0.8)), [4].into());
}

#[test]
fn with_no_spare_node_the_job_is_tried_on_fewer() {
    let spec = wide_spec(8, 2);
    let with_bad_node = |trial: &Placement<'_>| mostly_if(on(trial, "n3"));
    check(&spec, EIGHT, with_bad_node, "failures-follow-node node n3");

    let needs_all = |trial: &Placement<'_>| if trial.shares.len() < 8 { 1.0 } else { 0.8 };
    check(&spec, EIGHT, needs_all, "no-control");
    let only_on_all = |trial: &Placement<'_>| mostly_if(trial.shares.len() == 8);
    check(&spec, EIGHT, only_on_all, "no-control gpus");
}

#[test]
fn groups_run_side_by_side_and_share_no_node() {
    let spec = ReproduceSpec {
        parallel: 8,
        ..wide_spec(4, 2)
    };
    let chance = |trial: &Placement<'_>| mostly_if(on(trial, "n3"));
    check(&spec, SIXTEEN, chance, "failures-follow-node node n3");
    let report = experiment(0, &spec, SIXTEEN, chance);
    let first_wave = report.trials[..4].iter().flat_map(|trial| &trial.devices);
    assert_eq!(first_wave.collect::<BTreeSet<_>>().len(), 32);
}

#[test]
fn a_job_that_goes_bad_everywhere_for_a_time_blames_no_hardware() {
    for bad_trials in [3..200, 9..200, 5..15, 0..8] {
        let trials_done = Cell::new(0);
        let report = experiment(1, &wide_spec(4, 2), SIXTEEN, |_| {
            bad_trials
                .contains(&trials_done.replace(trials_done.get() + 1))
                .into()
        });
        assert_eq!(blamed(&report), [""; 0], "in trials {bad_trials:?}");
    }
}

/// An experiment in which the trials with n3 fail, with output that names the rank that `rank_of`
/// gives.
fn failing_with_rank(rank_of: impl Fn(&Placement<'_>) -> usize) -> Report {
    let signatures = Signatures::new(Vec::new()).unwrap();
    run_trials(&wide_spec(4, 1), Fleet::alike(32, 1), |trial| {
        if !on(trial, "n3") {
            return ending_with("", &signatures);
        }
        let rank = rank_of(trial);
        let line = format!("[rank{rank}]: RuntimeError: CUDA error: unspecified launch failure\n");
        ending_with(&line, &signatures)
    })
}

#[test]
fn a_rank_in_the_output_guides_the_next_trial_and_proves_nothing() {
    let rank_of_n3 = |trial: &Placement<'_>| trial.nodes().position(|node| node == "n3").unwrap();
    for offset in [0, 1] {
        let report = failing_with_rank(|trial| (rank_of_n3(trial) + offset) % 4);
        assert_eq!(told(&report), "failures-follow-node node n3");

        let mut trials = report
            .trials
            .iter()
            .skip_while(|trial| trial.exit_status == Some(0));
        let failed = &trials.next().unwrap().devices;
        let own = failed.iter().position(|id| id == "n3/gpu0").unwrap();
        let named = &failed[(own + offset) % 4];
        assert!(trials.next().unwrap().devices.contains(named), "{named}");
    }
}

/// The end of a job that fails with this output, or with none passes.
fn ending_with(output: &str, signatures: &Signatures) -> JobEnd {
    JobEnd {
        exit_status: Some((!output.is_empty()).into()),
        logs: vec![fleet_logs::read("output", output.as_bytes(), signatures)],
        ..JobEnd::default()
    }
}

#[test]
fn a_job_that_refuses_fewer_nodes_with_an_exception_clears_none() {
    let signatures = Signatures::new(Vec::new()).unwrap();
    let report = run_trials(&wide_spec(4, 1), Fleet::alike(4, 1), |trial| {
        let why = if trial.shares.len() < 4 {
            "it needs four nodes"
        } else {
            "a shard is empty"
        };
        let output = format!(
            "Traceback (most recent call last):\n  File \"job.py\", line 1\nAssertionError: {why}\n"
        );
        ending_with(&output, &signatures)
    });
    assert_eq!(told(&report), "no-control");
}

#[test]
fn a_job_that_always_fails_from_some_width_on_is_at_fault() {
    let chance = |trial: &Placement<'_>| f64::from(trial.shares.len() >= 4);
    check(
        &wide_spec(8, 2),
        Fleet::alike(10, 2),
        chance,
        "failures-follow-job job+gpus",
    );
}

#[test]
fn the_only_node_of_its_model_is_not_blamed() {
    let chance = |trial: &Placement<'_>| mostly_if(on(trial, "n2"));
    check(
        &wide_spec(2, 2),
        Fleet::new(3, 2),
        chance,
        "factors-confounded node n2",
    );
}

#[test]
fn a_card_is_not_confirmed_by_errors_that_the_port_beside_it_would_give() {
    let signatures = Signatures::new(Vec::new()).unwrap();
    for (error, confidence) in [
        (
            "CUDA error: unspecified launch failure",
            Confidence::Confirmed,
        ),
        (
            "ncclRemoteError: A call failed possibly due to a network error",
            Confidence::Likely,
        ),
    ] {
        let line = format!("RuntimeError: {error}\n");
        let report = run_trials(&wide_spec(4, 1), EIGHT, |trial| {
            ending_with(if on(trial, "n3/gpu1") { &line } else { "" }, &signatures)
        });
        assert_eq!(told(&report), "failures-follow-card device n3/gpu1");
        let finding = &report.findings[0];
        assert_eq!(finding.confidence, confidence, "{error}");
        assert!(finding.next_step.contains("--devices network --only n3`"));
    }
}

#[test]
fn the_nodes_that_can_start_the_job_are_tried_however_many_cannot() {
    let cannot_start = |node: &str| node[1..].parse::<u32>().unwrap() % 2 == 0;
    let report = run_trials_by_node(&wide_spec(4, 1), Fleet::alike(64, 1), |trial| {
        let end_on = |node| {
            if cannot_start(node) {
                return JobEnd {
                    not_started: "its directory is missing".into(),
                    ..JobEnd::default()
                };
            }
            JobEnd {
                exit_status: Some(on(trial, "n3").into()),
                ..JobEnd::default()
            }
        };
        trial.nodes().map(end_on).collect()
    });
    assert_eq!(blamed(&report), ["n3"], "{}", told(&report));
}
