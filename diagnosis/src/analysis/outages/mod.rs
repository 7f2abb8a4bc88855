//! Finds the times at which runs failed all over the fleet, as when a file system is down.
//!
//! In each stretch of time every user has one vote, and so has every node. An outage needs both:
//! many users failing on one node point to the node, and one user on many nodes to the user.

mod usual;

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;

use self::usual::{Ended, ended_runs, voter};
use super::bursts::commonest;
use super::runs::{HOUR, MINUTE, Run, Runs, Seconds};
use crate::attribution::{Count, LEAST_RATIO, Mark};

/// The lengths of the stretches that are tried. Each begins halfway through the one before.
const STRETCHES: [Seconds; 4] = [10 * MINUTE, HOUR, 4 * HOUR, 16 * HOUR];
/// At least this share of the voters must have failed.
const LEAST_SHARE: f64 = 0.5;
/// An outage is proven at odds of 500 to 1, as a log, once the search is paid for.
const PROVEN: f64 = 6.2;
/// Without its worst node, and without its worst user, it must still give odds of 20 to 1.
const SURVIVES: f64 = 3.0;
/// Each of those tests needs this many voters that failed.
const FEWEST_FAILED: f64 = 2.0;
/// An outage fails runs on at least this share of the nodes that are busy meanwhile, ...
const LEAST_SHARE_OF_NODES: f64 = 0.35;
/// ... and on this many, or on all if there are fewer.
const FEWEST_NODES: usize = 4;
/// Outages that are at most this far apart are one.
const LONGEST_PAUSE: Seconds = HOUR;

/// The sums over one voter's runs in a stretch.
#[derive(Default)]
struct Ballot {
    count: Count,
    odds: f64,
    chances: f64,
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
    let mut spans = merged(spans, &ended);
    spans.retain(|span| is_widespread(runs, &ended[span.clone()]));
    spans.into_iter().map(runs_in).collect()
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

/// Whether a stretch has the odds that are `needed`, and keeps enough without its worst node or user.
fn is_outage(runs: &Runs<'_>, stretch: &[Ended<'_>], needed: f64) -> bool {
    let began = stretch[0].time;
    let failures = || stretch.iter().filter(|ended| ended.run.failed());
    let all = poll(stretch.iter(), voter, began);
    let least_failed = (LEAST_SHARE * all.voters).max(LEAST_RATIO * all.expected);
    if all.log_odds < needed || all.failed < least_failed {
        return false;
    }
    let survives = |poll: Poll| poll.log_odds >= SURVIVES && poll.failed >= FEWEST_FAILED;
    let worst_node = commonest(failures().flat_map(|ended| runs.nodes_of(ended.number)));
    let on_other_nodes = stretch
        .iter()
        .filter(|ended| worst_node.is_none_or(|&node| !runs.used(ended.number, node)));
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
    let mut ballots = HashMap::<Mark, Ballot>::default();
    for ended in ended {
        let ballot = ballots.entry(voter_of(ended.run)).or_default();
        ballot.count += Count::of_one(ended.run.failed());
        ballot.odds += ended.odds(began);
        ballot.chances += ended.chance(began);
    }
    let mut poll = Poll::default();
    for ballot in ballots.into_values() {
        let runs = f64::from(ballot.count.runs);
        poll.log_odds += (ballot.odds / runs).ln();
        poll.voters += 1.0;
        poll.failed += ballot.count.rate();
        poll.expected += ballot.chances / runs;
    }
    poll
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
    for (index, one) in (first..).zip(&ended[first..end]) {
        if sum <= 0.0 {
            start = index;
            sum = 0.0;
        }
        sum += one.odds(began).ln();
        if sum > greatest {
            greatest = sum;
            best = start..index + 1;
        }
    }
    best
}

/// Whether the failures reach across the fleet, and not only over the few nodes of one group.
fn is_widespread(runs: &Runs<'_>, span: &[Ended<'_>]) -> bool {
    let began = Some(span[0].time);
    let ended = Some(span[span.len() - 1].time);
    let was_busy = |&node: &Mark| {
        let of_node = runs.on(node);
        let next = of_node.partition_point(|&run| runs.get(run).time < began);
        of_node
            .get(next)
            .is_some_and(|&run| runs.get(run).start() <= ended)
    };
    let busy = runs.table.nodes().filter(was_busy).count();
    let failures = span.iter().filter(|ended| ended.run.failed());
    let hit: BTreeSet<_> = failures
        .flat_map(|ended| runs.nodes_of(ended.number))
        .collect();
    // No job takes several nodes down at once, so a rack that loses its power counts too.
    let crashed = span.iter().filter(|ended| ended.run.crashed()).count();
    let is_wide = hit.len() as f64 >= LEAST_SHARE_OF_NODES * busy as f64;
    (is_wide || 2 * crashed > span.len()) && hit.len() >= FEWEST_NODES.min(runs.table.nodes().len())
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
