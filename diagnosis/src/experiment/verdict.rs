//! The report of an experiment.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind as EndingKind;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Run, hostlist, text};

use super::trials::{EndedTrial, Reason};
use super::{Experiment, placement};
use crate::attribution::{self, Explanation, Kind, counted, factor};
use crate::{Cause, Code, Confidence, Finding, Job, Report, Verb};

/// How many different errors a finding quotes.
const ERRORS_QUOTED: usize = 3;
/// More cards than this are counted, and not named.
const MOST_CARDS_NAMED: usize = 8;

impl Experiment<'_> {
    /// The report on the trials so far.
    pub fn report(&self, run: &Run) -> Report {
        let job = self.spec.job.clone().unwrap_or_default();
        let report = Report {
            job: Some(Job {
                name: job.name(),
                command: job.command,
                directory: job.directory,
            }),
            trials: self.trials.iter().map(EndedTrial::describe).collect(),
            rates: attribution::rates(&self.table),
            not_tested: self.not_tested(),
            notes: self.notes(run),
            ..Report::new(Verb::Reproduce, self.findings())
        };
        report.excluding_culprits()
    }

    /// The findings that one trial alone settles. Any of them ends the experiment.
    pub(super) fn certainties(&self) -> Vec<Finding> {
        self.trials
            .iter()
            .filter_map(|trial| self.settled_by(trial))
            .collect()
    }

    fn findings(&self) -> Vec<Finding> {
        let mut findings = self.certainties();
        let is_settled = !findings.is_empty();
        for explanation in &self.explanations {
            findings.push(self.explained(explanation));
        }
        if !is_settled {
            match self.failure() {
                None => findings.push(self.nothing_failed()),
                Some(failure) if self.is_explained(failure) => {}
                Some(failure) => findings.push(self.unexplained(failure)),
            }
        }
        findings
            .sort_by_key(|finding| (finding.confidence != Confidence::Confirmed, finding.cause));
        findings
    }

    fn is_explained(&self, failure: RunResult) -> bool {
        self.explanations
            .iter()
            .any(|found| found.failure == failure)
    }

    /// The job's name, as a finding lists it.
    fn jobs(&self) -> Vec<String> {
        self.spec.job.iter().map(fleet_proto::Job::name).collect()
    }

    fn settled_by(&self, trial: &EndedTrial<'_>) -> Option<Finding> {
        let ending = trial.attempt.ending.as_ref()?;
        let (code, next_step) = match ending.kind() {
            EndingKind::CardLost => (
                Code::DeviceLost,
                "Power the node off, and reseat the card and its power cables.",
            ),
            EndingKind::TooHot => (
                Code::Overheats,
                "Check the card's fans, airflow and heat sink.",
            ),
            _ => {
                let mut traced = trial.traced_access()?.clone();
                traced.jobs = self.jobs();
                return Some(traced);
            }
        };
        let summary = format!("In trial {}, {}.", trial.number, ending.detail);
        let finding = code.finding(Confidence::Confirmed, summary, next_step);
        Some(finding.on_device(&ending.device))
    }

    /// The engine's finding, with the confidence that an experiment adds or takes away.
    fn explained(&self, explanation: &Explanation) -> Finding {
        let mut finding = attribution::finding(&self.table, explanation);
        let names_cards = !finding.devices.is_empty();
        let is_clear_cut = explanation.elsewhere.failed == 0 && finding.confounded_with.is_empty();
        let shows_no_fault = self
            .trials_with(RunResult::Fail)
            .all(|trial| trial.reason.is_unknown_failure());
        let cards = self.failed_on(explanation.failure, Kind::Device).len();
        match finding.cause {
            Cause::Hardware if names_cards && is_clear_cut => {
                finding.confidence = Confidence::Confirmed;
            }
            Cause::Hardware if !names_cards && shows_no_fault => {
                finding.confidence = Confidence::Possible;
                finding.summary +=
                    " Its output shows no fault of a GPU, so the node's set-up is as likely.";
            }
            Cause::Code if cards > 1 => {
                finding.summary +=
                    &format!(" It failed on {cards} different cards, which clears them.");
            }
            Cause::Code => {
                finding.confidence = Confidence::Possible;
                finding.summary += " It failed on one card alone, where a larger input may only \
                                    have reached a bad part.";
            }
            _ => {}
        }
        let own_failures = (0..)
            .zip(&self.trials)
            .filter(|(_, trial)| trial.result == explanation.failure)
            .filter(|(run, _)| explanation.rule.holds(&self.table, *run))
            .map(|(_, trial)| trial);
        finding.citing(quote_errors(own_failures))
    }

    /// The finding for failures that follow no card, node or other factor.
    fn unexplained(&self, failure: RunResult) -> Finding {
        let spread = self.spread(failure);
        let findings_in_output = || self.trials_with(failure).filter_map(EndedTrial::finding);
        let shown = findings_in_output()
            .find(|finding| matches!(finding.cause, Cause::Hardware | Cause::Code));
        let mut finding = match (failure, shown, spread.only_card()) {
            (RunResult::OutOfMemory, ..) => Code::JobOutOfMemory.finding(
                Confidence::Likely,
                format!("{}, for want of memory.", spread.text),
                findings_in_output()
                    .next()
                    .map_or("", |first| &first.next_step),
            ),
            (RunResult::Setup, ..) => Code::JobCannotRun.finding(
                Confidence::Likely,
                format!("{}, for how the job or the node is set up.", spread.text),
                "Mend what the error names. This is no evidence about any card.",
            ),
            (_, Some(shown), Some(card)) if shown.cause == Cause::Hardware => {
                return shown.clone().on_device(card);
            }
            _ => spread.finding(shown.is_some_and(|shown| shown.cause == Cause::Code)),
        };
        if spread.is_anywhere && finding.cause != Cause::Undetermined {
            finding.follows = vec![factor::JOB.into()];
            finding.jobs = self.jobs();
        }
        if failure == RunResult::Setup && !spread.is_anywhere {
            finding.nodes = spread.nodes.into_iter().map(String::from).collect();
        }
        finding.citing(quote_errors(self.trials_with(failure)))
    }

    fn spread(&self, failure: RunResult) -> Spread<'_> {
        let all = self.count_all(failure);
        let nodes = self.failed_on(failure, Kind::Node);
        let cards = self.failed_on(failure, Kind::Device);
        Spread {
            text: format!(
                "{} of {} trials failed, on {} of {}",
                all.failed,
                all.runs,
                text::count(cards.len(), "card"),
                hostlist::fold(&nodes)
            ),
            nodes,
            cards,
            is_anywhere: self.fails_anywhere(failure),
        }
    }

    fn nothing_failed(&self) -> Finding {
        if self.trials.iter().any(|trial| trial.unmatched) {
            return Code::OutputsDiffer.finding(
                Confidence::Possible,
                "The job's output differs between trials, and no two cards of one model agree on \
                 it.",
                "Make it deterministic, with no times in its standard output, or add a third card \
                 of that model.",
            );
        }
        let all = self.count_all(RunResult::Fail);
        if all.runs == 0 {
            let finding = Code::TooFewRuns.finding(
                Confidence::Possible,
                "No trial gave any evidence.",
                "Unless it was stopped, mend what kept the trials from running. --share-node uses \
                 the idle cards of a busy node.",
            );
            return finding.citing(quote_errors(self.trials.iter()));
        }
        let finding = Code::NotReproduced.finding(
            Confidence::Possible,
            format!(
                "None of {} failed. That clears no card: the failure may be rare, or need heat or \
                 time.",
                text::count(all.runs, "trial")
            ),
            "Try --heat, --vary, or the whole job with no --timeout. `fleetctl record` catches \
             the next real crash.",
        );
        let on_suspects = self.count(RunResult::Fail, |run| self.is_on_a_suspect(run));
        if on_suspects.runs == 0 {
            return finding;
        }
        finding.citing([format!("on the suspect: {}", counted(on_suspects))])
    }

    fn not_tested(&self) -> Vec<String> {
        let tried: BTreeSet<_> = self
            .trials
            .iter()
            .filter(|trial| trial.result != RunResult::NoEvidence)
            .flat_map(|trial| trial.placement.devices())
            .collect();
        let mut unusable_nodes = BTreeMap::<_, Vec<_>>::new();
        let mut untried_cards = Vec::new();
        for node in self.evidence.nodes.values() {
            match placement::usable_cards(self.spec, node) {
                Ok(cards) => {
                    let ids = cards.iter().map(|gpu| node.inventory.gpu_id(gpu.index));
                    untried_cards.extend(ids.filter(|id| !tried.contains(id)));
                }
                Err(why) => unusable_nodes.entry(why).or_default().push(node.name()),
            }
        }
        let mut lines = Vec::new();
        for (why, nodes) in unusable_nodes {
            lines.push(format!("{}, which {why}", hostlist::fold(nodes)));
        }
        if !untried_cards.is_empty() {
            lines.push(format!(
                "{}, on which no trial ran",
                named_or_counted(&untried_cards)
            ));
        }
        lines.push(
            "the cards themselves: a few trials that pass clear none, and a burn-in can".into(),
        );
        lines
    }

    fn notes(&self, run: &Run) -> Vec<String> {
        let mut notes = Vec::new();
        notes.extend(self.note_on_sanitizer());

        let pursued = self.failure();
        let set_aside = self.trials.iter().filter(|trial| {
            !trial.placement.sanitize
                && trial.result != RunResult::Pass
                && Some(trial.result) != pursued
                && !self.is_explained(trial.result)
        });
        for error in quote_errors(set_aside) {
            notes.push(format!("Set aside, as no evidence: {error}"));
        }

        let cut_off = self
            .trials
            .iter()
            .filter(|trial| trial.reason == Reason::CutOff)
            .count();
        if cut_off > 0 {
            notes.push(format!(
                "--timeout stopped {}, which count as passes. With --hang they are failures.",
                text::count(cut_off, "trial")
            ));
        }
        if !run.ending_note.is_empty() {
            notes.push(run.ending_note.clone());
        }
        notes
    }

    /// What became of the sanitizer's trial, if that gave no finding.
    fn note_on_sanitizer(&self) -> Option<String> {
        let mut sanitized = self.trials.iter().filter(|trial| trial.placement.sanitize);
        let trial = sanitized.find(|trial| trial.traced_access().is_none())?;
        let ran = trial
            .job_end()
            .is_some_and(|end| end.not_started.is_empty());
        let outcome = if ran {
            "traced no bad access"
        } else {
            trial.reason.text()
        };
        Some(format!(
            "The sanitizer, in trial {}: {outcome}.",
            trial.number
        ))
    }
}

/// Where the failures of one kind were.
struct Spread<'a> {
    nodes: BTreeSet<&'a str>,
    cards: BTreeSet<&'a str>,
    /// Whether the job has been shown to fail wherever it runs.
    is_anywhere: bool,
    /// The start of a summary: "9 of 20 trials failed, on 4 cards of n[1-2]".
    text: String,
}

impl<'a> Spread<'a> {
    fn only_card(&self) -> Option<&'a str> {
        if self.cards.len() > 1 {
            return None;
        }
        self.cards.first().copied()
    }

    /// What the spread alone shows. On a single node, the job is blamed only if its output shows
    /// a bug.
    fn finding(&self, output_shows_a_bug: bool) -> Finding {
        let text = &self.text;
        if !self.is_anywhere {
            return Code::TooFewRuns.finding(
                Confidence::Possible,
                format!("{text}. That is too little to say what the failures follow."),
                "Run it again with more --max-trials or --duration, or name the card that failed \
                 most as --suspect.",
            );
        }
        if self.nodes.len() > 1 || output_shows_a_bug {
            return Code::FailuresFollowJob.finding(
                Confidence::Likely,
                format!("{text}. No card, node or sort of card stands out, which clears them."),
                "Return no card. Look for the bug with --sanitize, or narrow it down with --vary.",
            );
        }
        let part = if self.cards.len() > 1 { "node" } else { "card" };
        Code::NoControl.finding(
            Confidence::Possible,
            format!(
                "{text}, and there was nothing else to try. A bug and a bad {part} both do that."
            ),
            "Add another node. Without one, --sanitize can still show a bug, --vary an input, \
             --heat poor cooling, and `fleetctl burn-in` a bad card.",
        )
    }
}

fn named_or_counted(cards: &[String]) -> String {
    if cards.len() > MOST_CARDS_NAMED {
        text::count(cards.len(), "card")
    } else {
        cards.join(", ")
    }
}

/// The commonest errors of these trials, each with its count and its first trial.
fn quote_errors<'t, 'a: 't>(trials: impl Iterator<Item = &'t EndedTrial<'a>>) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for trial in trials {
        by_reason
            .entry(trial.reason.text())
            .or_default()
            .push(trial);
    }
    let mut groups: Vec<_> = by_reason.into_values().collect();
    groups.sort_by_key(|alike| Reverse(alike.len()));
    groups.truncate(ERRORS_QUOTED);
    let quote = |alike: &Vec<&EndedTrial<'_>>| {
        let times = text::count(alike.len(), "time");
        let first = alike[0];
        format!(
            "{times}, first in trial {}: {}",
            first.number,
            first.error()
        )
    };
    groups.iter().map(quote).collect()
}
