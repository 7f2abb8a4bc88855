//! Reads dates with their times of day. One that names no zone is taken to be in UTC.

use jiff::civil::{Date, Time};
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

use super::is_digits;
use crate::columns::is_among;

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const SHORTEST_MONTH_NAME: usize = "jan".len();
const YEAR_DIGITS: usize = "2026".len();
/// A year of two digits is counted from this one.
const CENTURY: i16 = 2000;
/// No date is longer, however it is written.
const LONGEST_DATE_BYTES: usize = 80;

/// Which comes first in a date such as `03/04/2026`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DateOrder {
    /// It is the third of April.
    DayFirst,
    /// It is the fourth of March.
    MonthFirst,
}

/// The milliseconds since 1970 of a date, with or without a time of day and a zone.
pub(crate) fn read(text: &str, order: DateOrder) -> Option<u64> {
    if text.len() > LONGEST_DATE_BYTES {
        return None;
    }
    let written = Written::iso(text).or_else(|| Written::freely(text, order))?;
    let civil = written.date.to_datetime(written.time);
    let moment = written.offset.to_timestamp(civil).ok()?;
    moment.as_millisecond().try_into().ok()
}

/// Whether the text starts as `03/04/2026` does, so that its [`DateOrder`] matters.
pub(crate) fn needs_order(text: &str) -> bool {
    let mut parts = text.split(['/', '.', '-']);
    let mut is_short_number = || {
        let part = parts.next().unwrap_or("").trim();
        is_digits(part) && part.len() <= 2
    };
    is_short_number() && is_short_number() && parts.next().is_some()
}

/// Whether the text is a time of day with no date.
pub(crate) fn is_time_of_day(text: &str) -> bool {
    text.split_once(':')
        .is_some_and(|(hour, _)| is_digits(hour) && hour.len() <= 2)
}

/// The parts of a moment, as it was written.
struct Written {
    date: Date,
    time: Time,
    offset: Offset,
}

impl Written {
    fn iso(text: &str) -> Option<Self> {
        let pieces = Pieces::parse(text).ok()?;
        Some(Self {
            date: pieces.date(),
            time: pieces.time().unwrap_or_default(),
            offset: pieces.to_numeric_offset().unwrap_or(Offset::UTC),
        })
    }

    /// Reads `3/2/26 2:36 PM`, `02.03.2026 14:36`, `Mon Mar 2 14:36:21 2026` and their like.
    fn freely(text: &str, order: DateOrder) -> Option<Self> {
        let mut text = text.to_lowercase();
        // The T of "2026/03/02T14:36" stands between two digits.
        let is_digit = |byte: &u8| byte.is_ascii_digit();
        let is_t = |three: &[u8]| is_digit(&three[0]) && three[1] == b't' && is_digit(&three[2]);
        if let Some(before) = text.as_bytes().windows(3).position(is_t) {
            text.replace_range(before + 1..before + 2, " ");
        }
        let mut date_parts = Vec::new();
        let mut clock = None;
        let mut after_clock = Vec::new();
        for word in text.split_whitespace() {
            if clock.is_none() && is_time_of_day(word) {
                let is_of_clock = |mark: char| mark.is_ascii_digit() || ":.,".contains(mark);
                let rest = word.trim_start_matches(is_of_clock);
                clock = word.strip_suffix(rest);
                after_clock.push(rest);
            } else if clock.is_some() && is_about_clock(word) {
                after_clock.push(word);
            } else {
                date_parts.extend(word.split(['/', '.', '-', ',']));
            }
        }
        let time = clock.map_or(Some(Time::midnight()), |clock| time(clock, &after_clock))?;
        let offset = after_clock.iter().find_map(|word| offset(word));
        Some(Self {
            date: date(&date_parts, order)?,
            time,
            offset: offset.unwrap_or(Offset::UTC),
        })
    }
}

/// Whether a word after the time of day is "pm" or an offset.
fn is_about_clock(word: &str) -> bool {
    is_among(word, "am pm a.m. p.m.") || offset(word).is_some()
}

/// Makes a date of three numbers, or of two and a month's name. Other words, such as the day of
/// the week, say nothing more.
fn date(parts: &[&str], order: DateOrder) -> Option<Date> {
    let numbers: Vec<_> = parts.iter().filter(|part| is_digits(part)).collect();
    let named_month = parts.iter().find_map(|part| month(part));
    let (year, month, day) = match (named_month, numbers.as_slice()) {
        (Some(month), [year, day]) if year.len() == YEAR_DIGITS => (year, month, day),
        (Some(month), [day, year]) => (year, month, day),
        (None, [year, month, day]) if year.len() == YEAR_DIGITS => (year, month.parse().ok()?, day),
        (None, [day, month, year]) if order == DateOrder::DayFirst => {
            (year, month.parse().ok()?, day)
        }
        (None, [month, day, year]) => (year, month.parse().ok()?, day),
        _ => return None,
    };
    let year = match year.len() {
        2 => CENTURY + year.parse::<i16>().ok()?,
        YEAR_DIGITS => year.parse().ok()?,
        _ => return None,
    };
    Date::new(year, month, day.parse().ok()?).ok()
}

fn month(word: &str) -> Option<i8> {
    let is_meant = |name: &&str| word.len() >= SHORTEST_MONTH_NAME && name.starts_with(word);
    let position = MONTHS.iter().position(is_meant)?;
    Some(position as i8 + 1)
}

fn time(clock: &str, words_after: &[&str]) -> Option<Time> {
    let (hour, rest) = clock.trim_end_matches(',').split_once(':')?;
    let mut hour: u8 = hour.parse().ok()?;
    let is_said = |words| words_after.iter().any(|word| is_among(word, words));
    if is_said("am a.m.") && hour == 12 {
        hour = 0;
    } else if is_said("pm p.m.") && hour < 12 {
        hour += 12;
    }
    format!("{hour:02}:{rest}").parse().ok()
}

/// Reads `+01:00`, `-0800` or `utc+1`.
fn offset(word: &str) -> Option<Offset> {
    let signed = word.trim_start_matches("utc").trim_start_matches("gmt");
    let digits = signed.strip_prefix(['+', '-'])?.replace(':', "");
    if !is_digits(&digits) || digits.len() > "0000".len() {
        return None;
    }
    let number: i32 = digits.parse().ok()?;
    let minutes = match digits.len() {
        ..=2 => number * 60,
        _ => number / 100 * 60 + number % 100,
    };
    let sign = if signed.starts_with('-') { -1 } else { 1 };
    Offset::from_seconds(sign * minutes * 60).ok()
}
