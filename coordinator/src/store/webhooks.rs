//! The SQL of the queue of messages for the webhook.

use sqlx::{query_as, query_scalar};

use super::writer::Value;
use super::{Result, Store, Writer};

/// A message that the webhook has not taken yet.
pub(crate) struct QueuedMessage {
    /// Its place in the queue.
    pub number: i64,
    /// When it was queued.
    pub queued_ms: u64,
    /// The body to post.
    pub json: Vec<u8>,
}

impl Writer {
    /// Puts a message at the end of the queue.
    pub(crate) async fn queue_webhook(&mut self, json: Vec<u8>) -> Result<()> {
        let number = self.next_number("webhooks", "number").await?;
        let values = [
            number.into(),
            fleet_platform::unix_ms().into(),
            Value::Bytes(json),
        ];
        self.execute("INSERT INTO webhooks VALUES ($1, $2, $3)", values)
            .await
    }
}

impl Store {
    /// The message at the head of the queue, which stays there until it is deleted.
    pub(crate) async fn oldest_webhook(&self) -> Result<Option<QueuedMessage>> {
        let oldest = "SELECT number, queued_ms, message FROM webhooks ORDER BY number LIMIT 1";
        let row: Option<(i64, i64, Vec<u8>)> = query_as(oldest).fetch_optional(&self.pool).await?;
        Ok(row.map(|(number, queued_ms, json)| QueuedMessage {
            number,
            queued_ms: queued_ms as u64,
            json,
        }))
    }

    /// How many messages are in the queue.
    pub(crate) async fn waiting_webhooks(&self) -> Result<u64> {
        let count: i64 = query_scalar("SELECT COUNT(*) FROM webhooks")
            .fetch_one(&self.pool)
            .await?;
        Ok(count as u64)
    }

    /// Takes a message out of the queue, once it is delivered or given up.
    pub(crate) async fn delete_webhook(&self, number: i64) -> Result<()> {
        let mut writer = self.write().await?;
        writer
            .execute("DELETE FROM webhooks WHERE number = $1", [number.into()])
            .await?;
        writer.commit().await
    }
}
