//! Tables of job outcomes, as people and schedulers save them. Internal to fleetctl.

mod cells;
mod columns;
mod formats;
mod rows;

use std::io::{BufReader, Read};

use anyhow::{Context, Result};
use fleet_diagnosis::OutcomeTable;
use fleet_logs::Signatures;
use fleet_proto::Outcome;
use prost::Message;
use sha2::{Digest, Sha256};

pub use self::cells::column_name;
use self::rows::Rows;

const BUFFER_BYTES: usize = 256 << 10;

pub struct Outcomes<'a>(Rows<'a>);

impl<'a> Outcomes<'a> {
    /// The signatures tell what kind of failure each error is. `ignored` columns are not read.
    pub fn new(signatures: &'a Signatures, ignored: &'a [String]) -> Self {
        Self(Rows::new(signatures, ignored))
    }

    /// Adds the runs of one file: CSV, TSV, JSON lines or sacct's, plain or compressed.
    pub fn read(&mut self, raw: impl Read) -> Result<()> {
        let text = fleet_logs::text_of(Box::new(raw))?
            .context("it is not text; save a spreadsheet as CSV")?;
        self.0.next_file();
        formats::read(
            BufReader::with_capacity(BUFFER_BYTES, formats::ShortLines::new(text)),
            &mut self.0,
        )
    }

    pub fn into_sheet(mut self) -> OutcomeTable {
        std::mem::take(self.0.sheet())
    }

    /// Each with an id that follows from its name and its content, so that the same run has the same id in any file.
    /// Runs that are alike and have no name are numbered.
    pub fn identified(&mut self) -> impl Iterator<Item = Outcome> {
        let names = self.0.run_names();
        let mut repeats = foldhash::HashMap::<_, u64>::default();
        self.0.sheet().outcomes().map(move |(run, mut outcome)| {
            outcome.cards.sort_by_key(Message::encode_to_vec);
            // The result is left out, as a later version may class the same error better.
            let content = Outcome {
                result: outcome.result.min(2),
                ..outcome.clone()
            }
            .encode_to_vec();
            let digest = Sha256::new()
                .chain_update(content)
                .chain_update(names.get(&run).map_or("", |name| name))
                .finalize();
            let hex: String = digest[..16]
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect();
            let repeat = repeats
                .entry(hex.clone())
                .and_modify(|count| *count += 1)
                .or_default();
            Outcome {
                id: format!("table/{hex}/{repeat}"),
                ..outcome
            }
        })
    }
}
