//! Tests the link between every two cards of a node that have passed, and a second time where that
//! goes wrong.

use std::collections::BTreeSet;

use fleet_diagnosis::{Attempt, NodeEvidence};
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Capability, Inventory, Stress, Task, Test, TestPlan, WatchFarEnd};

use super::{SECOND_MS, Step, tasks};

/// Each link gets one part in so many of a device's budget. A box of eight cards takes seven turns.
const BUDGET_SHARE: u64 = 60;
const LONGEST_MS: u64 = 60 * SECOND_MS;

/// The tests that can start now, on cards that no other task holds.
pub fn next(spec: &BurnInSpec, node: &NodeEvidence) -> Vec<Step> {
    let Some(plan) = spec.tests.iter().find(|plan| plan.test() == Test::Peer) else {
        return Vec::new();
    };
    let targets = node.targets(spec);
    let mut held: BTreeSet<String> = node
        .open_attempts()
        .flat_map(|attempt| attempt.task.devices.clone())
        .collect();

    let mut steps = Vec::new();
    for link in node.links(&targets) {
        let (purpose, min_rounds) = match link.attempts[..] {
            [] => (Purpose::First, plan.min_rounds),
            [first] if first.ending.is_some() && first.trouble().is_some() => (
                Purpose::Retest,
                rounds_to_replay(first).max(plan.min_rounds),
            ),
            _ => continue,
        };
        let [near, far] = link.ends;
        let devices = vec![near.id.to_string(), far.id.to_string()];
        if devices.iter().any(|device| held.contains(device)) {
            continue;
        }
        held.extend(devices.clone());

        let stress = Stress {
            purpose: purpose.into(),
            gpu: near.gpu.clone(),
            peer: far.gpu.clone().map(Box::new),
            tests: vec![TestPlan {
                first_round: 0,
                min_rounds,
                ..*plan
            }],
            budget_ms: (spec.duration_ms / BUDGET_SHARE).min(LONGEST_MS),
            share_node: spec.share_node,
            ..Stress::default()
        };
        let on_both_cards = Task {
            devices,
            ..tasks::load(spec, near, stress)
        };
        steps.push(step(&node.inventory, on_both_cards));
    }
    steps
}

/// A link's budget is short, and a retest that is slow to start must still reach the round that
/// failed.
fn rounds_to_replay(first: &Attempt) -> u32 {
    let failed_round = first.errors.first().map_or(0, |errors| errors.round);
    u32::try_from(failed_round).map_or(u32::MAX, |round| round.saturating_add(1))
}

/// Makes a link's test a step with a member for each card: one copies, and the other watches the
/// far end. An agent that has no steps gets the test as it is, one task that holds both cards.
pub fn step(node: &Inventory, mut test: Task) -> Step {
    if !node.can(Capability::Steps) {
        return Step::single(test);
    }
    let far_card = test
        .stress()
        .and_then(|stress| stress.peer.as_deref())
        .cloned();
    let far_end = Task {
        node: test.node.clone(),
        devices: test.devices.pop().into_iter().collect(),
        deadline_ms: test.deadline_ms,
        work: Some(Work::WatchFarEnd(WatchFarEnd { gpu: far_card })),
        ..Task::default()
    };
    Step::together(vec![test], vec![far_end])
}
