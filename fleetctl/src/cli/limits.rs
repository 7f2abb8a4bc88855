//! The flags that limit how many nodes are under load at once.

use std::ops::Range;

use anyhow::{Result, bail};
use clap::Args;
use fleet_proto::{Limit, ids};

const VALID_KILOWATTS: Range<f64> = 0.001..1e9;

/// Limits by the number of nodes or by power, for the whole fleet or for each value of a label.
#[derive(Args)]
#[command(next_help_heading = "Limits on the nodes under load at once")]
pub struct Limits {
    /// The most nodes for each value of a label: rack=4 is four in each rack. Can be repeated
    #[arg(
        long,
        env = "FLEETCTL_MAX_PARALLEL_PER",
        value_delimiter = ',',
        value_parser = nodes_per_label,
        value_name = "LABEL=NODES"
    )]
    max_parallel_per: Vec<Limit>,
    /// The most power in all, in kW, counted as the sum of the GPUs' power limits
    #[arg(long, env = "FLEETCTL_MAX_KW", value_parser = power_in_all, value_name = "KW")]
    max_kw: Option<Limit>,
    /// The most power for each value of a label: rack=30 is 30 kW in each rack. Can be repeated
    #[arg(
        long,
        env = "FLEETCTL_MAX_KW_PER",
        value_delimiter = ',',
        value_parser = power_per_label,
        value_name = "LABEL=KW"
    )]
    max_kw_per: Vec<Limit>,
}

impl Limits {
    /// Every limit that was given.
    pub fn all(&self) -> Vec<Limit> {
        let mut limits = self.max_parallel_per.clone();
        limits.extend(self.max_kw.clone());
        limits.extend_from_slice(&self.max_kw_per);
        limits
    }
}

/// Reads kilowatts, with or without their unit.
fn power_in_all(text: &str) -> Result<Limit> {
    let lower_case = text.to_lowercase();
    match lower_case.trim_end_matches("kw").trim().parse::<f64>() {
        Ok(kilowatts) if VALID_KILOWATTS.contains(&kilowatts) => Ok(Limit {
            watts: (1000.0 * kilowatts).round() as u64,
            ..Limit::default()
        }),
        _ => bail!("give kilowatts, such as 30 or 7.5"),
    }
}

fn power_per_label(text: &str) -> Result<Limit> {
    let (label, kilowatts) = ids::parse_label(text)?;
    Ok(Limit {
        label,
        ..power_in_all(&kilowatts)?
    })
}

fn nodes_per_label(text: &str) -> Result<Limit> {
    let (label, count) = ids::parse_label(text)?;
    match count.parse() {
        Ok(nodes @ 1..) => Ok(Limit {
            label,
            nodes,
            ..Limit::default()
        }),
        _ => bail!("give a label and a number of nodes, such as rack=4"),
    }
}
