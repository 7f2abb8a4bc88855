//! Sorts the faults of hardware into findings, history and the watch list.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::causes::Causes;
use super::factors;
use super::hardware::{Doubt, Fault, Wording};
use super::runs::Runs;
use super::whole_table;
use crate::{Cause, Finding, WatchedNode};

/// The faults of one table. Most that are unproven and over are dropped.
pub(super) struct Standings<'a> {
    /// Proven, and not shown to be over.
    pub(super) present: Vec<&'a Fault>,
    /// Proven and over, the latest first.
    pub(super) past: Vec<&'a Fault>,
    /// The likeliest first.
    pub(super) unproven: Vec<&'a Fault>,
}

impl<'a> Standings<'a> {
    pub(super) fn new(runs: &Runs<'_>, faults: &'a [Fault], wording: &Wording<'_>) -> Self {
        let mut present = Vec::new();
        let mut past = Vec::new();
        let mut unproven = Vec::new();
        for fault in faults {
            let is_over = fault.is_over || wording.is_replaced(fault);
            match (&fault.doubt, is_over) {
                (None, false) => present.push(fault),
                (None, true) => past.push(fault),
                // A bad hour on one node is worth a look, though it is past.
                (Some(_), false) | (Some(Doubt::OneHour), true) => unproven.push(fault),
                (Some(_), true) => {}
            }
        }
        past.sort_by_key(|fault| Reverse(fault.hits.last().map(|&run| runs.get(run).time)));
        unproven.sort_by(|left, right| right.score.total_cmp(&left.score));
        Self {
            present,
            past,
            unproven,
        }
    }

    /// Each node once, unless a finding already keeps jobs off it.
    pub(super) fn watch_list(
        &self,
        runs: &Runs<'_>,
        wording: &Wording<'_>,
        causes: &Causes,
        findings: &[Finding],
    ) -> Vec<WatchedNode> {
        // A proven fault adds only its rivals.
        let faults = self.present.iter().chain(&self.unproven);
        let mut lines: Vec<WatchedNode> = faults.flat_map(|fault| wording.watched(fault)).collect();
        lines.extend(causes.lapsed.iter().cloned());
        lines.extend(factors::rival_nodes(runs, &causes.explained));
        if !runs.has_passes() {
            lines.extend(whole_table::often_listed(runs));
        }
        let of_hardware = findings
            .iter()
            .filter(|finding| finding.cause == Cause::Hardware);
        let mut named: BTreeSet<String> = of_hardware
            .flat_map(Finding::places)
            .map(String::from)
            .collect();
        lines.retain(|line| named.insert(line.node.clone()));
        lines
    }

    /// Every fault with the timeline's word for its standing.
    pub(super) fn for_timeline(&self) -> Vec<(&'a Fault, &'static str)> {
        let groups = [
            (&self.present, "finding"),
            (&self.past, "past-fault"),
            (&self.unproven, "watch-list"),
        ];
        let with_word = |(faults, word): (&Vec<&'a Fault>, &'static str)| {
            faults
                .iter()
                .map(|&fault| (fault, word))
                .collect::<Vec<_>>()
        };
        groups.into_iter().flat_map(with_word).collect()
    }
}
