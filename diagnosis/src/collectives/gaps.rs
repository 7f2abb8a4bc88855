//! Where no all-reduce was run, and why, so that a pass is not read as more than it is.

use std::collections::{BTreeMap, HashMap, HashSet};

use fleet_proto::{BurnInSpec, Capability, hostlist};

use super::{Collectives, GroupTest, are_wanted, may_cross_nodes, usable_cards};
use crate::{Evidence, NodeEvidence};

const ON: &str = "NCCL on";
const ON_SOME_CARDS: &str = "NCCL on some GPUs of";
const ACROSS: &str = "NCCL between nodes, for";
const SPEED_ON: &str = "the speed of NCCL within";
const SPEED_ACROSS: &str = "the speed of NCCL across";
const NO_USABLE_CARD: &str = "busy, unsound or left out";

/// The lines about NCCL in a report's `not_tested`. Nodes with the same reason share a line.
pub(crate) fn not_tested(spec: &BurnInSpec, evidence: &Evidence) -> Vec<String> {
    if !are_wanted(spec) {
        return Vec::new();
    }
    let collectives = Collectives::of(evidence);
    let within = collectives.within.iter();
    let own_tests: HashMap<_, _> = within.map(|test| (test.first.first_node(), test)).collect();
    let groups = collectives.across.iter();
    let grouped: HashSet<_> = groups.flat_map(|test| &test.first.work.nodes).collect();

    let mut nodes_by_gap = BTreeMap::<_, Vec<_>>::new();
    for node in evidence.nodes.values() {
        let mut add = |what, why: &str| {
            let nodes = nodes_by_gap.entry((what, why.to_owned())).or_default();
            nodes.push(node.name());
        };
        let Some(test) = own_tests.get(node.name()) else {
            add(ON, &why_none(spec, node));
            continue;
        };
        if let Some(reason) = test.last().unavailable() {
            add(ON, reason);
            continue;
        }
        if (test.first.work.ranks as usize) < node.inventory.gpus.len() {
            add(ON_SOME_CARDS, NO_USABLE_CARD);
        }
        if !grouped.contains(&node.inventory.node) {
            add(ACROSS, why_in_no_group(spec, test));
        }
    }
    for test in collectives.all().filter(|test| test.has_passed()) {
        let run = test.last();
        if run.bus_gb_per_s().is_some() && run.usual_gb_per_s.is_none() {
            let what = if run.is_across() {
                SPEED_ACROSS
            } else {
                SPEED_ON
            };
            let why = "it had no like all-reduce to compare with";
            let nodes = nodes_by_gap.entry((what, why.into())).or_default();
            nodes.extend(run.work.nodes.iter().map(String::as_str));
        }
    }
    let line = |((what, why), nodes)| format!("{what} {} ({why})", hostlist::fold::<&str>(nodes));
    nodes_by_gap.into_iter().map(line).collect()
}

fn why_none(spec: &BurnInSpec, node: &NodeEvidence) -> String {
    let inventory = &node.inventory;
    if !node.surveyed || node.went_away() {
        "the node was not reached".into()
    } else if inventory.gpus.is_empty() && inventory.pci_cards.is_empty() {
        "no GPU".into()
    } else if !inventory.can(Capability::Traffic) {
        "the agent is too old".into()
    } else if usable_cards(spec, node).is_empty() {
        format!("every GPU is {NO_USABLE_CARD}")
    } else {
        "the run did not get that far".into()
    }
}

fn why_in_no_group(spec: &BurnInSpec, own_test: &GroupTest<'_>) -> &'static str {
    if !may_cross_nodes(spec) {
        "NCCL cannot keep to --max-rate"
    } else if own_test.has_passed() {
        "that needs sound ports, and a partner with the same GPUs and NCCL"
    } else {
        "the all-reduce within the node did not pass"
    }
}
