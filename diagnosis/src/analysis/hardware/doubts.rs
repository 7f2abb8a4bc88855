//! Tries to break the case against a node or a card, before hardware is blamed.

use std::collections::BTreeMap;

use super::scan::Scan;
use super::users::Users;
use super::votes::Votes;
use super::{Doubt, Fault, Rival, Symptom, TOLD_APART};
use crate::analysis::runs::{Run, Seconds};
use crate::attribution::{Count, Kind, Looks, Mark, Order, contrast};

/// Without its worst user, job or hour, a case must still give odds of 20 to 1, as a log.
const SURVIVES: f64 = 3.0;
/// Under wide jobs few crashes part a node from its neighbour. A node's own logs show at once
/// whether it went down, so the likelier one is named from odds of 3 to 1, with the other beside it.
const LIKELIER_CRASH: f64 = 1.1;
/// Where users are hidden, this many jobs are lost in place of the worst one.
const JOBS_OF_ONE_USER: usize = 4;
/// Another place or a label is a rival if it has this share of the failures.
const RIVAL_SHARE: f64 = 0.75;
/// A label is ruled out if the place fails more than the label's other runs, at 100 to 1.
const LABEL_RULED_OUT: f64 = 4.6;
/// A label with this many times the place's runs is allowed for in what is expected of them.
const WIDESPREAD: u32 = 10;

/// A run, and its part in the log of the odds for a fault.
struct Part<'a> {
    run: &'a Run,
    log_odds: f64,
}

impl Scan<'_> {
    /// The first reason not to blame a fault's culprit, though the odds for it are proof.
    pub(super) fn doubt(&self, fault: &Fault) -> Option<Doubt> {
        let place = fault.place();
        let votes = self.testimony.votes(place, &fault.runs);
        let totals = votes.totals();
        if self.testimony.is_mild(&totals, &fault.tally) {
            return Some(Doubt::Mild);
        }
        let parts = self.parts(place, &votes, totals.best_hypothesis());
        self.doubt_of_hour(fault, &parts)
            .or_else(|| self.doubt_of_workload(fault))
            .or_else(|| self.doubt_of_users(fault, &parts))
            .or_else(|| self.doubt_of_jobs(fault, &parts))
            .or_else(|| self.doubt_of_rivals(fault))
    }

    /// Whether the case fails if the `lost` runs are not believed.
    fn rests_on(&self, fault: &Fault, is_lost: impl Fn(&Run) -> bool) -> bool {
        let left = self
            .testimony
            .without(&fault.runs, &|run| is_lost(self.runs.get(run)));
        self.testimony.log_odds(fault.place(), &left) < SURVIVES
    }

    fn doubt_of_hour(&self, fault: &Fault, parts: &[Part<'_>]) -> Option<Doubt> {
        let length = self.runs.clock.one_hour();
        let start = worst_hour(parts, length)?;
        let hour = start..=start.saturating_add(length);
        let is_in_hour = |run: &Run| run.time.is_some_and(|time| hour.contains(&time));
        self.rests_on(fault, is_in_hour).then_some(Doubt::OneHour)
    }

    /// The place may get another sort of work, or the table may lack what would show that.
    fn doubt_of_workload(&self, fault: &Fault) -> Option<Doubt> {
        if self.gets_other_work(fault) {
            Some(Doubt::OtherWork)
        } else if self.testimony.hides_repeats() {
            Some(Doubt::HiddenRepeats)
        } else if fault.symptom != Symptom::Crash && self.needs_lengths(fault) {
            Some(Doubt::NoLengths)
        } else if self.needs_ends(fault) {
            Some(Doubt::NoEnds)
        } else {
            None
        }
    }

    fn doubt_of_users(&self, fault: &Fault, parts: &[Part<'_>]) -> Option<Doubt> {
        if let Some(&user) = worst_first(parts, |run| run.user).first()
            && self.rests_on(fault, |run| run.user == Some(user))
        {
            return Some(Doubt::OneUser(user));
        }
        if !self.runs.has_users || fault.symptom == Symptom::Crash {
            return None;
        }
        let users = self
            .users
            .get_or_init(|| Users::new(self.runs, self.testimony));
        let strangers = users.only_on(fault);
        let is_by_stranger = |run: &Run| run.user.is_some_and(|user| strangers.contains(&user));
        if self.rests_on(fault, is_by_stranger) {
            return Some(Doubt::OwnUsers);
        }
        users
            .fail_as_often_elsewhere(fault)
            .then_some(Doubt::UsersFailElsewhere)
    }

    fn doubt_of_jobs(&self, fault: &Fault, parts: &[Part<'_>]) -> Option<Doubt> {
        let jobs = worst_first(parts, |run| run.job);
        if let Some(&job) = jobs.first()
            && self.rests_on(fault, |run| run.job == Some(job))
        {
            return Some(Doubt::OneJob(job));
        }
        let hides_users = self.runs.hides_bursts && !self.runs.has_users;
        let has_many_jobs = self.runs.table.jobs().len() > 2 * JOBS_OF_ONE_USER;
        let worst_jobs = &jobs[..jobs.len().min(JOBS_OF_ONE_USER)];
        let is_of_worst_jobs = |run: &Run| run.job.is_some_and(|job| worst_jobs.contains(&job));
        (hides_users && has_many_jobs && self.rests_on(fault, is_of_worst_jobs))
            .then_some(Doubt::HiddenRepeats)
    }

    fn doubt_of_rivals(&self, fault: &Fault) -> Option<Doubt> {
        let odds_needed = match fault.symptom {
            Symptom::Crash => LIKELIER_CRASH,
            Symptom::Failure | Symptom::Timeout => TOLD_APART,
        };
        let mut rivals = fault.rivals.iter();
        if rivals.any(|rival| rival.odds_against < odds_needed) {
            return Some(Doubt::RanWith);
        }
        self.rival_label(fault).map(Doubt::Label)
    }

    /// Shares each witness's vote among its runs with the symptom, or if none has it, among all.
    fn parts(&self, place: Mark, votes: &Votes, hypothesis: usize) -> Vec<Part<'_>> {
        let mut counts = vec![Count::default(); votes.witnesses()];
        for &(run, witness) in &votes.runs {
            counts[witness as usize] += Count::of_one(self.testimony.is_hit(run, place));
        }
        let of_witnesses: Vec<f64> = votes.on(hypothesis).collect();
        let part = |&(run, witness): &(u32, u32)| {
            let count = counts[witness as usize];
            let share = match count.failed {
                0 => 1.0 / f64::from(count.runs),
                hits if self.testimony.is_hit(run, place) => 1.0 / f64::from(hits),
                _ => 0.0,
            };
            Part {
                run: self.runs.get(run),
                log_odds: share * of_witnesses[witness as usize],
            }
        };
        votes.runs.iter().map(part).collect()
    }

    /// The places on other nodes that shared most failures, and are not ruled out.
    pub(super) fn rival_places(&self, fault: &Fault) -> Vec<Rival> {
        let table = self.runs.table;
        let place = fault.place();
        let like_it = if place == fault.node {
            table.nodes()
        } else {
            table.devices()
        };
        let mut marks = self.marks_of_most(&fault.hits, &like_it);
        marks.retain(|&mark| self.runs.node_of(mark) != Some(fault.node));
        let as_rival = |mark| Rival {
            place: mark,
            odds_against: self.odds_against_rival(place, &fault.runs, mark),
        };
        let rivals = marks.into_iter().map(as_rival);
        rivals
            .filter(|rival| rival.odds_against < TOLD_APART)
            .collect()
    }

    /// A label of the culprit's that too few other runs have passed with.
    fn rival_label(&self, fault: &Fault) -> Option<Mark> {
        let table = self.runs.table;
        let is_property = |mark: Mark| {
            let axis = table.axis_of(mark);
            match axis.kind {
                Kind::Card => axis.order != Order::AtMost,
                Kind::Label => !axis.is_ordered(),
                _ => false,
            }
        };
        let counted: Vec<u32> = fault
            .runs
            .iter()
            .copied()
            .filter(|&run| self.count_of(run).runs > 0)
            .collect();
        let all: Count = counted.iter().map(|&run| self.count_of(run)).sum();
        let is_rival = |&mark: &Mark| {
            let with_mark = counted.iter().filter(|&&run| self.runs.used(run, mark));
            let here: Count = with_mark.map(|&run| self.count_of(run)).sum();
            let elsewhere = self.by_label[mark as usize] - here;
            let is_everywhere = self.by_label[mark as usize] == self.in_all;
            let is_widespread = is_everywhere || elsewhere.runs >= WIDESPREAD * all.runs;
            !is_widespread && contrast(all, elsewhere, Looks::Once) < LABEL_RULED_OUT
        };
        let common = self.marks_of_most(&fault.hits, &table.other_marks());
        common
            .into_iter()
            .filter(|&mark| is_property(mark))
            .find(is_rival)
    }

    /// The marks in a range that most of these runs have.
    fn marks_of_most(&self, listed: &[u32], range: &std::ops::Range<Mark>) -> Vec<Mark> {
        let mut counts = BTreeMap::<Mark, usize>::new();
        for &run in listed {
            for &mark in self.runs.table.marks_in(run, range) {
                *counts.entry(mark).or_default() += 1;
            }
        }
        counts.retain(|_, count| *count as f64 >= RIVAL_SHARE * listed.len() as f64);
        counts.into_keys().collect()
    }

    fn count_of(&self, run: u32) -> Count {
        self.testimony.count_of(self.runs, run)
    }

    /// Counts all runs, and those of each label.
    pub(super) fn count_labels(&mut self) {
        let table = self.runs.table;
        self.by_label = vec![Count::default(); table.labels.len()];
        for run in 0..self.runs.len() as u32 {
            let count = self.count_of(run);
            self.in_all += count;
            for &mark in table.marks_in(run, &table.other_marks()) {
                self.by_label[mark as usize] += count;
            }
        }
    }
}

/// The users or the jobs, that with the greatest part in the odds first.
fn worst_first(parts: &[Part<'_>], key_of: fn(&Run) -> Option<Mark>) -> Vec<Mark> {
    let mut sums = BTreeMap::<Mark, f64>::new();
    for part in parts {
        if let Some(key) = key_of(part.run) {
            *sums.entry(key).or_default() += part.log_odds;
        }
    }
    let mut keys: Vec<Mark> = sums.keys().copied().collect();
    keys.sort_by(|left, right| sums[right].total_cmp(&sums[left]));
    keys
}

/// When the hour begins that has the greatest part in the odds.
fn worst_hour(parts: &[Part<'_>], hour: Seconds) -> Option<Seconds> {
    let with_time = |part: &Part<'_>| Some((part.run.time?, part.log_odds));
    let timed: Vec<(Seconds, f64)> = parts.iter().filter_map(with_time).collect();
    let mut worst = None;
    let mut greatest = f64::NEG_INFINITY;
    let mut first = 0;
    let mut sum = 0.0;
    for &(time, log_odds) in &timed {
        sum += log_odds;
        while time - timed[first].0 > hour {
            sum -= timed[first].1;
            first += 1;
        }
        if sum > greatest {
            greatest = sum;
            worst = Some(timed[first].0);
        }
    }
    worst
}
