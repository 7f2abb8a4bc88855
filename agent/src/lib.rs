//! The process on each node: it takes inventory, and supervises the workers that load the devices.
//! Internal to fleetctl. It calls neither CUDA nor NVML itself, because a sick card hangs its callers.

pub mod child;
mod guard;
mod inventory;
mod link;
mod outbox;
mod process;
mod recorder;
mod supervise;
mod tasks;

use std::collections::BTreeMap;
use std::path::PathBuf;

use fleet_proto::Address;

pub use tasks::run;

#[derive(Clone)]
pub struct Config {
    pub node: String,
    pub labels: BTreeMap<String, String>,
    pub coordinator: Address,
    /// Where the host's `/sys` is mounted.
    pub sysfs: PathBuf,
}
