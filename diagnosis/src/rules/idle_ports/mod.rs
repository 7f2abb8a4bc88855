//! RDMA ports that the run sends no traffic through: their number and rates beside those of
//! similar nodes, and the errors that they count meanwhile.

mod family;
mod norm;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use fleet_proto::ids::DeviceId;
use fleet_proto::{Port, hostlist, text};

use self::family::{Family, NodePorts};
use self::norm::Norm;
pub(crate) use self::norm::sound_nodes_needed;
use super::{Case, Judgement, Outcome};
use crate::{NodeEvidence, Verdict};

/// One error in 10^12 bits, as NVSentinel takes it from the InfiniBand standard.
const MOST_ERRORS_PER_HOUR: f64 = 120.0;
const MS_PER_HOUR: f64 = 3_600_000.0;

/// The nodes whose InfiniBand ports are odd, but not enough so for a finding.
#[derive(Default)]
struct Doubts<'a> {
    with_unjudged_port: Vec<&'a str>,
    with_fewer_ports: Vec<&'a str>,
}

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    let mut doubts = Doubts::default();
    for nodes in similar_nodes(case) {
        for family in [Family::Infiniband, Family::Roce] {
            judge_group(case, family, &nodes, outcome, &mut doubts);
        }
    }
    if !doubts.with_unjudged_port.is_empty() {
        outcome.notes.push(format!(
            "An InfiniBand port of {} is down. There are too few similar nodes to tell whether it \
             should be up.",
            hostlist::fold(doubts.with_unjudged_port)
        ));
    }
    if !doubts.with_fewer_ports.is_empty() {
        outcome.notes.push(format!(
            "Other nodes with the same cards have more InfiniBand ports than {}, which may be \
             built that way. To make that a finding, state expect.infiniband_ports in the suite.",
            hostlist::fold(doubts.with_fewer_ports)
        ));
    }
}

/// Groups the nodes by their model and number of cards. Other servers have other adapters.
fn similar_nodes<'a>(case: &Case<'a>) -> impl Iterator<Item = Vec<&'a NodeEvidence>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for node in case.evidence.nodes.values().filter(|node| node.surveyed) {
        let inventory = &node.inventory;
        let model = inventory.gpus.iter().map(|gpu| &gpu.model).max();
        let cards = inventory.gpus.len().max(inventory.pci_cards.len());
        groups.entry((model, cards)).or_default().push(node);
    }
    groups.into_values()
}

fn judge_group<'a>(
    case: &Case<'_>,
    family: Family,
    nodes: &[&'a NodeEvidence],
    outcome: &mut Outcome,
    doubts: &mut Doubts<'a>,
) {
    let group: Vec<_> = nodes.iter().map(|node| family.ports_of(node)).collect();
    // Nodes without cards may be anything, from a login node to a file server.
    let with_cards = group.iter().filter(|node| node.has_cards());
    let counts: Vec<_> = with_cards.map(|node| node.ports.len()).collect();

    let mut norms_by_count = BTreeMap::new();
    for own in &group {
        let name = own.node.name();
        let count = own.ports.len();
        let norm = norms_by_count
            .entry(count)
            .or_insert_with(|| Norm::of(&group, count, &counts));
        let accepted_before = family.accepted_count(case.spec, name) == Some(count);
        let lacks_only_unused_ports = own.used_count() >= norm.used_before_loss;
        let ports_before_loss = norm
            .ports_before_loss
            .filter(|_| !accepted_before && !lacks_only_unused_ports);

        let lines = evidence(case, family, own, norm, ports_before_loss);
        if !lines.is_empty() {
            let finding = family.finding(name).citing(lines);
            let judgement = Judgement::of_node(own.node, finding, Verdict::Suspect, Vec::new());
            outcome.judgements.push(judgement);
        }

        let is_count_accepted = accepted_before || norm.is_count_accepted;
        if family == Family::Roce {
            let is_excused = norm.ports_before_loss.is_some() && lacks_only_unused_ports;
            if count > 0 && (is_count_accepted || is_excused) {
                outcome.nodes_with_accepted_roce.insert(name.into());
            }
            continue;
        }
        if is_count_accepted {
            outcome.nodes_with_accepted_ports.insert(name.into());
        }
        if ports_before_loss.is_none() && norm.is_outnumbered {
            doubts.with_fewer_ports.push(name);
        }
        let is_unjudged = |port: &Port| {
            let has_no_norm = !port.active && norm.usual_rate(port).is_none();
            has_no_norm && !is_tested_by_traffic(case, own.node, port)
        };
        if own.ports.iter().any(is_unjudged) {
            doubts.with_unjudged_port.push(name);
        }
    }
}

/// A line for each thing that is wrong with a node's ports.
fn evidence(
    case: &Case<'_>,
    family: Family,
    own: &NodePorts<'_>,
    norm: &Norm<'_>,
    ports_before_loss: Option<usize>,
) -> Vec<String> {
    let idle = own.ports.iter();
    let idle = idle.filter(|port| !is_tested_by_traffic(case, own.node, port));
    let mut lines = Vec::new();
    if let Some(usual) = ports_before_loss {
        let count = text::count(own.ports.len(), "port");
        lines.push(format!(
            "it has {count}, and most similar nodes have {usual}"
        ));
    } else {
        let compared = idle.filter(|port| is_compared(family, own, port));
        lines.extend(compared.filter_map(|port| norm.shortfall(port)));
    }
    // The test of the network counts only what happens during its own flows.
    let used = own.ports.iter().filter(|port| !own.is_unused(port));
    lines.extend(used.filter_map(|port| errors(case, family, own.node, port)));
    lines
}

/// Whether a port is held to the rate that it has on most nodes.
fn is_compared(family: Family, own: &NodePorts<'_>, port: &Port) -> bool {
    // A port without a link may never get its address, so it does not have to have one.
    let states_a_rate_in_use = port.gbit_per_s > 0 && !own.is_unused(port);
    family == Family::Infiniband || (own.has_cards() && (!port.active || states_a_rate_in_use))
}

/// Whether the rules of the network's test judge this port, as a device of its own.
fn is_tested_by_traffic(case: &Case<'_>, node: &NodeEvidence, port: &Port) -> bool {
    // InfiniBand's mlx4_0/1 and mlx4_0/2 are the devices mlx4_0 and mlx4_0:2.
    let name = port.name.strip_suffix("/1").unwrap_or(&port.name);
    let id = DeviceId::port(node.name(), &name.replace('/', ":"));
    case.network.layout.index_of(&id).is_some()
}

/// A line of evidence, if the port lost its link or counted too many errors since the survey.
fn errors(case: &Case<'_>, family: Family, node: &NodeEvidence, port: &Port) -> Option<String> {
    let name = &port.name;
    let mut errors = 0;
    let mut losses = 0;
    let readings = node
        .attempts
        .iter()
        .filter(|attempt| attempt.task.traffic().is_none())
        .flat_map(|attempt| family.ports_after(attempt));
    for later in readings.filter(|later| later.name == *name) {
        errors = errors.max(later.errors.saturating_sub(port.errors));
        if let (Some(before), Some(after)) = (port.link_downs, later.link_downs) {
            losses = losses.max(after.saturating_sub(before));
        }
    }
    if losses > 0 {
        let times = text::count(losses, "time");
        return Some(format!("{name} lost its link {times} during the test"));
    }
    // A shorter test is allowed a whole hour's errors.
    let hours = (case.spec.duration_ms as f64 / MS_PER_HOUR).max(1.0);
    let allowed = match port.link_downs {
        Some(_) => MOST_ERRORS_PER_HOUR * hours,
        // An agent of the first release counts a lost link among the errors.
        None => 0.0,
    };
    (errors as f64 > allowed).then(|| format!("{name} counted {errors} errors during the test"))
}
