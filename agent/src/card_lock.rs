//! A lock on each card, which all agents of a node share: the daemon, and the agents that run
//! inside jobs' environments.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fleet_platform::shared_lock;
use fleet_proto::ending::Kind;
use fleet_proto::task::Work;
use fleet_proto::{Ending, Gpu, Task, ids};

use crate::far_end;

/// A child that has just been forked holds a copy of a lock for a moment, so one try is too few.
const TRIES: usize = 10;
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// The locks on a task's cards, which last until this is dropped.
#[derive(Default)]
pub(crate) struct CardLocks {
    files: Vec<File>,
}

/// Locks the cards that a task holds. Only a daemon makes the folder, so that a temporary agent
/// leaves nothing behind. With no folder there are no locks, and NVML alone shows who uses a card.
pub(crate) async fn take(folder: &Path, task: &Task) -> Result<CardLocks, Ending> {
    let mut locks = CardLocks::default();
    for gpu in cards_held_by(task) {
        let Ok(file) = shared_lock::open(&path_of(folder, gpu)) else {
            continue;
        };
        if is_locked_by_another(&file).await {
            return Err(Ending {
                device: ids::gpu(&task.node, gpu.index),
                ..Ending::new(Kind::Busy, "another fleetctl on its node is using it")
            });
        }
        locks.files.push(file);
    }
    Ok(locks)
}

/// The file that is locked for a card.
pub(crate) fn path_of(folder: &Path, gpu: &Gpu) -> PathBuf {
    let is_unsafe_in_a_name = |letter: char| !letter.is_ascii_alphanumeric();
    folder.join(gpu.uuid.replace(is_unsafe_in_a_name, "-"))
}

/// Waits until each of these cards has been seen unlocked, which may take for ever.
pub(crate) async fn wait_until_free(folder: &Path, gpus: &[Gpu]) {
    for gpu in gpus {
        if let Ok(file) = shared_lock::open(&path_of(folder, gpu)) {
            while is_locked_by_another(&file).await {}
        }
    }
}

fn cards_held_by(task: &Task) -> Vec<&Gpu> {
    match &task.work {
        Some(Work::Stress(stress)) => {
            let far_card = far_end::held_with_the_worker(task);
            stress.gpu.iter().chain(far_card).collect()
        }
        Some(Work::Trial(trial)) => trial.gpus.iter().collect(),
        Some(Work::WatchFarEnd(watch)) => watch.gpu.iter().collect(),
        Some(Work::Traffic(traffic)) => traffic.gpus.iter().collect(),
        Some(Work::Survey(_)) | None => Vec::new(),
    }
}

/// Tries to lock the file. A file system that has no locks does not count as another's lock.
async fn is_locked_by_another(file: &File) -> bool {
    for attempt in 1..=TRIES {
        if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return false;
        }
        if attempt < TRIES {
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }
    true
}
