//! What each trial that has ended is evidence of.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Ending, Inventory, JobEnd, Outcome, ReproduceSpec};

use super::Placement;
use crate::{Attempt, Code, Evidence, Failure, Finding, Trial, TrialOutcome};

/// Why a trial counts as it does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason<'a> {
    /// The job exited with 0.
    Succeeded,
    /// The job failed, and this is the code of what its output shows.
    Failed(&'a str),
    /// The job did not run, and this is the agent's account of why.
    NotRun(&'a str),
    CardLost,
    /// It ran under the sanitizer, which changes how a job behaves.
    Sanitized,
    /// The whole experiment's time ended before the trial's own.
    OutOfTime,
    /// It was still running at `--timeout`, and `--hang` makes that a failure.
    Hung,
    /// It was still running at `--timeout`, which is a pass without `--hang`.
    CutOff,
    /// It exited with 0, but its output is not what most cards give.
    WrongOutput,
    TooFewCards,
}

impl<'a> Reason<'a> {
    /// As the report gives it. It is empty for a plain pass.
    pub(super) fn text(self) -> &'a str {
        match self {
            Self::Succeeded => "",
            Self::Failed(text) | Self::NotRun(text) => text,
            Self::CardLost => Code::CardLost.id(),
            Self::Sanitized => "it ran under the sanitizer",
            Self::OutOfTime => "--duration ran out",
            Self::Hung => "hang",
            Self::CutOff => "it was still running at --timeout",
            Self::WrongOutput => "different-output",
            Self::TooFewCards => "the job does not run on so few cards",
        }
    }

    /// Whether the job failed, and its output does not say how.
    pub(super) fn is_unknown_failure(self) -> bool {
        self == Reason::Failed(Code::UnknownFailure.id())
    }
}

/// A trial that has ended, and what it counts as.
pub(super) struct EndedTrial<'a> {
    /// Counted from 1.
    pub(super) number: u32,
    pub(super) placement: Placement<'a>,
    pub(super) attempt: &'a Attempt,
    pub(super) result: RunResult,
    pub(super) reason: Reason<'a>,
    /// It passed, but the outputs of its like differ and none of them is the commonest.
    pub(super) unmatched: bool,
}

/// The trials that have ended, in the order of their numbers.
pub(super) fn ended<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<EndedTrial<'a>> {
    let mut trials = Vec::new();
    for node in evidence.nodes.values() {
        for attempt in &node.attempts {
            trials.extend(EndedTrial::read(spec, &node.inventory, attempt));
        }
    }
    trials.sort_by_key(|trial| trial.number);
    if spec.compare_output {
        compare_outputs(&mut trials);
    }
    trials
}

/// How an attempt's job ended, and what its output shows, if the job got as far as an end.
fn job_of(attempt: &Attempt) -> Option<(&JobEnd, &Failure)> {
    let job = attempt.job.as_deref()?;
    Some((&job.end, &job.failure))
}

fn classify<'a>(
    spec: &ReproduceSpec,
    trial: &fleet_proto::Trial,
    ending: &'a Ending,
    attempt: &'a Attempt,
) -> (RunResult, Reason<'a>) {
    if ending.kind() == Kind::CardLost {
        return (RunResult::Fail, Reason::CardLost);
    }
    let Some((end, failure)) = job_of(attempt) else {
        return (RunResult::NoEvidence, Reason::NotRun(&ending.detail));
    };
    let started = end.not_started.is_empty();
    if trial.sanitize && started {
        (RunResult::NoEvidence, Reason::Sanitized)
    } else if trial.sanitize {
        (RunResult::NoEvidence, Reason::NotRun(&end.not_started))
    } else if end.timed_out && trial.timeout_ms != spec.timeout_ms {
        (RunResult::NoEvidence, Reason::OutOfTime)
    } else if end.timed_out && spec.hang {
        (RunResult::Fail, Reason::Hung)
    } else if end.timed_out {
        (RunResult::Pass, Reason::CutOff)
    } else if end.exit_status == Some(0) {
        (RunResult::Pass, Reason::Succeeded)
    } else if !started {
        (failure.result, Reason::NotRun(&end.not_started))
    } else {
        let finding = failure.finding.as_ref();
        let code = finding.map_or(Code::UnknownFailure.id(), |finding| &finding.code);
        (failure.result, Reason::Failed(code))
    }
}

/// Compares the outputs of the trials that succeeded. Models may rightly round differently, so
/// only trials on the same models and with the same settings are compared.
fn compare_outputs(trials: &mut [EndedTrial<'_>]) {
    let mut comparable = BTreeMap::<_, Vec<&mut EndedTrial<'_>>>::new();
    for trial in trials
        .iter_mut()
        .filter(|trial| trial.reason == Reason::Succeeded)
    {
        let models: Vec<_> = trial.placement.gpus.iter().map(|gpu| &gpu.model).collect();
        let settings = trial.placement.varied.clone();
        comparable
            .entry((models, settings))
            .or_default()
            .push(trial);
    }
    for trials in comparable.into_values() {
        fail_the_minority(trials);
    }
}

/// The right output is the one that the most cards give. If two tie for that, none is wrong.
fn fail_the_minority(trials: Vec<&mut EndedTrial<'_>>) {
    let mut cards_by_output = BTreeMap::<_, BTreeSet<_>>::new();
    for trial in &trials {
        let cards = cards_by_output.entry(trial.output_digest()).or_default();
        cards.insert(trial.placement.devices());
    }
    let mut counts: Vec<_> = cards_by_output.values().map(BTreeSet::len).collect();
    counts.sort_unstable();
    let [.., second_most, most] = counts[..] else {
        return;
    };
    for trial in trials {
        let cards_that_agree = cards_by_output[trial.output_digest()].len();
        if most == second_most {
            trial.unmatched = true;
        } else if cards_that_agree < most {
            trial.reason = Reason::WrongOutput;
            // Two broken cards do not agree on a wrong answer. Two with other software do.
            trial.result = if cards_that_agree > 1 {
                RunResult::ProgramError
            } else {
                RunResult::Fail
            };
        }
    }
}

impl<'a> EndedTrial<'a> {
    /// Gives `None` if the attempt is no trial, or has not ended.
    fn read(spec: &ReproduceSpec, node: &'a Inventory, attempt: &'a Attempt) -> Option<Self> {
        let trial = attempt.task.trial()?;
        let ending = attempt.ending.as_ref()?;
        let (result, reason) = classify(spec, trial, ending, attempt);
        let placement = Placement {
            node,
            gpus: trial.gpus.iter().collect(),
            varied: trial.varied.clone(),
            heat_first: trial.heat_first,
            sanitize: trial.sanitize,
        };
        Some(Self {
            number: trial.number,
            placement,
            attempt,
            result,
            reason,
            unmatched: false,
        })
    }

    /// How its job ended, if the job got as far as an end.
    pub(super) fn job_end(&self) -> Option<&'a JobEnd> {
        job_of(self.attempt).map(|(end, _)| end)
    }

    fn output_digest(&self) -> &'a [u8] {
        self.job_end().map_or(&[], |end| &end.stdout_sha256)
    }

    /// What its output shows.
    pub(super) fn finding(&self) -> Option<&'a Finding> {
        let (_, failure) = job_of(self.attempt)?;
        failure.finding.as_ref()
    }

    /// The finding of a bad access, if it ran under the sanitizer and that traced one.
    pub(super) fn traced_access(&self) -> Option<&'a Finding> {
        let finding = self.finding()?;
        (self.placement.sanitize && finding.is(Code::BadAccessTraced)).then_some(finding)
    }

    /// The line of its output that shows the failure, or without one, the reason.
    pub(super) fn error(&self) -> &str {
        match job_of(self.attempt) {
            Some((_, failure))
                if self.reason != Reason::WrongOutput && !failure.error().is_empty() =>
            {
                failure.error()
            }
            _ => self.reason.text(),
        }
    }

    pub(super) fn outcome(&self, spec: &ReproduceSpec) -> Outcome {
        Outcome {
            result: self.result.into(),
            error: self.error().into(),
            ..self.placement.outcome(spec)
        }
    }

    /// The trial as the report lists it.
    pub(super) fn describe(&self) -> Trial {
        let end = self.job_end();
        let temperature = self.attempt.telemetry.temperature_c;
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
            reason: crate::device::known(self.reason.text()),
            exit_status: end.and_then(|end| end.exit_status),
            signal: end.and_then(|end| end.signal),
            seconds: end.map(|end| end.ms as f64 / 1000.0),
            peak_c: temperature.map(|spread| spread.max),
            output: end.map(|end| end.output.clone()).unwrap_or_default(),
        }
    }
}
