//! The ways in which a trial could be run.

use std::collections::BTreeMap;
use std::fmt;

use fleet_proto::outcome::Card;
use fleet_proto::task::Work;
use fleet_proto::{Gpu, Inventory, Job, Outcome, ReproduceSpec, Task, Trial};

use crate::attribution::factor;
use crate::{Evidence, NodeEvidence};

/// No more nodes are added past this many, which is far more than the trials of a run can cover.
const MOST_PLACEMENTS: usize = 1024;

/// Where and how one trial runs.
#[derive(Clone)]
pub struct Placement<'a> {
    /// The node that it runs on.
    pub node: &'a Inventory,
    /// The cards that the job is shown, in the order of their indexes.
    pub gpus: Vec<&'a Gpu>,
    /// The value of each environment variable that the experiment varies.
    pub varied: BTreeMap<String, String>,
    /// Whether the cards are heated before the job starts.
    pub heat_first: bool,
    /// Whether the job runs under compute-sanitizer.
    pub sanitize: bool,
}

impl Placement<'_> {
    /// The ids of its cards.
    pub fn devices(&self) -> Vec<String> {
        self.gpus
            .iter()
            .map(|gpu| self.node.gpu_id(gpu.index))
            .collect()
    }

    /// The task for the trial with that number, still without its id and its limits.
    pub fn task(&self, spec: &ReproduceSpec, number: u32) -> Task {
        let trial = Trial {
            job: spec.job.clone(),
            number,
            gpus: self.gpus.iter().copied().cloned().collect(),
            varied: self.varied.clone(),
            heat_first: self.heat_first,
            sanitize: self.sanitize,
            timeout_ms: spec.timeout_ms,
            ..Trial::default()
        };
        Task {
            node: self.node.node.clone(),
            devices: self.devices(),
            work: Some(Work::Trial(trial)),
            ..Task::default()
        }
    }

    pub(super) fn shares_a_card_with(&self, other: &Placement<'_>) -> bool {
        let is_shared = |own: &&Gpu| other.gpus.iter().any(|gpu| gpu.index == own.index);
        std::ptr::eq(self.node, other.node) && self.gpus.iter().any(is_shared)
    }

    /// A run with this placement's factors, and no result.
    pub(super) fn outcome(&self, spec: &ReproduceSpec) -> Outcome {
        Outcome {
            job: spec.job.as_ref().map(Job::name).unwrap_or_default(),
            cards: self.gpus.iter().map(|gpu| self.card(gpu)).collect(),
            ..Outcome::default()
        }
    }

    fn card(&self, gpu: &Gpu) -> Card {
        let mut card = self.node.outcome_card(Some(gpu));
        card.factors
            .insert(factor::GPUS.into(), self.gpus.len().to_string());
        if self.heat_first {
            card.factors.insert(factor::HEATED.into(), "yes".into());
        }
        for (variable, value) in &self.varied {
            let name = format!("{}{variable}", factor::VARIED_PREFIX);
            // In a table, an empty value would mean that there is none.
            let value = if value.is_empty() { "\"\"" } else { value };
            card.factors.insert(name, value.into());
        }
        card
    }
}

/// Why no trial can run on a node. The report lists them in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unusable {
    NotSurveyed,
    CardInUse,
    TooFewCards,
    JobsNotAllowed,
}

/// It follows "gpu07, which".
impl fmt::Display for Unusable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::NotSurveyed => "did not answer",
            Self::CardInUse => "had a card in use",
            Self::TooFewCards => "had too few usable cards",
            Self::JobsNotAllowed => "ran no jobs, for want of --allow-jobs",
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

/// Every placement: those that start at each node's first card, then at its second, and so on.
pub(super) fn all<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<Placement<'a>> {
    let settings = settings(spec);
    let heating: &[bool] = if spec.heat { &[false, true] } else { &[false] };
    let mut by_start = Vec::new();
    for node in ranked_nodes(spec, evidence) {
        if by_start.len() >= MOST_PLACEMENTS {
            break;
        }
        for group in groups(&node.cards, spec.gpus.max(1) as usize) {
            for varied in &settings {
                for &heat_first in heating {
                    let placement = Placement {
                        node: node.inventory,
                        gpus: group.gpus.clone(),
                        varied: varied.clone(),
                        heat_first,
                        sanitize: false,
                    };
                    by_start.push((group.start, placement));
                }
            }
        }
    }
    by_start.sort_by_key(|(start, _)| *start);
    by_start
        .into_iter()
        .map(|(_, placement)| placement)
        .collect()
}

/// A node that trials can run on.
struct UsableNode<'a> {
    inventory: &'a Inventory,
    cards: Vec<&'a Gpu>,
    has_a_suspect: bool,
    /// How many nodes before it have the same cards and the same driver.
    like_it_before: usize,
}

/// The suspects' nodes come first, and then one node of each sort before a second of any.
fn ranked_nodes<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<UsableNode<'a>> {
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

/// Every combination of the values of the varied variables.
fn settings(spec: &ReproduceSpec) -> Vec<BTreeMap<String, String>> {
    let mut settings = vec![BTreeMap::new()];
    for variable in &spec.vary {
        let mut extended = Vec::new();
        for setting in &settings {
            for value in &variable.values {
                let mut setting = setting.clone();
                setting.insert(variable.name.clone(), value.clone());
                extended.push(setting);
            }
        }
        settings = extended;
    }
    settings
}

/// Neighbouring cards of one node, where the last card's neighbour is the first.
struct Group<'a> {
    /// The position of the card that it starts at.
    start: usize,
    gpus: Vec<&'a Gpu>,
}

/// The groups of the size asked for, of half that size, and so on down to single cards. So any two
/// cards are apart in some of them.
fn groups<'a>(cards: &[&'a Gpu], mut size: usize) -> Vec<Group<'a>> {
    let mut groups = Vec::new();
    while size > 0 {
        let starts = if size == cards.len() { 1 } else { cards.len() };
        for start in 0..starts {
            let from_start = cards.iter().copied().cycle().skip(start);
            let mut gpus: Vec<_> = from_start.take(size).collect();
            gpus.sort_by_key(|gpu| gpu.index);
            groups.push(Group { start, gpus });
        }
        size /= 2;
    }
    groups
}
