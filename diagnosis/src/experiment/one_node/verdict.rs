//! The findings of an experiment on one node at a time.

use std::collections::BTreeSet;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{hostlist, text};

use super::OneNode;
use crate::attribution::{self, Explanation, Kind, factor};
use crate::experiment::trials;
use crate::experiment::write_up::{self, Conclusions};
use crate::{Cause, Code, Confidence, Finding, commands};

impl OneNode<'_> {
    pub(in crate::experiment) fn conclusions(&self) -> Conclusions {
        let explanations = self.explanations.iter();
        let mut failures: Vec<_> = explanations.clone().map(|found| found.failure).collect();
        let mut otherwise = Vec::new();
        match trials::failure_to_explain(&self.trials) {
            None => {
                let on_suspects = self.count(RunResult::Fail, |run| self.is_on_a_suspect(run));
                otherwise.push(write_up::nothing_failed(
                    self.spec,
                    &self.trials,
                    on_suspects,
                ));
            }
            Some(failure) if failures.contains(&failure) => {}
            Some(failure) => {
                otherwise.push(self.unexplained(failure));
                failures.push(failure);
            }
        }
        Conclusions {
            explained: explanations.map(|found| self.explained(found)).collect(),
            otherwise,
            failures,
            rates: attribution::rates(&self.table),
            notes: Vec::new(),
        }
    }

    /// The engine's finding, with the confidence that an experiment adds or takes away.
    fn explained(&self, explanation: &Explanation) -> Finding {
        let own_failures = (0..)
            .zip(&self.trials)
            .filter(|(_, trial)| trial.result == explanation.failure)
            .filter(|(run, _)| explanation.rule.holds(&self.table, *run))
            .map(|(_, trial)| trial);
        let mut finding = attribution::finding(&self.table, explanation);
        write_up::grade(&mut finding, own_failures.clone(), explanation.elsewhere);
        let cards = self.failed_on(explanation.failure, Kind::Device).len();
        match finding.cause {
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
        write_up::with_failures(finding, own_failures)
    }

    /// The finding for failures that follow no card, node or other factor.
    fn unexplained(&self, failure: RunResult) -> Finding {
        let spread = self.spread(failure);
        let shown = write_up::shown_in_output(&self.trials, failure);
        let of_kind = write_up::of_kind(&self.trials, failure, &spread.text);
        let mut finding = match (of_kind, shown, spread.only_card()) {
            (Some(finding), ..) => finding,
            (_, Some(shown), Some(card)) if shown.cause == Cause::Hardware => {
                return shown.clone().on_device(card);
            }
            _ if !spread.is_anywhere => write_up::too_few_trials(
                self.spec,
                &spread.text,
                self.card_that_failed_most(failure),
            ),
            _ => self.anywhere(
                &spread,
                shown.is_some_and(|shown| shown.cause == Cause::Code),
            ),
        };
        if spread.is_anywhere && finding.cause != Cause::Undetermined {
            finding.follows = vec![factor::JOB.into()];
            finding.jobs = write_up::jobs(self.spec);
        }
        if failure == RunResult::Setup && !spread.is_anywhere {
            finding.nodes = spread.nodes.into_iter().map(String::from).collect();
        }
        write_up::with_failures(finding, trials::with_result(&self.trials, failure))
    }

    fn card_that_failed_most(&self, failure: RunResult) -> Option<&str> {
        let failures_of = |card: &&str| {
            let is_on_it = |run| {
                self.table
                    .labels_of(run, Kind::Device)
                    .any(|id| id == *card)
            };
            self.count(failure, is_on_it).failed
        };
        let cards = self.failed_on(failure, Kind::Device);
        cards.into_iter().max_by_key(failures_of)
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

    /// The finding for a job that fails wherever it was tried. On a single node, the job is blamed
    /// only if its output shows a bug.
    fn anywhere(&self, spread: &Spread<'_>, output_shows_a_bug: bool) -> Finding {
        let text = &spread.text;
        if spread.nodes.len() > 1 || output_shows_a_bug {
            return Code::FailuresFollowJob.finding(
                Confidence::Likely,
                format!("{text}. No card, node or sort of card stands out, which clears them."),
                write_up::next_step_for_job(self.spec, &self.trials),
            );
        }
        let part = if spread.cards.len() > 1 {
            "node"
        } else {
            "card"
        };
        let burn_in = commands::standard_burn_in(&hostlist::fold(&spread.nodes));
        Code::NoControl.finding(
            Confidence::Possible,
            format!(
                "{text}, and there was nothing else to try. A bug and a bad {part} both do that."
            ),
            format!(
                "Add another node. Without one, --sanitize can still show a bug, --vary an input, \
                 --heat poor cooling, and `{burn_in}` a bad card."
            ),
        )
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
}
