//! The one loop that owns the nodes and the runs, and the store's only writer.
//! A task is stored before it is sent, and an event is committed before it is acknowledged.

mod active_run;
mod registry;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use fleet_diagnosis::{Evidence, Experiment};
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::run::State;
use fleet_proto::{
    Ending, Hello, Inventory, Node, Observation, Outcome, Progress, Run, RunPreview, RunSpec,
    StartRunRequest, Task, hostlist, unix_ms,
};
use prost::Message;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;

use self::active_run::ActiveRun;
use self::registry::Registry;
pub use self::registry::Stream;
use crate::store::{Event, Issue, Store, StoredRun};
use crate::{Error, Mode, job_scope, planner, scope};

/// When this many requests wait, their senders do too.
const QUEUE: usize = 4096;
const TICK: Duration = Duration::from_millis(500);
const TICKS_A_HEARTBEAT: u64 = 4;
const TICKS_A_PRUNING: u64 = 1200;
const WATCH_KEPT_MS: u64 = 7 * 24 * 3600 * 1000;
/// By then an agent that lost its stream has stopped its load by itself.
const GIVE_UP: Duration = Duration::from_millis(planner::LEASE_MS + 10_000);

pub type Reply<T> = oneshot::Sender<Result<T, Status>>;

pub enum Request {
    Join(Box<Hello>, Stream, Reply<u64>),
    Leave {
        node: String,
        session: u64,
    },
    Event(Box<Event>),
    Nodes(String, Reply<Vec<Node>>),
    Preview(Option<RunSpec>, Reply<RunPreview>),
    Start(Box<StartRunRequest>, Reply<Run>),
    AddOutcomes(Vec<Outcome>, Reply<u64>),
    /// These two answer `None` for a run that is over.
    Cancel(u64, Reply<Option<Run>>),
    Watch(u64, Reply<Option<watch::Receiver<Progress>>>),
}

pub fn channel() -> (mpsc::Sender<Request>, mpsc::Receiver<Request>) {
    mpsc::channel(QUEUE)
}

pub struct Executor {
    store: Store,
    registry: Registry,
    runs: BTreeMap<u64, ActiveRun>,
    uncommitted: Vec<Event>,
}

/// The coordinator's own word on a task whose agent will give none.
fn lost(task: &Task, kind: Kind, detail: &str) -> Event {
    let fact = Some(Fact::Ending(Ending::new(kind, detail)));
    let observation =
        Observation { task: task.id.clone(), device: task.device().into(), unix_ms: unix_ms(), fact };
    Event {
        node: task.node.clone(),
        source: format!("coordinator/{}", task.id),
        sequence: 1,
        bytes: observation.encode_to_vec(),
        observation,
    }
}

impl Executor {
    pub async fn restore(store: Store, mode: Mode) -> Result<Self, Error> {
        let (mut executor, now) = (
            Self { store, registry: Registry::default(), runs: BTreeMap::new(), uncommitted: Vec::new() },
            Instant::now(),
        );
        for (inventory, last_seen_ms) in
            executor.store.nodes().await?.into_iter().filter(|_| mode == Mode::Standing)
        {
            executor.registry.remember(inventory, last_seen_ms, now);
        }
        for run in executor.store.unfinished_runs().await? {
            let mut active = ActiveRun::new(executor.store.load(run).await?, Some(now + GIVE_UP));
            if active.run.reproduce().is_some() {
                active.run.set_state(State::Cancelling);
                active.run.ending_note = "The coordinator restarted, and a job's environment is never stored, so the trials ended there.".into();
            }
            if mode == Mode::Embedded {
                active.run.set_state(State::Cancelling);
                let interrupted = |attempt: &fleet_diagnosis::Attempt| {
                    lost(
                        &attempt.task,
                        Kind::Cancelled,
                        "the command that ran the test was killed, or its machine went down",
                    )
                };
                executor.uncommitted.extend(active.open_attempts().map(interrupted));
            }
            executor.runs.insert(active.run.id, active);
        }
        executor.settle().await?;
        Ok(executor)
    }

    /// Ends only when the store fails: nothing may be acknowledged after that.
    pub async fn run(mut self, mut inbox: mpsc::Receiver<Request>) -> Result<(), Error> {
        let (mut requests, mut ticks, mut tick_count) = (Vec::new(), tokio::time::interval(TICK), 0u64);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                1.. = inbox.recv_many(&mut requests, QUEUE) => {}
                _ = ticks.tick() => {
                    tick_count += 1;
                    self.tick(tick_count.is_multiple_of(TICKS_A_HEARTBEAT));
                    if tick_count.is_multiple_of(TICKS_A_PRUNING) {
                        self.store.prune_watch(unix_ms().saturating_sub(WATCH_KEPT_MS)).await?;
                    }
                }
            }
            for request in requests.drain(..) {
                self.handle(request).await?;
            }
            self.settle().await?;
        }
    }

    async fn handle(&mut self, request: Request) -> Result<(), Error> {
        // A caller that has gone away needs no answer.
        match request {
            Request::Event(event) => self.uncommitted.push(*event),
            Request::Join(hello, stream, reply) => drop(reply.send(self.join(&hello, stream))),
            Request::Leave { node, session } => {
                self.registry.leave(&node, session, Instant::now(), unix_ms())
            }
            Request::Nodes(selection, reply) => drop(reply.send(self.nodes(&selection))),
            Request::Preview(spec, reply) => {
                drop(reply.send(self.preview(spec.as_ref()).map(|(preview, _)| preview)))
            }
            Request::Start(request, reply) => drop(reply.send(self.start(*request).await?)),
            Request::AddOutcomes(outcomes, reply) => {
                drop(reply.send(Ok(self.store.add_outcomes(&outcomes).await?)))
            }
            Request::Cancel(id, reply) => drop(reply.send(Ok(self.cancel(id).await?))),
            Request::Watch(id, reply) => {
                drop(reply.send(Ok(self.runs.get(&id).map(|active| active.progress.subscribe()))))
            }
        }
        Ok(())
    }

    fn join(&mut self, hello: &Hello, stream: Stream) -> Result<u64, Status> {
        let now = Instant::now();
        let session = self.registry.join(hello, stream, now)?;
        let name = hello.inventory.as_ref().map_or("", |inventory| &inventory.node);
        tracing::info!("{name} joined");
        let mut unwanted: BTreeSet<_> = hello.running_tasks.iter().collect();
        for active in self.runs.values_mut() {
            let Some(node) = active.evidence.nodes.get(name) else { continue };
            active.stale = true;
            for task in node.open_attempts().map(|attempt| &attempt.task) {
                // A new agent is never given the old one's load: that load may be what took the node down.
                if active.issued.get(&task.id).is_none_or(|(start_id, _)| *start_id != hello.start_id) {
                    let collapse = hello
                        .inventory
                        .as_ref()
                        .and_then(|it| it.collapse.as_ref())
                        .filter(|load| load.run == task.run);
                    self.uncommitted.push(match collapse {
                        Some(load) => lost(task, Kind::WentDown, &load.account()),
                        None => {
                            lost(task, Kind::Unreachable, "the agent or its node restarted during the test")
                        }
                    });
                    continue;
                }
                unwanted.remove(&task.id);
                let cancelling = active.run.state() == State::Cancelling;
                // Sent again, a job that never arrived would start with no environment, only to be stopped.
                if cancelling && task.trial().is_some() && !hello.running_tasks.contains(&task.id) {
                    self.uncommitted.push(lost(task, Kind::Cancelled, "the run was cancelled"));
                    continue;
                }
                self.registry.send(name, active.order(task), now);
                if cancelling {
                    self.registry.send(name, Order::StopTask(task.id.clone()), now);
                }
            }
        }
        unwanted.into_iter().for_each(|id| self.registry.send(name, Order::StopTask(id.clone()), now));
        Ok(session)
    }

    fn resolve(&self, nodes: &str, expect_nodes: &str) -> Result<Vec<Inventory>, Status> {
        scope::resolve(
            nodes,
            expect_nodes,
            &self.registry.nodes.values().map(|node| &node.inventory).collect::<Vec<_>>(),
        )
    }

    fn nodes(&self, selection: &str) -> Result<Vec<Node>, Status> {
        let describe = |inventory: Inventory| {
            let works_on = |active: &&ActiveRun| {
                active
                    .evidence
                    .nodes
                    .get(&inventory.node)
                    .is_some_and(|node| node.open_attempts().next().is_some())
            };
            let (node, runs) = (
                self.registry.nodes.get(&inventory.node)?,
                self.runs.values().filter(works_on).map(|active| active.run.id).collect(),
            );
            Some(Node {
                online: node.online(),
                last_seen_unix_ms: node.last_seen_ms(unix_ms()),
                runs,
                inventory: Some(inventory),
            })
        };
        Ok(self.resolve(selection, "")?.into_iter().filter_map(describe).collect())
    }

    fn preview(&self, spec: Option<&RunSpec>) -> Result<(RunPreview, Vec<Inventory>), Status> {
        let online = |name: &str| self.registry.online(name);
        if let Some(spec) = spec.and_then(RunSpec::reproduce) {
            let nodes = job_scope::check(spec, &[]).and_then(|()| self.some_nodes(&spec.nodes, ""))?;
            return Ok((job_scope::preview(spec, &nodes, online)?, nodes));
        }
        let spec = scope::checked(spec)?;
        let nodes = self.some_nodes(&spec.nodes, &spec.expect_nodes)?;
        Ok((scope::preview(spec, &nodes, online), nodes))
    }

    fn some_nodes(&self, nodes: &str, expect_nodes: &str) -> Result<Vec<Inventory>, Status> {
        let nodes = self.resolve(nodes, expect_nodes)?;
        if nodes.is_empty() {
            let why = if self.registry.nodes.is_empty() {
                "no agent has joined: start `fleetctl agent` on each node"
            } else {
                "no node matches all of --nodes"
            };
            return Err(Status::not_found(why));
        }
        Ok(nodes)
    }

    async fn start(
        &mut self,
        StartRunRequest { spec, confirmed, environment, user }: StartRunRequest,
    ) -> Result<Result<Run, Status>, Error> {
        let job_fits = spec
            .as_ref()
            .and_then(RunSpec::reproduce)
            .map_or(Ok(()), |spec| job_scope::check(spec, &environment));
        let (preview, nodes) = match job_fits.and_then(|()| self.preview(spec.as_ref())) {
            Ok(found) => found,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if let Some(shown) =
            confirmed.map(|confirmed| confirmed.online_nodes.into_iter().collect::<BTreeSet<_>>())
        {
            let unshown = hostlist::fold(preview.online_nodes.iter().filter(|name| !shown.contains(*name)));
            if !unshown.is_empty() {
                return Ok(Err(Status::aborted(format!(
                    "{unshown} came online after the plan was shown, so nothing was started; run the command again"
                ))));
            }
        }
        let run = Run {
            spec,
            state: State::Running.into(),
            started_unix_ms: unix_ms(),
            started_by: user,
            nodes: hostlist::fold(nodes.iter().map(|node| &node.node)),
            simulated: nodes.iter().any(Inventory::simulated),
            ..Run::default()
        };
        let run = self.store.create_run(run, &nodes).await?;
        tracing::info!("run {} started on {} by {}", run.id, run.nodes, run.started_by);
        let stored = StoredRun { run: run.clone(), evidence: Evidence::new(nodes), issues: HashMap::new() };
        self.runs.entry(run.id).or_insert(ActiveRun::new(stored, None)).environment = environment;
        Ok(Ok(run))
    }

    async fn cancel(&mut self, id: u64) -> Result<Option<Run>, Error> {
        let Some(active) = self.runs.get_mut(&id) else { return Ok(None) };
        active.run.set_state(State::Cancelling);
        active.stale = true;
        self.store.update_run(&active.run).await?;
        for task in active.open_attempts().map(|attempt| &attempt.task) {
            self.registry.send(&task.node, Order::StopTask(task.id.clone()), Instant::now());
        }
        Ok(Some(active.run.clone()))
    }

    fn tick(&mut self, heartbeat: bool) {
        let now = Instant::now();
        if heartbeat {
            self.registry.heartbeat(now);
        }
        for active in self.runs.values() {
            // A cancel does not wait for a node that is away: its lease stops the load there.
            let patience = if active.run.state() == State::Cancelling { Duration::ZERO } else { GIVE_UP };
            for task in active.open_attempts().map(|attempt| &attempt.task) {
                let allowed = Duration::from_millis(task.deadline_ms) + 2 * GIVE_UP;
                if self.registry.nodes.get(&task.node).is_none_or(|node| node.away(now) > patience) {
                    self.uncommitted.push(lost(
                        task,
                        Kind::Unreachable,
                        "the node went silent during the test",
                    ));
                } else if active.issued.get(&task.id).is_some_and(|(_, since)| now - *since > allowed) {
                    self.uncommitted.push(lost(
                        task,
                        Kind::ToolFailed,
                        "the agent did not end the task by its deadline",
                    ));
                    self.registry.send(&task.node, Order::StopTask(task.id.clone()), now);
                }
            }
            if active.progress.receiver_count() > 0 {
                active.publish(|name| self.registry.online(name), now);
            }
        }
    }

    /// Commits what has come in, and lets each run act on it.
    async fn settle(&mut self) -> Result<(), Error> {
        self.commit().await?;
        let changed = self.registry.take_changed(unix_ms());
        if !changed.is_empty() {
            self.store.save_nodes(&changed).await?;
            self.store
                .add_card_events(
                    &changed
                        .iter()
                        .flat_map(|(node, _)| fleet_diagnosis::sightings(node, unix_ms()))
                        .collect::<Vec<_>>(),
                )
                .await?;
        }
        for active in self.runs.values_mut().filter(|active| active.stale) {
            advance(active, &mut self.registry, &self.store).await?;
        }
        self.runs.retain(|_, active| !active.run.is_over());
        Ok(())
    }

    async fn commit(&mut self) -> Result<(), Error> {
        let events = std::mem::take(&mut self.uncommitted);
        if events.is_empty() {
            return Ok(());
        }
        // Before the events, whose commit lets their agent forget them.
        let of_card = |event: &Event| match &event.observation.fact {
            Some(Fact::Clue(clue)) => fleet_diagnosis::event_of_clue(
                &self.registry.nodes.get(&event.node)?.inventory,
                clue,
                unix_ms(),
            ),
            _ => None,
        };
        self.store.add_card_events(&events.iter().filter_map(of_card).collect::<Vec<_>>()).await?;
        let mut last = HashMap::new();
        for (event, is_new) in events.iter().zip(self.store.append(&events).await?) {
            last.insert((&event.node, &event.source), event.sequence);
            if let (true, Some(Fact::Inventory(inventory))) = (is_new, &event.observation.fact) {
                self.registry.refresh(&event.node, inventory);
            }
            self.runs
                .values_mut()
                .filter(|_| is_new)
                .for_each(|active| active.observe(&event.node, &event.observation));
        }
        last.into_iter().for_each(|((node, source), sequence)| {
            self.registry.acknowledge(node, source, sequence, Instant::now())
        });
        Ok(())
    }
}

/// One turn of the loop that every run is: ask the planner, store its tasks, send them.
async fn advance(active: &mut ActiveRun, registry: &mut Registry, store: &Store) -> Result<(), Error> {
    let (now, cancelled) = (Instant::now(), active.run.state() == State::Cancelling);
    let expected_back =
        |node: &fleet_diagnosis::NodeEvidence| !node.never_joined() && !registry.online(node.name());
    if !cancelled
        && active.waiting_until.is_some_and(|until| now < until)
        && active.evidence.nodes.values().any(expected_back)
    {
        return Ok(());
    }
    (active.stale, active.waiting_until) = (false, None);

    let planned = if cancelled { Vec::new() } else { active.plan(&|name| registry.online(name)) };
    let issue = |(number, task): (usize, Task)| {
        // The run's start time keeps ids apart for an agent that outlives a store.
        let id = format!("{}-{:x}-{number}", active.run.id, active.run.started_unix_ms);
        let agent_start_id =
            registry.nodes.get(&task.node).map(|node| node.start_id.clone()).unwrap_or_default();
        (Task { id, run: active.run.id, ..task }, Issue { agent_start_id, unix_ms: unix_ms() })
    };
    let tasks: Vec<_> = (active.issued.len()..).zip(planned).map(issue).collect();
    if !tasks.is_empty() {
        store.add_tasks(active.issued.len(), &tasks).await?;
    }
    for (task, issue) in tasks {
        registry.send(&task.node, active.order(&task), now);
        active.add_task(task, issue.agent_start_id, now);
    }

    if active.open_attempts().next().is_none() {
        active.run.set_state(if cancelled { State::Cancelled } else { State::Finished });
        active.run.ended_unix_ms = Some(unix_ms());
        let report = fleet_diagnosis::judge(&active.run, &active.evidence);
        active.run.cause = report.cause.to_string();
        store
            .add_card_events(&fleet_diagnosis::events_of_run(&active.run, &active.evidence, &report))
            .await?;
        let mut trials = active
            .run
            .reproduce()
            .map(|spec| Experiment::new(spec, &active.evidence).outcomes())
            .unwrap_or_default();
        trials.iter_mut().for_each(|outcome| outcome.unix_ms = active.run.started_unix_ms);
        store.add_outcomes(&trials).await?;
        store.update_run(&active.run).await?;
        tracing::info!(
            "run {} {}, with cause {}",
            active.run.id,
            active.run.state().name(),
            active.run.cause
        );
        active.publish(|_| false, now);
    }
    Ok(())
}
