//! How much a table's times can tell: they may be only dates, or all lie close together.

use std::collections::BTreeSet;

use super::runs::{DAY, HOUR, Run, Seconds};

/// Times within this span are of one sitting, such as a sweep of tests.
const BRIEF: Seconds = 6 * HOUR;
/// Fewer different times than this tell as little, ...
const FEWEST_TIMES: usize = 3;
/// ... and so do fewer dates than this.
const FEWEST_DATES: usize = 7;

/// What the times of a table are like.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    /// Whether every time is a midnight.
    pub(super) has_only_dates: bool,
    /// Whether the times are too few or too close to part the runs into hours and days.
    pub(super) is_brief: bool,
}

impl Clock {
    pub(super) fn of(all: &[Run]) -> Self {
        let times = || all.iter().filter_map(|run| run.time);
        let has_only_dates = times().next().is_some() && times().all(|time| time % DAY == 0);
        let needed = if has_only_dates {
            FEWEST_DATES
        } else {
            FEWEST_TIMES
        };
        let mut distinct = BTreeSet::new();
        let has_enough = times().any(|time| distinct.insert(time) && distinct.len() >= needed);
        let span = times().max().unwrap_or(0) - times().min().unwrap_or(0);
        Self {
            has_only_dates,
            is_brief: !has_enough || span < BRIEF,
        }
    }

    /// How far apart the times of one hour's runs can be. An hour may lie on two dates.
    pub(super) fn one_hour(self) -> Seconds {
        if self.has_only_dates { DAY } else { HOUR }
    }

    /// Drops the lengths that only two dates give. With no users, it drops brief times too, which
    /// would make all of a node's runs one witness.
    pub(super) fn forget_what_misleads(self, all: &mut [Run]) {
        let is_whole_days = |run: &Run| run.length.is_none_or(|length| length % DAY == 0);
        let forgets_lengths = self.has_only_dates && all.iter().all(is_whole_days);
        let forgets_times = self.is_brief && all.iter().all(|run| run.user.is_none());
        for run in all {
            run.length = run.length.filter(|_| !forgets_lengths);
            run.time = run.time.filter(|_| !forgets_times);
        }
    }
}
