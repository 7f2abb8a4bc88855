//! How the users who met a fault fared on other nodes.
//!
//! Several users can share a broken dataset or a course, and with it a node. No one of them is then
//! the worst, so the loss of one does not show it.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::{Fault, Testimony};
use crate::analysis::runs::{Runs, Seconds};
use crate::attribution::{Count, Mark};

/// Users fail as often elsewhere if their rate there is this share of that on the culprit.
const AS_OFTEN: f64 = 0.8;
/// That takes this many runs elsewhere to tell.
const FEWEST_RUNS: u32 = 3;

/// The record of every user.
pub(super) struct Users<'a> {
    runs: &'a Runs<'a>,
    testimony: &'a dyn Testimony,
    /// For each of a user's runs in order, its time and the count of the runs up to it.
    records: HashMap<Mark, Vec<(Option<Seconds>, Count)>>,
}

impl<'a> Users<'a> {
    pub(super) fn new(runs: &'a Runs<'a>, testimony: &'a dyn Testimony) -> Self {
        let mut users = Self {
            runs,
            testimony,
            records: HashMap::default(),
        };
        for &number in &runs.in_order {
            let run = runs.get(number);
            let count = users.count_of(number);
            if let Some(user) = run.user {
                let record = users.records.entry(user).or_default();
                let so_far = record.last().map_or(Count::default(), |&(_, count)| count);
                record.push((run.time, so_far + count));
            }
        }
        users
    }

    /// The users who never passed or failed anywhere but on the culprit.
    pub(super) fn only_on(&self, fault: &Fault) -> BTreeSet<Mark> {
        let mut here = self.by_user(self.runs.on(fault.place()));
        here.retain(|&user, count| self.count_until(user, |_| true).runs == count.runs);
        here.into_keys().collect()
    }

    /// Whether most users who met the fault ran elsewhere meanwhile, and failed there as often.
    pub(super) fn fail_as_often_elsewhere(&self, fault: &Fault) -> bool {
        let span = self.runs.time_of(fault.hits.first())..=self.runs.time_of(fault.hits.last());
        let mut meanwhile = self.runs.on(fault.place()).to_vec();
        meanwhile.retain(|&run| span.contains(&self.runs.get(run).time));
        let mut here = self.by_user(&meanwhile);
        here.retain(|_, count| count.failed > 0);

        let mut compared = 0;
        let mut runs_elsewhere = 0;
        let mut rates_here = 0.0;
        let mut rates_elsewhere = 0.0;
        for (&user, &count) in &here {
            let before = self.count_until(user, |time| time < *span.start());
            let elsewhere = self.count_until(user, |time| time <= *span.end()) - before - count;
            if elsewhere.runs > 0 {
                compared += 1;
                runs_elsewhere += elsewhere.runs;
                rates_here += count.rate();
                rates_elsewhere += elsewhere.rate();
            }
        }
        2 * compared >= here.len()
            && runs_elsewhere >= FEWEST_RUNS
            && rates_elsewhere >= AS_OFTEN * rates_here
    }

    /// A user's runs for as long as their times pass a test.
    fn count_until(&self, user: Mark, is_early: impl Fn(Option<Seconds>) -> bool) -> Count {
        let record = self.records.get(&user).map_or(&[][..], Vec::as_slice);
        let early = &record[..record.partition_point(|&(time, _)| is_early(time))];
        early.last().map_or(Count::default(), |&(_, count)| count)
    }

    fn by_user(&self, listed: &[u32]) -> BTreeMap<Mark, Count> {
        let mut counts = BTreeMap::<Mark, Count>::new();
        for &run in listed {
            if let Some(user) = self.runs.get(run).user {
                *counts.entry(user).or_default() += self.count_of(run);
            }
        }
        counts
    }

    fn count_of(&self, run: u32) -> Count {
        self.testimony.count_of(self.runs, run)
    }
}
