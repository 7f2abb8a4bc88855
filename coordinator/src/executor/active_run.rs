//! A run in progress, and what its watchers are told.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use fleet_diagnosis::{Attempt, Evidence};
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, DeviceProgress, Notice, Observation, Progress, Run, Task, text};
use tokio::sync::watch;

use crate::planner;
use crate::store::{Issue, StoredRun};

const NOTICES_KEPT: usize = 256;
const DEVICES_SHOWN: usize = 16;

pub struct ActiveRun {
    pub run: Run,
    /// Empty unless it is a burn-in.
    pub spec: BurnInSpec,
    /// What a job's trials are given. It is never stored.
    pub environment: Vec<Vec<u8>>,
    pub evidence: Evidence,
    /// For every task: the agent start that it went to, and when by a clock that does not jump.
    pub issued: HashMap<String, (String, Instant)>,
    /// Something has happened that the planner has not seen.
    pub stale: bool,
    /// After a restart, nodes have until then to come back before the run goes on without them.
    pub waiting_until: Option<Instant>,
    pub progress: watch::Sender<Progress>,
    notices: VecDeque<Notice>,
}

impl ActiveRun {
    pub fn new(StoredRun { run, evidence, issues }: StoredRun, waiting_until: Option<Instant>) -> Self {
        let issued = |(id, Issue { agent_start_id, unix_ms })| {
            let age = Duration::from_millis(fleet_proto::unix_ms().saturating_sub(unix_ms));
            (id, (agent_start_id, Instant::now().checked_sub(age).unwrap_or_else(Instant::now)))
        };
        Self {
            spec: run.burn_in().cloned().unwrap_or_default(),
            issued: issues.into_iter().map(issued).collect(),
            progress: watch::Sender::new(Progress { run: Some(run.clone()), ..Progress::default() }),
            notices: VecDeque::new(),
            environment: Vec::new(),
            stale: true,
            waiting_until,
            run,
            evidence,
        }
    }

    pub fn open_attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.evidence.nodes.values().flat_map(|node| node.open_attempts())
    }

    /// As it is sent.
    pub fn order(&self, task: &Task) -> Order {
        let mut task = task.clone();
        if let Some(Work::Trial(trial)) = &mut task.work {
            trial.environment.clone_from(&self.environment);
        }
        Order::Start(task)
    }

    pub fn plan(&self, online: &dyn Fn(&str) -> bool) -> Vec<Task> {
        match self.run.reproduce() {
            Some(spec) => planner::trials::next(spec, &self.evidence, online, self.elapsed_ms()),
            None => planner::next(&self.spec, &self.evidence, online),
        }
    }

    fn elapsed_ms(&self) -> u64 {
        fleet_proto::unix_ms().saturating_sub(self.run.started_unix_ms)
    }

    pub fn add_task(&mut self, task: Task, agent_start_id: String, now: Instant) {
        match task.stress() {
            Some(stress) if stress.purpose() == Purpose::Retest => {
                self.notice(format!("{}: retesting in a new process", task.device()))
            }
            Some(stress) if stress.purpose() == Purpose::Control => {
                self.notice(format!("{}: control for {}", task.device(), stress.control_for))
            }
            Some(stress) if stress.purpose() == Purpose::Together => {
                self.notice(format!("{}: again, with its node's other cards", task.device()))
            }
            _ => {}
        }
        self.issued.insert(task.id.clone(), (agent_start_id, now));
        self.evidence.add_task(task);
    }

    pub fn observe(&mut self, node: &str, observation: &Observation) {
        let Some(attempt) = self.evidence.observe(node, observation) else { return };
        let subject =
            if attempt.task.devices.is_empty() { node.into() } else { attempt.task.devices.join(",") };
        let news = match &observation.fact {
            Some(Fact::Miscompares(errors)) if attempt.errors.len() == 1 => {
                let heat = errors.temperature_c.map(|celsius| format!(" at {celsius} C")).unwrap_or_default();
                Some(format!(
                    "{} in the {} test{heat}",
                    text::count(errors.total, "wrong value"),
                    errors.test()
                ))
            }
            Some(Fact::Ending(ending)) if ![Kind::Completed, Kind::Cancelled].contains(&ending.kind()) => {
                Some(ending.detail.clone())
            }
            Some(Fact::JobEnd(_)) => attempt.trial_news(),
            Some(Fact::Inventory(inventory)) => {
                inventory.busy_card().map(|gpu| format!("gpu{} is busy", gpu.index))
            }
            _ => None,
        };
        let (news, ended) = (news.map(|news| format!("{subject}: {news}")), attempt.ending.is_some());
        self.stale |= ended;
        news.into_iter().for_each(|news| self.notice(news));
    }

    fn notice(&mut self, text: String) {
        let number = self.notices.back().map_or(1, |last| last.number + 1);
        self.notices.push_back(Notice { number, text: text::shorten(&text, 500) });
        if self.notices.len() > NOTICES_KEPT {
            self.notices.pop_front();
        }
    }

    pub fn publish(&self, online: impl Fn(&str) -> bool, now: Instant) {
        let left_ms = |attempt: &Attempt| {
            let spent =
                self.issued.get(&attempt.task.id).map_or(0, |(_, since)| (now - *since).as_millis() as u64);
            attempt
                .task
                .stress()
                .map_or(self.spec.duration_ms, |stress| stress.budget_ms.saturating_sub(spent))
        };
        let queued = self
            .evidence
            .nodes
            .values()
            .filter(|node| node.attempts.is_empty() && online(node.name()))
            .count();
        let waves = queued.div_ceil(planner::nodes_at_once(&self.spec)) as u64;

        let mut running: Vec<_> = self
            .open_attempts()
            .filter(|attempt| !attempt.task.devices.is_empty())
            .map(device_progress)
            .collect();
        let devices_running = running.len() as u32;
        running.sort_by_key(|device| device.wrong == 0);
        running.truncate(DEVICES_SHOWN);
        let (mut devices, mut devices_done) = (0, 0);
        for target in self.evidence.targets(&self.spec) {
            let tested = target.attempts().next().is_some()
                && target.attempts().all(|attempt| attempt.ending.is_some());
            devices += 1;
            devices_done += u32::from(tested || target.obstacle.is_some());
        }
        self.progress.send_replace(Progress {
            run: Some(self.run.clone()),
            elapsed_ms: self.elapsed_ms(),
            trials_done: self
                .evidence
                .nodes
                .values()
                .flat_map(|node| &node.attempts)
                .filter(|it| it.task.trial().is_some() && it.ending.is_some())
                .count() as u32,
            remaining_ms: self.open_attempts().map(left_ms).max().unwrap_or(0)
                + waves * self.spec.duration_ms,
            devices,
            devices_running,
            devices_done,
            running,
            notices: self.notices.iter().cloned().collect(),
        });
    }
}

fn device_progress(attempt: &Attempt) -> DeviceProgress {
    let heats = attempt
        .task
        .stress()
        .is_some_and(|stress| stress.tests.iter().any(|plan| plan.test() == fleet_proto::Test::Heat));
    let activity = match attempt.purpose() {
        None => "trial",
        Some(Purpose::Retest) => "retest",
        Some(Purpose::Control) => "control",
        Some(Purpose::Together) => "together",
        _ if attempt.is_of_link() => "link",
        _ if attempt.coverage.is_none() => "starting",
        _ if heats && attempt.heated.is_none() => "heating",
        _ => "testing",
    };
    let total = attempt.total();
    DeviceProgress {
        device: attempt.task.device().into(),
        activity: activity.into(),
        rounds: total.rounds,
        wrong: total.wrong,
        temperature_c: attempt.latest.temperature_c.map(|spread| spread.max as i32),
        power_w: attempt.latest.power_w.map(|spread| spread.mean as u32),
    }
}
