//! Starts the rolling tests that are due, on the nodes that are idle.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use fleet_diagnosis::NodeStanding;
use fleet_platform::unix_ms;
use fleet_proto::run_spec::Kind;
use fleet_proto::text::printable;
use fleet_proto::{BurnInSpec, DueNode, RollingTest, Run, RunSpec, StartRunRequest, WhenIdle};
use fleet_scheduler::occupancy::Occupancy;
use tonic::Status;

use super::Executor;
use crate::Error;
use crate::rolling::Policy;
use crate::rolling::queue::{Queue, Tries, Turn};
use crate::rolling::watch_list::WatchList;
use crate::scope::MAX_DURATION_MS;
use crate::store::Store;

/// Who starts a rolling test, in the list of runs and in the audit log.
const STARTED_BY: &str = "rolling policy";
/// Time alone makes nodes due, so the queue is worked out again after this long.
const QUEUE_LIFETIME: Duration = Duration::from_secs(5);
/// To start a run takes a look at every node, and the loop has heartbeats to send meanwhile.
const STARTS_IN_A_TICK: usize = 4;
/// After a restart, this many of the newest runs show what has been tried.
const RUNS_RECALLED: u32 = 10_000;

/// What an operator asks of a policy's queue.
pub struct DueQuestion {
    /// The coordinator's own policy, or one that is being tried out.
    pub policy: Policy,
    /// The standing of every node against that policy's suite.
    pub standings: Vec<NodeStanding>,
    /// The nodes whose jobs have been failing. `None` is the list that the coordinator keeps.
    pub watch_list: Option<WatchList>,
}

/// The state of the coordinator's own policy.
#[derive(Default)]
pub struct Rolling {
    policy: Option<Policy>,
    standings: Vec<NodeStanding>,
    watch_list: WatchList,
    tries: Tries,
    /// The nodes that are due, in order.
    due: Vec<Turn>,
    /// When each of them became due, or else when this coordinator first saw that it was.
    due_since_ms: HashMap<String, u64>,
    /// When `due` is out of date. `None` is at once.
    expires_at: Option<Instant>,
}

impl Rolling {
    pub async fn restore(store: &Store, policy: Option<Policy>) -> Result<Self, Error> {
        let mut tries = Tries::default();
        if policy.is_some() {
            for run in store.runs(RUNS_RECALLED).await?.iter().rev() {
                if run.is_over() {
                    tries.note(run);
                }
            }
        }
        Ok(Self {
            policy,
            tries,
            ..Self::default()
        })
    }

    pub fn take_standings(&mut self, standings: Vec<NodeStanding>) {
        self.standings = standings;
        self.expires_at = None;
    }

    pub fn take_watch_list(&mut self, watch_list: WatchList) {
        self.watch_list = watch_list;
        self.expires_at = None;
    }

    /// The try keeps the node from being taken again before its new standing has come.
    pub fn note_end(&mut self, run: &Run) {
        self.tries.note(run);
        self.expires_at = None;
    }

    pub fn is_in_hours(&self) -> bool {
        let may_start = |policy: &Policy| policy.may_start(unix_ms());
        self.policy.as_ref().is_some_and(may_start)
    }

    /// The nodes that would be tested if they were idle.
    pub fn waiting_nodes(&self) -> BTreeSet<String> {
        if !self.is_in_hours() {
            return BTreeSet::new();
        }
        self.due.iter().map(|turn| turn.node.clone()).collect()
    }

    fn set_due(&mut self, due: Vec<Turn>, now_ms: u64) {
        let since_ms = |turn: &Turn| {
            let first_seen_ms = self.due_since_ms.get(&turn.node).copied();
            let stated_ms = turn.due_ms.filter(|&due_ms| due_ms > 0);
            (
                turn.node.clone(),
                stated_ms.or(first_seen_ms).unwrap_or(now_ms),
            )
        };
        self.due_since_ms = due.iter().map(since_ms).collect();
        self.due = due;
    }

    /// The spec of a turn's run, without its burn-in.
    fn terms(&self, policy: &Policy, turn: &Turn, now_ms: u64) -> RunSpec {
        let since_ms = self.due_since_ms.get(&turn.node).copied();
        let overdue_ms = now_ms.saturating_sub(since_ms.unwrap_or(now_ms));
        let test = RollingTest {
            reason: turn.reason.into(),
            insists: policy.insist_after_ms.is_some_and(|ms| overdue_ms >= ms),
        };
        RunSpec {
            // It never waits for a job, since it ends as soon as it has to give way.
            when_idle: Some(WhenIdle {
                max_wait_ms: MAX_DURATION_MS,
            }),
            rolling: Some(test),
            ..RunSpec::default()
        }
    }
}

fn burn_in_of(policy: &Policy, node: &str) -> BurnInSpec {
    BurnInSpec {
        nodes: node.into(),
        // 32 bits, so that every JSON reader keeps it exact.
        seed: fastrand::u32(..).into(),
        ..policy.burn_in.clone()
    }
}

impl Executor {
    fn turns(&self, policy: &Policy, standings: &[NodeStanding], list: &WatchList) -> Vec<Turn> {
        let takes_part = |standing: &&NodeStanding| {
            let node = self.registry.nodes.get(standing.node.as_str());
            node.is_some_and(|node| policy.nodes.admits(&standing.node, &node.inventory.labels))
        };
        let queue = Queue {
            policy,
            watch_list: list,
            tries: &self.rolling.tries,
            now_ms: unix_ms(),
        };
        queue.turns(standings.iter().filter(takes_part))
    }

    fn rolling_tests(&self) -> impl Iterator<Item = &Run> {
        let runs = self.runs.values().map(|active| &active.run);
        runs.filter(|run| run.rolling().is_some())
    }

    /// The run that has the node in its scope, if any has.
    fn run_with(&self, node: &str) -> Option<&Run> {
        let mut runs = self.runs.values();
        let active = runs.find(|active| active.evidence.nodes.contains_key(node))?;
        Some(&active.run)
    }

    pub(super) async fn start_rolling_tests(&mut self, now: Instant) -> Result<(), Error> {
        let Some(policy) = self.rolling.policy.clone() else {
            return Ok(());
        };
        let now_ms = unix_ms();
        if self.rolling.expires_at.is_none_or(|then| now >= then) {
            let mut due = self.turns(&policy, &self.rolling.standings, &self.rolling.watch_list);
            due.retain(|turn| turn.is_due(now_ms));
            self.rolling.set_due(due, now_ms);
            self.rolling.expires_at = Some(now + QUEUE_LIFETIME);
        }
        // A run that is being judged no longer says which nodes it had.
        let is_judging = self.runs.values().any(|active| active.judging.is_some());
        if is_judging || !policy.may_start(now_ms) {
            return Ok(());
        }
        let room = policy.parallel.saturating_sub(self.rolling_tests().count());
        for (turn, spec) in self.next_tests(&policy, room, now) {
            let request = StartRunRequest {
                spec: Some(spec),
                user: STARTED_BY.into(),
                ..StartRunRequest::default()
            };
            if let Err(refusal) = self.start(request, now).await? {
                let why = printable(refusal.message());
                tracing::warn!(node = turn.node, "its rolling test cannot start: {why}");
                self.rolling.tries.note_at(&turn.node, now_ms, turn.reason);
                self.rolling.expires_at = None;
            }
        }
        Ok(())
    }

    /// The first nodes of the queue that can be tested now, each with its run's spec.
    fn next_tests(&self, policy: &Policy, room: usize, now: Instant) -> Vec<(Turn, RunSpec)> {
        let now_ms = unix_ms();
        let mut tests = Vec::new();
        for turn in &self.rolling.due {
            if tests.len() >= room.min(STARTS_IN_A_TICK) {
                break;
            }
            let mut spec = self.rolling.terms(policy, turn, now_ms);
            let is_at_hand = self.idleness.allows(&spec, &turn.node, now)
                && self.registry.online(&turn.node)
                && self.run_with(&turn.node).is_none();
            if is_at_hand {
                spec.kind = Some(Kind::BurnIn(burn_in_of(policy, &turn.node)));
                tests.push((turn.clone(), spec));
            }
        }
        tests
    }

    /// The whole queue of a policy, with what each node is waiting for.
    pub(super) fn due_nodes(
        &self,
        question: &DueQuestion,
        now: Instant,
    ) -> Result<Vec<DueNode>, Status> {
        let policy = &question.policy;
        // This explains a name or a label that no node has.
        self.selected_nodes(&policy.burn_in.nodes, "")?;
        let now_ms = unix_ms();
        let watch_list = question.watch_list.as_ref();
        let watch_list = watch_list.unwrap_or(&self.rolling.watch_list);
        let mut listed = Vec::new();
        for turn in self.turns(policy, &question.standings, watch_list) {
            let own_run = self.rolling_tests().find(|run| run.nodes == turn.node);
            let is_waiting = turn.is_due(now_ms) && own_run.is_none();
            let obstacle = is_waiting.then(|| self.obstacle(policy, &turn.node, now));
            let since_ms = self.rolling.due_since_ms.get(&turn.node).copied();
            let due_ms = match turn.due_ms {
                Some(0) => since_ms.or(Some(now_ms)),
                stated => stated,
            };
            listed.push(DueNode {
                reason: turn.reason.into(),
                tested_unix_ms: turn.tested_ms,
                due_unix_ms: due_ms,
                is_due: turn.is_due(now_ms),
                run: own_run.map_or(0, |run| run.id),
                obstacle: obstacle.flatten().unwrap_or_default(),
                node: turn.node,
            });
        }
        Ok(listed)
    }

    fn obstacle(&self, policy: &Policy, node: &str, now: Instant) -> Option<String> {
        if !self.registry.online(node) {
            return Some("it is offline".into());
        }
        if let Some(run) = self.run_with(node) {
            return Some(format!("run {} has it", run.id));
        }
        if !policy.may_start(unix_ms()) {
            return Some("it is outside the policy's hours".into());
        }
        match self.idleness.occupancy(node) {
            Some(Occupancy::Idle) | None => {
                let is_paused = self.idleness.is_paused(node, now);
                is_paused.then(|| "it was busy at the last try".into())
            }
            Some(occupancy) => Some(occupancy.to_string()),
        }
    }
}
