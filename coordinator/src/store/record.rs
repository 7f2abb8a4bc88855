//! The SQL of the long record: jobs' outcomes, and cards' lives.

use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, Outcome};
use prost::Message;
use sqlx::{query, query_scalar};
use tokio_stream::StreamExt;

use super::{Result, Store};

/// An agent that restarts reads its kernel's log again, and works out each line's time a little differently.
const SAME_MOMENT_MS: i64 = 60_000;

impl Store {
    /// Returns how many were new.
    pub async fn add_outcomes(&self, outcomes: &[Outcome]) -> Result<u64> {
        let (mut transaction, mut added) = (self.pool.begin().await?, 0);
        let last: i64 = query_scalar("SELECT COALESCE(MAX(number), 0) FROM outcomes")
            .fetch_one(&mut *transaction)
            .await?;
        for (number, outcome) in (last + 1..).zip(outcomes) {
            let insert = query("INSERT INTO outcomes VALUES ($1, $2, $3) ON CONFLICT (id) DO NOTHING");
            added += insert
                .bind(&outcome.id)
                .bind(number)
                .bind(outcome.encode_to_vec())
                .execute(&mut *transaction)
                .await?
                .rows_affected();
        }
        transaction.commit().await?;
        Ok(added)
    }

    /// In the order in which they were stored.
    pub async fn each_outcome(&self, mut take: impl FnMut(Outcome)) -> Result<()> {
        let mut rows =
            query_scalar::<_, Vec<u8>>("SELECT outcome FROM outcomes ORDER BY number").fetch(&self.pool);
        while let Some(bytes) = rows.try_next().await? {
            take(Outcome::decode(&*bytes)?);
        }
        Ok(())
    }

    /// A sighting is kept only if the card or its slot has changed, and any other event only once.
    pub async fn add_card_events(&self, events: &[CardEvent]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let mut transaction = self.pool.begin().await?;
        for event in events {
            let insert = query(match event.kind() {
                Kind::Seen => {
                    "INSERT INTO card_events SELECT (SELECT COALESCE(MAX(number), 0) + 1 FROM card_events), $1, $2, $3, $4, $5, $6, $7
                     WHERE $8 > 0 AND NOT EXISTS (SELECT 1 FROM card_events WHERE uuid = $1 AND device = $3 AND said = $6
                         AND number = (SELECT MAX(number) FROM card_events WHERE uuid = $1 AND kind = $2)
                         AND number = (SELECT MAX(number) FROM card_events WHERE device = $3 AND kind = $2))"
                }
                _ => {
                    "INSERT INTO card_events SELECT (SELECT COALESCE(MAX(number), 0) + 1 FROM card_events), $1, $2, $3, $4, $5, $6, $7
                     WHERE NOT EXISTS (SELECT 1 FROM card_events WHERE uuid = $1 AND kind = $2 AND run_id = $5 AND said = $6
                         AND at_ms BETWEEN $4 - $8 AND $4 + $8)"
                }
            });
            let keyed = insert
                .bind(&event.uuid)
                .bind(i64::from(event.kind))
                .bind(&event.device)
                .bind(event.unix_ms as i64);
            keyed
                .bind(event.run as i64)
                .bind(&event.text)
                .bind(event.encode_to_vec())
                .bind(SAME_MOMENT_MS)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Oldest first.
    pub async fn card_events(&self) -> Result<Vec<CardEvent>> {
        let rows: Vec<Vec<u8>> = query_scalar("SELECT event FROM card_events ORDER BY at_ms, number")
            .fetch_all(&self.pool)
            .await?;
        rows.iter().map(|bytes| Ok(CardEvent::decode(&**bytes)?)).collect()
    }
}

#[cfg(test)]
mod tests {
    use fleet_diagnosis::{Lives, life_of, sightings};
    use fleet_proto::{Gpu, Inventory};

    use super::*;

    #[tokio::test]
    async fn a_card_is_followed_across_slots_and_its_faults_count_once() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let seen = |node: &str, uuid: &str, unix_ms| {
            let gpus = vec![Gpu { uuid: uuid.into(), serial: format!("s{uuid}"), ..Gpu::default() }];
            sightings(&Inventory { node: node.into(), gpus, ..Inventory::default() }, unix_ms).next().unwrap()
        };
        let fault =
            |unix_ms| CardEvent { kind: Kind::Fault.into(), gpu: None, ..seen("a", "GPU-1", unix_ms) };
        let week = 7 * 24 * 3_600_000;
        let events = [
            seen("a", "GPU-1", 1),
            seen("a", "GPU-1", 2),
            fault(3),
            fault(4),
            seen("a", "GPU-2", 5),
            seen("b", "GPU-1", 6),
            fault(week),
        ];
        store.add_card_events(&events).await.unwrap();

        let mut events = store.card_events().await.unwrap();
        let lives = Lives::new(&events);
        assert_eq!([lives.find("a/gpu0"), lives.find("sGPU-1")], [["GPU-2"], ["GPU-1"]]);
        assert_eq!(lives.open_faults().into_keys().collect::<Vec<_>>(), ["b/gpu0"]);
        events.retain(|event| event.uuid == "GPU-1");
        let life = life_of(&events, &[]).unwrap();
        assert_eq!((life.events.len(), &*life.device, life.repeat_offender), (4, "b/gpu0", true));
    }
}
