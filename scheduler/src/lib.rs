//! Keeps a scheduler's jobs off the nodes that are under test, and off those that have failed. Internal to fleetctl.
//! Every call blocks, and has a deadline.

#[cfg(test)]
mod fixture;
pub mod holding;
mod kubernetes;
pub mod quarantine;
pub mod slurm;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use kubernetes::Kubernetes;

const DEADLINE: Duration = Duration::from_secs(20);

/// A drain or a taint of fleetctl's own. The scheduler keeps it, so it outlasts a restart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Hold,
    Quarantine,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    pub mark: Option<Mark>,
    /// The reason of someone else's drain, which a mark would overwrite.
    pub drained_by_other: Option<String>,
    pub jobs: Vec<String>,
}

pub type View = BTreeMap<String, NodeState>;

pub trait Scheduler: Send + Sync {
    /// Every node, with the jobs of at least those that are named.
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, String>;

    /// Replaces fleetctl's mark. It is only for nodes that no one else has drained.
    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), String>;
}
