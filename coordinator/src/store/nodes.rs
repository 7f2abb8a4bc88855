//! The SQL of the nodes that have joined, each with its last inventory.

use fleet_proto::Inventory;
use fleet_proto::ids::NodeName;
use prost::Message;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::writer::{encoded, text};
use super::{Result, Store, Writer};

impl Writer {
    /// Deletes a node, and what its watch has seen. Its part in past runs stays.
    pub(crate) async fn forget_node(&mut self, name: &str) -> Result<()> {
        self.execute("DELETE FROM nodes WHERE name = $1", [text(name)])
            .await?;
        let of_watch = "DELETE FROM events WHERE node = $1 AND task_id IS NULL";
        self.execute(of_watch, [text(name)]).await
    }
}

impl Store {
    /// Adds or replaces nodes, each with the time at which it was last seen.
    pub async fn save_nodes(&self, nodes: &[(Inventory, u64)]) -> Result<()> {
        let mut writer = self.write().await?;
        let mut rows = Vec::new();
        for (inventory, last_seen_ms) in nodes {
            rows.push([
                text(&inventory.node),
                (*last_seen_ms).into(),
                encoded(inventory),
            ]);
        }
        let clause = "ON CONFLICT (name)
            DO UPDATE SET last_seen_ms = excluded.last_seen_ms, inventory = excluded.inventory";
        writer.insert("nodes", rows, clause).await?;
        writer.commit().await
    }

    /// Notes that these nodes were connected at that time.
    pub(crate) async fn mark_seen(&self, names: &[NodeName], seen_ms: u64) -> Result<()> {
        // One statement for all, since each is a round trip that the executor waits for.
        let places: Vec<_> = (0..names.len())
            .map(|index| format!("${}", index + 2))
            .collect();
        let statement = format!(
            "UPDATE nodes SET last_seen_ms = $1 WHERE name IN ({})",
            places.join(",")
        );
        let mut update = query(AssertSqlSafe(statement)).bind(seen_ms as i64);
        for name in names {
            update = update.bind(name.to_string());
        }
        let mut writer = self.write().await?;
        update.execute(writer.connection()?).await?;
        writer.commit().await
    }

    /// Every node, with the time at which it was last seen.
    pub async fn nodes(&self) -> Result<Vec<(Inventory, u64)>> {
        let all = query_as::<_, (Vec<u8>, i64)>("SELECT inventory, last_seen_ms FROM nodes");
        let mut nodes = Vec::new();
        for (bytes, last_seen_ms) in all.fetch_all(&self.pool).await? {
            nodes.push((Inventory::decode(bytes.as_slice())?, last_seen_ms as u64));
        }
        Ok(nodes)
    }

    /// The last inventory of every node.
    pub async fn inventories(&self) -> Result<Vec<Inventory>> {
        self.messages(query_scalar("SELECT inventory FROM nodes"))
            .await
    }

    /// The last inventory of one node, if it has joined.
    pub async fn node(&self, name: &str) -> Result<Option<Inventory>> {
        // PostgreSQL refuses text with a NUL in it, and the name may be from an imported table.
        let name = name.replace('\0', " ");
        let named = query_scalar("SELECT inventory FROM nodes WHERE name = $1").bind(name);
        Ok(self.messages(named).await?.pop())
    }
}
