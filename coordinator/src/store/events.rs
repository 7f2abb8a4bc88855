//! The SQL of what agents have observed.

use std::collections::HashSet;

use fleet_proto::Observation;
use fleet_proto::observation::Fact;
use prost::Message;
use sqlx::query_scalar;

use super::writer::{Value, text};
use super::{Result, Store};

/// For one node: more than a week of a box of 16 cards.
const MAX_HISTORY: i64 = 50_000;

pub struct Event {
    pub node: String,
    /// The agent's start id, or a name that the coordinator gives to its own word on a task.
    pub source: String,
    pub sequence: u64,
    pub bytes: Vec<u8>,
    pub observation: Observation,
}

/// Lets old telemetry be found and pruned without decoding every event.
fn kind(observation: &Observation) -> &'static str {
    match observation.fact {
        Some(Fact::Telemetry(_)) => "telemetry",
        Some(Fact::Holders(_)) => "holders",
        Some(Fact::Boot(_)) => "boot",
        _ => "result",
    }
}

impl Store {
    /// Commits the batch as one, and says of each event whether it is new.
    pub async fn append(&self, events: &[Event]) -> Result<Vec<bool>> {
        let mut writer = self.write().await?;
        let now_ms = fleet_platform::unix_ms();
        let first = writer.next_number("events", "id").await?;
        let row = |(
            id,
            Event {
                node,
                source,
                sequence,
                bytes,
                observation,
            },
        ): (i64, &Event)| {
            let task = if observation.task.is_empty() {
                Value::Text(None)
            } else {
                text(&observation.task)
            };
            [
                id.into(),
                text(source),
                (*sequence).into(),
                text(node),
                task,
                text(kind(observation)),
                now_ms.into(),
                bytes.clone().into(),
            ]
        };
        let clause = "ON CONFLICT (node, source, sequence) DO NOTHING RETURNING id";
        let fresh = HashSet::<i64>::from_iter(
            writer
                .insert("events", (first..).zip(events).map(row).collect(), clause)
                .await?,
        );
        writer.commit().await?;
        Ok((first..)
            .take(events.len())
            .map(|id| fresh.contains(&id))
            .collect())
    }

    /// The newest of what a node's watch has seen since then, oldest first, after the boots and holders from before.
    pub async fn history(&self, node: &str, since_ms: u64) -> Result<Vec<Observation>> {
        let rows: Vec<Vec<u8>> = query_scalar(
            "SELECT observation FROM events WHERE node = $1 AND task_id IS NULL AND (received_ms >= $2
                 OR id IN (SELECT id FROM events WHERE node = $1 AND task_id IS NULL AND kind = 'boot' AND received_ms < $2 ORDER BY id DESC LIMIT 1)
                 OR id IN (SELECT id FROM events WHERE node = $1 AND task_id IS NULL AND kind = 'holders' AND received_ms < $2 ORDER BY id DESC LIMIT 64))
             ORDER BY id DESC LIMIT $3",
        )
        .bind(node)
        .bind(since_ms as i64)
        .bind(MAX_HISTORY)
        .fetch_all(&self.pool)
        .await?;
        Ok(rows
            .iter()
            .rev()
            .filter_map(|bytes| Observation::decode(&**bytes).ok())
            .collect())
    }

    /// Drops the watch's temperatures and holders from before then. Its clues and boots stay.
    pub async fn prune_watch(&self, nodes: &[String], before_ms: u64) -> Result<()> {
        let old = "DELETE FROM events WHERE node = $1 AND task_id IS NULL AND kind IN ('telemetry', 'holders') AND received_ms < $2";
        let mut writer = self.write().await?;
        for node in nodes {
            writer.execute(old, [text(node), before_ms.into()]).await?;
        }
        writer.commit().await
    }
}
