//! Tests the link between every two cards of a node that have passed, and a second time where that goes wrong.

use std::collections::BTreeSet;

use fleet_diagnosis::NodeEvidence;
use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Stress, Task, Test, TestPlan};

use super::{SECOND, task};

/// Each link gets this part of a device's budget. A box of eight cards takes seven turns.
const BUDGET_SHARE: u64 = 60;
const LONGEST_MS: u64 = 60 * SECOND;

/// On cards that no other task holds.
pub fn next(spec: &BurnInSpec, node: &NodeEvidence) -> Vec<Task> {
    let targets = node.targets(spec);
    let mut tasks = Vec::new();
    let mut held: BTreeSet<_> = node
        .open_attempts()
        .flat_map(|attempt| attempt.task.devices.clone())
        .collect();
    let Some(plan) = spec.tests.iter().find(|plan| plan.test() == Test::Peer) else {
        return tasks;
    };
    for link in node.links(&targets) {
        let purpose = match link.attempts[..] {
            [] => Purpose::First,
            [first] if first.ending.is_some() && first.trouble().is_some() => Purpose::Retest,
            _ => continue,
        };
        let [own, peer] = link.ends;
        let devices = link.ends.map(|end| end.id.clone()).to_vec();
        if devices.iter().all(|id| !held.contains(id)) {
            held.extend(devices.clone());
            let tests = vec![TestPlan {
                first_round: 0,
                ..*plan
            }];
            let stress = Stress {
                purpose: purpose.into(),
                gpu: own.gpu.clone(),
                peer: peer.gpu.clone().map(Box::new),
                tests,
                budget_ms: (spec.duration_ms / BUDGET_SHARE).min(LONGEST_MS),
                share_node: spec.share_node,
                ..Stress::default()
            };
            tasks.push(Task {
                devices,
                ..task(spec, own, stress)
            });
        }
    }
    tasks
}
