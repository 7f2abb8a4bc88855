//! The ports of a run, sorted into rails and leaves.

use std::collections::BTreeMap;
use std::ops::Range;

use fleet_proto::ids::DeviceId;
use fleet_proto::network_port::Link;
use fleet_proto::{BurnInSpec, Inventory, NetworkPort, NetworkSpec, hostlist};
use foldhash::HashMap;

use super::rails::{self, Member};

/// The labels that name a node's leaf switch, unless the run names another.
const LEAF_LABELS: [&str; 3] = ["leaf", "switch", "network.topology.nvidia.com/leaf"];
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
}

/// Ports that can reach each other, at most one of each node.
#[derive(Clone, Debug)]
pub struct Rail {
    /// Its subnet, or the name of its ports.
    pub name: String,
    /// What its ports are.
    pub link: Link,
    /// Its ports, by leaf, then by rate, and then by the name of the node.
    pub ports: Range<PortIndex>,
    /// The highest rate that two of its ports have.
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

        let sorted = rails::sort(network, &nodes);
        let mut leaf_indexes = BTreeMap::new();
        for rail in sorted.rails {
            if rail.members.iter().any(|member| is_chosen(spec, member)) {
                layout.add_rail(spec, network, rail, &mut leaf_indexes);
            }
        }
        for (why, member) in sorted.unused {
            if is_chosen(spec, &member) {
                layout.unused.entry(why).or_default().push(member.id());
            }
        }
        layout.find_interfaces();
        layout
    }

    fn find_interfaces(&mut self) {
        let numbered = self.ports.iter().enumerate();
        let interfaces = numbered.filter(|(_, port)| !port.facts.is_rdma());
        let index_of: HashMap<_, _> = interfaces
            .map(|(index, port)| (port.id.clone(), index))
            .collect();
        for port in self.ports.iter_mut().filter(|port| port.facts.is_rdma()) {
            let id = DeviceId::port(port.id.node(), &port.facts.interface);
            port.interface = index_of.get(&id).copied();
        }
    }

    fn add_rail<'a>(
        &mut self,
        spec: &BurnInSpec,
        network: &'a NetworkSpec,
        rail: rails::SortedRail<'a>,
        leaf_indexes: &mut BTreeMap<&'a str, usize>,
    ) {
        let mut ports = Vec::with_capacity(rail.members.len());
        for member in &rail.members {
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
                is_chosen: is_chosen(spec, member),
            });
        }
        ports.sort_by_key(|port| (port.leaf, port.facts.mbit_per_s));

        let up = ports.iter().filter(|port| port.facts.up);
        let mut rates: Vec<_> = up.map(|port| port.facts.mbit_per_s).collect();
        rates.sort_unstable();
        rates.pop();
        let first = self.ports.len();
        self.ports.extend(ports);
        self.rails.push(Rail {
            name: rail.name,
            link: rail.link,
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

    /// Whether `partner`'s link is fast enough to show `port` at its best.
    pub(super) fn can_keep_up(&self, partner: PortIndex, port: PortIndex) -> bool {
        let own_rate = self.ports[port].facts.mbit_per_s;
        let wanted = own_rate.min(self.rail_of(port).top_shared_mbit_per_s);
        let partners_rate = self.ports[partner].facts.mbit_per_s;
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
        let mut is_taken = vec![false; self.ports.len()];
        for rail in &self.rails {
            let can_partner = |&index: &PortIndex| {
                let port = &self.ports[index];
                port.facts.up && is_fit(port)
            };
            let fit: Vec<_> = rail.ports.clone().filter(can_partner).collect();
            for chosen in rail
                .ports
                .clone()
                .filter(|&port| self.ports[port].is_chosen)
            {
                is_taken[chosen] = true;
                for partner in self.nearest(chosen, &fit) {
                    is_taken[partner] = true;
                }
            }
        }
        let taken = self.ports.iter().zip(is_taken).filter(|(_, taken)| *taken);
        taken.map(|(port, _)| port).collect()
    }

    /// The ports among `sorted` that would be the partners of `port`. Its own leaf comes first.
    fn nearest(&self, port: PortIndex, sorted: &[PortIndex]) -> Vec<PortIndex> {
        let place = sorted.partition_point(|&other| other < port);
        let from = place.saturating_sub(PARTNERS_OF_A_CHOSEN_PORT);
        let to = sorted.len().min(place + PARTNERS_OF_A_CHOSEN_PORT + 1);
        let mut nearest = sorted[from..to].to_vec();
        nearest.retain(|&other| other != port);
        nearest.sort_by_key(|&other| {
            let is_on_another_leaf = self.ports[other].leaf != self.ports[port].leaf;
            (is_on_another_leaf, other.abs_diff(port))
        });
        nearest.truncate(PARTNERS_OF_A_CHOSEN_PORT);
        nearest
    }
}

fn is_chosen(spec: &BurnInSpec, member: &Member<'_>) -> bool {
    spec.only.is_empty() || spec.takes(&member.id(), "")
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
