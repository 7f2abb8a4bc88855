//! Parsers for the kinds of value that several flags take. Each error says what to give instead.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use fleet_proto::Selection;

/// The number by which the API knows the newest run.
const NEWEST_RUN: u64 = 0;

/// Checks a selection of nodes: `all`, a hostlist or labels. The API takes it as text.
pub fn selection(text: &str) -> Result<String> {
    text.parse::<Selection>()?;
    Ok(text.into())
}

/// Checks a hostlist. The API takes it as text.
pub fn node_names(text: &str) -> Result<String> {
    let trimmed = text.trim();
    if trimmed.parse::<u32>().is_ok() {
        bail!("it takes names and not a count, such as gpu[1-{trimmed}]");
    }
    Selection::parse_names(text)?;
    Ok(text.into())
}

/// Reads a run's number, or `latest`.
pub fn run_id(text: &str) -> Result<u64> {
    if text == "latest" {
        return Ok(NEWEST_RUN);
    }
    match text.parse() {
        Ok(id @ 1..) => Ok(id),
        _ => bail!("give a number from `fleetctl runs`, or `latest`"),
    }
}

/// Reads a duration such as `90s` or `2h`.
pub fn duration(text: &str) -> Result<Duration> {
    // humantime would read "10M" as ten months.
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| anyhow!("give a number with its unit, such as 90s, 15m or 2h"))
}

/// Converts a duration to the API's milliseconds. One that is too long becomes the largest number.
pub fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
