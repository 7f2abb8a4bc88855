//! Says which trials can serve as controls for a culprit.
//!
//! Each likeness has a baseline of its own, which may lag behind the job's drift. So trials of
//! another size or model can all pass while a sound card's seem slow.

use std::collections::BTreeMap;

use fleet_proto::outcome::Result as RunResult;

use crate::attribution::{Rule, Table};
use crate::experiment::placement::{Likeness, Placement};
use crate::experiment::trials::{EndedTrial, Reason};

/// The trials that can serve as one culprit's controls.
pub(super) enum FairControls<'t> {
    Any,
    /// The culprit mostly fails by being slow, and most often in trials of this likeness.
    Like(Likeness<'t>),
}

impl<'t> FairControls<'t> {
    /// `trials` are the first runs of `table`.
    pub(super) fn of(rule: &Rule, table: &Table, trials: &'t [EndedTrial<'_>]) -> Self {
        let mut slow_by_likeness = BTreeMap::<_, usize>::new();
        let mut other_failures = 0;
        for (run, trial) in (0..).zip(trials) {
            if trial.result != RunResult::Fail || !rule.holds(table, run) {
                continue;
            }
            if trial.reason == Reason::Slow {
                *slow_by_likeness
                    .entry(trial.placement.likeness())
                    .or_default() += 1;
            } else {
                other_failures += 1;
            }
        }
        let is_mostly_slow = slow_by_likeness.values().sum::<usize>() > other_failures;
        match slow_by_likeness.into_iter().max_by_key(|&(_, slow)| slow) {
            Some((likeness, _)) if is_mostly_slow => Self::Like(likeness),
            _ => Self::Any,
        }
    }

    pub(super) fn include(&self, placement: &Placement<'_>) -> bool {
        match self {
            Self::Any => true,
            Self::Like(likeness) => placement.likeness() == *likeness,
        }
    }
}
