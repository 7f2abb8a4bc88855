//! Finds the times at which runs failed all over the fleet, as when a file system is down.
//!
//! In each stretch of time every user has one vote, and so has every node. An outage needs both:
//! many users failing on one node point to the node, and one user on many nodes to the user.

use std::collections::BTreeMap;
use std::ops::Range;

use super::expectation::START;
use super::runs::{HOUR, MINUTE, Run, Runs, Seconds};
use crate::attribution::{LEAST_RATIO, Mark};

/// The lengths of the stretches that are tried. Each begins halfway through the one before.
const STRETCHES: [Seconds; 4] = [10 * MINUTE, HOUR, 4 * HOUR, 16 * HOUR];
/// The share of runs that fail in an outage.
const OUTAGE_RATE: f64 = 0.9;
/// At least this share of the voters must have failed.
const LEAST_SHARE: f64 = 0.5;
/// An outage is proven at odds of 100 to 1, as a log, once the search is paid for.
const PROVEN: f64 = 4.6;
/// Without its worst node, and without its worst user, it must still give odds of 20 to 1.
const SURVIVES: f64 = 3.0;
/// Each of those tests needs this many voters that failed.
const FEWEST_FAILED: f64 = 2.0;
/// A voter's usual rate starts from this many hours of the whole fleet's.
const PRIOR_HOURS: f64 = 5.0;
/// Outages that are at most this far apart are one.
const LONGEST_PAUSE: Seconds = HOUR;

/// A run that passed or failed, with how often its like fail.
struct Ended<'a> {
    number: u32,
    run: &'a Run,
    time: Seconds,
    usual_rate: f64,
    /// The same for a run that has outlasted its start.
    later_rate: f64,
}

impl Ended<'_> {
    /// The chance that it fails in a stretch with no outage that begins at that time.
    fn chance(&self, began: Seconds) -> f64 {
        let was_under_way = self.run.start().is_some_and(|start| start + START < began);
        let rate = if was_under_way {
            self.later_rate
        } else {
            self.usual_rate
        };
        rate.min(OUTAGE_RATE)
    }

    /// The odds of how it ended in an outage, against none.
    fn odds(&self, began: Seconds) -> f64 {
        let chance = self.chance(began);
        if self.run.failed() {
            OUTAGE_RATE / chance
        } else {
            (1.0 - OUTAGE_RATE) / (1.0 - chance)
        }
    }
}

/// What the voters of one stretch say. Each counts as the mean of its runs.
#[derive(Default)]
struct Poll {
    log_odds: f64,
    voters: f64,
    failed: f64,
    expected: f64,
}

/// For each outage, the runs that passed or failed meanwhile. All have the earliest first.
pub(super) fn find(runs: &Runs<'_>) -> Vec<Vec<u32>> {
    let ended = ended_runs(runs);
    let mut spans = Vec::new();
    for length in STRETCHES {
        let stretches = stretches(&ended, length);
        let needed = PROVEN + ((STRETCHES.len() * stretches.len()) as f64).ln();
        for stretch in stretches {
            if is_outage(runs, &ended[stretch.clone()], needed) {
                spans.push(worst_span(&ended, stretch, length));
            }
        }
    }
    let runs_in = |span: Range<usize>| ended[span].iter().map(|ended| ended.number).collect();
    merged(spans, &ended).into_iter().map(runs_in).collect()
}

/// The runs that passed or failed at a known time, the earliest first.
fn ended_runs<'a>(runs: &'a Runs<'_>) -> Vec<Ended<'a>> {
    let with_time = |&number: &u32| {
        let run = runs.get(number);
        Some(Ended {
            number,
            run,
            time: run.time.filter(|_| run.is_finished())?,
            usual_rate: 0.0,
            later_rate: 0.0,
        })
    };
    let mut ended: Vec<Ended<'_>> = runs.in_order.iter().filter_map(with_time).collect();
    let usual = Rates::of(&ended, |_| true);
    let later = Rates::of(&ended, |run| {
        run.length.is_some_and(|length| length > START)
    });
    for ended in &mut ended {
        ended.usual_rate = usual.of_user(ended.run.user);
        ended.later_rate = later.of_user(ended.run.user);
    }
    ended
}

/// How often each user's runs fail, with all that a user ran in one hour counted as one.
struct Rates {
    by_user: BTreeMap<Option<Mark>, Poll>,
    overall: f64,
}

impl Rates {
    fn of(ended: &[Ended<'_>], is_counted: impl Fn(&Run) -> bool) -> Self {
        let mut by_user = BTreeMap::<Option<Mark>, Poll>::new();
        for of_hour in ended.chunk_by(|left, right| left.time / HOUR == right.time / HOUR) {
            let counted = of_hour.iter().filter(|ended| is_counted(ended.run));
            for of_voter in
                grouped(counted, voter).chunk_by(|left, right| voter(left.run) == voter(right.run))
            {
                let failed = of_voter.iter().filter(|ended| ended.run.failed()).count();
                let poll = by_user.entry(of_voter[0].run.user).or_default();
                poll.voters += 1.0;
                poll.failed += failed as f64 / of_voter.len() as f64;
            }
        }
        let failed: f64 = by_user.values().map(|poll| poll.failed).sum();
        let hours: f64 = by_user.values().map(|poll| poll.voters).sum();
        Self {
            by_user,
            overall: (failed + 0.5) / (hours + 1.0),
        }
    }

    fn of_user(&self, user: Option<Mark>) -> f64 {
        let with_prior =
            |poll: &Poll| (poll.failed + PRIOR_HOURS * self.overall) / (poll.voters + PRIOR_HOURS);
        self.by_user.get(&user).map_or(self.overall, with_prior)
    }
}

/// Whose vote a run is part of: its user's, or for want of a user, its node's.
fn voter(run: &Run) -> Mark {
    run.user.unwrap_or(run.home)
}

/// The runs, with those of one key together.
fn grouped<'e, 'a>(
    ended: impl Iterator<Item = &'e Ended<'a>>,
    key_of: fn(&Run) -> Mark,
) -> Vec<&'e Ended<'a>> {
    let mut listed: Vec<_> = ended.collect();
    listed.sort_by_key(|ended| key_of(ended.run));
    listed
}

/// The indexes of the runs in each stretch of that length that has any.
fn stretches(ended: &[Ended<'_>], length: Seconds) -> Vec<Range<usize>> {
    let half_of = |ended: &Ended<'_>| ended.time / (length / 2);
    let mut stretches = Vec::new();
    let mut first = 0;
    while let Some(half) = ended.get(first).map(half_of) {
        let later = &ended[first..];
        stretches.push(first..first + later.partition_point(|ended| half_of(ended) <= half + 1));
        first += later.partition_point(|ended| half_of(ended) == half);
    }
    stretches
}

fn is_outage(runs: &Runs<'_>, stretch: &[Ended<'_>], needed: f64) -> bool {
    let began = stretch[0].time;
    let failures = || stretch.iter().filter(|ended| ended.run.failed());
    // Most stretches would not get there even if each failure had a vote of its own.
    if failures().map(|ended| ended.odds(began).ln()).sum::<f64>() < needed {
        return false;
    }
    let all = poll(stretch.iter(), voter, began);
    let least_failed = (LEAST_SHARE * all.voters).max(LEAST_RATIO * all.expected);
    if all.log_odds < needed || all.failed < least_failed {
        return false;
    }
    let survives = |poll: Poll| poll.log_odds >= SURVIVES && poll.failed >= FEWEST_FAILED;
    let worst_home = commonest(failures().map(|ended| ended.run.home));
    let on_other_nodes = stretch
        .iter()
        .filter(|ended| Some(ended.run.home) != worst_home);
    let worst_owner = commonest(failures().filter_map(|ended| ended.run.owner()));
    let submissions = failures().map(|ended| ended.run.submission);
    let worst_submission = commonest(submissions.filter(|&submission| submission != 0));
    let of_others = stretch.iter().filter(|ended| {
        let is_worst_owner = worst_owner.is_some() && ended.run.owner() == worst_owner;
        !is_worst_owner && Some(ended.run.submission) != worst_submission
    });
    runs.table.nodes().len() > 1
        && survives(poll(on_other_nodes, voter, began))
        && survives(poll(of_others, |run| run.home, began))
}

fn poll<'e, 'a: 'e>(
    ended: impl Iterator<Item = &'e Ended<'a>>,
    voter_of: fn(&Run) -> Mark,
    began: Seconds,
) -> Poll {
    let mut poll = Poll::default();
    let listed = grouped(ended, voter_of);
    for of_voter in listed.chunk_by(|left, right| voter_of(left.run) == voter_of(right.run)) {
        let mean = |of_run: &dyn Fn(&Ended<'_>) -> f64| {
            of_voter.iter().map(|ended| of_run(ended)).sum::<f64>() / of_voter.len() as f64
        };
        poll.log_odds += mean(&|ended| ended.odds(began)).ln();
        poll.voters += 1.0;
        poll.failed += mean(&|ended| f64::from(u8::from(ended.run.failed())));
        poll.expected += mean(&|ended| ended.chance(began));
    }
    poll
}

fn commonest<Key: Ord>(keys: impl Iterator<Item = Key>) -> Option<Key> {
    let mut counts = BTreeMap::<Key, usize>::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count);
    commonest.map(|(key, _)| key)
}

/// The runs in and around a stretch that fit an outage best, from a failure to a failure.
fn worst_span(ended: &[Ended<'_>], stretch: Range<usize>, length: Seconds) -> Range<usize> {
    let began = ended[stretch.start].time;
    let earliest = began.saturating_sub(length / 2);
    let latest = ended[stretch.end - 1].time.saturating_add(length / 2);
    let first = ended.partition_point(|ended| ended.time < earliest);
    let end = ended.partition_point(|ended| ended.time <= latest);

    let mut best = stretch;
    let mut greatest = 0.0;
    let mut start = first;
    let mut sum = 0.0;
    for index in first..end {
        if sum <= 0.0 {
            start = index;
            sum = 0.0;
        }
        sum += ended[index].odds(began).ln();
        if sum > greatest {
            greatest = sum;
            best = start..index + 1;
        }
    }
    best
}

/// Joins the spans that overlap, or nearly do.
fn merged(mut spans: Vec<Range<usize>>, ended: &[Ended<'_>]) -> Vec<Range<usize>> {
    spans.sort_by_key(|span| span.start);
    let mut merged: Vec<Range<usize>> = Vec::new();
    for span in spans {
        let began = ended[span.start].time;
        match merged.last_mut() {
            Some(last) if began.saturating_sub(ended[last.end - 1].time) <= LONGEST_PAUSE => {
                last.end = last.end.max(span.end);
            }
            _ => merged.push(span),
        }
    }
    merged
}
