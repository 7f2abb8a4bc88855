//! A port that no finding names passes only with proof that it was tested. Where there is none, a
//! finding says why.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::ids::DeviceId;
use fleet_proto::{Capability, run, text};

use crate::network::{Misfit, PortIndex};
use crate::rules::untested::{Reason, never_started, of_ending, usual_step};
use crate::rules::wording::{sentence, short_hostlist};
use crate::rules::{Case, Judgement, Outcome};
use crate::{Code, Confidence, Finding, FlowOutcome, NodeEvidence, Verdict};

const NAME_PORTS: &str = "Add nodes on the same network, or give --routed and --ports if subnets are routed. In a \
    container, give the agent the host's network.";

/// Ports or nodes that were not tested, each with its own detail, by their code and remedy.
type Groups<T> = BTreeMap<(Code, String), Vec<(T, String)>>;

/// Whether no flow is left to run.
pub(super) fn has_run_its_course(case: &Case<'_>) -> bool {
    if case.run.state() == run::State::Finished {
        return true;
    }
    let mut ends = case.network.flows.iter().flat_map(|flow| &flow.ends);
    let have_all_ended = ends.all(|end| {
        let ending = end.ending.as_ref();
        ending.is_some_and(|ending| ending.kind() != Kind::Cancelled)
    });
    let is_available = |port| node_of(case, port).is_some_and(NodeEvidence::can_send_traffic);
    have_all_ended && case.network.pairings_due(&is_available).is_empty()
}

fn node_of<'a>(case: &Case<'a>, port: PortIndex) -> Option<&'a NodeEvidence> {
    let name = case.network.layout.ports[port].id.node();
    case.evidence.nodes.get(name)
}

pub(super) fn apply(case: &Case<'_>, is_over: bool, outcome: &mut Outcome) {
    let judged = outcome.judged_devices();
    let mut ports = Groups::new();
    for (index, port) in case.network.layout.ports.iter().enumerate() {
        if !judged.contains(&port.id)
            && let Some(reason) = why_untested(case, index, is_over)
        {
            let group = ports.entry((reason.code, reason.remedy)).or_default();
            group.push((port.id.clone(), reason.detail));
        }
    }
    for ((code, remedy), group) in ports {
        outcome.judgements.push(of_ports(code, &remedy, group));
    }
    outcome.judgements.extend(of_misfits(case));
    for ((code, remedy), group) in nodes_without_ports(case) {
        let nodes: Vec<_> = group.iter().map(|(node, _)| (*node).to_owned()).collect();
        let hostlist = short_hostlist(&nodes);
        let opening = format!("No port of {hostlist} was tested.");
        let mut finding = explaining(code, opening, &hostlist, &remedy, &group);
        finding.nodes = nodes;
        outcome.judgements.push(Judgement {
            finding,
            verdict: Verdict::Untested,
            devices: Vec::new(),
        });
    }
}

/// The interfaces that their addresses keep out of the test.
fn of_misfits(case: &Case<'_>) -> Option<Judgement> {
    let misfits = &case.network.layout.misfits;
    let nodes: BTreeSet<_> = misfits.iter().map(|(id, _)| id.node()).collect();
    let hostlist = short_hostlist(&nodes);
    let summary = format!(
        "The addresses of {} of {hostlist} do not fit the rail that most nodes have.",
        text::count(misfits.len(), "port")
    );
    let next_step = format!("Correct the addresses, and test {hostlist} again.");
    let lines = misfits.iter().map(|(id, misfit)| match misfit {
        Misfit::SharedAddress(address) => format!("{id}: another node has {address} too"),
        Misfit::OtherPrefix(address, subnet) => {
            format!("{id}: it has {address}, and the others are in {subnet}")
        }
    });
    let code = Code::SetupPreventsTest;
    let mut finding = code
        .finding(Confidence::Likely, summary, next_step)
        .citing(lines);
    finding.nodes = nodes.into_iter().map(Into::into).collect();
    (!misfits.is_empty()).then_some(Judgement {
        finding,
        verdict: Verdict::Untested,
        devices: Vec::new(),
    })
}

/// `None` if the port has proof of its test.
fn why_untested(case: &Case<'_>, port: PortIndex, is_over: bool) -> Option<Reason> {
    let test = case.network;
    let node = node_of(case, port)?;
    // A node that drops out under a flow may have been taken down by it.
    let has_passed = test.standings[port].has_passed;
    let mut failures = test.own_failures(port);
    let dropped_out = failures.find(|ending| ending.is_of_lost_node());
    if let Some(ending) = dropped_out {
        return Some(of_ending(ending, node));
    }
    if has_passed && is_over {
        return None;
    }
    if !node.surveyed {
        return Some(never_started(case, node));
    }
    if let Some(busy) = node.busy() {
        return Some(of_ending(&busy, node));
    }
    if !has_passed && let Some(ending) = test.own_failures(port).last() {
        return Some(of_ending(ending, node));
    }
    if !is_over {
        return Some(never_started(case, node));
    }
    if node.went_away() {
        let detail = "the node dropped out before its ports were tested";
        return Some(Reason::new(Code::NodeUnreachable, detail));
    }
    Some(without_partner(case, port))
}

fn without_partner(case: &Case<'_>, port: PortIndex) -> Reason {
    let test = case.network;
    let ended_without_proof = test.flows_of(port).any(|(flow, outcome)| {
        outcome == FlowOutcome::NotRun && flow.results().count() == flow.ends.len()
    });
    if ended_without_proof {
        let detail = "a flow ended without proof that it did its work";
        return Reason::new(Code::ToolFailed, detail);
    }
    if test.layout.rail_of(port).ports.len() == 1 {
        return Reason {
            remedy: NAME_PORTS.into(),
            ..Reason::new(Code::NoNetworkPartner, "no other node has a like port")
        };
    }
    let detail = "no sound partner was there for it, or its agent was away";
    Reason::new(Code::NoNetworkPartner, detail)
}

fn of_ports(code: Code, remedy: &str, group: Vec<(DeviceId, String)>) -> Judgement {
    let devices: Vec<_> = group.iter().map(|(id, _)| id.clone()).collect();
    let nodes: BTreeSet<_> = devices.iter().map(DeviceId::node).collect();
    let hostlist = short_hostlist(&nodes);
    let count = text::count(devices.len(), "port");
    let was = if devices.len() == 1 { "was" } else { "were" };
    let opening = format!("{count} of {hostlist} {was} not tested.");
    let mut finding = explaining(code, opening, &hostlist, remedy, &group);
    match code {
        Code::Busy | Code::NodeUnreachable | Code::NodeWentSilent | Code::NodesCutOff => {
            finding.nodes = nodes.into_iter().map(Into::into).collect();
        }
        // These are about the run, and name no culprit.
        Code::Cancelled | Code::NotFinished => {}
        _ => finding.devices = devices.iter().map(ToString::to_string).collect(),
    }
    Judgement {
        finding,
        verdict: Verdict::Untested,
        devices,
    }
}

/// A finding that begins with `opening`, and goes on to say why.
fn explaining(
    code: Code,
    opening: String,
    hostlist: &str,
    remedy: &str,
    group: &[(impl std::fmt::Display, String)],
) -> Finding {
    let next_step = match code {
        _ if !remedy.is_empty() => format!("{remedy} Then test {hostlist} again."),
        Code::Busy => format!("Test {hostlist} again once idle."),
        _ => usual_step(code, hostlist),
    };
    let mut finding = code.finding(Confidence::Confirmed, opening, next_step);
    let details: BTreeSet<_> = group.iter().map(|(_, detail)| detail).collect();
    if let Some(only) = details.first().filter(|_| details.len() == 1) {
        finding.summary += &format!(" {}", sentence(only));
        return finding;
    }
    finding.citing(
        group
            .iter()
            .map(|(name, detail)| format!("{name}: {detail}")),
    )
}

/// The nodes whose ports were to be tested, and that have none to test.
fn nodes_without_ports<'a>(case: &Case<'a>) -> Groups<&'a str> {
    let mut groups = Groups::new();
    let Some(network) = &case.spec.network else {
        return groups;
    };
    // A machine on its own has no network to test, and the report says so elsewhere.
    let is_alone = case.evidence.nodes.len() == 1 && (case.spec.gpus || case.spec.host);
    if !(network.tcp || network.rdma) || is_alone {
        return groups;
    }
    let layout = case.network.layout;
    let with_misfit: BTreeSet<_> = layout.misfits.iter().map(|(id, _)| id.node()).collect();
    for node in case.evidence.nodes.values() {
        let name = node.name();
        let is_explained = layout.has_node(name) || with_misfit.contains(name);
        if is_explained || !node.surveyed || !case.spec.takes(name, "") {
            continue;
        }
        let ports = &node.inventory.network_ports;
        let (code, detail, remedy) = if !node.inventory.can(Capability::Traffic) {
            let detail = "the agent is too old to test the network";
            (Code::SetupPreventsTest, detail, "Upgrade the agent.")
        } else if !ports.is_empty() && !ports.iter().any(|port| network.takes(port)) {
            let detail = "--transports and --ports leave out every port there";
            let remedy = "Choose among the ports that `fleetctl nodes --format json` lists.";
            (Code::NoNetworkPartner, detail, remedy)
        } else {
            let detail = "no port that the run takes shares a network with another of its nodes";
            (Code::NoNetworkPartner, detail, NAME_PORTS)
        };
        let group = groups.entry((code, remedy.into())).or_default();
        group.push((name, detail.into()));
    }
    groups
}
