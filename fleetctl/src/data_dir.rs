//! The folder with the store. One coordinator uses it at a time, and leaves a note of who it is.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fleet_rpc::Address;

const LOCK_FILE: &str = "lock";
const EMBEDDED: &str = "embedded ";
const STANDING: &str = "standing ";

pub enum Holder {
    /// A burn-in, whose coordinator other commands may use.
    BurnIn(Address),
    Standing(Address),
    /// A brief command, or one that is still starting.
    Unknown,
}

pub struct DataDir {
    pub path: PathBuf,
    lock: File,
}

pub fn default_path(leaf: &str) -> Result<PathBuf> {
    let variable = |name| {
        std::env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let state =
        variable("XDG_STATE_HOME").or(variable("HOME").map(|home| home.join(".local/state")));
    Ok(state
        .context("HOME is not set, so there is no place for the store: pass --data-dir")?
        .join("fleetctl")
        .join(leaf))
}

/// It goes when it is dropped.
pub fn private_folder() -> Result<tempfile::TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    tempfile::Builder::new()
        .prefix("fleetctl-")
        .permissions(private)
        .tempdir()
        .context("cannot make a folder in TMPDIR")
}

impl DataDir {
    /// The lock ends with this process, however that ends.
    pub fn take(path: &Path) -> Result<Result<Self, Holder>> {
        let take = || -> std::io::Result<_> {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(path.join(LOCK_FILE))?;
            match lock.try_lock() {
                Ok(()) => lock.set_len(0).map(|()| {
                    Ok(Self {
                        path: path.into(),
                        lock,
                    })
                }),
                Err(TryLockError::WouldBlock) => Ok(Err(holder(&std::io::read_to_string(lock)?))),
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        take().with_context(|| {
            format!(
                "cannot use the data directory {} (choose another with --data-dir)",
                path.display()
            )
        })
    }

    pub fn announce(&self, holder: &Holder) -> Result<()> {
        self.lock.set_len(0)?;
        let note = match holder {
            Holder::BurnIn(address) => format!("{EMBEDDED}{address}"),
            Holder::Standing(address) => format!("{STANDING}{address}"),
            Holder::Unknown => String::new(),
        };
        (&self.lock)
            .write_all(note.as_bytes())
            .with_context(|| format!("cannot write in {}", self.path.display()))
    }
}

/// From the note alone, which may be stale. To take the lock could keep out a coordinator that is starting, and to
/// make its file as root would keep the service's account out for good.
pub fn last_holder(path: &Path) -> Result<Holder> {
    match std::fs::read_to_string(path.join(LOCK_FILE)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Holder::Unknown),
        note => note.map(|note| holder(&note)).with_context(|| {
            format!(
                "cannot read {}: run this as root, or as the coordinator's account",
                path.display()
            )
        }),
    }
}

pub fn is_held(path: &Path) -> bool {
    File::open(path.join(LOCK_FILE))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn holder(note: &str) -> Holder {
    let address = |prefix| note.strip_prefix(prefix)?.parse().ok();
    address(EMBEDDED)
        .map(Holder::BurnIn)
        .or(address(STANDING).map(Holder::Standing))
        .unwrap_or(Holder::Unknown)
}
