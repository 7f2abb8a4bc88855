//! The SQL of the fleet's state, and of the messages that wait for the webhook.

use fleet_diagnosis::DeviceState;
use fleet_proto::digest::{hex, sha256};
use sqlx::{query_as, query_scalar};

use super::writer::{Value, text};
use super::{Result, Store, Writer};

/// A subject holds a UUID as its node gave it, of any length.
fn key(subject: &str) -> Value {
    text(&hex(&sha256(subject.as_bytes())))
}

impl Writer {
    pub async fn save_standings(&mut self, standings: &[(String, DeviceState)]) -> Result<()> {
        let row =
            |pair: &(String, DeviceState)| Ok([key(&pair.0), serde_json::to_vec(pair)?.into()]);
        let clause = "ON CONFLICT (subject_sha256) DO UPDATE SET standing = excluded.standing";
        self.insert(
            "standings",
            standings.iter().map(row).collect::<Result<_>>()?,
            clause,
        )
        .await
        .map(drop)
    }

    pub async fn delete_standing(&mut self, subject: &str) -> Result<()> {
        self.execute(
            "DELETE FROM standings WHERE subject_sha256 = $1",
            [key(subject)],
        )
        .await
        .map(drop)
    }

    pub async fn queue_webhook(&mut self, message: Vec<u8>) -> Result<()> {
        let values = [
            self.next_number("webhooks", "number").await?.into(),
            fleet_platform::unix_ms().into(),
            message.into(),
        ];
        self.execute("INSERT INTO webhooks VALUES ($1, $2, $3)", values)
            .await
            .map(drop)
    }
}

impl Store {
    pub async fn standings(&self) -> Result<Vec<(String, DeviceState)>> {
        let rows: Vec<Vec<u8>> = query_scalar("SELECT standing FROM standings")
            .fetch_all(&self.pool)
            .await?;
        rows.into_iter()
            .map(|bytes| Ok(serde_json::from_slice(&bytes)?))
            .collect()
    }

    /// Its number, when it was queued, and the message.
    pub async fn oldest_webhook(&self) -> Result<Option<(i64, i64, Vec<u8>)>> {
        let oldest =
            query_as("SELECT number, queued_ms, message FROM webhooks ORDER BY number LIMIT 1");
        Ok(oldest.fetch_optional(&self.pool).await?)
    }

    pub async fn waiting_webhooks(&self) -> Result<u64> {
        Ok(query_scalar::<_, i64>("SELECT COUNT(*) FROM webhooks")
            .fetch_one(&self.pool)
            .await? as u64)
    }

    pub async fn delete_webhook(&self, number: i64) -> Result<()> {
        let mut writer = self.write().await?;
        writer
            .execute("DELETE FROM webhooks WHERE number = $1", [number.into()])
            .await?;
        writer.commit().await
    }
}
