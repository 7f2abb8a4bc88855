//! Tells whether a node's crashes are proof where its runs have only their starts.
//!
//! One crash ends runs that began days apart, and without their ends each looks like a crash of its
//! own.

use std::collections::BTreeSet;

use super::scan::{PROVEN, Scan};
use super::{Fault, Symptom};
use crate::analysis::runs::{DAY, Runs, Seconds};
use crate::attribution::Mark;

/// Runs that began within this time may have met one crash.
const LONG_RUN: Seconds = 7 * DAY;

impl Scan<'_> {
    /// Whether the case fails if all the runs that may have met one crash did.
    pub(super) fn needs_ends(&self, fault: &Fault) -> bool {
        if fault.symptom != Symptom::Crash {
            return false;
        }
        let repeats = possible_repeats(self.runs, &fault.hits);
        if repeats.is_empty() {
            return false;
        }
        let mut left = fault.runs.clone();
        left.retain(|run| !repeats.contains(run));
        let score = self.testimony.log_odds(fault.node, &left) - self.search_cost(fault.node);
        score < PROVEN
    }
}

/// Those of a node's crashed runs that may have met the same crash as an earlier one.
fn possible_repeats(runs: &Runs<'_>, crashed: &[u32]) -> BTreeSet<u32> {
    let mut repeats = BTreeSet::new();
    let mut may_be_repeat_until = None;
    let mut cards_in_use = BTreeSet::<Mark>::new();
    for &number in crashed {
        let run = runs.get(number);
        if run.has_end {
            continue;
        }
        let cards = runs.cards_of(number);
        // A run gets a card only after the run before it has ended.
        let came_after = cards.iter().any(|card| cards_in_use.contains(card));
        if run.time <= may_be_repeat_until && !came_after {
            repeats.insert(number);
        } else {
            may_be_repeat_until = run.time.map(|start| start.saturating_add(LONG_RUN));
            cards_in_use.clear();
        }
        cards_in_use.extend(cards);
    }
    repeats
}
