//! The sound cards and nodes that run beside a retest, so that a comparison can show its fault
//! again.

use std::collections::{BTreeMap, BTreeSet};

use fleet_diagnosis::{Device, DeviceKind, Node, Verdict};

/// So many sound cards are enough for a comparison.
const PEERS: usize = 3;
/// Many slow cards would make a few sound ones look like the odd ones, so there is one more peer
/// for every so many.
const CARDS_A_PEER: usize = 4;

/// What tells servers with the same model of card apart.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Build {
    cards: usize,
    ports: usize,
}

impl Build {
    /// Sorts the best company first: as many cards, and as many ports or the next number up.
    fn distance_to(self, other: Self) -> impl Ord {
        (
            other.cards != self.cards,
            other.ports < self.ports,
            other.ports.abs_diff(self.ports),
        )
    }
}

/// The devices and nodes of the earlier run, to choose from.
pub struct Candidates<'a> {
    nodes: &'a [Node],
    devices: &'a [Device],
    builds: BTreeMap<&'a str, Build>,
    /// Nodes that were unlike most. Their cards may have passed, but they would sway the majority.
    odd: &'a BTreeSet<&'a str>,
}

impl<'a> Candidates<'a> {
    pub fn new(nodes: &'a [Node], devices: &'a [Device], odd: &'a BTreeSet<&'a str>) -> Self {
        let mut builds = BTreeMap::<_, Build>::new();
        for node in nodes {
            builds.entry(node.name.as_str()).or_default().ports =
                node.infiniband_ports.unwrap_or(0) + node.roce_ports.unwrap_or(0);
        }
        for card in devices
            .iter()
            .filter(|device| device.kind == DeviceKind::Gpu)
        {
            builds.entry(card.node.as_str()).or_default().cards += 1;
        }
        Self {
            nodes,
            devices,
            builds,
            odd,
        }
    }

    fn build(&self, node: &str) -> Build {
        self.builds.get(node).copied().unwrap_or_default()
    }

    /// Chooses from `passed` cards of the same models as the `suspects`. Those with the same power
    /// limit come first, then those on the same nodes, then those on like nodes.
    pub fn peers(
        &self,
        suspects: impl Iterator<Item = &'a Device>,
        passed: &[&Device],
    ) -> BTreeSet<String> {
        let mut nodes_by_sort = BTreeMap::<_, Vec<_>>::new();
        for device in suspects {
            let sort = (
                &device.model,
                device.power_limit_w,
                self.build(&device.node),
            );
            nodes_by_sort.entry(sort).or_default().push(&device.node);
        }
        let mut company = BTreeSet::new();
        for ((model, power_limit_w, build), nodes) in nodes_by_sort {
            let wanted = PEERS + nodes.len() / CARDS_A_PEER;
            let own_nodes: BTreeSet<_> = nodes.into_iter().collect();
            let mut alike: Vec<_> = passed.iter().filter(|card| card.model == *model).collect();
            alike.sort_by_cached_key(|card| {
                let has_other_limit = card.power_limit_w != power_limit_w;
                let is_elsewhere = !own_nodes.contains(&card.node);
                let is_on_odd_node = self.odd.contains(&*card.node);
                let distance = build.distance_to(self.build(&card.node));
                (has_other_limit, is_elsewhere, is_on_odd_node, distance)
            });
            company.extend(alike.iter().take(wanted).map(|card| card.id.clone()));
        }
        company
    }

    /// Chooses `wanted` nodes that passed, for each model and build among the odd nodes of
    /// `retested`.
    pub fn sound_nodes(&self, retested: &[&Device], wanted: usize) -> BTreeSet<String> {
        let mut sorts = BTreeSet::new();
        for device in retested {
            if device.kind == DeviceKind::Gpu && self.odd.contains(&*device.node) {
                sorts.insert((&device.model, self.build(&device.node)));
            }
        }
        let mut company = BTreeSet::new();
        for (model, build) in sorts {
            let cards = self.devices.iter().filter(|device| device.model == *model);
            let with_model: BTreeSet<_> = cards.map(|card| &card.node).collect();
            let is_fit = |node: &&Node| {
                node.verdict == Verdict::Pass
                    && with_model.contains(&node.name)
                    && !self.odd.contains(node.name.as_str())
            };
            let mut alike: Vec<_> = self.nodes.iter().filter(is_fit).collect();
            alike.sort_by_cached_key(|node| build.distance_to(self.build(&node.name)));
            company.extend(alike.iter().take(wanted).map(|node| node.name.clone()));
        }
        company
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_rack_gets_enough_sound_cards_to_be_slow_beside() {
        let card = |number: usize| -> Device {
            let card = serde_json::json!({
                "id": number.to_string(), "node": "n", "kind": "gpu", "verdict": "pass",
                "tests": [], "errors": [],
            });
            serde_json::from_value(card).unwrap()
        };
        let cards: Vec<_> = (0..200).map(card).collect();
        let passed: Vec<_> = cards[64..].iter().collect();
        let odd = BTreeSet::new();
        let candidates = Candidates::new(&[], &cards, &odd);
        assert_eq!(
            [1, 64].map(|slow| candidates.peers(cards[..slow].iter(), &passed).len()),
            [3, 19]
        );
    }
}
