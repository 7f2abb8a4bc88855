//! `fleetctl watch`: follows a run that is already going, and prints its report.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::cli::{Connection, ReportOptions, parse};
use crate::client::{Need, Session, follow, remote};
use crate::output::report_writer::ReportWriter;

/// How long a configured coordinator gets to answer. A standby takes over from a frozen one in 15 s,
/// and systemd restarts one in 10 s.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// What `fleetctl watch` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// A run's number, or `latest` for the newest run
    #[arg(default_value = "latest", value_parser = parse::run_id)]
    run: u64,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    report: ReportOptions,
}

/// Waits for the run's end, and exits with the status of its cause.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let writer = ReportWriter::open(&arguments.report)?;
    if arguments.connection.has_coordinator() {
        remote::wait_for(&arguments.connection.remote, START_TIMEOUT).await?;
    }
    Session::with(&arguments.connection, Need::Store, async |session| {
        follow::watch(session, arguments.run, writer).await
    })
    .await
}
