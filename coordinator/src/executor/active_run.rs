//! A run in progress: its evidence, its open tasks, and the planner's notes on it.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use fleet_diagnosis::Evidence;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ids::{DeviceId, NodeName, RunId, TaskId};
use fleet_proto::observation::Fact;
use fleet_proto::run::State;
use fleet_proto::task::Work;
use fleet_proto::{Ending, Observation, Progress, Run, Selection, Task};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::advance::Judged;
use super::events::Uncommitted;
use super::notices::Notices;
use super::progress::DeviceCounts;
use crate::Error;
use crate::store::StoredRun;

/// Whether a task has gone to its agent.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// It waits for a hold.
    NotSent,
    /// An earlier coordinator issued it, so it may be running.
    Unknown,
    Sent,
}

/// What the executor keeps of a task until it ends.
pub struct OpenTask {
    pub node: NodeName,
    /// The first device that it holds. A survey holds none.
    pub device: Option<DeviceId>,
    /// The start id of the agent that it went to.
    pub start_id: String,
    /// When its deadline began to count.
    pub since: Instant,
    pub deadline: Duration,
    /// How long it should take, if it has a budget of its own.
    pub budget_ms: Option<u64>,
    pub delivery: Delivery,
}

impl OpenTask {
    fn new(task: &Task, start_id: String, since: Instant, delivery: Delivery) -> Self {
        let budget_ms = match &task.work {
            Some(Work::Stress(stress)) => Some(stress.budget_ms),
            Some(Work::Traffic(traffic)) => Some(traffic.budget_ms()),
            // It ends with its partner, so it adds no time.
            Some(Work::WatchFarEnd(_)) => Some(0),
            Some(Work::Survey(_) | Work::Trial(_)) | None => None,
        };
        Self {
            node: task.node.as_str().into(),
            device: task.devices.first().map(|device| device.as_str().into()),
            start_id,
            since,
            deadline: Duration::from_millis(task.deadline_ms),
            budget_ms,
            delivery,
        }
    }
}

pub struct ActiveRun {
    pub run: Run,
    /// The variables that a job's trials are given. They are never stored.
    pub environment: Vec<Vec<u8>>,
    pub evidence: Evidence,
    pub open: HashMap<TaskId, OpenTask>,
    /// How many tasks it has issued so far.
    pub task_count: usize,
    /// The nodes that the planner has yet to look at.
    pub unsettled: BTreeSet<NodeName>,
    /// Nodes on which a task has ended since the planner last looked. No other run gets their
    /// power meanwhile.
    pub between_tasks: BTreeSet<NodeName>,
    /// These were not in the plan that the operator saw, so they are never loaded.
    pub offline_at_start: BTreeSet<String>,
    /// Something has happened to which the planner may have an answer.
    pub needs_planning: bool,
    /// When this coordinator took the run up.
    pub since: Instant,
    /// The planner is not asked again before this.
    pub next_planning: Instant,
    /// When the stagger lets the next node start.
    pub next_start: Instant,
    /// The thread that is judging the finished run. It owns the evidence, which is empty here.
    pub judging: Option<JoinHandle<Result<Judged, Error>>>,
    pub progress: watch::Sender<Progress>,
    pub(super) counts: DeviceCounts,
    pub(super) notices: Notices,
}

impl ActiveRun {
    /// Deadlines count from `now`, because the clock of a coordinator that takes over need not
    /// agree with that of the one before.
    pub fn new(mut stored: StoredRun, now: Instant) -> Self {
        let evidence = stored.evidence;
        let mut open = HashMap::new();
        for task in evidence
            .nodes
            .keys()
            .flat_map(|name| evidence.open_tasks(name))
        {
            if let Some(issue) = stored.issues.remove(task.id.as_str()) {
                open.insert(
                    task.id.as_str().into(),
                    OpenTask::new(task, issue.agent_start_id, now, Delivery::Unknown),
                );
            }
        }
        let progress = Progress {
            run: Some(stored.run.clone()),
            ..Progress::default()
        };
        Self {
            open,
            unsettled: evidence
                .nodes
                .values()
                .map(|node| node.name().into())
                .collect(),
            between_tasks: BTreeSet::new(),
            offline_at_start: Selection::parse_names(&stored.run.offline_nodes).unwrap_or_default(),
            counts: DeviceCounts::of(&evidence),
            progress: watch::Sender::new(progress),
            notices: Notices::default(),
            environment: Vec::new(),
            needs_planning: true,
            since: now,
            next_planning: now,
            next_start: now,
            judging: None,
            task_count: stored.task_count,
            run: stored.run,
            evidence,
        }
    }

    pub fn id(&self) -> RunId {
        RunId(self.run.id)
    }

    pub fn is_cancelling(&self) -> bool {
        self.run.state() == State::Cancelling
    }

    pub fn elapsed_ms(&self) -> u64 {
        fleet_platform::unix_ms().saturating_sub(self.run.started_unix_ms)
    }

    /// The order that starts a task. A trial gets its environment only here, so that it is never
    /// stored.
    pub fn start_order(&self, task: &Task) -> Order {
        let mut task = task.clone();
        if let Some(Work::Trial(trial)) = &mut task.work {
            trial.environment.clone_from(&self.environment);
        }
        Order::Start(task)
    }

    /// Notes a task that has been stored.
    pub fn add_task(&mut self, task: Task, agent_start_id: String, now: Instant) {
        self.notices.note_task(&task);
        self.open.insert(
            task.id.as_str().into(),
            OpenTask::new(&task, agent_start_id, now, Delivery::NotSent),
        );
        self.counts.mark_changed(&task.node);
        self.task_count += 1;
        self.evidence.add_task(task);
    }

    /// Whether one of its open tasks has gone to its agent.
    pub fn delivery(&self, task: &Task) -> Option<Delivery> {
        Some(self.open.get(task.id.as_str())?.delivery)
    }

    /// The time that a task has waited for its hold does not count against its deadline.
    pub fn restart_deadline_if_unsent(&mut self, task: &Task, now: Instant) {
        if let Some(open) = self.open.get_mut(task.id.as_str())
            && open.delivery != Delivery::Sent
        {
            open.since = now;
        }
    }

    /// Copies of the tasks of a node that have not ended, so that the run can change meanwhile.
    pub fn open_tasks(&self, node: &str) -> Vec<Task> {
        self.evidence
            .open_tasks(node)
            .into_iter()
            .cloned()
            .collect()
    }

    /// Ends one of its tasks in the coordinator's own name, with the next commit.
    pub fn close(&self, task: &Task, ending: Ending, batch: &mut Uncommitted) {
        if let Some((id, open)) = self.open.get_key_value(task.id.as_str()) {
            batch.close(id, open, ending);
        }
    }

    /// Takes in a committed observation. If it moved a step on, this gives that step's id.
    pub fn observe(&mut self, node: &str, observation: &Observation) -> Option<TaskId> {
        let attempt = self.evidence.observe(node, observation)?;
        let fact = observation.fact.as_ref()?;
        self.notices.note_fact(attempt, fact);
        match fact {
            Fact::Ready(_) => {}
            Fact::Ending(_) => {
                self.open.remove(observation.task.as_str());
            }
            _ => return None,
        }
        if attempt.ending.is_some() {
            self.unsettled.insert(node.into());
            self.between_tasks.insert(node.into());
            self.counts.mark_changed(node);
            self.needs_planning = true;
        }
        let step = attempt.task.step().map(TaskId::from);
        let trial_number = attempt.task.trial().map(|trial| trial.number);
        if attempt.is_of_link()
            && let Some(node) = self.evidence.nodes.get_mut(node)
            && !node.is_working()
        {
            // No task may follow a node's last links, and a large fleet needs their room to be
            // judged.
            node.compact();
        }
        if let Some(number) = trial_number
            && let Some(joint) = self.evidence.joint_job(number)
        {
            self.notices.note_wide_trial(number, joint);
        }
        step
    }
}
