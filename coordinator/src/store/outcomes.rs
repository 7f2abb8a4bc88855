//! The SQL of jobs' outcomes, which `analyze` weighs.

use fleet_proto::Outcome;
use prost::Message;
use sqlx::query_scalar;
use tokio_stream::StreamExt;

use super::writer::{encoded, text};
use super::{Result, Store};

impl Store {
    /// Stores the outcomes whose ids are new, and returns how many those were. With an `actor`,
    /// that goes into the audit log.
    pub async fn add_outcomes(&self, outcomes: &[Outcome], actor: Option<&str>) -> Result<u64> {
        let mut writer = self.write().await?;
        let first_number = writer.next_number("outcomes", "number").await?;
        let mut rows = Vec::new();
        for (number, outcome) in (first_number..).zip(outcomes) {
            rows.push([text(&outcome.id), number.into(), encoded(outcome)]);
        }
        let clause = "ON CONFLICT (id) DO NOTHING RETURNING number";
        let added = writer.insert("outcomes", rows, clause).await?.len();
        if let Some(actor) = actor {
            writer
                .audit(actor, "add-outcomes", &format!("{added} new"))
                .await?;
        }
        writer.commit().await?;
        Ok(added as u64)
    }

    /// Passes each outcome to `take`, in the order in which they were stored. There may be too many
    /// to hold at once.
    pub async fn each_outcome(&self, mut take: impl FnMut(Outcome)) -> Result<()> {
        let all = query_scalar::<_, Vec<u8>>("SELECT outcome FROM outcomes ORDER BY number");
        let mut rows = all.fetch(&self.pool);
        while let Some(bytes) = rows.try_next().await? {
            take(Outcome::decode(bytes.as_slice())?);
        }
        Ok(())
    }
}
