//! The SQL of jobs' outcomes, which `analyze` weighs.
//!
//! A retired outcome keeps its row, with no bytes in it. Its id then stays taken, and the rows
//! still show which files were imported.

use fleet_proto::{Outcome, UntimedOutcome};
use prost::Message;
use sqlx::{query, query_as, query_scalar};
use tokio_stream::StreamExt;

use super::writer::{encoded, text};
use super::{Result, Store};

impl Store {
    /// The number of the newest outcome, which rises whenever one is stored. 0 if there is none.
    pub async fn last_outcome_number(&self) -> Result<i64> {
        let newest = query_scalar("SELECT COALESCE(MAX(number), 0) FROM outcomes");
        Ok(newest.fetch_one(&self.pool).await?)
    }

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

    /// The imported outcomes that have no times, in the order in which they were stored.
    pub async fn untimed_outcomes(&self) -> Result<Vec<UntimedOutcome>> {
        let statement = "SELECT id, number, CAST(length(outcome) AS BIGINT),
                COALESCE((SELECT MAX(number) FROM outcomes WHERE number < later.number), 0)
            FROM outcomes AS later WHERE id LIKE $1 ORDER BY number";
        let pattern = format!("{}%", Outcome::UNTIMED_ID_PREFIX);
        let selected = query_as::<_, (String, i64, i64, i64)>(statement).bind(pattern);
        let mut rows = selected.fetch(&self.pool);
        let mut outcomes = Vec::new();
        while let Some((id, number, bytes, previous_number)) = rows.try_next().await? {
            outcomes.push(UntimedOutcome {
                id,
                number: number as u64,
                previous_number: previous_number as u64,
                retired: bytes == 0,
            });
        }
        Ok(outcomes)
    }

    /// Empties the outcomes with these ids, and returns how many of them were not empty yet.
    pub async fn retire_outcomes(&self, ids: &[String], actor: &str) -> Result<u64> {
        let statement = "UPDATE outcomes SET outcome = $1 WHERE id = $2 AND length(outcome) > 0";
        let mut writer = self.write().await?;
        let mut retired = 0;
        // No stored id has a NUL, and PostgreSQL refuses one.
        for id in ids.iter().filter(|id| !id.contains('\0')) {
            let update = query(statement).bind(Vec::<u8>::new()).bind(id.as_str());
            retired += update.execute(writer.connection()?).await?.rows_affected();
        }
        let detail = format!("{retired} replaced");
        writer.audit(actor, "retire-outcomes", &detail).await?;
        writer.commit().await?;
        Ok(retired)
    }

    /// Passes each outcome to `take`, in the order in which they were stored. There may be too many
    /// to hold at once.
    pub async fn each_outcome(&self, mut take: impl FnMut(Outcome)) -> Result<()> {
        let statement = "SELECT outcome FROM outcomes WHERE length(outcome) > 0 ORDER BY number";
        let mut rows = query_scalar::<_, Vec<u8>>(statement).fetch(&self.pool);
        while let Some(bytes) = rows.try_next().await? {
            take(Outcome::decode(bytes.as_slice())?);
        }
        Ok(())
    }
}
