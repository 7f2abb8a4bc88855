//! Parsers for the kinds of value that several flags take. Each error says what to give instead.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use fleet_proto::{Selection, ids};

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

/// Reads a rate such as `500mbit`, `2.5G` or `10 Gbit/s`, and gives it in Mbit/s.
pub fn mbit_per_s(text: &str) -> Result<u64> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    // A capital B means bytes, and must not pass for bits.
    let is_of_bytes = unit.contains('B') && !unit.to_lowercase().contains("bit");
    let scale = match unit.to_lowercase().trim_end_matches("/s") {
        "m" | "mb" | "mbit" | "mbps" if !is_of_bytes => 1.0,
        "g" | "gb" | "gbit" | "gbps" if !is_of_bytes => 1000.0,
        _ => bail!("give bits a second with their unit, such as 500mbit or 10gbit"),
    };
    match number.trim().parse::<f64>().map(|number| number * scale) {
        Ok(rate @ 1.0..=1e9) => Ok(rate.round() as u64),
        _ => bail!("give a rate of at least 1mbit, such as 500mbit or 10gbit"),
    }
}

/// Checks the name of a port, which may end in `*`.
pub fn port_name(text: &str) -> Result<String> {
    let name = text.trim();
    if name != "*" && !ids::is_port_name(name.strip_suffix('*').unwrap_or(name)) {
        bail!("give the kernel's name of a port, such as eth1 or mlx5_0. It may end in *");
    }
    Ok(name.into())
}

#[cfg(test)]
mod tests {
    use super::mbit_per_s;

    #[test]
    fn a_rate_is_of_bits_and_needs_its_unit() {
        for text in [
            "2500mbit",
            "2.5G",
            "2.5 Gbit/s",
            "2.5Gb/s",
            "2500 Mbps",
            "2.5GBIT",
        ] {
            assert_eq!(mbit_per_s(text).unwrap(), 2500, "{text}");
        }
        for text in [
            "", "2500", "0mbit", "-1g", "2.5GB/s", "1 MBps", "fast", "1e99g",
        ] {
            assert!(mbit_per_s(text).is_err(), "{text}");
        }
    }
}
