//! What each trial that has ended is evidence of.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Outcome, ReproduceSpec};

use super::Placement;
use crate::{Attempt, Evidence, Finding, Trial, TrialOutcome};

pub const WRONG_OUTPUT: &str = "different-output";

pub struct Done<'a> {
    pub number: u32,
    pub placement: Placement<'a>,
    pub attempt: &'a Attempt,
    pub result: RunResult,
    pub reason: String,
    /// It passed, and its output agrees with no other card's and disagrees with some trial's.
    pub unmatched: bool,
}

/// In the order of their numbers.
pub fn done<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<Done<'a>> {
    let attempts = evidence.nodes.values().flat_map(|node| {
        node.attempts
            .iter()
            .map(move |attempt| (&node.inventory, attempt))
    });
    let read = |(node, attempt): (_, &'a Attempt)| {
        let trial = attempt.task.trial()?;
        let ending = attempt.ending.as_ref()?;
        let (result, reason) = match attempt.job.as_deref() {
            _ if ending.kind() == Kind::CardLost => (RunResult::Fail, "card-lost".into()),
            None => (RunResult::NoEvidence, ending.detail.clone()),
            Some((end, _)) if trial.sanitize && !end.not_started.is_empty() => {
                (RunResult::NoEvidence, end.not_started.clone())
            }
            Some(_) if trial.sanitize => {
                (RunResult::NoEvidence, "it ran under the sanitizer".into())
            }
            Some((end, _)) if end.timed_out && trial.timeout_ms != spec.timeout_ms => {
                (RunResult::NoEvidence, "--duration ran out".into())
            }
            Some((end, _)) if end.timed_out && spec.hang => (RunResult::Fail, "hang".into()),
            Some((end, _)) if end.timed_out => {
                (RunResult::Pass, "it was still running at --timeout".into())
            }
            Some((end, _)) if end.exit_status == Some(0) => (RunResult::Pass, String::new()),
            Some((end, failure)) if !end.not_started.is_empty() => {
                (failure.result, end.not_started.clone())
            }
            Some((_, failure)) => (
                failure.result,
                failure
                    .finding
                    .as_ref()
                    .map_or("unknown-failure", |it| &it.code)
                    .into(),
            ),
        };
        let gpus = trial.gpus.iter().collect();
        let varied = trial.varied.clone();
        let placement = Placement {
            node,
            gpus,
            varied,
            heat_first: trial.heat_first,
            sanitize: trial.sanitize,
        };
        Some(Done {
            number: trial.number,
            placement,
            attempt,
            result,
            reason,
            unmatched: false,
        })
    };
    let mut trials: Vec<_> = attempts.filter_map(read).collect();
    trials.sort_by_key(|trial| trial.number);
    if spec.compare_output {
        compare_outputs(&mut trials);
    }
    trials
}

/// The right answer is the one that the most cards give, and at least two. Models may rightly round differently.
fn compare_outputs(trials: &mut [Done<'_>]) {
    let mut alike = BTreeMap::<_, Vec<&mut Done<'_>>>::new();
    for trial in trials
        .iter_mut()
        .filter(|trial| trial.result == RunResult::Pass && trial.reason.is_empty())
    {
        let models: Vec<_> = trial.placement.gpus.iter().map(|gpu| &gpu.model).collect();
        alike
            .entry((models, trial.placement.varied.clone()))
            .or_default()
            .push(trial);
    }
    for trials in alike.into_values() {
        let mut givers = BTreeMap::<_, BTreeSet<_>>::new();
        for trial in &trials {
            givers
                .entry(trial.answer())
                .or_default()
                .insert(trial.placement.devices());
        }
        let mut ranked: Vec<_> = givers
            .into_iter()
            .map(|(answer, cards)| (cards.len(), answer))
            .collect();
        ranked.sort();
        for trial in trials {
            match ranked[..] {
                [.., (second, _), (most, right)] if most > second && trial.answer() != right => {
                    // Two broken cards do not agree on a wrong answer. Two with other software do.
                    let shared = ranked
                        .iter()
                        .any(|&(cards, answer)| cards > 1 && answer == trial.answer());
                    (trial.result, trial.reason) = (
                        if shared {
                            RunResult::ProgramError
                        } else {
                            RunResult::Fail
                        },
                        WRONG_OUTPUT.into(),
                    )
                }
                [.., (second, _), (most, _)] => trial.unmatched = most == second,
                _ => {}
            }
        }
    }
}

impl<'a> Done<'a> {
    fn answer(&self) -> &'a [u8] {
        self.attempt
            .job
            .as_deref()
            .map_or(&[], |(end, _)| &end.stdout_sha256)
    }

    /// What its logs say.
    pub fn finding(&self) -> Option<&'a Finding> {
        self.attempt.job.as_deref()?.1.finding.as_ref()
    }

    pub fn error(&self) -> &str {
        let line = self
            .attempt
            .job
            .as_deref()
            .filter(|_| self.reason != WRONG_OUTPUT)
            .map_or("", |(_, failure)| failure.error());
        if line.is_empty() { &self.reason } else { line }
    }

    pub fn outcome(&self, spec: &ReproduceSpec) -> Outcome {
        Outcome {
            result: self.result.into(),
            error: self.error().into(),
            ..self.placement.outcome(spec)
        }
    }

    pub fn describe(&self) -> Trial {
        let end = self.attempt.job.as_deref().map(|(end, _)| end);
        Trial {
            number: self.number,
            devices: self.placement.devices(),
            varied: self.placement.varied.clone(),
            heated: self.placement.heat_first,
            sanitized: self.placement.sanitize,
            outcome: match self.result {
                RunResult::NoEvidence => TrialOutcome::NoEvidence,
                RunResult::Pass => TrialOutcome::Pass,
                _ => TrialOutcome::Fail,
            },
            reason: crate::device::known(&self.reason),
            exit_status: end.and_then(|end| end.exit_status),
            signal: end.and_then(|end| end.signal),
            seconds: end.map(|end| end.ms as f64 / 1000.0),
            peak_c: self
                .attempt
                .telemetry
                .temperature_c
                .map(|spread| spread.max),
            output: end.map(|end| end.output.clone()).unwrap_or_default(),
        }
    }
}
