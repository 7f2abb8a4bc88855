//! The arguments that say how a report is shown, and those of the verbs that work on reports.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use clap::{Args, ValueEnum};

use super::{Client, Connection, Format, duration, milliseconds, run_id, selection};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum View {
    Text,
    Json,
    #[value(alias = "ndjson")]
    Jsonl,
    Html,
    Csv,
    #[value(alias = "md")]
    Markdown,
    #[value(alias = "xml")]
    Junit,
    Hostlist,
    #[value(alias = "prom")]
    Prometheus,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Views {
    /// What standard output holds
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: View,
    /// Also write a file, in the format that its extension names. Repeat it for more
    #[arg(long, short, value_name = "[FORMAT=]FILE")]
    pub output: Vec<PathBuf>,
}

impl Views {
    /// For an answer that is no report.
    pub fn plain(&self) -> Format {
        if matches!(self.format, View::Json | View::Jsonl) {
            Format::Json
        } else {
            Format::Text
        }
    }
}

#[derive(Args)]
pub struct Report {
    /// A run's number, or `latest` for the newest
    #[arg(default_value = "latest", value_parser = run_id)]
    pub run: u64,
    /// One row for each card, across all runs and retests
    #[arg(long, conflicts_with = "run")]
    pub latest: bool,
    /// With --latest, only these: a hostlist or labels
    #[arg(long, requires = "latest", value_parser = selection, value_name = "SELECTION")]
    pub nodes: Option<String>,
    /// Show a report that was saved as JSON
    #[arg(long, conflicts_with_all = ["run", "latest"], value_name = "FILE")]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub client: Connection,
    #[command(flatten)]
    pub views: Views,
}

#[derive(Args)]
pub struct Diff {
    /// A run's number
    #[arg(value_parser = run_id)]
    pub before: u64,
    /// Another, or `latest`
    #[arg(default_value = "latest", value_parser = run_id)]
    pub after: u64,
    /// A device has slowed if it has lost more than this
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..100), value_name = "PERCENT")]
    pub slower_by: u8,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Ack {
    /// A finding's id, a device such as n02/gpu1, a UUID, or a node
    pub what: String,
    /// Only its finding with this code
    pub code: Option<String>,
    /// Why, for whoever reads the report
    #[arg(long, required_unless_present = "undo")]
    pub reason: Option<String>,
    /// The end of a day in UTC, such as 2030-01-31, or a time from now, such as 14d
    #[arg(long, required_unless_present = "undo", value_parser = end, value_name = "DATE")]
    pub until: Option<u64>,
    /// End the silence now
    #[arg(long, conflicts_with_all = ["reason", "until"])]
    pub undo: bool,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Bundle {
    /// A UUID or its start, a serial, or an id such as n01/gpu0
    #[arg(value_name = "DEVICE")]
    pub card: String,
    /// The run to take the evidence from [default: that of its gravest open finding]
    #[arg(long, value_parser = run_id)]
    pub run: Option<u64>,
    /// What nvidia-bug-report.sh wrote on the card's node
    #[arg(long, value_name = "FILE")]
    pub bug_report: Option<PathBuf>,
    /// A new file [default: fleetctl-SERIAL.tar.gz]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Do not ask for a missing --bug-report
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub client: Client,
}

fn end(text: &str) -> Result<u64, String> {
    let time = humantime::parse_rfc3339_weak(text)
        .or_else(|_| humantime::parse_rfc3339(&format!("{text}T23:59:59Z")));
    let from_now =
        || Some(fleet_platform::unix_ms().saturating_add(milliseconds(duration(text).ok()?)));
    let date = time
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        .map(milliseconds);
    date.or_else(from_now)
        .ok_or("give a date as YYYY-MM-DD, or a time from now, such as 14d".into())
}
