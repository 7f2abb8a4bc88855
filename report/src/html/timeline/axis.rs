//! The timeline's axis of time: where a moment falls on it, and where its ticks are.

use fleet_diagnosis::{Timeline, TimelineMark};

use crate::analysis::times::{self, DAY, HOUR, LAST_DATE, MINUTE};

/// More steps than these would each be narrower than a pixel. `analyze` gives about 120 at most.
const MOST_STEPS: usize = 1000;
const MOST_TICKS: u64 = 8;
/// The shortest of these is taken that gives at most [`MOST_TICKS`].
const TICK_INTERVALS: [u64; 15] = [
    MINUTE,
    5 * MINUTE,
    15 * MINUTE,
    30 * MINUTE,
    HOUR,
    3 * HOUR,
    6 * HOUR,
    12 * HOUR,
    DAY,
    2 * DAY,
    7 * DAY,
    14 * DAY,
    30 * DAY,
    60 * DAY,
    120 * DAY,
];

/// The time that a timeline covers. It is never empty. Times are in seconds since 1970.
pub(super) struct Axis {
    pub start: u64,
    pub end: u64,
    pub step_seconds: u64,
    pub steps: usize,
}

/// A labelled point on the axis.
pub(super) struct Tick {
    pub percent: f64,
    pub label: String,
}

/// The time from a fault's first failure to its last.
#[derive(Clone, Copy)]
pub(super) struct Period {
    pub began: u64,
    pub last_seen: u64,
}

impl Axis {
    /// `None` if the timeline is damaged, so that no step of it can be placed in time.
    pub fn of(timeline: &Timeline) -> Option<Self> {
        let start = times::parse(&timeline.start)?;
        let steps = timeline.rows.iter().map(|row| row.runs.len()).max()?;
        let length = timeline.step_seconds.checked_mul(steps as u64)?;
        let end = start.checked_add(length)?;
        (length > 0 && steps <= MOST_STEPS && end <= LAST_DATE).then_some(Self {
            start,
            end,
            step_seconds: timeline.step_seconds,
            steps,
        })
    }

    /// When that step starts.
    pub fn start_of(&self, step: usize) -> u64 {
        self.start + self.step_seconds * step as u64
    }

    /// How far along the axis a time is. One that is off the axis is put at its nearer end.
    pub fn percent(&self, time: u64) -> f64 {
        let elapsed = time.clamp(self.start, self.end) - self.start;
        100.0 * elapsed as f64 / (self.end - self.start) as f64
    }

    /// `None` if the mark's times cannot be read, are out of order, or lie wholly off the axis.
    pub fn period(&self, mark: &TimelineMark) -> Option<Period> {
        let began = times::parse(&mark.began)?;
        let last_seen = times::parse(&mark.last_seen)?;
        let is_on_axis = began <= self.end && last_seen >= self.start;
        (began <= last_seen && is_on_axis).then_some(Period { began, last_seen })
    }

    /// Ticks at round times. One at midnight is labelled with its day.
    pub fn ticks(&self) -> Vec<Tick> {
        let shortest = (self.end - self.start).div_ceil(MOST_TICKS);
        let mut intervals = TICK_INTERVALS.into_iter();
        let round_interval = intervals.find(|&interval| interval >= shortest);
        let interval = round_interval.unwrap_or(shortest.next_multiple_of(DAY));
        // "Day 60" is a round number, but no date is rounder than the next.
        let alignment = if times::is_relative(self.start) {
            interval
        } else {
            interval.min(DAY)
        };
        let mut ticks = Vec::new();
        let mut time = self.start.next_multiple_of(alignment);
        while time < self.end {
            let label = if time.is_multiple_of(DAY) {
                times::day(time)
            } else {
                times::time_of_day(time)
            };
            let percent = self.percent(time);
            ticks.push(Tick { percent, label });
            time += interval;
        }
        ticks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(start: &str, length: u64) -> String {
        let start = times::parse(start).unwrap();
        let axis = Axis {
            start,
            end: start + length,
            step_seconds: length,
            steps: 1,
        };
        let labels: Vec<_> = axis.ticks().into_iter().map(|tick| tick.label).collect();
        labels.join(", ")
    }

    #[test]
    fn ticks_fall_on_round_times() {
        assert_eq!(
            labels("2026-03-02T22:10:00Z", 5 * HOUR),
            "23:00, 2026-03-03, 01:00, 02:00, 03:00"
        );
        assert_eq!(
            labels("2026-03-02T00:00:00Z", 21 * DAY),
            "2026-03-02, 2026-03-09, 2026-03-16"
        );
        assert_eq!(
            labels("1970-01-04T00:00:00Z", 250 * DAY),
            "day 60, day 120, day 180, day 240"
        );
    }
}
