//! Gives a table to the engine, as `fleetctl analyze` does.

use anyhow::{Context, Result};
use fleet_diagnosis::{OutcomeTable, Report, classify_failure};
use fleet_logs::Signatures;
use fleet_outcomes::OutcomeReader;

pub fn parse(text: &str, signatures: &Signatures) -> Result<OutcomeTable> {
    let mut reader = OutcomeReader::new(signatures, &[], classify_failure);
    reader.read(text.as_bytes())?;
    Ok(reader.into_table())
}

pub fn judge(table: OutcomeTable) -> Report {
    fleet_diagnosis::analyze("", table, &[])
}

pub fn analyze(text: &str, signatures: &Signatures) -> Result<Report> {
    parse(text, signatures).map(judge)
}

/// The index of the column with this heading.
pub fn column(header: &csv::StringRecord, heading: &str) -> Result<usize> {
    let index = header.iter().position(|cell| cell == heading);
    index.with_context(|| format!("the table has no column {heading}"))
}
