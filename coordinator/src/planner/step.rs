//! A step: the tasks that must run together, on one node or on several. Most steps have one task.

use fleet_proto::ids::TaskId;
use fleet_proto::{Member, Task};

/// Tasks that start together and, if one ends early, stop together. They have no ids yet.
#[derive(Clone, Debug)]
pub struct Step {
    /// The members that end by themselves.
    active: Vec<Task>,
    /// The members that serve the active ones, and end when those have.
    passive: Vec<Task>,
}

impl Step {
    /// A step of one task. It needs no rendezvous, so any agent can take it.
    pub fn single(task: Task) -> Self {
        Self {
            active: vec![task],
            passive: Vec::new(),
        }
    }

    /// A step of several tasks. Each of their agents needs `Capability::Steps`.
    pub fn together(active: Vec<Task>, passive: Vec<Task>) -> Self {
        Self { active, passive }
    }

    /// Its tasks, the active ones first.
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.active.iter().chain(&self.passive)
    }

    /// Gives each task an id and, if there are several, its place in the step.
    pub fn into_tasks(self, mut new_id: impl FnMut() -> TaskId) -> Vec<Task> {
        let active_count = self.active.len();
        let mut tasks = self.active;
        tasks.extend(self.passive);
        for task in &mut tasks {
            task.id = new_id().into();
        }
        let [first, _, ..] = &tasks[..] else {
            return tasks;
        };

        let step = first.id.clone();
        let count = tasks.len() as u32;
        for (index, task) in tasks.iter_mut().enumerate() {
            task.member = Some(Box::new(Member {
                step: step.clone(),
                index: index as u32,
                count,
                passive: index >= active_count,
            }));
        }
        tasks
    }
}
