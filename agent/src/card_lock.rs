//! A lock on each card, which all agents of a node share: the standing one, and those inside jobs' environments.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, Task, ids};
use rustix::fs::OFlags;

/// A child that has been forked holds a copy for a moment.
const TRIES: usize = 10;
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// Only a standing agent makes the folder, so that a passing one leaves nothing behind.
pub fn prepare(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?);
    }
    fs::create_dir_all(folder)
        .and_then(|()| fs::set_permissions(folder, fs::Permissions::from_mode(0o1777)))
}

/// Anyone may have made it. To lock a file, it is enough to read it.
fn open(folder: &Path, uuid: &str) -> io::Result<File> {
    let path = folder.join(uuid.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
    if let Ok(made) = File::create_new(&path) {
        made.set_permissions(fs::Permissions::from_mode(0o644))?;
    }
    File::options()
        .read(true)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32)
        .open(path)
}

/// The locks last as long as the files. With no folder there are none, and NVML alone shows who uses a card.
pub async fn take(folder: &Path, task: &Task) -> Result<Vec<File>, Ending> {
    let stressed = task.stress().into_iter().flat_map(|it| it.gpus());
    let cards: Vec<_> = stressed
        .chain(task.trial().into_iter().flat_map(|it| &it.gpus))
        .collect();
    let mut locks = Vec::new();
    for gpu in cards {
        let (Ok(file), mut tries) = (open(folder, &gpu.uuid), 1..TRIES) else {
            continue;
        };
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            if tries.next().is_none() {
                let busy = Ending::new(Kind::Busy, "another fleetctl on its node is using it");
                return Err(Ending {
                    device: ids::gpu(&task.node, gpu.index),
                    ..busy
                });
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
        locks.push(file);
    }
    Ok(locks)
}
