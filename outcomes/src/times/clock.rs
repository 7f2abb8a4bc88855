//! Tells how a column writes moments, and reads them.

use crate::cells::dates::{self, DateOrder};
use crate::cells::lengths::{self, DAY_MS, HOUR_MS, SECOND_MS};
use crate::cells::{self, is_digits};
use crate::sheet::Sheet;

/// What schedulers and pandas write for a time that has not come.
pub(super) const NO_TIME: [&str; 6] = ["Unknown", "None", "NaT", "INVALID", "unknown", "none"];

/// Unix times in seconds, from 1973 on. Those in finer units are each 1,000 times larger.
const UNIX_SECONDS: std::ops::Range<f64> = 1e8..1e11;
/// The days of the years 2000 to 2099, as a spreadsheet counts them.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 36_526.0..73_051.0;
/// The first of January 1970, as a spreadsheet counts.
const SPREADSHEET_1970: f64 = 25_569.0;
/// The end of the year 2199. A later time is a placeholder.
const LATEST_MS: u64 = 7_258_118_400_000;
/// Small numbers are not taken for times unless the largest is this long after the beginning.
const SHORTEST_RELATIVE_MS: u64 = HOUR_MS;

/// How a column writes moments.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation {
    Date,
    /// A time of day, whose date is in that column.
    TimeOfDay(usize),
    /// A Unix time, in units of so many milliseconds.
    Unix(f64),
    SpreadsheetDays,
    /// The time since the table's own beginning, in units of so many milliseconds.
    Relative(f64),
}

/// A column of moments.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub(super) column: usize,
    pub(super) notation: Notation,
    decimal_comma: bool,
}

impl Clock {
    /// Tells how a column writes moments. `None` if it holds something else.
    pub(super) fn of(sheet: &Sheet, column: usize, date_column: Option<usize>) -> Option<Self> {
        let mut sample = sheet.sample(column);
        sample.retain(|cell| !NO_TIME.contains(cell));
        let decimal_comma = cells::has_decimal_comma(&sample);
        let most = |count: usize| count * 2 > sample.len();
        let count = |test: fn(&str) -> bool| sample.iter().filter(|cell| test(cell)).count();
        let notation = if most(count(is_date)) {
            Notation::Date
        } else if most(count(dates::is_time_of_day)) {
            Notation::TimeOfDay(date_column?)
        } else {
            let number = |cell: &&str| cells::number(cell, decimal_comma);
            let numbers: Vec<_> = sample.iter().filter_map(number).collect();
            if !most(numbers.len()) {
                return None;
            }
            notation_of_numbers(&sheet.names[column], numbers)?
        };
        Some(Self {
            column,
            notation,
            decimal_comma,
        })
    }

    /// The column that holds the dates, if they are written as dates.
    pub(super) fn date_column(self) -> Option<usize> {
        match self.notation {
            Notation::Date => Some(self.column),
            Notation::TimeOfDay(column) => Some(column),
            _ => None,
        }
    }

    /// A row's moment, which is 0 if it has none. `None` if its cell cannot be read.
    pub(super) fn read(self, sheet: &Sheet, row: usize, order: DateOrder) -> Option<u64> {
        let text = cells::known(sheet.cell(row, self.column));
        if text.is_empty() || NO_TIME.contains(&text) {
            return Some(0);
        }
        let number = || cells::number(text, self.decimal_comma);
        let ms = match self.notation {
            Notation::Date => dates::read(text, order)?,
            Notation::TimeOfDay(date) => {
                dates::read(&format!("{} {text}", sheet.cell(row, date)), order)?
            }
            Notation::Unix(unit_ms) => (number()? * unit_ms).round() as u64,
            Notation::SpreadsheetDays => {
                let seconds = (number()? - SPREADSHEET_1970) * (DAY_MS / SECOND_MS) as f64;
                (seconds.round() as u64).saturating_mul(SECOND_MS)
            }
            // The table's very beginning must not look like a time that is not known.
            Notation::Relative(unit_ms) => ((number()? * unit_ms).round() as u64).max(1),
        };
        (ms < LATEST_MS).then_some(ms)
    }
}

pub(super) fn is_date(text: &str) -> bool {
    // Of plain numbers, only the likes of 20260302 are dates.
    if is_digits(text) && !(text.len() == "20260302".len() && text.starts_with("20")) {
        return false;
    }
    let orders = [DateOrder::DayFirst, DateOrder::MonthFirst];
    orders
        .iter()
        .any(|&order| dates::read(text, order).is_some())
}

/// What the numbers in a column of moments count, going by their size and the column's name.
fn notation_of_numbers(name: &str, mut numbers: Vec<f64>) -> Option<Notation> {
    numbers.retain(|&number| number > 0.0);
    numbers.sort_by(f64::total_cmp);
    let median = *numbers.get(numbers.len() / 2)?;
    for per_second in [1.0, 1e3, 1e6, 1e9] {
        if UNIX_SECONDS.contains(&(median / per_second)) {
            return Some(Notation::Unix(SECOND_MS as f64 / per_second));
        }
    }
    let (subject, unit_ms) = lengths::split_unit(name);
    let are_days = numbers.iter().all(|day| SPREADSHEET_DAYS.contains(day));
    match (subject, unit_ms) {
        (_, None) if are_days => Some(Notation::SpreadsheetDays),
        ("day", _) => Some(Notation::Relative(DAY_MS as f64)),
        // A small number under these is more likely a length, a flag or a day of the month.
        ("time" | "date" | "started" | "ended" | "finished" | "stop", _) => None,
        _ => {
            let unit_ms = unit_ms.unwrap_or(SECOND_MS) as f64;
            // `end_epoch` may count a training's epochs, and `end` its steps.
            let is_long = numbers.last()? * unit_ms >= SHORTEST_RELATIVE_MS as f64;
            (is_long && !name.ends_with("_epoch")).then_some(Notation::Relative(unit_ms))
        }
    }
}
