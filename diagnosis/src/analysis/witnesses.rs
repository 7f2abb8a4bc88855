//! Groups the runs of one node or card into witnesses.
//!
//! An array, a string of retries or one user's day stands or falls together, so each is one piece
//! of evidence however many runs it has.

use foldhash::HashMap;

use super::runs::{DAY, HOUR, Run, Runs, Seconds};
use crate::attribution::Mark;

/// Some runs, each with the number of its witness. Those are numbered as they first appear.
pub(super) struct Witnesses {
    /// In the order of the runs that were given.
    pub(super) of_runs: Vec<u32>,
    /// How many runs each witness has.
    pub(super) sizes: Vec<u32>,
}

/// The latest witness of one user.
struct Latest {
    witness: u32,
    began: Seconds,
}

impl Witnesses {
    /// `listed` must have the earliest run first.
    pub(super) fn among(runs: &Runs<'_>, listed: &[u32]) -> Self {
        // Without users, all runs of an hour could be one user's, or of a day if they come in bursts.
        let span_of = |run: &Run| {
            if run.user.is_some() || runs.hides_bursts {
                DAY
            } else {
                HOUR
            }
        };
        Self::grouped(runs, listed, span_of)
    }

    /// The same with a witness for each user's hour, or in a brief table for each run. That is
    /// enough for a suspicion.
    pub(super) fn by_hour(runs: &Runs<'_>, listed: &[u32]) -> Self {
        let span = if runs.clock.is_brief { 0 } else { HOUR };
        Self::grouped(runs, listed, |_| span)
    }

    fn grouped(runs: &Runs<'_>, listed: &[u32], span_of: impl Fn(&Run) -> Seconds) -> Self {
        let mut witnesses = Self {
            of_runs: Vec::with_capacity(listed.len()),
            sizes: Vec::new(),
        };
        let mut by_submission = HashMap::<u64, u32>::default();
        let mut by_user = HashMap::<Option<Mark>, Latest>::default();
        for &number in listed {
            let run = runs.get(number);
            let span = span_of(run);
            // Where the table has bursts and no times, all of a user's runs may be one of them.
            let may_be_one_burst = runs.hides_bursts && run.user.is_some();
            let time = run.time.or(may_be_one_burst.then_some(0));
            let of_same_user = || {
                let latest = by_user.get(&run.user)?;
                (time?.saturating_sub(latest.began) < span).then_some(latest.witness)
            };
            let known = by_submission.get(&run.submission).copied();
            let witness = known.or_else(of_same_user).unwrap_or_else(|| {
                let witness = witnesses.sizes.len() as u32;
                witnesses.sizes.push(0);
                if let Some(began) = time {
                    by_user.insert(run.user, Latest { witness, began });
                }
                witness
            });
            if run.submission != 0 {
                by_submission.insert(run.submission, witness);
            }
            witnesses.sizes[witness as usize] += 1;
            witnesses.of_runs.push(witness);
        }
        witnesses
    }

    /// The share of its witness that the run at this index is.
    pub(super) fn share(&self, index: usize) -> f64 {
        1.0 / f64::from(self.sizes[self.of_runs[index] as usize])
    }
}
