//! Tells whether a fault has ended, and with which run.
//!
//! The votes hold a short pass against a fault hardly at all, and a long one very much. So the end
//! of a fault goes by the bare number of witnesses that passed and failed.

use super::scan::Scan;
use super::votes::edge_cost;
use super::{Symptom, Tally};
use crate::analysis::runs::{DAY, Seconds};
use crate::analysis::witnesses::Witnesses;
use crate::attribution::{Count, Mark};

/// A fault is over at odds of 30 to 1, as a log, once the choice of its end is paid for, ...
const OVER: f64 = 3.5;
/// ... if at most this share of its extra failures is left.
const MOST_SHARE_LEFT: f64 = 0.35;
/// A fault that has not shown for this long ...
pub(in crate::analysis) const LONG_QUIET: Seconds = 7 * DAY;
/// ... is in too much doubt to blame hardware if the numbers give odds of 5 to 1 that it is over.
const PERHAPS_OVER: f64 = 1.6;
/// Where the votes have chosen the end, they must give 20 to 1 themselves, ...
const VOTED_OVER: f64 = 3.0;
/// ... and crashes are over at 1,000 to 1.
const CRASHES_OVER: f64 = 6.9;

/// What the runs after a fault's last failures show.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Course {
    /// Nothing, or there are none.
    Lasting,
    PerhapsOver,
    Over,
}

/// The runs of a place since a fault began.
pub(super) struct Since {
    /// Those in which the votes find the fault.
    pub(super) during: Vec<u32>,
    pub(super) later: Vec<u32>,
    /// The log of the odds that the later ones' votes give against the fault having gone on.
    pub(super) sound_since: f64,
}

/// The point from which a place's runs look sound again.
struct End<Point> {
    first_sound: Point,
    /// The log of the odds that the fault ended there, once the choice of that point is paid for.
    log_odds: f64,
}

impl Scan<'_> {
    /// The course of a fault, and the runs in which it was there.
    pub(super) fn course(&self, place: Mark, since: Since) -> (Course, Vec<u32>) {
        let time_of_last = |listed: &[u32]| self.runs.time_of(listed.last());
        let quiet = time_of_last(&since.later).zip(time_of_last(&since.during));
        let is_long_quiet = quiet.is_some_and(|(now, then)| now.saturating_sub(then) >= LONG_QUIET);
        let may_be_over = is_long_quiet && since.sound_since >= VOTED_OVER;

        if self.testimony.symptom() == Symptom::Crash {
            let course = match may_be_over {
                true if since.sound_since >= CRASHES_OVER => Course::Over,
                true => Course::PerhapsOver,
                false => Course::Lasting,
            };
            return (course, since.during);
        }
        let mut all = [&since.during[..], &since.later[..]].concat();
        all.sort_by_key(|&run| self.runs.get(run).time);
        if let Some(end) = self.end_by_number(place, &all) {
            let is_long_ago =
                time_of_last(&all) >= Some(end.first_sound.saturating_add(LONG_QUIET));
            all.retain(|&run| self.runs.get(run).time < Some(end.first_sound));
            if end.log_odds >= OVER {
                return (Course::Over, all);
            }
            if is_long_ago {
                return (Course::PerhapsOver, all);
            }
        }
        let count = |listed: &[u32]| self.testimony.tally(place, &self.ended(listed)).count();
        if may_be_over && log_odds_of_end(count(&since.during), count(&since.later)) >= PERHAPS_OVER
        {
            return (Course::PerhapsOver, since.during);
        }
        (Course::Lasting, since.during)
    }

    /// The runs that passed or had the symptom. One that was cut short may have been about to fail.
    fn ended(&self, listed: &[u32]) -> Vec<u32> {
        let symptom = self.testimony.symptom();
        let has_ended = |&run: &u32| symptom.count(self.runs.get(run)).runs > 0;
        listed.iter().copied().filter(has_ended).collect()
    }

    /// The time from which these runs suggest that the place is sound again, if they do.
    fn end_by_number(&self, place: Mark, listed: &[u32]) -> Option<End<Seconds>> {
        let ended = self.ended(listed);
        let witnesses = Witnesses::among(self.runs, &ended);
        let mut failed_shares = vec![0.0; witnesses.sizes.len()];
        for (index, &run) in ended.iter().enumerate() {
            if self.testimony.is_hit(run, place) {
                failed_shares[witnesses.of_runs[index] as usize] += witnesses.share(index);
            }
        }
        let split = best_split(&failed_shares)?;
        let first_run = witnesses
            .of_runs
            .iter()
            .position(|&witness| witness as usize == split.first_sound)?;
        let end = End {
            first_sound: self.runs.get(ended[first_run]).time?,
            log_odds: split.log_odds,
        };

        let (before, after) = ended.split_at(first_run);
        let extra_share = |listed| {
            let tally = self.testimony.tally(place, listed);
            (tally.seen - tally.expected) / tally.witnesses as f64
        };
        let is_ordinary_again = extra_share(after) <= MOST_SHARE_LEFT * extra_share(before);
        is_ordinary_again.then_some(end)
    }
}

/// The first witness from which fewer seem to fail. Each is given as the share of its runs that did.
fn best_split(failed_shares: &[f64]) -> Option<End<usize>> {
    let all = Tally {
        witnesses: failed_shares.len(),
        seen: failed_shares.iter().sum(),
        expected: 0.0,
    };
    let mut before = Tally::default();
    let mut best = None;
    let mut odds_to_beat = PERHAPS_OVER;
    for share in failed_shares {
        before.witnesses += 1;
        before.seen += share;
        let after = all.count() - before.count();
        let log_odds = log_odds_of_end(before.count(), after) - edge_cost(all.witnesses);
        if log_odds > odds_to_beat {
            odds_to_beat = log_odds;
            best = Some(End {
                first_sound: before.witnesses,
                log_odds,
            });
        }
    }
    best
}

/// The log of the odds that the later witnesses met a sound place, against a fault that met all.
fn log_odds_of_end(before: Count, after: Count) -> f64 {
    if after.runs == 0 || after.rate() >= before.rate() {
        return f64::NEG_INFINITY;
    }
    let if_ended = before.if_any().log_likelihood + after.if_sound().log_likelihood;
    if_ended - (before + after).if_any().log_likelihood
}
