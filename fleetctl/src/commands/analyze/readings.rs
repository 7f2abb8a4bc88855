//! Puts what the reader says of each file into the terms of the report.

use fleet_diagnosis::{SkippedRows, TableReading};
use fleet_outcomes::{Reading, Skipped};

/// How the files were read.
#[derive(Default)]
pub(super) struct Readings {
    pub(super) tables: Vec<TableReading>,
    /// What was ambiguous in them, and which cells could not be read.
    pub(super) notes: Vec<String>,
}

impl Readings {
    pub(super) fn add(&mut self, name: String, reading: Reading) {
        let as_note = |remark| format!("{name}: {remark}.");
        self.notes.extend(reading.remarks.iter().map(as_note));
        let as_reported = |skipped: Skipped| SkippedRows {
            reason: skipped.reason,
            rows: skipped.rows,
            first_line: skipped.first_line,
        };
        self.tables.push(TableReading {
            name,
            roles: reading.roles,
            factors: reading.factors,
            unused: reading.unused,
            skipped: reading.skipped.into_iter().map(as_reported).collect(),
        });
    }
}
