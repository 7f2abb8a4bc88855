//! Checks the network's part of a burn-in, and works out which nodes and pairs that takes.
//! It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleet_diagnosis::network::{Layout, NetworkTest, PortIndex};
use fleet_proto::network_preview::Pair;
use fleet_proto::{BurnInSpec, Inventory, Limit, ListenRange, NetworkPreview, NetworkSpec, ids};
use tonic::Status;

use crate::planner::gate::{self, Usage};
use crate::scope::require;

const MAX_STREAMS: u32 = 64;
const MAX_PORT_NAMES: usize = 64;
/// A preview is one message, so it lists at most this many pairs of each of its two rounds.
const MOST_PAIRS_LISTED: usize = 2000;

/// Refuses a test of the network that makes no sense, or is past the limits.
pub fn check(network: &NetworkSpec) -> Result<(), Status> {
    require(
        network.tcp || network.rdma || network.nccl,
        "no transport was chosen for the network",
    )?;
    require(
        network.streams <= MAX_STREAMS,
        "a flow has at most 64 streams",
    )?;
    require(
        network.ports.len() <= MAX_PORT_NAMES,
        "--ports takes at most 64 names",
    )?;
    require(
        network.listen.is_none_or(ListenRange::is_valid),
        "--listen-ports needs a range of TCP ports from 1 to 65535",
    )?;
    check_leaves(&network.leaves)
}

/// Refuses a topology with a leaf switch whose name could not be a label's value.
pub fn check_leaves(leaves: &BTreeMap<String, String>) -> Result<(), Status> {
    for leaf in leaves.values() {
        ids::check_label("leaf", leaf).map_err(|why| Status::invalid_argument(why.to_string()))?;
    }
    Ok(())
}

/// With `--only`, leaves out the nodes that are neither chosen nor needed as a port's partners.
/// Otherwise a test of one port would hold every node that was selected.
pub fn keep_partners(
    spec: &BurnInSpec,
    nodes: &mut Vec<Inventory>,
    is_online: impl Fn(&str) -> bool,
) {
    if spec.network.is_none() || spec.only.is_empty() {
        return;
    }
    let idle = nodes.iter().filter(|node| node.busy_card().is_none());
    let idle: BTreeSet<_> = idle.map(|node| node.node.as_str()).collect();
    let layout = Layout::new(spec, nodes.iter());
    let ports = layout.chosen_with_partners(|port| {
        let node = port.id.node();
        is_online(node) && idle.contains(node)
    });
    let mut wanted: BTreeSet<_> = ports.iter().map(|port| port.id.node()).collect();
    wanted.extend(spec.only.iter().map(|name| ids::node_of(name)));
    nodes.retain(|node| {
        let has_chosen_card = node.gpus.iter().any(|gpu| spec.takes("", &gpu.uuid));
        wanted.contains(node.node.as_str()) || has_chosen_card
    });
}

/// Refuses a limit under which two nodes could not be loaded together.
pub fn check_room(spec: &BurnInSpec, limits: &[Limit], nodes: &[&Inventory]) -> Result<(), Status> {
    if spec.network.is_none() || nodes.len() < 2 {
        return Ok(());
    }
    let most_watts = nodes.iter().map(|node| gate::watts(spec, node)).max();
    for limit in limits {
        let most = Usage::allowed_by(limit);
        if most.nodes < 2 || most.watts < 2 * most_watts.unwrap_or(0) {
            return Err(Status::failed_precondition(format!(
                "a flow needs two nodes at once, and the limit is {limit}: raise it, or leave the \
                 network out with --devices"
            )));
        }
    }
    Ok(())
}

/// The ports and the pairs of the test, among the nodes that are online.
pub fn preview(spec: &BurnInSpec, nodes: &[&Inventory]) -> Option<NetworkPreview> {
    spec.network.as_ref()?;
    let layout = Layout::new(spec, nodes.iter().copied());
    let test = NetworkTest::new(&layout, &[], spec.thresholds_or_usual());
    let first_round = test.pairings_due(&|_| true);
    let first_round: Vec<_> = first_round.iter().map(|pairing| pairing.ports).collect();
    let have_met: BTreeSet<_> = first_round.iter().collect();
    let mut across = test.pairs_across_if_sound(&|_| true);
    across.retain(|pair| !have_met.contains(pair));

    let describe = |&[first, second]: &[PortIndex; 2]| Pair {
        rail: layout.rail_of(first).name.clone(),
        first: layout.ports[first].id.to_string(),
        second: layout.ports[second].id.to_string(),
    };
    let listed = |pairs: &[_]| pairs.iter().take(MOST_PAIRS_LISTED).map(describe).collect();
    let not_listed = |pairs: &[_]| pairs.len().saturating_sub(MOST_PAIRS_LISTED);
    let rails = layout.rails.iter().take(ids::MAX_PORTS);
    Some(NetworkPreview {
        ports: layout.ports.len() as u32,
        rails: rails.map(|rail| rail.name.clone()).collect(),
        leaves: layout.leaves.len() as u32,
        first_round: listed(&first_round),
        across: listed(&across),
        pairs_not_listed: (not_listed(&first_round) + not_listed(&across)) as u32,
    })
}

/// Warns of `--ports`, `--only`, `--leaf-label` or a topology that fits no node.
pub fn warnings(spec: &BurnInSpec, nodes: &[&Inventory]) -> Vec<String> {
    let Some(network) = &spec.network else {
        return Vec::new();
    };
    let mut warnings = Vec::new();
    for pattern in &network.ports {
        let mut ports = nodes.iter().flat_map(|node| &node.network_ports);
        if !ports.any(|port| port.is_called(pattern)) {
            warnings.push(format!("No node has a port called {pattern}."));
        }
    }
    let listings = nodes
        .iter()
        .map(|node| (node.node.as_str(), &node.network_ports));
    let ports_by_node: HashMap<_, _> = listings.collect();
    for id in spec.only.iter().filter(|id| ids::is_port(id)) {
        let (node, name) = id.split_once('/').unwrap_or_default();
        if let Some(ports) = ports_by_node.get(node)
            && ports.iter().all(|port| port.name != name)
        {
            warnings.push(format!("{node} has no port {name} that can be tested."));
        }
    }
    let label = &network.leaf_label;
    let mut keys = nodes.iter().flat_map(|node| node.labels.keys());
    if !label.is_empty() && !keys.any(|key| key.starts_with(label)) {
        warnings.push(format!("No node has the label {label}."));
    }
    let is_placed = |node: &&Inventory| network.leaves.contains_key(&node.node);
    if !network.leaves.is_empty() && !nodes.iter().any(is_placed) {
        warnings.push("The topology names none of these nodes.".into());
    }
    warnings
}
