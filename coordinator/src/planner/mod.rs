//! Decides what a run does next, from its spec and its results so far. No I/O and no clock.
//!
//! A burn-in surveys each node, tests all its devices at once, then the links between its cards, and last
//! retests each device in trouble.

mod links;
mod retest;
pub mod trials;

use std::collections::BTreeSet;

use fleet_diagnosis::{Evidence, NodeEvidence, Target};
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Heating, Stress, Survey, Task, Test, TestPlan};

const SECOND: u64 = 1000;
pub const LEASE_MS: u64 = 30 * SECOND;
const SURVEY_DEADLINE_MS: u64 = 120 * SECOND;
/// Beyond twice the budget, for the rounds that a test gets whatever its budget.
const DEADLINE_ALLOWANCE_MS: u64 = 3600 * SECOND;
const STAGGER_MS: u64 = 500;
/// Of the retention test, unless the suite says otherwise.
const HOLD_MS: std::ops::RangeInclusive<u64> = SECOND..=120 * SECOND;
const LONGEST_HEATING_MS: u64 = 300 * SECOND;

pub fn nodes_at_once(spec: &BurnInSpec) -> usize {
    if spec.max_parallel == 0 { usize::MAX } else { spec.max_parallel as usize }
}

/// The nodes that have work, within `--max-parallel`.
struct Load<'a> {
    nodes: BTreeSet<&'a str>,
    limit: usize,
}

impl<'a> Load<'a> {
    fn admit(&mut self, node: &'a str) -> bool {
        self.nodes.contains(node) || (self.nodes.len() < self.limit && self.nodes.insert(node))
    }
}

/// The tasks to start now, without their ids. With none to start and none running, the run is done.
pub fn next(spec: &BurnInSpec, evidence: &Evidence, online: &dyn Fn(&str) -> bool) -> Vec<Task> {
    let working = evidence.nodes.values().filter(|node| node.open_attempts().next().is_some());
    let mut load = Load { nodes: working.map(|node| node.name()).collect(), limit: nodes_at_once(spec) };
    let reachable = || {
        evidence
            .nodes
            .values()
            .filter(|node| !node.never_joined() && !node.went_away() && online(node.name()))
    };
    let mut tasks = Vec::new();

    for node in reachable()
        .filter(|node| node.surveyed && node.attempts.len() == 1 && node.open_attempts().next().is_none())
    {
        let testable: Vec<_> =
            node.targets(spec).into_iter().filter(|target| target.obstacle.is_none()).collect();
        if !testable.is_empty() && load.admit(node.name()) {
            let first = |(turn, target): (u64, _)| {
                task(spec, target, Stress { start_after_ms: turn * STAGGER_MS, ..first_test(spec, target) })
            };
            tasks.extend((0..).zip(&testable).map(first));
        }
    }
    let is_tested = |node: &&NodeEvidence| {
        node.attempts.len() > 1 && node.open_attempts().all(|attempt| attempt.is_of_link())
    };
    for node in reachable().filter(is_tested) {
        tasks.extend(
            Some(links::next(spec, node))
                .filter(|links| !links.is_empty() && load.admit(node.name()))
                .unwrap_or_default(),
        );
    }
    // A survey comes just before its node's turn, so that it shows who is using the node then.
    for node in reachable().filter(|node| node.attempts.is_empty() && load.admit(node.name())) {
        tasks.push(survey(node));
    }

    // Only when all have been tested is it known which devices are sound enough to be controls.
    let mut open = evidence.nodes.values().flat_map(|node| node.open_attempts());
    if tasks.is_empty()
        && open.all(|attempt| {
            !attempt.is_of_link() && attempt.purpose().is_some_and(|purpose| purpose != Purpose::First)
        })
    {
        let targets: Vec<_> = reachable().flat_map(|node| node.targets(spec)).collect();
        return retest::next(spec, &targets, load);
    }
    tasks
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
            .filter(|plan| {
                target.gpu.as_ref().map_or(plan.test().applies_to_host(), |gpu| plan.test().applies_to(gpu))
            })
            .copied()
            .collect(),
        budget_ms: spec.duration_ms,
        heating: target.gpu.as_ref().map(|_| heating),
        share_node: spec.share_node,
        ..Stress::default()
    };
    // A link is tested only between cards whose own copies are sound.
    if target.gpu.is_some() && stress.tests.is_empty() {
        stress.tests.push(TestPlan { test: Test::Copy.into(), min_rounds: 1, first_round: 0 });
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
mod tests;
