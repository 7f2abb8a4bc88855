//! Keeps a scheduler's jobs off the nodes that are under test, and off those that have failed.
//! Internal to fleetctl.
//!
//! [`Scheduler`] is all that fleetctl asks of Slurm or Kubernetes. [`holding`] and [`quarantine`]
//! decide which nodes to mark. Every call blocks, and has a deadline.

#[cfg(test)]
mod fixture;
pub mod holding;
mod kubernetes;
pub mod occupancy;
pub mod quarantine;
pub mod slurm;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

pub use kubernetes::Kubernetes;

/// How long one command, or one request to an API, may take.
const DEADLINE: Duration = Duration::from_secs(20);

/// Why a scheduler could not be read or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of Slurm's commands could not be run, failed, or printed what cannot be read.
    #[error("{program}: {problem}")]
    Command {
        /// The command's name.
        program: String,
        /// What it said, or what went wrong with it.
        problem: String,
    },
    /// The scheduler is restarting, overloaded or out of reach.
    #[error("{program}: {problem}")]
    Unavailable {
        /// Slurm's command, or the Kubernetes API.
        program: String,
        /// What it said, or what went wrong with it.
        problem: String,
    },
    /// A variable that every pod has is missing.
    #[error("{0} is not set, so this does not seem to be a Kubernetes pod")]
    NotInPod(&'static str),
    /// A file of the Kubernetes service account cannot be read.
    #[error("cannot read the service account's {}: {problem}", path.display())]
    ServiceAccount {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        problem: io::Error,
    },
    /// The Kubernetes API refused a request, or gave an answer that cannot be read.
    #[error("the Kubernetes API: {0}")]
    Api(String),
    /// Someone else changed the named Kubernetes object during every try to change it.
    #[error("the {0} keeps changing")]
    Conflict(String),
}

impl Error {
    /// Whether the same call may well succeed later, with nobody changing a setting.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable { .. } | Self::Conflict(_))
    }
}

/// A drain or a taint of fleetctl's own. The scheduler keeps it, so it outlasts a restart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// The node is under test.
    Hold,
    /// The node has failed, and stays out until it passes.
    Quarantine,
}

impl Mark {
    /// Should a node have both, the first counts.
    const ALL: [Self; 2] = [Self::Quarantine, Self::Hold];
}

/// What a scheduler says of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    /// The mark that fleetctl has put on it, if any.
    pub mark: Option<Mark>,
    /// The reason of someone else's drain or cordon.
    pub drained_by_other: Option<String>,
    /// That drain is a cordon of Kubernetes. A mark can stand beside one, whereas it would
    /// overwrite a drain of Slurm's.
    pub is_cordoned: bool,
    /// The ids of Slurm's jobs on it, or the names of its pods that have GPUs.
    pub jobs: Vec<String>,
    /// Slurm has switched it off to save power, or is about to. A mark does not prevent that.
    pub is_powering_down: bool,
}

impl NodeState {
    /// The reason of someone else's drain, if that drain leaves no room for a mark.
    fn drain_in_the_way(&self) -> Option<&str> {
        if self.is_cordoned {
            return None;
        }
        self.drained_by_other.as_deref()
    }
}

/// A scheduler's nodes, by name.
pub type View = BTreeMap<String, NodeState>;

/// A scheduler that can be told to keep new jobs off a node.
pub trait Scheduler: Send + Sync {
    /// Lists every node, with the jobs of at least those that are named.
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, Error>;

    /// Those of the named nodes on which a job that is waiting could run, were they not held.
    ///
    /// It may name too many, since a test that gives way is only put off.
    fn wanted(&self, nodes: &BTreeSet<String>) -> Result<BTreeSet<String>, Error>;

    /// Replaces fleetctl's mark on nodes, or with `None` takes it off.
    ///
    /// Under Slurm, it is only for nodes that no one else has drained. With no nodes, it does
    /// nothing.
    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), Error>;
}
