//! Decides whether a run needs temporary agents, and starts them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fleet_coordinator::{Coordinator, Listener};
use fleet_proto::{Selection, hostlist};

use super::allocation::Allocation;
use super::processes::TemporaryAgents;
use super::{slurm, ssh};
use crate::cli::{Connection, Reach};
use crate::output::say;

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Ssh,
    Srun,
}

/// Where temporary agents are to be started, and how.
pub struct Launcher {
    /// The nodes that each get an agent.
    pub nodes: BTreeSet<String>,
    program: Program,
    /// The path of fleetctl on those nodes, if the user gave one.
    remote_binary: Option<String>,
}

impl Launcher {
    /// Returns `None` if the run is to use agent daemons, or this machine alone.
    pub fn choose(reach: &Reach, connection: &Connection) -> Result<Option<Self>> {
        let allocation = Allocation::of_this_process()?;
        let launcher = |program, nodes| Self {
            nodes,
            program,
            remote_binary: reach.remote_binary.clone(),
        };
        if let Some(hosts) = &reach.ssh {
            let nodes = Selection::parse_names(hosts)?;
            ensure!(
                (1..=ssh::MAX_HOSTS).contains(&nodes.len()),
                "--ssh takes from 1 to {} hosts. For more, run a coordinator",
                ssh::MAX_HOSTS
            );
            return Ok(Some(launcher(Program::Ssh, nodes)));
        }
        if reach.srun {
            let allocation = allocation
                .context("--srun works inside an allocation: start one with salloc or sbatch")?;
            return Ok(Some(launcher(Program::Srun, allocation.nodes)));
        }
        match allocation {
            Some(allocation) if !connection.has_coordinator() && allocation.only_node.is_none() => {
                Ok(Some(launcher(Program::Srun, allocation.nodes)))
            }
            _ => Ok(None),
        }
    }

    /// Whether the agents run in this process's Slurm job.
    pub fn uses_srun(&self) -> bool {
        self.program == Program::Srun
    }

    /// Whether the agents come over the network, and so need certificates.
    pub fn needs_tls(&self) -> bool {
        self.uses_srun()
    }

    /// Starts the agents, and adds the listeners that they will connect to. Any sockets go in
    /// `private_folder`.
    pub async fn launch(
        &self,
        coordinator: &Coordinator,
        private_folder: &Path,
        listeners: &mut Vec<Listener>,
    ) -> Result<TemporaryAgents> {
        let names = hostlist::fold(&self.nodes);
        let binary = self.remote_binary.as_deref();
        match self.program {
            Program::Ssh => {
                say(&format!(
                    "Starting temporary agents on {names}, through ssh."
                ));
                ssh::launch(&self.nodes, binary, private_folder, listeners).await
            }
            Program::Srun => {
                say(&format!(
                    "Starting temporary agents on {names}, through srun."
                ));
                let allocation = Allocation::of_this_process()?.context("there is no Slurm job")?;
                slurm::launch(&allocation, binary, coordinator, listeners).await
            }
        }
    }
}
