//! Decides whose card a UUID is, when several nodes list it.
//!
//! A card's record is kept by UUID, and nothing but a node's word says which cards it has. A card
//! that turns up while its last node is offline has moved, and its record follows it. But once both
//! nodes have listed it while online, it stays with the one that had it first. The other's card then
//! has no UUID here, so its results are kept under its own id.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use fleet_diagnosis::{CardChange, Evidence, Report};
use fleet_platform::unix_ms;
use fleet_proto::ids::{DeviceId, MAX_CARDS, NodeName};
use fleet_proto::{Inventory, LaterClaim, Outcome};

use super::registry::Node;

type Nodes = BTreeMap<NodeName, Node>;

/// Finds the nodes that list a UUID.
#[derive(Default)]
pub struct CardClaims {
    hasher: RandomState,
    /// The hash of each UUID, with a node that lists it or did. Its inventory says which.
    listings: BTreeSet<(u64, NodeName)>,
    /// The UUIDs in each node's last survey that were another node's at that time.
    false_in_survey: BTreeMap<NodeName, Vec<String>>,
}

/// What settling one inventory's claims has led to.
#[derive(Default)]
pub struct Settled {
    /// The disputes that have begun.
    pub disputes: Vec<CardChange>,
    /// The other nodes whose inventories have lost a UUID.
    pub demoted: Vec<NodeName>,
    /// Whether it has a card that was last seen on another node.
    pub has_card_back: bool,
}

fn lists(inventory: &Inventory, uuid: &str) -> bool {
    inventory.gpus.iter().any(|gpu| gpu.uuid == uuid)
}

fn later_claim<'a>(inventory: &'a Inventory, uuid: &str) -> Option<&'a LaterClaim> {
    inventory
        .later_claims
        .iter()
        .find(|claim| claim.uuid == uuid)
}

/// Takes a UUID from an inventory, and tells of that.
fn dispute(inventory: &mut Inventory, uuid: &str, first_node: &str) -> Option<CardChange> {
    let claimant = inventory.gpus.iter().find(|gpu| gpu.uuid == uuid)?;
    let device = inventory.gpu_id(claimant.index);
    let change = CardChange::of_dispute(device, claimant, first_node, unix_ms());
    for gpu in inventory.gpus.iter_mut().filter(|gpu| gpu.uuid == uuid) {
        gpu.uuid.clear();
    }
    inventory.later_claims.retain(|claim| claim.uuid != uuid);
    inventory.later_claims.push(LaterClaim {
        uuid: uuid.into(),
        first_node: first_node.into(),
        disputed: true,
    });
    Some(change)
}

impl CardClaims {
    /// Notes the cards that a node lists now, in place of those that it did.
    pub fn note(&mut self, before: Option<&Inventory>, now: &Inventory) {
        let listing = |uuid: &str| (self.hasher.hash_one(uuid), now.node.as_str().into());
        for gpu in before.iter().flat_map(|before| &before.gpus) {
            self.listings.remove(&listing(&gpu.uuid));
        }
        for gpu in now.gpus.iter().filter(|gpu| !gpu.uuid.is_empty()) {
            self.listings.insert(listing(&gpu.uuid));
        }
    }

    /// The nodes other than `own` that list a UUID.
    fn rivals<'a>(
        &'a self,
        nodes: &'a Nodes,
        own: &'a str,
        uuid: &'a str,
    ) -> impl Iterator<Item = &'a Node> {
        let hash = self.hasher.hash_one(uuid);
        let from_hash = self.listings.range((hash, NodeName::default())..);
        from_hash
            .take_while(move |(listed, _)| *listed == hash)
            .filter_map(|(_, name)| nodes.get(name))
            .filter(move |node| node.inventory.node != own && lists(&node.inventory, uuid))
    }

    /// Settles the claims of an inventory that has just come from an agent.
    pub fn settle(&self, nodes: &mut Nodes, fresh: &mut Inventory) -> Settled {
        fresh.later_claims.clear();
        let mut settled = Settled::default();
        let uuids: BTreeSet<_> = fresh.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        for uuid in uuids.iter().filter(|uuid| !uuid.is_empty()) {
            self.settle_card(nodes, fresh, uuid, &mut settled);
        }
        settled
    }

    fn settle_card(
        &self,
        nodes: &mut Nodes,
        fresh: &mut Inventory,
        uuid: &str,
        settled: &mut Settled,
    ) {
        let name = fresh.node.clone();
        let before = nodes.get(name.as_str()).map(|node| &node.inventory);
        let own_claim = before.and_then(|before| later_claim(before, uuid));
        let had_it_first = own_claim.is_none() && before.is_some_and(|before| lists(before, uuid));
        let came_later =
            |rival: &&Node| had_it_first && later_claim(&rival.inventory, uuid).is_some();
        let (later, earlier): (Vec<_>, Vec<_>) =
            self.rivals(nodes, &name, uuid).partition(came_later);

        let online_rival = earlier.iter().find(|rival| rival.online());
        if let Some(first) = online_rival.or(earlier.first()) {
            let first_node = first.inventory.node.clone();
            // A dispute outlasts the other node's absence, such as after a restart of the coordinator.
            let was_disputed = own_claim.is_some_and(|claim| claim.disputed);
            if online_rival.is_some() || was_disputed {
                let change = dispute(fresh, uuid, &first_node);
                settled.disputes.extend(change.filter(|_| !was_disputed));
            } else if !had_it_first {
                fresh.later_claims.push(LaterClaim {
                    uuid: uuid.into(),
                    first_node,
                    disputed: false,
                });
            }
            return;
        }

        settled.has_card_back |= !later.is_empty();
        let online = later.into_iter().filter(|rival| rival.online());
        let losers: Vec<NodeName> = online
            .map(|rival| rival.inventory.node.as_str().into())
            .collect();
        for loser in losers {
            if let Some(node) = nodes.get_mut(&loser) {
                settled
                    .disputes
                    .extend(dispute(&mut node.inventory, uuid, &name));
                settled.demoted.push(loser);
            }
        }
    }

    /// Notes which claims of a survey are false, once the node's own inventory has been settled.
    ///
    /// This cannot wait for the run's end, by which time a card may really have moved.
    pub fn note_survey(&mut self, nodes: &Nodes, name: &str, surveyed: &Inventory) {
        let settled = nodes.get(name).map(|node| &node.inventory);
        let is_false = |uuid: &String| {
            let is_its_own = settled.is_some_and(|settled| lists(settled, uuid));
            !is_its_own && self.rivals(nodes, name, uuid).next().is_some()
        };
        let uuids = surveyed
            .gpus
            .iter()
            .take(MAX_CARDS)
            .map(|gpu| gpu.uuid.clone());
        let false_uuids: Vec<_> = uuids.filter(is_false).collect();
        if false_uuids.is_empty() {
            self.false_in_survey.remove(name);
        } else {
            self.false_in_survey.insert(name.into(), false_uuids);
        }
    }

    /// The cards of a run that gave another node's UUID. A run has them as their agents gave them.
    pub fn impostors(&self, nodes: &Nodes, evidence: &Evidence) -> BTreeSet<DeviceId> {
        let mut impostors = BTreeSet::new();
        for (name, in_run) in &evidence.nodes {
            let false_uuids = self.false_in_survey.get(name);
            for gpu in &in_run.inventory.gpus {
                // Of the two, only a dispute outlasts a restart of the coordinator.
                let claim = nodes
                    .get(name)
                    .and_then(|node| later_claim(&node.inventory, &gpu.uuid));
                if claim.is_some_and(|claim| claim.disputed)
                    || false_uuids.is_some_and(|uuids| uuids.contains(&gpu.uuid))
                {
                    impostors.insert(DeviceId::gpu(name, gpu.index));
                }
            }
        }
        impostors
    }
}

/// Takes these cards' UUIDs out of a run's results, so that they reach no other card's record.
pub fn drop_uuids(
    impostors: &BTreeSet<DeviceId>,
    evidence: &mut Evidence,
    report: &mut Report,
    trials: &mut [Outcome],
) {
    for (name, node) in &mut evidence.nodes {
        for gpu in &mut node.inventory.gpus {
            if impostors.contains(&DeviceId::gpu(name, gpu.index)) {
                gpu.uuid.clear();
            }
        }
    }
    for device in &mut report.devices {
        device
            .uuid
            .take_if(|_| impostors.contains(device.id.as_str()));
    }
    for card in trials.iter_mut().flat_map(|trial| &mut trial.cards) {
        if impostors.contains(card.device.as_str()) {
            card.uuid.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use fleet_proto::{Gpu, Hello};
    use tokio::sync::mpsc;

    use super::super::registry::Registry;
    use super::*;

    /// Plays steps such as `a:x` (the node a joins with the card x), `-a` (it leaves) and `restart`.
    fn play(steps: &str) -> Registry {
        let mut registry = Registry::default();
        let mut sessions = BTreeMap::new();
        let now = Instant::now();
        for step in steps.split(' ') {
            if let Some((name, card)) = step.split_once(':') {
                let session = registry.join(&hello(name, card), mpsc::channel(1).0, now);
                sessions.insert(name, session.unwrap());
            } else if let Some(name) = step.strip_prefix('-') {
                registry.leave(name, sessions[name], false, now);
            } else {
                let before = std::mem::take(&mut registry);
                registry.sightings = before.sightings;
                registry.disputes = before.disputes;
                for node in before.nodes.into_values() {
                    registry.remember(node.inventory, 0, now);
                }
            }
        }
        registry
    }

    fn hello(name: &str, card: &str) -> Hello {
        let gpu = Gpu {
            uuid: card.into(),
            ..Gpu::default()
        };
        let inventory = Inventory {
            node: name.into(),
            host: Some(Default::default()),
            gpus: vec![gpu],
            ..Inventory::default()
        };
        Hello {
            protocol: fleet_proto::PROTOCOL,
            start_id: "start".into(),
            capabilities: vec![fleet_proto::BURN_IN_CAPABILITY.into()],
            inventory: Some(inventory),
            ..Hello::default()
        }
    }

    #[test]
    fn a_card_stays_with_its_node_unless_it_may_have_moved() {
        // The UUIDs of a and b, where the card x was last seen, and how many disputes were told.
        for (steps, uuids, last_seen, disputes) in [
            ("a:x b:x", ["x", ""], "a/gpu0", 1),
            ("a:x b:x b:x -a b:x", ["x", ""], "a/gpu0", 1),
            ("a:x b:x restart b:x a:x", ["x", ""], "a/gpu0", 1),
            ("a:x -a b:x", ["x", "x"], "b/gpu0", 0),
            ("a:x -a b:x a:y", ["y", "x"], "b/gpu0", 0),
            ("a:x -a b:x a:x", ["x", ""], "a/gpu0", 1),
            ("a:x -a b:x restart b:x a:x", ["x", ""], "a/gpu0", 1),
            ("a:x -a b:x -b a:x", ["x", "x"], "a/gpu0", 0),
            ("a:x -a b:x -b a:x b:x", ["x", ""], "a/gpu0", 1),
            ("a:x b:x a:y b:x", ["y", "x"], "b/gpu0", 1),
        ] {
            let registry = play(steps);
            let uuid_on = |name: &str| registry.nodes[name].inventory.gpus[0].uuid.as_str();
            assert_eq!(["a", "b"].map(uuid_on), uuids, "{steps}");
            let sighting = registry.sightings.iter().rfind(|event| event.uuid == "x");
            assert_eq!(sighting.unwrap().device, last_seen, "{steps}");
            assert_eq!(registry.disputes.len(), disputes, "{steps}");
        }
    }

    /// The impostors of a run with these surveys, if these agents join before it ends.
    fn impostors(
        surveys: &[(&str, &str)],
        start_id: &str,
        joins: &[(&str, &str)],
    ) -> Vec<DeviceId> {
        let mut registry = play("a:x b:y");
        let inventory = |&(name, card): &(&str, &str)| hello(name, card).inventory.unwrap();
        let surveys: Vec<_> = surveys.iter().map(inventory).collect();
        for survey in &surveys {
            registry.refresh(&survey.node, start_id, survey);
        }
        for (name, card) in joins {
            let joined = registry.join(&hello(name, card), mpsc::channel(1).0, Instant::now());
            joined.unwrap();
        }
        Vec::from_iter(registry.impostors(&Evidence::new(surveys)))
    }

    #[test]
    fn a_false_claim_in_a_survey_counts_even_if_it_is_withdrawn_or_never_reaches_the_registry() {
        let surveys = [("a", "x"), ("b", "x")];
        let claimant = [DeviceId::gpu("b", 0)];
        assert_eq!(impostors(&surveys, "start", &[]), claimant);
        assert_eq!(impostors(&surveys, "start", &[("b", "y")]), claimant);
        assert_eq!(impostors(&surveys, "earlier", &[]), claimant);
    }

    #[test]
    fn a_card_that_is_moved_before_its_run_ends_keeps_its_results() {
        let swap = [("a", "new"), ("b", "x")];
        assert_eq!(
            impostors(&[("a", "x")], "start", &swap),
            [] as [DeviceId; 0]
        );
    }
}
