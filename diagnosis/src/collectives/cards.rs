//! Which of a node's cards may take part in an all-reduce.

use fleet_proto::ending::Kind;
use fleet_proto::{BurnInSpec, Gpu};

use crate::{Attempt, NodeEvidence};

/// The node's cards that the run takes, that are free, and that it has not found in trouble.
///
/// Where the run tests GPUs, a card must have passed. Otherwise its survey is enough.
pub fn usable_cards<'a>(spec: &BurnInSpec, node: &'a NodeEvidence) -> Vec<&'a Gpu> {
    let inventory = &node.inventory;
    if inventory.busy_card().is_some() || inventory.driver_problem().is_some() {
        return Vec::new();
    }
    let targets = node.targets(spec);
    let is_usable = |gpu: &&Gpu| {
        let id = inventory.gpu_id(gpu.index);
        let mut own_targets = targets.iter().filter(|target| target.id == *id.as_str());
        gpu.obstacle.is_none()
            && spec.takes(&id, &gpu.uuid)
            && own_targets.all(|target| target.is_sound())
            && !node.attempts.iter().any(|attempt| rules_out(attempt, &id))
    };
    inventory.gpus.iter().filter(is_usable).collect()
}

/// Whether a task that had the card beside other devices went wrong on it.
fn rules_out(attempt: &Attempt, card: &str) -> bool {
    let held_it = attempt.task.devices.iter().any(|device| device == card);
    let was_stopped_for_it = attempt.ending.as_ref().is_some_and(|ending| {
        let is_guards = matches!(
            ending.kind(),
            Kind::TooHot | Kind::CardLost | Kind::NoTelemetry
        );
        is_guards && ending.device == card
    });
    was_stopped_for_it || (held_it && attempt.is_of_link() && attempt.trouble().is_some())
}
