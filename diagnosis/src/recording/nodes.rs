//! Joins what the tasks on each node saw of it.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::observation::Fact;
use fleet_proto::outcome::Card;
use fleet_proto::{Gpu, Inventory, NodeHistory, NodeSnapshot, Observation, Stall};

use super::course::share_in;
use super::job::{RecordedJob, RecordedTask};
use crate::attribution::factor;
use crate::{Attempt, Device, NodeEvidence, Target, Verdict, device};

/// One node of a job.
pub(super) struct RecordedNode {
    /// It has nothing about the cards that the job is known not to have used.
    pub(super) history: NodeHistory,
    /// What its tasks gathered in the job's stall.
    pub(super) snapshot: Option<NodeSnapshot>,
    evidence: NodeEvidence,
    /// The cards that the job used, or all of them if that is not known.
    cards: Vec<Gpu>,
    cards_are_known: bool,
}

impl RecordedNode {
    /// Every node that has a recording.
    pub(super) fn all_of(job: &RecordedJob, stall: Option<&Stall>) -> Vec<Self> {
        let mut tasks_by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for task in &job.tasks {
            tasks_by_node.entry(task.node()).or_default().push(task);
        }
        let nodes = tasks_by_node.into_values();
        nodes.map(|tasks| Self::of(&tasks, stall)).collect()
    }

    fn of(tasks: &[&RecordedTask], stall: Option<&Stall>) -> Self {
        let inventory = joint_inventory(tasks);
        let used_uuids: BTreeSet<_> = tasks.iter().flat_map(|task| used_uuids(task)).collect();
        let cards_are_known = !used_uuids.is_empty();
        let (cards, unused): (Vec<_>, Vec<_>) = inventory
            .gpus
            .iter()
            .cloned()
            .partition(|gpu| !cards_are_known || used_uuids.contains(gpu.uuid.as_str()));
        let mut observations = joint_observations(tasks, &inventory);
        observations.retain(|seen| !unused.iter().any(|gpu| is_about(seen, gpu, &inventory)));

        let shares = tasks.iter().filter_map(|task| share_in(task, stall?));
        let snapshots = shares.filter_map(|share| share.snapshot.clone());
        Self {
            history: NodeHistory {
                inventory: Some(inventory.clone()),
                online: true,
                last_seen_unix_ms: 0,
                observations,
            },
            snapshot: snapshots.reduce(joint_snapshot),
            evidence: NodeEvidence {
                inventory,
                ..NodeEvidence::default()
            },
            cards,
            cards_are_known,
        }
    }

    /// The ids of the cards that the job is known to have used.
    pub(super) fn used_card_ids(&self) -> Vec<String> {
        let used = self.cards.iter().filter(|_| self.cards_are_known);
        used.map(|gpu| self.id_of(gpu)).collect()
    }

    /// Whether it has cards, and it is not known which of them the job used.
    pub(super) fn has_unplaced_work(&self) -> bool {
        !self.cards_are_known && !self.cards.is_empty()
    }

    /// Its cards as the report lists them.
    pub(super) fn devices(&self) -> impl Iterator<Item = Device> {
        self.cards.iter().map(|gpu| {
            let target = Target {
                id: self.id_of(gpu).into(),
                node: &self.evidence,
                gpu: Some(gpu.clone()),
                obstacle: None,
            };
            Device {
                telemetry: Some(device::telemetry(&self.watched(gpu))),
                ..device::describe(&target, Verdict::Untested, None)
            }
        })
    }

    /// What the job's outcome is credited to here: its cards, or else the node.
    pub(super) fn outcome_cards(&self) -> Vec<Card> {
        let inventory = &self.evidence.inventory;
        if !self.cards_are_known {
            return vec![inventory.outcome_card(None)];
        }
        let card_of = |gpu| {
            let mut card = inventory.outcome_card(Some(gpu));
            let factors = &mut card.factors;
            if let Some(temperature) = self.watched(gpu).telemetry.temperature_c {
                factors.insert(factor::TEMP_C.into(), temperature.max.to_string());
            }
            factors.insert(factor::GPUS.into(), self.cards.len().to_string());
            card
        };
        self.cards.iter().map(card_of).collect()
    }

    fn id_of(&self, gpu: &Gpu) -> String {
        self.evidence.inventory.gpu_id(gpu.index)
    }

    /// What was seen of one card, summed up as for a task.
    fn watched(&self, gpu: &Gpu) -> Attempt {
        let id = self.id_of(gpu);
        let mut attempt = Attempt::default();
        for observation in &self.history.observations {
            if let Some(fact) = &observation.fact
                && observation.device == id
            {
                attempt.observe(fact, observation.unix_ms);
            }
        }
        attempt
    }
}

fn used_uuids(task: &RecordedTask) -> impl Iterator<Item = &str> {
    let gpus = task.recorded.inventory.gpus.iter();
    let used = gpus.filter(|gpu| task.recorded.cards.contains(&gpu.index));
    used.map(|gpu| gpu.uuid.as_str())
}

/// The node with the cards of all its tasks.
///
/// Slurm can show each task only its own cards, which each then counts from 0. In that case they
/// are numbered anew by their addresses, as `nvidia-smi` does.
fn joint_inventory(tasks: &[&RecordedTask]) -> Inventory {
    let mut joint = Inventory::default();
    for task in tasks {
        let own = &task.recorded.inventory;
        if joint.node.is_empty() {
            joint = own.clone();
            joint.node = task.node().into();
            continue;
        }
        for gpu in &own.gpus {
            if joint.gpus.iter().all(|known| known.uuid != gpu.uuid) {
                joint.gpus.push(gpu.clone());
            }
        }
    }
    let indexes: BTreeSet<_> = joint.gpus.iter().map(|gpu| gpu.index).collect();
    if indexes.len() < joint.gpus.len() {
        joint.gpus.sort_by_key(|gpu| gpu.pci_address.clone());
        for (index, gpu) in (0..).zip(&mut joint.gpus) {
            gpu.index = index;
        }
    }
    joint
}

/// Every task watches all that it can see. So each card, and the kernel's log, is taken from only
/// one of them: the one that watched longest.
fn joint_observations(tasks: &[&RecordedTask], joint: &Inventory) -> Vec<Observation> {
    let mut tasks = tasks.to_vec();
    tasks.sort_by_key(|task| std::cmp::Reverse(task.last_unix_ms()));
    let mut taken = BTreeSet::new();
    let mut observations = Vec::new();
    for task in tasks {
        let own = &task.recorded.inventory;
        // The kernel's lines have no device.
        let mut joint_ids = BTreeMap::from([(String::new(), String::new())]);
        for gpu in &own.gpus {
            let same = joint.gpus.iter().find(|known| known.uuid == gpu.uuid);
            let joint_index = same.map_or(gpu.index, |known| known.index);
            joint_ids.insert(own.gpu_id(gpu.index), joint.gpu_id(joint_index));
        }
        joint_ids.retain(|_own_id, joint_id| taken.insert(joint_id.clone()));
        for observation in &task.recorded.observations {
            if let Some(joint_id) = joint_ids.get(&observation.device) {
                observations.push(Observation {
                    device: joint_id.clone(),
                    ..observation.clone()
                });
            }
        }
    }
    observations.sort_by_key(|observation| observation.unix_ms);
    observations
}

/// Each task has looked at its own processes, and at the same node.
fn joint_snapshot(mut joint: NodeSnapshot, more: NodeSnapshot) -> NodeSnapshot {
    for part in more.jobs {
        let mut known_jobs = joint.jobs.iter_mut();
        match known_jobs.find(|known| known.launch_id == part.launch_id) {
            Some(known) => {
                known.processes.extend(part.processes);
                known.ras = known.ras.take().or(part.ras);
            }
            None => joint.jobs.push(part),
        }
    }
    joint
}

/// The kernel's lines name a card by its address, and all other observations by its id.
fn is_about(observation: &Observation, gpu: &Gpu, inventory: &Inventory) -> bool {
    let has_its_address =
        matches!(&observation.fact, Some(Fact::Clue(clue)) if clue.pci_address == gpu.pci_address);
    has_its_address || observation.device == inventory.gpu_id(gpu.index)
}
