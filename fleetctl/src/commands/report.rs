//! `fleetctl report`: prints the report of a run, the state of the fleet, or a saved report.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::Report;
use fleet_proto::SignOffRequest;

use crate::cli::{Connection, ReportOptions, parse};
use crate::client::replies::Document;
use crate::client::{Need, Session, follow, nearby};
use crate::config::suite::Suite;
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
    /// With --fleet, exit with 14 unless every device has passed at least this suite since its last
    /// fault: a built-in suite or a file
    #[arg(long, requires = "fleet", value_name = "SUITE")]
    require: Option<String>,
    /// With --fleet, exit with 14 unless every device has passed this recently, such as 30d
    #[arg(long, requires = "fleet", value_parser = parse::duration, value_name = "AGE")]
    max_age: Option<Duration>,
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
    let sign_off = sign_off_request(&arguments)?;
    Session::with(&arguments.connection, Need::Store, async |session| {
        if !arguments.fleet {
            return follow::write_report(session, arguments.run, writer).await;
        }
        let state = match sign_off {
            Some(request) => session.sign_off(request).await?,
            None => session.fleet_state(selection(&arguments)).await?,
        };
        writer.write(&state.parsed, &state.json)
    })
    .await
}

fn selection(arguments: &Arguments) -> &str {
    arguments.nodes.as_deref().unwrap_or("all")
}

/// What `--require` and `--max-age` ask for, if either is given.
fn sign_off_request(arguments: &Arguments) -> Result<Option<SignOffRequest>> {
    if arguments.require.is_none() && arguments.max_age.is_none() {
        return Ok(None);
    }
    let suite = arguments.require.as_deref().map(Suite::find).transpose()?;
    Ok(Some(SignOffRequest {
        nodes: selection(arguments).into(),
        suite: suite.map(|suite| suite.spec),
        suite_argument: arguments.require.clone().unwrap_or_default(),
        max_age_ms: arguments.max_age.map(parse::milliseconds),
    }))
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
