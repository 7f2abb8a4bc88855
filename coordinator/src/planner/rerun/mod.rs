//! Plans `burn-in --retest`: a new run of what did not pass in an earlier one, with the same suite
//! and seed.

mod collectives;
mod company;
mod network;

use std::collections::{BTreeMap, BTreeSet};

use fleet_diagnosis::{Device, DeviceKind, Finding, Node, Property, Report, Verdict};
use fleet_proto::ids::RunId;
use fleet_proto::{BurnInSpec, Run, hostlist, ids};

use self::company::Candidates;

/// Why an earlier run cannot be repeated.
#[derive(Debug, thiserror::Error)]
pub enum RerunError {
    /// It was an experiment.
    #[error("run {0} is no burn-in")]
    NoBurnIn(RunId),
    /// No device is left to test.
    #[error("everything passed in run {0}, so there is nothing to retest")]
    AllPassed(RunId),
}

/// The burn-in that repeats what did not pass in `run`, whose judgement is `report`.
///
/// If `only` names devices or nodes, it takes those whatever their verdict was. `open` are the
/// findings that are open in the fleet's state.
pub fn spec(
    run: &Run,
    report: &Report,
    open: &[Finding],
    only: &[String],
) -> Result<BurnInSpec, RerunError> {
    let earlier = run.burn_in().ok_or(RerunError::NoBurnIn(RunId(run.id)))?;
    let mut findings: Vec<_> = report.findings.iter().collect();
    let mut chosen: BTreeSet<String> = only.iter().cloned().collect();
    if chosen.is_empty() {
        chosen = not_passed(report);
    } else {
        // An open finding of that run may come of an earlier release's rules. It is not in today's
        // report, and still needs its company to be cleared.
        let is_of_run = |finding: &&Finding| {
            finding
                .open
                .as_ref()
                .is_some_and(|open| open.run == Some(run.id))
        };
        findings.extend(open.iter().filter(is_of_run));

        // The name of a leaf switch stands for its ports, unless a node has that name too.
        let is_node = |name: &String| report.nodes.iter().any(|node| node.name == *name);
        for name in only
            .iter()
            .filter(|name| !ids::is_port(name) && !is_node(name))
        {
            let ports = network::ports_of_leaves(report, std::slice::from_ref(name));
            if !ports.is_empty() {
                chosen.remove(name);
                chosen.extend(ports);
            }
        }
    }
    if chosen.is_empty() {
        return Err(RerunError::AllPassed(RunId(run.id)));
    }
    chosen.extend(company(report, &findings, &chosen));

    let accepted_roce_counts = accepted_counts(report, &chosen, |node| {
        node.roce_ports.filter(|_| node.roce_ports_accepted)
    });
    let accepted_port_counts = accepted_counts(report, &chosen, |node| {
        node.infiniband_ports
            .filter(|_| node.infiniband_ports_accepted)
    });
    let only: Vec<_> = chosen.into_iter().collect();
    let mut retest = BurnInSpec {
        nodes: ids::nodes_of(&only).unwrap_or_else(|| earlier.nodes.clone()),
        expect_nodes: perhaps_never_joined(report, &only),
        only,
        accepted_port_counts,
        accepted_roce_counts,
        ..earlier.clone()
    };
    network::fit(&mut retest, report, &findings);
    Ok(retest)
}

/// The devices that did not pass, the nodes that a finding names, and the ports that show a fault
/// between switches.
fn not_passed(report: &Report) -> BTreeSet<String> {
    let devices = report
        .devices
        .iter()
        .filter(|device| device.verdict != Verdict::Pass);
    let nodes = report.findings.iter().flat_map(|finding| &finding.nodes);
    let mut names: BTreeSet<_> = devices
        .map(|device| &device.id)
        .chain(nodes)
        .cloned()
        .collect();
    for finding in &report.findings {
        names.extend(network::ports_across(report, finding));
    }
    names
}

/// The other cards and nodes that have to run beside the `chosen` ones. Alone, a straggler
/// would pass, a hang would have no control, a link would have no other end, and an odd node would
/// be its own majority.
fn company(report: &Report, findings: &[&Finding], chosen: &BTreeSet<String>) -> BTreeSet<String> {
    let (retested, mut passed): (Vec<_>, Vec<_>) = report
        .devices
        .iter()
        .partition(|device| is_among(device, chosen));
    passed.retain(|device| device.verdict == Verdict::Pass);

    let mut compared = BTreeSet::new();
    let mut odd_nodes = BTreeSet::new();
    for finding in findings {
        if finding.needs_peers() {
            compared.extend(finding.devices.iter().chain(&finding.nodes));
        }
        if finding.has(Property::ComparesNodes) {
            odd_nodes.extend(finding.places());
        }
    }
    let needs_peers =
        |device: &&Device| compared.contains(&device.id) || compared.contains(&device.node);
    let retested_nodes: BTreeSet<_> = retested.iter().map(|device| device.node.as_str()).collect();
    let odd_retested = odd_nodes.intersection(&retested_nodes).count();
    let nodes_needed = findings
        .iter()
        .filter_map(|finding| finding.sound_nodes_needed(odd_retested))
        .max();

    let candidates = Candidates::new(&report.nodes, &report.devices, &odd_nodes);
    let mut company = candidates.peers(retested.iter().copied().filter(needs_peers), &passed);
    company.extend(candidates.sound_nodes(&retested, nodes_needed.unwrap_or(0)));
    company.extend(collectives::controls(report, findings, chosen));
    company.extend(neighbours(report, findings, &retested));
    company
}

/// Every card that was tested, on each node where a retested card was named for the tests of its
/// links, or for drifting from a baseline that it learnt beside them.
fn neighbours(report: &Report, findings: &[&Finding], retested: &[&Device]) -> Vec<String> {
    let in_need = findings.iter().filter(|finding| {
        finding.has(Property::NeedsLinkPartners) || finding.has(Property::NeedsBaseline)
    });
    let named: BTreeSet<_> = in_need.flat_map(|finding| &finding.devices).collect();
    let culprits = retested.iter().filter(|device| named.contains(&device.id));
    let nodes: BTreeSet<_> = culprits.map(|device| &device.node).collect();
    let on_those_nodes = report
        .devices
        .iter()
        .filter(|device| nodes.contains(&device.node));
    on_those_nodes
        .filter(|device| device.kind == DeviceKind::Gpu && device.verdict != Verdict::Untested)
        .map(|card| card.id.clone())
        .collect()
}

/// Whether `names` has the device's id, its UUID or its node.
fn is_among(device: &Device, names: &BTreeSet<String>) -> bool {
    names.contains(&device.id)
        || names.contains(&device.node)
        || device.uuid.iter().any(|uuid| names.contains(uuid))
}

/// A hostlist of the retested nodes that had no driver. The retest expects those, so that one that
/// has still not joined is untested and not an unknown name.
fn perhaps_never_joined(report: &Report, only: &[String]) -> String {
    let retested: BTreeSet<_> = only.iter().map(|name| ids::node_of(name)).collect();
    let without_driver = report.nodes.iter().filter(|node| node.driver.is_none());
    let names = without_driver.map(|node| node.name.as_str());
    hostlist::fold(names.filter(|name| retested.contains(name)))
}

/// For the nodes in the retest, the numbers of ports that the earlier run accepted.
fn accepted_counts(
    report: &Report,
    chosen: &BTreeSet<String>,
    accepted_count: fn(&Node) -> Option<usize>,
) -> BTreeMap<String, u32> {
    let devices = report
        .devices
        .iter()
        .filter(|device| is_among(device, chosen));
    let retested: BTreeSet<_> = devices.map(|device| &device.node).collect();
    let mut counts = BTreeMap::new();
    for node in &report.nodes {
        if let Some(ports) = accepted_count(node)
            && retested.contains(&node.name)
        {
            counts.insert(node.name.clone(), ports as u32);
        }
    }
    counts
}
