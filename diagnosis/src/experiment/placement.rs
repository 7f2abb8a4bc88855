//! The ways in which a trial could be run.

use std::collections::BTreeMap;

use fleet_proto::task::Work;
use fleet_proto::{Gpu, Inventory, Outcome, ReproduceSpec, Task, Trial};

use crate::Evidence;
use crate::attribution::{HEATED, VARIED};

/// Far more than the trials of a run can cover.
const MOST_PLACEMENTS: usize = 1024;

#[derive(Clone)]
pub struct Placement<'a> {
    pub node: &'a Inventory,
    pub gpus: Vec<&'a Gpu>,
    pub varied: BTreeMap<String, String>,
    pub heat_first: bool,
    pub sanitize: bool,
}

impl Placement<'_> {
    pub fn devices(&self) -> Vec<String> {
        self.gpus
            .iter()
            .map(|gpu| self.node.gpu_id(gpu.index))
            .collect()
    }

    pub fn shares_a_card_with(&self, other: &Placement<'_>) -> bool {
        std::ptr::eq(self.node, other.node)
            && self
                .gpus
                .iter()
                .any(|own| other.gpus.iter().any(|gpu| gpu.index == own.index))
    }

    /// Without its id and its limits.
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

    pub(super) fn outcome(&self, spec: &ReproduceSpec) -> Outcome {
        let card = |gpu: &&Gpu| {
            let mut card = self.node.outcome_card(Some(gpu));
            card.factors
                .insert("gpus".into(), self.gpus.len().to_string());
            card.factors
                .extend(self.heat_first.then(|| (HEATED.into(), "yes".into())));
            card.factors.extend(self.varied.iter().map(|(name, value)| {
                (
                    format!("{VARIED}{name}"),
                    if value.is_empty() { "\"\"" } else { value }.into(),
                )
            }));
            card
        };
        let job = spec
            .job
            .as_ref()
            .map(fleet_proto::Job::name)
            .unwrap_or_default();
        Outcome {
            job,
            cards: self.gpus.iter().map(card).collect(),
            ..Outcome::default()
        }
    }
}

/// The cards that a trial may use, or why there are too few.
pub fn usable<'a>(
    spec: &ReproduceSpec,
    node: &'a crate::NodeEvidence,
) -> Result<Vec<&'a Gpu>, &'static str> {
    let inventory = &node.inventory;
    let free: Vec<_> = inventory
        .gpus
        .iter()
        .filter(|gpu| gpu.obstacle.is_none())
        .collect();
    match () {
        () if !node.surveyed => Err("did not answer"),
        () if inventory.job_user.is_empty() => Err("ran no jobs, for want of --allow-jobs"),
        () if inventory.busy_card().is_some() && !spec.share_node => Err("had a card in use"),
        () if free.len() < spec.gpus as usize => Err("had too few usable cards"),
        () => Ok(free),
    }
}

/// Rings of neighbours, of the size asked for and its halves. Any two cards are apart in some of them.
fn groups<'a>(cards: &[&'a Gpu], size: usize) -> Vec<(usize, Vec<&'a Gpu>)> {
    let sizes = std::iter::successors(Some(size), |size| Some(size / 2).filter(|&half| half > 0));
    let rings = |size: usize| {
        let ring = move |start: usize| {
            let mut ring: Vec<_> = cards
                .iter()
                .cycle()
                .skip(start)
                .take(size)
                .copied()
                .collect();
            ring.sort_by_key(|gpu| gpu.index);
            (start, ring)
        };
        (0..if size == cards.len() { 1 } else { cards.len() }).map(ring)
    };
    sizes.flat_map(rings).collect()
}

/// The suspects' nodes come first, and then the nodes that differ the most.
pub fn all<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<Placement<'a>> {
    let mut ranked = Vec::new();
    let mut alike = BTreeMap::<_, usize>::new();
    for (node, cards) in evidence
        .nodes
        .values()
        .filter_map(|node| Some((&node.inventory, usable(spec, node).ok()?)))
    {
        let seen = alike
            .entry((
                cards.iter().map(|gpu| &gpu.model).collect::<Vec<_>>(),
                node.driver_version(),
            ))
            .or_default();
        *seen += 1;
        let suspected = cards
            .iter()
            .any(|gpu| spec.suspects.iter().any(|name| node.is_called(gpu, name)));
        ranked.push(((!suspected, *seen), node, cards));
    }
    ranked.sort_by_key(|it| it.0);

    let mut variants = vec![BTreeMap::new()];
    for variable in &spec.vary {
        let with = |variant: &BTreeMap<String, String>, value: &String| {
            variant
                .clone()
                .into_iter()
                .chain([(variable.name.clone(), value.clone())])
                .collect()
        };
        variants = variants
            .iter()
            .flat_map(|variant| {
                variable
                    .values
                    .iter()
                    .map(move |value| with(variant, value))
            })
            .collect();
    }
    let mut placements = Vec::new();
    for (_, node, cards) in ranked {
        if placements.len() >= MOST_PLACEMENTS {
            break;
        }
        for (start, gpus) in groups(&cards, spec.gpus.max(1) as usize) {
            for (varied, heat_first) in variants
                .iter()
                .flat_map(|varied| [false, true].map(|heat| (varied, heat)))
                .filter(|it| spec.heat || !it.1)
            {
                placements.push((
                    start,
                    Placement {
                        node,
                        gpus: gpus.clone(),
                        varied: varied.clone(),
                        heat_first,
                        sanitize: false,
                    },
                ));
            }
        }
    }
    placements.sort_by_key(|it| it.0);
    placements.into_iter().map(|it| it.1).collect()
}
