//! The SQL of the fleet's state.
//!
//! Each row of the table `standings` holds one card's, host's or node's key and state, as a JSON
//! array of the two.

use fleet_diagnosis::{Changes, DeviceState, StateKey};
use fleet_proto::digest::{hex, sha256};
use sqlx::query_scalar;

use super::writer::{Value, text};
use super::{Result, Store, Writer};

/// A key holds a UUID as its node gave it, which may be too long for an index.
fn digest_of(key: &StateKey) -> Value {
    text(&hex(&sha256(key.to_string().as_bytes())))
}

impl Writer {
    /// Deletes and stores the states that a change to the fleet's state has touched.
    pub(crate) async fn save_changes(&mut self, changes: &Changes) -> Result<()> {
        for key in &changes.removed {
            let statement = "DELETE FROM standings WHERE subject_sha256 = $1";
            self.execute(statement, [digest_of(key)]).await?;
        }
        let mut rows = Vec::new();
        for (key, state) in &changes.states {
            let json = serde_json::to_vec(&(key, state))?;
            rows.push([digest_of(key), Value::Bytes(json)]);
        }
        let clause = "ON CONFLICT (subject_sha256) DO UPDATE SET standing = excluded.standing";
        self.insert("standings", rows, clause).await?;
        Ok(())
    }
}

impl Store {
    /// The state of every card, host and node.
    pub(crate) async fn device_states(&self) -> Result<Vec<(StateKey, DeviceState)>> {
        let all = query_scalar::<_, Vec<u8>>("SELECT standing FROM standings");
        let rows = all.fetch_all(&self.pool).await?;
        rows.into_iter()
            .map(|json| Ok(serde_json::from_slice(&json)?))
            .collect()
    }
}
