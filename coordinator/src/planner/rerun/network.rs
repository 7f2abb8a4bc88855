//! The network's part of a retest: which ports it takes, and where their partners come from.

use std::collections::BTreeSet;

use fleet_diagnosis::{Device, DeviceKind, Finding, FlowOutcome, Property, Report, Verdict};
use fleet_proto::{BurnInSpec, hostlist, ids};

/// A bad uplink shows only against several sound leaves.
const OTHER_LEAVES: usize = 3;

fn ports(report: &Report) -> impl Iterator<Item = &Device> {
    let devices = report.devices.iter();
    devices.filter(|device| device.kind == DeviceKind::Port)
}

fn leaf_of(port: &Device) -> Option<&String> {
    port.port.as_ref()?.leaf.as_ref()
}

/// The ports that show a finding again which names none: one about the way between leaves.
pub fn ports_across(report: &Report, finding: &Finding) -> Vec<String> {
    if !finding.has(Property::NeedsTraffic) || finding.places().next().is_some() {
        return Vec::new();
    }
    if !finding.switches.is_empty() {
        return ports_of_leaves(report, &finding.switches);
    }
    let flows = report.network.iter().flat_map(|network| &network.flows);
    let bad = flows.filter(|flow| flow.outcome < FlowOutcome::NotRun);
    bad.flat_map(|flow| flow.ports.clone()).collect()
}

/// The ports of these leaves, and those of a few others to send to.
pub fn ports_of_leaves(report: &Report, named: &[String]) -> Vec<String> {
    let all: BTreeSet<_> = ports(report).filter_map(leaf_of).collect();
    let (mut leaves, others): (BTreeSet<_>, BTreeSet<_>) =
        all.into_iter().partition(|leaf| named.contains(leaf));
    if leaves.is_empty() {
        return Vec::new();
    }
    leaves.extend(others.into_iter().take(OTHER_LEAVES));
    let on_them = ports(report).filter(|port| leaf_of(port).is_some_and(|at| leaves.contains(at)));
    on_them.map(|port| port.id.clone()).collect()
}

/// Fits a retest to what it is of. The network is left out if nothing of it is retested, and the
/// cards and hosts if nothing else is. Ports get the nodes whose own passed as possible partners.
pub fn fit(retest: &mut BurnInSpec, report: &Report, findings: &[&Finding]) {
    if retest.network.is_none() {
        return;
    }
    let chosen: BTreeSet<_> = retest.only.iter().collect();
    let mut of_network: BTreeSet<_> = ports(report).map(|port| &port.id).collect();
    let mut of_the_rest = BTreeSet::new();
    for finding in findings {
        if finding.has(Property::NeedsTraffic) {
            of_network.extend(&finding.nodes);
        } else {
            of_the_rest.extend(&finding.nodes);
        }
    }
    let is_node = |name: &String| !name.contains('/') && !name.starts_with("GPU-");
    let untested = ports(report).filter(|port| port.verdict != Verdict::Pass);
    let with_port_in_doubt: BTreeSet<_> = untested.map(|port| &port.node).collect();
    let takes_network = chosen.iter().any(|&name| {
        let is_only_the_network = !retest.gpus && !retest.host;
        of_network.contains(name)
            || with_port_in_doubt.contains(name)
            || (is_node(name) && is_only_the_network)
    });
    let takes_the_rest = chosen
        .iter()
        .any(|&name| !of_network.contains(name) || of_the_rest.contains(name));
    if !takes_network {
        retest.network = None;
        return;
    }
    retest.gpus &= takes_the_rest;
    retest.host &= takes_the_rest;

    // The coordinator keeps the nearest few of these.
    if ids::nodes_of(&retest.only).is_some() {
        let passed = ports(report).filter(|port| port.verdict == Verdict::Pass);
        let own = retest.only.iter().map(|name| ids::node_of(name));
        retest.nodes = hostlist::fold(passed.map(|port| port.node.as_str()).chain(own));
    }
}
