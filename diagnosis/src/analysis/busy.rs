//! Adds up the time for which a node had at least one run.

use std::ops::Range;

use super::runs::{Run, Seconds, hours};

/// The busy stretches of one node so far, the earliest first. No two overlap.
#[derive(Default)]
pub(super) struct BusyTime(Vec<Range<Seconds>>);

impl BusyTime {
    /// Takes in a run that ended no earlier than those before it. Returns the hours that it adds.
    ///
    /// A run with a length and no time is taken to have had the node to itself.
    pub(super) fn add(&mut self, run: &Run) -> f64 {
        let (Some(mut start), Some(end)) = (run.start(), run.time) else {
            return hours(run.length.unwrap_or(0));
        };
        let mut known = 0;
        while let Some(overlapping) = self.0.pop_if(|stretch| stretch.end >= start) {
            known += overlapping.end - overlapping.start;
            start = start.min(overlapping.start);
        }
        self.0.push(start..end);
        hours((end - start).saturating_sub(known))
    }
}
