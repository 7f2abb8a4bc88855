//! Puts what the reader says of each file into the terms of the report.

use std::collections::BTreeSet;

use fleet_diagnosis::{SkippedRows, TableReading};
use fleet_outcomes::{Reading, Skipped, column_name};

/// `--ignore` knows these factors by name, whichever column they come from.
const NAMES_OF_FACTORS: [&str; 3] = ["user", "model", "gpus"];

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

    /// Names each column of `--ignore` that is in no file, or that is always needed.
    pub(super) fn note_what_was_not_ignored(&mut self, ignored: &[String]) {
        let unused = self.tables.iter().flat_map(|table| &table.unused);
        let left_out: BTreeSet<String> = unused.map(|heading| column_name(heading)).collect();
        for name in ignored {
            if !left_out.contains(name) && !NAMES_OF_FACTORS.contains(&name.as_str()) {
                self.notes.push(format!(
                    "--ignore {name} had no effect: no file has a factor, a user or a time of that \
                     name."
                ));
            }
        }
    }
}
