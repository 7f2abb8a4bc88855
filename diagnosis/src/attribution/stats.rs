//! How strongly counts of failures tell two groups of runs apart.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

use libm::lgamma;

/// A beta distribution over a rate of failure, given as the runs that it is worth.
struct Prior {
    failed: f64,
    passed: f64,
}

/// Sound runs mostly fail seldom, and often never.
const SOUND_PRIOR: Prior = Prior {
    failed: 0.2,
    passed: 1.5,
};
/// Runs with something wrong may fail at any rate.
const ANY_PRIOR: Prior = Prior {
    failed: 1.0,
    passed: 1.0,
};
/// 95% of a normal distribution lies within this many standard deviations.
const Z_95: f64 = 1.96;
/// The logistic function of this times x is close to the normal distribution function of x.
const LOGISTIC_SCALE: f64 = 1.7;

/// Some runs, and how many of them failed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Count {
    pub(crate) runs: u32,
    pub(crate) failed: u32,
}

/// The range in which a rate of failure lies, with 95% confidence.
pub(crate) struct Interval {
    pub(crate) low: f64,
    pub(crate) high: f64,
}

/// What a prior makes of a count.
pub(crate) struct Fit {
    /// The log of the probability of those results.
    pub(crate) log_likelihood: f64,
    /// The chance that one more run fails.
    pub(crate) chance_of_failure: f64,
}

/// How often the data are looked at, which decides how much evidence is needed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Looks {
    /// When all runs are in, as with a table of past jobs.
    Once,
    /// After every run, with the runs stopped once they seem to suffice, as in an experiment.
    Repeated,
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            runs: self.runs + other.runs,
            failed: self.failed + other.failed,
        }
    }
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// It saturates, because a sum over values that one run can have several of is too large.
impl Sub for Count {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let runs = self.runs.saturating_sub(other.runs);
        Self {
            runs,
            failed: self.failed.saturating_sub(other.failed).min(runs),
        }
    }
}

impl Sum for Count {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), Add::add)
    }
}

impl Count {
    /// A single run.
    pub(crate) fn of_one(failed: bool) -> Self {
        Self {
            runs: 1,
            failed: failed.into(),
        }
    }

    pub(crate) fn passed(self) -> u32 {
        self.runs - self.failed
    }

    /// The share that failed, or 0 of no runs.
    pub(crate) fn rate(self) -> f64 {
        f64::from(self.failed) / f64::from(self.runs.max(1))
    }

    /// Wilson's 95% interval.
    pub(crate) fn interval(self) -> Interval {
        let runs = f64::from(self.runs);
        let failed = f64::from(self.failed);
        let z_squared = Z_95 * Z_95;
        let middle = failed + z_squared / 2.0;
        let half_width = Z_95 * (failed * (1.0 - self.rate()) + z_squared / 4.0).sqrt();
        let as_rate = |failures: f64| (failures / (runs + z_squared)).clamp(0.0, 1.0);
        Interval {
            low: as_rate(middle - half_width),
            high: as_rate(middle + half_width),
        }
    }

    /// The fit if nothing is wrong with these runs.
    pub(crate) fn if_sound(self) -> Fit {
        self.fit(&SOUND_PRIOR)
    }

    /// The fit if they may fail at any rate.
    pub(crate) fn if_any(self) -> Fit {
        self.fit(&ANY_PRIOR)
    }

    fn fit(self, prior: &Prior) -> Fit {
        let ln_beta = |a: f64, b: f64| lgamma(a) + lgamma(b) - lgamma(a + b);
        let failed = f64::from(self.failed);
        let passed = f64::from(self.passed());
        let after = ln_beta(prior.failed + failed, prior.passed + passed);
        let all = prior.failed + prior.passed + failed + passed;
        Fit {
            log_likelihood: after - ln_beta(prior.failed, prior.passed),
            chance_of_failure: (prior.failed + failed) / all,
        }
    }

    /// The log of the probability of these results at the rate that fits them best.
    fn best_log_likelihood(self) -> f64 {
        let part = |count: u32| {
            if count == 0 {
                return 0.0;
            }
            let share = f64::from(count) / f64::from(self.runs);
            f64::from(count) * share.ln()
        };
        part(self.failed) + part(self.passed())
    }
}

/// The log of the chance that `inside` truly fails at least `ratio` times as often as `outside`.
///
/// It takes the log of the ratio of their rates to be normally distributed.
pub(crate) fn log_chance_of_ratio(ratio: f64, inside: Count, outside: Count) -> f64 {
    let own = inside.if_any().chance_of_failure;
    let others = outside.if_sound().chance_of_failure;
    let own_variance = (1.0 - own) / (f64::from(inside.failed) + ANY_PRIOR.failed);
    let others_variance = (1.0 - others) / (f64::from(outside.failed) + SOUND_PRIOR.failed);
    let margin = (own / others / ratio).ln();
    let log_odds = LOGISTIC_SCALE * margin / (own_variance + others_variance).sqrt();
    -(-log_odds).exp().ln_1p()
}

/// The log of the odds that `inside` fails more often than `outside`, against one rate for both.
///
/// For repeated looks the odds are against the rate that fits best. If the two rates are the same,
/// the chance that the odds ever reach x is then at most 1/x, however the runs are chosen and
/// whenever they stop.
pub(crate) fn contrast(inside: Count, outside: Count, looks: Looks) -> f64 {
    if inside.runs == 0 || outside.runs == 0 {
        return 0.0;
    }
    let as_one = match looks {
        Looks::Once => (inside + outside).if_sound().log_likelihood,
        Looks::Repeated => (inside + outside).best_log_likelihood(),
    };
    let as_two = inside.if_any().log_likelihood + outside.if_sound().log_likelihood;
    let odds = as_two - as_one;
    if inside.rate() > outside.rate() {
        odds
    } else {
        odds.min(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_match_the_textbook() {
        let percent = |runs, failed| {
            let Interval { low, high } = Count { runs, failed }.interval();
            [low, high].map(|rate| (1000.0 * rate).round() / 10.0)
        };
        assert_eq!(
            [percent(10, 0), percent(20, 12), percent(0, 0)],
            [[0.0, 27.8], [38.7, 78.1], [0.0, 100.0]]
        );
    }

    #[test]
    fn looking_after_every_run_keeps_false_alarms_within_the_bound() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut alarm = |rate: f64| {
            let mut groups = [Count::default(); 2];
            (0..200).any(|run| {
                groups[run % 2] += Count::of_one(random.f64() < rate);
                contrast(groups[0], groups[1], Looks::Repeated) > 20f64.ln()
            })
        };
        for rate in [0.02, 0.3, 0.9] {
            let alarms: u32 = (0..400).map(|_| u32::from(alarm(rate))).sum();
            assert!(alarms <= 20, "rate {rate}");
        }
        let bad = Count {
            runs: 20,
            failed: 12,
        };
        let sound = Count {
            runs: 20,
            failed: 0,
        };
        assert!(
            contrast(bad, sound, Looks::Repeated) > 8.0
                && contrast(sound, bad, Looks::Repeated) <= 0.0
        );
    }
}
