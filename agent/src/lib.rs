//! The process on each node: it takes inventory, and supervises the workers that load the devices.
//!
//! Internal to fleetctl. It calls neither CUDA nor NVML itself, because a sick card hangs its
//! callers. Those calls are made by the children in [`child`], which the agent can abandon.
//!
//! To follow a task, read `main_loop`, which takes orders from the [`link`] and fills the
//! [`outbox`]; `tasks`, the table of what runs; `run_task`, one task from start to end; and then
//! `supervise`, `trial`, `traffic` or `far_end` for each kind of work. `guard` says when a load must stop.

pub mod before_job;
mod card_lock;
mod card_numbers;
pub mod child;
mod clue_budget;
mod far_end;
mod guard;
mod inventory;
mod jobs;
mod journal;
mod kernel_log;
pub mod link;
mod live;
mod local;
mod main_loop;
mod monitor;
pub mod outbox;
mod port_watch;
mod process;
mod pulse_barrier;
pub mod recorder;
mod run_task;
mod spool;
pub mod status;
mod steps;
mod supervise;
mod tasks;
mod traffic;
mod transcript;
mod trial;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use inventory::{take as take_inventory, try_cuda};
pub use jobs::{Jobs, JobsError};
pub use live::take_snapshot;
pub use local::{Recording, look_back};
pub use main_loop::{AgentError, Lifetime, serve};
pub use process::KERNEL_CACHE;
pub use spool::SpoolError;
pub use transcript::{Stream, Transcript};

/// An agent's settings.
#[derive(Clone)]
pub struct Config {
    /// The name that the node has in the fleet.
    pub node: String,
    /// The node's labels, by which runs can select it and failures can be grouped.
    pub labels: BTreeMap<String, String>,
    /// Where the host's `/sys` is mounted.
    pub sysfs: PathBuf,
    /// The kernel's log: `/dev/kmsg`, or a file that it is copied to.
    pub kernel_log: PathBuf,
    /// Whether users' jobs are run, and as whom.
    pub jobs: Jobs,
    /// The folder for what must outlast a restart of the node.
    pub state_dir: PathBuf,
    /// Where a daemon keeps its status, for commands on the node to read.
    pub status_file: PathBuf,
    /// The folder of the locks on the cards, which all agents of the node share.
    pub lock_dir: PathBuf,
    /// The TCP ports that a test of the network may listen on, if the site has set them.
    pub listen_ports: Option<fleet_proto::ListenRange>,
    /// How long the agent waits for the coordinator, for NVML and for its workers.
    pub timings: fleet_proto::Timings,
}
