//! The SQL of what agents have observed.
//!
//! An event with no task comes of an agent's constant watch over its node.

use fleet_proto::Observation;
use fleet_proto::observation::Fact;
use prost::Message;
use sqlx::query_scalar;

use super::bundle::{self, Bundle, Packer};
use super::database::SCHEMA_WITH_BUNDLES;
use super::writer::{Value, text};
use super::{Result, Store};

/// The watch's events on node `$1` since `$2`, newest first. The last boot and the last holders
/// from before then come too, since they still held at that time.
const HISTORY: &str = "
    SELECT observation FROM events
    WHERE node = $1 AND task_id IS NULL AND (
        received_ms >= $2
        OR id IN (
            SELECT id FROM events
            WHERE node = $1 AND task_id IS NULL AND kind = 'boot' AND received_ms < $2
            ORDER BY id DESC LIMIT 1)
        OR id IN (
            SELECT id FROM events
            WHERE node = $1 AND task_id IS NULL AND kind = 'holders' AND received_ms < $2
            ORDER BY id DESC LIMIT 64))
    ORDER BY id DESC LIMIT $3";

/// An observation, with what tells it from a second copy of itself.
#[derive(Clone)]
pub struct Event {
    /// The node that it is from.
    pub node: String,
    /// The agent's start id. For an ending that the coordinator makes itself, a name of its own.
    pub source: String,
    /// Its number among the events of that source.
    pub sequence: u64,
    /// The observation as it came in, with any fields that this version does not know.
    pub bytes: Vec<u8>,
    /// The same, decoded.
    pub observation: Observation,
}

/// What one row of `events` holds.
pub enum Row {
    /// One observation, which every release can read.
    Single(Box<Event>),
    /// Many observations. A store that has had such a row is of a later schema.
    Bundle(Bundle),
}

impl Bundle {
    fn columns(&self, id: i64, received_ms: u64, packer: &mut Packer) -> Result<[Value; 8]> {
        Ok([
            id.into(),
            text(&self.source),
            self.sequence.into(),
            text(&self.node),
            text(&self.task),
            text(bundle::KIND),
            received_ms.into(),
            Value::Bytes(packer.pack(self)?),
        ])
    }
}

impl Event {
    fn columns(self, id: i64, received_ms: u64) -> [Value; 8] {
        let task = match self.observation.task.as_str() {
            "" => Value::Text(None),
            task => text(task),
        };
        [
            id.into(),
            text(&self.source),
            self.sequence.into(),
            text(&self.node),
            task,
            text(self.kind()),
            received_ms.into(),
            Value::Bytes(self.bytes),
        ]
    }

    /// This column lets old telemetry be found and pruned without decoding every event.
    fn kind(&self) -> &'static str {
        match self.observation.fact {
            Some(Fact::Telemetry(_)) => "telemetry",
            Some(Fact::Holders(_)) => "holders",
            Some(Fact::Boot(_)) => "boot",
            _ => "result",
        }
    }
}

impl Store {
    /// Commits a batch of rows as one. A row that is there already is left as it is.
    pub async fn append(&self, rows: Vec<Row>) -> Result<()> {
        let mut writer = self.write().await?;
        if rows.iter().any(|row| matches!(row, Row::Bundle(_))) {
            let statement = "INSERT INTO schema_versions VALUES ($1) ON CONFLICT DO NOTHING";
            writer
                .execute(statement, [SCHEMA_WITH_BUNDLES.into()])
                .await?;
        }
        let now_ms = fleet_platform::unix_ms();
        let first_id = writer.next_number("events", "id").await?;
        let mut packer = Packer::default();
        let mut values = Vec::with_capacity(rows.len());
        for (id, row) in (first_id..).zip(rows) {
            values.push(match row {
                Row::Single(event) => event.columns(id, now_ms),
                Row::Bundle(bundle) => bundle.columns(id, now_ms, &mut packer)?,
            });
        }
        let clause = "ON CONFLICT (node, source, sequence) DO NOTHING";
        writer.insert("events", values, clause).await?;
        writer.commit().await
    }

    /// The highest sequence number that is stored of one source of a node, or 0.
    pub async fn last_sequence(&self, node: &str, source: &str) -> Result<u64> {
        let highest =
            "SELECT COALESCE(MAX(sequence), 0) FROM events WHERE node = $1 AND source = $2";
        let highest = query_scalar::<_, i64>(highest).bind(node).bind(source);
        Ok(highest.fetch_one(&self.pool).await?.max(0) as u64)
    }

    /// What a node's watch has seen since a time, oldest first, after the last boot and the last
    /// holders from before it. An event that cannot be decoded is left out.
    pub async fn history(&self, node: &str, since_ms: u64) -> Result<Vec<Observation>> {
        let rows: Vec<Vec<u8>> = query_scalar(HISTORY)
            .bind(node)
            .bind(since_ms as i64)
            .bind(fleet_proto::MAX_HISTORY as i64)
            .fetch_all(&self.pool)
            .await?;
        let oldest_first = rows.iter().rev();
        Ok(oldest_first
            .filter_map(|bytes| Observation::decode(bytes.as_slice()).ok())
            .collect())
    }

    /// Drops the watch's telemetry and holders from before a time. Its clues and boots stay.
    pub async fn prune_watch(&self, nodes: &[String], before_ms: u64) -> Result<()> {
        let statement = "DELETE FROM events WHERE node = $1 AND task_id IS NULL
            AND kind IN ('telemetry', 'holders') AND received_ms < $2";
        let mut writer = self.write().await?;
        for node in nodes {
            writer
                .execute(statement, [text(node), before_ms.into()])
                .await?;
        }
        writer.commit().await
    }
}
