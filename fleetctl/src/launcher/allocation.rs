//! The Slurm allocation that this process runs in, as Slurm's variables describe it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use fleet_proto::Selection;
use fleet_scheduler::slurm;

use super::job_record::JobRecord;
use crate::config::topology;

/// The nodes that Slurm has given to one job.
pub struct Allocation {
    /// The job's id.
    pub id: String,
    /// All of the job's nodes.
    pub nodes: BTreeSet<String>,
    /// This process's node, if that is the only one that it should test. That is so if the job has
    /// no other, or if this is one of a step's many tasks, each of which tests its own node.
    pub only_node: Option<String>,
}

impl Allocation {
    /// Returns `None` outside an allocation.
    pub fn of_this_process() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// Asks Slurm how many GPUs the job has on each node. A node with none is left out.
    ///
    /// The job's variables do not tell: they repeat what was asked for, and describe one node at most.
    pub fn cards_by_node(&self) -> Result<BTreeMap<String, u32>> {
        let failure = || format!("cannot learn which GPUs Slurm gave to job {}", self.id);
        let arguments = ["--details", "show", "job", &self.id];
        let listing = slurm::command("scontrol", &arguments).with_context(failure)?;
        let record = JobRecord::find(&listing, &self.id).with_context(failure)?;
        let mut counts = BTreeMap::new();
        for card in record.cards() {
            *counts.entry(card.node).or_default() += 1;
        }
        Ok(counts)
    }

    /// The same, or else what the variables say of this node. A job's container may lack scontrol.
    pub fn known_cards_by_node(&self) -> BTreeMap<String, u32> {
        let of_this_node = || {
            let count = std::env::var("SLURM_GPUS_ON_NODE").ok()?.parse().ok()?;
            Some((std::env::var("SLURMD_NODENAME").ok()?, count))
        };
        self.cards_by_node()
            .unwrap_or_else(|_| of_this_node().into_iter().collect())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let Some(id) = variable("SLURM_JOB_ID") else {
            return Ok(None);
        };
        let Some(hostlist) = variable("SLURM_JOB_NODELIST") else {
            return Ok(None);
        };
        let nodes = Selection::parse_names(&hostlist).context("SLURM_JOB_NODELIST")?;
        let has_many_tasks = variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1");
        // `srun --pty` starts a shell in each task, but only the first can be typed into. So a
        // command there is the only one of its kind.
        let is_interactive = variable("SLURM_PTY_PORT").is_some();
        let tests_own_node = nodes.len() == 1 || (has_many_tasks && !is_interactive);
        let only_node = match variable("SLURMD_NODENAME") {
            Some(node) if tests_own_node && nodes.contains(&node) => Some(node),
            _ => None,
        };
        Ok(Some(Self {
            id,
            nodes,
            only_node,
        }))
    }
}

/// In an allocation, Slurm knows the topology if it has been given one.
pub fn leaves_of_allocation() -> topology::Leaves {
    let Ok(Some(allocation)) = Allocation::of_this_process() else {
        return topology::Leaves::new();
    };
    // Without it, the plan says that there is no topology.
    let described = slurm::command("scontrol", &["show", "topology"]).unwrap_or_default();
    let mut leaves = topology::parse(&described).unwrap_or_default();
    leaves.retain(|node, _| allocation.nodes.contains(node));
    leaves
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::Allocation;

    /// `step` holds more variables, as `NAME=VALUE` with spaces between.
    fn only_node(step: &str) -> Option<String> {
        let text = format!("SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-2] SLURMD_NODENAME=n1 {step}");
        let variables: HashMap<_, _> = text
            .split(' ')
            .filter_map(|setting| setting.split_once('='))
            .collect();
        let variable = |name: &str| variables.get(name).map(ToString::to_string);
        let allocation = Allocation::from_variables(variable).unwrap().unwrap();
        allocation.only_node
    }

    #[test]
    fn one_task_among_many_tests_its_own_node_unless_it_is_the_shell_of_a_terminal() {
        assert_eq!(only_node("SLURM_STEP_NUM_TASKS=2").as_deref(), Some("n1"));
        assert_eq!(
            only_node("SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=4000"),
            None
        );
        assert_eq!(only_node("SLURM_STEP_NUM_TASKS=1"), None);
        assert_eq!(only_node(""), None);
    }
}
