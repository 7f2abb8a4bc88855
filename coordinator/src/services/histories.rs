//! The histories of cards, ports, slots and nodes, which the gRPC service and the web pages both read.

use std::collections::HashSet;

use fleet_diagnosis::{
    CardHistories, CardHistory, History, NodeSlots, history_of_node, history_of_port, listed_port,
};
use fleet_proto::{CardLifeRequest, Inventory, Outcome, ids, outcome};
use tonic::Status;

use super::Services;

/// A card's history has the figures of this many of its last runs.
const RUNS_OF_A_CARD: u32 = 1000;
/// A node's or a slot's has this many for each of its cards.
const RUNS_OF_EACH_CARD: u32 = 200;
/// A node's history has the last so many cards. In a cloud, each boot can bring other ones.
const CARDS_OF_A_NODE: usize = 256;

impl Services {
    /// The history that a client asks for.
    pub async fn history(&self, request: &CardLifeRequest) -> Result<History, Status> {
        let name = request.card.as_str();
        if request.slot {
            return self.slot_history(name).await.map(History::Node);
        }
        if request.or_node
            && let Some(slots) = self.slots_of(name, None).await?
        {
            return Ok(History::Node(slots));
        }
        self.card_history(name).await.map(History::Card)
    }

    /// The history of all the slots of a node.
    pub async fn node_history(&self, node: &str) -> Result<NodeSlots, Status> {
        self.slots_of(node, None).await?.ok_or_else(|| {
            Status::not_found(format!(
                "no node is called {node}; `fleetctl nodes` lists them"
            ))
        })
    }

    /// The history of the slot that is given as `NODE/gpuN` or `NODE/PCI_ADDRESS`.
    pub async fn slot_history(&self, name: &str) -> Result<NodeSlots, Status> {
        let history = match name.split_once('/') {
            Some((node, slot)) => self.slots_of(node, Some(slot)).await?,
            None => None,
        };
        history.filter(|history| !history.slots.is_empty()).ok_or_else(|| {
            Status::not_found(format!(
                "no agent has seen a card in a slot {name}. Give a node with a card's number or \
                 PCI address, such as n01/gpu0 or n01/0000:3b:00.0"
            ))
        })
    }

    /// `None` if no node has or had that name.
    async fn slots_of(&self, name: &str, slot: Option<&str>) -> Result<Option<NodeSlots>, Status> {
        let node = self.store.node(name).await?;
        let placements = self.store.placements_on(name).await?;
        if node.is_none() && placements.is_empty() {
            return Ok(None);
        }
        let mut uuids = HashSet::new();
        let mut events = Vec::new();
        for placement in placements.iter().rev() {
            if uuids.len() < CARDS_OF_A_NODE && uuids.insert(&placement.uuid) {
                events.extend(
                    self.store
                        .events_of_card(&placement.uuid, RUNS_OF_EACH_CARD)
                        .await?,
                );
            }
        }
        events.sort_by_key(|event| event.unix_ms);
        Ok(Some(NodeSlots {
            simulated: node.as_ref().is_some_and(Inventory::simulated),
            ..history_of_node(name, slot, &events)
        }))
    }

    /// The history of the card with that UUID, serial or id, or of the port with that id.
    pub async fn card_history(&self, name: &str) -> Result<CardHistory, Status> {
        let history = match self.port_history(name).await? {
            Some(history) => history,
            None => self.history_of_card(name).await?,
        };
        let node = self.store.node(ids::node_of(&history.device)).await?;
        Ok(CardHistory {
            simulated: node.as_ref().is_some_and(Inventory::simulated),
            ..history
        })
    }

    async fn port_history(&self, id: &str) -> Result<Option<CardHistory>, Status> {
        let events = self.store.events_of_card(&format!("port/{id}"), 0).await?;
        let node = self.store.node(ids::node_of(id)).await?;
        let port = node.as_ref().and_then(|node| listed_port(node, id));
        Ok(history_of_port(id, port, &events))
    }

    async fn history_of_card(&self, name: &str) -> Result<CardHistory, Status> {
        let uuid = self.uuid_of(name).await?;
        let events = match &uuid {
            Some(uuid) => self.store.events_of_card(uuid, RUNS_OF_A_CARD).await?,
            None => Vec::new(),
        };

        // A card that no agent has seen may still be in imported outcomes.
        let is_meant = |card: &outcome::Card| match &uuid {
            Some(uuid) => card.uuid == *uuid,
            None => !name.is_empty() && (card.device == name || card.uuid == name),
        };
        let mut outcomes = Vec::new();
        let keep_if_meant = |outcome: Outcome| {
            if outcome.cards.iter().any(is_meant) {
                outcomes.push(outcome);
            }
        };
        self.store.each_outcome(keep_if_meant).await?;
        let mut cards_in_outcomes = outcomes.iter().flat_map(|outcome| &outcome.cards);
        let in_outcomes = cards_in_outcomes.rfind(|card| is_meant(card));

        let history = fleet_diagnosis::history_of(&events, &outcomes)
            .or_else(|| fleet_diagnosis::history_in_outcomes(in_outcomes?, &outcomes));
        history.ok_or_else(|| {
            Status::not_found(format!(
                "no agent has seen a card {name}. Give a UUID, a serial, or an id such as n01/gpu0"
            ))
        })
    }

    /// The UUID of the one card that an agent has seen under that UUID, serial or id.
    async fn uuid_of(&self, name: &str) -> Result<Option<String>, Status> {
        let sightings = self.store.sightings_of_cards_named(name).await?;
        match CardHistories::new(&sightings).find(name)[..] {
            [] => Ok(None),
            [only] => Ok(Some(only.to_owned())),
            // Another card's UUID may begin with the whole of this one's.
            ref several if several.contains(&name) => Ok(Some(name.to_owned())),
            _ => Err(Status::invalid_argument(format!(
                "{name} fits several cards: give more of it"
            ))),
        }
    }
}
