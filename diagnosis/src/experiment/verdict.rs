//! The report of an experiment.

use std::collections::BTreeMap;

use fleet_proto::ending::Kind as Ended;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Run, hostlist, text};

use super::trials::Done;
use super::{Experiment, placement};
use crate::attribution::{self, Explanation, Kind, counted};
use crate::{Cause, Confidence, Finding, Job, Report, Verb, codes};

const ERRORS_QUOTED: usize = 3;
const MOST_NAMED: usize = 8;

fn listed(names: impl IntoIterator<Item = String>) -> String {
    let names: Vec<_> = names.into_iter().collect();
    if names.len() > MOST_NAMED {
        text::count(names.len(), "card")
    } else {
        names.join(", ")
    }
}

/// The commonest first, each with its count and its first trial.
fn errors<'t, 'a: 't>(trials: impl Iterator<Item = &'t Done<'a>>) -> Vec<String> {
    let mut kinds = BTreeMap::<_, (usize, &Done<'_>)>::new();
    trials.for_each(|trial| kinds.entry(&trial.reason).or_insert((0, trial)).0 += 1);
    let mut kinds: Vec<_> = kinds.into_values().collect();
    kinds.sort_by_key(|it| std::cmp::Reverse(it.0));
    let quote = |(count, first): &(usize, &Done<'_>)| {
        format!(
            "{}, first in trial {}: {}",
            text::count(*count, "time"),
            first.number,
            first.error()
        )
    };
    kinds.iter().take(ERRORS_QUOTED).map(quote).collect()
}

impl Experiment<'_> {
    pub fn report(&self, run: &Run) -> Report {
        let mut findings = self.certainties();
        findings.extend(
            self.explanations
                .iter()
                .map(|explanation| self.explained(explanation)),
        );
        let unexplained =
            |failure: &RunResult| self.explanations.iter().all(|it| it.failure != *failure);
        match self.failure() {
            _ if !self.certainties().is_empty() => {}
            Some(failure) => findings.extend(
                Some(failure)
                    .filter(unexplained)
                    .map(|failure| self.unexplained(failure)),
            ),
            None => findings.push(self.nothing_failed()),
        }
        findings
            .sort_by_key(|finding| (finding.confidence != Confidence::Confirmed, finding.cause));
        let job = self.spec.job.clone().unwrap_or_default();
        let report = Report {
            job: Some(Job {
                name: job.name(),
                command: job.command,
                directory: job.directory,
            }),
            trials: self.trials.iter().map(Done::describe).collect(),
            rates: attribution::rates(&self.table),
            not_tested: self.not_tested(),
            notes: self.notes(run),
            ..Report::new(Verb::Reproduce, findings)
        };
        report.excluding_culprits()
    }

    /// What one trial can settle.
    pub(super) fn certainties(&self) -> Vec<Finding> {
        let settled = |trial: &Done<'_>| {
            let ending = trial.attempt.ending.as_ref()?;
            let (code, next_step) = match ending.kind() {
                Ended::CardLost => (
                    codes::DEVICE_LOST,
                    "Power the node off, and reseat the card and its power cables.",
                ),
                Ended::TooHot => (
                    codes::OVERHEATS,
                    "Check the card's fans, airflow and heat sink.",
                ),
                _ => {
                    let traced = trial
                        .finding()
                        .filter(|it| trial.placement.sanitize && it.code == "bad-access-traced")?;
                    return Some(Finding {
                        jobs: self.spec.job.iter().map(fleet_proto::Job::name).collect(),
                        ..traced.clone()
                    });
                }
            };
            let summary = format!("In trial {}, {}.", trial.number, ending.detail);
            Some(
                code.finding(Confidence::Confirmed, summary, next_step)
                    .on_device(&ending.device),
            )
        };
        self.trials.iter().filter_map(settled).collect()
    }

    fn explained(&self, explanation: &Explanation) -> Finding {
        let mut finding = attribution::finding(&self.table, explanation);
        let cards = self.failed_on(explanation.failure, Kind::Device).len();
        match finding.cause {
            Cause::Hardware
                if !finding.devices.is_empty()
                    && explanation.elsewhere.failed == 0
                    && finding.confounded_with.is_empty() =>
            {
                finding.confidence = Confidence::Confirmed
            }
            Cause::Hardware
                if finding.devices.is_empty()
                    && self.trials.iter().all(|it| {
                        it.result != RunResult::Fail || it.reason == "unknown-failure"
                    }) =>
            {
                finding.confidence = Confidence::Possible;
                finding.summary +=
                    " Its output shows no fault of a GPU, so the node's set-up is as likely.";
            }
            Cause::Code if cards > 1 => {
                finding.summary +=
                    &format!(" It failed on {cards} different cards, which clears them.")
            }
            Cause::Code => {
                finding.confidence = Confidence::Possible;
                finding.summary += " It failed on one card alone, where a larger input may only have reached a bad part.";
            }
            _ => {}
        }
        let own = (0..).zip(&self.trials).filter(|(run, trial)| {
            trial.result == explanation.failure && explanation.rule.holds(&self.table, *run)
        });
        finding.citing(errors(own.map(|(_, trial)| trial)))
    }

    fn unexplained(&self, failure: RunResult) -> Finding {
        let all = self.count(failure, |_| true);
        let nodes = self.failed_on(failure, Kind::Node);
        let cards = self.failed_on(failure, Kind::Device);
        let failed = || self.trials.iter().filter(|trial| trial.result == failure);
        let said = failed()
            .filter_map(Done::finding)
            .find(|it| matches!(it.cause, Cause::Hardware | Cause::Code));
        let spread = format!(
            "{} of {} trials failed, on {} of {}",
            all.failed,
            all.runs,
            text::count(cards.len(), "card"),
            hostlist::fold(&nodes)
        );
        let anywhere = self.fails_anywhere(failure);
        let finding = match (failure, said) {
            (RunResult::OutOfMemory, _) => codes::JOB_OUT_OF_MEMORY.finding(
                Confidence::Likely,
                format!("{spread}, for want of memory."),
                failed().find_map(Done::finding).map_or("", |it| &it.next_step),
            ),
            (RunResult::Setup, _) => codes::JOB_CANNOT_RUN.finding(
                Confidence::Likely,
                format!("{spread}, for how the job or the node is set up."),
                "Mend what the error names. This is no evidence about any card.",
            ),
            (_, Some(said)) if said.cause == Cause::Hardware && cards.len() == 1 => {
                return said.clone().on_device(cards.first().unwrap_or(&""));
            }
            _ if anywhere && (nodes.len() > 1 || said.is_some_and(|it| it.cause == Cause::Code)) => codes::FAILURES_FOLLOW_JOB.finding(
                Confidence::Likely,
                format!("{spread}. No card, node or sort of card stands out, which clears them."),
                "Return no card. Look for the bug with --sanitize, or narrow it down with --vary.",
            ),
            _ if anywhere => codes::NO_CONTROL.finding(
                Confidence::Possible,
                format!("{spread}, and there was nothing else to try. A bug and a bad {} both do that.", if cards.len() > 1 { "box" } else { "card" }),
                "Add another node. Without one, --sanitize can still show a bug, --vary an input, --heat poor cooling, and `fleetctl burn-in` a bad card.",
            ),
            _ => codes::TOO_FEW_RUNS.finding(
                Confidence::Possible,
                format!("{spread}. That is too little to say what the failures follow."),
                "Run it again with more --max-trials or --duration, or name the card that failed most as --suspect.",
            ),
        };
        let of_job = anywhere && finding.cause != Cause::Undetermined;
        let jobs = self
            .spec
            .job
            .iter()
            .filter(|_| of_job)
            .map(fleet_proto::Job::name)
            .collect();
        let nodes = nodes
            .into_iter()
            .filter(|_| failure == RunResult::Setup && !anywhere)
            .map(Into::into)
            .collect();
        Finding {
            follows: of_job.then(|| "job".into()).into_iter().collect(),
            jobs,
            nodes,
            ..finding
        }
        .citing(errors(failed()))
    }

    fn nothing_failed(&self) -> Finding {
        let all = self.count(RunResult::Fail, |_| true);
        if self.trials.iter().any(|trial| trial.unmatched) {
            let summary = "The job's output differs between trials, and no two cards of one model agree on it.";
            let next_step = "Make it deterministic, with no times in its standard output, or add a third card of that model.";
            return codes::OUTPUTS_DIFFER.finding(Confidence::Possible, summary, next_step);
        }
        if all.runs == 0 {
            let next_step = "Unless it was stopped, mend what kept the trials from running. --share-node uses the idle cards of a busy node.";
            return codes::TOO_FEW_RUNS
                .finding(
                    Confidence::Possible,
                    "No trial gave any evidence.",
                    next_step,
                )
                .citing(errors(self.trials.iter()));
        }
        let on_suspects = Some(self.count(RunResult::Fail, |run| self.is_suspect(run)))
            .filter(|count| count.runs > 0);
        let summary = format!(
            "None of {} failed. That clears no card: the failure may be rare, or need heat or time.",
            text::count(all.runs, "trial")
        );
        let next_step = "Try --heat, --vary, or the whole job with no --timeout. `fleetctl record` catches the next real crash.";
        codes::NOT_REPRODUCED
            .finding(Confidence::Possible, summary, next_step)
            .citing(on_suspects.map(|count| format!("on the suspect: {}", counted(count))))
    }

    fn not_tested(&self) -> Vec<String> {
        let mut unusable = BTreeMap::<_, Vec<_>>::new();
        let mut untried = Vec::new();
        let tried: Vec<_> = self
            .trials
            .iter()
            .filter(|trial| trial.result != RunResult::NoEvidence)
            .flat_map(|trial| trial.placement.devices())
            .collect();
        for node in self.evidence.nodes.values() {
            match placement::usable(self.spec, node) {
                Ok(cards) => untried.extend(
                    cards
                        .iter()
                        .map(|gpu| node.inventory.gpu_id(gpu.index))
                        .filter(|id| !tried.contains(id)),
                ),
                Err(why) => unusable.entry(why).or_default().push(node.name()),
            }
        }
        let nodes = unusable
            .into_iter()
            .map(|(why, nodes)| format!("{}, which {why}", hostlist::fold(nodes)));
        let cards =
            (!untried.is_empty()).then(|| format!("{}, on which no trial ran", listed(untried)));
        nodes
            .chain(cards)
            .chain([
                "the cards themselves: a few trials that pass clear none, and a burn-in can".into(),
            ])
            .collect()
    }

    fn notes(&self, run: &Run) -> Vec<String> {
        let failure = self.failure();
        let mut notes = Vec::new();
        if let Some(trial) = self.trials.iter().find(|trial| {
            trial.placement.sanitize
                && trial
                    .finding()
                    .is_none_or(|it| it.code != "bad-access-traced")
        }) {
            let ran = trial
                .attempt
                .job
                .as_deref()
                .is_some_and(|(end, _)| end.not_started.is_empty());
            let what = if ran {
                "traced no bad access"
            } else {
                &trial.reason
            };
            notes.push(format!("The sanitizer, in trial {}: {what}.", trial.number));
        }
        let aside = self.trials.iter().filter(|trial| {
            let explained = self
                .explanations
                .iter()
                .any(|it| it.failure == trial.result);
            !trial.placement.sanitize
                && trial.result != RunResult::Pass
                && Some(trial.result) != failure
                && !explained
        });
        notes.extend(
            errors(aside)
                .into_iter()
                .map(|line| format!("Set aside, as no evidence: {line}")),
        );
        let cut_off = self
            .trials
            .iter()
            .filter(|trial| trial.result == RunResult::Pass && !trial.reason.is_empty())
            .count();
        notes.extend((cut_off > 0).then(|| {
            format!(
                "--timeout stopped {}, which count as passes. With --hang they are failures.",
                text::count(cut_off, "trial")
            )
        }));
        notes.extend((!run.ending_note.is_empty()).then(|| run.ending_note.clone()));
        notes
    }
}
