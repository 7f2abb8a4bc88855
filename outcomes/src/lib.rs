//! Reads tables of job outcomes, as people and schedulers save them. Internal to fleetctl.
//!
//! It reads what a table says, and judges nothing. What kind of failure an error message or an
//! exit status shows is for `diagnosis` to say, through the [`Classify`] that the caller passes in.

mod cells;
mod columns;
mod formats;
mod line_ends;
mod rows;

use std::io::{BufReader, Read};

use anyhow::{Context, Result};
use fleet_logs::Signatures;
use fleet_proto::Outcome;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::outcome_table::{FailureSign, OutcomeTable};
use prost::Message;
use sha2::{Digest, Sha256};

pub use self::cells::column_name;
use self::columns::Columns;
use self::line_ends::ShortLines;
use self::rows::Rows;

const BUFFER_BYTES: usize = 256 << 10;
/// How much of a run's SHA-256 digest its id holds.
const ID_DIGEST_BYTES: usize = 16;

/// Tells what kind of failure a failed run had.
pub type Classify = fn(FailureSign) -> RunResult;

/// Gathers the runs of any number of tables.
pub struct OutcomeReader<'a> {
    rows: Rows<'a>,
}

impl<'a> OutcomeReader<'a> {
    /// Starts with no runs. Error messages are read with `signatures` and given to `classify`.
    /// The `ignored` columns, named as by [`column_name`], are not read.
    pub fn new(signatures: &'a Signatures, ignored: &'a [String], classify: Classify) -> Self {
        Self {
            rows: Rows::new(signatures, ignored, classify),
        }
    }

    /// Adds the runs of one file: CSV, TSV, JSON lines or sacct's, plain or compressed.
    pub fn read(&mut self, raw: impl Read) -> Result<()> {
        let text = fleet_logs::text_of(Box::new(raw))?
            .context("it is not text; save a spreadsheet as CSV")?;
        let lines = BufReader::with_capacity(BUFFER_BYTES, ShortLines::new(text));
        self.rows.next_file();
        formats::read(lines, &mut self.rows)
    }

    /// Adds the runs of a table that is already split into cells, as if it were a file.
    pub fn add_rows(&mut self, columns: &[&str], rows: &[Vec<String>]) -> Result<()> {
        self.rows.next_file();
        self.rows.header(Columns::new(columns))?;
        for row in rows {
            self.rows.untrimmed_row(row)?;
        }
        Ok(())
    }

    /// All runs that were read.
    pub fn into_table(mut self) -> OutcomeTable {
        std::mem::take(self.rows.finished_table())
    }

    /// All runs that were read, each with an id that follows from its name and its content.
    ///
    /// So the same run has the same id in any file. Runs that are alike and have no name are
    /// numbered.
    pub fn identified(&mut self) -> impl Iterator<Item = Outcome> {
        let names = self.rows.run_names();
        let mut times_seen = foldhash::HashMap::<String, u64>::default();
        let outcomes = self.rows.finished_table().outcomes();
        outcomes.map(move |(run, mut outcome)| {
            outcome.cards.sort_by_key(Message::encode_to_vec);
            let name = names.get(&run).map_or("", |name| name);
            let digest = digest(&outcome, name);
            let seen = times_seen.entry(digest.clone()).or_default();
            outcome.id = format!("table/{digest}/{seen}");
            *seen += 1;
            outcome
        })
    }
}

fn digest(outcome: &Outcome, run_name: &str) -> String {
    // Every kind of failure counts as one, since a later version may class an error better.
    let content = Outcome {
        result: outcome.result().min(RunResult::Fail).into(),
        ..outcome.clone()
    };
    let digest = Sha256::new()
        .chain_update(content.encode_to_vec())
        .chain_update(run_name)
        .finalize();
    let bytes = digest[..ID_DIGEST_BYTES].iter();
    bytes.map(|byte| format!("{byte:02x}")).collect()
}
