//! What a command learns of its own machine, with no agent running.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use fleet_logs::Signatures;
use fleet_platform::{process_tree, unix_ms};
use fleet_proto::ending::Kind;
use fleet_proto::ids::DeviceId;
use fleet_proto::observation::Fact;
use fleet_proto::{Gpu, Holders, Inventory, NodeHistory, Observation};
use tokio::sync::mpsc;
use tokio::time::{interval, timeout};

use crate::kernel_log::KernelLog;
use crate::watch::{NodeWatch, observed};
use crate::{Config, inventory};

const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// The driver logs a fault a moment after the job meets it.
const GRACE_PERIOD: Duration = Duration::from_millis(300);
/// This is months of a node's windows. At this many, the second quarter of them is dropped.
const MAX_OBSERVATIONS: usize = 200_000;
const QUEUE_LENGTH: usize = 64;

/// What this machine can tell by itself: the kernel's log, and the cards as they are now.
pub async fn look_back(config: &Config, signatures: &Signatures) -> NodeHistory {
    let mut inventory = inventory::take(config).await;
    let mut observations = Vec::new();
    if let Err(error) = read_kernel_log(config, signatures, &mut observations)
        && inventory.kernel_log_problem.is_empty()
    {
        inventory.kernel_log_problem =
            format!("{} cannot be read: {error}", config.kernel_log.display());
    }
    for gpu in &inventory.gpus {
        if let Some(obstacle) = &gpu.obstacle
            && matches!(obstacle.kind(), Kind::CardLost | Kind::NoTelemetry)
        {
            let device = inventory.gpu_id(gpu.index);
            observations.push(observed(&device, Fact::Ending(obstacle.clone())));
        }
    }
    history(inventory, observations)
}

/// Adds the clues of the whole log. Those from before an error are kept.
fn read_kernel_log(
    config: &Config,
    signatures: &Signatures,
    observations: &mut Vec<Observation>,
) -> io::Result<()> {
    let mut log = KernelLog::open(&config.kernel_log, signatures)?;
    while !log.caught_up() {
        for clue in log.new_clues()? {
            observations.push(observed("", Fact::Clue(clue)));
        }
    }
    Ok(())
}

fn history(inventory: Inventory, observations: Vec<Observation>) -> NodeHistory {
    NodeHistory {
        inventory: Some(inventory),
        online: true,
        last_seen_unix_ms: unix_ms(),
        observations,
    }
}

/// The watch over this machine while one job, a child of this process, runs.
pub struct Recording<'a> {
    inventory: Inventory,
    watch: NodeWatch,
    watched: mpsc::Receiver<Observation>,
    kernel_log: Option<KernelLog<'a>>,
    observations: Vec<Observation>,
    card_use: CardUse,
}

impl<'a> Recording<'a> {
    /// Takes the inventory and starts the watch. Call it before the job starts.
    pub async fn start(config: &Config, signatures: &'a Signatures) -> Self {
        let inventory = inventory::take(config).await;
        let (sender, watched) = mpsc::channel(QUEUE_LENGTH);
        let mut watch = NodeWatch::new(&config.timings, sender);
        watch.watch_cards(&inventory);
        Self {
            inventory,
            watch,
            watched,
            kernel_log: KernelLog::open_at_end(&config.kernel_log, signatures).ok(),
            observations: Vec::new(),
            card_use: CardUse::default(),
        }
    }

    /// Collects what the watch sees. It never returns, and is safe to cancel.
    pub async fn keep_up(&mut self) {
        let mut log_ticks = interval(LOG_INTERVAL);
        loop {
            tokio::select! {
                Some(observation) = self.watched.recv() => self.add(observation),
                _ = log_ticks.tick() => self.read_kernel_log(),
            }
        }
    }

    /// Gives what was seen, and the indexes of the cards that the job used. Those are empty where
    /// they are not known.
    pub async fn finish(mut self) -> (NodeHistory, Vec<u32>) {
        self.watch.close_windows();
        timeout(GRACE_PERIOD, self.keep_up()).await.ok();
        self.read_kernel_log();
        let cards = self.card_use.of_the_job(&self.inventory);
        (history(self.inventory, self.observations), cards)
    }

    fn read_kernel_log(&mut self) {
        let Some(log) = &mut self.kernel_log else {
            return;
        };
        for clue in log.new_clues().unwrap_or_default() {
            self.watch.close_windows();
            self.add(observed("", Fact::Clue(clue)));
        }
    }

    fn add(&mut self, observation: Observation) {
        if let Some(Fact::Holders(holders)) = &observation.fact {
            self.card_use.note(&observation.device, holders);
        }
        if self.observations.len() == MAX_OBSERVATIONS {
            self.observations
                .drain(MAX_OBSERVATIONS / 4..MAX_OBSERVATIONS / 2);
        }
        self.observations.push(observation);
    }
}

/// What the processes on each card say about which cards the job uses.
///
/// In a container NVML gives the host's process ids, which match no process here. Such a process
/// is called hidden, and may or may not be the job's.
#[derive(Default)]
struct CardUse {
    held_by_the_job: BTreeSet<DeviceId>,
    hidden_at_first: BTreeMap<DeviceId, usize>,
    gained_a_hidden_process: BTreeSet<DeviceId>,
}

impl CardUse {
    fn note(&mut self, device: &str, holders: &Holders) {
        let mut hidden = 0;
        for &process in holders.processes.keys() {
            match process_tree::is_descendant(process) {
                Some(true) => {
                    self.held_by_the_job.insert(device.into());
                }
                Some(false) => {}
                None => hidden += 1,
            }
        }
        let hidden_at_first = *self.hidden_at_first.entry(device.into()).or_insert(hidden);
        if hidden > hidden_at_first {
            self.gained_a_hidden_process.insert(device.into());
        }
    }

    /// The indexes of the job's cards, by the surest sign that points to any.
    fn of_the_job(&self, inventory: &Inventory) -> Vec<u32> {
        let cards_where = |is_used: &dyn Fn(&Gpu) -> bool| -> Vec<u32> {
            let used = inventory.gpus.iter().filter(|gpu| is_used(gpu));
            used.map(|gpu| gpu.index).collect()
        };
        let cards_among = |devices: &BTreeSet<DeviceId>| {
            cards_where(&|gpu| devices.contains(inventory.gpu_id(gpu.index).as_str()))
        };

        let held = cards_among(&self.held_by_the_job);
        if !held.is_empty() {
            return held;
        }
        let named = cards_where(&is_named_by_the_environment);
        if !named.is_empty() {
            return named;
        }
        if let [only] = &inventory.gpus[..] {
            return vec![only.index];
        }
        if self.gained_a_hidden_process.len() == 1 {
            return cards_among(&self.gained_a_hidden_process);
        }
        Vec::new()
    }
}

/// Whether `CUDA_VISIBLE_DEVICES` names this card beyond doubt.
fn is_named_by_the_environment(gpu: &Gpu) -> bool {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    // Without this setting, CUDA counts the cards in an order of its own.
    let counts_as_nvml = std::env::var("CUDA_DEVICE_ORDER").as_deref() == Ok("PCI_BUS_ID");
    visible.split(',').any(|name| {
        let is_start_of_uuid = name.len() > "GPU-".len() && gpu.uuid.starts_with(name);
        is_start_of_uuid || (counts_as_nvml && name == gpu.index.to_string())
    })
}
