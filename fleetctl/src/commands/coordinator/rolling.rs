//! The flags of the coordinator's policy for rolling tests.

use std::time::Duration;

use anyhow::Result;
use fleet_proto::{BurnInSpec, RollingPolicy};

use crate::cli::parse;
use crate::config::suite::Suite;
use crate::config::suite_network::{self, Devices};
use crate::exit::WrongUsage;

/// Which suite the coordinator runs by itself, how often, and when.
#[derive(clap::Args)]
#[command(next_help_heading = "Rolling tests")]
pub struct RollingFlags {
    /// Test idle nodes with this suite again and again, giving way to jobs. It is a built-in suite
    /// or a TOML file
    #[arg(long, env = "FLEETCTL_ROLLING", value_name = "SUITE")]
    rolling: Option<String>,
    /// How often each node is due
    #[arg(
        long,
        env = "FLEETCTL_ROLLING_EVERY",
        default_value = "7d",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    rolling_every: Duration,
    /// How many nodes are tested at once
    #[arg(
        long,
        env = "FLEETCTL_ROLLING_PARALLEL",
        default_value = "1",
        value_name = "NODES"
    )]
    rolling_parallel: u32,
    /// Test only in these hours, such as 22:00-06:00. A time zone may follow after a space, such as
    /// Europe/Paris [default: all day]
    #[arg(long, env = "FLEETCTL_ROLLING_HOURS", value_name = "HOURS")]
    rolling_hours: Option<String>,
    /// The nodes that take part: `all`, a hostlist, or labels such as rack=r1
    #[arg(
        long,
        env = "FLEETCTL_ROLLING_NODES",
        default_value = "all",
        value_parser = parse::selection,
        value_name = "SELECTION"
    )]
    rolling_nodes: String,
    /// How long to test each device [default: the suite's]
    #[arg(
        long,
        env = "FLEETCTL_ROLLING_DURATION",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    rolling_duration: Option<Duration>,
    /// What to test on each node: gpu, host or both [default: the suite's]
    #[arg(
        long,
        env = "FLEETCTL_ROLLING_DEVICES",
        value_enum,
        value_delimiter = ',',
        ignore_case = true,
        hide_possible_values = true,
        value_name = "DEVICES"
    )]
    rolling_devices: Vec<Devices>,
    /// Once a node has been due for this long, keep new jobs off it, wait for its jobs to end, and
    /// test it without giving way [default: never]
    #[arg(
        long,
        env = "FLEETCTL_ROLLING_INSIST",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    rolling_insist: Option<Duration>,
}

impl RollingFlags {
    /// The policy, if a suite is named. The coordinator has yet to check it.
    pub fn policy(&self) -> Result<Option<RollingPolicy>> {
        let Some(name) = self.rolling.as_deref().filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let suite = Suite::find(name).map_err(|why| WrongUsage(format!("--rolling: {why:#}")))?;
        let mut burn_in = BurnInSpec {
            nodes: self.rolling_nodes.clone(),
            ..suite.spec
        };
        if let Some(duration) = self.rolling_duration {
            burn_in.duration_ms = parse::milliseconds(duration);
        }
        if !self.rolling_devices.is_empty() {
            suite_network::choose_devices(&mut burn_in, &self.rolling_devices, &suite.network);
        }
        Ok(Some(RollingPolicy {
            burn_in: Some(burn_in),
            every_ms: parse::milliseconds(self.rolling_every),
            parallel: self.rolling_parallel,
            hours: self.rolling_hours.clone().unwrap_or_default(),
            insist_after_ms: self.rolling_insist.map(parse::milliseconds),
        }))
    }
}
