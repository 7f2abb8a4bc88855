//! Slurm, through its own commands.
//!
//! A mark is a drain. Slurm keeps one reason for each node, and a drain is fleetctl's if that
//! reason starts with fleetctl's prefix.

mod command;
mod demand;
mod nodes;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use fleet_proto::{hostlist, text};

pub use self::command::command;
use self::demand::{Demand, PendingJob};
use self::nodes::{NodeLine, reason_prefix};
use crate::{Error, Mark, Scheduler, View};

/// An argument holds 128 KiB, which this many of the longest names fit in.
const NODES_PER_COMMAND: usize = 400;
/// The states in which a job has its nodes: running, configuring, completing, suspended, stopped,
/// resizing, signalling and staging out.
const JOBS_WITH_NODES: &str = "--states=R,CF,CG,S,ST,RS,SI,SO";
/// The reason that a node is left with if it went down while held, and Slurm gave none.
const WENT_DOWN: &str = "Went down while fleetctl was testing it";

/// The Slurm cluster that `sinfo`, `squeue` and `scontrol` reach from this machine.
#[derive(Default)]
pub struct Slurm {
    demand: Mutex<Demand>,
}

impl Scheduler for Slurm {
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, Error> {
        let lines = NodeLine::all()?;
        let mut view: View = lines
            .iter()
            .map(|line| (line.name.clone(), line.node_state()))
            .collect();
        if jobs_on.is_empty() {
            return Ok(view);
        }

        add_jobs(&mut view)?;
        // With PrivateData, an account may see that a node is in use, and not by which job.
        for line in lines {
            if line.has_job()
                && let Some(node) = view.get_mut(&line.name)
                && node.jobs.is_empty()
            {
                node.jobs.push("(hidden)".into());
            }
        }
        Ok(view)
    }

    fn wanted(&self, nodes: &BTreeSet<String>) -> Result<BTreeSet<String>, Error> {
        let jobs = PendingJob::all()?;
        // The list of nodes costs a call, and says nothing while no job waits.
        let lines = if jobs.is_empty() {
            Vec::new()
        } else {
            NodeLine::all()?
        };
        let mut demand = self.demand.lock().unwrap_or_else(PoisonError::into_inner);
        let mut wanted = demand.update(&lines, &jobs, Instant::now());
        wanted.retain(|name| nodes.contains(name));
        Ok(wanted)
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), Error> {
        let Some(mark) = mark else {
            return release(nodes);
        };
        let reason = format!("Reason={}{}", reason_prefix(mark), text::printable(reason));
        update(nodes, &["State=DRAIN", &reason])
    }
}

fn update(nodes: &[String], settings: &[&str]) -> Result<(), Error> {
    for some_nodes in nodes.chunks(NODES_PER_COMMAND) {
        let names = format!("NodeName={}", hostlist::fold(some_nodes));
        command("scontrol", &[&["update", &names], settings].concat())?;
    }
    Ok(())
}

/// Takes our drain off the nodes. That alone does not bring back a node that is down as well.
fn release(nodes: &[String]) -> Result<(), Error> {
    if nodes.is_empty() {
        return Ok(());
    }
    let mut up: BTreeSet<_> = nodes.iter().cloned().collect();
    let mut down = NodeLine::down()?;
    down.retain(|line| up.remove(&line.name));
    update(&Vec::from_iter(up), &["State=UNDRAIN"])?;
    down.iter().try_for_each(release_down_node)
}

fn release_down_node(line: &NodeLine) -> Result<(), Error> {
    let node = std::slice::from_ref(&line.name);
    match line.mark() {
        // It was switched off to be repaired, and has passed since.
        Some(Mark::Quarantine) => update(node, &["State=RESUME"]),
        // With Slurm's own reason, the site's ReturnToService decides, as for any node that fails.
        Some(Mark::Hold) => {
            let reason = format!("Reason={}", line.slurms_own_reason().unwrap_or(WENT_DOWN));
            update(node, &["State=UNDRAIN", &reason])
        }
        None => Ok(()),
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
