//! All that is known about one run, folded from its tasks and their observations.
//! The planner and the rules read the same fold, and the store can rebuild it at any time.

mod job;
mod node;
mod step;
mod target;

use std::collections::{BTreeMap, HashMap};

use fleet_proto::ending::Kind;
use fleet_proto::ids::{DeviceId, NodeName, TaskId};
use fleet_proto::observation::Fact;
use fleet_proto::{Baseline, BurnInSpec, Ending, Inventory, Observation, Task};

pub use self::job::{FinishedJob, JointJob};
pub use self::node::{Link, NodeEvidence};
pub use self::step::{OpenStep, StepMember, StepState};
pub use self::target::Target;
use crate::Attempt;

/// The state of one run. The order of different tasks' observations makes no difference to it.
#[derive(Default)]
pub struct Evidence {
    /// The nodes in the run's scope, by name.
    pub nodes: BTreeMap<NodeName, NodeEvidence>,
    /// What is usual for each card. The store adds these just before a burn-in is judged.
    pub baselines: HashMap<DeviceId, Baseline>,
    /// The steps of several tasks that have not all ended, by the id of each one's first task.
    steps: BTreeMap<TaskId, OpenStep>,
    /// The jobs of the trials on several nodes that have ended, by the trial's number.
    joint_jobs: BTreeMap<u32, JointJob>,
}

impl Evidence {
    /// The evidence of a run on these nodes, before its first task.
    pub fn new(inventories: impl IntoIterator<Item = Inventory>) -> Self {
        let mut evidence = Self::default();
        for inventory in inventories {
            let name = inventory.node.as_str().into();
            let node = NodeEvidence {
                inventory,
                ..NodeEvidence::default()
            };
            evidence.nodes.insert(name, node);
        }
        evidence
    }

    /// Notes that a task has been issued.
    ///
    /// The two members of a link's step become one attempt on both cards, so the rules see a link
    /// alike whether an agent tested it in one task or in two.
    pub fn add_task(&mut self, mut task: Task) {
        let Some(node) = self.nodes.get_mut(task.node.as_str()) else {
            return;
        };
        if let Some(member) = &task.member {
            let step = self.steps.entry(member.step.as_str().into()).or_default();
            step.add(task.clone());
            if task.watches_far_end() {
                return;
            }
            if let Some(peer) = task.stress().and_then(|stress| stress.peer.as_ref()) {
                let far_card = node.inventory.gpu_id(peer.index);
                task.devices.push(far_card);
            }
        }
        node.add_attempt(task);
    }

    /// Folds in what a node has seen, and returns the attempt that it belongs to.
    ///
    /// A node speaks only of its own tasks, and only until they end. Anything else gives `None`.
    pub fn observe(&mut self, node_name: &str, observation: &Observation) -> Option<&Attempt> {
        let node = self.nodes.get_mut(node_name)?;
        let fact = observation.fact.as_ref()?;
        let task_id = observation.task.as_str();

        let is_its_attempt = |attempt: &Attempt| {
            attempt.ending.is_none()
                && (attempt.task.id == task_id || far_end_of(attempt, &self.steps) == Some(task_id))
        };
        let position = node.attempts.iter().position(is_its_attempt)?;
        if let Fact::Inventory(inventory) = fact {
            node.take_survey(inventory);
        }

        let attempt = &mut node.attempts[position];
        let Some(step_id) = attempt.task.step() else {
            attempt.observe(fact, observation.unix_ms);
            return Some(attempt);
        };
        let step = self.steps.get_mut(step_id)?;
        step.observe(task_id, fact)?;
        let link_ending = step.link_ending();
        if step.is_over() {
            self.joint_jobs.extend(step.joint_job());
            self.steps.remove(step_id);
        }

        match fact {
            // A link's test is over only when both of its cards are free.
            Fact::Ending(_) if attempt.is_of_link() => end_link(attempt, link_ending),
            Fact::FarEnd(_) => attempt.observe(fact, observation.unix_ms),
            // Anything else from the far end would be taken for the near card's.
            _ if attempt.task.id != task_id => {}
            _ => attempt.observe(fact, observation.unix_ms),
        }
        Some(attempt)
    }

    /// The step with that id, until all of its members have ended.
    pub fn step(&self, id: &str) -> Option<&OpenStep> {
        self.steps.get(id)
    }

    /// The job of the trial with that number, if it ran on several nodes and all have ended.
    pub fn joint_job(&self, number: u32) -> Option<&JointJob> {
        self.joint_jobs.get(&number)
    }

    /// The tasks of a node that have not ended, as they were issued.
    pub fn open_tasks(&self, node_name: &str) -> Vec<&Task> {
        let Some(node) = self.nodes.get(node_name) else {
            return Vec::new();
        };
        let mut tasks = Vec::new();
        for attempt in node.open_attempts() {
            let Some(step) = attempt.task.step().and_then(|id| self.step(id)) else {
                tasks.push(&attempt.task);
                continue;
            };
            let far_end = far_end_of(attempt, &self.steps);
            let is_its_own =
                |task: &&Task| task.id == attempt.task.id || Some(&*task.id) == far_end;
            tasks.extend(step.open_tasks().filter(is_its_own));
        }
        tasks
    }

    /// Every attempt of the run, node by node.
    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> + Clone {
        self.nodes.values().flat_map(|node| &node.attempts)
    }

    /// Every device that `spec` takes, node by node.
    pub fn targets<'a>(&'a self, spec: &'a BurnInSpec) -> impl Iterator<Item = Target<'a>> {
        self.nodes.values().flat_map(|node| node.targets(spec))
    }
}

/// Takes in how a link's step ended, once both of its members have.
fn end_link(attempt: &mut Attempt, ending: Option<Ending>) {
    let is_the_workers_own = |ending: &Ending| {
        use Kind::{Completed, Crashed, Hung, ToolFailed, WrongEverywhere};
        matches!(
            ending.kind(),
            Completed | Crashed | Hung | ToolFailed | WrongEverywhere
        )
    };
    // When a test is stopped from outside, one card may be dying. The other then counts errors on
    // its links that are not its own fault.
    if ending
        .as_ref()
        .is_some_and(|ending| !is_the_workers_own(ending))
    {
        attempt.far_end = None;
    }
    attempt.ending = ending;
}

/// The id of the task that watches the second card, if `attempt` tests a link in a step.
fn far_end_of<'a>(attempt: &Attempt, steps: &'a BTreeMap<TaskId, OpenStep>) -> Option<&'a str> {
    let step = steps.get(attempt.task.step()?)?;
    Some(&step.far_end()?.task.id)
}

#[cfg(test)]
mod tests;
