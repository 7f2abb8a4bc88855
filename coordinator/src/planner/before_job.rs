//! The plan of `burn-in --before-job`: one round of a few tests on each of a job's cards, with no
//! heating. Trouble gets the retests and controls of any burn-in, so the same rules can confirm it.
//!
//! There is no executor and no store. The command starts the tasks, and brings back what they saw.

use std::collections::BTreeSet;

use fleet_diagnosis::{Attempt, Evidence, Report};
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::{
    BurnInSpec, Ending, Inventory, Observation, Run, RunSpec, Stress, Task, Test, run, run_spec,
};

use super::{Presence, SECOND_MS, Step, Surroundings, burn_in, tasks};

/// They cover the PCIe link, all free memory, and each SM's cores and tensor cores. Every further
/// test would be more kernels for the driver to compile.
const USUAL_TESTS: [Test; 6] = [
    Test::Copy,
    Test::March,
    Test::Matmul,
    Test::Vote,
    Test::TensorFp16,
    Test::TensorBf16,
];
/// A card that has done its rounds by then goes on until it has been tested this long.
const BUDGET_MS: u64 = 2 * SECOND_MS;
/// The cards' starts are spread over this long, however many there are.
const STAGGER_MS: u64 = 800;

/// One check of one node's cards.
pub struct Check {
    spec: BurnInSpec,
    node: String,
    evidence: Evidence,
    issued_tasks: usize,
    has_begun: bool,
}

impl Check {
    /// A check of every card in the inventory. With no `tests`, it runs the usual ones.
    pub fn new(inventory: Inventory, tests: &[Test], seed: u64) -> Self {
        let chosen = if tests.is_empty() {
            &USUAL_TESTS
        } else {
            tests
        };
        let tests = Test::all().filter(|test| chosen.contains(test) && !test.needs_two_cards());
        let spec = BurnInSpec {
            nodes: inventory.node.clone(),
            gpus: true,
            suite: "before-job".into(),
            tests: tests.map(tasks::one_round).collect(),
            duration_ms: BUDGET_MS,
            seed,
            // The node's other cards are other jobs'.
            share_node: true,
            ..BurnInSpec::default()
        };
        let mut check = Self {
            spec,
            node: inventory.node.clone(),
            evidence: Evidence::new([inventory.clone()]),
            issued_tasks: 0,
            has_begun: false,
        };
        check.take_as_survey(inventory);
        check
    }

    /// The rules trust only an inventory that a survey brought.
    fn take_as_survey(&mut self, inventory: Inventory) {
        let surveys = self.evidence.nodes.values().map(tasks::survey).collect();
        let facts = [
            Fact::Inventory(inventory),
            Fact::Ending(Ending::new(Kind::Completed, "")),
        ];
        for survey in self.issue(surveys) {
            for fact in facts.clone() {
                self.observe(&Observation {
                    task: survey.id.clone(),
                    fact: Some(fact),
                    ..Observation::default()
                });
            }
        }
    }

    /// The tasks to start now. With none, and none running, the check is done.
    pub fn next_tasks(&mut self) -> Vec<Task> {
        let planned = if self.has_begun {
            self.retests()
        } else {
            self.first_tests()
        };
        self.has_begun = true;
        self.issue(planned)
    }

    /// Folds in what a task has seen.
    pub fn observe(&mut self, observation: &Observation) {
        self.evidence.observe(&self.node, observation);
    }

    /// Whether a card has been in trouble, and its retest waits for first tests that still run.
    pub fn is_retest_waiting(&self) -> bool {
        let is_open_first_test = |attempt: &Attempt| {
            attempt.ending.is_none() && attempt.purpose() == Some(Purpose::First)
        };
        let mut attempts = self.evidence.attempts();
        attempts.clone().any(is_open_first_test) && attempts.any(|each| each.trouble().is_some())
    }

    /// The tasks that have not ended.
    pub fn open_tasks(&self) -> Vec<&Task> {
        self.evidence.open_tasks(&self.node)
    }

    /// Judges the check. It is no stored run, so the report gives no number and nothing to replay.
    pub fn report(&self, started_unix_ms: u64, ended_unix_ms: u64) -> Report {
        let run = Run {
            spec: Some(RunSpec {
                kind: Some(run_spec::Kind::BurnIn(self.spec.clone())),
                ..RunSpec::default()
            }),
            state: run::State::Finished.into(),
            started_unix_ms,
            ended_unix_ms: Some(ended_unix_ms),
            nodes: self.node.clone(),
            ..Run::default()
        };
        let mut report = fleet_diagnosis::judge(&run, &self.evidence);
        report.run = None;
        for finding in &mut report.findings {
            finding.replay = None;
        }
        report
    }

    fn first_tests(&self) -> Vec<Task> {
        let targets = self.evidence.targets(&self.spec);
        let cards: Vec<_> = targets.filter(|card| card.obstacle.is_none()).collect();
        let mut planned = Vec::new();
        for (turn, card) in (0..).zip(&cards) {
            let mut tests = self.spec.tests.clone();
            tests.retain(|plan| tasks::can_run(card, plan.test()));
            if tests.is_empty() {
                tests.push(tasks::one_round(Test::Copy));
            }
            let stress = Stress {
                gpu: card.gpu.clone(),
                tests,
                budget_ms: BUDGET_MS,
                hold_ms: SECOND_MS,
                share_node: true,
                start_after_ms: turn * STAGGER_MS / cards.len() as u64,
                ..Stress::default()
            };
            planned.push(tasks::load(&self.spec, card, stress));
        }
        planned
    }

    fn retests(&self) -> Vec<Task> {
        let around = Surroundings {
            presence: &|_| Presence::Online,
            limits: &[],
            loaded_elsewhere: &[],
            starts: 0,
            elapsed_ms: 0,
        };
        // With no node left in its first pass, a burn-in plans only retests and their controls.
        let plan = burn_in::next(&self.spec, &self.evidence, &mut BTreeSet::new(), &around);
        plan.steps.iter().flat_map(Step::tasks).cloned().collect()
    }

    fn issue(&mut self, mut planned: Vec<Task>) -> Vec<Task> {
        for task in &mut planned {
            self.issued_tasks += 1;
            task.id = format!("check/{}", self.issued_tasks);
            self.evidence.add_task(task.clone());
        }
        planned
    }
}
