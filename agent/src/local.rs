//! What a command learns of its own machine, with no agent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fleet_logs::Signatures;
use fleet_platform::unix_ms;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Inventory, NodeHistory, Observation};
use tokio::sync::mpsc;
use tokio::time::{interval, timeout};

use crate::kernel_log::KernelLog;
use crate::watch::{self, Watch, observed};
use crate::{Config, family, inventory};

const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// The driver logs a fault a moment after the job meets it.
const LAST_WORDS: Duration = Duration::from_millis(300);
/// Months of a box's windows. Past this, the second quarter of them is dropped.
const MOST_OBSERVATIONS: usize = 200_000;

/// What this machine can tell with no agent: the kernel's buffer, and the cards as they are now.
pub async fn look_back(config: &Config, signatures: &Signatures) -> NodeHistory {
    let mut inventory = inventory::take(config).await;
    let mut observations = Vec::new();
    let mut read = || -> std::io::Result<()> {
        let mut log = KernelLog::open(&config.kernel_log, signatures)?;
        while !log.caught_up() {
            observations.extend(
                log.look()?
                    .into_iter()
                    .map(|clue| observed("", Fact::Clue(clue))),
            );
        }
        Ok(())
    };
    if let (Err(error), true) = (read(), inventory.kernel_log_problem.is_empty()) {
        inventory.kernel_log_problem =
            format!("{} cannot be read: {error}", config.kernel_log.display());
    }
    for gpu in &inventory.gpus {
        let sick = gpu
            .obstacle
            .clone()
            .filter(|why| matches!(why.kind(), Kind::CardLost | Kind::NoTelemetry));
        observations
            .extend(sick.map(|why| observed(&inventory.gpu_id(gpu.index), Fact::Ending(why))));
    }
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
    watch: Watch,
    seen: mpsc::Receiver<Observation>,
    kernel_log: Option<KernelLog<'a>>,
    observations: Vec<Observation>,
    /// The cards that the job's own processes have held, and those that a process from beyond this container took up.
    held: BTreeSet<String>,
    taken_up: BTreeSet<String>,
    first_holders: BTreeMap<String, usize>,
}

impl<'a> Recording<'a> {
    pub async fn start(config: &Config, signatures: &'a Signatures) -> Self {
        let inventory = inventory::take(config).await;
        let (sender, seen) = mpsc::channel(64);
        let watch = watch::cards(config, &inventory, &sender);
        let kernel_log = KernelLog::open_at_end(&config.kernel_log, signatures).ok();
        let (observations, held, taken_up, first_holders) = Default::default();
        Self {
            inventory,
            watch,
            seen,
            kernel_log,
            observations,
            held,
            taken_up,
            first_holders,
        }
    }

    /// Never returns. Safe to cancel.
    pub async fn keep_up(&mut self) {
        let mut looks = interval(LOG_INTERVAL);
        loop {
            tokio::select! {
                Some(observation) = self.seen.recv() => self.add(observation),
                _ = looks.tick() => self.look(),
            }
        }
    }

    fn look(&mut self) {
        for clue in self
            .kernel_log
            .as_mut()
            .and_then(|log| log.look().ok())
            .unwrap_or_default()
        {
            self.watch.alarm.send_replace(());
            self.add(observed("", Fact::Clue(clue)));
        }
    }

    fn add(&mut self, observation: Observation) {
        if let Some(Fact::Holders(holders)) = &observation.fact {
            let kin: Vec<_> = holders
                .processes
                .keys()
                .map(|&pid| family::is_descendant(pid))
                .collect();
            let device = &observation.device;
            let strangers = kin.iter().filter(|it| it.is_none()).count();
            self.held
                .extend(kin.contains(&Some(true)).then(|| device.clone()));
            self.taken_up.extend(
                (strangers
                    > *self
                        .first_holders
                        .entry(device.clone())
                        .or_insert(strangers))
                .then(|| device.clone()),
            );
        }
        if self.observations.len() == MOST_OBSERVATIONS {
            self.observations
                .drain(MOST_OBSERVATIONS / 4..MOST_OBSERVATIONS / 2);
        }
        self.observations.push(observation);
    }

    /// With the indexes of the cards that the job used, or none where that is not known.
    pub async fn finish(mut self) -> (NodeHistory, Vec<u32>) {
        self.watch.alarm.send_replace(());
        timeout(LAST_WORDS, self.keep_up()).await.ok();
        self.look();
        let inventory = &self.inventory;
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        // Otherwise CUDA counts cards in an order of its own.
        let by_bus = std::env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID");
        let ways: [&dyn Fn(&fleet_proto::Gpu) -> bool; 4] = [
            &|gpu| self.held.contains(&inventory.gpu_id(gpu.index)),
            &|gpu| {
                visible.split(',').any(|it| {
                    (it.len() > 4 && gpu.uuid.starts_with(it))
                        || (by_bus && it == gpu.index.to_string())
                })
            },
            &|_| inventory.gpus.len() == 1,
            &|gpu| self.taken_up.len() == 1 && self.taken_up.contains(&inventory.gpu_id(gpu.index)),
        ];
        let mut guesses = ways.iter().map(|used| {
            inventory
                .gpus
                .iter()
                .filter(|gpu| used(gpu))
                .map(|gpu| gpu.index)
                .collect::<Vec<_>>()
        });
        let cards = guesses.find(|cards| !cards.is_empty()).unwrap_or_default();
        (
            NodeHistory {
                inventory: Some(self.inventory),
                online: true,
                last_seen_unix_ms: unix_ms(),
                observations: self.observations,
            },
            cards,
        )
    }
}
