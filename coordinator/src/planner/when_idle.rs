//! The order of a burn-in that waits for its nodes to be idle.
//!
//! Nodes take their turns hours apart, so each goes through its tests and its retests by itself,
//! with its own devices as controls. One that had to give way starts again from its survey.

use std::collections::BTreeSet;

use fleet_diagnosis::{Evidence, NodeEvidence};
use fleet_proto::ids::NodeName;
use fleet_proto::{BurnInSpec, WhenIdle};

use super::gate::Gate;
use super::{Plan, Presence, Step, Surroundings, burn_in, retest};

pub fn next(
    spec: &BurnInSpec,
    patience: &WhenIdle,
    evidence: &Evidence,
    unsettled: &mut BTreeSet<NodeName>,
    around: &Surroundings<'_>,
) -> Plan {
    let still_waits = around.elapsed_ms < patience.max_wait_ms;
    let mut gate = Gate::new(spec, evidence, around);
    let mut plan = Plan::default();
    let mut ready_to_start = Vec::new();
    unsettled.retain(|name| {
        let node = evidence.nodes.get(&**name);
        let takes_part = |node: &&NodeEvidence| burn_in::takes_part(node) || node.was_interrupted();
        let Some(node) = node.filter(takes_part) else {
            return false;
        };
        let is_to_start = node.attempts.is_empty() || node.was_interrupted();
        if is_to_start && node.is_working() {
            // It is back here when its last task has stopped.
            return false;
        }
        let has_no_step = || !is_to_start && burn_in::steps_of_node(spec, node).is_empty();
        match (around.presence)(name) {
            Presence::Gone => false,
            Presence::Online if is_to_start => {
                ready_to_start.push(node);
                true
            }
            Presence::Online => go_on(spec, node, &mut gate, &mut plan),
            _ if has_no_step() && !node.is_in_doubt() => false,
            Presence::Expected | Presence::Occupied => {
                plan.waiting |= still_waits;
                still_waits
            }
        }
    });

    burn_in::start_nodes(ready_to_start, around, &mut gate, &mut plan);
    plan
}

/// Plans what comes next on a node that has begun, and says whether that has to wait for a limit.
fn go_on<'a>(
    spec: &BurnInSpec,
    node: &'a NodeEvidence,
    gate: &mut Gate<'a>,
    plan: &mut Plan,
) -> bool {
    let steps = burn_in::steps_of_node(spec, node);
    if !steps.is_empty() {
        let is_admitted = gate.admit(&[node]);
        if is_admitted {
            plan.steps.extend(steps);
        }
        return !is_admitted;
    }
    if node.is_working() || !node.is_in_doubt() {
        return false;
    }
    let retests = retest::on_one_node(spec, node, gate);
    let must_wait = retests.is_empty() && gate.is_holding_back();
    plan.steps.extend(retests.into_iter().map(Step::single));
    must_wait
}
