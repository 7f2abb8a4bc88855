//! How often each run's like fail when there is no outage.

use std::collections::BTreeMap;

use crate::analysis::expectation::START;
use crate::analysis::runs::{HOUR, Run, Runs, Seconds};
use crate::attribution::{Count, Mark};

/// The share of runs that fail in an outage.
const OUTAGE_RATE: f64 = 0.9;
/// A voter's usual rate starts from this many hours of the whole fleet's.
const PRIOR_HOURS: f64 = 5.0;
/// No run is taken to be less likely than this to meet a crash.
const LEAST_CRASH_RATE: f64 = 0.005;

/// A run that passed or failed, with how often its like fail.
pub(super) struct Ended<'a> {
    pub(super) number: u32,
    pub(super) run: &'a Run,
    pub(super) time: Seconds,
    usual_rate: f64,
    /// The same for a run that has outlasted its start.
    later_rate: f64,
    /// How often runs meet a crash, if this one did.
    crash_rate: Option<f64>,
}

impl Ended<'_> {
    /// The chance that it fails in a stretch with no outage that begins at that time.
    pub(super) fn chance(&self, began: Seconds) -> f64 {
        let was_under_way = self.run.start().is_some_and(|start| start + START < began);
        let rate = if was_under_way {
            self.later_rate
        } else {
            self.usual_rate
        };
        self.crash_rate.unwrap_or(rate).min(OUTAGE_RATE)
    }

    /// The odds of how it ended in an outage, against none.
    pub(super) fn odds(&self, began: Seconds) -> f64 {
        let chance = self.chance(began);
        if self.run.failed() {
            OUTAGE_RATE / chance
        } else {
            (1.0 - OUTAGE_RATE) / (1.0 - chance)
        }
    }
}

/// The runs that passed or failed at a known time, the earliest first.
pub(super) fn ended_runs<'a>(runs: &'a Runs<'_>) -> Vec<Ended<'a>> {
    let with_time = |&number: &u32| {
        let run = runs.get(number);
        Some(Ended {
            number,
            run,
            time: run.time.filter(|_| run.is_finished())?,
            usual_rate: 0.0,
            later_rate: 0.0,
            crash_rate: None,
        })
    };
    let mut ended: Vec<Ended<'_>> = runs.in_order.iter().filter_map(with_time).collect();
    let usual = Rates::of(&ended, |_| true);
    let later = Rates::of(&ended, |run| {
        run.length.is_some_and(|length| length > START)
    });
    let crashed = ended.iter().filter(|ended| ended.run.crashed()).count();
    let crash_rate = (crashed as f64 / ended.len() as f64).max(LEAST_CRASH_RATE);
    let mut by_length = BTreeMap::<_, Count>::new();
    for Ended { run, .. } in &ended {
        *by_length.entry(length_class(run)).or_default() += Count::of_one(run.failed());
    }
    for ended in &mut ended {
        ended.crash_rate = ended.run.crashed().then_some(crash_rate);
        ended.usual_rate = usual.of_user(ended.run.user);
        let of_long_runs =
            length_class(ended.run).map_or(0.0, |class| by_length[&Some(class)].rate());
        ended.later_rate = later.of_user(ended.run.user).max(of_long_runs);
    }
    ended
}

/// The power of two of a run's hours, if it took several. Such runs may fail far more than most.
fn length_class(run: &Run) -> Option<u32> {
    (run.length? / HOUR)
        .checked_ilog2()
        .filter(|&class| class > 0)
}

/// The hours in which a user's runs ended, and how many of them failed.
#[derive(Clone, Default)]
struct Hours {
    all: f64,
    failed: f64,
}

/// How often each user's runs fail, with all that a user ran in one hour counted as one.
struct Rates {
    /// By [`user_index`]. A map would take a tenth of the whole analysis where users are many.
    by_user: Vec<Hours>,
    overall: f64,
}

impl Rates {
    fn of(ended: &[Ended<'_>], is_counted: impl Fn(&Run) -> bool) -> Self {
        let indexes = ended.iter().map(|ended| user_index(ended.run.user));
        let mut by_user = vec![Hours::default(); indexes.max().unwrap_or(0) + 1];
        let mut by_voter = BTreeMap::<(Mark, Option<Mark>), Count>::new();
        for of_hour in ended.chunk_by(|left, right| left.time / HOUR == right.time / HOUR) {
            for Ended { run, .. } in of_hour.iter().filter(|ended| is_counted(ended.run)) {
                *by_voter.entry((voter(run), run.user)).or_default() += Count::of_one(run.failed());
            }
            for ((_, user), count) in std::mem::take(&mut by_voter) {
                let hours = &mut by_user[user_index(user)];
                hours.all += 1.0;
                hours.failed += count.rate();
            }
        }
        let failed: f64 = by_user.iter().map(|hours| hours.failed).sum();
        let hours: f64 = by_user.iter().map(|hours| hours.all).sum();
        Self {
            by_user,
            overall: (failed + 0.5) / (hours + 1.0),
        }
    }

    fn of_user(&self, user: Option<Mark>) -> f64 {
        let hours = &self.by_user[user_index(user)];
        (hours.failed + PRIOR_HOURS * self.overall) / (hours.all + PRIOR_HOURS)
    }
}

/// A number for each user, and 0 for none.
fn user_index(user: Option<Mark>) -> usize {
    user.map_or(0, |mark| mark as usize + 1)
}

/// Whose vote a run is part of: its user's, or for want of a user, its node's.
pub(super) fn voter(run: &Run) -> Mark {
    run.user.unwrap_or(run.home)
}
