//! The hours of the day in which rolling tests may run.

use std::fmt;
use std::str::FromStr;

use fleet_proto::text::shorten;
use jiff::Timestamp;
use jiff::tz::TimeZone;

const MINUTE_MS: u64 = 60_000;
const MINUTES_IN_A_DAY: u64 = 24 * 60;
const DAY_MS: u64 = MINUTES_IN_A_DAY * MINUTE_MS;
/// How many characters of an unknown zone's name an error repeats.
const LONGEST_ZONE: usize = 60;

/// A stretch of each day by the clock on the wall. It may go past midnight.
#[derive(Clone, Debug)]
pub struct Hours {
    /// Both are minutes after midnight.
    start: u64,
    end: u64,
    zone: TimeZone,
}

impl FromStr for Hours {
    type Err = String;

    /// Reads `22:00-06:00` or `22-6`. A time zone may follow, and is otherwise this machine's.
    fn from_str(text: &str) -> Result<Self, String> {
        let (times, zone) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let minutes = |(start, end)| minute_of_day(start).zip(minute_of_day(end));
        let Some((start, end)) = times.split_once(['-', '–']).and_then(minutes) else {
            return Err(
                "give two times on the 24-hour clock, such as 22:00-06:00, and \
                        perhaps a time zone, such as Europe/Paris"
                    .into(),
            );
        };
        if start == end {
            return Err("it starts as it ends. For all day, leave it out".into());
        }
        Ok(Self {
            start,
            end,
            zone: time_zone(zone.trim())?,
        })
    }
}

fn minute_of_day(text: &str) -> Option<u64> {
    let text = text.trim();
    let (hours, minutes) = text.split_once(':').unwrap_or((text, "0"));
    match (hours.parse().ok()?, minutes.parse().ok()?) {
        (24, 0) => Some(0),
        (hours @ 0..24, minutes @ 0..60) => Some(60 * hours + minutes),
        _ => None,
    }
}

fn time_zone(name: &str) -> Result<TimeZone, String> {
    if name.is_empty() {
        // A container often has no zone of its own.
        return Ok(TimeZone::try_system().unwrap_or(TimeZone::UTC));
    }
    TimeZone::get(name).map_err(|_| {
        let name = shorten(name, LONGEST_ZONE);
        format!("{name:?} is no time zone. Give one such as UTC or Europe/Paris")
    })
}

impl Hours {
    /// How long it lasts.
    pub fn length_ms(&self) -> u64 {
        (self.end + MINUTES_IN_A_DAY - self.start) % MINUTES_IN_A_DAY * MINUTE_MS
    }

    /// How much of it is left at that time. Outside it, that is 0.
    pub fn left_ms(&self, now_ms: u64) -> u64 {
        let Ok(now) = Timestamp::from_millisecond(now_ms as i64) else {
            return 0;
        };
        let offset_ms = 1000 * i64::from(self.zone.to_offset(now).seconds());
        let on_the_wall_ms = now_ms.saturating_add_signed(offset_ms) % DAY_MS;
        let since_start_ms = (on_the_wall_ms + DAY_MS - self.start * MINUTE_MS) % DAY_MS;
        self.length_ms().saturating_sub(since_start_ms)
    }
}

impl fmt::Display for Hours {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let clock = |minute: u64| format!("{:02}:{:02}", minute / 60, minute % 60);
        let zone = self.zone.iana_name().unwrap_or("local time");
        write!(out, "{}-{} {zone}", clock(self.start), clock(self.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minutes_left(hours: &str, at: &str) -> u64 {
        let now_ms = at.parse::<Timestamp>().unwrap().as_millisecond() as u64;
        hours.parse::<Hours>().unwrap().left_ms(now_ms) / MINUTE_MS
    }

    #[test]
    fn a_night_goes_past_midnight() {
        for written in ["22:00-06:00 UTC", "22-6 utc", " 22:00 – 06:00  UTC "] {
            assert_eq!(minutes_left(written, "2026-03-01T21:59:00Z"), 0);
            assert_eq!(minutes_left(written, "2026-03-01T22:00:00Z"), 480);
            assert_eq!(minutes_left(written, "2026-03-02T05:30:00Z"), 30);
            assert_eq!(minutes_left(written, "2026-03-02T06:00:00Z"), 0);
        }
        assert_eq!(minutes_left("18-24 UTC", "2026-03-01T23:00:00Z"), 60);
    }

    #[test]
    fn the_hours_follow_summer_time() {
        let night = "22-6 Europe/Paris";
        assert_eq!(minutes_left(night, "2026-01-15T04:00:00Z"), 60);
        assert_eq!(minutes_left(night, "2026-07-15T04:00:00Z"), 0);
    }

    #[test]
    fn what_is_no_stretch_of_a_day_is_refused() {
        for written in [
            "",
            "22",
            "22-22",
            "0-24",
            "25-3",
            "1:60-3",
            "10pm-6am",
            "22-6 Mars",
            "1-2-3",
        ] {
            assert!(written.parse::<Hours>().is_err(), "{written}");
        }
    }

    #[test]
    fn any_hours_are_read_back_and_are_open_for_their_length() {
        let mut dice = fastrand::Rng::with_seed(17);
        for _ in 0..50 {
            let start = dice.u64(..MINUTES_IN_A_DAY);
            let length = dice.u64(1..MINUTES_IN_A_DAY);
            let written = Hours {
                start,
                end: (start + length) % MINUTES_IN_A_DAY,
                zone: TimeZone::UTC,
            };
            let hours: Hours = written.to_string().parse().unwrap();
            let is_open = |minute: &u64| hours.left_ms(minute * MINUTE_MS) > 0;
            let open_minutes = (0..MINUTES_IN_A_DAY).filter(is_open).count();
            assert_eq!(open_minutes as u64, length, "{written}");
        }
    }
}
