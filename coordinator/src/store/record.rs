//! The SQL of the long record: jobs' outcomes, and cards' lives.

use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, Outcome};
use prost::Message;
use sqlx::{query, query_scalar};
use tokio_stream::StreamExt;

use super::writer::{bind, text};
use super::{Result, Store};

impl Store {
    /// Returns how many were new. With an `actor`, that goes into the audit log.
    pub async fn add_outcomes(&self, outcomes: &[Outcome], actor: Option<&str>) -> Result<u64> {
        let mut writer = self.write().await?;
        let row = |(number, it): (i64, &Outcome)| {
            [text(&it.id), number.into(), it.encode_to_vec().into()]
        };
        let rows = (writer.next_number("outcomes", "number").await?..)
            .zip(outcomes)
            .map(row)
            .collect();
        let added = writer
            .insert(
                "outcomes",
                rows,
                "ON CONFLICT (id) DO NOTHING RETURNING number",
            )
            .await?
            .len();
        if let Some(actor) = actor {
            writer
                .audit(actor, "add-outcomes", &format!("{added} new"))
                .await?;
        }
        writer.commit().await.map(|()| added as u64)
    }

    /// In the order in which they were stored.
    pub async fn each_outcome(&self, mut take: impl FnMut(Outcome)) -> Result<()> {
        let mut rows = query_scalar::<_, Vec<u8>>("SELECT outcome FROM outcomes ORDER BY number")
            .fetch(&self.pool);
        while let Some(bytes) = rows.try_next().await? {
            take(Outcome::decode(&*bytes)?);
        }
        Ok(())
    }

    /// A sighting is kept only if the card or its slot has changed, and any other event only once a minute: an
    /// agent that restarts reads its kernel's log again, and works out each line's time a little differently.
    pub async fn add_card_events(&self, events: &[CardEvent]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let mut writer = self.write().await?;
        for (number, event) in (writer.next_number("card_events", "number").await?..).zip(events) {
            let at_ms = event.unix_ms.min(i64::MAX as u64 / 2) as i64;
            let insert = query(match event.kind() {
                Kind::Seen => {
                    "INSERT INTO card_events SELECT $8, $1, $2, $3, $4, $5, $6, $7
                     WHERE NOT EXISTS (SELECT 1 FROM card_events WHERE uuid = $1 AND device = $3 AND said = $6
                         AND number = (SELECT MAX(number) FROM card_events WHERE uuid = $1 AND kind = $2)
                         AND number = (SELECT MAX(number) FROM card_events WHERE device = $3 AND kind = $2))"
                }
                _ => {
                    "INSERT INTO card_events SELECT $8, $1, $2, $3, $4, $5, $6, $7
                     WHERE NOT EXISTS (SELECT 1 FROM card_events WHERE uuid = $1 AND kind = $2 AND run_id = $5 AND said = $6
                         AND at_ms BETWEEN $4 - 60000 AND $4 + 60000)"
                }
            });
            let values = [
                text(&event.uuid),
                i64::from(event.kind).into(),
                text(&event.device),
                at_ms.into(),
                event.run.into(),
                text(&event.text),
                event.encode_to_vec().into(),
                number.into(),
            ];
            values
                .into_iter()
                .fold(insert, bind)
                .execute(writer.connection()?)
                .await?;
        }
        writer.commit().await
    }

    /// Oldest first.
    pub async fn card_events(&self) -> Result<Vec<CardEvent>> {
        let rows: Vec<Vec<u8>> =
            query_scalar("SELECT event FROM card_events ORDER BY at_ms, number")
                .fetch_all(&self.pool)
                .await?;
        rows.iter()
            .map(|bytes| Ok(CardEvent::decode(&**bytes)?))
            .collect()
    }
}
