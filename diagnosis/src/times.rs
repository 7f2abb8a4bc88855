//! Writes the times of an analysis for a person.
//!
//! A table may count its times from a beginning that it does not give. The report has those as
//! times in 1970 and after, and they are shown as "day 12", which is what the table said.

use std::time::{Duration, UNIX_EPOCH};

use fleet_proto::text::count;

/// In seconds.
pub const MINUTE: u64 = 60;
/// In seconds.
pub const HOUR: u64 = 60 * MINUTE;
/// In seconds.
pub const DAY: u64 = 24 * HOUR;

/// The start of 1990. No GPU ran a job before then, so an earlier time is not a date.
const FIRST_DATE: u64 = 631_152_000;
/// The last second of the year 9999, after which RFC 3339 has no dates.
pub const LAST_DATE: u64 = 253_402_300_799;

/// The seconds since 1970 of a time in the report. `None` if it is no time.
pub fn parse(text: &str) -> Option<u64> {
    let time = humantime::parse_rfc3339(text).ok()?;
    Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// Whether a time counts from its table's own beginning.
pub fn is_relative(time: u64) -> bool {
    time < FIRST_DATE
}

/// "2026-03-02", or "day 12".
pub fn day(time: u64) -> String {
    if is_relative(time) {
        return format!("day {}", time / DAY);
    }
    let time = UNIX_EPOCH + Duration::from_secs(time.min(LAST_DATE));
    let mut text = humantime::format_rfc3339_seconds(time).to_string();
    text.truncate("2026-03-02".len());
    text
}

/// "07:31".
pub fn time_of_day(time: u64) -> String {
    format!("{:02}:{:02}", time % DAY / HOUR, time % HOUR / MINUTE)
}

/// "2026-03-02 07:31", "day 12 07:31", or "day 12" where the table may have had only whole days.
pub fn moment(time: u64) -> String {
    if is_relative(time) && time.is_multiple_of(DAY) {
        day(time)
    } else {
        format!("{} {}", day(time), time_of_day(time))
    }
}

/// What follows a time to give its zone: " UTC", or nothing if it is not a date.
pub fn zone(time: u64) -> &'static str {
    if is_relative(time) { "" } else { " UTC" }
}

/// A time of the report, with its zone. Text that is no time is given as it is.
pub fn readable(text: &str) -> String {
    match parse(text) {
        Some(time) => moment(time) + zone(time),
        None => text.to_owned(),
    }
}

/// A length of time in the largest unit that divides it: "12 hours", "1 day".
pub fn length(seconds: u64) -> String {
    let units = [(DAY, "day"), (HOUR, "hour"), (MINUTE, "minute")];
    let mut units = units.into_iter();
    match units.find(|&(unit, _)| seconds.is_multiple_of(unit)) {
        Some((unit, name)) => count(seconds / unit, name),
        None => count(seconds, "second"),
    }
}

#[cfg(test)]
mod tests {
    use super::readable;

    #[test]
    fn a_time_is_a_date_or_a_day_of_its_table() {
        for (given, shown) in [
            ("2026-03-02T07:31:40Z", "2026-03-02 07:31 UTC"),
            ("9999-12-31T23:59:59Z", "9999-12-31 23:59 UTC"),
            ("1970-01-01T00:00:00Z", "day 0"),
            ("1970-01-13T07:31:00Z", "day 12 07:31"),
            ("1971-01-01T00:00:00Z", "day 365"),
            ("2026-03-02T07:31:4é", "2026-03-02T07:31:4é"),
        ] {
            assert_eq!(readable(given), shown);
        }
    }
}
