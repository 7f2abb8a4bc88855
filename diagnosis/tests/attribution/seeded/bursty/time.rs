//! The simulation's clock, which counts seconds from the start of the table.

use std::ops::Range;

pub type Seconds = u64;
/// The time from one moment to another.
pub type Period = Range<Seconds>;

pub const MINUTE: Seconds = 60;
pub const HOUR: Seconds = 60 * MINUTE;
pub const DAY: Seconds = 24 * HOUR;
/// When the table was saved.
pub const END: Seconds = 42 * DAY;
/// The table starts on Monday 2 March 2026, at midnight in UTC.
const START_UNIX_SECONDS: Seconds = 1_772_409_600;
const ISO_LENGTH: usize = "2026-03-02T00:00:00".len();

/// A moment as sacct writes it, without a zone.
pub fn iso_time(moment: Seconds) -> String {
    let mut text = fleet_diagnosis::timestamp((START_UNIX_SECONDS + moment) * 1000);
    text.truncate(ISO_LENGTH);
    text
}
