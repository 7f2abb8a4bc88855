//! A model fleet: its ports, its switches, and the faults that are planted in them.

use std::collections::BTreeMap;

use fastrand::Rng;
use fleet_diagnosis::network::Layout;
use fleet_proto::network_port::Link;
use fleet_proto::{BurnInSpec, Inventory, NetworkPort, NetworkSpec};

const FEWEST_NODES: f64 = 8.0;
const RAILS: [usize; 4] = [1, 2, 4, 8];
const LEAF_SIZES: [usize; 3] = [8, 16, 32];
/// How many ports of a leaf share one port's worth of uplink.
const OVERSUBSCRIPTIONS: [f64; 4] = [1.0, 1.0, 2.0, 3.0];
const LINKS: [(Link, u64); 3] = [
    (Link::Infiniband, 400_000),
    (Link::Roce, 200_000),
    (Link::Ip, 25_000),
];
const SHARE_WITH_TOPOLOGY: f64 = 0.8;
const SHARE_WITH_NO_FAULT: f64 = 0.2;
const SHARE_WITH_A_BAD_NODE: f64 = 0.25;
const SHARE_WITH_A_BAD_UPLINK: f64 = 0.5;
/// A fleet has one bad port, and up to one more for this many ports.
const PORTS_PER_FAULT: usize = 100;
const MOST_BAD_PORTS: usize = 50;

/// A port, by the number of its node and of its rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub node: usize,
    pub rail: usize,
}

/// What is wrong with a port.
#[derive(Clone, Copy, Debug)]
pub enum PortFault {
    /// It receives at this share of its rate, and sends at it too unless `is_one_way`.
    Slow { share: f64, is_one_way: bool },
    /// It loses this share of the packets that are sent to it, and keeps its speed.
    Lossy(f64),
    /// It damages data in this share of its flows.
    Corrupts(f64),
    /// It has a link, and carries nothing.
    Cut,
    /// It has no link.
    Down,
}

/// The uplinks of one leaf on one rail, which carry only a share of what they should.
#[derive(Clone, Copy, Debug)]
pub struct BadUplink {
    pub leaf: usize,
    pub rail: usize,
    pub share: f64,
}

/// A fleet, with the truth that the planner is not told.
#[derive(Debug)]
pub struct Fleet {
    pub nodes: usize,
    pub rails: usize,
    pub leaf_size: usize,
    pub oversubscription: f64,
    pub link: Link,
    pub mbit_per_s: u64,
    /// The nodes have labels that name their leaves.
    pub has_topology: bool,
    pub bad_ports: BTreeMap<Place, PortFault>,
    /// All its ports run at this share of their rate.
    pub bad_node: Option<(usize, f64)>,
    pub bad_uplink: Option<BadUplink>,
}

/// A number drawn evenly from `low` to `high`.
pub fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low + (high - low) * rng.f64()
}

fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Fleet {
    /// Each tenfold range of sizes, up to `most_nodes`, is as likely as any other.
    pub fn draw(rng: &mut Rng, most_nodes: usize) -> Self {
        let log_nodes = between(rng, FEWEST_NODES.ln(), (most_nodes as f64).ln());
        let (link, mbit_per_s) = one_of(rng, &LINKS);
        let mut fleet = Self {
            nodes: log_nodes.exp().round() as usize,
            rails: one_of(rng, &RAILS),
            leaf_size: one_of(rng, &LEAF_SIZES),
            oversubscription: one_of(rng, &OVERSUBSCRIPTIONS),
            link,
            mbit_per_s,
            has_topology: rng.f64() < SHARE_WITH_TOPOLOGY,
            bad_ports: BTreeMap::new(),
            bad_node: None,
            bad_uplink: None,
        };
        if rng.f64() >= SHARE_WITH_NO_FAULT {
            fleet.plant_faults(rng);
        }
        fleet
    }

    fn plant_faults(&mut self, rng: &mut Rng) {
        if self.rails > 1 && rng.f64() < SHARE_WITH_A_BAD_NODE {
            self.bad_node = Some((rng.usize(..self.nodes), between(rng, 0.2, 0.6)));
        }
        let full_leaves = self.nodes / self.leaf_size;
        if full_leaves > 2 && rng.f64() < SHARE_WITH_A_BAD_UPLINK {
            self.bad_uplink = Some(BadUplink {
                leaf: rng.usize(..full_leaves),
                rail: rng.usize(..self.rails),
                share: between(rng, 0.02, 0.5),
            });
        }
        let most = (1 + self.nodes * self.rails / PORTS_PER_FAULT).min(MOST_BAD_PORTS);
        for _ in 0..rng.usize(1..=most) {
            let place = Place {
                node: rng.usize(..self.nodes),
                rail: rng.usize(..self.rails),
            };
            if !self.is_bad(place) {
                self.bad_ports.insert(place, self.draw_port_fault(rng));
            }
        }
    }

    fn draw_port_fault(&self, rng: &mut Rng) -> PortFault {
        match rng.u8(..8) {
            0 | 1 => PortFault::Lossy(between(rng, 0.002, 0.03)),
            2 => PortFault::Corrupts(one_of(rng, &[1.0, 1.0, 0.9])),
            // An InfiniBand port that carries nothing does not stay active.
            3 if self.link != Link::Infiniband => PortFault::Cut,
            3 | 4 => PortFault::Down,
            _ => PortFault::Slow {
                share: between(rng, 0.1, 0.6),
                is_one_way: rng.bool(),
            },
        }
    }

    /// Whether a fault was planted in that port, or in its node.
    pub fn is_bad(&self, place: Place) -> bool {
        let is_on_bad_node = self.bad_node.is_some_and(|(node, _)| node == place.node);
        is_on_bad_node || self.bad_ports.contains_key(&place)
    }

    pub fn leaf_of(&self, place: Place) -> usize {
        place.node / self.leaf_size
    }

    /// What the planner is told of the fleet, and the true place of each of its ports.
    pub fn layout(&self) -> (Layout, Vec<Place>) {
        let network = NetworkSpec {
            tcp: true,
            rdma: true,
            ..NetworkSpec::default()
        };
        let spec = BurnInSpec {
            network: Some(network),
            ..BurnInSpec::default()
        };
        let inventories: Vec<_> = (0..self.nodes).map(|node| self.inventory(node)).collect();
        let layout = Layout::new(&spec, &inventories);
        let number_in = |name: &str| name[1..].parse().unwrap_or(usize::MAX);
        let places = layout.ports.iter().map(|port| Place {
            node: number_in(port.id.node()),
            rail: number_in(&port.facts.name),
        });
        let places = places.collect();
        (layout, places)
    }

    fn inventory(&self, node: usize) -> Inventory {
        let ports = (0..self.rails).map(|rail| self.port(Place { node, rail }));
        let mut inventory = Inventory {
            node: format!("n{node}"),
            network_ports: ports.collect(),
            ..Inventory::default()
        };
        if self.has_topology {
            let leaf = leaf_name(node / self.leaf_size);
            inventory.labels.insert("leaf".into(), leaf);
        }
        inventory
    }

    fn port(&self, place: Place) -> NetworkPort {
        let mut port = NetworkPort {
            name: format!("p{}", place.rail),
            link: self.link.into(),
            up: !matches!(self.bad_ports.get(&place), Some(PortFault::Down)),
            mbit_per_s: self.mbit_per_s,
            ..NetworkPort::default()
        };
        if self.link != Link::Infiniband {
            let [high, low] = (place.node as u16 + 1).to_be_bytes();
            port.addresses = vec![format!("10.{}.{high}.{low}/16", place.rail)];
        }
        port
    }
}

/// The label of a leaf's nodes.
pub fn leaf_name(leaf: usize) -> String {
    format!("s{leaf}")
}
