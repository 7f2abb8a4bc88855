//! What each trial that has ended is evidence of.

use std::collections::BTreeMap;

use fleet_proto::ending::Kind;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Ending, Inventory, JobEnd, Outcome, ReproduceSpec};

use super::slowness::{self, Pace};
use super::{Placement, Share, outputs};
use crate::attribution::FAILURES;
use crate::{
    Attempt, Code, Component, Evidence, Finding, FinishedJob, JointJob, Property, Trial,
    TrialOutcome,
};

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
    /// It passed, but took much longer than its like.
    Slow,
    /// It was the first on its hardware, so its time says nothing.
    WarmUp,
    /// It passed, and `--metric` matched nothing in its output.
    NoFigure,
    TooFewCards,
    TooFewNodes,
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
            Self::Slow => "slow",
            Self::WarmUp => "it was a first run, which warms caches up",
            Self::NoFigure => "--metric matched no figure in its output",
            Self::TooFewCards => "the job does not run on so few cards",
            Self::TooFewNodes => "the job does not run on so few nodes",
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
    /// The task on each of its nodes, in the order of their ranks.
    pub(super) members: Vec<&'a Attempt>,
    /// The one of those whose ending says the most.
    pub(super) attempt: &'a Attempt,
    /// How its job ended, if the job got as far as an end.
    pub(super) job: Option<&'a FinishedJob>,
    /// Present if it has a job that ran on several nodes.
    pub(super) joint: Option<&'a JointJob>,
    pub(super) result: RunResult,
    pub(super) reason: Reason<'a>,
    /// It passed, but the outputs of its like differ and none of them is the commonest.
    pub(super) unmatched: bool,
    /// How its time compares with that of its like, if it passed and that has been worked out.
    pub(super) pace: Option<Pace>,
}

/// The trials that have ended, in the order of their numbers.
pub(super) fn ended<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<EndedTrial<'a>> {
    let mut by_number = BTreeMap::<u32, Vec<_>>::new();
    for node in evidence.nodes.values() {
        for attempt in &node.attempts {
            if let Some(trial) = attempt.task.trial() {
                let members = by_number.entry(trial.number).or_default();
                members.push((&node.inventory, attempt));
            }
        }
    }
    let mut trials: Vec<_> = by_number
        .into_values()
        .filter_map(|members| EndedTrial::read(spec, evidence, members))
        .collect();
    if spec.compare_output {
        outputs::compare(&mut trials);
    }
    if let Some(slow) = &spec.slow {
        slowness::fail_slow_trials(spec, slow, &mut trials);
    }
    trials
}

/// The kind of failure to explain: one that a card could cause if there is any, and otherwise the
/// commonest.
pub(super) fn failure_to_explain(trials: &[EndedTrial<'_>]) -> Option<RunResult> {
    let times_seen = |failure| with_result(trials, failure).count();
    FAILURES
        .into_iter()
        .filter(|&failure| times_seen(failure) > 0)
        .max_by_key(|&failure| (failure == RunResult::Fail, times_seen(failure)))
}

pub(super) fn with_result<'t, 'a>(
    trials: &'t [EndedTrial<'a>],
    result: RunResult,
) -> impl Iterator<Item = &'t EndedTrial<'a>> + Clone {
    trials.iter().filter(move |trial| trial.result == result)
}

/// Sorts the endings of one trial's members, the one that says the most first.
fn order_of(ending: &Ending) -> u8 {
    match ending.kind() {
        Kind::CardLost => 0,
        Kind::TooHot => 1,
        _ if ending.is_of_lost_node() => 2,
        Kind::Completed => 4,
        Kind::PartnerEnded => 5,
        _ => 3,
    }
}

fn classify<'a>(
    spec: &ReproduceSpec,
    trial: &fleet_proto::Trial,
    ending: &'a Ending,
    job: Option<&'a FinishedJob>,
) -> (RunResult, Reason<'a>) {
    if ending.kind() == Kind::CardLost {
        return (RunResult::Fail, Reason::CardLost);
    }
    // When one node drops out, the job fails on the others for no fault of theirs.
    let was_disturbed = spec.is_wide() && ending.kind() != Kind::Completed;
    let Some(job) = job.filter(|job| !was_disturbed && !job.end.stopped) else {
        return (RunResult::NoEvidence, Reason::NotRun(&ending.detail));
    };
    let end = &job.end;
    let started = end.not_started.is_empty();
    if trial.sanitize && started {
        (RunResult::NoEvidence, Reason::Sanitized)
    } else if !started && (trial.sanitize || spec.is_wide()) {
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
        (job.failure.result, Reason::NotRun(&end.not_started))
    } else {
        (job.failure.result, Reason::Failed(job.failure_code()))
    }
}

impl<'a> EndedTrial<'a> {
    /// Gives `None` until all of the trial's members have ended.
    fn read(
        spec: &ReproduceSpec,
        evidence: &'a Evidence,
        mut members: Vec<(&'a Inventory, &'a Attempt)>,
    ) -> Option<Self> {
        members.sort_by_key(|(_, attempt)| attempt.task.member_index());
        let mut shares = Vec::new();
        let mut endings = Vec::new();
        for &(node, attempt) in &members {
            let gpus = attempt.task.trial()?.gpus.iter().collect();
            shares.push(Share { node, gpus });
            endings.push((attempt, attempt.ending.as_ref()?));
        }
        let (attempt, ending) = endings
            .into_iter()
            .min_by_key(|(_, ending)| order_of(ending))?;
        let trial = attempt.task.trial()?;
        let joint = evidence.joint_job(trial.number);
        let job = joint.map(|joint| &joint.job).or(attempt.job.as_deref());
        let (result, reason) = classify(spec, trial, ending, job);
        let placement = Placement {
            shares,
            varied: trial.varied.clone(),
            heat_first: trial.heat_first,
            sanitize: trial.sanitize,
        };
        Some(Self {
            number: trial.number,
            placement,
            members: members.into_iter().map(|(_, member)| member).collect(),
            attempt,
            job,
            joint,
            result,
            reason,
            unmatched: false,
            pace: None,
        })
    }

    /// Makes it count for nothing.
    pub(super) fn set_aside(&mut self, reason: Reason<'a>) {
        self.result = RunResult::NoEvidence;
        self.reason = reason;
    }

    /// How its job ended, if the job got as far as an end.
    pub(super) fn job_end(&self) -> Option<&'a JobEnd> {
        self.job.map(|job| &job.end)
    }

    /// What its output shows.
    pub(super) fn finding(&self) -> Option<&'a Finding> {
        self.job?.failure.finding.as_ref()
    }

    /// Whether its failure can confirm that a card is broken.
    ///
    /// A card that is slow and right is only unwell. And between nodes, NCCL uses the port that is
    /// nearest to each card, so a bad port's hangs and errors follow a sound card.
    pub(super) fn may_be_fault_of_card(&self) -> bool {
        let may_be_of_network = |finding: &Finding| {
            finding.component == Some(Component::Network)
                || finding.has(Property::OnlyWaited)
                || finding.has(Property::GivesNoReason)
        };
        match self.reason {
            Reason::Slow => false,
            _ if self.members.len() == 1 => true,
            Reason::Hung => false,
            Reason::Failed(_) if self.reason.is_unknown_failure() => false,
            Reason::Failed(_) => !self.finding().is_some_and(may_be_of_network),
            _ => true,
        }
    }

    /// The finding of a bad access, if it ran under the sanitizer and that traced one.
    pub(super) fn traced_access(&self) -> Option<&'a Finding> {
        let finding = self.finding()?;
        (self.placement.sanitize && finding.is(Code::BadAccessTraced)).then_some(finding)
    }

    /// The line of its output that shows the failure, or without one, the reason.
    pub(super) fn error(&self) -> String {
        let line = self.job.map_or("", |job| job.failure.error());
        match (self.reason, self.pace) {
            (Reason::Slow, Some(pace)) => {
                format!("it took {:.2} times as long as the baseline", pace.slowdown)
            }
            (Reason::NotRun(why), _) if self.members.len() > 1 && self.was_disturbed() => {
                format!("{}: {why}", self.attempt.task.node)
            }
            (Reason::WrongOutput | Reason::NoFigure | Reason::NotRun(_), _) => {
                self.reason.text().into()
            }
            _ if line.is_empty() => self.reason.text().into(),
            _ => line.into(),
        }
    }

    fn was_disturbed(&self) -> bool {
        self.attempt.ended(Kind::Completed).is_none()
    }

    pub(super) fn outcome(&self, spec: &ReproduceSpec) -> Outcome {
        Outcome {
            result: self.result.into(),
            error: self.error(),
            ..self.placement.outcome(spec)
        }
    }

    /// The trial as the report lists it.
    pub(super) fn describe(&self) -> Trial {
        let end = self.job_end();
        let members = self.members.iter();
        let temperatures = members.filter_map(|member| member.telemetry.temperature_c);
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
            metric: end.and_then(|end| end.figure),
            slowdown: self
                .pace
                .map(|pace| (100.0 * pace.slowdown).round() / 100.0),
            peak_c: temperatures.map(|spread| spread.max).reduce(f32::max),
            output: end.map(|end| end.output.clone()).unwrap_or_default(),
        }
    }
}
