//! A run in progress.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use fleet_diagnosis::Evidence;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Ending, Notice, Observation, Progress, Run, Selection, Task, text};
use prost::Message;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::advance::Judged;
use super::progress::Counts;
use crate::store::{Event, StoredRun};

const NOTICES_KEPT: usize = 256;

pub struct OpenTask {
    pub node: String,
    /// Empty for a survey.
    pub device: String,
    /// Of the agent that it went to.
    pub start_id: String,
    pub since: Instant,
    pub deadline: Duration,
    /// How long it should take, if that is known.
    pub budget_ms: Option<u64>,
}

impl OpenTask {
    fn new(task: &Task, start_id: String, since: Instant) -> Self {
        let deadline = Duration::from_millis(task.deadline_ms);
        let budget_ms = task.stress().map(|it| it.budget_ms);
        Self {
            node: task.node.clone(),
            device: task.device().into(),
            start_id,
            since,
            deadline,
            budget_ms,
        }
    }

    /// The coordinator's own word on it, where its agent will give none.
    pub fn closed(&self, id: &str, ending: Ending) -> Event {
        let unix_ms = fleet_platform::unix_ms();
        let fact = Some(Fact::Ending(ending));
        let observation = Observation {
            task: id.into(),
            device: self.device.clone(),
            unix_ms,
            fact,
        };
        let node = self.node.clone();
        let source = format!("coordinator/{id}");
        Event {
            node,
            source,
            sequence: 1,
            bytes: observation.encode_to_vec(),
            observation,
        }
    }
}

pub struct ActiveRun {
    pub run: Run,
    /// Empty unless it is a burn-in.
    pub spec: BurnInSpec,
    /// What a job's trials are given. It is never stored.
    pub environment: Vec<Vec<u8>>,
    pub evidence: Evidence,
    pub open: HashMap<String, OpenTask>,
    pub task_count: usize,
    /// The planner's list of nodes to look at.
    pub unsettled: BTreeSet<String>,
    /// Nodes on which a task has ended since the planner last looked. No other run gets their power meanwhile.
    pub between_tasks: BTreeSet<String>,
    pub offline_at_start: BTreeSet<String>,
    /// The planner may have something new to say.
    pub stale: bool,
    /// When this coordinator took it up.
    pub since: Instant,
    pub rests_until: Instant,
    pub next_start: Instant,
    /// It has taken the evidence.
    pub judging: Option<JoinHandle<Judged>>,
    pub progress: watch::Sender<Progress>,
    pub(super) counts: Counts,
    pub(super) notices: VecDeque<Notice>,
}

impl ActiveRun {
    /// Deadlines count from now: the clock of a coordinator that takes over need not agree with its forerunner's.
    pub fn new(
        StoredRun {
            run,
            evidence,
            mut issues,
            task_count,
        }: StoredRun,
        now: Instant,
    ) -> Self {
        let tasks = evidence
            .nodes
            .values()
            .flat_map(|node| node.open_attempts())
            .map(|attempt| &attempt.task);
        let open = |task: &Task| {
            Some((
                task.id.clone(),
                OpenTask::new(task, issues.remove(&task.id)?.agent_start_id, now),
            ))
        };
        Self {
            spec: run.burn_in().cloned().unwrap_or_default(),
            open: tasks.filter_map(open).collect(),
            unsettled: evidence.nodes.keys().cloned().collect(),
            between_tasks: BTreeSet::new(),
            offline_at_start: Selection::parse_names(&run.offline_nodes).unwrap_or_default(),
            counts: Counts::of(&evidence),
            progress: watch::Sender::new(Progress {
                run: Some(run.clone()),
                ..Progress::default()
            }),
            notices: VecDeque::new(),
            environment: Vec::new(),
            stale: true,
            since: now,
            rests_until: now,
            next_start: now,
            judging: None,
            task_count,
            run,
            evidence,
        }
    }

    /// As it is sent.
    pub fn order(&self, task: &Task) -> Order {
        let mut task = task.clone();
        if let Some(Work::Trial(trial)) = &mut task.work {
            trial.environment.clone_from(&self.environment);
        }
        Order::Start(task)
    }

    pub fn elapsed_ms(&self) -> u64 {
        fleet_platform::unix_ms().saturating_sub(self.run.started_unix_ms)
    }

    pub fn add_task(&mut self, task: Task, agent_start_id: String, now: Instant) {
        match task.stress() {
            Some(stress) if stress.purpose() == Purpose::Retest => {
                self.notice(format!("{}: retesting in a new process", task.device()))
            }
            Some(stress) if stress.purpose() == Purpose::Control => self.notice(format!(
                "{}: control for {}",
                task.device(),
                stress.control_for
            )),
            Some(stress) if stress.purpose() == Purpose::Together => self.notice(format!(
                "{}: again, with its node's other cards",
                task.device()
            )),
            _ => {}
        }
        self.open
            .insert(task.id.clone(), OpenTask::new(&task, agent_start_id, now));
        self.counts.outdate(&task.node);
        self.task_count += 1;
        self.evidence.add_task(task);
    }

    pub fn observe(&mut self, node: &str, observation: &Observation) {
        let Some(attempt) = self.evidence.observe(node, observation) else {
            return;
        };
        let subject = || {
            if attempt.task.devices.is_empty() {
                node.into()
            } else {
                attempt.task.devices.join(",")
            }
        };
        let news = match &observation.fact {
            Some(Fact::Miscompares(errors)) if attempt.errors.len() == 1 => {
                let heat = errors
                    .temperature_c
                    .map(|celsius| format!(" at {celsius} C"))
                    .unwrap_or_default();
                Some(format!(
                    "{} in the {} test{heat}",
                    text::count(errors.total, "wrong value"),
                    errors.test()
                ))
            }
            Some(Fact::Ending(ending))
                if ![Kind::Completed, Kind::Cancelled].contains(&ending.kind()) =>
            {
                Some(ending.detail.clone())
            }
            Some(Fact::JobEnd(_)) => attempt.trial_news(),
            Some(Fact::Inventory(inventory)) => inventory
                .busy_card()
                .map(|gpu| format!("gpu{} is busy", gpu.index)),
            _ => None,
        };
        let news = news.map(|news| format!("{}: {news}", subject()));
        let ended = attempt.ending.is_some();
        if ended {
            self.open.remove(&observation.task);
            self.unsettled.insert(node.into());
            self.between_tasks.insert(node.into());
            self.counts.outdate(node);
            self.stale = true;
        }
        news.into_iter().for_each(|news| self.notice(news));
    }

    fn notice(&mut self, text: String) {
        let number = self.notices.back().map_or(1, |last| last.number + 1);
        self.notices.push_back(Notice {
            number,
            text: text::shorten(&text, 500),
        });
        if self.notices.len() > NOTICES_KEPT {
            self.notices.pop_front();
        }
    }
}
