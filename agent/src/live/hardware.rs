//! Reads the state of the node's cards, its network ports and its kernel's log.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::time::Duration;

use fleet_logs::Signatures;
use fleet_platform::{host, network_ports};
use fleet_proto::probe_answer::Answer;
use fleet_proto::{
    CardSnapshot, Clue, Ending, Gap, Gpu, Inventory, NetworkPort, NodeSnapshot, ending, gap, ids,
};
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Cards, blocking};
use crate::kernel_log::KernelLog;
use crate::{Config, inventory};

/// NVML gets less time than before a test, since a card that is in use needs no starting.
const NVML_DEADLINE: Duration = Duration::from_secs(15);
const CARDS_DEADLINE: Duration = Duration::from_secs(35);
const PORTS_DEADLINE: Duration = Duration::from_secs(5);
const KERNEL_LOG_DEADLINE: Duration = Duration::from_secs(10);
/// Of more clues in the kernel's log, the newest are kept.
const MOST_KERNEL_CLUES: usize = 500;

/// Fills in the snapshot's inventory and cards.
pub(super) async fn read_cards(config: &Config, cards: Cards, snapshot: &mut NodeSnapshot) {
    let outcome = match cards {
        Cards::Read => timeout(CARDS_DEADLINE, survey(config))
            .await
            .map_err(|_| "NVML did not answer in time"),
        Cards::LeaveAlone => Err("the agent has been told to let go of them"),
    };
    match outcome {
        Ok((inventory, cards)) => {
            snapshot.inventory = Some(inventory);
            snapshot.cards = cards;
        }
        Err(reason) => {
            snapshot.inventory = Some(Inventory {
                node: config.node.clone(),
                boot_id: host::boot_id(),
                ..Inventory::default()
            });
            snapshot.gaps.push(Gap::new(gap::Kind::CardsUnread, reason));
        }
    }
}

async fn survey(config: &Config) -> (Inventory, Vec<CardSnapshot>) {
    let mut config = config.clone();
    config.timings.nvml = config.timings.nvml.min(NVML_DEADLINE);
    let inventory = inventory::take(&config).await;
    let deadline = config.timings.nvml;
    let readings = inventory.gpus.iter().map(|gpu| read_card(gpu, deadline));
    let cards = join_all(readings).await;
    (inventory, cards)
}

async fn read_card(gpu: &Gpu, deadline: Duration) -> CardSnapshot {
    let mut card = CardSnapshot {
        index: gpu.index,
        ..CardSnapshot::default()
    };
    if let Some(obstacle) = &gpu.obstacle
        && let ending::Kind::CardLost | ending::Kind::NoTelemetry = obstacle.kind()
    {
        card.failure = Some(obstacle.clone());
        return card;
    }
    let reading = timeout(deadline, read_until_holders(gpu, &mut card)).await;
    let outcome = reading.unwrap_or_else(|_| {
        let detail = format!("NVML did not answer within {} s", deadline.as_secs());
        Err(Ending::new(ending::Kind::NoTelemetry, detail))
    });
    card.failure = outcome.err();
    card
}

/// The watch's probe starts with a reading, and then lists the card's holders.
async fn read_until_holders(gpu: &Gpu, card: &mut CardSnapshot) -> Result<(), Ending> {
    let mut probe = crate::watch::start_probe(gpu)?;
    while card.holders.is_none() {
        match probe.probe_answer().await {
            Some(Answer::Reading(reading)) => card.reading = Some(reading),
            Some(Answer::Holders(holders)) => card.holders = Some(holders),
            Some(Answer::Ending(ending)) => return Err(ending),
            _ => return Err(probe.post_mortem("NVML probe").await),
        }
    }
    Ok(())
}

/// A sick adapter's counters may never be read.
pub(super) async fn list_ports(config: &Config) -> Vec<NetworkPort> {
    let sysfs = config.sysfs.clone();
    let listing = blocking::within(PORTS_DEADLINE, move || network_ports::list(&sysfs));
    let mut ports = listing.await.unwrap_or_default();
    ports.truncate(ids::MAX_PORTS);
    ports
}

/// The ports as they are now, with how far their counters have risen.
pub(super) async fn ports_since(config: &Config, before: &[NetworkPort]) -> Vec<NetworkPort> {
    let mut ports = list_ports(config).await;
    for port in &mut ports {
        let earlier = before.iter().find(|earlier| earlier.name == port.name);
        let counters = port.counters.zip(earlier.and_then(|port| port.counters));
        port.counters = counters.map(|(now, then)| now.since(then));
    }
    ports
}

/// Fills in the snapshot's clues, or its inventory's word on why there are none.
pub(super) async fn read_kernel_log(config: &Config, snapshot: &mut NodeSnapshot) {
    let path = config.kernel_log.clone();
    let reading = blocking::within(KERNEL_LOG_DEADLINE, move || newest_clues(&path));
    match reading.await.unwrap_or(Err(io::ErrorKind::TimedOut.into())) {
        Ok(clues) => snapshot.kernel_clues = clues,
        Err(error) => {
            let inventory = snapshot.inventory.get_or_insert_default();
            inventory.kernel_log_problem = crate::kernel_log::explain(&config.kernel_log, &error);
        }
    }
}

fn newest_clues(path: &Path) -> io::Result<Vec<Clue>> {
    let signatures = Signatures::new(Vec::new()).map_err(io::Error::other)?;
    let mut log = KernelLog::open(path, &signatures)?;
    let mut clues = VecDeque::new();
    while !log.caught_up() {
        clues.extend(log.new_clues()?);
        clues.drain(..clues.len().saturating_sub(MOST_KERNEL_CLUES));
    }
    Ok(clues.into())
}
