//! `fleetctl report`: prints the report of a run, the state of the fleet, or a saved report.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::Report;

use crate::cli::{Connection, ReportOptions, parse};
use crate::client::replies::Document;
use crate::client::{Need, Session, follow, nearby};
use crate::output::report_writer::ReportWriter;

/// This is more than the report of 80,000 cards takes.
const MAX_SAVED_BYTES: u64 = 2 << 30;

/// What `fleetctl report` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The one run to report on: its number, or `latest` for the newest run
    #[arg(default_value = "latest", value_parser = parse::run_id)]
    run: u64,
    /// Report on the whole fleet and not on one run: each device's present state, from all runs and
    /// retests. --latest is this flag's older name, and differs from the run `latest`
    #[arg(long, visible_alias = "latest", conflicts_with = "run")]
    fleet: bool,
    /// With --fleet, show only these nodes: a hostlist or labels
    #[arg(long, requires = "fleet", value_parser = parse::selection, value_name = "SELECTION")]
    nodes: Option<String>,
    /// Show a report that was saved as JSON
    #[arg(long, conflicts_with_all = ["run", "fleet"], value_name = "FILE")]
    from: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    report: ReportOptions,
}

/// Prints the report, and exits with the status of its cause.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    if arguments.fleet {
        nearby::refuse_lone_store(&arguments.connection)?;
    }
    let writer = ReportWriter::open(&arguments.report)?;
    if let Some(path) = &arguments.from {
        let saved = read_saved(path).with_context(|| format!("cannot use {}", path.display()))?;
        return writer.write(&saved.parsed, &saved.json);
    }
    Session::with(&arguments.connection, Need::Store, async |session| {
        if !arguments.fleet {
            return follow::write_report(session, arguments.run, writer).await;
        }
        let selection = arguments.nodes.as_deref().unwrap_or("all");
        let state = session.fleet_state(selection).await?;
        writer.write(&state.parsed, &state.json)
    })
    .await
}

/// Reads a report that was saved as JSON, compressed or not.
fn read_saved(path: &Path) -> Result<Document<Report>> {
    let file = File::open(path)?;
    ensure!(
        file.metadata()?.len() <= MAX_SAVED_BYTES,
        "it is larger than 2 GiB"
    );
    let text = fleet_logs::text_of(Box::new(file))?.context("it is not text")?;
    let mut json = Vec::new();
    text.take(MAX_SAVED_BYTES).read_to_end(&mut json)?;
    let saved = Document::<Report>::parse(json).context("it is no report from --format json")?;
    ensure!(
        saved.parsed.schema <= fleet_diagnosis::SCHEMA,
        "a newer fleetctl wrote it: upgrade this one"
    );
    Ok(saved)
}
