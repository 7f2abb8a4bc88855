//! Measures how far the runs of one sitting share their fate, and weighs runs accordingly.
//!
//! A sitting is one user's day, one job's hour if there are no users, or one array if there are no
//! times. If its runs are independent each counts in full, and if they all end alike they count as
//! one.

use std::ops::Sub;

use fleet_proto::outcome::Result as RunResult;
use foldhash::HashMap;

use super::runs::{DAY, HOUR, Run, Runs, Seconds};
use crate::attribution::{Count, Mark};

/// A correlation below this is taken for none.
const LEAST_CORRELATION: f64 = 0.03;
/// From this one on, much of a table is retries.
const STRONG_CORRELATION: f64 = 0.25;
/// A job with this many runs is measured against its own rate, so that a bug is not a burst.
const RUNS_FOR_OWN_RATE: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Sitting {
    /// An owner, and the number of the day or the hour.
    Timed(Option<Mark>, Seconds),
    Submission(u64),
}

impl Sitting {
    /// `None` for a run that stands alone.
    fn of(run: &Run) -> Option<Self> {
        let span = if run.user.is_some() { DAY } else { HOUR };
        let timed = run.time.map(|time| Self::Timed(run.owner(), time / span));
        timed.or((run.submission != 0).then_some(Self::Submission(run.submission)))
    }
}

/// Runs and failures, each counted for what it is worth.
#[derive(Clone, Copy, Default)]
pub(super) struct Weighed {
    runs: f64,
    failed: f64,
}

impl Weighed {
    /// As many independent runs as these are worth.
    pub(super) fn count(self) -> Count {
        let runs = self.runs.round() as u32;
        Count {
            runs,
            failed: (self.failed.round() as u32).min(runs),
        }
    }
}

impl Sub for Weighed {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            runs: self.runs - other.runs,
            failed: self.failed - other.failed,
        }
    }
}

/// How one kind of failure bunches in a table.
pub(super) struct Bursts {
    /// Between two runs of one sitting, from 0 to 1.
    correlation: f64,
    sizes: HashMap<Sitting, u32>,
}

/// The differences between how a sitting's runs ended and how their like do on average.
#[derive(Default)]
struct Residuals {
    sum: f64,
    squares: f64,
}

impl Bursts {
    /// `listed` has the runs that passed or failed in that way.
    pub(super) fn measure(runs: &Runs<'_>, listed: &[u32], failure: RunResult) -> Self {
        let listed_runs = || listed.iter().map(|&run| runs.get(run));
        let mut all = Count::default();
        let mut by_job = HashMap::<Option<Mark>, Count>::default();
        for run in listed_runs() {
            all += Count::of_one(run.result == failure);
            *by_job.entry(run.job).or_default() += Count::of_one(run.result == failure);
        }
        let mut by_sitting = HashMap::<Sitting, Residuals>::default();
        for run in listed_runs() {
            let of_job = by_job[&run.job];
            let usual = if of_job.runs >= RUNS_FOR_OWN_RATE {
                of_job
            } else {
                all
            };
            let residual = f64::from(u8::from(run.result == failure)) - usual.rate();
            if let Some(sitting) = Sitting::of(run) {
                let residuals = by_sitting.entry(sitting).or_default();
                residuals.sum += residual;
                residuals.squares += residual * residual;
            }
        }

        let sizes = sizes(runs, listed);
        let mut covariance = 0.0;
        let mut variance = f64::MIN_POSITIVE;
        for (sitting, residuals) in &by_sitting {
            let others = f64::from(sizes[sitting] - 1);
            if others > 0.0 {
                covariance += (residuals.sum.powi(2) - residuals.squares) / others;
                variance += residuals.squares;
            }
        }
        Self {
            correlation: (covariance / variance).clamp(0.0, 1.0),
            sizes,
        }
    }

    /// Whether the runs of a sitting share their fate at all.
    pub(super) fn are_tied(&self) -> bool {
        self.correlation >= LEAST_CORRELATION
    }

    pub(super) fn are_strong(&self) -> bool {
        self.correlation >= STRONG_CORRELATION
    }

    /// What these runs are worth as a part of the table.
    pub(super) fn weigh(&self, runs: &Runs<'_>, listed: &[u32]) -> Weighed {
        self.weigh_in(&self.sizes, runs, listed)
    }

    /// What they are worth without the other runs of their sittings.
    pub(super) fn weigh_by_themselves(&self, runs: &Runs<'_>, listed: &[u32]) -> Weighed {
        self.weigh_in(&sizes(runs, listed), runs, listed)
    }

    fn weigh_in(&self, sizes: &HashMap<Sitting, u32>, runs: &Runs<'_>, listed: &[u32]) -> Weighed {
        let mut weighed = Weighed::default();
        for &run in listed {
            let run = runs.get(run);
            let size = Sitting::of(run).and_then(|sitting| sizes.get(&sitting));
            let others = f64::from(size.map_or(0, |size| size - 1));
            // The design effect of a cluster sample.
            let weight = 1.0 / (1.0 + others * self.correlation);
            weighed.runs += weight;
            if run.failed() {
                weighed.failed += weight;
            }
        }
        weighed
    }
}

/// How many of these runs each sitting has.
fn sizes(runs: &Runs<'_>, listed: &[u32]) -> HashMap<Sitting, u32> {
    let mut sizes = HashMap::default();
    for sitting in listed.iter().filter_map(|&run| Sitting::of(runs.get(run))) {
        *sizes.entry(sitting).or_default() += 1;
    }
    sizes
}
