//! The check that a culprit's failures have controls among them, and not only before them.
//!
//! A job that spoils its own checkpoint fails everywhere from then on, and so on whatever is tried
//! last. Without this check, that would be blamed.

use crate::attribution::{Count, LEAST_RATIO};

/// Hardware is blamed only if this many controls passed between its first and last failure.
const CONTROLS_BETWEEN_FAILURES: u32 = 4;

/// Whether one trial had the culprit in it, and whether it failed.
pub(super) struct Exposure {
    pub has_culprit: bool,
    pub failed: bool,
}

/// Whether enough trials without the culprit passed between the first and the last of its failures.
/// `trials` are in order of time, and `own` counts the culprit's.
pub(super) fn pass_between_failures(trials: &[Exposure], own: Count) -> bool {
    let is_own_failure = |trial: &Exposure| trial.has_culprit && trial.failed;
    let first = trials.iter().position(is_own_failure);
    let last = trials.iter().rposition(is_own_failure);
    let Some((first, last)) = first.zip(last) else {
        return false;
    };
    let controls: Count = trials[first..last]
        .iter()
        .filter(|trial| !trial.has_culprit)
        .map(|trial| Count::of_one(trial.failed))
        .sum();
    controls.passed() >= CONTROLS_BETWEEN_FAILURES && LEAST_RATIO * controls.rate() <= own.rate()
}
