//! The one loop that owns the nodes and the runs. A task is stored before it is sent, and an event is committed before
//! it is acknowledged. Each step takes the time as an argument.

mod absence;
mod active_run;
mod advance;
mod holds;
mod operations;
mod progress;
mod registry;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fleet_platform::unix_ms;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::run::State;
use fleet_proto::{
    Ending, HEARTBEAT, Hello, Node, Observation, Progress, Run, RunPreview, RunSpec,
    StartRunRequest,
};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tonic::Status;

use self::active_run::ActiveRun;
use self::holds::Holds;
use self::registry::Registry;
pub use self::registry::Stream;
use crate::fleet::Fleet;
use crate::reports::Reports;
use crate::store::{Event, Store};
use crate::{Error, Mode, Settings, planner};

/// When this many requests wait, their senders do too.
const QUEUE: usize = 4096;
/// In a second. Events can wait on their agents' disks, but a node that is not back within its lease loses its test,
/// so events then get only one part in so many of the time.
const JOINS_OF_A_STORM: usize = 20;
const EVENTS_SHARE_IN_A_STORM: u32 = 8;
const WAKING: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_millis(500);
/// Old data go a little at a time, and a round of all nodes starts this often.
const PRUNING: Duration = Duration::from_secs(600);
const NODES_A_PRUNING: usize = 32;
/// By then an agent that lost its stream has stopped its load by itself.
const GIVE_UP: Duration = Duration::from_millis(planner::LEASE_MS + 10_000);

pub type Reply<T> = oneshot::Sender<Result<T, Status>>;

pub enum Request {
    Join(Box<Hello>, Stream, Reply<u64>),
    /// `silent` when its connection was not closed, and just went quiet.
    Leave {
        node: String,
        session: u64,
        silent: bool,
    },
    Event(Box<Incoming>),
    Holds(Vec<fleet_scheduler::holding::Answer>),
    Verdicts(Vec<fleet_proto::NodeVerdict>),
    Nodes(String, Reply<Vec<Node>>),
    Preview(Option<Box<RunSpec>>, Reply<RunPreview>),
    Start(Box<StartRunRequest>, Reply<Run>),
    /// The nodes, and those of them that have a certificate.
    Forget(BTreeSet<String>, BTreeSet<String>, Reply<()>),
    /// These two answer `None` for a run that is over.
    Cancel {
        run: u64,
        actor: String,
        reply: Reply<Option<Run>>,
    },
    Watch(u64, Reply<Option<watch::Receiver<Progress>>>),
}

pub struct Incoming {
    event: Event,
    /// The start id and the sequence to acknowledge.
    receipt: (String, u64),
    /// Given back once it is committed.
    pub credit: Vec<OwnedSemaphorePermit>,
}

impl Incoming {
    pub fn new(node: &str, start_id: &str, sent: fleet_proto::Event) -> Self {
        // What cannot be decoded is still stored, under no task, so that it is acknowledged and not sent for ever.
        let observation = Observation::decode(&*sent.observation).unwrap_or_default();
        let (source, sequence) = match sent.earlier_start_id {
            earlier if registry::is_start_id(&earlier) => (earlier, sent.earlier_sequence),
            _ => (start_id.into(), sent.sequence),
        };
        let event = Event {
            node: node.into(),
            source,
            sequence,
            bytes: sent.observation,
            observation,
        };
        Self {
            event,
            receipt: (start_id.into(), sent.sequence),
            credit: Vec::new(),
        }
    }
}

/// Operators and nodes that join have queues of their own, so that they never wait behind a fleet's events.
#[derive(Clone)]
pub struct Queues {
    pub operators: mpsc::Sender<Request>,
    pub joins: mpsc::Sender<Request>,
    pub agents: mpsc::Sender<Request>,
}

pub fn queues() -> (Queues, [mpsc::Receiver<Request>; 3]) {
    let [
        (operators, of_operators),
        (joins, of_joins),
        (agents, of_agents),
    ] = [16, QUEUE, QUEUE].map(mpsc::channel);
    (
        Queues {
            operators,
            joins,
            agents,
        },
        [of_operators, of_joins, of_agents],
    )
}

pub struct Executor {
    store: Store,
    settings: Settings,
    pub(crate) reports: Arc<Reports>,
    pub(crate) fleet: Fleet,
    pub(crate) holds: Holds,
    registry: Registry,
    runs: BTreeMap<u64, ActiveRun>,
    uncommitted: Vec<Event>,
    /// For each node, the start id and the sequence that the next commit lets it forget.
    receipts: HashMap<(String, String), u64>,
    credit: Vec<OwnedSemaphorePermit>,
    /// Nodes that are still handing in what their earlier agents left.
    catching_up: BTreeSet<String>,
    /// Nodes that a cancel did not reach, and since when. They may draw power until their leases run out.
    unwatched: BTreeMap<String, Instant>,
    unpruned: VecDeque<String>,
    next_tick: Instant,
    next_heartbeat: Instant,
    next_pruning: Instant,
}

impl Executor {
    pub async fn restore(store: Store, settings: &Settings, now: Instant) -> Result<Self, Error> {
        let mut executor = Self {
            fleet: Fleet::restore(store.clone(), settings.webhook.is_some()).await?,
            store,
            settings: settings.clone(),
            reports: Arc::default(),
            holds: Holds::new(settings.scheduler.is_some()),
            registry: Registry::default(),
            runs: BTreeMap::new(),
            uncommitted: Vec::new(),
            receipts: HashMap::new(),
            credit: Vec::new(),
            catching_up: BTreeSet::new(),
            unwatched: BTreeMap::new(),
            unpruned: VecDeque::new(),
            next_tick: now + TICK,
            next_heartbeat: now,
            next_pruning: now,
        };
        let is_standing = settings.mode == Mode::Daemon;
        for (inventory, last_seen_ms) in executor
            .store
            .nodes()
            .await?
            .into_iter()
            .filter(|_| is_standing)
        {
            executor.registry.remember(inventory, last_seen_ms, now);
        }
        for run in executor.store.unfinished_runs().await? {
            let mut active = ActiveRun::new(executor.store.load(run).await?, now);
            if active.run.reproduce().is_some() {
                active.run.set_state(State::Cancelling);
                active.run.ending_note = "The coordinator restarted, and a job's environment is never stored, so the trials ended there.".into();
            }
            if !is_standing {
                active.run.set_state(State::Cancelling);
                let why = Ending::new(
                    Kind::Cancelled,
                    "the command that ran the test was killed, or its machine went down",
                );
                executor.uncommitted.extend(
                    active
                        .open
                        .iter()
                        .map(|(id, task)| task.closed(id, why.clone())),
                );
            }
            executor.holds.resume(&active);
            executor.runs.insert(active.run.id, active);
        }
        executor.step(Vec::new(), now).await?;
        Ok(executor)
    }

    /// Ends only when the store fails: nothing may be acknowledged after that.
    pub(crate) async fn run(
        mut self,
        mut queues: [mpsc::Receiver<Request>; 3],
    ) -> Result<(), Error> {
        let mut latest_joins = VecDeque::new();
        let mut events_from = Instant::now();
        loop {
            let [operators, joins, agents] = &mut queues;
            let mut requests = Vec::new();
            tokio::select! {
                Some(request) = operators.recv() => requests.push(request),
                Some(request) = joins.recv() => requests.push(request),
                1.. = agents.recv_many(&mut requests, QUEUE), if Instant::now() >= events_from => {}
                () = tokio::time::sleep(if self.runs.is_empty() { TICK } else { WAKING }) => {}
            }
            requests.extend(
                std::iter::from_fn(|| joins.try_recv().ok())
                    .take(QUEUE)
                    .chain(operators.try_recv()),
            );
            let now = Instant::now();
            let has_events = requests.iter().any(|it| matches!(it, Request::Event(_)));
            latest_joins.extend(
                requests
                    .iter()
                    .filter(|it| matches!(it, Request::Join(..)))
                    .map(|_| now),
            );
            latest_joins.drain(..latest_joins.partition_point(|&then| now - then > 2 * TICK));
            self.step(requests, now).await?;
            if has_events && latest_joins.len() >= JOINS_OF_A_STORM {
                events_from = now + (EVENTS_SHARE_IN_A_STORM * now.elapsed()).min(HEARTBEAT);
            }
        }
    }

    /// Takes the requests in, commits what has come, and lets each run act on it.
    pub async fn step(&mut self, requests: Vec<Request>, now: Instant) -> Result<(), Error> {
        for request in requests {
            self.handle(request, now).await?;
        }
        self.commit(now).await?;
        self.close_orphans();
        if now >= self.next_tick {
            self.tick(now).await?;
        }
        self.commit(now).await?;
        let changed = self.registry.take_changed(unix_ms());
        if !changed.is_empty() {
            self.store.save_nodes(&changed).await?;
        }
        if std::mem::take(&mut self.registry.has_new_hardware) {
            self.fleet.note_new_hardware();
        }
        self.store
            .add_card_events(&std::mem::take(&mut self.registry.sightings))
            .await?;
        self.advance_runs(now).await
    }

    async fn handle(&mut self, request: Request, now: Instant) -> Result<(), Error> {
        // A caller that has gone away needs no answer.
        match request {
            Request::Event(incoming) => {
                let Incoming {
                    event,
                    receipt: (start_id, sequence),
                    credit,
                } = *incoming;
                let highest = self
                    .receipts
                    .entry((event.node.clone(), start_id))
                    .or_default();
                *highest = sequence.max(*highest);
                self.credit.extend(credit);
                self.uncommitted.push(event);
            }
            Request::Join(hello, stream, reply) => drop(reply.send(self.join(&hello, stream, now))),
            Request::Leave {
                node,
                session,
                silent,
            } => self.registry.leave(&node, session, silent, now),
            Request::Holds(answers) => self.take_answers(answers, now),
            Request::Verdicts(verdicts) => verdicts
                .into_iter()
                .for_each(|it| self.registry.tell_verdict(it, now)),
            Request::Nodes(selection, reply) => drop(reply.send(self.nodes(&selection, now))),
            Request::Preview(mut spec, reply) => {
                spec.iter_mut().for_each(|spec| spec.sort());
                drop(reply.send(self.preview(spec.as_deref()).map(|it| it.0)))
            }
            Request::Start(request, reply) => drop(reply.send(self.start(*request, now).await?)),
            Request::Forget(nodes, enrolled, reply) => {
                drop(reply.send(self.forget(&nodes, &enrolled)))
            }
            Request::Cancel { run, actor, reply } => {
                drop(reply.send(Ok(self.cancel(run, &actor, now).await?)))
            }
            Request::Watch(id, reply) => drop(reply.send(Ok(
                self.runs.get(&id).map(|active| active.progress.subscribe()),
            ))),
        }
        Ok(())
    }

    async fn tick(&mut self, now: Instant) -> Result<(), Error> {
        self.next_tick = now + TICK;
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + HEARTBEAT;
            self.registry.heartbeat(now);
        }
        self.close_overdue(now);
        self.give_up_spare_holds();
        for active in self
            .runs
            .values_mut()
            .filter(|it| it.progress.receiver_count() > 0 && it.judging.is_none())
        {
            active.publish(|name| self.registry.online(name), now);
        }
        if now >= self.next_pruning && self.unpruned.is_empty() {
            self.next_pruning = now + PRUNING;
            self.unpruned = self.registry.nodes.keys().cloned().collect();
        }
        let nodes: Vec<_> = self
            .unpruned
            .drain(..NODES_A_PRUNING.min(self.unpruned.len()))
            .collect();
        if !nodes.is_empty() {
            self.store
                .prune_watch(
                    &nodes,
                    unix_ms().saturating_sub(self.settings.keep_telemetry_ms),
                )
                .await?;
        }
        if let Some(kept_ms) = self.settings.keep_runs_ms {
            let mut left = NODES_A_PRUNING;
            while left > 0
                && self
                    .store
                    .prune_run(unix_ms().saturating_sub(kept_ms))
                    .await?
            {
                left -= 1;
            }
        }
        Ok(())
    }

    async fn note_clues(&self, events: &[Event]) -> Result<(), Error> {
        let mut of_cards = Vec::new();
        let mut words = Vec::new();
        let mut simulated = false;
        for Event {
            node, observation, ..
        } in events
        {
            let (Some(Fact::Clue(clue)), Some(node)) =
                (&observation.fact, self.registry.nodes.get(node))
            else {
                continue;
            };
            let Some(event) = node.card_event(clue) else {
                continue;
            };
            // What a test saw is left to its own verdict.
            words.extend(
                fleet_diagnosis::update_of_fault(&node.inventory, &event)
                    .filter(|_| observation.task.is_empty()),
            );
            simulated |= node.inventory.simulated();
            of_cards.push(event);
        }
        self.store.add_card_events(&of_cards).await?;
        if words.is_empty() {
            Ok(())
        } else {
            self.fleet.take_in(words, None, simulated).await
        }
    }

    async fn commit(&mut self, now: Instant) -> Result<(), Error> {
        let events = std::mem::take(&mut self.uncommitted);
        if events.is_empty() {
            return Ok(());
        }
        // Before the events, whose commit lets their agent forget them.
        self.note_clues(&events).await?;
        for (event, _) in events
            .iter()
            .zip(self.store.append(&events).await?)
            .filter(|(_, is_new)| *is_new)
        {
            if let Some(Fact::Inventory(inventory)) = &event.observation.fact {
                self.registry.refresh(&event.node, &event.source, inventory);
            }
            self.runs
                .values_mut()
                .for_each(|active| active.observe(&event.node, &event.observation));
        }
        for ((node, start_id), sequence) in self.receipts.drain() {
            self.registry.acknowledge(&node, &start_id, sequence, now);
        }
        self.credit.clear();
        Ok(())
    }
}
