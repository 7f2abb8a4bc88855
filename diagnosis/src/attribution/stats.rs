//! How strongly counts of failures tell two groups of runs apart.

use std::iter::Sum;
use std::ops::{Add, Sub};

use libm::lgamma;

/// Sound runs mostly fail seldom, and often never. Runs with something wrong may fail at any rate.
const SOUND_PRIOR: (f64, f64) = (0.2, 1.5);
const ANY_PRIOR: (f64, f64) = (1.0, 1.0);
const Z_95: f64 = 1.96;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub runs: u32,
    pub failed: u32,
}

/// Whether the data may be looked at after every run, and the runs stopped once they seem to suffice.
#[derive(Clone, Copy, PartialEq)]
pub enum Looks {
    Once,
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
    pub fn of_one(failed: bool) -> Self {
        Self {
            runs: 1,
            failed: failed.into(),
        }
    }

    pub fn rate(self) -> f64 {
        f64::from(self.failed) / f64::from(self.runs.max(1))
    }

    fn sides(self) -> (f64, f64) {
        (self.failed.into(), (self.runs - self.failed).into())
    }

    /// Wilson's 95% interval.
    pub fn interval(self) -> (f64, f64) {
        let runs = f64::from(self.runs);
        let failed = f64::from(self.failed);
        let square = Z_95 * Z_95;
        let half = Z_95 * (failed * (1.0 - self.rate()) + square / 4.0).sqrt();
        let bound = |half: f64| ((failed + square / 2.0 + half) / (runs + square)).clamp(0.0, 1.0);
        (bound(-half), bound(half))
    }

    /// The log probability of these results, and the chance that one more run fails.
    fn under(self, (a, b): (f64, f64)) -> (f64, f64) {
        let (ln_beta, (failed, passed)) = (
            |a: f64, b: f64| lgamma(a) + lgamma(b) - lgamma(a + b),
            self.sides(),
        );
        (
            ln_beta(a + failed, b + passed) - ln_beta(a, b),
            (a + failed) / (a + b + failed + passed),
        )
    }

    pub fn if_sound(self) -> (f64, f64) {
        self.under(SOUND_PRIOR)
    }

    pub fn if_any(self) -> (f64, f64) {
        self.under(ANY_PRIOR)
    }

    fn best_fit(self) -> f64 {
        let part = |n: f64| {
            if n > 0.0 {
                n * (n / f64::from(self.runs)).ln()
            } else {
                0.0
            }
        };
        let (failed, passed) = self.sides();
        part(failed) + part(passed)
    }
}

/// The log of the chance that `inside` truly fails at least `ratio` times as often, by a logistic approximation.
pub fn at_least(ratio: f64, inside: Count, outside: Count) -> f64 {
    let own = inside.if_any().1;
    let others = outside.if_sound().1;
    let variance = (1.0 - own) / f64::from(inside.failed + 1)
        + (1.0 - others) / (f64::from(outside.failed) + SOUND_PRIOR.0);
    -(-1.7 * (own / others / ratio).ln() / variance.sqrt())
        .exp()
        .ln_1p()
}

/// The log of the odds that `inside` fails more often than `outside`, against one rate for both.
/// For repeated looks the odds are against the rate that fits best. If the rates are one, the chance that
/// they ever reach x is then at most 1/x, however the runs are chosen and whenever they stop.
pub fn contrast(inside: Count, outside: Count, looks: Looks) -> f64 {
    if inside.runs == 0 || outside.runs == 0 {
        return 0.0;
    }
    let as_one = match looks {
        Looks::Once => (inside + outside).if_sound().0,
        Looks::Repeated => (inside + outside).best_fit(),
    };
    let odds = inside.if_any().0 + outside.if_sound().0 - as_one;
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
            <[f64; 2]>::from(Count { runs, failed }.interval())
                .map(|it| (1000.0 * it).round() / 10.0)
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
                groups[run % 2] = groups[run % 2] + Count::of_one(random.f64() < rate);
                contrast(groups[0], groups[1], Looks::Repeated) > 20f64.ln()
            })
        };
        for rate in [0.02, 0.3, 0.9] {
            assert!(
                (0..400).filter(|_| alarm(rate)).count() <= 20,
                "rate {rate}"
            );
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
