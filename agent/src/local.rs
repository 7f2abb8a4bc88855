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
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, timeout_at};

use crate::kernel_log::KernelLog;
use crate::watch::{NodeWatch, observed};
use crate::{Config, inventory};

/// A crash of the machine loses at most this much of the kernel's log, and of the cards' readings.
const LOG_INTERVAL: Duration = Duration::from_secs(1);
const WINDOW: Duration = Duration::from_secs(30);
/// The driver logs a fault a moment after the job meets it.
const GRACE_PERIOD: Duration = Duration::from_millis(300);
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
    log_ticks: Interval,
    window_ticks: Interval,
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
            log_ticks: ticks(LOG_INTERVAL),
            window_ticks: ticks(WINDOW),
            card_use: CardUse::default(),
        }
    }

    /// The machine as it was at the start.
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// The indexes of the cards that the job has used so far. It is empty where they are not known.
    pub fn cards(&self) -> Vec<u32> {
        self.card_use.of_the_job(&self.inventory)
    }

    /// Waits for what the watch sees next, which may be nothing. It is safe to cancel.
    pub async fn next(&mut self) -> Vec<Observation> {
        tokio::select! {
            Some(observation) = self.watched.recv() => {
                if let Some(Fact::Holders(holders)) = &observation.fact {
                    self.card_use.note(&observation.device, holders);
                }
                vec![observation]
            }
            _ = self.log_ticks.tick() => self.read_kernel_log(),
            _ = self.window_ticks.tick() => {
                self.watch.close_windows();
                Vec::new()
            }
        }
    }

    /// Gives what has been seen up to now, once the job has ended.
    pub async fn last(&mut self) -> Vec<Observation> {
        self.watch.close_windows();
        let deadline = Instant::now() + GRACE_PERIOD;
        let mut observations = Vec::new();
        while let Ok(more) = timeout_at(deadline, self.next()).await {
            observations.extend(more);
        }
        observations.extend(self.read_kernel_log());
        observations
    }

    fn read_kernel_log(&mut self) -> Vec<Observation> {
        let clues = self.kernel_log.as_mut().map(KernelLog::new_clues);
        let clues = clues.and_then(Result::ok).unwrap_or_default();
        if !clues.is_empty() {
            self.watch.close_windows();
        }
        let facts = clues.into_iter().map(Fact::Clue);
        facts.map(|fact| observed("", fact)).collect()
    }
}

/// Ticks that do not catch up after this process has been suspended.
fn ticks(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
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
        let named = cards_where(&|gpu| is_named_by_the_environment(gpu, inventory));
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
fn is_named_by_the_environment(gpu: &Gpu, inventory: &Inventory) -> bool {
    let is_filtered = inventory.restricted_by == inventory::CUDA_VISIBLE_DEVICES;
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    // Without this setting, CUDA counts the cards in an order of its own.
    let counts_as_nvml = std::env::var("CUDA_DEVICE_ORDER").as_deref() == Ok("PCI_BUS_ID");
    visible.split(',').any(|name| {
        let is_start_of_uuid = name.len() > "GPU-".len() && gpu.uuid.starts_with(name);
        // Where cards are hidden CUDA's numbers are not ours, but it has chosen the inventory's cards.
        let is_its_number = name
            .parse()
            .is_ok_and(|number: u32| is_filtered || number == gpu.index);
        is_start_of_uuid || (counts_as_nvml && is_its_number)
    })
}
