//! Builds the tasks that the parts of the planner share.

use fleet_diagnosis::{NodeEvidence, Target};
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Stress, Survey, Task, Test, TestPlan};

use super::SECOND_MS;

const SURVEY_DEADLINE_MS: u64 = 120 * SECOND_MS;
/// Added to a task's deadline, for the work that is done whatever the budget.
pub const DEADLINE_ALLOWANCE_MS: u64 = 3600 * SECOND_MS;
/// The deadline leaves room for the retention test to hold memory this many times.
const HOLDS_IN_A_DEADLINE: u64 = 6;

/// Takes a fresh inventory of the node.
pub fn survey(node: &NodeEvidence) -> Task {
    Task {
        node: node.name().into(),
        deadline_ms: SURVEY_DEADLINE_MS,
        work: Some(Work::Survey(Survey {})),
        ..Task::default()
    }
}

/// Loads one device. Every device gets the run's own seed, so that their answers can be compared.
pub fn load(spec: &BurnInSpec, target: &Target<'_>, stress: Stress) -> Task {
    let expected_ms = stress.budget_ms + HOLDS_IN_A_DEADLINE * stress.hold_ms;
    Task {
        node: target.node.name().into(),
        devices: vec![target.id.to_string()],
        seed: spec.seed,
        deadline_ms: 2 * expected_ms + DEADLINE_ALLOWANCE_MS,
        work: Some(Work::Stress(stress)),
        ..Task::default()
    }
}

/// Whether the test applies to the device, and its agent is new enough to have it.
pub fn can_run(target: &Target<'_>, test: Test) -> bool {
    let applies = match &target.gpu {
        Some(gpu) => test.applies_to(gpu),
        None => test.applies_to_host(),
    };
    applies && target.node.inventory.can_run(test)
}

/// At least one round of a test, from its first.
pub fn one_round(test: Test) -> TestPlan {
    TestPlan {
        test: test.into(),
        min_rounds: 1,
        first_round: 0,
    }
}
