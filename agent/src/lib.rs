//! The process on each node: it takes inventory, and supervises the workers that load the devices.
//! Internal to fleetctl. It calls neither CUDA nor NVML itself, because a sick card hangs its callers.

mod card_lock;
mod carry_out;
pub mod child;
mod family;
mod guard;
mod inventory;
mod jobs;
mod journal;
mod kernel_log;
pub mod link;
mod local;
pub mod outbox;
mod process;
mod recorder;
mod rendezvous;
mod spool;
pub mod status;
mod supervise;
mod sysfs;
mod tasks;
mod transcript;
mod trial;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use inventory::{cuda_problem, take as take_inventory, try_cuda};
pub use jobs::{Jobs, own_user_name};
pub use local::{Recording, look_back};
pub use process::KERNEL_CACHE;
pub use tasks::{Lifetime, run};
pub use transcript::{Stream, Transcript};

#[derive(Clone)]
pub struct Config {
    pub node: String,
    pub labels: BTreeMap<String, String>,

    /// Where the host's `/sys` is mounted.
    pub sysfs: PathBuf,
    /// `/dev/kmsg`, or a file that it is copied to.
    pub kernel_log: PathBuf,
    pub jobs: Jobs,
    /// For what must outlast a restart of the node.
    pub state_dir: PathBuf,
    /// A standing agent's.
    pub status_file: PathBuf,
    pub lock_dir: PathBuf,
    pub timings: fleet_proto::Timings,
}
