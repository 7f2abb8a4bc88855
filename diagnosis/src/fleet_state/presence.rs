//! Adds to the fleet's report which of its nodes have an agent connected.

use std::collections::HashMap;

use crate::{Report, timestamp};

impl Report {
    /// Says of each node whether it is online. One that `known` lacks is offline.
    pub fn set_presence(&mut self, known: &[fleet_proto::Node]) {
        let mut by_name = HashMap::new();
        for node in known {
            if let Some(inventory) = &node.inventory {
                by_name.insert(inventory.node.as_str(), node);
            }
        }
        for node in &mut self.nodes {
            let known = by_name.get(node.name.as_str());
            node.online = Some(known.is_some_and(|known| known.online));
            let gone = known.filter(|known| !known.online && known.last_seen_unix_ms > 0);
            node.last_seen = gone.map(|gone| timestamp(gone.last_seen_unix_ms));
        }
    }
}
