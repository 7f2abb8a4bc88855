//! The SQL of cards' histories.

use fleet_proto::CardEvent;
use fleet_proto::card_event::Kind;
use sqlx::query_scalar;

use super::writer::{encoded, text};
use super::{Result, Store};

/// A later time is stored as this one, so that the sum in [`ADD_UNLESS_REPEATED`] cannot overflow.
const LATEST_MS: u64 = i64::MAX as u64 / 2;

// Both statements take $1 uuid, $2 kind, $3 device, $4 at_ms, $5 run_id, $6 said, $7 event and
// $8 number.

/// Adds a sighting, unless the card's last sighting and the slot's last are one and say the same.
const ADD_IF_MOVED: &str = "
    INSERT INTO card_events SELECT $8, $1, $2, $3, $4, $5, $6, $7
    WHERE NOT EXISTS (
        SELECT 1 FROM card_events WHERE uuid = $1 AND device = $3 AND said = $6
        AND number = (SELECT MAX(number) FROM card_events WHERE uuid = $1 AND kind = $2)
        AND number = (SELECT MAX(number) FROM card_events WHERE device = $3 AND kind = $2))";

/// Adds an event, unless the same is on record within a minute of it. An agent that restarts reads
/// its kernel's log again, and works out each line's time a little differently.
const ADD_UNLESS_REPEATED: &str = "
    INSERT INTO card_events SELECT $8, $1, $2, $3, $4, $5, $6, $7
    WHERE NOT EXISTS (
        SELECT 1 FROM card_events WHERE uuid = $1 AND kind = $2 AND run_id = $5 AND said = $6
        AND at_ms BETWEEN $4 - 60000 AND $4 + 60000)";

impl Store {
    /// Adds to cards' histories, leaving out what is on record already.
    pub async fn add_card_events(&self, events: &[CardEvent]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let mut writer = self.write().await?;
        let first_number = writer.next_number("card_events", "number").await?;
        for (number, event) in (first_number..).zip(events) {
            let statement = match event.kind() {
                Kind::Seen => ADD_IF_MOVED,
                _ => ADD_UNLESS_REPEATED,
            };
            let values = [
                text(&event.uuid),
                i64::from(event.kind).into(),
                text(&event.device),
                event.unix_ms.min(LATEST_MS).into(),
                event.run.into(),
                text(&event.text),
                encoded(event),
                number.into(),
            ];
            writer.execute(statement, values).await?;
        }
        writer.commit().await
    }

    /// The events of all cards, oldest first.
    pub async fn card_events(&self) -> Result<Vec<CardEvent>> {
        self.messages(query_scalar(
            "SELECT event FROM card_events ORDER BY at_ms, number",
        ))
        .await
    }
}
