//! The values in a table's cells.

use std::borrow::Cow;

use fleet_proto::outcome::Result as RunResult;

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
const NOT_KNOWN: [&str; 7] = ["n/a", "[n/a]", "#n/a", "na", "nan", "null", "-"];

/// "Temp (C)" is `temp_c`.
pub fn column_name(text: &str) -> String {
    let lower = text.to_lowercase();
    lower
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("_")
}

/// A word, one of Slurm's states, or an exit code.
pub fn result(text: &str) -> Option<RunResult> {
    let word = text.split([' ', '+']).next().unwrap_or("");
    let named = RESULTS
        .iter()
        .find(|(_, words)| words.iter().any(|known| known.eq_ignore_ascii_case(word)));
    named.map(|it| it.0).or_else(|| {
        Some(if status(text)? == 0 {
            RunResult::Pass
        } else {
            RunResult::Fail
        })
    })
}

/// As a shell would give it. Slurm writes STATUS:SIGNAL, and Python a signal as a negative status.
pub fn status(text: &str) -> Option<i32> {
    let (status, signal) = text.split_once(':').unwrap_or((whole(text), "0"));
    Some(
        match (status.parse::<i32>().ok()?, signal.parse::<u8>().ok()?) {
            (_, signal @ 1..) => 128 + i32::from(signal),
            (status @ -64..0, _) => 128 - status,
            (status, _) => status,
        },
    )
}

pub fn known(text: &str) -> &str {
    if text.len() <= 5 && NOT_KNOWN.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        ""
    } else {
        text
    }
}

/// A spreadsheet may save 3 as 3.0.
pub fn whole(text: &str) -> &str {
    let is_zero_fraction = |(_, fraction): &(&str, &str)| {
        fraction.len() < 3 && fraction.bytes().all(|digit| digit == b'0')
    };
    text.split_once(['.', ','])
        .filter(is_zero_fraction)
        .map_or(text, |parts| parts.0)
}

/// To the nearest whole number. No memory size or temperature has three decimals, so those are thousands.
pub fn measure(text: &str) -> Option<Cow<'_, str>> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(text.into());
    }
    let figure = ["MiB", "MB", "°C", "℃", "C"]
        .iter()
        .find_map(|unit| text.strip_suffix(unit))
        .unwrap_or(text)
        .trim();
    let mut groups = figure.split(['.', ',', '\'', '’', ' ', '\u{a0}', '\u{202f}']);
    let first = groups.next()?.to_owned();
    let joined = groups.fold(first, |all, group| {
        if group.len() == 3 && !all.contains('.') {
            all + group
        } else {
            all + "." + group
        }
    });
    joined
        .parse::<f64>()
        .ok()
        .filter(|number| number.is_finite())
        .map(|number| number.round().to_string().into())
}
