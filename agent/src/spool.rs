//! The outbox's copy on disk. A thread of its own writes it, so that a slow disk never holds up a
//! lease.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fleet_platform::{create_private_folder, write_private};
use tokio::sync::{mpsc, oneshot};

use crate::outbox::{self, Outbox, SpoolWrite};

const SPOOL_FILE: &str = "spool";
const LOCK_FILE: &str = "lock";
/// How long after a failed write the next is tried.
const RETRY: Duration = Duration::from_secs(5);

/// Why a daemon cannot keep its spool in its state folder.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {cause}. Choose another with --state-dir", folder.display())]
pub struct SpoolError {
    folder: PathBuf,
    cause: io::Error,
}

/// The way to the thread that writes the spool.
pub(crate) struct Spool {
    writes: mpsc::Sender<SpoolWrite>,
    /// Set by the thread when a write has failed, and it is ready to try a whole one again.
    failed: Arc<AtomicBool>,
    thread_ended: oneshot::Receiver<()>,
    /// Keeps other agents out of the state folder.
    _lock: File,
}

impl Spool {
    /// Opens the spool in a state folder, and gives what earlier starts left in it.
    pub(crate) fn open(folder: &Path) -> Result<(Self, Vec<u8>), SpoolError> {
        Self::try_open(folder).map_err(|cause| SpoolError {
            folder: folder.into(),
            cause,
        })
    }

    fn try_open(folder: &Path) -> io::Result<(Self, Vec<u8>)> {
        create_private_folder(folder)?;
        let lock = File::create(folder.join(LOCK_FILE))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another agent is using it"),
            TryLockError::Error(error) => error,
        })?;
        let path = folder.join(SPOOL_FILE);
        let left_over = if path.exists() {
            fs::read(&path)?
        } else {
            Vec::new()
        };
        warn_of_damage(&path, &left_over);

        let (writes, queue) = mpsc::channel(1);
        let (end_sender, thread_ended) = oneshot::channel();
        let spool = Self {
            writes,
            failed: Arc::default(),
            thread_ended,
            _lock: lock,
        };
        let failed = spool.failed.clone();
        std::thread::Builder::new().spawn(move || {
            write_until_closed(&path, queue, &failed);
            end_sender.send(()).ok();
        })?;
        Ok((spool, left_over))
    }

    /// Hands the thread what the spool lacks. It does nothing while the disk is behind.
    pub(crate) fn catch_up(&self, outbox: &mut Outbox) {
        if self.failed.swap(false, Ordering::Relaxed) {
            outbox.spool_failed();
        }
        if let Ok(room) = self.writes.try_reserve()
            && let Some(write) = outbox.spool_write()
        {
            room.send(write);
        }
    }

    /// Brings the spool up to date, and waits until that is on disk.
    pub(crate) async fn close(self, outbox: &mut Outbox) {
        // Waits for room, so that the last write is not skipped.
        self.writes.reserve().await.ok();
        self.catch_up(outbox);
        drop(self.writes);
        self.thread_ended.await.ok();
    }
}

fn warn_of_damage(path: &Path, spool: &[u8]) {
    let lost = outbox::unreadable_bytes(spool);
    if lost > 0 {
        tracing::warn!(
            "the last {lost} of the {} bytes of {} are damaged, so any results in them that the \
             coordinator had not stored are lost. Unless the node crashed, check its disk",
            spool.len(),
            path.display()
        );
    }
}

fn write_until_closed(path: &Path, mut writes: mpsc::Receiver<SpoolWrite>, failed: &AtomicBool) {
    let mut is_broken = false;
    while let Some(write) = writes.blocking_recv() {
        let outcome = match write {
            // To append after a failed write would leave a gap.
            SpoolWrite::Append(_) if is_broken => continue,
            SpoolWrite::Append(bytes) => append(path, &bytes),
            SpoolWrite::Replace(bytes) => write_private(path, &bytes),
        };
        let Err(error) = outcome else {
            is_broken = false;
            continue;
        };
        if !is_broken {
            tracing::warn!(
                "cannot write {}: {error}. Until there is room, results wait in memory",
                path.display()
            );
        }
        is_broken = true;
        std::thread::sleep(RETRY);
        failed.store(true, Ordering::Relaxed);
    }
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    file.write_all(bytes)?;
    file.sync_data()
}
