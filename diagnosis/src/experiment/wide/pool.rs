//! The nodes that groups are drawn from, and every factor that their failures could follow.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{Gpu, Inventory, ReproduceSpec, hostlist};
use foldhash::HashMap;

use crate::Evidence;
use crate::attribution::factor;
use crate::experiment::placement::Shape;
use crate::experiment::{Placement, nodes};
use crate::network::LEAF_LABELS;

/// More nodes than this are left out, and so are those that the trials could not reach twice.
const MOST_NODES: usize = 1024;
const LEAST_TRIALS_A_NODE: usize = 2;
/// With fewer nodes, a label cannot be told to be another name for them.
const FEWEST_NODES_FOR_AN_ALIAS: usize = 3;

/// The attributes that a card has of its own. All others are its node's.
pub(super) const SORTS_OF_CARD: [&str; 3] = [factor::ARCH, factor::MEMORY_MIB, factor::MODEL];

/// A factor's place in [`Pool::factors`]. That of a node is also its place in [`Pool::nodes`].
pub(super) type FactorId = usize;

/// A label, a driver or a sort of card, with one of its values.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Attribute<'a> {
    pub(super) name: &'a str,
    pub(super) value: Cow<'a, str>,
}

impl<'a> Attribute<'a> {
    fn new(name: &'a str, value: impl Into<Cow<'a, str>>) -> Self {
        let value = value.into();
        Self { name, value }
    }

    pub(super) fn is_sort_of_card(&self) -> bool {
        SORTS_OF_CARD.contains(&self.name)
    }
}

/// Something that a trial has or lacks.
pub(super) enum Factor<'a> {
    Node,
    Card {
        node: FactorId,
    },
    /// Any of the trial's cards has these attributes, which all belong to the same cards.
    Shared(Vec<Attribute<'a>>),
    /// The trial's nodes differ in these labels, which all divide the nodes alike.
    Mixture {
        names: Vec<&'a str>,
        /// For each node, a number that stands for its value.
        parts: Vec<usize>,
    },
    /// A varied variable has this value.
    Setting(Attribute<'a>),
    Heated,
}

pub(super) struct PoolCard<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) factor: FactorId,
    /// Its factors of the kind [`Factor::Shared`].
    pub(super) shared: Vec<FactorId>,
    /// What no other card has, and so cannot be told apart from it.
    pub(super) unique: Vec<Attribute<'a>>,
}

pub(super) struct PoolNode<'a> {
    pub(super) inventory: &'a Inventory,
    pub(super) cards: Vec<PoolCard<'a>>,
    /// What no other node has.
    pub(super) unique: Vec<Attribute<'a>>,
}

impl<'a> PoolNode<'a> {
    pub(super) fn name(&self) -> &'a str {
        &self.inventory.node
    }

    /// Whether any of its cards has that shared factor.
    pub(super) fn has(&self, shared: FactorId) -> bool {
        self.cards.iter().any(|card| card.shared.contains(&shared))
    }
}

/// A card, by its node and its place among that node's.
type CardPlace = (FactorId, usize);

pub(super) struct Pool<'a> {
    /// In the order of their names.
    pub(super) nodes: Vec<PoolNode<'a>>,
    /// The nodes come first, then the cards, and then all others.
    pub(super) factors: Vec<Factor<'a>>,
    /// The nodes and cards that the user named. Naming a card names its node too.
    pub(super) suspects: BTreeSet<FactorId>,
    /// The first factor that is neither a node nor a card.
    pub(super) first_other: FactorId,
    by_name: HashMap<&'a str, FactorId>,
}

impl<'a> Pool<'a> {
    pub(super) fn new(spec: &'a ReproduceSpec, evidence: &'a Evidence) -> Self {
        let width = Shape::full(spec).nodes;
        let within_reach = width * spec.max_trials as usize / LEAST_TRIALS_A_NODE;
        let mut usable = nodes::ranked(spec, evidence);
        usable.truncate(within_reach.max(2 * width).min(MOST_NODES));
        usable
            .sort_by(|left, right| hostlist::compare(&left.inventory.node, &right.inventory.node));

        let mut pool = Self {
            nodes: Vec::new(),
            factors: usable.iter().map(|_| Factor::Node).collect(),
            suspects: BTreeSet::new(),
            first_other: 0,
            by_name: HashMap::default(),
        };
        for node in usable {
            pool.add_node(spec, node.inventory, &node.cards);
        }
        pool.first_other = pool.factors.len();

        let nodes = pool.nodes.iter();
        let attributes: Vec<_> = nodes.map(|node| of_node(spec, node.inventory)).collect();
        pool.add_attributes(&attributes);
        pool.add_settings(spec);
        pool
    }

    fn add_node(&mut self, spec: &ReproduceSpec, inventory: &'a Inventory, gpus: &[&'a Gpu]) {
        let node = self.nodes.len();
        let mut cards = Vec::new();
        for &gpu in gpus {
            let card = self.factors.len();
            self.factors.push(Factor::Card { node });
            if spec
                .suspects
                .iter()
                .any(|name| inventory.is_called(gpu, name))
            {
                self.suspects.extend([node, card]);
            }
            cards.push(PoolCard {
                gpu,
                factor: card,
                shared: Vec::new(),
                unique: Vec::new(),
            });
        }
        self.by_name.insert(&inventory.node, node);
        self.nodes.push(PoolNode {
            inventory,
            cards,
            unique: Vec::new(),
        });
    }

    /// Adds the factors that come from labels, drivers and sorts of card. `of_nodes` is by node.
    fn add_attributes(&mut self, of_nodes: &[Vec<Attribute<'a>>]) {
        let mut values_by_name = BTreeMap::<&str, BTreeSet<&str>>::new();
        for attribute in of_nodes.iter().flatten() {
            let values = values_by_name.entry(attribute.name).or_default();
            values.insert(&attribute.value);
        }
        // A label such as a host name only names the nodes over again.
        let most_values = self.nodes.len().max(FEWEST_NODES_FOR_AN_ALIAS) - 1;
        values_by_name
            .retain(|&name, values| name == factor::DRIVER || values.len() <= most_values);

        let mut cards_by_attribute = BTreeMap::<Attribute<'a>, Vec<CardPlace>>::new();
        for (node, own) in of_nodes.iter().enumerate() {
            let own = own
                .iter()
                .filter(|attribute| values_by_name.contains_key(attribute.name));
            for (place, card) in self.nodes[node].cards.iter().enumerate() {
                for attribute in own.clone().cloned().chain(of_card(card.gpu)) {
                    cards_by_attribute
                        .entry(attribute)
                        .or_default()
                        .push((node, place));
                }
            }
        }
        let mut attributes_by_cards = BTreeMap::<_, Vec<_>>::new();
        for (attribute, cards) in cards_by_attribute {
            attributes_by_cards
                .entry(cards)
                .or_default()
                .push(attribute);
        }
        for (cards, attributes) in attributes_by_cards {
            self.add_shared(&cards, attributes);
        }
        self.add_mixtures(of_nodes, values_by_name.into_keys());
    }

    /// Files attributes that these cards have, and no others.
    fn add_shared(&mut self, cards: &[CardPlace], attributes: Vec<Attribute<'a>>) {
        let card_count = self.first_other - self.nodes.len();
        if cards.len() == card_count {
            return;
        }
        let (first_node, first_place) = cards[0];
        let node = &mut self.nodes[first_node];
        let is_on_one_node = cards.iter().all(|&(other, _)| other == first_node);
        if is_on_one_node && cards.len() == node.cards.len() {
            node.unique = attributes;
        } else if cards.len() == 1 {
            node.cards[first_place].unique = attributes;
        } else {
            for &(node, place) in cards {
                self.nodes[node].cards[place]
                    .shared
                    .push(self.factors.len());
            }
            self.factors.push(Factor::Shared(attributes));
        }
    }

    fn add_mixtures(
        &mut self,
        of_nodes: &[Vec<Attribute<'a>>],
        names: impl Iterator<Item = &'a str>,
    ) {
        let mut names_by_parts = BTreeMap::<Vec<usize>, Vec<&str>>::new();
        for name in names {
            let mut part_by_value = HashMap::default();
            let mut parts = Vec::new();
            for own in of_nodes {
                let attribute = own.iter().find(|attribute| attribute.name == name);
                let value = attribute.map(|attribute| &attribute.value);
                let next_part = part_by_value.len();
                parts.push(*part_by_value.entry(value).or_insert(next_part));
            }
            // If one node is alone against the rest, a mixture is only that node over again.
            let in_first_part = parts.iter().filter(|&&part| part == 0).count();
            let smaller_side = in_first_part.min(parts.len() - in_first_part);
            if part_by_value.len() > 2 || smaller_side > 1 {
                names_by_parts.entry(parts).or_default().push(name);
            }
        }
        for (parts, names) in names_by_parts {
            self.factors.push(Factor::Mixture { names, parts });
        }
    }

    fn add_settings(&mut self, spec: &'a ReproduceSpec) {
        for variable in &spec.vary {
            let values: BTreeSet<_> = variable.values.iter().collect();
            for value in values {
                let setting = Attribute::new(&variable.name, value.as_str());
                self.factors.push(Factor::Setting(setting));
            }
        }
        if spec.heat {
            self.factors.push(Factor::Heated);
        }
    }

    pub(super) fn node_named(&self, name: &str) -> Option<FactorId> {
        self.by_name.get(name).copied()
    }

    pub(super) fn is_node(&self, factor: FactorId) -> bool {
        factor < self.nodes.len()
    }

    /// The factors that come from the nodes' labels and drivers.
    pub(super) fn labels(&self) -> impl Iterator<Item = FactorId> {
        (self.first_other..self.factors.len()).filter(|&id| match &self.factors[id] {
            Factor::Shared(attributes) => !attributes.iter().any(Attribute::is_sort_of_card),
            Factor::Mixture { .. } => true,
            _ => false,
        })
    }

    /// The factors that a trial has, in rising order.
    pub(super) fn factors_of(&self, placement: &Placement<'_>) -> Vec<FactorId> {
        let mut nodes = Vec::new();
        let mut factors = Vec::new();
        for share in &placement.shares {
            let Some(node) = self.node_named(&share.node.node) else {
                continue;
            };
            nodes.push(node);
            for card in &self.nodes[node].cards {
                if share.gpus.iter().any(|gpu| gpu.index == card.gpu.index) {
                    factors.push(card.factor);
                    factors.extend(&card.shared);
                }
            }
        }
        for (id, factor) in self.factors.iter().enumerate().skip(self.first_other) {
            let holds = match factor {
                Factor::Mixture { parts, .. } => nodes
                    .windows(2)
                    .any(|pair| parts[pair[0]] != parts[pair[1]]),
                Factor::Setting(Attribute { name, value }) => {
                    placement.varied.get(*name).is_some_and(|own| own == value)
                }
                Factor::Heated => placement.heat_first,
                Factor::Node | Factor::Card { .. } | Factor::Shared(_) => false,
            };
            if holds {
                factors.push(id);
            }
        }
        factors.extend(nodes);
        factors.sort_unstable();
        factors.dedup();
        factors
    }

    /// Whether `width` of these nodes can make a trial that lacks the factor.
    pub(super) fn can_avoid(&self, factor: FactorId, nodes: &[FactorId], width: usize) -> bool {
        let nodes = nodes.iter();
        let most_without = match &self.factors[factor] {
            Factor::Node => nodes.filter(|&&node| node != factor).count(),
            Factor::Shared(_) => nodes.filter(|&&node| !self.nodes[node].has(factor)).count(),
            Factor::Mixture { parts, .. } => {
                let mut sizes = vec![0; parts.len()];
                for &node in nodes {
                    sizes[parts[node]] += 1;
                }
                sizes.into_iter().max().unwrap_or(0)
            }
            Factor::Card { .. } | Factor::Setting(_) | Factor::Heated => nodes.count(),
        };
        most_without >= width
    }
}

/// A node's labels and its driver, and its leaf switch if only the topology gives that.
fn of_node<'a>(spec: &'a ReproduceSpec, node: &'a Inventory) -> Vec<Attribute<'a>> {
    let mut attributes = vec![Attribute::new(factor::DRIVER, node.driver_version())];
    for (name, value) in &node.labels {
        // A label may not pose as one of the factors that have a meaning of their own.
        if ![factor::JOB, factor::NODE, factor::DEVICE, factor::DRIVER].contains(&name.as_str()) {
            attributes.push(Attribute::new(name, value.as_str()));
        }
    }
    let has_leaf_label = LEAF_LABELS.iter().any(|&key| node.labels.contains_key(key));
    if let Some(leaf) = spec.leaves.get(&node.node).filter(|_| !has_leaf_label) {
        attributes.push(Attribute::new(LEAF_LABELS[0], leaf.as_str()));
    }
    attributes
}

fn of_card(gpu: &Gpu) -> [Attribute<'_>; 3] {
    [
        Attribute::new(factor::ARCH, gpu.arch.as_str()),
        Attribute::new(factor::MEMORY_MIB, gpu.memory_mib.to_string()),
        Attribute::new(factor::MODEL, gpu.model.as_str()),
    ]
}
