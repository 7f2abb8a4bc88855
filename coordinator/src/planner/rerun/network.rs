//! The network's part of a retest: which ports it takes, and where their partners come from.

use std::collections::{BTreeMap, BTreeSet};

use fleet_diagnosis::{Device, DeviceKind, Finding, FlowOutcome, Property, Report, Verdict};
use fleet_proto::{BurnInSpec, hostlist, ids};

/// A bad uplink shows only against several sound leaves.
const OTHER_LEAVES: usize = 3;

fn ports(report: &Report) -> impl Iterator<Item = &Device> {
    let devices = report.devices.iter();
    devices.filter(|device| device.kind == DeviceKind::Port)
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

/// The ports of these leaves, and on each of their rails those of a few others to send to.
pub fn ports_of_leaves(report: &Report, named: &[String]) -> Vec<String> {
    let mut by_rail = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for device in ports(report) {
        if let Some(port) = &device.port
            && let Some(leaf) = &port.leaf
        {
            let by_leaf = by_rail.entry(&port.rail).or_default();
            by_leaf.entry(leaf).or_default().push(device.id.clone());
        }
    }
    let mut chosen = Vec::new();
    for by_leaf in by_rail.into_values() {
        let (own, others): (Vec<_>, Vec<_>) = by_leaf
            .into_iter()
            .partition(|(leaf, _)| named.contains(leaf));
        if !own.is_empty() {
            let leaves = own.into_iter().chain(others.into_iter().take(OTHER_LEAVES));
            chosen.extend(leaves.flat_map(|(_, ids)| ids));
        }
    }
    chosen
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
