//! Slurm's nodes, as `sinfo` lists them.

use crate::{Error, Mark, NodeState};

use super::command;

/// The starts of the states, other than a drain's, in which a node takes no jobs.
const CLOSED_STATES: [&str; 4] = ["down", "fail", "future", "inval"];
/// The starts of the states in which a node has a job.
const BUSY_STATES: [&str; 4] = ["alloc", "mix", "comp", "draining"];
/// The starts of the states of an open node with no job. A planned one is kept for a later job.
const IDLE_STATES: [&str; 2] = ["idle", "plan"];
/// The suffixes of a node that power saving will switch off, is switching off, or has.
const POWER_SAVING_SUFFIXES: [char; 3] = ['!', '%', '~'];
/// What `sinfo` prints for a node with no reason.
const NO_REASON: [&str; 3] = ["none", "(null)", ""];
/// When a node that has a reason goes down, newer versions of Slurm add their own after this.
const BEFORE_ADDED_REASON: &str = " : ";
/// `ReturnToService=1` brings a node back only if its reason is exactly this.
const NOT_RESPONDING: &str = "Not responding";

/// What the reason of a drain of fleetctl's starts with.
pub(super) fn reason_prefix(mark: Mark) -> &'static str {
    match mark {
        Mark::Hold => "fleetctl hold: ",
        Mark::Quarantine => "fleetctl quarantine: ",
    }
}

/// One node in one of its partitions.
pub(super) struct NodeLine {
    pub name: String,
    pub partition: String,
    state: String,
    reason: String,
}

impl NodeLine {
    /// Lists every node.
    pub fn all() -> Result<Vec<Self>, Error> {
        Self::list(&[])
    }

    /// Lists the nodes that are down. One that is drained as well only shows as drained otherwise.
    pub fn down() -> Result<Vec<Self>, Error> {
        Self::list(&["--states=down"])
    }

    fn list(filter: &[&str]) -> Result<Vec<Self>, Error> {
        let options = ["--all", "--noheader", "--Node", "--format=%N|%R|%T|%E"];
        let listing = command("sinfo", &[&options, filter].concat())?;
        Ok(listing.lines().filter_map(Self::parse).collect())
    }

    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(4, '|');
        Some(Self {
            name: fields.next()?.into(),
            partition: fields.next()?.into(),
            state: fields.next()?.into(),
            reason: fields.next()?.into(),
        })
    }

    /// A state may have a suffix, such as the `*` of a node that does not respond.
    fn is_in(&self, states: &[&str]) -> bool {
        states.iter().any(|state| self.state.starts_with(state))
    }

    pub fn has_job(&self) -> bool {
        self.is_in(&BUSY_STATES)
    }

    /// Whether it is open to jobs, and has none.
    pub fn is_idle(&self) -> bool {
        self.is_in(&IDLE_STATES)
    }

    /// Whether it has a job, and room for more.
    pub fn is_partly_free(&self) -> bool {
        self.is_in(&["mix"])
    }

    /// Our reason is ours for as long as the node stays closed, be it drained or down.
    pub fn mark(&self) -> Option<Mark> {
        if !self.is_in(&["drain", "down", "inval"]) {
            return None;
        }
        let is_its_reason = |mark: &Mark| self.reason.starts_with(reason_prefix(*mark));
        Mark::ALL.into_iter().find(is_its_reason)
    }

    /// The reason that a node which went down under our drain would have had without it.
    pub fn slurms_own_reason(&self) -> Option<&str> {
        match self.reason.split_once(BEFORE_ADDED_REASON) {
            Some((_, added)) => Some(added),
            None => self.state.ends_with('*').then_some(NOT_RESPONDING),
        }
    }

    pub fn node_state(&self) -> NodeState {
        let mut node = NodeState {
            mark: self.mark(),
            is_powering_down: self.state.ends_with(POWER_SAVING_SUFFIXES),
            ..NodeState::default()
        };
        if node.mark.is_some() {
            return node;
        }
        if !NO_REASON.contains(&self.reason.as_str()) {
            node.drained_by_other = Some(self.reason.clone());
        } else if self.is_in(&["drain"]) || self.is_in(&CLOSED_STATES) {
            node.drained_by_other = Some(self.state.clone());
        }
        node
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(state_and_reason: &str) -> NodeLine {
        NodeLine::parse(&format!("n1|gpu|{state_and_reason}")).unwrap()
    }

    #[test]
    fn only_a_closed_node_with_its_own_prefix_is_its_own() {
        assert_eq!(line("idle|none").node_state(), NodeState::default());

        for text in [
            "drained*|fleetctl quarantine: gpu0",
            "down|fleetctl quarantine: gpu0 : Not responding",
        ] {
            let own = line(text).node_state();
            assert_eq!(own.mark, Some(Mark::Quarantine), "{text}");
            assert_eq!(own.drained_by_other, None, "{text}");
        }

        for text in [
            "drained|ask fleetctl hold: ",
            "idle|fleetctl hold: x",
            "down|none",
            "reboot|Reboot ASAP",
            "drained|a|b",
        ] {
            let theirs = line(text).node_state();
            assert_eq!(theirs.mark, None, "{text}");
            assert!(theirs.drained_by_other.is_some(), "{text}");
        }
    }

    #[test]
    fn slurms_own_reason_is_read_or_else_told_by_the_state() {
        let added = line("drained|fleetctl hold: under test : Low RealMemory");
        assert_eq!(added.slurms_own_reason(), Some("Low RealMemory"));
        let silent = line("drained*|fleetctl hold: under test");
        assert_eq!(silent.slurms_own_reason(), Some(NOT_RESPONDING));
        let rebooted = line("drained|fleetctl hold: under test");
        assert_eq!(rebooted.slurms_own_reason(), None);
    }

    #[test]
    fn a_reason_does_not_make_a_node_busy() {
        assert!(line("completing|none").has_job());
        assert!(!line("drained|compute errors").has_job());
    }

    #[test]
    fn power_saving_is_seen_with_or_without_a_drain() {
        let is_powering_down = |text| line(text).node_state().is_powering_down;
        assert!(is_powering_down("drained%|fleetctl hold: under test"));
        assert!(is_powering_down("idle~|none"));
        assert!(!is_powering_down("idle*|none"));
    }
}
