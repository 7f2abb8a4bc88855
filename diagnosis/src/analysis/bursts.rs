//! Measures how far the runs of one sitting share their fate, and weighs runs accordingly.
//!
//! A sitting is one user's day, or one job's hour if there are no users. Without times it is one
//! array, or all of a user's runs of one job on one node. If its runs are independent each counts
//! in full, and if they all end alike they count as one.

use std::collections::BTreeMap;
use std::ops::Sub;

use fleet_proto::outcome::Result as RunResult;
use foldhash::{HashMap, HashSet};

use super::runs::{DAY, HOUR, Run, Runs, Seconds};
use crate::attribution::{Count, Mark};

/// A correlation below this is taken for none.
const LEAST_CORRELATION: f64 = 0.03;
/// From this one on, much of a table is repeats, ...
const STRONG_CORRELATION: f64 = 0.25;
/// ... if this many sittings have a failure.
const FEWEST_BURSTS: usize = 10;
/// This weaker one is enough, ...
const CLEAR_CORRELATION: f64 = 0.12;
/// ... if this many days of users have a failure.
const MANY_BURSTS: usize = 100;
/// A job with this many runs is measured against its own rate, so that a bug is not a burst.
const RUNS_FOR_OWN_RATE: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Sitting {
    /// An owner, and the number of the day or the hour.
    Timed(Option<Mark>, Seconds),
    Submission(u64),
    /// A user, a job and a home.
    Untimed(Mark, Option<Mark>, Mark),
}

impl Sitting {
    /// `None` for a run that stands alone.
    fn of(run: &Run) -> Option<Self> {
        let span = if run.user.is_some() { DAY } else { HOUR };
        let timed = run.time.map(|time| Self::Timed(run.owner(), time / span));
        let of_array = (run.submission != 0).then_some(Self::Submission(run.submission));
        let of_user = run.user.map(|user| Self::Untimed(user, run.job, run.home));
        timed.or(of_array).or(of_user)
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

/// Whether failures come in bursts all over the table, as they do on a cluster in real use.
pub(super) fn are_everywhere(runs: &Runs<'_>) -> bool {
    let bears_on = |&run: &u32| runs.table.bears_on(run, RunResult::Fail);
    let mut listed: Vec<u32> = runs.in_order.iter().copied().filter(bears_on).collect();
    let failures = || {
        listed
            .iter()
            .map(|&run| runs.get(run))
            .filter(|run| run.failed())
    };
    let failed_sittings: HashSet<Sitting> = failures().filter_map(Sitting::of).collect();
    // One bad node makes bursts of its own, and so does one outage.
    let worst_day = commonest(failures().filter_map(|run| Some(run.time? / DAY)));
    let worst_home = commonest(failures().map(|run| run.home));
    listed.retain(|&run| {
        let run = runs.get(run);
        let is_of_worst_day = run.time.is_some_and(|time| Some(time / DAY) == worst_day);
        Some(run.home) != worst_home && !is_of_worst_day
    });
    // Hardware ties the runs of a node together, but hardly those of a user's day.
    let is_well_measured = runs.has_users && runs.has_times && failed_sittings.len() >= MANY_BURSTS;
    let needed = if is_well_measured {
        CLEAR_CORRELATION
    } else {
        STRONG_CORRELATION
    };
    failed_sittings.len() >= FEWEST_BURSTS
        && Bursts::measure(runs, &listed, RunResult::Fail).correlation >= needed
}

/// The key that occurs most often, and the greatest of those.
pub(super) fn commonest<Key: Ord>(keys: impl Iterator<Item = Key>) -> Option<Key> {
    let mut counts = BTreeMap::<Key, usize>::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count);
    commonest.map(|(key, _)| key)
}

/// How many of these runs each sitting has.
fn sizes(runs: &Runs<'_>, listed: &[u32]) -> HashMap<Sitting, u32> {
    let mut sizes = HashMap::default();
    for sitting in listed.iter().filter_map(|&run| Sitting::of(runs.get(run))) {
        *sizes.entry(sitting).or_default() += 1;
    }
    sizes
}
