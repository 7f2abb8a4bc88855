//! The sums and thresholds by which experiments weigh accounts of their failures.

use crate::attribution::Count;

/// An account with more weight than this leads all the others together.
pub(super) const LEADING: f64 = 0.5;
/// An account that blames no hardware is enough at this weight.
pub(super) const SURE: f64 = 0.95;
/// When the trials have run out, that the failures follow nothing is enough at this weight, ...
const FAIRLY_SURE: f64 = 0.5;
/// ... after this many failures.
const FAILURES_WHEN_FAIRLY_SURE: u32 = 15;
/// To say that a job fails anywhere takes this many failures.
pub(super) const FAILURES_ANYWHERE: u32 = 5;

/// Whether a report may say that these failures follow nothing, if that has this weight.
pub(super) fn is_sure_enough(weight: f64, all: Count) -> bool {
    weight >= SURE || (weight >= FAIRLY_SURE && all.failed >= FAILURES_WHEN_FAIRLY_SURE)
}

/// The log of the sum of numbers that are given as logs.
pub(super) fn log_sum(logs: impl Iterator<Item = f64> + Clone) -> f64 {
    // Taking the greatest away first keeps the exponentials from all being zero.
    let greatest = logs.clone().fold(f64::MIN, f64::max);
    let sum: f64 = logs.map(|log| (log - greatest).exp()).sum();
    greatest + sum.ln()
}

/// How much a trial is expected to teach, in nats. Each forecast is an account's weight, and the
/// chance of a failure by that account.
pub(super) fn information_gain(forecasts: impl Iterator<Item = (f64, f64)>) -> f64 {
    let mut overall_chance = 0.0;
    let mut entropy_that_remains = 0.0;
    for (weight, chance) in forecasts {
        overall_chance += weight * chance;
        entropy_that_remains += weight * entropy(chance);
    }
    entropy(overall_chance) - entropy_that_remains
}

/// The entropy of one trial that fails with that chance.
fn entropy(chance: f64) -> f64 {
    let part = |share: f64| if share > 0.0 { share * share.ln() } else { 0.0 };
    -(part(chance) + part(1.0 - chance))
}
