//! The recordings of one job's tasks, as they are handed in to be judged.

use std::collections::BTreeSet;

use fleet_proto::recording_end::Stopper;
use fleet_proto::{
    Inventory, JobEnd, Log, Observation, RankPlace, RecordingEnd, RecordingStart, Stall, hostlist,
};

use crate::triage::logs_of;

/// A job gets this signal when whoever reads its output goes away.
const SIGPIPE: i32 = 13;

/// What one `record` has seen.
#[derive(Clone, Default)]
pub struct Recorded {
    /// The job, and this task's place in it.
    pub start: RecordingStart,
    /// The node, as the task could see it.
    pub inventory: Inventory,
    /// What the node's kernel and cards said meanwhile.
    pub observations: Vec<Observation>,
    /// The indexes of the cards that it used. It is empty where that is not known.
    pub cards: Vec<u32>,
    /// Its latest stall.
    pub stall: Option<Stall>,
    /// How it ended, if that was seen.
    pub end: Option<RecordingEnd>,
    /// The time of the last entry.
    pub last_unix_ms: u64,
}

/// How far a task's recording goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaskState {
    /// It is still being written.
    Running,
    /// It has the task's end.
    Ended,
    /// It has no end, and nothing writes it any more.
    CutOff,
}

/// One task of a job. A job that `srun` did not start has only one.
pub struct RecordedTask {
    /// What was seen of it.
    pub recorded: Recorded,
    /// How far that goes.
    pub state: TaskState,
    /// The clues in its output.
    pub logs: Vec<Log>,
}

/// All recordings of a job that could be read.
#[derive(Default)]
pub struct RecordedJob {
    /// In the order of their numbers.
    pub tasks: Vec<RecordedTask>,
    /// The folder that has them, if they are on disk.
    pub folder: Option<String>,
    /// A sentence for each file that could not be read to its end.
    pub problems: Vec<String>,
    /// The folder could not be written, so a recording that stops says nothing of its node.
    pub has_disk_failed: bool,
}

impl RecordedTask {
    /// Its number within the job, from 0.
    pub fn number(&self) -> u32 {
        self.recorded.start.task
    }

    pub(super) fn node(&self) -> &str {
        &self.recorded.start.node
    }

    pub(super) fn job_end(&self) -> Option<&JobEnd> {
        self.recorded.end.as_ref()?.job_end.as_ref()
    }

    /// It is 0 for a task that has not ended.
    pub(super) fn shell_status(&self) -> i32 {
        self.job_end().map_or(0, JobEnd::shell_status)
    }

    pub(super) fn stopper(&self) -> Stopper {
        let end = self.recorded.end.as_ref();
        match end.map(RecordingEnd::stopper).unwrap_or_default() {
            Stopper::Nobody
                if self
                    .job_end()
                    .is_some_and(|end| end.signal == Some(SIGPIPE)) =>
            {
                Stopper::User
            }
            stopper => stopper,
        }
    }

    /// When it ended, or else when it was last heard of.
    pub(super) fn last_unix_ms(&self) -> u64 {
        let end = self.recorded.end.as_ref();
        end.map_or(self.recorded.last_unix_ms, |end| end.unix_ms)
    }
}

impl RecordedJob {
    /// The first task's start. What it says of the whole job holds for the others too.
    pub(super) fn start(&self) -> Option<&RecordingStart> {
        self.tasks.first().map(|task| &task.recorded.start)
    }

    pub(super) fn started_unix_ms(&self) -> u64 {
        let starts = self.tasks.iter().map(|task| task.recorded.start.unix_ms);
        starts.min().unwrap_or(0)
    }

    /// How many tasks it has, with those whose recordings are not here.
    pub(super) fn task_count(&self) -> usize {
        let stated = self.start().map_or(0, |start| start.tasks);
        self.tasks.len().max(stated as usize)
    }

    /// Its nodes, with those whose recordings are not here.
    pub(super) fn nodes(&self) -> BTreeSet<String> {
        let stated = self.start().map(|start| hostlist::expand(&start.nodes));
        let stated = stated.and_then(Result::ok).unwrap_or_default();
        let seen = self.tasks.iter().map(|task| task.node().to_owned());
        seen.chain(stated).collect()
    }

    /// The logs of all tasks, named and placed.
    pub(super) fn logs(&self) -> Vec<Log> {
        let tasks_share_nodes = self.task_count() > self.nodes().len();
        let mut all_logs = Vec::new();
        for task in &self.tasks {
            let end = JobEnd {
                exit_status: Some(task.shell_status()),
                logs: task.logs.clone(),
                ..JobEnd::default()
            };
            for mut log in logs_of(&end) {
                // A lone task may be a launcher, whose output comes from other nodes too.
                if self.task_count() == 1 {
                    log.name = "the job's output".into();
                } else {
                    place(&mut log, task, tasks_share_nodes);
                }
                all_logs.push(log);
            }
        }
        all_logs
    }
}

/// Says in a log where it was written. Tasks that share nodes are ranks, unless the logs show a
/// launcher. A task that has its node to itself more often is one.
fn place(log: &mut Log, task: &RecordedTask, tasks_share_nodes: bool) {
    let number = tasks_share_nodes.then_some(task.number());
    log.name = format!("task {} on {}", task.number(), task.node());
    for clue in &mut log.clues {
        clue.task = clue.task.or(number);
        if clue.node.is_empty() {
            clue.node = task.node().into();
        }
    }
    log.ranks.get_or_insert_default().places.push(RankPlace {
        node: task.node().into(),
        task: number,
        ..RankPlace::default()
    });
}
