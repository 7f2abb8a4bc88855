//! `fleetctl watch`: follows a run that is already going, and prints its report.

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Connection, ReportOptions, parse};
use crate::client::{Need, Session, follow};
use crate::output::report_writer::ReportWriter;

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
    Session::with(&arguments.connection, Need::Store, async |session| {
        follow::watch(session, arguments.run, writer).await
    })
    .await
}
