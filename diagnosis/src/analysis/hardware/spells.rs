//! Joins the spells of a fault that comes and goes.

use std::collections::BTreeMap;

use super::Fault;
use crate::analysis::runs::{Runs, Seconds};
use crate::attribution::Mark;

/// A fault that has come back is over only after this many times its longest pause.
const PAUSES_TO_WAIT: Seconds = 2;

/// Makes one lasting fault of a place's proven ones, unless all of them are well over.
pub(super) fn join(runs: &Runs<'_>, found: Vec<Fault>) -> Vec<Fault> {
    let (proven, mut faults): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|fault| fault.doubt.is_none());
    let mut by_place = BTreeMap::<Mark, Vec<Fault>>::new();
    for fault in proven {
        by_place.entry(fault.place()).or_default().push(fault);
    }
    for mut spells in by_place.into_values() {
        spells.sort_by_key(|spell| time_of(runs, spell.hits.first()));
        if are_over(runs, &spells) {
            faults.extend(spells);
        } else {
            faults.extend(
                spells
                    .into_iter()
                    .reduce(|all, next| joined(runs, all, next)),
            );
        }
    }
    faults
}

fn time_of(runs: &Runs<'_>, run: Option<&u32>) -> Seconds {
    runs.time_of(run).unwrap_or(0)
}

/// `spells` has the earliest first.
fn are_over(runs: &Runs<'_>, spells: &[Fault]) -> bool {
    let quiet_after = |spell: &Fault, until: Option<&u32>| {
        time_of(runs, until).saturating_sub(time_of(runs, spell.hits.last()))
    };
    let pauses = spells
        .windows(2)
        .map(|pair| quiet_after(&pair[0], pair[1].hits.first()));
    let needed = pauses.max().unwrap_or(0).saturating_mul(PAUSES_TO_WAIT);
    let has_waited = |last: &Fault| quiet_after(last, runs.on(last.place()).last()) >= needed;
    spells.iter().all(|spell| spell.is_over) && spells.last().is_some_and(has_waited)
}

fn joined(runs: &Runs<'_>, mut all: Fault, next: Fault) -> Fault {
    for (listed, more) in [(&mut all.runs, next.runs), (&mut all.hits, next.hits)] {
        listed.extend(more);
        listed.sort_by_key(|&run| runs.get(run).time);
    }
    all.tally.witnesses += next.tally.witnesses;
    all.tally.seen += next.tally.seen;
    all.tally.expected += next.tally.expected;
    all.is_over = false;
    all
}
