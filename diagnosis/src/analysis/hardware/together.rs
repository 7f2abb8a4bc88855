//! Finds the nodes that began to fail at one time, as those of a rack do when its switch fails.
//!
//! Each of them may have a case that is proof by itself, but one shared cause is the likelier.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{hostlist, text};

use super::{Fault, Symptom};
use crate::analysis::impact;
use crate::analysis::runs::{HOUR, Runs, Seconds, in_words};
use crate::attribution::{Kind, Mark, Term, factor};
use crate::{Code, Confidence, Finding};

/// This many nodes do not break at once by chance.
const FEWEST_NODES: usize = 3;
/// A fault has a beginning if its place had passed this many runs before.
const PASSES_BEFORE: usize = 10;
/// A run that began under a fault may still pass, so it may have begun this long before a pass.
const SLACK: Seconds = 2 * HOUR;
/// A fault that began within this time of such a group belongs to it too.
const STRAGGLING: Seconds = 12 * HOUR;

/// Faults on several nodes that began together.
pub(in crate::analysis) struct SharedOnset(Vec<Fault>);

/// Takes such faults out of the list.
pub(in crate::analysis) fn take_shared_onsets(
    runs: &Runs<'_>,
    faults: &mut Vec<Fault>,
) -> Vec<SharedOnset> {
    let mut dated = Vec::new();
    for fault in std::mem::take(faults) {
        match onset(runs, &fault) {
            Some(onset) => dated.push((onset, fault)),
            None => faults.push(fault),
        }
    }
    dated.sort_by_key(|(onset, _)| *onset.end());
    let mut shared = Vec::new();
    let moments: Vec<Seconds> = dated.iter().map(|(onset, _)| *onset.end()).collect();
    for moment in moments {
        let began_then = || dated.iter().filter(|(onset, _)| onset.contains(&moment));
        let nodes: BTreeSet<Mark> = began_then().map(|(_, fault)| fault.node).collect();
        if nodes.len() >= FEWEST_NODES && began_then().any(|(_, fault)| fault.doubt.is_none()) {
            let is_near = |(onset, _): &mut (RangeInclusive<Seconds>, Fault)| {
                onset.contains(&moment) || onset.end().abs_diff(moment) <= STRAGGLING
            };
            shared.push(SharedOnset(
                dated
                    .extract_if(.., is_near)
                    .map(|(_, fault)| fault)
                    .collect(),
            ));
        }
    }
    faults.extend(dated.into_iter().map(|(_, fault)| fault));
    shared
}

/// The times at which a fault may have begun: from its place's last pass before it, to its first run.
pub(super) fn onset(runs: &Runs<'_>, fault: &Fault) -> Option<RangeInclusive<Seconds>> {
    // One crash is too long after the last for its time to say when the fault began.
    if fault.symptom == Symptom::Crash {
        return None;
    }
    let first_run = runs.time_of(fault.runs.first())?;
    let all = runs.on(fault.place()).iter().map(|&run| runs.get(run));
    let earlier = all.take_while(|run| run.time < Some(first_run));
    let passes: Vec<_> = earlier
        .filter(|run| run.result == RunResult::Pass)
        .collect();
    let last_start = passes.iter().filter_map(|run| run.start()).max()?;
    (passes.len() >= PASSES_BEFORE).then(|| last_start.saturating_sub(SLACK)..=first_run)
}

impl SharedOnset {
    /// The runs of its nodes while it lasted.
    pub(in crate::analysis) fn runs(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|fault| fault.runs.iter().copied())
    }

    pub(in crate::analysis) fn finding(&self, runs: &Runs<'_>) -> Finding {
        let table = runs.table;
        let hits: Vec<u32> = self
            .0
            .iter()
            .flat_map(|fault| fault.hits.iter().copied())
            .collect();
        let nodes: BTreeSet<&str> = self.0.iter().map(|fault| table.label(fault.node)).collect();
        let began = hits.iter().filter_map(|&run| runs.get(run).time).min();
        let mut summary = format!(
            "{} began to fail together at {}: {}.",
            text::count(nodes.len(), "node"),
            in_words(began.unwrap_or(0)),
            hostlist::fold(nodes)
        );
        let mut follows = vec![factor::TIME.into()];
        if let Some(label) = shared_label(runs, &hits) {
            summary += &format!(" They share {}.", Term::single(label).describe(table));
            follows.insert(0, table.axis_of(label).factor().into());
        }
        if self.0.iter().all(|fault| fault.is_over) {
            summary += " They have run well since.";
        }
        let next_step = "Return no card. Look at what these nodes share, such as a switch, a power feed, a \
                         mount or an upgrade.";
        Finding {
            follows,
            impact: Some(impact::of(runs, &hits)),
            ..Code::FailuresFollowSetup.finding(Confidence::Likely, summary, next_step)
        }
    }
}

/// The rarest label that all these runs have, unless most of the table has it too.
fn shared_label(runs: &Runs<'_>, listed: &[u32]) -> Option<Mark> {
    let table = runs.table;
    let is_shared_label = |mark: &Mark| {
        let axis = table.axis_of(*mark);
        axis.kind == Kind::Label
            && !axis.is_ordered()
            && listed.iter().all(|&run| runs.used(run, *mark))
    };
    let of_first = table
        .marks_in(*listed.first()?, &table.other_marks())
        .iter()
        .copied();
    let runs_with = |mark: Mark| {
        (
            table.runs().filter(|&run| runs.used(run, mark)).count(),
            mark,
        )
    };
    let by_runs: BTreeMap<usize, Mark> = of_first.filter(is_shared_label).map(runs_with).collect();
    let (&count, &mark) = by_runs.first_key_value()?;
    (2 * count <= runs.len()).then_some(mark)
}
