//! `fleetctl schema`: prints the JSON Schema of the report.

use std::process::ExitCode;

use anyhow::Result;

use crate::output;

/// Prints the schema of this version.
pub fn run() -> Result<ExitCode> {
    output::print(fleet_report::json(&fleet_report::schema())?)?;
    Ok(ExitCode::SUCCESS)
}
