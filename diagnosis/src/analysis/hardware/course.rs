//! Tells whether a fault has ended.

use super::scan::Scan;
use crate::analysis::runs::{DAY, Seconds};
use crate::attribution::{Count, Looks, Mark, contrast};

/// A fault is over if later runs give odds of 1,000 to 1 against it having gone on, as a log.
const OVER: f64 = 6.9;
/// The votes may make much of a few long passes. So the bare numbers have to give as much, ...
/// ... unless the fault has not shown for this long.
const LONG_QUIET: Seconds = 7 * DAY;
/// After that long, odds of 20 to 1 are too much doubt to blame hardware.
const PERHAPS_OVER: f64 = 3.0;

/// What the runs after a fault's last failures show.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Course {
    /// Nothing, or there are none.
    Lasting,
    PerhapsOver,
    Over,
}

impl Scan<'_> {
    /// `sound_since` is the log of the odds that the `later` runs give against the fault.
    pub(super) fn course(
        &self,
        place: Mark,
        during: &[u32],
        later: &[u32],
        sound_since: f64,
    ) -> Course {
        let end_of = |listed: &[u32]| self.runs.get(*listed.last()?).time;
        let quiet = end_of(later).zip(end_of(during));
        let is_long_quiet = quiet.is_some_and(|(now, then)| now.saturating_sub(then) >= LONG_QUIET);
        let by_witness = |listed: &[u32]| {
            // A run that was cut short may have been about to fail.
            let symptom = self.testimony.symptom();
            let mut ended = listed.to_vec();
            ended.retain(|&run| symptom.count(self.runs.get(run)).runs > 0);
            let tally = self.testimony.tally(place, &ended);
            Count {
                runs: tally.witnesses as u32,
                failed: tally.seen.round() as u32,
            }
        };
        let numbers_agree = || contrast(by_witness(during), by_witness(later), Looks::Once) >= OVER;
        if sound_since >= OVER && (is_long_quiet || numbers_agree()) {
            Course::Over
        } else if sound_since >= PERHAPS_OVER && is_long_quiet {
            Course::PerhapsOver
        } else {
            Course::Lasting
        }
    }
}
