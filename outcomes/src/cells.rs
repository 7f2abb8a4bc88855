//! Reads the values in a table's cells, in the many ways that people and programs write them.

use std::borrow::Cow;

use fleet_proto::outcome::Result as RunResult;

/// The words for each way in which a run can end, Slurm's states among them.
const RESULTS: [(RunResult, &[&str]); 4] = [
    (
        RunResult::Pass,
        &[
            "pass",
            "passed",
            "ok",
            "success",
            "succeeded",
            "completed",
            "complete",
        ],
    ),
    (
        RunResult::Fail,
        &[
            "fail",
            "failed",
            "failure",
            "error",
            "crash",
            "crashed",
            "hang",
            "node_fail",
            "boot_fail",
        ],
    ),
    (
        RunResult::OutOfMemory,
        &["out_of_memory", "oom", "oomkilled"],
    ),
    (
        RunResult::NoEvidence,
        &[
            "cancelled",
            "canceled",
            "timeout",
            "deadline",
            "preempted",
            "pending",
            "running",
            "requeued",
            "resizing",
            "revoked",
            "suspended",
            "skipped",
        ],
    ),
];
/// The ways to write that a value is missing.
const NOT_KNOWN: [&str; 7] = ["n/a", "[n/a]", "#n/a", "na", "nan", "null", "-"];
const LONGEST_NOT_KNOWN: usize = "[n/a]".len();
/// A shell gives the status of a process that a signal ended as this plus the signal's number.
const SIGNAL_STATUS_BASE: i32 = 128;
const MAX_SIGNAL: i32 = 64;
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

/// How a run ended, from a word, one of Slurm's states, or an exit code.
pub(crate) fn result(text: &str) -> Option<RunResult> {
    // Slurm writes "CANCELLED by 501", and cuts that to "CANCELLED+".
    let word = text.split([' ', '+']).next().unwrap_or("");
    for (result, words) in RESULTS {
        if words.iter().any(|known| known.eq_ignore_ascii_case(word)) {
            return Some(result);
        }
    }
    match status(text)? {
        0 => Some(RunResult::Pass),
        _ => Some(RunResult::Fail),
    }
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

/// A card's index, from "3", "gpu3" or "cuda:3". Anything else, such as a PCI address, is kept.
pub(crate) fn gpu_index(text: &str) -> &str {
    let before_digits = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let digits = &text[before_digits.len()..];
    if digits.is_empty() || text.contains('.') {
        text
    } else {
        digits
    }
}

/// Whether the text is a card's UUID, and not a name such as "GPU-3".
pub(crate) fn is_uuid(text: &str) -> bool {
    text.len() > "GPU-12345678".len() && text.starts_with("GPU-")
}
