//! The nodes and cards that an experiment can use.

use std::collections::BTreeMap;
use std::fmt;

use fleet_proto::{Capability, Gpu, Inventory, ReproduceSpec};

use crate::{Evidence, NodeEvidence};

/// Why no trial can run on a node. The report lists them in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unusable {
    NotSurveyed,
    CardInUse,
    TooFewCards,
    JobsNotAllowed,
    AgentTooOld,
}

/// It follows "gpu07, which".
impl fmt::Display for Unusable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::NotSurveyed => "did not answer",
            Self::CardInUse => "had a card in use",
            Self::TooFewCards => "had too few usable cards",
            Self::JobsNotAllowed => "ran no jobs, for want of --allow-jobs",
            Self::AgentTooOld => "had an agent too old for --trial-nodes and --metric",
        })
    }
}

/// The cards of a node that a trial may use.
pub(super) fn usable_cards<'a>(
    spec: &ReproduceSpec,
    node: &'a NodeEvidence,
) -> Result<Vec<&'a Gpu>, Unusable> {
    let inventory = &node.inventory;
    if !node.surveyed {
        return Err(Unusable::NotSurveyed);
    }
    if inventory.job_user.is_empty() {
        return Err(Unusable::JobsNotAllowed);
    }
    if spec.needs_wide_trials() && !inventory.can(Capability::WideTrials) {
        return Err(Unusable::AgentTooOld);
    }
    if inventory.busy_card().is_some() && !spec.share_node {
        return Err(Unusable::CardInUse);
    }
    let free: Vec<_> = inventory
        .gpus
        .iter()
        .filter(|gpu| gpu.obstacle.is_none())
        .collect();
    if free.len() < spec.gpus as usize {
        return Err(Unusable::TooFewCards);
    }
    Ok(free)
}

/// A node that trials can run on.
pub(super) struct UsableNode<'a> {
    pub(super) inventory: &'a Inventory,
    pub(super) cards: Vec<&'a Gpu>,
    has_a_suspect: bool,
    /// How many nodes before it have the same cards and the same driver.
    like_it_before: usize,
}

/// The suspects' nodes come first, and then one node of each sort before a second of any.
pub(super) fn ranked<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<UsableNode<'a>> {
    let mut nodes = Vec::new();
    let mut seen_of_sort = BTreeMap::<_, usize>::new();
    for node in evidence.nodes.values() {
        let Ok(cards) = usable_cards(spec, node) else {
            continue;
        };
        let inventory = &node.inventory;
        let models: Vec<_> = cards.iter().map(|gpu| &gpu.model).collect();
        let seen = seen_of_sort
            .entry((models, inventory.driver_version()))
            .or_default();
        let is_suspect = |gpu: &&Gpu| {
            spec.suspects
                .iter()
                .any(|name| inventory.is_called(gpu, name))
        };
        nodes.push(UsableNode {
            inventory,
            has_a_suspect: cards.iter().any(is_suspect),
            cards,
            like_it_before: *seen,
        });
        *seen += 1;
    }
    nodes.sort_by_key(|node| (!node.has_a_suspect, node.like_it_before));
    nodes
}
