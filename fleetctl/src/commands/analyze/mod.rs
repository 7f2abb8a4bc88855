//! `fleetctl analyze`: judges the outcomes of past jobs, from tables or from the store.

mod import;
mod readings;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use fleet_diagnosis::classify_failure;
use fleet_logs::Signatures;
use fleet_outcomes::{OutcomeReader, Reading};
use fleet_proto::AnalyzeRequest;

use self::readings::Readings;
use crate::cli::{Connection, ReportOptions};
use crate::client::{Need, Session, replies};
use crate::output::report_writer::ReportWriter;

/// What `fleetctl analyze` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// Tables of job outcomes: CSV, TSV, JSON or the output of `sacct --parsable2`. `-` is
    /// standard input [default: the outcomes in the store]
    files: Vec<PathBuf>,
    /// Only add the tables to the store. A run that is already there is not added again
    #[arg(long, requires = "files", conflicts_with = "output")]
    import: bool,
    /// Columns to leave out
    #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
    ignore: Vec<String>,
    /// How dates such as 03/04/2026 are meant [default: as the files' other dates show]
    #[arg(long, value_name = "ORDER", requires = "files")]
    date_order: Option<DateOrder>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    report: ReportOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DateOrder {
    DayFirst,
    MonthFirst,
}

impl From<DateOrder> for fleet_outcomes::DateOrder {
    fn from(order: DateOrder) -> Self {
        match order {
            DateOrder::DayFirst => Self::DayFirst,
            DateOrder::MonthFirst => Self::MonthFirst,
        }
    }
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
    reader.set_date_order(arguments.date_order.map(Into::into));
    if arguments.date_order.is_none() && arguments.files.len() > 1 {
        // A pipe can be read only once.
        let paths = arguments.files.iter();
        let files = paths.filter(|path| !is_stdin(path) && path.is_file());
        reader.learn_date_order(files.filter_map(|path| File::open(path).ok()));
    }
    if arguments.import {
        reader.prepare_import();
    }
    let mut readings = Readings::default();
    for path in &arguments.files {
        let reading = read_table(&mut reader, path);
        let reading = reading.with_context(|| format!("cannot use {}", path.display()))?;
        readings.add(name_of(path), reading);
    }
    readings.note_what_was_not_ignored(&ignore);
    if arguments.import {
        let store = async |session: &mut Session| import::store(session, &mut reader).await;
        let imported = Session::with(&arguments.connection, Need::Store, store).await?;
        imported.print(&readings, arguments.report.answer_format())?;
        return Ok(ExitCode::SUCCESS);
    }
    let names: Vec<String> = arguments.files.iter().map(|path| name_of(path)).collect();
    let mut report = fleet_diagnosis::analyze(&names.join(", "), reader.into_table(), &[]);
    report.analysis.get_or_insert_default().tables = readings.tables;
    report.notes.extend(readings.notes);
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

fn read_table(reader: &mut OutcomeReader<'_>, path: &Path) -> Result<Reading> {
    if is_stdin(path) {
        reader.read(std::io::stdin().lock())
    } else {
        reader.read(File::open(path)?)
    }
}
