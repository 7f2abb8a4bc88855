//! Decides which ports are tested, and which of them belong to one rail.

use std::net::IpAddr;

use fleet_proto::ids::{self, DeviceId};
use fleet_proto::network_port::Link;
use fleet_proto::{Inventory, NetworkPort, NetworkSpec, hostlist};
use foldhash::{HashMap, HashMapExt, HashSet};
use ipnet::IpNet;

/// No more than this many addresses of one port are looked at.
const MOST_ADDRESSES: usize = 16;
const NO_ADDRESS: &str = "it has no IP address of its own";
const DOWN_ON_MOST: &str = "it is down, as on most nodes";
const OTHER_SUBNET: &str =
    "it is in another subnet than on most nodes; --routed with --ports tests it";
const NOT_LISTED: &str = "most nodes have it, and there it is absent, off or without an address";

/// One port of one node.
pub(super) struct Member<'a> {
    pub node: &'a Inventory,
    pub port: &'a NetworkPort,
    /// The address to test, unless the port is on InfiniBand.
    pub address: Option<IpAddr>,
}

impl Member<'_> {
    pub fn id(&self) -> DeviceId {
        DeviceId::port(&self.node.node, &self.port.name)
    }
}

/// A rail, with its ports in the order of their nodes.
pub(super) struct SortedRail<'a> {
    pub name: String,
    pub link: Link,
    /// It is `None` if the ports' names make the rail.
    pub subnet: Option<IpNet>,
    pub members: Vec<Member<'a>>,
}

/// Where each port belongs.
#[derive(Default)]
pub(super) struct Sorted<'a> {
    pub rails: Vec<SortedRail<'a>>,
    /// The ports that look unused, each with the reason.
    pub unused: Vec<(&'static str, DeviceId)>,
    pub misfits: Vec<(DeviceId, Misfit)>,
}

/// Why an interface is not on the rail that most nodes have it on.
#[derive(Clone, Debug)]
pub(crate) enum Misfit {
    /// Another node has this address too.
    SharedAddress(IpNet),
    /// It has this address, which overlaps the rail's subnet but has another prefix length.
    OtherPrefix(IpNet, IpNet),
}

/// What the ports of one rail have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Network<'a> {
    Subnet(IpNet),
    /// Their name, on InfiniBand or where subnets are routed.
    Name(&'a str),
    /// Only that no other node has an RDMA port of their name.
    Leftover,
}

/// The ports that have been given a rail so far.
#[derive(Default)]
struct Rails<'a> {
    /// A node may have several ports on one network. Its first is on the first rail, and so on.
    by_network: HashMap<(Link, Network<'a>), Vec<Vec<Member<'a>>>>,
}

impl<'a> Rails<'a> {
    /// The ports of one node have to be added in a row.
    fn add(&mut self, network: Network<'a>, member: Member<'a>) {
        let key = (member.port.link(), network);
        let rails = self.by_network.entry(key).or_default();
        let lacks_this_node = |rail: &&mut Vec<Member<'a>>| {
            let last = rail.last();
            last.is_none_or(|last| last.node.node != member.node.node)
        };
        match rails.iter_mut().find(lacks_this_node) {
            Some(rail) => rail.push(member),
            None => rails.push(vec![member]),
        }
    }

    /// Adapters of different makes have different names. So the RDMA ports that would be alone on
    /// their rails are tried with each other.
    fn pool_lone_rdma_ports(&mut self) {
        let mut lone = Vec::new();
        for ((link, network), rails) in &mut self.by_network {
            if link.is_rdma() && matches!(network, Network::Name(_)) {
                let is_lone = |rail: &mut Vec<Member<'_>>| rail.len() == 1 && rail[0].port.up;
                lone.extend(rails.extract_if(.., is_lone).flatten());
            }
        }
        lone.sort_by(|left, right| {
            let by_node = hostlist::compare(&left.node.node, &right.node.node);
            by_node.then_with(|| hostlist::compare(&left.port.name, &right.port.name))
        });
        for member in lone {
            self.add(Network::Leftover, member);
        }
    }

    fn named(self) -> Vec<SortedRail<'a>> {
        let mut named = Vec::new();
        for ((link, network), rails) in self.by_network {
            let has_several = rails.len() > 1;
            for (number, members) in (1..).zip(rails) {
                let mut name = match (&network, link) {
                    (Network::Subnet(subnet), Link::Ip) => subnet.to_string(),
                    (Network::Subnet(subnet), _) => format!("{subnet} RoCE"),
                    (Network::Name(name), _) => (*name).to_owned(),
                    (Network::Leftover, Link::Roce) => "RoCE".to_owned(),
                    (Network::Leftover, _) => "InfiniBand".to_owned(),
                };
                if has_several {
                    name += &format!(" #{number}");
                }
                let subnet = match network {
                    Network::Subnet(subnet) => Some(subnet),
                    Network::Name(_) | Network::Leftover => None,
                };
                named.push(SortedRail {
                    name,
                    link,
                    subnet,
                    members,
                });
            }
        }
        named.sort_by(|left, right| {
            let rdma_first = right.link.cmp(&left.link);
            rdma_first.then_with(|| hostlist::compare(&left.name, &right.name))
        });
        named
    }
}

/// How many nodes have each address, and how many have an address of their own in each subnet.
struct Census {
    nodes_by_address: HashMap<IpAddr, usize>,
    nodes_by_subnet: HashMap<IpNet, usize>,
}

impl Census {
    fn of(nodes: &[&Inventory]) -> Self {
        let addresses_by_node: Vec<Vec<IpNet>> = nodes
            .iter()
            .map(|node| listed_ports(node).flat_map(addresses).collect())
            .collect();
        let mut census = Self {
            nodes_by_address: HashMap::new(),
            nodes_by_subnet: HashMap::new(),
        };
        for of_node in &addresses_by_node {
            for address in distinct(of_node.iter().map(IpNet::addr)) {
                *census.nodes_by_address.entry(address).or_default() += 1;
            }
        }
        for of_node in &addresses_by_node {
            let own = of_node.iter().filter(|address| census.is_own(address));
            for subnet in distinct(own.map(IpNet::trunc)) {
                *census.nodes_by_subnet.entry(subnet).or_default() += 1;
            }
        }
        census
    }

    /// An address that several nodes have leads to no other node. The link to a node's BMC has one.
    fn is_own(&self, address: &IpNet) -> bool {
        self.nodes_by_address.get(&address.addr()) == Some(&1)
    }

    fn is_in_a_shared_subnet(&self, address: &IpNet) -> bool {
        self.nodes_by_subnet.get(&address.trunc()) > Some(&1)
    }
}

fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items.dedup();
    items
}

fn listed_ports(node: &Inventory) -> impl Iterator<Item = &NetworkPort> {
    node.network_ports.iter().take(ids::MAX_PORTS)
}

fn addresses(port: &NetworkPort) -> impl Iterator<Item = IpNet> {
    let listed = port.addresses.iter().take(MOST_ADDRESSES);
    listed.filter_map(|address| address.parse().ok())
}

/// The ports of a node that the run's flags allow, in the order of their names.
fn wanted_ports<'a>(network: &NetworkSpec, node: &'a Inventory) -> Vec<&'a NetworkPort> {
    let mut ports: Vec<_> = listed_ports(node).collect();
    ports.retain(|port| ids::is_port_name(&port.name) && network.takes(port));
    ports.sort_by(|left, right| hostlist::compare(&left.name, &right.name));
    ports.dedup_by_key(|port| &port.name);
    ports
}

/// Sorts the ports of `nodes`, which have to be in the order of their names. `only` is the
/// run's `--only`.
pub(super) fn sort<'a>(
    network: &NetworkSpec,
    only: &[String],
    nodes: &[&'a Inventory],
) -> Sorted<'a> {
    let census = Census::of(nodes);
    let mut sorted = Sorted::default();
    let mut rails = Rails::default();
    let chosen_names = only.iter().filter_map(|id| Some(id.split_once('/')?.1));
    let chosen_names: HashSet<_> = chosen_names.collect();
    for &node in nodes {
        for port in wanted_ports(network, node) {
            let own: Vec<_> = addresses(port).filter(|ip| census.is_own(ip)).collect();
            let shared = own.iter().find(|ip| census.is_in_a_shared_subnet(ip));
            let mut member = Member {
                node,
                port,
                address: shared.or(own.first()).map(IpNet::addr),
            };
            let was_named = !network.ports.is_empty() || chosen_names.contains(port.name.as_str());
            match (port.link(), shared) {
                (Link::Infiniband, _) => {
                    member.address = None;
                    rails.add(Network::Name(&port.name), member);
                }
                (Link::Roce, None) if own.is_empty() => {
                    sorted.unused.push((NO_ADDRESS, member.id()))
                }
                // Tunnels and uplinks to the outside have subnets of their own too.
                (Link::Ip, None) if own.is_empty() || !was_named => {}
                (_, Some(address)) if !network.routed => {
                    rails.add(Network::Subnet(address.trunc()), member);
                }
                _ => rails.add(Network::Name(&port.name), member),
            }
        }
    }
    rails.pool_lone_rdma_ports();
    for mut rail in rails.named() {
        for member in take_uncabled(&mut rail.members) {
            sorted.unused.push((DOWN_ON_MOST, member.id()));
        }
        if !rail.members.is_empty() {
            sorted.rails.push(rail);
        }
    }
    sorted.find_absentees(nodes, &census);
    sorted
}

impl Sorted<'_> {
    /// Looks at the nodes that lack a rail of interfaces which at least half of them have. A wrong
    /// address must not make a port drop out of the test unseen.
    fn find_absentees(&mut self, nodes: &[&Inventory], census: &Census) {
        let members = self.rails.iter().flat_map(|rail| &rail.members);
        let placed: HashSet<_> = members.map(Member::id).collect();
        for rail in self.rails.iter().filter(|rail| rail.link == Link::Ip) {
            let mut names: Vec<_> = rail.members.iter().map(|each| &each.port.name).collect();
            if names.len() < 2 || 2 * names.len() < nodes.len() {
                continue;
            }
            // A name that most of them have is the middle one.
            names.sort_unstable();
            let name = names[names.len() / 2];
            let on_rail: HashSet<_> = rail.members.iter().map(|each| &each.node.node).collect();
            for node in nodes.iter().filter(|node| !on_rail.contains(&node.node)) {
                let id = DeviceId::port(&node.node, name);
                // An agent that lists no port at all is explained elsewhere.
                if placed.contains(&id) || node.network_ports.is_empty() {
                    continue;
                }
                let port = listed_ports(node).find(|port| port.name == *name);
                let Some(address) = port.and_then(|port| addresses(port).next()) else {
                    self.unused.push((NOT_LISTED, id));
                    continue;
                };
                let overlaps =
                    |subnet: &IpNet| subnet.contains(&address) || address.contains(subnet);
                if !census.is_own(&address) {
                    self.misfits.push((id, Misfit::SharedAddress(address)));
                } else if let Some(subnet) = rail.subnet.filter(overlaps) {
                    self.misfits
                        .push((id, Misfit::OtherPrefix(address, subnet)));
                } else {
                    // A login node or a rack of one may be meant to be elsewhere.
                    self.unused.push((OTHER_SUBNET, id));
                }
            }
        }
    }
}

/// Takes out the ports that are down because they were never cabled. A port that has been given an
/// address is meant to be up, unless its whole rail is down.
fn take_uncabled<'a>(members: &mut Vec<Member<'a>>) -> Vec<Member<'a>> {
    let up = members.iter().filter(|member| member.port.up).count();
    let are_most_up = 2 * up > members.len();
    let is_uncabled = |member: &mut Member<'_>| {
        let is_meant_to_be_up = are_most_up || (up > 0 && member.address.is_some());
        !member.port.up && !is_meant_to_be_up
    };
    members.extract_if(.., is_uncabled).collect()
}
