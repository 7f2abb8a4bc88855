//! The one loop that owns a node's tasks and its outbox.

use std::collections::HashMap;
use std::time::Duration;

use fleet_platform::{os_text, shared_lock};
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{
    AgentMessage, AgentStatus, Clue, Ending, Inventory, LookOrder, NetworkPort, NodeVerdict,
    Observation, Task, ids, text,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, interval, timeout};
use tokio_util::sync::CancellationToken;

use crate::link::{self, Dial, LinkEvent};
use crate::live::{Cards, Looks};
use crate::outbox::Outbox;
use crate::run_task::{Update, agent_stopped, observation};
use crate::spool::{Spool, SpoolError};
use crate::status::{self, StatusFile};
use crate::tasks::Tasks;
use crate::watch::{self, NodeWatch};
use crate::{Config, inventory};

/// How long a stopping agent tries to hand in its last events, and again to close its spool.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(3);
/// How long the probes that were killed for `fleetctl let-go` take to close their cards.
const PROBE_EXIT_TIME: Duration = Duration::from_secs(1);
/// How often leases are checked, and the spool and the status are brought up to date.
const TICK: Duration = Duration::from_millis(250);
/// The room in the queues from the link and from the watch. A sender that finds none waits.
const QUEUE_LENGTH: usize = 64;

/// How long an agent is meant to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// It runs as a service. It also watches the cards between runs, and keeps a spool and a
    /// status file.
    Daemon,
    /// It serves one command, and leaves nothing behind.
    OneCommand,
}

/// Why an agent stopped before it was told to.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// Its state folder cannot be used.
    #[error(transparent)]
    Spool(#[from] SpoolError),
    /// The coordinator turned it away for good, for this reason.
    #[error("{0}")]
    TurnedAway(String),
}

struct Agent {
    config: Config,
    lifetime: Lifetime,
    inventory: Inventory,
    /// The kernel's line on each card that it could not start or has lost, by PCI address.
    card_failures: HashMap<String, String>,
    tasks: Tasks,
    looks: Looks,
    outbox: Outbox,
    /// Only a daemon has one.
    spool: Option<Spool>,
    /// Only a daemon has one.
    status_file: Option<StatusFile>,
    watch: NodeWatch,
    /// The newest stream to the coordinator.
    stream: Option<mpsc::Sender<AgentMessage>>,
    last_heard: Instant,
    verdict: Option<NodeVerdict>,
    /// Since when it has been leaving the cards alone, as `fleetctl let-go` asks.
    let_go_since: Option<Instant>,
}

/// The queues that the main loop reads.
struct Inputs {
    task_updates: mpsc::UnboundedReceiver<Update>,
    watched: mpsc::Receiver<Observation>,
    port_listings: mpsc::Receiver<Vec<NetworkPort>>,
}

/// Serves the coordinator until `shutdown`, or until it is turned away for good. No load outlives
/// this call.
pub async fn serve(
    config: Config,
    dial: Dial,
    lifetime: Lifetime,
    shutdown: CancellationToken,
) -> Result<(), AgentError> {
    let start_id = format!("{:032x}", fastrand::u128(..));
    let (spool, outbox) = match lifetime {
        Lifetime::Daemon => {
            let (spool, left_over) = Spool::open(&config.state_dir)?;
            (Some(spool), Outbox::new(start_id, &left_over))
        }
        Lifetime::OneCommand => (None, Outbox::new(start_id, &[])),
    };
    let Some(inventory) = shutdown.run_until_cancelled(inventory::take(&config)).await else {
        return Ok(());
    };
    log_inventory(&inventory);

    let (mut agent, inputs) = Agent::start(config, lifetime, inventory, outbox, spool);
    let outcome = agent.run(dial, inputs, &shutdown).await;
    if let Some(spool) = agent.spool.take() {
        timeout(SHUTDOWN_DEADLINE, spool.close(&mut agent.outbox))
            .await
            .ok();
    }
    outcome
}

fn log_inventory(inventory: &Inventory) {
    let node = &inventory.node;
    match inventory.driver_problem() {
        Some(driver) if inventory.pci_cards.is_empty() => {
            tracing::info!("{node} has no GPU: {}", driver.problem);
        }
        Some(driver) => tracing::warn!(
            "the GPUs of {node} cannot be tested: {}. {}",
            driver.problem,
            driver.remedy
        ),
        None => tracing::info!("{node} has {}", text::count(inventory.gpus.len(), "GPU")),
    }
    if let Some(load) = &inventory.collapse {
        tracing::warn!("in run {}, {node} {}", load.run, load.account());
    }
}

/// The ending of a task that comes, or is running, while the agent leaves the cards alone.
fn has_let_go() -> Ending {
    Ending::new(Kind::Busy, "the agent has been told to let go of its cards")
        .with_remedy("`fleetctl let-go --resume` on the node ends that.")
}

impl Agent {
    /// Starts what runs beside the main loop: the watch, and a daemon's status file.
    fn start(
        config: Config,
        lifetime: Lifetime,
        inventory: Inventory,
        outbox: Outbox,
        spool: Option<Spool>,
    ) -> (Self, Inputs) {
        let (update_sender, task_updates) = mpsc::unbounded_channel();
        let (watch_sender, watched) = mpsc::channel(QUEUE_LENGTH);
        watch_sender.try_send(watch::boot(&inventory)).ok();
        let node_watch = NodeWatch::new(&config.timings, watch_sender);
        node_watch.follow_kernel_log(&config.kernel_log);

        let earlier_status = status::read(&config.status_file).unwrap_or_default();
        let mut agent = Self {
            tasks: Tasks::new(&config, &inventory.boot_id, update_sender),
            config,
            lifetime,
            inventory,
            card_failures: HashMap::new(),
            looks: Looks::default(),
            outbox,
            spool,
            status_file: None,
            watch: node_watch,
            stream: None,
            last_heard: Instant::now(),
            verdict: earlier_status.verdict,
            let_go_since: None,
        };
        let (listing_sender, port_listings) = mpsc::channel(1);
        if lifetime == Lifetime::Daemon {
            agent.start_daemon_duties();
            agent.watch.watch_ports(&agent.config, listing_sender);
        }
        let inputs = Inputs {
            task_updates,
            watched,
            port_listings,
        };
        (agent, inputs)
    }

    fn start_daemon_duties(&mut self) {
        self.watch.watch_cards(&self.inventory);
        self.status_file = Some(StatusFile::start(&self.config, self.status()));
        let lock_dir = &self.config.lock_dir;
        self.watch.follow_checks(lock_dir, &self.inventory);
        if let Err(error) = shared_lock::prepare_folder(lock_dir)
            && !self.inventory.gpus.is_empty()
        {
            tracing::warn!(
                "cannot write in {}, so no lock is shared with other agents of this node: {error}",
                lock_dir.display()
            );
        }
    }

    async fn run(
        &mut self,
        dial: Dial,
        mut inputs: Inputs,
        shutdown: &CancellationToken,
    ) -> Result<(), AgentError> {
        let (link_sender, mut link_events) = mpsc::channel(QUEUE_LENGTH);
        let mut link = tokio::spawn(link::stay_connected(dial, self.config.timings, link_sender));
        let mut ticks = interval(TICK);
        let mut stopping_since = None;
        let mut outcome = Ok(());
        while !stopping_since.is_some_and(|since| self.may_exit(since)) {
            tokio::select! {
                () = shutdown.cancelled(), if stopping_since.is_none() => {
                    stopping_since = Some(Instant::now());
                }
                refusal = &mut link, if outcome.is_ok() => {
                    let reason = refusal.unwrap_or_else(|error| error.to_string());
                    outcome = Err(AgentError::TurnedAway(reason));
                    stopping_since.get_or_insert_with(Instant::now);
                }
                Some(event) = link_events.recv() => self.on_link(event),
                Some(update) = inputs.task_updates.recv() => self.on_update(update),
                Some(observation) = inputs.watched.recv() => self.on_watched(&observation),
                Some(ports) = inputs.port_listings.recv() => self.on_ports_listed(ports),
                _ = ticks.tick() => self.on_tick(),
            }
            if stopping_since.is_some() {
                self.tasks.stop_all(&agent_stopped());
            }
            self.send_events();
        }
        link.abort();
        outcome
    }

    /// Whether an agent that began to stop then has handed in everything, or run out of time.
    fn may_exit(&self, stopping_since: Instant) -> bool {
        let is_done = self.tasks.is_empty() && self.outbox.is_empty();
        is_done || stopping_since.elapsed() >= SHUTDOWN_DEADLINE
    }

    fn send_events(&mut self) {
        let Some(stream) = &self.stream else {
            return;
        };
        self.outbox.pump(|event| match stream.try_reserve() {
            Ok(room) => {
                room.send(event());
                true
            }
            Err(_) => false,
        });
    }

    fn on_tick(&mut self) {
        let silence = self.last_heard.elapsed();
        let lease_ran_out = Ending::new(
            Kind::Unreachable,
            "the agent lost the coordinator, and stopped the load",
        );
        self.tasks.stop(&lease_ran_out, |task| {
            silence > Duration::from_millis(task.lease_ms)
        });
        if let Some(spool) = &self.spool {
            spool.catch_up(&mut self.outbox);
        }
        self.obey_let_go();
        if let Some(status_file) = &self.status_file {
            status_file.update(self.status());
        }
    }

    /// Closes the cards or opens them again, as `fleetctl let-go` has asked.
    fn obey_let_go(&mut self) {
        let status_file = self.status_file.as_ref();
        let is_asked = status_file.is_some_and(StatusFile::is_asked_to_let_go);
        if is_asked && self.let_go_since.is_none() {
            self.watch.let_go();
            self.let_go_since = Some(Instant::now());
            self.tasks.stop_all(&has_let_go());
        } else if !is_asked && self.let_go_since.is_some() {
            self.watch.watch_cards(&self.inventory);
            self.let_go_since = None;
        }
    }

    fn status(&self) -> AgentStatus {
        let has_stream = self
            .stream
            .as_ref()
            .is_some_and(|stream| !stream.is_closed());
        let probes_have_ended = self
            .let_go_since
            .is_some_and(|since| since.elapsed() > PROBE_EXIT_TIME);
        let state_dir = std::path::absolute(&self.config.state_dir).unwrap_or_default();
        AgentStatus {
            unix_ms: fleet_platform::unix_ms(),
            verdict: self.verdict.clone(),
            connected: has_stream && self.last_heard.elapsed() < self.config.timings.silence,
            has_let_go: probes_have_ended && self.tasks.is_empty(),
            state_dir: os_text::to_bytes(state_dir.as_os_str()),
        }
    }

    fn on_link(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Opened(stream) => {
                let hello = self.outbox.hello(self.inventory.clone(), self.tasks.ids());
                stream.try_send(hello).ok();
                self.stream = Some(stream);
            }
            LinkEvent::Received(message) => {
                self.last_heard = Instant::now();
                if let Some(order) = message.message {
                    self.obey(order);
                }
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Start(task) => self.start_task(&task),
            Order::StopTask(id) => {
                let cancelled = Ending::new(Kind::Cancelled, "the run was cancelled");
                self.tasks.stop(&cancelled, |task| task.id == id);
            }
            Order::Go(go) => self.tasks.steps.go(go),
            Order::EndMember(end) => self.tasks.steps.end(end),
            Order::Look(order) => self.start_look(order),
            Order::Acknowledged(sequence) => self.outbox.acknowledge(sequence),
            Order::Verdict(verdict) => self.verdict = Some(verdict),
            // The link renews the certificate by itself.
            Order::Renew(_) => {}
        }
    }

    fn start_task(&mut self, task: &Task) {
        let refusal = self.let_go_since.is_some().then(has_let_go);
        if let Err(ending) = self.tasks.start(task, refusal) {
            self.outbox.push(&observation(task, Fact::Ending(ending)));
        }
    }

    fn start_look(&mut self, order: LookOrder) {
        let cards = match self.let_go_since {
            Some(_) => Cards::LeaveAlone,
            None => Cards::Read,
        };
        if let Some(stream) = &self.stream {
            self.looks.start(order, &self.config, cards, stream);
        }
    }

    /// Takes in what the watch has seen outside any task.
    fn on_watched(&mut self, observation: &Observation) {
        if let Some(Fact::Clue(clue)) = &observation.fact {
            self.on_clue(clue);
        }
        if self.lifetime == Lifetime::Daemon {
            self.outbox.push(observation);
        }
    }

    /// Tells the coordinator of ports that have come since the inventory was taken.
    fn on_ports_listed(&mut self, mut listed: Vec<NetworkPort>) {
        let known = &mut self.inventory.network_ports;
        listed.retain(|port| known.iter().all(|known| known.name != port.name));
        listed.truncate(ids::MAX_PORTS.saturating_sub(known.len()));
        if !listed.is_empty() {
            known.extend(listed);
            let inventory = Fact::Inventory(self.inventory.clone());
            self.outbox.push(&watch::observed("", inventory));
        }
    }

    fn on_clue(&mut self, clue: &Clue) {
        if fleet_logs::says_card_is_unusable(clue) {
            self.card_failures
                .insert(clue.pci_address.clone(), clue.text.clone());
        }
        for task in self.tasks.concerned_by(clue) {
            self.outbox
                .push(&observation(task, Fact::Clue(clue.clone())));
        }
    }

    fn on_update(&mut self, update: Update) {
        let mut observation = match update {
            Update::Observed(observation) => observation,
            Update::Released(id) => return self.tasks.release(&id),
        };
        match &mut observation.fact {
            Some(Fact::Inventory(inventory)) => self.on_inventory(inventory),
            Some(Fact::Ending(ending)) if !observation.device.is_empty() => {
                self.on_ending(&observation.device, ending);
            }
            _ => {}
        }
        self.outbox.push(&observation);
    }

    /// Adds what the kernel has said of each card to a survey's inventory, and keeps that.
    fn on_inventory(&mut self, inventory: &mut Inventory) {
        for card in &mut inventory.pci_cards {
            let failure = self.card_failures.get(&card.address);
            card.failure = failure.cloned().unwrap_or_default();
        }
        self.inventory = inventory.clone();
    }

    /// Logs how a device's task ended. A card that is in use stops the node's other tests.
    fn on_ending(&mut self, device: &str, ending: &Ending) {
        if ending.detail.is_empty() {
            tracing::info!("{device}: test completed");
        } else {
            tracing::info!("{device}: {}", ending.detail);
        }
        if ending.kind() == Kind::Busy && device != ids::host(&self.config.node) {
            let node_in_use = Ending::new(
                Kind::Busy,
                "another card of its node came into use, so the test stopped",
            );
            self.tasks.stop(&node_in_use, |task| {
                task.stress().is_some_and(|stress| !stress.share_node)
            });
        }
    }
}
