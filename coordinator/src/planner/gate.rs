//! Keeps the nodes under load within the limits on their number and their power.

use std::collections::{HashMap, HashSet};

use fleet_diagnosis::{Evidence, NodeEvidence};
use fleet_proto::{BurnInSpec, Gpu, Inventory, Limit};

use super::Surroundings;

/// For a card that states no power limit. Those that lack the sensor are small ones.
const UNKNOWN_WATTS: u32 = 300;

pub fn cards<'a>(
    spec: &'a BurnInSpec,
    node: &'a Inventory,
) -> impl Iterator<Item = &'a Gpu> + Clone {
    node.gpus.iter().filter(|gpu| {
        spec.gpus && (spec.only.is_empty() || spec.takes(&node.gpu_id(gpu.index), &gpu.uuid))
    })
}

pub fn watts(spec: &BurnInSpec, node: &Inventory) -> u64 {
    cards(spec, node)
        .map(|gpu| u64::from(gpu.power_limit_w.unwrap_or(UNKNOWN_WATTS)))
        .sum()
}

pub fn own_limits(spec: &BurnInSpec) -> impl Iterator<Item = Limit> {
    let parallel = (spec.max_parallel > 0).then(|| Limit {
        nodes: spec.max_parallel,
        ..Limit::default()
    });
    parallel.into_iter().chain(spec.limits.iter().cloned())
}

pub fn group<'a>(limit: &Limit, node: &'a Inventory) -> Option<&'a str> {
    node.labels.get(&limit.label).map(String::as_str)
}

/// The most nodes and the most watts.
pub fn ceilings(limit: &Limit) -> (u32, u64) {
    (
        if limit.nodes == 0 {
            u32::MAX
        } else {
            limit.nodes
        },
        if limit.watts == 0 {
            u64::MAX
        } else {
            limit.watts
        },
    )
}

struct Meter<'a> {
    limit: Limit,
    /// Nodes and watts.
    used: HashMap<Option<&'a str>, (u32, u64)>,
}

impl<'a> Meter<'a> {
    fn add(&mut self, node: &'a Inventory, watts: u64) {
        let used = self.used.entry(group(&self.limit, node)).or_default();
        *used = (used.0 + 1, used.1 + watts);
    }

    fn has_room(&self, node: &Inventory, watts: u64) -> bool {
        let used = self
            .used
            .get(&group(&self.limit, node))
            .copied()
            .unwrap_or_default();
        let most = ceilings(&self.limit);
        used.0 < most.0 && used.1 + watts <= most.1
    }
}

pub struct Gate<'a> {
    spec: &'a BurnInSpec,
    meters: Vec<Meter<'a>>,
    /// Those of this run that have work.
    pub nodes: HashSet<&'a str>,
    /// It has turned a node away that will fit later.
    pub is_holding_back: bool,
}

impl<'a> Gate<'a> {
    pub fn new(spec: &'a BurnInSpec, evidence: &'a Evidence, around: &Surroundings<'a>) -> Self {
        let meter = |limit| Meter {
            limit,
            used: HashMap::new(),
        };
        let mut meters: Vec<_> = around.limits.iter().cloned().map(meter).collect();
        for &(node, watts) in around.others {
            meters.iter_mut().for_each(|meter| meter.add(node, watts));
        }
        meters.extend(own_limits(spec).map(meter));
        let mut gate = Self {
            spec,
            meters,
            nodes: HashSet::new(),
            is_holding_back: false,
        };
        evidence
            .nodes
            .values()
            .filter(|node| node.is_working())
            .for_each(|node| gate.count(node));
        gate
    }

    fn count(&mut self, node: &'a NodeEvidence) {
        self.nodes.insert(node.name());
        self.meters
            .iter_mut()
            .for_each(|meter| meter.add(&node.inventory, watts(self.spec, &node.inventory)));
    }

    pub fn admit(&mut self, node: &'a NodeEvidence) -> bool {
        if self.nodes.contains(node.name()) {
            return true;
        }
        let watts = watts(self.spec, &node.inventory);
        let fits = self
            .meters
            .iter()
            .all(|meter| meter.has_room(&node.inventory, watts));
        if fits {
            self.count(node);
        }
        self.is_holding_back |= !fits
            && self
                .meters
                .iter()
                .all(|meter| watts <= ceilings(&meter.limit).1);
        fits
    }
}
