//! Stores where cards have been seen and which have gone, and tells the webhook of swaps.

use std::mem::take;

use fleet_platform::unix_ms;
use fleet_proto::ids;
use fleet_proto::text::printable;

use super::Executor;
use crate::{Error, Mode};

impl Executor {
    /// This has to come before the nodes' inventories are stored. After a crash in between, the
    /// same changes are then found again, and those on record are not repeated.
    pub(super) async fn save_card_changes(&mut self) -> Result<(), Error> {
        let mut events = Vec::new();
        let mut changes = take(&mut self.registry.disputes);
        for dispute in &changes {
            tracing::warn!(device = dispute.device, "{}", printable(&dispute.text));
        }

        let mut names = take(&mut self.registry.with_other_cards);
        let mut newcomers = take(&mut self.registry.newcomers);
        // An embedded coordinator remembers no node, so the store has to say what each had.
        if self.settings.mode == Mode::Embedded {
            names.append(&mut newcomers);
        }
        for node in names
            .iter()
            .filter_map(|name| self.registry.nodes.get(name))
        {
            let placements = self.store.placements_on(&node.inventory.node).await?;
            let departures = fleet_diagnosis::departures(&node.inventory, &placements, unix_ms());
            events.extend(departures.events);
            changes.extend(departures.changes);
        }
        events.append(&mut self.registry.sightings);
        if events.is_empty() && changes.is_empty() {
            return Ok(());
        }

        let mut writer = self.store.write().await?;
        writer.add_card_events(&events).await?;
        if self.settings.webhook.is_some() && !changes.is_empty() {
            let names = changes.iter().map(|change| ids::node_of(&change.device));
            let mut nodes = names.filter_map(|name| self.registry.nodes.get(name));
            let simulated = nodes.any(|node| node.inventory.simulated());
            let message = fleet_report::chat::message_of_changes(&changes, simulated);
            writer.queue_webhook(serde_json::to_vec(&message)?).await?;
        }
        writer.commit().await
    }
}
