//! Decides what a run does next, from its spec and its results so far. No I/O and no clock.
//!
//! A burn-in surveys each node, tests all its devices at once, then the links between its cards, and last
//! retests each device in trouble.

pub mod gate;
mod links;
pub mod rerun;
mod retest;
pub mod trials;

use std::collections::BTreeSet;

use fleet_diagnosis::{Attempt, Evidence, NodeEvidence, Target};
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Heating, Inventory, Limit, Stress, Survey, Task, Test, TestPlan};

use self::gate::Gate;

const SECOND: u64 = 1000;
pub const LEASE_MS: u64 = 30 * SECOND;
const SURVEY_DEADLINE_MS: u64 = 120 * SECOND;
/// Beyond twice the budget, for the rounds that a test gets whatever its budget.
const DEADLINE_ALLOWANCE_MS: u64 = 3600 * SECOND;
const STAGGER_MS: u64 = 500;
/// Of the retention test, unless the suite says otherwise.
const HOLD_MS: std::ops::RangeInclusive<u64> = SECOND..=120 * SECOND;
const LONGEST_HEATING_MS: u64 = 300 * SECOND;

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Online,
    /// It has just lost its stream, and is worth waiting for.
    Expected,
    Gone,
}

/// What lies outside a run.
pub struct Surroundings<'a> {
    pub presence: &'a dyn Fn(&str) -> Presence,
    /// The coordinator's own, which hold for all runs together.
    pub limits: &'a [Limit],
    /// The nodes that other runs are loading, with their watts.
    pub others: &'a [(&'a Inventory, u64)],
    /// How many nodes the stagger lets start now.
    pub starts: usize,
}

#[derive(Default)]
pub struct Plan {
    /// To start now. They have no ids yet.
    pub tasks: Vec<Task>,
    /// There is more, which waits for something other than a result.
    pub waiting: bool,
}

/// With no task to start or running, and nothing waiting, the run is done.
///
/// `unsettled` spares it a look at every node each time. It begins as all of them, the caller adds a node when one of
/// its tasks ends, and this takes out those for which there is nothing to do.
pub fn next(
    spec: &BurnInSpec,
    evidence: &Evidence,
    unsettled: &mut BTreeSet<String>,
    around: &Surroundings<'_>,
) -> Plan {
    let mut gate = Gate::new(spec, evidence, around);
    let mut tasks = Vec::new();
    let mut queue = Vec::new();
    let mut expected = false;
    unsettled.retain(|name| {
        let Some(node) = evidence
            .nodes
            .get(name)
            .filter(|it| !it.never_joined() && !it.went_away())
        else {
            return false;
        };
        match (around.presence)(name) {
            Presence::Online if node.attempts.is_empty() => queue.push(node),
            Presence::Online => {
                let own = own_tasks(spec, node);
                if own.is_empty() || gate.admit(node) {
                    tasks.extend(own);
                    return false;
                }
            }
            away => expected |= away == Presence::Expected,
        }
        true
    });
    // A survey comes just before its node's turn, so that it shows who is using the node then.
    let mut queue = queue.into_iter();
    tasks.extend(
        queue
            .by_ref()
            .filter(|node| gate.admit(node))
            .take(around.starts)
            .map(survey),
    );
    let waiting = expected || gate.is_holding_back || queue.next().is_some();

    // Only when all have been tested is it known which devices are sound enough to be controls.
    let mut open = evidence
        .nodes
        .values()
        .flat_map(|node| node.open_attempts());
    let is_again = |it: &Attempt| {
        !it.is_of_link()
            && it
                .purpose()
                .is_some_and(|purpose| purpose != Purpose::First)
    };
    if waiting || !tasks.is_empty() || !open.all(is_again) {
        return Plan { tasks, waiting };
    }
    if evidence
        .nodes
        .values()
        .flat_map(|node| &node.attempts)
        .all(|attempt| attempt.trouble().is_none())
    {
        return Plan::default();
    }
    let with = |presence| {
        let nodes = evidence
            .nodes
            .values()
            .filter(|node| !node.never_joined() && !node.went_away());
        nodes.filter(move |node| (around.presence)(node.name()) == presence)
    };
    if with(Presence::Expected).next().is_some() {
        return Plan {
            tasks,
            waiting: true,
        };
    }
    let targets: Vec<_> = with(Presence::Online)
        .flat_map(|node| node.targets(spec))
        .collect();
    Plan {
        tasks: retest::next(spec, &targets, &mut gate),
        waiting: gate.is_holding_back,
    }
}

/// After its survey, the test of each of its devices, and after those, of its links.
fn own_tasks(spec: &BurnInSpec, node: &NodeEvidence) -> Vec<Task> {
    if !node.surveyed || !node.open_attempts().all(Attempt::is_of_link) {
        return Vec::new();
    }
    if node.attempts.iter().any(Attempt::wants_second_try) {
        return second_tries(node);
    }
    if node.attempts.len() > 1 {
        return links::next(spec, node);
    }
    let first = |(turn, target): (u64, Target<'_>)| {
        task(
            spec,
            &target,
            Stress {
                start_after_ms: turn * STAGGER_MS,
                ..first_test(spec, &target)
            },
        )
    };
    (0..)
        .zip(
            node.targets(spec)
                .into_iter()
                .filter(|target| target.obstacle.is_none()),
        )
        .map(first)
        .collect()
}

/// A failure of our own says nothing of a device, so its task is run once more. That waits until the node is quiet.
fn second_tries(node: &NodeEvidence) -> Vec<Task> {
    let again = |attempt: &Attempt| {
        let stress = Stress {
            second_try: true,
            ..attempt.task.stress()?.clone()
        };
        Some(Task {
            id: String::new(),
            work: Some(Work::Stress(stress)),
            ..attempt.task.clone()
        })
    };
    let mut held = BTreeSet::new();
    let failed = node
        .attempts
        .iter()
        .filter(|attempt| attempt.wants_second_try() && !node.is_working());
    failed
        .filter(|attempt| {
            attempt
                .task
                .devices
                .iter()
                .all(|device| held.insert(device))
        })
        .filter_map(again)
        .collect()
}

/// Whether that device and its agent can run the test.
fn can_run(target: &Target<'_>, test: Test) -> bool {
    let applies = target
        .gpu
        .as_ref()
        .map_or(test.applies_to_host(), |gpu| test.applies_to(gpu));
    applies && target.node.inventory.can_run(test)
}

fn survey(node: &NodeEvidence) -> Task {
    let work = Some(Work::Survey(Survey {}));
    Task {
        node: node.name().into(),
        deadline_ms: SURVEY_DEADLINE_MS,
        lease_ms: LEASE_MS,
        work,
        ..Task::default()
    }
}

fn first_test(spec: &BurnInSpec, target: &Target<'_>) -> Stress {
    let heating = Heating {
        window_ms: (spec.duration_ms / 4).clamp(2 * SECOND, 30 * SECOND),
        limit_ms: (spec.duration_ms / 2).min(LONGEST_HEATING_MS),
        until_c: None,
    };
    let hold_ms = spec.thresholds.map(|it| it.hold_ms).filter(|&ms| ms > 0);
    let mut stress = Stress {
        hold_ms: hold_ms.unwrap_or((spec.duration_ms / 15).clamp(*HOLD_MS.start(), *HOLD_MS.end())),
        gpu: target.gpu.clone(),
        tests: spec
            .tests
            .iter()
            .filter(|plan| can_run(target, plan.test()))
            .copied()
            .collect(),
        budget_ms: spec.duration_ms,
        heating: target.gpu.as_ref().map(|_| heating),
        share_node: spec.share_node,
        ..Stress::default()
    };
    // A link is tested only between cards whose own copies are sound.
    if target.gpu.is_some() && stress.tests.is_empty() {
        stress.tests.push(TestPlan {
            test: Test::Copy.into(),
            min_rounds: 1,
            first_round: 0,
        });
    }
    stress
}

/// Every device gets the run's own seed, so that their answers can be compared.
fn task(spec: &BurnInSpec, target: &Target<'_>, stress: Stress) -> Task {
    Task {
        node: target.node.name().into(),
        devices: vec![target.id.clone()],
        seed: spec.seed,
        deadline_ms: 2 * (stress.budget_ms + 6 * stress.hold_ms) + DEADLINE_ALLOWANCE_MS,
        lease_ms: LEASE_MS,
        work: Some(Work::Stress(stress)),
        ..Task::default()
    }
}

#[cfg(test)]
mod mixed_faults;
#[cfg(test)]
mod tests;
