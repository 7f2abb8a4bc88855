//! Finds the fewest rules that explain the failures of one kind.
//!
//! A rule's score is the log of the odds that its runs fail more often than the rest, less the
//! price of having searched for it, and less [`PROVEN`]. So a rule holds if its score is positive.

use std::collections::BTreeMap;

use fleet_proto::ids;
use fleet_proto::outcome::Result as RunResult;

use super::population::{Claim, Counts, MarkCounts, Population};
use super::rule::{Rule, Term};
use super::stats::{Looks, contrast};
use super::table::{Axis, Kind, Mark, Table};
use super::{Explanation, Referee, rivals};

/// Odds of 500 to 1, as a log, once the search is paid for: at most 2 false alarms in 1,000.
pub(crate) const PROVEN: f64 = 6.2;
/// A set of values is tried only on an axis with at most this many.
const FEW_VALUES: usize = 32;
/// One of many values is tried only if it has this many failures.
const LEAST_FAILURES: u32 = 3;
const MOST_ROUNDS: usize = 5;
/// Axes are ordered by their scores to this many steps in a unit, and marks to whole units.
const AXIS_SCORE_STEPS: f64 = 100.0;

/// What a rule starts from. Each anchor gives at most one rule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Anchor {
    /// One job, node or device.
    Mark(Mark),
    /// Whichever values fit best on the axis with this index.
    Axis(usize),
}

/// A rule that is held for now, and the runs that it has taken out of the background.
struct Accepted {
    explanation: Explanation,
    claim: Claim,
}

struct Candidate {
    rule: Rule,
    score: f64,
}

/// The search for what one kind of failure follows.
pub(super) struct Search<'a> {
    pub(super) table: &'a Table,
    pub(super) population: Population<'a>,
    pub(super) failure: RunResult,
    looks: Looks,
    /// The devices and nodes that were named before the runs.
    pub(super) suspects: &'a [Mark],
    referee: &'a dyn Referee,
    accepted: BTreeMap<Anchor, Accepted>,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        table: &'a Table,
        failure: RunResult,
        looks: Looks,
        suspects: &'a [Mark],
        referee: &'a dyn Referee,
    ) -> Self {
        Self {
            table,
            population: Population::new(table, failure, |run| referee.is_evidence(run)),
            failure,
            looks,
            suspects,
            referee,
            accepted: BTreeMap::new(),
        }
    }

    /// Goes over the anchors until a round changes nothing. Each round examines the rules of the
    /// round before again, in the light of the others.
    pub(super) fn run(mut self) -> Vec<Explanation> {
        for _ in 0..MOST_ROUNDS {
            self.population.start_round();
            let mut changed = false;
            for anchor in self.anchors() {
                changed |= self.reconsider(anchor);
            }
            if !changed {
                break;
            }
        }
        let background = self.population.total.background();
        let mut explanations = Vec::new();
        for Accepted {
            mut explanation, ..
        } in self.accepted.into_values()
        {
            if background.runs > 0 {
                explanation.elsewhere = background;
            }
            explanations.push(explanation);
        }
        explanations
    }

    /// The log of the odds that `inside` fails more often than the rest of `whole`.
    pub(super) fn odds(&self, inside: Counts, whole: Counts) -> f64 {
        let outside = whole - inside;
        inside
            .by_stratum()
            .zip(outside.by_stratum())
            .map(|(inside, outside)| contrast(inside, outside, self.looks))
            .sum()
    }

    /// Drops an anchor's rule, and looks for its best one afresh. Returns whether that differs.
    fn reconsider(&mut self, anchor: Anchor) -> bool {
        let mut rule_before = None;
        if let Some(before) = self.accepted.remove(&anchor) {
            self.population.release(&before.claim);
            rule_before = Some(before.explanation.rule);
        }
        let best = self.best_rule(anchor);
        let Some(explanation) = best.and_then(|rule| rivals::test(self, rule)) else {
            return rule_before.is_some();
        };
        let changed = rule_before.as_ref() != Some(&explanation.rule);
        let rate = explanation.inside.rate();
        let claim = self.population.claim(&explanation.rule, rate);
        self.accepted
            .insert(anchor, Accepted { explanation, claim });
        changed
    }

    /// The anchors for one round, from the most particular to the most general.
    fn anchors(&self) -> Vec<Anchor> {
        let mut anchors: Vec<_> = self.accepted.keys().copied().collect();
        for mark in self.table.identities() {
            if self.is_promising(mark) {
                anchors.push(Anchor::Mark(mark));
            }
        }
        for (index, axis) in self.table.axes.iter().enumerate() {
            if !axis.is_identity() {
                anchors.push(Anchor::Axis(index));
            }
        }
        anchors.sort_unstable();
        anchors.dedup();
        anchors.sort_by_cached_key(|&anchor| self.sort_key(anchor));
        anchors
    }

    fn is_promising(&self, mark: Mark) -> bool {
        let counts = self.population.count_mark(mark);
        if counts.pooled().failed < LEAST_FAILURES {
            return false;
        }
        // A job may fail only on a rare card, and seem sound on the whole.
        let is_one_of_several_jobs = self.table.jobs().contains(&mark) && !self.table.has_one_job();
        is_one_of_several_jobs || self.odds(counts, self.population.total) > 0.0
    }

    /// Jobs come first, then devices, nodes and all other axes. Within each, the best score does.
    fn sort_key(&self, anchor: Anchor) -> (Kind, i64) {
        let score = match self.first_term(anchor) {
            Some(term) => self.candidate(term.into()).score,
            None => f64::MAX,
        };
        match anchor {
            Anchor::Mark(mark) => (self.table.axis_of(mark).kind, (-score) as i64),
            Anchor::Axis(_) => (Kind::Label, (-AXIS_SCORE_STEPS * score) as i64),
        }
    }

    /// A rule with its score.
    fn candidate(&self, rule: Rule) -> Candidate {
        let counts = self.population.count_rule(&rule);
        self.candidate_with(rule, counts)
    }

    /// The same, where the rule's runs are already counted.
    fn candidate_with(&self, rule: Rule, counts: Counts) -> Candidate {
        let odds = self.odds(counts, self.population.total);
        let score = odds - rule.cost(self.table, self.suspects) - PROVEN;
        Candidate { rule, score }
    }

    /// The anchor's best rule of one or two terms, if that is proven and the referee admits it.
    fn best_rule(&self, anchor: Anchor) -> Option<Rule> {
        let plain = self.candidate(self.first_term(anchor)?.into());
        let score_to_beat = plain.score.max(0.0);
        let narrowed = self.narrowings(&plain.rule);
        let mut candidates = vec![plain];
        for estimate in narrowed {
            if estimate.score > score_to_beat {
                // The estimate may have counted a run twice, so the rule is counted again exactly.
                candidates.push(self.candidate(estimate.rule));
            }
        }
        candidates.retain(|candidate| candidate.score > 0.0);
        candidates.sort_by(|left, right| left.score.total_cmp(&right.score));
        let mut best_first = candidates.into_iter().rev().map(|candidate| candidate.rule);
        best_first.find(|rule| self.referee.admits(rule, self.failure))
    }

    fn first_term(&self, anchor: Anchor) -> Option<Term> {
        let axis = match anchor {
            Anchor::Mark(mark) => return Some(Term::single(mark)),
            Anchor::Axis(index) => &self.table.axes[index],
        };
        let mut entries = Vec::new();
        for mark in axis.marks.clone() {
            let counts = self.population.count_mark(mark);
            if counts.pooled().runs > 0 {
                entries.push(MarkCounts { mark, counts });
            }
        }
        let mut best = self.best_on_axis(None, axis, entries)?;
        best.rule.terms.pop()
    }

    /// For each axis that may narrow a rule of one term, the best rule with a second term there.
    fn narrowings(&self, plain: &Rule) -> Vec<Candidate> {
        let table = self.table;
        let first = plain.first();
        let kind = first.kind(table);
        if !kind.can_be_narrowed() {
            return Vec::new();
        }
        let mut tally = self.population.tally(&self.population.runs(plain));
        if kind == Kind::Node {
            // A run on several nodes has the cards of them all, and only this node's can narrow it.
            let node = table.label(first.marks[0]);
            let is_device = |mark| table.devices().contains(&mark);
            tally.retain(|mark| !is_device(mark) || ids::node_of(table.label(mark)) == node);
        }
        table
            .axes
            .iter()
            .filter(|axis| kind.is_narrowed_by(axis.kind))
            .filter_map(|axis| self.best_on_axis(Some(first), axis, tally.on_axis(axis).to_vec()))
            .collect()
    }

    /// The best threshold, value or set of values of one axis, alone or after `first`.
    ///
    /// `entries` count the axis's marks among the runs of `first`, or among all runs.
    fn best_on_axis(
        &self,
        first: Option<&Term>,
        axis: &Axis,
        mut entries: Vec<MarkCounts>,
    ) -> Option<Candidate> {
        // A threshold or a set grows by one entry at a time. Of many values, each is tried alone.
        let accumulates = axis.is_ordered() || entries.len() <= FEW_VALUES;
        if !axis.is_ordered() {
            let least_failures = if accumulates { 1 } else { LEAST_FAILURES };
            let rate = |entry: &MarkCounts| entry.counts.pooled().rate();
            entries.retain(|entry| entry.failed() >= least_failures);
            entries.sort_by(|left, right| rate(left).total_cmp(&rate(right)));
        }
        let mut marks = Vec::new();
        let mut counts = Counts::default();
        let mut best: Option<Candidate> = None;
        for entry in entries.iter().rev() {
            if !accumulates {
                marks.clear();
                counts = Counts::default();
            }
            marks.insert(marks.partition_point(|&mark| mark < entry.mark), entry.mark);
            counts = counts + entry.counts;
            let term = if axis.is_ordered() {
                Term::at(self.table, entry.mark)
            } else {
                Term {
                    marks: marks.clone(),
                }
            };
            let terms = first.cloned().into_iter().chain([term]).collect();
            let candidate = self.candidate_with(Rule { terms }, counts);
            if best
                .as_ref()
                .is_none_or(|best| candidate.score > best.score)
            {
                best = Some(candidate);
            }
        }
        best
    }
}
