//! Decides what a run does next, from its spec and its results so far. It has no I/O and no clock.
//!
//! Every kind of run goes through [`next`], which gives steps: tasks that must run together.
//! [`rerun`] plans a whole new run from an earlier one.

pub mod before_job;
mod burn_in;
mod collectives;
pub mod flows;
pub mod gate;
mod links;
pub mod rerun;
mod retest;
mod step;
mod tasks;
mod trials;
mod when_idle;

use std::collections::BTreeSet;

use fleet_diagnosis::Evidence;
use fleet_proto::ids::NodeName;
use fleet_proto::run_spec::Kind;
use fleet_proto::{Inventory, Limit, RunSpec};

pub use self::step::Step;

const SECOND_MS: u64 = 1000;

/// Whether a node can be given work.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    /// Its agent is connected.
    Online,
    /// It has just lost its stream, and is worth waiting for.
    Expected,
    /// Someone else is using it, and the run is one that waits for that to end.
    Occupied,
    /// The run goes on without it.
    Gone,
}

/// A node that is under load outside this run.
pub struct LoadedNode<'a> {
    /// Its labels say which limits it counts towards.
    pub inventory: &'a Inventory,
    /// The most that its cards may draw.
    pub watts: u64,
}

/// What the planner needs to know of the world outside a run.
pub struct Surroundings<'a> {
    /// Tells whether the node of that name can be given work.
    pub presence: &'a dyn Fn(&str) -> Presence,
    /// The coordinator's own limits, which hold for all runs together.
    pub limits: &'a [Limit],
    /// The nodes that already count towards those limits.
    pub loaded_elsewhere: &'a [LoadedNode<'a>],
    /// How many nodes the stagger lets start now.
    pub starts: usize,
    /// The time since the run began.
    pub elapsed_ms: u64,
}

/// What a run is to do now. With no step to start or running, and nothing waiting, it is done.
#[derive(Default)]
pub struct Plan {
    /// The steps to start.
    pub steps: Vec<Step>,
    /// There is more to do, which waits for something other than a result.
    pub waiting: bool,
}

/// The next steps of a run.
///
/// `unsettled` spares the planner a look at every node each time. It begins as all of them. The
/// caller adds a node when one of its tasks ends, and this takes out those that need nothing.
pub fn next(
    spec: &RunSpec,
    evidence: &Evidence,
    unsettled: &mut BTreeSet<NodeName>,
    around: &Surroundings<'_>,
) -> Plan {
    match (&spec.kind, &spec.when_idle) {
        (Some(Kind::BurnIn(spec)), None) => burn_in::next(spec, evidence, unsettled, around),
        (Some(Kind::BurnIn(spec)), Some(patience)) => {
            when_idle::next(spec, patience, evidence, unsettled, around)
        }
        (Some(Kind::Reproduce(spec)), _) => trials::next(spec, evidence, around),
        (None, _) => Plan::default(),
    }
}

#[cfg(test)]
mod flow_tests;
#[cfg(test)]
mod mixed_faults;
#[cfg(test)]
mod tests;
