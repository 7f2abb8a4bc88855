//! The outbox's copy on disk. A thread of its own writes it, so that a slow disk never holds up a lease.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fleet_platform::write_private;
use tokio::sync::{mpsc, oneshot};

use crate::outbox::{Outbox, SpoolWrite};

const RETRY: Duration = Duration::from_secs(5);

pub struct Spool {
    writes: mpsc::Sender<SpoolWrite>,
    failed: Arc<AtomicBool>,
    closed: oneshot::Receiver<()>,
    _lock: File,
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    file.write_all(bytes).and_then(|()| file.sync_data())
}

fn keep_writing(path: &Path, mut writes: mpsc::Receiver<SpoolWrite>, failed: &AtomicBool) {
    let mut broken = false;
    while let Some(write) = writes.blocking_recv() {
        let outcome = match write {
            // It would leave a gap.
            SpoolWrite::Append(_) if broken => continue,
            SpoolWrite::Append(bytes) => append(path, &bytes),
            SpoolWrite::Replace(bytes) => write_private(path, &bytes),
        };
        if let (Err(error), false) = (&outcome, broken) {
            tracing::warn!(
                "cannot write {}: {error}. Until there is room, results wait in memory",
                path.display()
            );
        }
        broken = outcome.is_err();
        if broken {
            std::thread::sleep(RETRY);
            failed.store(true, Ordering::Relaxed);
        }
    }
}

impl Spool {
    /// With what it holds.
    pub fn open(folder: &Path) -> Result<(Self, Vec<u8>), String> {
        let open = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)?;
            let lock = File::create(folder.join("lock"))?;
            lock.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => io::Error::other("another agent is using it"),
                TryLockError::Error(error) => error,
            })?;
            let path = folder.join("spool");
            let held = if path.exists() {
                fs::read(&path)?
            } else {
                Vec::new()
            };
            let (writes, queue) = mpsc::channel(1);
            let (closing, closed) = oneshot::channel();
            let spool = Self {
                writes,
                failed: Arc::default(),
                closed,
                _lock: lock,
            };
            let failed = spool.failed.clone();
            std::thread::Builder::new().spawn(move || {
                keep_writing(&path, queue, &failed);
                closing.send(())
            })?;
            io::Result::Ok((spool, held))
        };
        open().map_err(|error| {
            format!(
                "cannot use {}: {error}. Choose another with --state-dir",
                folder.display()
            )
        })
    }

    /// While the disk is behind, it does nothing.
    pub fn catch_up(&self, outbox: &mut Outbox) {
        if self.failed.swap(false, Ordering::Relaxed) {
            outbox.spool_failed();
        }
        if let Ok(room) = self.writes.try_reserve()
            && let Some(write) = outbox.spool_write()
        {
            room.send(write);
        }
    }

    pub async fn close(self, outbox: &mut Outbox) {
        self.writes.reserve().await.ok();
        self.catch_up(outbox);
        drop(self.writes);
        self.closed.await.ok();
    }
}
