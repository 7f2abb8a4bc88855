//! The order of a burn-in. Each node is surveyed, then all its devices are tested at once, and then
//! the links between its cards. When every node is through, the devices in trouble are retested.
//! Last comes the network, if the run tests it.

use std::collections::BTreeSet;

use fleet_diagnosis::{Attempt, Evidence, NodeEvidence, Target};
use fleet_proto::ids::NodeName;
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Heating, Stress, Task, Test, TestPlan};

use super::flows::Flows;
use super::gate::Gate;
use super::{Plan, Presence, SECOND_MS, Step, Surroundings, collectives, links, retest, tasks};

/// A node's devices start this far apart, which spares its supply and its driver.
const DEVICE_STAGGER_MS: u64 = 500;
/// The retention test's hold lies between these two, unless the suite sets it.
const LONGEST_HEATING_MS: u64 = 300 * SECOND_MS;

pub fn next(
    spec: &BurnInSpec,
    evidence: &Evidence,
    unsettled: &mut BTreeSet<NodeName>,
    around: &Surroundings<'_>,
) -> Plan {
    let mut gate = Gate::new(spec, evidence, around);
    let plan = first_pass(spec, evidence, unsettled, around, &mut gate);

    // Only when all have been tested is it known which devices are sound enough to be controls.
    let mut open = evidence
        .attempts()
        .filter(|attempt| attempt.ending.is_none());
    if plan.waiting || !plan.steps.is_empty() || open.any(is_of_first_pass) {
        return plan;
    }
    let has_trouble = evidence
        .attempts()
        .any(|attempt| attempt.trouble().is_some());
    if !has_trouble && spec.network.is_none() {
        return Plan::default();
    }

    let mut targets = Vec::new();
    for node in evidence.nodes.values().filter(|node| takes_part(node)) {
        match (around.presence)(node.name()) {
            Presence::Online if has_trouble => targets.extend(node.targets(spec)),
            Presence::Expected | Presence::Occupied => {
                return Plan {
                    steps: Vec::new(),
                    waiting: true,
                };
            }
            Presence::Online | Presence::Gone => {}
        }
    }
    let retests = retest::next(spec, &targets, &mut gate);
    let mut steps: Vec<_> = retests.into_iter().map(Step::single).collect();
    if spec.network.is_some() && gate.is_idle() && !gate.is_holding_back() {
        steps = traffic(spec, evidence, around, &mut gate);
    }
    Plan {
        steps,
        waiting: gate.is_holding_back(),
    }
}

/// The next flows between ports, and after those the all-reduces. Nothing else of the run is going
/// on meanwhile.
fn traffic<'a>(
    spec: &'a BurnInSpec,
    evidence: &'a Evidence,
    around: &Surroundings<'_>,
    gate: &mut Gate<'a>,
) -> Vec<Step> {
    let is_available = |node: &NodeEvidence| {
        node.can_send_traffic() && (around.presence)(node.name()) == Presence::Online
    };
    let flows = Flows::new(spec, evidence);
    let steps = flows.next(&is_available, gate);
    if !steps.is_empty() || gate.is_holding_back() {
        return steps;
    }
    let in_doubt = flows.nodes_in_doubt();
    let has_sound_ports = |node: &NodeEvidence| !in_doubt.contains(node.name());
    collectives::next(spec, evidence, &is_available, &has_sound_ports, gate)
}

pub(super) fn takes_part(node: &NodeEvidence) -> bool {
    !node.never_joined() && !node.went_away()
}

/// Whether it is a survey, a device's first test, any test of a link, or traffic.
fn is_of_first_pass(attempt: &Attempt) -> bool {
    attempt.is_of_link() || matches!(attempt.purpose(), None | Some(Purpose::First))
}

/// What each node does by itself, with no regard to other nodes' results.
fn first_pass<'a>(
    spec: &BurnInSpec,
    evidence: &'a Evidence,
    unsettled: &mut BTreeSet<NodeName>,
    around: &Surroundings<'_>,
    gate: &mut Gate<'a>,
) -> Plan {
    let mut plan = Plan::default();
    let mut not_begun = Vec::new();
    unsettled.retain(|name| {
        let Some(node) = evidence.nodes.get(&**name).filter(|node| takes_part(node)) else {
            return false;
        };
        match (around.presence)(name) {
            Presence::Online if node.attempts.is_empty() => not_begun.push(node),
            Presence::Online => {
                let steps = steps_of_node(spec, node);
                if steps.is_empty() || gate.admit(&[node]) {
                    plan.steps.extend(steps);
                    return false;
                }
            }
            Presence::Expected | Presence::Occupied => plan.waiting = true,
            Presence::Gone => {}
        }
        true
    });

    start_nodes(not_begun, around, gate, &mut plan);
    plan
}

/// Surveys as many of the nodes as the stagger and the limits let start.
///
/// A survey comes just before its node's turn, so that it shows who is using the node then.
pub(super) fn start_nodes<'a>(
    nodes: Vec<&'a NodeEvidence>,
    around: &Surroundings<'_>,
    gate: &mut Gate<'a>,
    plan: &mut Plan,
) {
    let mut starts_left = around.starts;
    for node in nodes {
        if starts_left == 0 {
            plan.waiting = true;
            break;
        }
        if gate.admit(&[node]) {
            plan.steps.push(Step::single(tasks::survey(node)));
            starts_left -= 1;
        }
    }
    plan.waiting |= gate.is_holding_back();
}

/// After a node's survey, the tests of its devices. After those, the tests of its links.
pub(super) fn steps_of_node(spec: &BurnInSpec, node: &NodeEvidence) -> Vec<Step> {
    if !node.surveyed || !node.open_attempts().all(Attempt::is_of_link) {
        return Vec::new();
    }
    if node.attempts.iter().any(Attempt::wants_second_try) {
        return second_tries(node);
    }
    let has_only_its_survey = node.attempts.len() <= 1;
    if !has_only_its_survey {
        return links::next(spec, node);
    }

    let mut targets = node.targets(spec);
    targets.retain(|target| target.obstacle.is_none());
    let mut steps = Vec::new();
    for (turn, target) in (0..).zip(&targets) {
        let stress = Stress {
            start_after_ms: turn * DEVICE_STAGGER_MS,
            ..first_test(spec, target)
        };
        steps.push(Step::single(tasks::load(spec, target, stress)));
    }
    steps
}

/// A failure of our own says nothing of a device, so its task is run once more, on a quiet node.
fn second_tries(node: &NodeEvidence) -> Vec<Step> {
    if node.is_working() {
        return Vec::new();
    }
    let mut held = BTreeSet::new();
    let mut steps = Vec::new();
    for attempt in node
        .attempts
        .iter()
        .filter(|attempt| attempt.wants_second_try())
    {
        let Some(first) = attempt.task.stress() else {
            continue;
        };
        let are_free = attempt
            .task
            .devices
            .iter()
            .all(|device| held.insert(device));
        if !are_free {
            continue;
        }
        let again = Task {
            id: String::new(),
            member: None,
            work: Some(Work::Stress(Stress {
                second_try: true,
                ..first.clone()
            })),
            ..attempt.task.clone()
        };
        steps.push(if attempt.is_of_link() {
            links::step(&node.inventory, again)
        } else {
            Step::single(again)
        });
    }
    steps
}

fn first_test(spec: &BurnInSpec, target: &Target<'_>) -> Stress {
    let is_card = target.gpu.is_some();
    let mut tests: Vec<TestPlan> = spec.tests.clone();
    tests.retain(|plan| tasks::can_run(target, plan.test()));
    // With only links to test, a card still needs a test: a link is tested between sound cards
    // alone.
    if is_card && tests.is_empty() {
        tests.push(tasks::one_round(Test::Copy));
    }

    let heating = Heating {
        window_ms: (spec.duration_ms / 4).clamp(2 * SECOND_MS, 30 * SECOND_MS),
        limit_ms: (spec.duration_ms / 2).min(LONGEST_HEATING_MS),
        until_c: None,
    };
    Stress {
        gpu: target.gpu.clone(),
        tests,
        budget_ms: spec.duration_ms,
        heating: is_card.then_some(heating),
        hold_ms: fleet_diagnosis::retention_hold_ms(spec),
        share_node: spec.share_node,
        ..Stress::default()
    }
}
