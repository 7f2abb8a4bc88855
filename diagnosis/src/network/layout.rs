//! The ports of a run, sorted into rails and leaves.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fleet_proto::ids::DeviceId;
use fleet_proto::network_port::Link;
use fleet_proto::{BurnInSpec, Inventory, NetworkPort, NetworkSpec, hostlist};
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;

use super::rails::{self, Member, Misfit};
use super::standing::LEAST_PARTNERS;
use crate::Evidence;

/// The labels that name a node's leaf switch, unless the run names another.
pub(crate) const LEAF_LABELS: [&str; 3] = ["leaf", "switch", "network.topology.nvidia.com/leaf"];
/// A port that is tested by itself gets this many partners: one for each round.
const PARTNERS_OF_A_CHOSEN_PORT: usize = 5;

/// A port's place in [`Layout::ports`].
pub type PortIndex = usize;

/// One port that the run tests.
#[derive(Clone, Debug)]
pub struct Port {
    /// Such as `n02/mlx5_3`.
    pub id: DeviceId,
    /// What its node's survey says of it.
    pub facts: NetworkPort,
    /// The address that its flows use. It is empty for InfiniBand.
    pub address: String,
    /// Its place in [`Layout::rails`].
    pub rail: usize,
    /// Its place in [`Layout::leaves`], if the topology is known.
    pub leaf: Option<usize>,
    /// For an RDMA port, the interface that shares its cable, if that is tested too.
    pub interface: Option<PortIndex>,
    /// `--only` takes it. Any other port is there as a partner.
    pub is_chosen: bool,
    /// Its facts are from before the run, because its node was never surveyed.
    pub(super) is_stale: bool,
    /// Its place on the rail by the name of its node.
    pub(super) place_by_name: usize,
}

/// Ports that can reach each other, at most one of each node.
#[derive(Clone, Debug)]
pub struct Rail {
    /// Its subnet, or the name of its ports.
    pub name: String,
    /// What its ports are.
    pub link: Link,
    /// Its ports, by leaf, then by the rate of a cable, and then by the name of the node.
    pub ports: Range<PortIndex>,
    /// It is `None` if the ports' names make the rail.
    pub(super) subnet: Option<IpNet>,
    /// The highest rate that the cables of two of its ports have.
    top_shared_mbit_per_s: u64,
}

/// Every port of a run.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// Rail after rail.
    pub ports: Vec<Port>,
    /// The RDMA rails come first.
    pub rails: Vec<Rail>,
    /// The names of the leaf switches.
    pub leaves: Vec<String>,
    /// The most that one flow may send, if that is limited.
    pub max_mbit_per_s: Option<u64>,
    /// The ports that look unused, and so are not tested, by the reason.
    pub(crate) unused: BTreeMap<&'static str, Vec<DeviceId>>,
    /// The interfaces that most nodes have on a rail, and that their addresses keep off it.
    pub(crate) misfits: Vec<(DeviceId, Misfit)>,
    indexes: HashMap<DeviceId, PortIndex>,
    nodes: HashSet<String>,
}

impl Layout {
    /// The ports of these nodes that `spec` tests. There are none unless it asks for the network.
    pub fn new<'a>(spec: &BurnInSpec, nodes: impl IntoIterator<Item = &'a Inventory>) -> Self {
        let mut layout = Self::default();
        let Some(network) = &spec.network else {
            return layout;
        };
        layout.max_mbit_per_s = Some(network.max_mbit_per_s).filter(|&most| most > 0);
        let mut nodes: Vec<_> = nodes.into_iter().collect();
        nodes.sort_by(|left, right| hostlist::compare(&left.node, &right.node));

        let sorted = rails::sort(network, &spec.only, &nodes);
        let mut leaf_indexes = BTreeMap::new();
        for rail in sorted.rails {
            if rail
                .members
                .iter()
                .any(|member| is_chosen(spec, &member.id()))
            {
                layout.add_rail(spec, network, rail, &mut leaf_indexes);
            }
        }
        for (why, id) in sorted.unused {
            if is_chosen(spec, &id) {
                layout.unused.entry(why).or_default().push(id);
            }
        }
        layout.misfits = sorted.misfits;
        layout.misfits.retain(|(id, _)| is_chosen(spec, id));
        layout.index_ports();
        layout
    }

    /// The ports of a run that has begun.
    pub fn of_run(spec: &BurnInSpec, evidence: &Evidence) -> Self {
        let mut layout = Self::new(spec, evidence.nodes.values().map(|node| &node.inventory));
        let is_surveyed = |id: &DeviceId| {
            let node = evidence.nodes.get(id.node());
            node.is_some_and(|node| node.surveyed)
        };
        for port in &mut layout.ports {
            port.is_stale = !is_surveyed(&port.id);
        }
        layout.misfits.retain(|(id, _)| is_surveyed(id));
        layout
    }

    fn index_ports(&mut self) {
        for (index, port) in self.ports.iter().enumerate() {
            self.indexes.insert(port.id.clone(), index);
            self.nodes.insert(port.id.node().into());
        }
        for port in self.ports.iter_mut().filter(|port| port.facts.is_rdma()) {
            let id = DeviceId::port(port.id.node(), &port.facts.interface);
            port.interface = self.indexes.get(&id).copied();
        }
    }

    /// The place of the port with that id, if the run tests it.
    pub(crate) fn index_of(&self, id: &str) -> Option<PortIndex> {
        self.indexes.get(id).copied()
    }

    /// Whether the run tests any port of that node.
    pub(crate) fn has_node(&self, name: &str) -> bool {
        self.nodes.contains(name)
    }

    fn add_rail<'a>(
        &mut self,
        spec: &BurnInSpec,
        network: &'a NetworkSpec,
        rail: rails::SortedRail<'a>,
        leaf_indexes: &mut BTreeMap<&'a str, usize>,
    ) {
        let mut ports = Vec::with_capacity(rail.members.len());
        for (place_by_name, member) in rail.members.iter().enumerate() {
            let leaf = leaf_of(network, member).map(|name| {
                *leaf_indexes.entry(name).or_insert_with(|| {
                    self.leaves.push(name.into());
                    self.leaves.len() - 1
                })
            });
            ports.push(Port {
                id: member.id(),
                facts: member.port.clone(),
                address: member.address.map(|ip| ip.to_string()).unwrap_or_default(),
                rail: self.rails.len(),
                leaf,
                interface: None,
                is_chosen: is_chosen(spec, &member.id()),
                is_stale: false,
                place_by_name,
            });
        }
        ports.sort_by_key(|port| (port.leaf, port.facts.cable_mbit_per_s()));

        let up = ports.iter().filter(|port| port.facts.up);
        let mut rates: Vec<_> = up.map(|port| port.facts.cable_mbit_per_s()).collect();
        rates.sort_unstable();
        rates.pop();
        let first = self.ports.len();
        self.ports.extend(ports);
        self.rails.push(Rail {
            name: rail.name,
            link: rail.link,
            subnet: rail.subnet,
            ports: first..self.ports.len(),
            top_shared_mbit_per_s: rates.pop().unwrap_or(0),
        });
    }

    /// The rail that a port is on.
    pub fn rail_of(&self, port: PortIndex) -> &Rail {
        &self.rails[self.ports[port].rail]
    }

    /// The name of a port's leaf switch, if the topology is known.
    pub fn leaf_name(&self, port: PortIndex) -> Option<&str> {
        Some(&self.leaves[self.ports[port].leaf?])
    }

    /// Whether `partner`'s link is fast enough to show `port` at its best. A bond may use only one
    /// of its cables.
    pub(super) fn can_keep_up(&self, partner: PortIndex, port: PortIndex) -> bool {
        let own_rate = self.ports[port].facts.cable_mbit_per_s();
        let wanted = own_rate.min(self.rail_of(port).top_shared_mbit_per_s);
        let partners_rate = self.ports[partner].facts.cable_mbit_per_s();
        partners_rate == 0 || partners_rate >= wanted
    }

    /// The ports of a rail, leaf by leaf. Those with no known leaf count as one more.
    pub(super) fn ports_by_leaf(&self, rail: &Rail) -> Vec<Range<PortIndex>> {
        let ports = &self.ports[rail.ports.clone()];
        let mut first = rail.ports.start;
        let mut leaves = Vec::new();
        for alike in ports.chunk_by(|left, right| left.leaf == right.leaf) {
            leaves.push(first..first + alike.len());
            first += alike.len();
        }
        leaves
    }

    /// The chosen ports, and for each the nearest others that `is_fit` accepts. Those are enough
    /// to test it, so a test of one port need not take the whole fleet.
    pub fn chosen_with_partners(&self, is_fit: impl Fn(&Port) -> bool) -> Vec<&Port> {
        let mut taken = Vec::new();
        for rail in &self.rails {
            let (chosen, mut others): (Vec<_>, Vec<_>) = rail
                .ports
                .clone()
                .partition(|&port| self.ports[port].is_chosen);
            others.retain(|&port| self.ports[port].facts.up && is_fit(&self.ports[port]));
            let mut partners = BTreeSet::new();
            let mut fit_by_rate = BTreeMap::new();
            for &port in &chosen {
                let fit = fit_by_rate.entry(self.ports[port].facts.cable_mbit_per_s());
                let fit = fit.or_insert_with(|| self.fast_enough_for(port, &others));
                partners.extend(self.nearest(port, fit));
            }

            // The usual speed must not be that of the chosen ports, which may all be slow.
            for &other in &others {
                if partners.len() < chosen.len() {
                    partners.insert(other);
                }
            }
            taken.extend(chosen.into_iter().chain(partners));
        }
        taken.into_iter().map(|port| &self.ports[port]).collect()
    }

    /// Those of `others` that can keep up with `port`, or all of them if too few can.
    fn fast_enough_for(&self, port: PortIndex, others: &[PortIndex]) -> Vec<PortIndex> {
        let mut fast = others.to_vec();
        fast.retain(|&other| self.can_keep_up(other, port));
        if fast.len() < LEAST_PARTNERS {
            return others.to_vec();
        }
        fast
    }

    /// The ports among `sorted` that would be the partners of `port`. Its own leaf comes first.
    fn nearest(&self, port: PortIndex, sorted: &[PortIndex]) -> Vec<PortIndex> {
        let place = sorted.partition_point(|&other| other < port);
        let from = place.saturating_sub(PARTNERS_OF_A_CHOSEN_PORT);
        let to = sorted.len().min(place + PARTNERS_OF_A_CHOSEN_PORT);
        let mut nearest = sorted[from..to].to_vec();
        nearest.sort_by_key(|&other| {
            let is_on_another_leaf = self.ports[other].leaf != self.ports[port].leaf;
            (is_on_another_leaf, other.abs_diff(port))
        });
        nearest.truncate(PARTNERS_OF_A_CHOSEN_PORT);
        nearest
    }
}

fn is_chosen(spec: &BurnInSpec, id: &DeviceId) -> bool {
    spec.only.is_empty() || spec.takes(id, "")
}

/// Where each rail has switches of its own, a label such as `leaf.mlx5_3` names one port's leaf.
fn leaf_of<'a>(network: &'a NetworkSpec, member: &Member<'a>) -> Option<&'a str> {
    let labels = &member.node.labels;
    let by_label = |key: &str| {
        let of_port = labels.get(&format!("{key}.{}", member.port.name));
        of_port.or_else(|| labels.get(key))
    };
    let labelled = if labels.is_empty() {
        None
    } else if network.leaf_label.is_empty() {
        LEAF_LABELS.into_iter().find_map(by_label)
    } else {
        by_label(&network.leaf_label)
    };
    let leaf = labelled.or_else(|| network.leaves.get(&member.node.node))?;
    Some(leaf)
}
