//! Results go to stdout, and everything else to stderr. A reader that has gone away is no error.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use fleet_diagnosis::Report;
use fleet_proto::text::printable;
use fleet_report::Style;

use crate::cli::Format;

pub fn say(line: &str) {
    writeln!(io::stderr(), "{}", printable(line)).ok();
}

/// `json` is the same report. Returns the exit status of its cause.
pub fn report(report: &Report, json: &impl serde::Serialize, format: Format) -> Result<u8> {
    print(&match format {
        Format::Text => fleet_report::text(report, Style::of_stdout()),
        Format::Json => fleet_report::json(json)?,
    })?;
    Ok(report.cause.exit_status())
}

pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}
