//! Reads the values in a table's cells, in the many ways that people and programs write them.

pub(crate) mod cards;
pub(crate) mod dates;
pub(crate) mod lengths;
pub(crate) mod nodes;
pub(crate) mod states;

use std::borrow::Cow;

use fleet_proto::text;

/// The ways to write that a value is missing.
const NOT_KNOWN: [&str; 7] = ["n/a", "[n/a]", "#n/a", "na", "nan", "null", "-"];
const LONGEST_NOT_KNOWN: usize = "[n/a]".len();
/// More ways to write that an id is missing.
const NO_ID: [&str; 5] = ["none", "unknown", "(null)", "undefined", "<na>"];
/// What nvidia-smi and spreadsheets write where they could not get a value.
const COMPLAINTS: [&str; 10] = [
    "[Unknown Error]",
    "[Not Supported]",
    "[GPU is lost]",
    "[GPU requires reset]",
    "[Insufficient Permissions]",
    "ERR!",
    "#VALUE!",
    "#REF!",
    "#NAME?",
    "#DIV/0!",
];
/// How much of a cell a message quotes.
const QUOTED_CHARS: usize = 60;
/// A shell gives the status of a process that a signal ended as this plus the signal's number.
const SIGNAL_STATUS_BASE: i32 = 128;
const MAX_SIGNAL: i32 = 64;
/// SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
const CRASH_SIGNALS: [i32; 5] = [4, 6, 7, 8, 11];
/// The units that may follow a memory size or a temperature.
const UNITS: [&str; 5] = ["MiB", "MB", "°C", "℃", "C"];
/// What stands between groups of digits, or before the decimals, in one country or another.
const DIGIT_SEPARATORS: [char; 7] = ['.', ',', '\'', '’', ' ', '\u{a0}', '\u{202f}'];
const DIGITS_IN_A_GROUP: usize = 3;

/// The one spelling of a column's heading: "Temp (C)" is `temp_c`.
pub fn column_name(text: &str) -> String {
    let lower = text.to_lowercase();
    let words: Vec<_> = lower
        .split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    words.join("_")
}

/// The start of a cell, made safe to put in a message.
pub(crate) fn quotable(cell: &str) -> String {
    text::printable(&text::shorten(cell, QUOTED_CHARS))
}

/// Whether the text is one or more digits, and nothing else.
pub(crate) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether a cell holds a tool's complaint in place of a value.
pub(crate) fn is_complaint(text: &str) -> bool {
    text.starts_with(['[', '#', 'E']) && COMPLAINTS.contains(&text)
}

/// An exit status as a shell would give it.
///
/// Slurm writes STATUS:SIGNAL, and Python writes a signal as a negative status.
pub(crate) fn status(text: &str) -> Option<i32> {
    let (status, signal) = text.split_once(':').unwrap_or((whole(text), "0"));
    let status: i32 = status.parse().ok()?;
    let signal: u8 = signal.parse().ok()?;
    if signal > 0 {
        Some(SIGNAL_STATUS_BASE + i32::from(signal))
    } else if (-MAX_SIGNAL..0).contains(&status) {
        Some(SIGNAL_STATUS_BASE - status)
    } else {
        Some(status)
    }
}

/// The text, or an empty one if it says that the value is missing.
pub(crate) fn known(text: &str) -> &str {
    let is_missing = text.len() <= LONGEST_NOT_KNOWN
        && NOT_KNOWN.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_missing { "" } else { text }
}

/// The same for an id. Under a label, a word such as `none` is a value like any other.
pub(crate) fn known_id(text: &str) -> &str {
    let is_missing = NO_ID.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_missing { "" } else { known(text) }
}

/// Whether a process with this exit status crashed by itself.
pub(crate) fn is_crash(status: i32) -> bool {
    CRASH_SIGNALS.contains(&status.saturating_sub(SIGNAL_STATUS_BASE))
}

/// A number without decimals that are zero, since a spreadsheet may save 3 as 3.0.
pub(crate) fn whole(text: &str) -> &str {
    if let Some((whole, fraction)) = text.split_once(['.', ','])
        && fraction.len() < DIGITS_IN_A_GROUP
        && fraction.bytes().all(|digit| digit == b'0')
    {
        return whole;
    }
    text
}

/// A memory size or a temperature, without its unit and to the nearest whole number.
pub(crate) fn measure(text: &str) -> Option<Cow<'_, str>> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(text.into());
    }
    let without_unit = UNITS.iter().find_map(|unit| text.strip_suffix(unit));
    let mut groups = without_unit.unwrap_or(text).trim().split(DIGIT_SEPARATORS);
    let mut figure = groups.next()?.to_owned();
    for group in groups {
        // No such measure has three decimals, so three digits are thousands.
        let is_thousands = group.len() == DIGITS_IN_A_GROUP && !figure.contains('.');
        if !is_thousands {
            figure.push('.');
        }
        figure.push_str(group);
    }
    let number: f64 = figure.parse().ok()?;
    number
        .is_finite()
        .then(|| number.round().to_string().into())
}

/// Whether the commas in these numbers stand before decimals, and not between thousands.
pub(crate) fn has_decimal_comma(numbers: &[&str]) -> bool {
    numbers.iter().any(|number| {
        number.rsplit_once(',').is_some_and(|(before, after)| {
            is_digits(after) && (after.len() != DIGITS_IN_A_GROUP || before.contains('.'))
        })
    })
}

/// A number that is not negative, with or without marks between its thousands.
pub(crate) fn number(text: &str, decimal_comma: bool) -> Option<f64> {
    if !text.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let decimal_mark = if decimal_comma { ',' } else { '.' };
    let is_group_mark = |mark: char| mark != decimal_mark && DIGIT_SEPARATORS.contains(&mark);
    let number: f64 = if decimal_comma || text.contains(is_group_mark) {
        let plain = text.replace(is_group_mark, "").replace(decimal_mark, ".");
        plain.parse().ok()?
    } else {
        text.parse().ok()?
    };
    number.is_finite().then_some(number)
}
