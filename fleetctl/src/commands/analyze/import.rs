//! `fleetctl analyze --import`: adds the runs of tables to the store, each of them once.

use std::collections::HashSet;

use anyhow::{Result, bail};
use fleet_outcomes::OutcomeReader;
use fleet_proto::text::{count, printable};
use fleet_proto::{ListUntimedOutcomesRequest, Outcome, RetireOutcomesRequest};
use prost::Message;
use serde_json::json;
use tonic::Code;

use super::readings::Readings;
use crate::cli::Format;
use crate::client::{Session, replies};
use crate::output;

/// The size of one batch of outcomes. The store takes no agent's results meanwhile.
const BATCH_BYTES: usize = 256 << 10;
/// How many outcomes are retired at a time, for the same reason.
const BATCH_IDS: usize = 1000;

/// What an import did.
#[derive(Default)]
pub(super) struct Imported {
    /// The runs in the files.
    runs: u64,
    /// Those whose ids were new to the store.
    inserted: u64,
    /// The copies without times that they took the place of.
    replaced: u64,
}

/// Stores the reader's runs, in place of any copies of them that have no times.
pub(super) async fn store(
    session: &mut Session,
    reader: &mut OutcomeReader<'_>,
) -> Result<Imported> {
    let mut copies = untimed_copies(session, reader).await?;
    let mut imported = Imported::default();
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for outcome in reader.identified() {
        // A run that has no times is its own copy.
        copies.remove(&outcome.id);
        let bytes = outcome.encoded_len();
        if !batch.is_empty() && batch_bytes + bytes > BATCH_BYTES {
            imported.inserted += session.add_outcomes(std::mem::take(&mut batch)).await?;
            batch_bytes = 0;
        }
        batch.push(outcome);
        batch_bytes += bytes;
        imported.runs += 1;
    }
    if !batch.is_empty() {
        imported.inserted += session.add_outcomes(batch).await?;
    }
    // The copies go last, so that an import which is cut short loses nothing.
    let copies: Vec<_> = copies.into_iter().collect();
    for ids in copies.chunks(BATCH_IDS) {
        let request = RetireOutcomesRequest { ids: ids.into() };
        let reply = session.client.retire_outcomes(request).await?;
        imported.replaced += reply.into_inner().retired;
    }
    Ok(imported)
}

/// The ids of the stored outcomes that are the reader's runs without their times.
async fn untimed_copies(
    session: &mut Session,
    reader: &mut OutcomeReader<'_>,
) -> Result<HashSet<String>> {
    let request = ListUntimedOutcomesRequest {};
    match session.client.list_untimed_outcomes(request).await {
        Ok(reply) => {
            let stored = replies::collect(reply).await?;
            Ok(reader.untimed().copies_in(&stored).into_iter().collect())
        }
        Err(status) if status.code() == Code::Unimplemented => {
            let untimed_ids: HashSet<_> = reader.untimed().ids().into_iter().collect();
            let is_as_before = |outcome: Outcome| untimed_ids.contains(&outcome.id);
            if !reader.identified().all(is_as_before) {
                bail!(
                    "the coordinator is too old to store these runs whole, or to tell whether it \
                     has them. Upgrade it, and import them again. Nothing was stored"
                );
            }
            Ok(HashSet::new())
        }
        Err(status) => Err(status.into()),
    }
}

impl Imported {
    /// Says how many runs were new, and which rows gave none.
    pub(super) fn print(&self, readings: &Readings, format: Format) -> Result<()> {
        let added = self.inserted.saturating_sub(self.replaced);
        let mut lines = vec![format!(
            "Stored {}; {} had been stored before. `fleetctl analyze` looks at them all.",
            count(added, "run"),
            self.runs.saturating_sub(added)
        )];
        if self.replaced > 0 {
            lines.push(format!(
                "Replaced {} that an earlier import had stored without times.",
                count(self.replaced, "run")
            ));
        }
        let mut skipped_rows = 0;
        for table in &readings.tables {
            for skipped in &table.skipped {
                skipped_rows += skipped.rows;
                lines.push(format!(
                    "{}: skipped {}, first at line {}: {}.",
                    table.name,
                    count(skipped.rows, "row"),
                    skipped.first_line,
                    skipped.reason
                ));
            }
        }
        lines.extend(readings.notes.iter().cloned());
        let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
        let json = json!({
            "runs": self.runs,
            "added": added,
            "replaced": self.replaced,
            "skipped": skipped_rows,
            "tables": readings.tables,
            "notes": readings.notes,
        });
        output::answer(format, &text, &json)
    }
}
