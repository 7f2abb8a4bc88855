//! Groups the runs that ended as `NODE_FAIL` into crashes, since one crash ends many runs.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::runs::{DAY, MINUTE, Runs, Seconds};
use crate::attribution::Mark;

/// Runs that share a node and were ended within this time of each other met one crash.
const ONE_CRASH: Seconds = 15 * MINUTE;
/// Where only their starts are known, runs that began within this time may have met one crash.
const LONG_RUN: Seconds = 7 * DAY;

/// One time that a node went down.
struct Crash {
    /// The time of its earliest run.
    time: Seconds,
    /// The nodes that it may have been, in rising order.
    suspects: Vec<Mark>,
    /// The cards of those of its runs that have no end.
    cards: BTreeSet<Mark>,
}

impl Crash {
    /// Whether it can have ended this run too, which is no earlier than its others.
    fn may_have_ended(&self, runs: &Runs<'_>, number: u32) -> bool {
        let run = runs.get(number);
        let later_by = run.time.unwrap_or(0) - self.time;
        // A run gets a card only after the run before it has ended.
        let mut cards = runs.cards_of(number).iter();
        let came_after = cards.any(|card| self.cards.contains(card));
        later_by <= ONE_CRASH || (!run.has_end && later_by <= LONG_RUN && !came_after)
    }
}

/// The crashes of a table, which are numbered from the earliest.
#[derive(Default)]
pub(super) struct CrashList {
    crashes: Vec<Crash>,
    /// The number of the crash that ended a run.
    of_runs: HashMap<u32, usize>,
    /// The number of the last crash that each node was suspected of.
    latest_by_node: HashMap<Mark, usize>,
}

impl CrashList {
    /// The crashes that ended the chosen runs.
    pub(super) fn find(runs: &Runs<'_>, is_chosen: impl Fn(u32) -> bool) -> Self {
        let mut list = Self::default();
        for &run in &runs.in_order {
            if runs.get(run).crashed() && is_chosen(run) {
                list.add(runs, run);
            }
        }
        list
    }

    pub(super) fn count(&self) -> usize {
        self.crashes.len()
    }

    /// The number of the crash that ended a run, if one did.
    pub(super) fn of_run(&self, run: u32) -> Option<usize> {
        self.of_runs.get(&run).copied()
    }

    /// The nodes that a crash may have been, in rising order.
    pub(super) fn suspects(&self, crash: usize) -> &[Mark] {
        &self.crashes[crash].suspects
    }

    /// Adds a run to a crash that is already known, or else to a new one.
    fn add(&mut self, runs: &Runs<'_>, number: u32) {
        let run = runs.get(number);
        let named = runs.failed_nodes.get(&number);
        let nodes = named.map_or(runs.nodes_of(number), std::slice::from_ref);
        let same_crash_on = |node: &Mark| {
            let index = *self.latest_by_node.get(node)?;
            let crash = &self.crashes[index];
            let is_suspect = crash.suspects.binary_search(node).is_ok();
            (is_suspect && crash.may_have_ended(runs, number)).then_some(index)
        };
        let index = match nodes.iter().find_map(same_crash_on) {
            Some(index) => index,
            None => self.begin_crash(run.time.unwrap_or(0), nodes),
        };

        let crash = &mut self.crashes[index];
        crash
            .suspects
            .retain(|node| nodes.binary_search(node).is_ok());
        if !run.has_end {
            crash.cards.extend(runs.cards_of(number));
        }
        self.of_runs.insert(number, index);
    }

    fn begin_crash(&mut self, time: Seconds, nodes: &[Mark]) -> usize {
        let index = self.crashes.len();
        self.crashes.push(Crash {
            time,
            suspects: nodes.to_vec(),
            cards: BTreeSet::new(),
        });
        self.latest_by_node
            .extend(nodes.iter().map(|&node| (node, index)));
        index
    }
}
