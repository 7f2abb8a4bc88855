//! What `fleetctl record` takes on the command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::cli::{Connection, ReportOptions, parse};

const SHORTEST_STALL: Duration = Duration::from_secs(1);

/// The flags of `fleetctl record`, and the job.
#[derive(clap::Args)]
pub struct Arguments {
    /// The job's name in what `analyze` shows [default: its program and script]
    #[arg(long)]
    pub name: Option<String>,
    /// When the job has printed nothing for this long, look at its processes and report. The job
    /// is left running
    #[arg(long, value_parser = stall, value_name = "DURATION")]
    pub stall: Option<Duration>,
    /// After that report, end the job, unless its processes are still getting on
    #[arg(long, requires = "stall")]
    pub end_on_stall: bool,
    /// Where recordings are kept. Under srun, give a folder that the nodes share
    /// [default: ~/.local/state/fleetctl/recordings]
    #[arg(long, env = "FLEETCTL_RECORD_DIR", value_name = "DIR")]
    pub record_dir: Option<PathBuf>,
    #[command(flatten)]
    pub connection: Connection,
    #[command(flatten)]
    pub report: ReportOptions,
    /// The job to run, with its arguments
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

fn stall(text: &str) -> Result<Duration> {
    let duration = parse::duration(text)?;
    ensure!(duration >= SHORTEST_STALL, "give at least 1s");
    Ok(duration)
}
