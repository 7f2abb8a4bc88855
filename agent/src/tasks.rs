//! The one loop that owns a node's tasks and its outbox.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{AgentMessage, AgentStatus, Clue, Ending, Inventory, NodeVerdict, Task, text};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, interval, timeout};
use tokio_util::sync::CancellationToken;

use crate::carry_out::{Update, carry_out, observation};
use crate::journal::Journal;
use crate::link::{self, Dial, LinkEvent};
use crate::outbox::Outbox;
use crate::rendezvous::Rendezvous;
use crate::spool::Spool;
use crate::{Config, card_lock, inventory, status};

/// How long a stopping agent tries to hand in its last events.
const FAREWELL: Duration = Duration::from_secs(3);
/// For the probes that have been killed to close their cards.
const LETTING_GO: Duration = Duration::from_secs(1);
const REMEMBERED_TASKS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// It also keeps the constant watch.
    Daemon,
    OneCommand,
}

struct Running {
    task: Task,
    began_unix_ms: u64,
    stop: Option<oneshot::Sender<Ending>>,
}

struct Agent {
    config: Config,
    journal: Arc<Journal>,
    rendezvous: Rendezvous,
    /// By PCI address, the kernel's word on cards that it could not start or has lost.
    failures: HashMap<String, String>,
    inventory: Inventory,
    outbox: Outbox,
    stream: Option<mpsc::Sender<AgentMessage>>,
    last_heard: Instant,
    verdict: Option<NodeVerdict>,
    /// Since when it has been leaving the cards alone.
    let_go: Option<Instant>,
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
    let (spool, spooled) = (lifetime == Lifetime::Daemon)
        .then(|| Spool::open(&config.state_dir))
        .transpose()?
        .unzip();
    let Some(inventory) = shutdown.run_until_cancelled(inventory::take(&config)).await else {
        return Ok(());
    };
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
        None => tracing::info!(
            "{} has {}",
            config.node,
            text::count(inventory.gpus.len(), "GPU")
        ),
    }
    let (link_sender, mut link_events) = mpsc::channel(64);
    let (updates, mut task_updates) = mpsc::unbounded_channel();
    let mut link = tokio::spawn(link::stay_connected(dial, config.timings, link_sender));
    let mut outcome = Ok(());
    let (seen, mut watched) = mpsc::channel(64);
    let watched_cards = inventory
        .gpus
        .iter()
        .filter(|_| lifetime == Lifetime::Daemon)
        .cloned()
        .collect();
    let mut card_watch = crate::watch::start(
        &config,
        &Inventory {
            gpus: watched_cards,
            ..inventory.clone()
        },
        seen.clone(),
    );
    inventory
        .collapse
        .iter()
        .for_each(|load| tracing::warn!("in run {}, {} {}", load.run, config.node, load.account()));
    let mut agent = Agent {
        journal: Arc::new(Journal::new(&config.state_dir, &inventory.boot_id)),
        rendezvous: Rendezvous::default(),
        failures: HashMap::new(),
        verdict: status::read(&config.status_file)
            .ok()
            .and_then(|earlier| earlier.verdict),
        let_go: None,
        config,
        inventory,
        outbox: Outbox::new(
            format!("{:032x}", fastrand::u128(..)),
            &spooled.unwrap_or_default(),
        ),
        stream: None,
        last_heard: Instant::now(),
        running: HashMap::new(),
        seen: VecDeque::new(),
        held: watch::Sender::default(),
        updates,
    };
    let told = watch::Sender::new(agent.status(false));
    let mut is_asked_to_let_go = None;
    if lifetime == Lifetime::Daemon {
        let Config {
            status_file,
            state_dir,
            lock_dir,
            ..
        } = &agent.config;
        is_asked_to_let_go = Some(status::keep(
            status_file.clone(),
            state_dir,
            told.subscribe(),
        ));
        if let (Err(error), false) = (
            card_lock::prepare(lock_dir),
            agent.inventory.gpus.is_empty(),
        ) {
            tracing::warn!(
                "cannot write in {}, so no lock is shared with other agents of this node: {error}",
                lock_dir.display()
            );
        }
    }
    let mut ticks = interval(Duration::from_millis(250));
    let mut leaving_since = None::<Instant>;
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
                if lifetime == Lifetime::Daemon {
                    agent.outbox.push(&observation);
                }
            }
            _ = ticks.tick() => {
                let silence = agent.last_heard.elapsed();
                let lapsed = Ending::new(Kind::Unreachable, "the agent lost the coordinator, and stopped the load");
                agent.stop(&lapsed, |task| silence > Duration::from_millis(task.lease_ms));
                spool.iter().for_each(|spool| spool.catch_up(&mut agent.outbox));
                match (is_asked_to_let_go.as_ref().is_some_and(|it| *it.borrow()), agent.let_go) {
                    (true, None) => {
                        card_watch.let_go();
                        agent.let_go = Some(Instant::now());
                        agent.stop(&let_go(), |_| true);
                    }
                    (false, Some(_)) => {
                        card_watch.take_up(&agent.inventory, &seen);
                        agent.let_go = None;
                    }
                    _ => {}
                }
                told.send_replace(agent.status(silence < agent.config.timings.silence));
            }
        }
        if leaving_since.is_some() {
            agent.stop(
                &Ending::new(Kind::Unreachable, "the agent was stopped"),
                |_| true,
            );
        }
        if let Some(stream) = &agent.stream {
            agent
                .outbox
                .pump(|event| stream.try_reserve().map(|room| room.send(event())).is_ok());
        }
    }
    link.abort();
    if let Some(spool) = spool {
        timeout(FAREWELL, spool.close(&mut agent.outbox)).await.ok();
    }
    outcome
}

fn let_go() -> Ending {
    Ending::new(Kind::Busy, "the agent has been told to let go of its cards")
        .with_remedy("`fleetctl let-go --resume` on the node ends that.")
}

impl Agent {
    fn status(&self, has_heard_lately: bool) -> AgentStatus {
        AgentStatus {
            unix_ms: fleet_platform::unix_ms(),
            verdict: self.verdict.clone(),
            connected: has_heard_lately
                && self
                    .stream
                    .as_ref()
                    .is_some_and(|stream| !stream.is_closed()),
            has_let_go: self.running.is_empty()
                && self
                    .let_go
                    .is_some_and(|since| since.elapsed() > LETTING_GO),
            state_dir: std::path::absolute(&self.config.state_dir)
                .unwrap_or_default()
                .into_os_string()
                .into_encoded_bytes(),
        }
    }

    fn on_link(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Opened(stream) => {
                let hello = self.outbox.hello(
                    self.inventory.clone(),
                    self.running.keys().cloned().collect(),
                );
                stream.try_send(hello).ok();
                self.stream = Some(stream);
            }
            LinkEvent::Received(order) => {
                self.last_heard = Instant::now();
                match order.message {
                    Some(Order::Start(task)) => self.start(task),
                    Some(Order::StopTask(id)) => self.stop(
                        &Ending::new(Kind::Cancelled, "the run was cancelled"),
                        |task| task.id == id,
                    ),
                    Some(Order::Acknowledged(sequence)) => self.outbox.acknowledge(sequence),
                    Some(Order::Verdict(verdict)) => self.verdict = Some(verdict),
                    Some(Order::Renew(_) | Order::Go(_) | Order::EndMember(_)) | None => {}
                }
            }
        }
    }

    /// A line of the kernel's belongs to the test of its card, or of the host, if it is no older than that.
    fn on_clue(&mut self, clue: &Clue) {
        if ["card-did-not-start", "card-lost"].contains(&&*clue.code) {
            self.failures
                .insert(clue.pci_address.clone(), clue.text.clone());
        }
        let at_ms = clue
            .at
            .filter(|at| at.zone_known)
            .and_then(|at| at.unix_ms)
            .unwrap_or(0);
        for Running { task, .. } in self
            .running
            .values()
            .filter(|running| at_ms >= running.began_unix_ms as i64)
        {
            if task.stress().is_some_and(|stress| {
                stress.gpu.as_ref().map_or("", |gpu| &gpu.pci_address) == clue.pci_address
            }) {
                self.outbox
                    .push(&observation(task, Fact::Clue(clue.clone())));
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
                    card.failure = self
                        .failures
                        .get(&card.address)
                        .cloned()
                        .unwrap_or_default();
                }
                self.inventory = inventory.clone();
            }
            Some(Fact::Ending(ending)) if !observation.device.is_empty() => {
                tracing::info!(
                    "{}: {}",
                    observation.device,
                    if ending.detail.is_empty() {
                        "test completed"
                    } else {
                        &ending.detail
                    }
                );
                if ending.kind() == Kind::Busy
                    && observation.device != fleet_proto::ids::host(&self.config.node)
                {
                    let ending = Ending::new(
                        Kind::Busy,
                        "another card of its node came into use, so the test stopped",
                    );
                    self.stop(&ending, |task| {
                        task.stress().is_some_and(|stress| !stress.share_node)
                    });
                }
            }
            _ => {}
        }
        self.outbox.push(&observation);
    }

    fn publish_held(&self) {
        self.held.send_replace(
            self.running
                .values()
                .flat_map(|running| running.task.devices.clone())
                .collect(),
        );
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
        if self.let_go.is_some() {
            return self
                .outbox
                .push(&observation(&task, Fact::Ending(let_go())));
        }
        if task
            .devices
            .iter()
            .any(|device| self.held.borrow().contains(device))
        {
            let ending = Ending::new(
                Kind::Busy,
                "another test, or a worker that would not die, still holds it",
            );
            return self.outbox.push(&observation(&task, Fact::Ending(ending)));
        }
        let (stop, stopped) = oneshot::channel();
        self.running.insert(
            task.id.clone(),
            Running {
                task: task.clone(),
                began_unix_ms: fleet_platform::unix_ms(),
                stop: Some(stop),
            },
        );
        self.publish_held();
        let ticket = self.rendezvous.join(&task);
        tokio::spawn(carry_out(
            task,
            self.config.clone(),
            self.journal.clone(),
            ticket,
            self.held.subscribe(),
            stopped,
            self.updates.clone(),
        ));
    }
}
