//! The one loop that owns a node's tasks and its outbox.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{AgentMessage, Clue, Ending, Inventory, Observation, Ports, Stress, Task, text};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::link::{self, Dial, LinkEvent};
use crate::outbox::Outbox;
use crate::spool::Spool;
use crate::supervise::Supervision;

use crate::journal::Journal;
use crate::{Config, inventory, sysfs};

/// Giving back a large host's memory takes a while. A worker that outlasts this is abandoned.
const EXIT_DEADLINE: Duration = Duration::from_secs(30);
/// How long a stopping agent tries to hand in its last events.
const FAREWELL: Duration = Duration::from_secs(3);
const REMEMBERED_TASKS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// It also keeps the constant watch.
    Standing,
    OneCommand,
}

enum Update {
    Observed(Box<Observation>),
    /// No process of this task is left.
    Released(String),
}

struct Running {
    task: Task,
    began_unix_ms: u64,
    stop: Option<oneshot::Sender<Ending>>,
}

struct Agent {
    config: Config,
    journal: Arc<Journal>,
    /// By PCI address, the kernel's word on cards that it could not start or has lost.
    failures: HashMap<String, String>,
    inventory: Inventory,
    outbox: Outbox,
    stream: Option<mpsc::Sender<AgentMessage>>,
    last_heard: Instant,
    running: HashMap<String, Running>,
    seen: VecDeque<String>,
    held: watch::Sender<BTreeSet<String>>,
    /// Unbounded, because each task thins its own observations and this loop never waits.
    updates: mpsc::UnboundedSender<Update>,
}

/// Serves the coordinator until `shutdown`, or until it is turned away for good. No load outlives it.
pub async fn run(
    config: Config,
    dial: Dial,
    lifetime: Lifetime,
    shutdown: CancellationToken,
) -> Result<(), String> {
    let (spool, spooled) =
        (lifetime == Lifetime::Standing).then(|| Spool::open(&config.state_dir)).transpose()?.unzip();
    let Some(inventory) = shutdown.run_until_cancelled(inventory::take(&config)).await else { return Ok(()) };
    match inventory.driver_problem() {
        Some(driver) if inventory.pci_cards.is_empty() => {
            tracing::info!("{} has no GPU: {}", config.node, driver.problem)
        }
        Some(driver) => tracing::warn!(
            "the GPUs of {} cannot be tested: {}. {}",
            config.node,
            driver.problem,
            driver.remedy
        ),
        None => tracing::info!("{} has {}", config.node, text::count(inventory.gpus.len(), "GPU")),
    }
    let ((link_sender, mut link_events), (updates, mut task_updates)) =
        (mpsc::channel(64), mpsc::unbounded_channel());
    let (mut link, mut outcome) = (tokio::spawn(link::maintain(dial, link_sender)), Ok(()));
    let (seen, mut watched) = mpsc::channel(64);
    let watched_cards = inventory.gpus.iter().filter(|_| lifetime == Lifetime::Standing).cloned().collect();
    let _watch = crate::watch::start(&config, &Inventory { gpus: watched_cards, ..inventory.clone() }, seen);
    inventory
        .collapse
        .iter()
        .for_each(|load| tracing::warn!("in run {}, {} {}", load.run, config.node, load.account()));
    let mut agent = Agent {
        journal: Arc::new(Journal::new(&config.state_dir, &inventory.boot_id)),
        failures: HashMap::new(),
        config,
        inventory,
        outbox: Outbox::new(format!("{:032x}", fastrand::u128(..)), &spooled.unwrap_or_default()),
        stream: None,
        last_heard: Instant::now(),
        running: HashMap::new(),
        seen: VecDeque::new(),
        held: watch::Sender::default(),
        updates,
    };
    let (mut ticks, mut leaving_since) = (interval(Duration::from_millis(250)), None::<Instant>);
    while leaving_since.is_none_or(|since| {
        since.elapsed() < FAREWELL && !(agent.running.is_empty() && agent.outbox.is_empty())
    }) {
        tokio::select! {
            () = shutdown.cancelled(), if leaving_since.is_none() => leaving_since = Some(Instant::now()),
            refusal = &mut link, if outcome.is_ok() => {
                outcome = Err(refusal.unwrap_or_else(|error| error.to_string()));
                leaving_since.get_or_insert_with(Instant::now);
            }
            Some(event) = link_events.recv() => agent.on_link(event),
            Some(update) = task_updates.recv() => agent.on_update(update),
            Some(observation) = watched.recv() => {
                if let Some(Fact::Clue(clue)) = &observation.fact {
                    agent.on_clue(clue);
                }
                if lifetime == Lifetime::Standing {
                    agent.outbox.push(&observation);
                }
            }
            _ = ticks.tick() => {
                let silence = agent.last_heard.elapsed();
                let lapsed = Ending::new(Kind::Unreachable, "the agent lost the coordinator, and stopped the load");
                agent.stop(&lapsed, |task| silence > Duration::from_millis(task.lease_ms));
                spool.iter().for_each(|spool| spool.catch_up(&mut agent.outbox));
            }
        }
        if leaving_since.is_some() {
            agent.stop(&Ending::new(Kind::Unreachable, "the agent was stopped"), |_| true);
        }
        if let Some(stream) = &agent.stream {
            agent.outbox.pump(|event| stream.try_reserve().map(|room| room.send(event())).is_ok());
        }
    }
    link.abort();
    if let Some(spool) = spool {
        timeout(FAREWELL, spool.close(&mut agent.outbox)).await.ok();
    }
    outcome
}

impl Agent {
    fn on_link(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Opened(stream) => {
                let hello = self.outbox.hello(self.inventory.clone(), self.running.keys().cloned().collect());
                stream.try_send(hello).ok();
                self.stream = Some(stream);
            }
            LinkEvent::Received(order) => {
                self.last_heard = Instant::now();
                match order.message {
                    Some(Order::Start(task)) => self.start(task),
                    Some(Order::StopTask(id)) => self
                        .stop(&Ending::new(Kind::Cancelled, "the run was cancelled"), |task| task.id == id),
                    Some(Order::Acknowledged(sequence)) => self.outbox.acknowledge(sequence),
                    Some(Order::Renew(_)) | None => {}
                }
            }
        }
    }

    /// A line of the kernel's belongs to the test of its card, or of the host, if it is no older than that.
    fn on_clue(&mut self, clue: &Clue) {
        if ["card-did-not-start", "card-lost"].contains(&&*clue.code) {
            self.failures.insert(clue.pci_address.clone(), clue.text.clone());
        }
        let at_ms = clue.at.filter(|at| at.zone_known).and_then(|at| at.unix_ms).unwrap_or(0);
        for Running { task, .. } in
            self.running.values().filter(|running| at_ms >= running.began_unix_ms as i64)
        {
            if task.stress().is_some_and(|stress| {
                stress.gpu.as_ref().map_or("", |gpu| &gpu.pci_address) == clue.pci_address
            }) {
                self.outbox.push(&observation(task, Fact::Clue(clue.clone())));
            }
        }
    }

    fn on_update(&mut self, update: Update) {
        let mut observation = match update {
            Update::Observed(observation) => observation,
            Update::Released(id) => {
                self.running.remove(&id);
                return self.publish_held();
            }
        };
        match &mut observation.fact {
            Some(Fact::Inventory(inventory)) => {
                for card in &mut inventory.pci_cards {
                    card.failure = self.failures.get(&card.address).cloned().unwrap_or_default();
                }
                self.inventory = inventory.clone();
            }
            Some(Fact::Ending(ending)) if !observation.device.is_empty() => {
                tracing::info!(
                    "{}: {}",
                    observation.device,
                    if ending.detail.is_empty() { "test completed" } else { &ending.detail }
                );
                if ending.kind() == Kind::Busy
                    && observation.device != fleet_proto::ids::host(&self.config.node)
                {
                    let ending = Ending::new(
                        Kind::Busy,
                        "another card of its node came into use, so the test stopped",
                    );
                    self.stop(&ending, |task| task.stress().is_some_and(|stress| !stress.share_node));
                }
            }
            _ => {}
        }
        self.outbox.push(&observation);
    }

    fn publish_held(&self) {
        self.held
            .send_replace(self.running.values().flat_map(|running| running.task.devices.clone()).collect());
    }

    fn stop(&mut self, ending: &Ending, which: impl Fn(&Task) -> bool) {
        for stop in self
            .running
            .values_mut()
            .filter(|running| which(&running.task))
            .filter_map(|running| running.stop.take())
        {
            stop.send(ending.clone()).ok();
        }
    }

    fn start(&mut self, task: Task) {
        if self.seen.contains(&task.id) {
            return;
        }
        self.seen.truncate(REMEMBERED_TASKS);
        self.seen.push_front(task.id.clone());
        if task.devices.iter().any(|device| self.held.borrow().contains(device)) {
            let ending =
                Ending::new(Kind::Busy, "another test, or a worker that would not die, still holds it");
            return self.outbox.push(&observation(&task, Fact::Ending(ending)));
        }
        let (stop, stopped) = oneshot::channel();
        self.running.insert(
            task.id.clone(),
            Running { task: task.clone(), began_unix_ms: fleet_proto::unix_ms(), stop: Some(stop) },
        );
        self.publish_held();
        tokio::spawn(carry_out(
            task,
            self.config.clone(),
            self.journal.clone(),
            self.held.subscribe(),
            stopped,
            self.updates.clone(),
        ));
    }
}

fn observation(task: &Task, fact: Fact) -> Observation {
    Observation {
        task: task.id.clone(),
        device: task.device().into(),
        unix_ms: fleet_proto::unix_ms(),
        fact: Some(fact),
    }
}

async fn carry_out(
    task: Task,
    config: Config,
    journal: Arc<Journal>,
    held: watch::Receiver<BTreeSet<String>>,
    stopped: oneshot::Receiver<Ending>,
    updates: mpsc::UnboundedSender<Update>,
) {
    let emit = |fact| drop(updates.send(Update::Observed(Box::new(observation(&task, fact)))));
    let mut supervision = Supervision { journal: Some(journal.clone()), ..Supervision::default() };
    let host_health = || {
        task.stress()
            .filter(|stress| stress.gpu.is_none())
            .map(|_| Fact::Health(sysfs::host_health(&config.sysfs)))
    };
    host_health().into_iter().for_each(emit);
    let work = async {
        match &task.work {
            Some(Work::Survey(_)) => {
                emit(Fact::Inventory(inventory::take(&config).await));
                Ending::new(Kind::Completed, "")
            }
            Some(Work::Stress(stress)) => match node_in_use(stress, &config, &held).await {
                Some(busy) => busy,
                None => supervision
                    .watch(&task, stress, &emit)
                    .await
                    .map_or_else(|ending| ending, |never| match never {}),
            },
            Some(Work::Trial(trial)) => crate::trial::run(&mut supervision, &task, trial, &config, &emit)
                .await
                .err()
                .unwrap_or(Ending::new(Kind::Completed, "")),
            None => Ending::new(Kind::ToolFailed, "this agent does not know the task; upgrade it"),
        }
    };
    let overdue = format!("the task ran past its deadline of {}", text::duration(task.deadline_ms));
    let ending = tokio::select! {
        ending = work => ending,
        ending = stopped => ending.unwrap_or_else(|_| Ending::new(Kind::Unreachable, "the agent was stopped")),
        () = sleep(Duration::from_millis(task.deadline_ms)) => Ending::new(Kind::ToolFailed, overdue),
    };

    let mut survivor = None;
    if let Some(mut worker) = supervision.worker {
        survivor = timeout(EXIT_DEADLINE, worker.kill()).await.is_err().then_some(worker);
    }
    journal.note(task.run, task.device(), None).await;
    let ports = task
        .stress()
        .map(|_| sysfs::ports(&config.sysfs))
        .filter(|ports| !ports.is_empty())
        .map(|ports| Fact::Ports(Ports { ports }));
    supervision.recorder.flush().into_iter().chain(host_health()).chain(ports).for_each(emit);
    if matches!(ending.kind(), Kind::TooHot | Kind::Hung | Kind::Crashed | Kind::CardLost) {
        supervision.recorder.lead_up().into_iter().for_each(emit);
    }
    // The ending may bring a retest at once, so the device is released before it wherever it can be.
    let release = || drop(updates.send(Update::Released(task.id.clone())));
    match survivor {
        None => {
            release();
            emit(Fact::Ending(ending));
        }
        Some(mut worker) => {
            emit(Fact::Ending(ending));
            worker.kill().await;
            release();
        }
    }
}

/// A retest or a control comes long after the survey, so the node is looked over again.
async fn node_in_use(
    stress: &Stress,
    config: &Config,
    held: &watch::Receiver<BTreeSet<String>>,
) -> Option<Ending> {
    if stress.share_node || stress.purpose() == Purpose::First {
        return None;
    }
    let mut inventory = inventory::take(config).await;
    inventory.gpus.retain(|gpu| !held.borrow().contains(&fleet_proto::ids::gpu(&config.node, gpu.index)));
    inventory
        .busy_card()
        .map(|gpu| Ending::new(Kind::Busy, format!("gpu{} of its node is in use", gpu.index)))
}
