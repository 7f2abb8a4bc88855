//! The one loop that owns the nodes and the runs.
//!
//! A task is stored before it is sent, and an event is committed before it is acknowledged.
//! Each turn of the loop takes the time as an argument, so a test can drive it on its own clock.

mod absence;
mod active_run;
mod advance;
mod card_changes;
mod card_claims;
mod dispatch;
mod events;
mod hello;
mod holds;
mod idleness;
mod intake;
mod last_seen;
mod looks;
mod node_list;
mod notices;
mod operations;
mod progress;
mod pruning;
mod registry;
mod requests;
mod restart;
mod retention_clock;
mod rolling;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fleet_platform::unix_ms;
use fleet_proto::ids::{NodeName, RunId};
use tokio_util::sync::CancellationToken;

use self::active_run::ActiveRun;
use self::events::Uncommitted;
use self::holds::Holds;
use self::idleness::Idleness;
pub(crate) use self::idleness::Interest;
use self::intake::Intake;
use self::last_seen::LastSeen;
use self::looks::Looks;
pub use self::node_list::NodeList;
use self::pruning::Pruning;
use self::registry::Registry;
pub use self::registry::Stream;
use self::requests::{AGENTS_QUEUE, Inbox, answer};
pub use self::requests::{Incoming, Reply, Request};
pub(crate) use self::requests::{Queues, queues};
pub use self::rolling::DueQuestion;
use self::rolling::Rolling;
use crate::fleet::Fleet;
use crate::reports::Reports;
use crate::store::Store;
use crate::{Error, Mode, Settings};

/// Deadlines are checked and progress is published this often.
const TICK: Duration = Duration::from_millis(500);
/// While there is a run, the loop turns at least this often.
const TURN_DURING_A_RUN: Duration = Duration::from_millis(50);

/// A run of more nodes than this is large. Its observations are stored in bundles.
const LARGE_RUN_NODES: usize = 500;
/// While there is a large run, requests are left to gather for this long between two turns. A
/// commit of a hundred events costs little more than a commit of one.
const TIME_TO_GATHER: Duration = Duration::from_millis(40);

/// So many joins within `FLOOD_WINDOW` are a flood. Events can wait on their agents' disks, but a
/// node that is not back within its lease loses its test, so in a flood events yield to joins.
const JOINS_OF_A_FLOOD: usize = 20;
const FLOOD_WINDOW: Duration = Duration::from_secs(1);
/// After a batch in a flood, events wait this many times as long as the batch took.
const EVENTS_YIELD_FACTOR: u32 = 8;

/// Owns all live state of a coordinator.
pub struct Executor {
    store: Store,
    settings: Settings,
    pub(crate) reports: Arc<Reports>,
    pub(crate) fleet: Fleet,
    pub(crate) holds: Holds,
    pub(crate) idleness: Idleness,
    rolling: Rolling,
    registry: Registry,
    runs: BTreeMap<RunId, ActiveRun>,
    /// A run of more nodes than this is large. Tests lower it, to have bundles in a small fleet.
    pub large_run_nodes: usize,
    runs_taken_up: CancellationToken,
    uncommitted: Uncommitted,
    intake: Intake,
    /// Nodes that are still handing in what their earlier agents left.
    catching_up: BTreeSet<NodeName>,
    /// Nodes that a cancel did not reach, and since when. They may draw power until their leases
    /// run out.
    unwatched: BTreeMap<NodeName, Instant>,
    looks: Looks,
    pruning: Pruning,
    last_seen: LastSeen,
    /// When it was rebuilt. A node that has yet to join counts as away since then.
    started_at: Instant,
    next_tick: Instant,
    next_heartbeat: Instant,
}

impl Executor {
    /// Rebuilds the state from the store, and takes unfinished runs up again.
    pub async fn restore(store: Store, settings: &Settings, now: Instant) -> Result<Self, Error> {
        let mut executor = Self::without_runs(store, settings, now).await?;
        executor.take_up_runs(now).await?;
        Ok(executor)
    }

    /// Rebuilds all but the unfinished runs, which [`Self::run`] then takes up.
    pub(crate) async fn without_runs(
        store: Store,
        settings: &Settings,
        now: Instant,
    ) -> Result<Self, Error> {
        let mut executor = Self {
            fleet: Fleet::restore(store.clone(), settings.webhook.is_some()).await?,
            pruning: Pruning::restore(&store, now).await?,
            rolling: Rolling::restore(&store, settings.rolling.clone()).await?,
            store,
            settings: settings.clone(),
            reports: Arc::default(),
            holds: Holds::new(settings.scheduler.is_some()),
            idleness: Idleness::new(settings.scheduler.is_some()),
            registry: Registry::default(),
            runs: BTreeMap::new(),
            large_run_nodes: LARGE_RUN_NODES,
            runs_taken_up: CancellationToken::new(),
            uncommitted: Uncommitted::default(),
            intake: Intake::default(),
            catching_up: BTreeSet::new(),
            unwatched: BTreeMap::new(),
            looks: Looks::default(),
            last_seen: LastSeen::starting(now),
            started_at: now,
            next_tick: now + TICK,
            next_heartbeat: now,
        };
        if settings.mode == Mode::Daemon {
            for (inventory, last_seen_ms) in executor.store.nodes().await? {
                executor.registry.remember(inventory, last_seen_ms, now);
            }
        }
        Ok(executor)
    }

    fn is_large(&self, active: &ActiveRun) -> bool {
        active.evidence.nodes.len() > self.large_run_nodes
    }

    /// Serves the queues. It ends only when the store fails: nothing may be acknowledged after
    /// that.
    pub(crate) async fn run(mut self, mut inbox: Inbox) -> Result<(), Error> {
        if !self.runs_taken_up.is_cancelled() {
            self.take_up_runs_while_agents_join(&mut inbox).await?;
        }
        let mut recent_joins = VecDeque::new();
        let mut events_resume_at = Instant::now();
        loop {
            let requests = self.next_requests(&mut inbox, events_resume_at).await;
            let now = Instant::now();
            let mut has_events = false;
            for request in &requests {
                match request {
                    Request::Event(_) => has_events = true,
                    Request::Join(..) => recent_joins.push_back(now),
                    _ => {}
                }
            }
            let stale_joins = recent_joins.partition_point(|&then| now - then > FLOOD_WINDOW);
            recent_joins.drain(..stale_joins);

            self.turn(requests, now).await?;
            if has_events && recent_joins.len() >= JOINS_OF_A_FLOOD {
                let pause = EVENTS_YIELD_FACTOR * now.elapsed();
                events_resume_at = now + pause.min(self.settings.timings.heartbeat);
            }
            let has_large_run = self.runs.values().any(|active| self.is_large(active));
            if has_large_run && inbox.agents.len() < AGENTS_QUEUE / 2 {
                tokio::time::sleep_until((now + TIME_TO_GATHER).into()).await;
            }
        }
    }

    /// Waits for a batch of requests, or gives none when it is time to turn anyway.
    async fn next_requests(&self, inbox: &mut Inbox, events_resume_at: Instant) -> Vec<Request> {
        let patience = if self.runs.is_empty() {
            TICK
        } else {
            TURN_DURING_A_RUN
        };
        let takes_events = Instant::now() >= events_resume_at;
        let mut requests = Vec::new();
        tokio::select! {
            Some(request) = inbox.operators.recv() => requests.push(request),
            Some(request) = inbox.joins.recv() => requests.push(request),
            1.. = inbox.agents.recv_many(&mut requests, AGENTS_QUEUE), if takes_events => {}
            () = tokio::time::sleep(patience) => {}
        }
        let waiting_joins = std::iter::from_fn(|| inbox.joins.try_recv().ok());
        requests.extend(waiting_joins.take(AGENTS_QUEUE));
        requests.extend(inbox.operators.try_recv());
        requests
    }

    /// One turn of the loop: takes the requests in, commits what has come, and lets each run act on
    /// it.
    pub async fn turn(&mut self, requests: Vec<Request>, now: Instant) -> Result<(), Error> {
        for request in requests {
            self.handle(request, now).await?;
        }
        self.commit(now).await?;
        self.close_orphans();
        if now >= self.next_tick {
            self.tick(now).await?;
        }
        self.commit(now).await?;
        self.save_registry().await?;
        self.advance_runs(now).await
    }

    async fn handle(&mut self, request: Request, now: Instant) -> Result<(), Error> {
        match request {
            Request::Event(incoming) => self.uncommitted.add(*incoming),
            Request::Join(hello, stream, reply) => {
                let session = self.join(&hello, stream, now);
                if let (Ok(_), Some(inventory)) = (&session, &hello.inventory) {
                    self.looks.give_up_on(&inventory.node, now);
                }
                answer(reply, session);
            }
            Request::Leave {
                node,
                session,
                silent,
            } => self.registry.leave(&node, session, silent, now),
            Request::Holds(answers) => self.take_hold_answers(answers, now),
            Request::Verdicts(verdicts) => {
                for verdict in verdicts {
                    self.registry.tell_verdict(verdict, now);
                }
            }
            Request::Occupancies(occupancies) => self.idleness.update(occupancies),
            Request::Standings(standings) => self.rolling.take_standings(standings),
            Request::WatchList(list) => self.rolling.take_watch_list(list),
            Request::Due(question, reply) => answer(reply, self.due_nodes(&question, now)),
            Request::Nodes(selection, reply) => answer(reply, self.nodes(&selection, now)),
            Request::Preview(spec, reply) => answer(reply, self.preview(spec.map(|spec| *spec))),
            Request::Start(request, reply) => answer(reply, self.start(*request, now).await?),
            Request::Look(request, reply) => answer(reply, self.look(request, now).await?),
            Request::LookAnswer {
                node,
                answer,
                credit: _until_passed_on,
            } => self.looks.take_answer(&node, *answer),
            Request::Forget {
                nodes,
                enrolled,
                reply,
            } => answer(reply, self.forget(&nodes, &enrolled)),
            Request::Cancel { run, actor, reply } => {
                let cancelled = self.cancel(run, &actor, now).await?;
                answer(reply, Ok(cancelled));
            }
            Request::Watch(run, reply) => {
                let progress = self
                    .runs
                    .get(&run)
                    .map(|active| active.progress.subscribe());
                answer(reply, Ok(progress));
            }
        }
        Ok(())
    }

    async fn tick(&mut self, now: Instant) -> Result<(), Error> {
        self.next_tick = now + TICK;
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.settings.timings.heartbeat;
            self.registry.heartbeat(now);
        }
        self.close_overdue(now);
        self.looks
            .close_overdue(|node| self.registry.online(node), now);
        self.give_way(now);
        self.give_up_spare_holds();
        self.start_rolling_tests(now).await?;
        self.publish_interest();
        for active in self.runs.values_mut() {
            let is_watched = active.progress.receiver_count() > 0;
            if is_watched && active.judging.is_none() {
                active.publish(|name| self.registry.online(name), now);
            }
        }
        self.save_last_seen(now).await?;
        self.prune(now).await
    }

    /// Stores what has changed of the nodes and their cards.
    async fn save_registry(&mut self) -> Result<(), Error> {
        self.save_card_changes().await?;
        let changed = self.registry.take_changed(unix_ms());
        if !changed.is_empty() {
            self.store.save_nodes(&changed).await?;
        }
        if std::mem::take(&mut self.registry.has_new_hardware) {
            self.fleet.note_new_hardware();
        }
        Ok(())
    }
}

#[cfg(test)]
mod step_tests;
