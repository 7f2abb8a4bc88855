//! The SQL that adds to cards' histories. `reading` finds them again.

mod reading;
#[cfg(test)]
mod tests;

use fleet_diagnosis::{MeasuredCard, baseline_id};
use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, Run};
use sqlx::query_scalar;

use super::writer::{Value, encoded, searchable, text};
use super::{Result, Store, Writer};

/// A later time is stored as this one, so that the sum in [`ADD_UNLESS_REPEATED`] cannot overflow.
const LATEST_MS: u64 = i64::MAX as u64 / 2;

// Both statements take $1 uuid, $2 kind, $3 device, $4 at_ms, $5 run_id, $6 said, $7 event and
// $8 number.

/// Adds a sighting, unless the card's last sighting and the slot's last are one and say the same.
/// A card that has been taken out (kind 7) and put back is seen anew.
const ADD_IF_MOVED: &str = "
    INSERT INTO card_events SELECT $8, $1, $2, $3, $4, $5, $6, $7
    WHERE NOT EXISTS (
        SELECT 1 FROM card_events WHERE uuid = $1 AND device = $3 AND said = $6
        AND number = (SELECT MAX(number) FROM card_events WHERE uuid = $1 AND kind = $2)
        AND number = (SELECT MAX(number) FROM card_events WHERE device = $3 AND kind = $2)
        AND number > (SELECT COALESCE(MAX(number), 0) FROM card_events WHERE uuid = $1 AND kind = 7))";

/// Adds an event, unless the same is on record within a minute of it. An agent that restarts reads
/// its kernel's log again, and works out each line's time a little differently.
const ADD_UNLESS_REPEATED: &str = "
    INSERT INTO card_events SELECT $8, $1, $2, $3, $4, $5, $6, $7
    WHERE NOT EXISTS (
        SELECT 1 FROM card_events WHERE uuid = $1 AND kind = $2 AND run_id = $5 AND said = $6
        AND at_ms BETWEEN $4 - 60000 AND $4 + 60000)";

/// How many rows are built at a time, so that those of a large run are never all in memory.
const ROWS_AT_A_TIME: usize = 1024;

impl Writer {
    /// Adds to cards' histories, leaving out what is on record already.
    pub(crate) async fn add_card_events(&mut self, events: &[CardEvent]) -> Result<()> {
        let first_number = self.next_number("card_events", "number").await?;
        for (number, event) in (first_number..).zip(events) {
            let statement = match event.kind() {
                Kind::Seen => ADD_IF_MOVED,
                _ => ADD_UNLESS_REPEATED,
            };
            let [number, uuid, kind, device, at_ms, run, said, event] = row(number, event);
            let values = [uuid, kind, device, at_ms, run, said, event, number];
            self.execute(statement, values).await?;
        }
        Ok(())
    }

    /// Whether the card has an event of that kind from that run.
    async fn has_event(&mut self, uuid: &str, kind: Kind, run: u64) -> Result<bool> {
        let statement =
            "SELECT COUNT(*) FROM card_events WHERE uuid = $1 AND kind = $2 AND run_id = $3";
        let count = query_scalar::<_, i64>(statement)
            .bind(searchable(uuid))
            .bind(kind as i64)
            .bind(run as i64);
        Ok(count.fetch_one(self.connection()?).await? > 0)
    }

    /// Adds a row for each item, with no check for repeats.
    async fn add_rows<T>(
        &mut self,
        items: &[T],
        row: impl Fn(i64, &T) -> [Value; 8],
    ) -> Result<()> {
        let mut numbers = self.next_number("card_events", "number").await?..;
        for chunk in items.chunks(ROWS_AT_A_TIME) {
            let numbered = chunk.iter().zip(&mut numbers);
            let rows = numbered.map(|(item, number)| row(number, item)).collect();
            self.insert("card_events", rows, "").await?;
        }
        Ok(())
    }
}

/// The columns of an event, in the table's order.
fn row(number: i64, event: &CardEvent) -> [Value; 8] {
    [
        number.into(),
        text(&event.uuid),
        i64::from(event.kind).into(),
        text(&event.device),
        event.unix_ms.min(LATEST_MS).into(),
        event.run.into(),
        text(&event.text),
        encoded(event),
    ]
}

/// The columns of a measurement. `said` holds the id of its baseline, and the event repeats no column.
fn measured_row(number: i64, card: &MeasuredCard, run: &Run) -> [Value; 8] {
    let baseline = card.measurement.baseline.as_ref();
    let id = baseline.map(|baseline| baseline_id(baseline.conditions));
    let event = CardEvent {
        kind: Kind::Measured.into(),
        measurement: Some(card.measurement.clone().into()),
        ..CardEvent::default()
    };
    [
        number.into(),
        text(&card.uuid),
        i64::from(event.kind).into(),
        text(&card.device),
        run.ended_unix_ms.unwrap_or(0).min(LATEST_MS).into(),
        run.id.into(),
        text(&id.unwrap_or_default()),
        encoded(&event),
    ]
}

impl Store {
    /// Adds to cards' histories, leaving out what is on record already.
    pub async fn add_card_events(&self, events: &[CardEvent]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let mut writer = self.write().await?;
        writer.add_card_events(events).await?;
        writer.commit().await
    }

    /// Adds the verdicts and the figures of a run that has ended.
    ///
    /// After a crash a run may end twice. Its rows go in all together, so one shows that all are there.
    pub async fn add_results_of_run(
        &self,
        run: &Run,
        verdicts: &[CardEvent],
        measured: &[MeasuredCard],
    ) -> Result<()> {
        let mut writer = self.write().await?;
        if let Some(first) = verdicts.first()
            && !writer.has_event(&first.uuid, first.kind(), run.id).await?
        {
            writer.add_rows(verdicts, row).await?;
        }
        if let Some(first) = measured.first()
            && !writer
                .has_event(&first.uuid, Kind::Measured, run.id)
                .await?
        {
            let row = |number, card: &MeasuredCard| measured_row(number, card, run);
            writer.add_rows(measured, row).await?;
        }
        writer.commit().await
    }
}
