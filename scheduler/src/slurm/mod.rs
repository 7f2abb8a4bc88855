//! Slurm, through its own commands.
//!
//! A mark is a drain. Slurm keeps one reason for each node, and a drain is fleetctl's if that
//! reason starts with fleetctl's prefix.

mod command;

use std::collections::BTreeSet;

use fleet_proto::{hostlist, text};

pub use self::command::command;
use crate::{Error, Mark, NodeState, Scheduler, View};

/// An argument holds 128 KiB, which this many of the longest names fit in.
const NODES_PER_COMMAND: usize = 400;
/// The starts of the states, other than a drain's, in which a node takes no jobs.
const CLOSED_STATES: [&str; 4] = ["down", "fail", "future", "inval"];
/// The starts of the states in which a node has a job.
const BUSY_STATES: [&str; 4] = ["alloc", "mix", "comp", "draining"];
/// What `sinfo` prints for a node with no reason.
const NO_REASON: [&str; 3] = ["none", "(null)", ""];
/// The states in which a job has its nodes: running, configuring, completing, suspended, stopped,
/// resizing, signalling and staging out.
const JOBS_WITH_NODES: &str = "--states=R,CF,CG,S,ST,RS,SI,SO";

/// The Slurm cluster that `sinfo`, `squeue` and `scontrol` reach from this machine.
pub struct Slurm;

fn reason_prefix(mark: Mark) -> &'static str {
    match mark {
        Mark::Hold => "fleetctl hold: ",
        Mark::Quarantine => "fleetctl quarantine: ",
    }
}

/// One line of `sinfo`.
struct NodeLine<'a> {
    name: &'a str,
    state: &'a str,
    reason: &'a str,
}

impl<'a> NodeLine<'a> {
    const FORMAT: &'static str = "--format=%N|%T|%E";

    fn parse(line: &'a str) -> Option<Self> {
        let (name, rest) = line.split_once('|')?;
        let (state, reason) = rest.split_once('|')?;
        Some(Self {
            name,
            state,
            reason,
        })
    }

    /// A state may have a suffix, such as the `*` of a node that does not respond.
    fn is_in(&self, states: &[&str]) -> bool {
        states.iter().any(|state| self.state.starts_with(state))
    }

    fn node_state(&self) -> NodeState {
        let is_drained = self.is_in(&["drain"]);
        let is_its_reason = |mark: &Mark| self.reason.starts_with(reason_prefix(*mark));
        let mut node = NodeState::default();
        if is_drained && let Some(mark) = Mark::ALL.into_iter().find(is_its_reason) {
            node.mark = Some(mark);
        } else if !NO_REASON.contains(&self.reason) {
            node.drained_by_other = Some(self.reason.into());
        } else if is_drained || self.is_in(&CLOSED_STATES) {
            node.drained_by_other = Some(self.state.into());
        }
        node
    }
}

impl Scheduler for Slurm {
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, Error> {
        let listing = command(
            "sinfo",
            &["--all", "--noheader", "--Node", NodeLine::FORMAT],
        )?;
        let lines: Vec<_> = listing.lines().filter_map(NodeLine::parse).collect();
        let mut view: View = lines
            .iter()
            .map(|line| (line.name.into(), line.node_state()))
            .collect();
        if jobs_on.is_empty() {
            return Ok(view);
        }

        add_jobs(&mut view)?;
        // With PrivateData, an account may see that a node is in use, and not by which job.
        for line in lines {
            if line.is_in(&BUSY_STATES)
                && let Some(node) = view.get_mut(line.name)
                && node.jobs.is_empty()
            {
                node.jobs.push("(hidden)".into());
            }
        }
        Ok(view)
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), Error> {
        let reason = text::printable(reason);
        let reason = mark.map(|mark| format!("Reason={}{reason}", reason_prefix(mark)));
        for some_nodes in nodes.chunks(NODES_PER_COMMAND) {
            let names = format!("NodeName={}", hostlist::fold(some_nodes));
            match &reason {
                Some(reason) => command("scontrol", &["update", &names, "State=DRAIN", reason])?,
                // RESUME would also bring back a node that has gone down meanwhile.
                None => command("scontrol", &["update", &names, "State=UNDRAIN"])?,
            };
        }
        Ok(())
    }
}

fn add_jobs(view: &mut View) -> Result<(), Error> {
    let listing = command(
        "squeue",
        &["--all", "--noheader", JOBS_WITH_NODES, "--format=%A|%N"],
    )?;
    for (job, nodes) in listing.lines().filter_map(|line| line.split_once('|')) {
        let names = hostlist::expand(nodes).map_err(|error| Error::Command {
            program: "squeue".into(),
            problem: error.to_string(),
        })?;
        for name in names {
            if let Some(node) = view.get_mut(&name) {
                node.jobs.push(job.into());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(line: &str) -> NodeState {
        NodeLine::parse(line).unwrap().node_state()
    }

    #[test]
    fn only_a_drain_with_its_own_prefix_is_its_own() {
        for line in ["n1|idle|none", "n1|mixed~|none"] {
            assert_eq!(node(line), NodeState::default(), "{line}");
        }

        let own = node("n1|drained*|fleetctl quarantine: gpu0");
        assert_eq!(own.mark, Some(Mark::Quarantine));
        assert_eq!(own.drained_by_other, None);

        for line in [
            "n1|drained|ask fleetctl hold: ",
            "n1|down*|fleetctl hold: x",
            "n1|down|none",
            "n1|reboot|Reboot ASAP",
        ] {
            assert_eq!(node(line).mark, None, "{line}");
            assert!(node(line).drained_by_other.is_some(), "{line}");
        }
    }

    #[test]
    fn a_reason_does_not_make_a_node_busy() {
        let is_busy = |line| NodeLine::parse(line).unwrap().is_in(&BUSY_STATES);
        assert!(is_busy("n1|completing|none"));
        assert!(!is_busy("n1|drained|compute errors"));
    }
}
