//! Finds the cards that are the job's. Where that is in doubt it takes none, since loading another
//! job's card is worse than leaving one's own untested.

use fleet_platform::hardware;
use fleet_proto::ending::Kind;
use fleet_proto::{Gpu, Inventory, text};

use super::slurm_numbers::{self, SlurmOrder};
use crate::inventory::{self, CUDA_VISIBLE_DEVICES};
use crate::{Config, card_numbers};

const SLURM_JOB_GPUS: &str = "SLURM_JOB_GPUS";

/// Why no card can be tested.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoCards {
    /// The job has none here.
    #[error("the job has no GPU on this node")]
    NoneGiven,
    /// The driver has this problem.
    #[error("{0}")]
    Driver(String),
    /// CUDA does not say which cards its variable means.
    #[error("CUDA finds no GPU for CUDA_VISIBLE_DEVICES, or does not start")]
    CudaShowsNone,
    /// Slurm has given the job a card that the driver does not list.
    #[error("Slurm gave the job GPU {0}, which the driver does not list")]
    NotListed(String),
    /// Slurm's numbers could mean other cards.
    #[error(
        "this node numbers its GPUs one way by PCI address and another way by /dev/nvidiaN, and \
         Slurm's numbers may follow either. Set FLEETCTL_SLURM_GPU_ORDER to pci if gres.conf has \
         AutoDetect=nvml, or to minor if it lists the files in order"
    )]
    OrderUnknown,
    /// The job has part of a card.
    #[error("the job has a MIG instance, and fleetctl tests only whole cards")]
    MigInstance,
    /// Slurm does not have just the driver's cards, of which there are this many.
    #[error(
        "`scontrol show node` does not list the driver's {0} GPUs as whole cards, so Slurm's numbers \
         may not be the driver's. If gres.conf leaves some out, set FLEETCTL_SLURM_GPU_ORDER to the N \
         of each /dev/nvidiaN that it lists, such as 1,2,3,4"
    )]
    CountDiffers(usize),
    /// Slurm did not say how many GPUs the node has, or some of them are MIG instances.
    #[error(
        "`scontrol show node` gave no count of whole GPUs, so Slurm's numbers for them are in \
         doubt. Unless the node uses MIG, set PATH in /etc/fleetctl/slurm.env, or list the cards \
         in FLEETCTL_SLURM_GPU_ORDER"
    )]
    CountUnknown,
    /// Slurm counts each MIG instance as a GPU, which shifts its numbers.
    #[error("Slurm's numbers may not be the driver's, because on gpu{0} {1}")]
    NumbersShifted(u32, String),
}

/// This node's inventory, with nothing in it to judge but the job's cards.
///
/// `slurms_count` gives the number of whole cards that Slurm has on the node. It is awaited only if
/// Slurm's numbers cannot be trusted without it.
pub async fn inventory_of_job(
    config: &Config,
    order: Option<&SlurmOrder>,
    slurms_count: impl Future<Output = Option<usize>>,
) -> Result<Inventory, NoCards> {
    let mut inventory = if goes_by_slurms_numbers() {
        by_slurms_numbers(config, order, slurms_count).await?
    } else {
        by_what_cuda_shows(config).await?
    };
    inventory.ports.clear();
    inventory.network_ports.clear();
    inventory.collapse = None;
    let gpus = &mut inventory.gpus;
    let pci_cards = &mut inventory.pci_cards;
    pci_cards.retain(|card| gpus.iter().any(|gpu| gpu.pci_address == card.address));
    // A card's task looks again whether it is busy, and its user may have left by then.
    for gpu in gpus {
        gpu.obstacle
            .take_if(|obstacle| obstacle.kind() == Kind::Busy);
    }
    Ok(inventory)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// A prolog runs outside the job's cgroup, and CUDA does not count the node's cards as Slurm does.
fn goes_by_slurms_numbers() -> bool {
    let context = variable("SLURM_SCRIPT_CONTEXT").unwrap_or_default();
    let has_only_slurms_list =
        variable(SLURM_JOB_GPUS).is_some() && variable(CUDA_VISIBLE_DEVICES).is_none();
    context.ends_with("_slurmd") || has_only_slurms_list
}

fn require_driver(inventory: &Inventory) -> Result<(), NoCards> {
    match inventory.driver_problem() {
        Some(driver) => Err(NoCards::Driver(format!(
            "{}. {}",
            driver.problem,
            driver.remedy.trim_end_matches('.')
        ))),
        None => Ok(()),
    }
}

async fn by_what_cuda_shows(config: &Config) -> Result<Inventory, NoCards> {
    let inventory = inventory::take(config).await;
    require_driver(&inventory)?;
    if variable(CUDA_VISIBLE_DEVICES).is_some() && inventory.restricted_by != CUDA_VISIBLE_DEVICES {
        return Err(NoCards::CudaShowsNone);
    }
    if inventory.gpus.is_empty() {
        return Err(NoCards::NoneGiven);
    }
    Ok(inventory)
}

async fn by_slurms_numbers(
    config: &Config,
    order: Option<&SlurmOrder>,
    slurms_count: impl Future<Output = Option<usize>>,
) -> Result<Inventory, NoCards> {
    let numbers = variable(SLURM_JOB_GPUS).unwrap_or_default();
    if numbers.is_empty() {
        return Err(NoCards::NoneGiven);
    }
    let mut inventory = inventory::take_of_all_cards(config).await;
    require_driver(&inventory)?;
    // A site can have Slurm give UUIDs here, which leave no doubt.
    let visible = variable(CUDA_VISIBLE_DEVICES).unwrap_or_default();
    if visible.split(',').any(|name| name.starts_with("MIG-")) {
        return Err(NoCards::MigInstance);
    }
    let indexes = if visible.split(',').all(|name| name.starts_with("GPU-")) {
        indexes_of_uuids(&visible, &inventory.gpus)?
    } else {
        require_whole_cards(&inventory.gpus)?;
        // A number is a place in gres.conf, which may leave a card out or list its MIG instances.
        // A MIG card that is in use shows only as busy.
        let cards = inventory.gpus.len();
        let is_any_busy = inventory.busy_card().is_some();
        let has_every_card = numbers.split(',').count() == cards && !is_any_busy;
        let is_listed = matches!(order, Some(SlurmOrder::Listed(_)));
        if !has_every_card && !is_listed {
            match slurms_count.await {
                Some(count) if count == cards => {}
                Some(_) => return Err(NoCards::CountDiffers(cards)),
                None => return Err(NoCards::CountUnknown),
            }
        }
        let on_the_bus = card_numbers::held_by_the_driver(&inventory.pci_cards);
        let minors = on_the_bus.iter().map(|card| hardware::device_minor(card));
        let minors: Option<Vec<u32>> = minors.collect();
        slurm_numbers::indexes(&numbers, &minors.unwrap_or_default(), order)?
    };
    let is_listed = |index: &&u32| inventory.gpus.iter().any(|gpu| gpu.index == **index);
    if let Some(index) = indexes.iter().find(|index| !is_listed(index)) {
        return Err(NoCards::NotListed(index.to_string()));
    }
    inventory.gpus.retain(|gpu| indexes.contains(&gpu.index));
    inventory.restricted_by = SLURM_JOB_GPUS.into();
    Ok(inventory)
}

fn indexes_of_uuids(list: &str, gpus: &[Gpu]) -> Result<Vec<u32>, NoCards> {
    let index_of = |uuid: &str| match gpus.iter().find(|gpu| gpu.uuid == uuid) {
        Some(gpu) => Ok(gpu.index),
        None => Err(NoCards::NotListed(text::shorten(uuid, 64))),
    };
    list.split(',').map(index_of).collect()
}

fn require_whole_cards(gpus: &[Gpu]) -> Result<(), NoCards> {
    for gpu in gpus {
        if let Some(obstacle) = &gpu.obstacle
            && obstacle.kind() == Kind::Setup
        {
            return Err(NoCards::NumbersShifted(gpu.index, obstacle.detail.clone()));
        }
    }
    Ok(())
}
