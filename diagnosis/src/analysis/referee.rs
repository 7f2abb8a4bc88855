//! Keeps the search for jobs and labels from taking repeats for evidence.
//!
//! The search counts runs. Where those come in bursts, a rule has to hold by witnesses too, and
//! without its worst user, job or hour. Whether hardware is at fault is for `hardware` to say.

use std::cell::OnceCell;
use std::hash::Hash;

use fleet_proto::outcome::Result as RunResult;
use foldhash::HashMap;

use super::bursts::{Bursts, Weighed};
use super::expectation::Expectations;
use super::hardware::Scan;
use super::runs::{HOUR, Run, Runs};
use crate::attribution::{
    self, Count, FAILURES, Kind, LEAST_RATIO, Looks, Order, PROVEN, Rule, Term, contrast, factor,
};

/// Without its worst user, job or hour, a rule must still give odds of 20 to 1, as a log.
const SURVIVES: f64 = 3.0;
/// The price of a job's second term allows for this many jobs.
const FEW_JOBS: f64 = 30.0;
/// A label must raise the failures this many times over what its workload accounts for.
const LEAST_RATIO_TO_WORKLOAD: f64 = 1.5;

/// The referee of a table of past jobs.
pub(super) struct Referee<'a> {
    runs: &'a Runs<'a>,
    /// For each run, whether something else explains it.
    left_out: &'a [bool],
    expectations: &'a Expectations,
    scan: &'a Scan<'a>,
    /// How many times more nodes differ than chance would make them.
    scatter: f64,
    /// For each kind of failure, in the order of [`FAILURES`].
    wholes: [OnceCell<Whole>; FAILURES.len()],
}

/// All runs that bear on one kind of failure.
struct Whole {
    bursts: Bursts,
    sums: Sums,
}

/// Some runs, added up in each way that a rule is checked by.
#[derive(Clone, Copy, Default)]
struct Sums {
    count: Count,
    weighed: Weighed,
    /// The failures by witness, and those that the runs' workload accounts for.
    seen: f64,
    by_workload: f64,
}

impl Sums {
    fn without(self, part: Self) -> Self {
        Self {
            count: self.count - part.count,
            weighed: self.weighed - part.weighed,
            seen: self.seen - part.seen,
            by_workload: self.by_workload - part.by_workload,
        }
    }
}

impl attribution::Referee for Referee<'_> {
    fn is_evidence(&self, run: u32) -> bool {
        // A crash is no job's doing, and has had its own test.
        self.left_out.get(run as usize) == Some(&false) && !self.runs.get(run).crashed()
    }

    fn admits(&self, rule: &Rule, failure: RunResult) -> bool {
        let table = self.runs.table;
        let first_kind = rule.first().kind(table);
        if failure == RunResult::Fail && rule.blames_hardware(table) {
            return self.admits_as_hardware(rule);
        }
        // However its runs are tied, a job that fails is at fault. So is a user's input.
        let is_of_job = matches!(first_kind, Kind::Job | Kind::Input);
        if is_of_job && rule.terms.len() == 1 {
            return true;
        }
        self.holds_by_witnesses(rule, failure, is_of_job)
    }
}

impl<'a> Referee<'a> {
    pub(super) fn new(
        runs: &'a Runs<'a>,
        left_out: &'a [bool],
        expectations: &'a Expectations,
        scan: &'a Scan<'a>,
        scatter: f64,
    ) -> Self {
        Self {
            runs,
            left_out,
            expectations,
            scan,
            scatter,
            wholes: Default::default(),
        }
    }

    /// Each node and card has been tried as a whole. What is left is one that fails only when it is
    /// hot, or only in large runs. One that fails only one job is never proven by that job.
    /// A card with a fault on record needs no proof.
    fn admits_as_hardware(&self, rule: &Rule) -> bool {
        let table = self.runs.table;
        let card = rule.term(table, Kind::Device).and_then(Term::only_mark);
        if card.is_some_and(|card| self.scan.has_fault_on_record(card)) {
            return true;
        }
        let [place, condition] = &rule.terms[..] else {
            return false;
        };
        let is_chosen = |run: u32| !self.left_out[run as usize] && condition.holds(table, run);
        matches!(place.kind(table), Kind::Device | Kind::Node)
            && matches!(condition.kind(table), Kind::Heat | Kind::Gpus)
            && condition.axis(table).order != Order::AtMost
            && self.scan.proves(place.marks[0], is_chosen)
    }

    fn holds_by_witnesses(&self, rule: &Rule, failure: RunResult, is_of_job: bool) -> bool {
        let table = self.runs.table;
        let Some(whole) = self.whole(failure) else {
            return false;
        };
        let listed = self.runs_of(rule, failure);
        let inside = self.sums(&listed, &whole.bursts);
        // A second term has to matter among the runs of the first.
        let first_alone = Rule::from(rule.first().clone());
        let (all, price_paid) = if rule.terms.len() == 1 {
            (whole.sums, -PROVEN)
        } else {
            let of_first = self.sums(&self.runs_of(&first_alone, failure), &whole.bursts);
            (of_first, first_alone.cost(table, &[]))
        };
        let outside = all.without(inside);
        // Of thousands of buggy jobs, a few will seem to fail only with some label.
        let many_jobs = table.jobs().len() as f64 / FEW_JOBS;
        if is_of_job && many_jobs > 1.0 {
            let needed = rule.cost(table, &[]) - price_paid + many_jobs.ln();
            if contrast(inside.count, outside.count, Looks::Once) < needed {
                return false;
            }
        }

        if whole.bursts.are_tied() || self.scatter > 1.0 {
            // A job's quick retries all get the first free card.
            if is_of_job && rule.factors(table).contains(&factor::SLOT) {
                return false;
            }
            let own = whole.bursts.weigh_by_themselves(self.runs, &listed).count();
            let others = outside.weighed.count();
            let log_odds = contrast(own, others, Looks::Once) / self.scatter;
            let needed = rule.cost(table, &[]) - price_paid;
            if log_odds < needed || own.rate() < LEAST_RATIO * others.rate() {
                return false;
            }
        }
        let mut kinds = rule.terms.iter().map(|term| term.kind(table));
        if is_of_job
            && kinds.all(|kind| matches!(kind, Kind::Job | Kind::Input | Kind::Card | Kind::Gpus))
        {
            return true;
        }
        let survives = |lost: Count| {
            let left = inside.count - lost;
            left.rate() >= LEAST_RATIO * outside.count.rate()
                && contrast(left, outside.count, Looks::Once) >= SURVIVES
        };
        let survives_loss_of = |worst: Option<Count>| worst.is_none_or(survives);
        let hours = self.worst(&listed, failure, |run| Some(run.time? / HOUR));
        // An hour's burst may lie on both sides of a full hour.
        let other_hours = self.worst(&listed, failure, |run| {
            Some(run.time?.saturating_add(HOUR / 2) / HOUR)
        });
        let submissions = self.worst(&listed, failure, |run| {
            Some(run.submission).filter(|&number| number != 0)
        });
        if ![hours, other_hours, submissions]
            .into_iter()
            .all(survives_loss_of)
        {
            return false;
        }
        is_of_job
            || (survives_loss_of(self.worst(&listed, failure, |run| run.user))
                && survives_loss_of(self.worst(&listed, failure, |run| run.job))
                && self.exceeds_workload(rule, failure, &inside, &outside))
    }

    /// A partition for long jobs has more failures than others, and so has one user's rack.
    fn exceeds_workload(
        &self,
        rule: &Rule,
        failure: RunResult,
        inside: &Sums,
        outside: &Sums,
    ) -> bool {
        let knows_workload = self.runs.has_users || self.runs.has_lengths;
        let is_about_width = rule.first().kind(self.runs.table) == Kind::Gpus;
        if failure != RunResult::Fail || !knows_workload || is_about_width {
            return true;
        }
        inside.seen * outside.by_workload
            >= LEAST_RATIO_TO_WORKLOAD * outside.seen * inside.by_workload
    }

    /// The count of the group of these runs that has the most failures.
    fn worst<Key: Eq + Hash>(
        &self,
        listed: &[u32],
        failure: RunResult,
        key_of: impl Fn(&Run) -> Option<Key>,
    ) -> Option<Count> {
        let mut counts = HashMap::<Key, Count>::default();
        for &run in listed {
            let run = self.runs.get(run);
            if let Some(key) = key_of(run) {
                *counts.entry(key).or_default() += Count::of_one(run.result == failure);
            }
        }
        counts
            .into_values()
            .max_by_key(|count| (count.failed, u32::MAX - count.runs))
    }

    fn bears_on(&self, run: u32, failure: RunResult) -> bool {
        attribution::Referee::is_evidence(self, run) && self.runs.table.bears_on(run, failure)
    }

    fn runs_of(&self, rule: &Rule, failure: RunResult) -> Vec<u32> {
        rule.runs(self.runs.table, |run| self.bears_on(run, failure))
    }

    fn whole(&self, failure: RunResult) -> Option<&Whole> {
        let index = FAILURES.iter().position(|&kind| kind == failure)?;
        Some(self.wholes[index].get_or_init(|| {
            let in_order = self.runs.in_order.iter().copied();
            let listed: Vec<u32> = in_order
                .filter(|&run| self.bears_on(run, failure))
                .collect();
            let bursts = Bursts::measure(self.runs, &listed, failure);
            let sums = self.sums(&listed, &bursts);
            Whole { bursts, sums }
        }))
    }

    fn sums(&self, listed: &[u32], bursts: &Bursts) -> Sums {
        let mut sums = Sums {
            weighed: bursts.weigh(self.runs, listed),
            ..Sums::default()
        };
        for &run in listed {
            let failed = self.runs.get(run).failed();
            let expected = self.expectations.of(run);
            sums.count += Count::of_one(failed);
            sums.by_workload += f64::from(expected.weight * expected.by_workload);
            if failed {
                sums.seen += f64::from(expected.weight);
            }
        }
        sums
    }
}
