//! The flags that the two daemons, `agent` and `coordinator`, share.

use anyhow::Result;
use clap::{Args, ValueEnum};
use fleet_proto::Timings;
use tokio_util::sync::CancellationToken;

use super::formats::Format;
use crate::shutdown;

/// The variable of `--timings`. Embedded and temporary agents have no flags, and read it too.
pub const TIMINGS_VARIABLE: &str = "FLEETCTL_TIMINGS";

/// The least severe messages that a daemon logs.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
}

/// How a daemon logs, when it stops, and how long it waits for things.
#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct DaemonOptions {
    /// The format of the log on standard error. With `json`, each line is one object
    #[arg(
        long,
        env = "FLEETCTL_LOG_FORMAT",
        value_enum,
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: Format,
    /// The least severe messages to log
    #[arg(
        long,
        env = "FLEETCTL_LOG_LEVEL",
        value_enum,
        default_value = "info",
        ignore_case = true
    )]
    pub log_level: LogLevel,
    /// Stop when standard input closes, so that it ends with the program that started it
    #[arg(long)]
    until_stdin_closes: bool,
    /// Advanced: change deadlines, as in stall=1m,lease=45s. Give the coordinator and its agents
    /// the same heartbeat and silence
    /// [default: heartbeat=5s,silence=20s,lease=30s,stall=30s,nvml=45s]
    #[arg(long, env = TIMINGS_VARIABLE, value_name = "NAME=DURATION,...")]
    pub timings: Option<Timings>,
}

impl DaemonOptions {
    /// Returns a token that is cancelled when the daemon is to stop.
    pub fn stop_token(&self) -> Result<CancellationToken> {
        let stop = shutdown::on_interrupt()?;
        if self.until_stdin_closes {
            shutdown::also_when_stdin_closes(&stop)?;
        }
        Ok(stop)
    }
}
