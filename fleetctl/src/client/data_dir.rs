//! The folder that holds a store. One coordinator uses it at a time: it locks a file there, and
//! writes its address into that file for other commands to read.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fleet_rpc::Address;

use crate::cli::Connection;
use crate::config::{folders, this_node};

const LOCK_FILE: &str = "lock";

// Other versions of fleetctl read the lock file too, so these two cannot change.
const RUN_PREFIX: &str = "embedded ";
const DAEMON_PREFIX: &str = "standing ";

/// The process that is using a data directory.
pub enum Holder {
    /// A command that has started a run. Other commands may use its coordinator meanwhile.
    Run(Address),
    /// `fleetctl coordinator`.
    Daemon(Address),
    /// A brief command, or one that is still starting.
    Unknown,
}

impl Holder {
    fn parse(text: &str) -> Self {
        let address_after = |prefix| text.strip_prefix(prefix)?.parse().ok();
        if let Some(address) = address_after(RUN_PREFIX) {
            Self::Run(address)
        } else if let Some(address) = address_after(DAEMON_PREFIX) {
            Self::Daemon(address)
        } else {
            Self::Unknown
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Run(address) => format!("{RUN_PREFIX}{address}"),
            Self::Daemon(address) => format!("{DAEMON_PREFIX}{address}"),
            Self::Unknown => String::new(),
        }
    }
}

/// The outcome of trying to lock a data directory.
pub enum Lock {
    /// This process has it now.
    Acquired(DataDir),
    /// Another process has it.
    HeldBy(Holder),
}

/// A data directory that this process has locked, until this is dropped or the process dies.
pub struct DataDir {
    /// The folder.
    pub path: PathBuf,
    lock_file: File,
}

impl DataDir {
    /// Makes the folder if it is missing, and locks it without waiting.
    pub fn try_lock(path: &Path) -> Result<Lock> {
        Self::open_and_lock(path).with_context(|| {
            format!(
                "cannot use the data directory {} (choose another with --data-dir)",
                path.display()
            )
        })
    }

    fn open_and_lock(path: &Path) -> io::Result<Lock> {
        fleet_platform::create_private_folder(path)?;
        let lock_file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path.join(LOCK_FILE))?;
        match lock_file.try_lock() {
            Ok(()) => {
                lock_file.set_len(0)?;
                let path = path.into();
                Ok(Lock::Acquired(Self { path, lock_file }))
            }
            Err(TryLockError::WouldBlock) => {
                let text = io::read_to_string(lock_file)?;
                Ok(Lock::HeldBy(Holder::parse(&text)))
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Tells other commands who holds the lock.
    pub fn announce(&self, holder: &Holder) -> Result<()> {
        self.lock_file.set_len(0)?;
        (&self.lock_file)
            .write_all(holder.text().as_bytes())
            .with_context(|| format!("cannot write in {}", self.path.display()))
    }
}

/// Who last announced itself in a data directory. That process may have ended since.
///
/// This only reads. Taking the lock could keep out a coordinator that is starting, and making the
/// lock file as root would keep the daemon's account out for good.
pub fn last_holder(path: &Path) -> Result<Holder> {
    match std::fs::read_to_string(path.join(LOCK_FILE)) {
        Ok(text) => Ok(Holder::parse(&text)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Holder::Unknown),
        Err(error) => Err(error).context(format!(
            "cannot read {}: run this as root, or as the coordinator's account",
            path.display()
        )),
    }
}

/// Whether some process holds the lock right now.
pub fn is_locked(path: &Path) -> bool {
    File::open(path.join(LOCK_FILE))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// The data directory of a command with no coordinator.
///
/// The default has the node's name in it: a cluster's nodes share homes, and cannot share a store.
pub(super) fn local_data_dir(connection: &Connection) -> Result<PathBuf> {
    match &connection.data_dir {
        Some(path) => Ok(path.clone()),
        None => folders::in_user_state(&format!("local/{}", this_node::name(None)?)),
    }
}
