//! The SQL of the stretches of time that a coordinator has seen pass.

use sqlx::query_as;

use super::{Result, Store};

/// A stretch in which the clock never leapt, in milliseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockSpan {
    pub first_ms: u64,
    pub last_ms: u64,
}

impl Store {
    /// The spans, oldest first.
    pub(crate) async fn clock_spans(&self) -> Result<Vec<ClockSpan>> {
        let all = "SELECT first_ms, last_ms FROM clock_spans ORDER BY first_ms";
        let rows: Vec<(i64, i64)> = query_as(all).fetch_all(&self.pool).await?;
        let spans = rows.into_iter().map(|(first_ms, last_ms)| ClockSpan {
            first_ms: first_ms as u64,
            last_ms: last_ms as u64,
        });
        Ok(spans.collect())
    }

    /// Replaces them all.
    pub(crate) async fn save_clock_spans(&self, spans: &[ClockSpan]) -> Result<()> {
        let rows = spans
            .iter()
            .map(|span| [span.first_ms.into(), span.last_ms.into()])
            .collect();
        let mut writer = self.write().await?;
        writer.execute("DELETE FROM clock_spans", []).await?;
        writer.insert("clock_spans", rows, "").await?;
        writer.commit().await
    }
}
