//! One job step with an agent on each node. They join over TLS, with a token that only the step's environment holds.

use std::collections::BTreeSet;
use std::process::Stdio;

use anyhow::{Context, Result};
use fleet_coordinator::{Coordinator, Listener};
use fleet_proto::Selection;
use fleet_rpc::Address;
use tokio::process::Command;
use tokio::task::JoinSet;

use super::{Carrier, Crew, relay_complaints, see_off};

pub struct Allocation {
    pub id: String,
    pub nodes: BTreeSet<String>,
    /// This process's node, if that is all that it is to test: the only one, or its own among a step's many tasks.
    pub own: Option<String>,
}

impl Allocation {
    pub fn of_this_process() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok().filter(|it| !it.is_empty()))
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let (Some(id), Some(list)) = (variable("SLURM_JOB_ID"), variable("SLURM_JOB_NODELIST"))
        else {
            return Ok(None);
        };
        let nodes = Selection::parse_names(&list)
            .map_err(anyhow::Error::msg)
            .context("SLURM_JOB_NODELIST")?;
        // Of the shells that `srun --pty` starts, only the first has a terminal to be given a command on.
        let is_one_of_many = variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1")
            && variable("SLURM_PTY_PORT").is_none();
        let own = variable("SLURMD_NODENAME")
            .filter(|own| nodes.contains(own) && (nodes.len() == 1 || is_one_of_many));
        Ok(Some(Self { id, nodes, own }))
    }
}

pub async fn launch(
    crew: &Crew,
    carrier: Carrier,
    coordinator: &Coordinator,
    listeners: &mut Vec<Listener>,
    carriers: &mut JoinSet<()>,
) -> Result<()> {
    let listener = Listener::bind(&Address::Tls("0.0.0.0:0".into())).await?;
    let count = crew.nodes.len();
    let address = listener.address.to_string();
    let invitation = coordinator.invite_guests(count as u32).await?;
    listeners.push(listener);
    let mut command = Command::new("srun");
    command.args([
        format!("--nodes={count}"),
        format!("--ntasks={count}"),
        format!("--nodelist={}", fleet_proto::hostlist::fold(&crew.nodes)),
    ]);
    // Each agent gets all that the job has of its node, and outlasts the others.
    command.args("--ntasks-per-node=1 --overlap --whole --cpu-bind=none --kill-on-bad-exit=0 --wait=0 --input=all --export=ALL --mpi=none --job-name=fleetctl".split(' '));
    command.arg(
        crew.binary
            .clone()
            .map_or_else(std::env::current_exe, |path| Ok(path.into()))?,
    );
    command.args([
        "temporary-agent",
        "--port",
        address.rsplit(':').next().unwrap_or(""),
        "--ca-pin",
        &invitation.ca_pin,
    ]);
    for name in [
        "FLEETCTL_NODE",
        "FLEETCTL_TOKEN_FILE",
        "FLEETCTL_INVITATION",
        "SLURM_GPUS_PER_TASK",
        "SLURM_TRES_PER_TASK",
        "SLURM_TRES_BIND",
        "SLURM_GPU_BIND",
    ] {
        command.env_remove(name);
    }
    command
        .env("FLEETCTL_TOKEN", invitation.token)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut child = command
        .process_group(0)
        .spawn()
        .context("cannot start srun")?;
    let nodes = crew.nodes.clone();
    tokio::spawn(relay_complaints("srun".into(), child.stderr.take()));
    carriers.spawn(async move {
        let stdin = child.stdin.take();
        carrier.stop.run_until_cancelled(child.wait()).await;
        drop(stdin);
        see_off(child).await;
        nodes
            .into_iter()
            .for_each(|node| drop(carrier.lost.send(node)));
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Allocation;

    fn own(step: &str) -> Option<String> {
        let all = format!("SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-2] SLURMD_NODENAME=n1 {step}");
        let variable = |name: &str| {
            all.split(' ')
                .find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        Allocation::from_variables(variable).unwrap().unwrap().own
    }

    #[test]
    fn one_task_among_many_tests_its_own_node_unless_it_is_the_shell_of_a_terminal() {
        assert_eq!(own("SLURM_STEP_NUM_TASKS=2").as_deref(), Some("n1"));
        assert_eq!(own("SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=4000"), None);
        assert_eq!([own("SLURM_STEP_NUM_TASKS=1"), own("")], [None, None]);
    }
}
