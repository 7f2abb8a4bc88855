//! The testimony on whether a place makes runs fail, or hang.

use super::jury::Jury;
use super::votes::{Totals, Votes};
use super::{Symptom, Tally, Testimony, scatter};
use crate::analysis::expectation::{Event, Levels};
use crate::analysis::runs::Runs;
use crate::analysis::witnesses::Witnesses;
use crate::attribution::{LEAST_RATIO, Mark};

/// A fault that dooms this share of the runs is worth acting on, though it does not double the
/// failures, ...
const SERIOUS_SHARE: f64 = 0.15;
/// ... if it raises them this many times.
const LEAST_SERIOUS_RATIO: f64 = 1.25;
/// Independent runs hardly ever scatter the nodes this many times as much as is usual for them.
const PLAIN_SCATTER: f64 = 4.0;
/// The most that the bare number of failures may add to the votes, as a log of odds.
const MOST_GAIN_BY_NUMBER: f64 = 3.0;

/// The testimony on failures, or that on timeouts.
pub(in crate::analysis) struct Failures<'a> {
    runs: &'a Runs<'a>,
    event: Event,
    of_nodes: Jury<'a>,
    of_cards: Jury<'a>,
    scatter: f64,
}

impl<'a> Failures<'a> {
    pub(in crate::analysis) fn new(runs: &'a Runs<'a>, levels: &'a Levels) -> Self {
        let of_nodes = Jury::new(runs, &levels.of_nodes);
        let mut with_labels = Vec::new();
        let mut by_workload = Vec::new();
        for node in runs.table.nodes() {
            // A wide run counts for one node only, so that one bad node does not move many.
            let is_own = |&run: &u32| of_nodes.has(run) && runs.get(run).home == node;
            let own: Vec<u32> = runs.on(node).iter().copied().filter(is_own).collect();
            let tally = of_nodes.tally(&own);
            let expected = own.iter().map(|&run| levels.of_nodes.of(run));
            let expected = expected
                .map(|expected| f64::from(expected.weight * expected.by_workload))
                .sum();
            with_labels.push(tally);
            by_workload.push(Tally { expected, ..tally });
        }
        // A bad node raises what is expected of all that share its labels, and a bad label parts
        // the nodes by their workload alone. Only hidden ties scatter them both ways.
        let scatter = scatter::among(with_labels).min(scatter::among(by_workload));
        Self {
            runs,
            event: levels.of_nodes.event,
            scatter,
            of_nodes,
            of_cards: Jury::new(runs, levels.of_cards()),
        }
    }

    /// See [`scatter::among`]. All votes are divided by it.
    pub(in crate::analysis) fn scatter(&self) -> f64 {
        self.scatter
    }

    fn by_number(&self, place: Mark, listed: &[u32], witnesses: &Witnesses) -> Totals {
        self.jury(place)
            .totals_by_number(listed, witnesses, 1.0 / self.scatter)
    }

    fn jury(&self, place: Mark) -> &Jury<'a> {
        if self.runs.table.nodes().contains(&place) {
            &self.of_nodes
        } else {
            &self.of_cards
        }
    }
}

impl Testimony for Failures<'_> {
    fn symptom(&self) -> Symptom {
        match self.event {
            Event::Failure => Symptom::Failure,
            Event::Timeout => Symptom::Timeout,
        }
    }

    fn is_tested_by(&self, run: u32) -> bool {
        self.of_nodes.has(run)
    }

    fn is_hit(&self, run: u32, place: Mark) -> bool {
        self.event.befell(self.runs.get(run)) && self.runs.used(run, place)
    }

    fn votes(&self, place: Mark, listed: &[u32]) -> Votes {
        // Nothing was learned from the runs of the place's node, or in a table of one node, its own.
        let at_home = match self.runs.node_of(place) {
            Some(node) if self.runs.table.nodes().len() > 1 => self.runs.on(node),
            _ => listed,
        };
        self.jury(place).votes(listed, at_home, 1.0 / self.scatter)
    }

    /// The votes weigh when each run failed, and with few failures that costs more than it tells.
    /// So the bare number of failures may make up a little of the odds.
    fn log_odds(&self, place: Mark, listed: &[u32]) -> f64 {
        let by_votes = self.votes(place, listed).totals().log_odds();
        let witnesses = Witnesses::among(self.runs, listed);
        let by_number = self.by_number(place, listed, &witnesses).log_odds();
        by_votes.max(by_number.min(by_votes + MOST_GAIN_BY_NUMBER))
    }

    fn totals_by_number(&self, place: Mark, listed: &[u32]) -> Option<Totals> {
        Some(self.by_number(place, listed, &Witnesses::among(self.runs, listed)))
    }

    fn log_odds_by_hours(&self, place: Mark, listed: &[u32]) -> Option<f64> {
        if !self.runs.has_times || !listed.iter().any(|&run| self.is_hit(run, place)) {
            return None;
        }
        let hours = Witnesses::by_hour(self.runs, listed);
        let tally = self.jury(place).tally_of(listed, &hours);
        let is_clear = tally.seen >= LEAST_RATIO * tally.expected;
        is_clear.then(|| self.by_number(place, listed, &hours).log_odds())
    }

    fn hides_repeats(&self) -> bool {
        let runs = self.runs;
        let has_bursts = runs.hides_bursts || self.scatter >= PLAIN_SCATTER;
        // Users choose their time limits, and many run to them on purpose.
        let needs_users = self.event == Event::Timeout && !runs.has_users;
        has_bursts && (needs_users || !runs.has_times)
    }

    fn tally(&self, place: Mark, listed: &[u32]) -> Tally {
        self.jury(place).tally(listed)
    }

    fn is_mild(&self, totals: &Totals, tally: &Tally) -> bool {
        let doomed = Jury::doomed_share(totals.best_hypothesis());
        let least_ratio = if doomed < SERIOUS_SHARE {
            LEAST_RATIO
        } else {
            LEAST_SERIOUS_RATIO
        };
        tally.seen < least_ratio * tally.expected
    }
}
