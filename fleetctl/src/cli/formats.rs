//! The flags that choose the format of the output.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

/// The format of an answer that is not a report, such as a list of nodes.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// The format of a report. Its name, or an alias, is also the extension of a file in that format.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ReportFormat {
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
    Ocp,
}

impl ReportFormat {
    /// Whether it is JSON or JSON lines.
    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::Jsonl | Self::Ocp)
    }
}

/// Where a report goes, and in which formats.
#[derive(Args, Clone)]
#[command(next_help_heading = "Output")]
pub struct ReportOptions {
    /// The format of the report on standard output
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: ReportFormat,
    /// Also write the report to a file, in the format that its extension names. Can be repeated
    #[arg(long, short, value_name = "[FORMAT=]FILE")]
    pub output: Vec<PathBuf>,
}

impl ReportOptions {
    /// The format to use when the verb gives something other than a report, as a dry run does.
    pub fn answer_format(&self) -> Format {
        if self.format.is_json() {
            Format::Json
        } else {
            Format::Text
        }
    }
}
