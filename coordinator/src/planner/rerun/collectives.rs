//! The nodes that a retest needs beside those whose all-reduce was wrong or slow.

use std::collections::{BTreeSet, HashMap};

use fleet_diagnosis::{Collective, CollectiveOutcome, Finding, Property, Report};
use fleet_proto::hostlist;

/// For each sort of all-reduce that is retested, the nodes of one that was clean. Without them a
/// slow one would pass, and wrong sums would have no control.
pub fn controls(report: &Report, findings: &[&Finding], chosen: &BTreeSet<String>) -> Vec<String> {
    let needs_control = |finding: &&&Finding| {
        finding.has(Property::NeedsTraffic) && finding.has(Property::ComparesNodes)
    };
    let named = findings.iter().filter(needs_control);
    let suspects: BTreeSet<_> = named.flat_map(|finding| &finding.nodes).collect();
    let is_retested = |node: &String| suspects.contains(node) && chosen.contains(node);

    let mut wanted = BTreeSet::new();
    let mut clean_by_sort = HashMap::new();
    for collective in report.network.iter().flat_map(|all| &all.collectives) {
        let nodes = hostlist::expand(&collective.nodes).unwrap_or_default();
        let Collective { ranks, bytes, .. } = collective;
        let sort = (nodes.len(), ranks, bytes, &collective.nccl_version);
        if collective.outcome != CollectiveOutcome::Clean {
            wanted.extend(nodes.iter().any(is_retested).then_some(sort));
        } else if !nodes.iter().any(|node| suspects.contains(node)) {
            clean_by_sort.entry(sort).or_insert(nodes);
        }
    }
    let controls = wanted.iter().filter_map(|sort| clean_by_sort.remove(sort));
    controls.flatten().collect()
}
