//! Keeps the nodes under load within the limits on their number and their power.

use std::collections::{HashMap, HashSet};

use fleet_diagnosis::{Evidence, NodeEvidence};
use fleet_proto::{BurnInSpec, Gpu, Inventory, Limit};

use super::Surroundings;

/// Assumed of a card that states no power limit. Those that lack the sensor are small ones.
const UNKNOWN_WATTS: u32 = 300;

/// The cards of a node that the run loads.
pub fn cards<'a>(
    spec: &'a BurnInSpec,
    node: &'a Inventory,
) -> impl Iterator<Item = &'a Gpu> + Clone {
    node.gpus.iter().filter(|gpu| {
        spec.gpus && (spec.only.is_empty() || spec.takes(&node.gpu_id(gpu.index), &gpu.uuid))
    })
}

/// The most that those cards may draw.
pub fn watts(spec: &BurnInSpec, node: &Inventory) -> u64 {
    cards(spec, node)
        .map(|gpu| u64::from(gpu.power_limit_w.unwrap_or(UNKNOWN_WATTS)))
        .sum()
}

/// The limits that the run sets for itself, `--max-parallel` among them.
pub fn own_limits(spec: &BurnInSpec) -> Vec<Limit> {
    let mut limits = Vec::new();
    if spec.max_parallel > 0 {
        limits.push(Limit {
            nodes: spec.max_parallel,
            ..Limit::default()
        });
    }
    limits.extend_from_slice(&spec.limits);
    limits
}

/// The node's value of the label that the limit goes by. Nodes that lack it form one more group.
pub fn group<'a>(limit: &Limit, node: &'a Inventory) -> Option<&'a str> {
    node.labels.get(&limit.label).map(String::as_str)
}

/// An amount of load.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// The number of nodes under load.
    pub nodes: u32,
    /// The most that their cards may draw.
    pub watts: u64,
}

impl Usage {
    /// The most that a limit allows in each of its groups.
    pub fn allowed_by(limit: &Limit) -> Self {
        Self {
            nodes: if limit.nodes == 0 {
                u32::MAX
            } else {
                limit.nodes
            },
            watts: if limit.watts == 0 {
                u64::MAX
            } else {
                limit.watts
            },
        }
    }

    fn add_node(&mut self, watts: u64) {
        self.nodes += 1;
        self.watts += watts;
    }

    fn is_within(self, most: Self) -> bool {
        self.nodes <= most.nodes && self.watts <= most.watts
    }
}

/// One limit, and how much of it each group is using.
struct Meter<'a> {
    limit: Limit,
    used: HashMap<Option<&'a str>, Usage>,
}

impl<'a> Meter<'a> {
    fn new(limit: Limit) -> Self {
        Self {
            limit,
            used: HashMap::new(),
        }
    }

    fn add(&mut self, node: &'a Inventory, watts: u64) {
        self.used
            .entry(group(&self.limit, node))
            .or_default()
            .add_node(watts);
    }

    /// Whether these nodes fit beside the present load.
    fn has_room(&self, spec: &BurnInSpec, nodes: &[&NodeEvidence]) -> bool {
        self.fits(spec, nodes, |group| {
            self.used.get(&group).copied().unwrap_or_default()
        })
    }

    /// Whether these nodes would fit if nothing else were running.
    fn could_have_room(&self, spec: &BurnInSpec, nodes: &[&NodeEvidence]) -> bool {
        self.fits(spec, nodes, |_| Usage::default())
    }

    fn fits(
        &self,
        spec: &BurnInSpec,
        nodes: &[&NodeEvidence],
        used: impl Fn(Option<&str>) -> Usage,
    ) -> bool {
        let mut usage_by_group = HashMap::new();
        for node in nodes {
            let group = group(&self.limit, &node.inventory);
            let usage = usage_by_group.entry(group).or_insert_with(|| used(group));
            usage.add_node(watts(spec, &node.inventory));
        }
        let most = Usage::allowed_by(&self.limit);
        usage_by_group
            .into_values()
            .all(|usage| usage.is_within(most))
    }
}

/// Lets nodes start for as long as every limit has room. It lasts for one round of planning.
pub struct Gate<'a> {
    spec: &'a BurnInSpec,
    meters: Vec<Meter<'a>>,
    /// The nodes of this run that have work.
    loaded: HashSet<&'a str>,
    is_holding_back: bool,
}

impl<'a> Gate<'a> {
    /// Counts what is under load already, in this run and outside it.
    pub fn new(spec: &'a BurnInSpec, evidence: &'a Evidence, around: &Surroundings<'a>) -> Self {
        let mut meters: Vec<_> = around.limits.iter().cloned().map(Meter::new).collect();
        for meter in &mut meters {
            for other in around.loaded_elsewhere {
                meter.add(other.inventory, other.watts);
            }
        }
        meters.extend(own_limits(spec).into_iter().map(Meter::new));

        let mut gate = Self {
            spec,
            meters,
            loaded: HashSet::new(),
            is_holding_back: false,
        };
        for node in evidence.nodes.values().filter(|node| node.is_working()) {
            gate.count(node);
        }
        gate
    }

    fn count(&mut self, node: &'a NodeEvidence) {
        self.loaded.insert(node.name());
        for meter in &mut self.meters {
            meter.add(&node.inventory, watts(self.spec, &node.inventory));
        }
    }

    /// Admits all the nodes of a step, or none of them. A node that has work already takes no more
    /// room.
    pub fn admit(&mut self, nodes: &[&'a NodeEvidence]) -> bool {
        let mut new = nodes.to_vec();
        new.retain(|node| !self.is_loaded(node));
        if self
            .meters
            .iter()
            .all(|meter| meter.has_room(self.spec, &new))
        {
            for node in new {
                self.count(node);
            }
            return true;
        }
        self.is_holding_back |= self.could_admit(nodes);
        false
    }

    /// Whether these nodes would be admitted together if nothing else were running.
    pub fn could_admit(&self, nodes: &[&NodeEvidence]) -> bool {
        let mut meters = self.meters.iter();
        meters.all(|meter| meter.could_have_room(self.spec, nodes))
    }

    /// Whether the node has a task of this run, or has just been admitted.
    pub fn is_loaded(&self, node: &NodeEvidence) -> bool {
        self.loaded.contains(node.name())
    }

    /// Whether no node has.
    pub fn is_idle(&self) -> bool {
        self.loaded.is_empty()
    }

    /// Whether it has turned away a step that will fit later.
    pub fn is_holding_back(&self) -> bool {
        self.is_holding_back
    }
}
