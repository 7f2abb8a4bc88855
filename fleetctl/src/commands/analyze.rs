//! `fleetctl analyze`: judges the outcomes of past jobs, from tables or from the store.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use fleet_diagnosis::classify_failure;
use fleet_logs::Signatures;
use fleet_outcomes::OutcomeReader;
use fleet_proto::text::count;
use fleet_proto::{AnalyzeRequest, Outcome};
use prost::Message;
use serde_json::json;

use crate::cli::{Connection, Format, ReportOptions};
use crate::client::{Need, Session, replies};
use crate::output;
use crate::output::report_writer::ReportWriter;

/// The size of one batch of imported outcomes. The store takes no agent's results meanwhile.
const BATCH_BYTES: usize = 256 << 10;

/// What `fleetctl analyze` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// Tables of job outcomes: CSV, TSV, JSON lines or the output of `sacct --parsable2`. `-` is
    /// standard input [default: the outcomes in the store]
    files: Vec<PathBuf>,
    /// Only add the tables to the store. A run that is already there is not added again
    #[arg(long, requires = "files", conflicts_with = "output")]
    import: bool,
    /// Columns to leave out
    #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
    ignore: Vec<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    report: ReportOptions,
}

/// Judges or imports the outcomes. A report exits with the status of its cause.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let writer = ReportWriter::open(&arguments.report)?;
    let ignore: Vec<String> = arguments
        .ignore
        .iter()
        .map(|name| fleet_outcomes::column_name(name))
        .collect();
    if arguments.files.is_empty() {
        return Session::with(&arguments.connection, Need::Store, async |session| {
            let reply = session.client.analyze(AnalyzeRequest { ignore }).await?;
            let report = replies::document(reply).await?;
            writer.write(&report.parsed, &report.json)
        })
        .await;
    }

    let signatures = Signatures::new(Vec::new())?;
    let mut reader = OutcomeReader::new(&signatures, &ignore, classify_failure);
    for path in &arguments.files {
        read_table(&mut reader, path).with_context(|| format!("cannot use {}", path.display()))?;
    }
    if arguments.import {
        return Session::with(&arguments.connection, Need::Store, async |session| {
            import(
                session,
                reader.identified(),
                arguments.report.answer_format(),
            )
            .await
        })
        .await;
    }
    let names: Vec<String> = arguments.files.iter().map(|path| name_of(path)).collect();
    let report = fleet_diagnosis::analyze(&names.join(", "), reader.into_table(), &[]);
    writer.write(&report, &report)
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn name_of(path: &Path) -> String {
    if is_stdin(path) {
        "standard input".into()
    } else {
        path.display().to_string()
    }
}

fn read_table(reader: &mut OutcomeReader<'_>, path: &Path) -> Result<()> {
    if is_stdin(path) {
        reader.read(std::io::stdin().lock())
    } else {
        reader.read(File::open(path)?)
    }
}

/// Stores the outcomes in batches, and says how many of them were new.
async fn import(
    session: &mut Session,
    outcomes: impl Iterator<Item = Outcome>,
    format: Format,
) -> Result<ExitCode> {
    let mut runs: u64 = 0;
    let mut added = 0;
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for outcome in outcomes {
        let bytes = outcome.encoded_len();
        if !batch.is_empty() && batch_bytes + bytes > BATCH_BYTES {
            added += session.add_outcomes(std::mem::take(&mut batch)).await?;
            batch_bytes = 0;
        }
        batch.push(outcome);
        batch_bytes += bytes;
        runs += 1;
    }
    if !batch.is_empty() {
        added += session.add_outcomes(batch).await?;
    }
    let text = format!(
        "Stored {}; {} had been stored before. `fleetctl analyze` looks at them all.\n",
        count(added, "run"),
        runs.saturating_sub(added)
    );
    output::answer(format, &text, &json!({"runs": runs, "added": added}))?;
    Ok(ExitCode::SUCCESS)
}
