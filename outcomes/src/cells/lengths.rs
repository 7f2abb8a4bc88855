//! Reads how long a run took.

use jiff::{Span, SpanRelativeTo};

use super::{is_digits, number};
use crate::columns::is_among;

pub(crate) const SECOND_MS: u64 = 1000;
pub(crate) const MINUTE_MS: u64 = 60 * SECOND_MS;
pub(crate) const HOUR_MS: u64 = 60 * MINUTE_MS;
pub(crate) const DAY_MS: u64 = 24 * HOUR_MS;
/// No run is longer. A larger figure is a scheduler's way to say "unlimited".
const LONGEST_MS: f64 = (10 * 365 * DAY_MS) as f64;

/// The words for each unit in a heading.
const UNITS: [(u64, &str); 5] = [
    (1, "ms msec millis milliseconds"),
    (SECOND_MS, "s sec secs second seconds"),
    (MINUTE_MS, "m min mins minute minutes"),
    (HOUR_MS, "h hr hrs hour hours"),
    (DAY_MS, "d days"),
];

/// Splits a heading such as `elapsed_min` into its subject and the milliseconds of its unit.
pub(crate) fn split_unit(name: &str) -> (&str, Option<u64>) {
    let (subject, last_word) = name.rsplit_once('_').unwrap_or(("", name));
    let unit = UNITS.iter().find(|(_, words)| is_among(last_word, words));
    match unit {
        Some(&(unit_ms, _)) => (subject.trim_end_matches("_in"), Some(unit_ms)),
        None => (name, None),
    }
}

/// How a column writes lengths of time.
#[derive(Clone, Copy)]
pub(crate) struct LengthStyle {
    /// The unit of a plain number.
    pub(crate) unit_ms: u64,
    pub(crate) decimal_comma: bool,
}

impl LengthStyle {
    /// The milliseconds in a number, in Slurm's `[D-]HH:MM:SS`, in `1h30m` or in `PT90M`.
    pub(crate) fn read(self, text: &str) -> Option<u64> {
        let ms = if text.contains(':') {
            with_colons(text)?
        } else if let Some(units) = number(text, self.decimal_comma) {
            units * self.unit_ms as f64
        } else {
            let span: Span = text.parse().ok()?;
            let length = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
            length.as_millis_f64()
        };
        (0.0..LONGEST_MS).contains(&ms).then(|| ms.round() as u64)
    }
}

/// Reads `MM:SS`, `HH:MM:SS`, Slurm's `D-HH:MM:SS`, or Python's `1 day, 2:03:04`.
fn with_colons(text: &str) -> Option<f64> {
    let (days, clock) = match text.rsplit_once(['-', ' ']) {
        Some((days, clock)) => (days.trim_end_matches([' ', 'd', 'a', 'y', 's', ',']), clock),
        None => ("0", text),
    };
    if !is_digits(days) {
        return None;
    }
    let mut ms = days.parse::<f64>().ok()? * DAY_MS as f64;
    let mut units = [SECOND_MS, MINUTE_MS, HOUR_MS].into_iter();
    for part in clock.rsplit(':') {
        ms += number(part, part.contains(','))? * units.next()? as f64;
    }
    Some(ms)
}
