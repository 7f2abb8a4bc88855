//! Starts an agent on each node of a Slurm job, with all the GPUs that the job has there. The agents
//! join over TLS, with a token that only their steps' environment holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use fleet_coordinator::{Coordinator, Listener};
use fleet_proto::hostlist;
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

use super::allocation::Allocation;
use super::processes::{TemporaryAgents, relay_stderr, wait_or_kill};
use super::slurm_network;
use crate::cli::TOKEN_VARIABLE;
use crate::cli::node::NAME_VARIABLE;

const SRUN_OPTIONS: [&str; 10] = [
    "--ntasks-per-node=1",
    // Each agent gets all that the job has of its node, whatever other steps are running.
    "--overlap",
    "--whole",
    "--cpu-bind=none",
    // The other agents go on when one ends.
    "--kill-on-bad-exit=0",
    "--wait=0",
    // Each agent sees standard input close, which tells it to exit.
    "--input=all",
    "--export=ALL",
    "--mpi=none",
    "--job-name=fleetctl",
];

/// These would give every agent the caller's name or token.
const OWN_VARIABLES: [&str; 3] = [NAME_VARIABLE, "FLEETCTL_TOKEN_FILE", "FLEETCTL_INVITATION"];

/// srun takes these for options. They would hide GPUs from an agent, or clash with our own options.
const GPU_REQUEST_VARIABLES: [&str; 12] = [
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_GRES",
    "SLURM_GRES_FLAGS",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
];

/// Starts the steps, and adds the listener that their agents will connect to.
pub async fn launch(
    allocation: &Allocation,
    remote_binary: Option<&str>,
    coordinator: &Coordinator,
    listeners: &mut Vec<Listener>,
) -> Result<TemporaryAgents> {
    let steps = steps(&allocation.nodes, &allocation.cards_by_node()?);
    let listener = slurm_network::listen().await?;
    let address = listener.address.to_string();
    let port = address.rsplit(':').next().unwrap_or("");
    listeners.push(listener);
    let guests = allocation.nodes.len() as u32;
    let invitation = coordinator.invite_guests(guests).await?;
    let binary = match remote_binary {
        Some(path) => PathBuf::from(path),
        None => std::env::current_exe()?,
    };

    let mut agents = TemporaryAgents::new();
    for Step { nodes, gpu_option } in steps {
        let mut command = srun_on(&nodes);
        command
            .args(gpu_option)
            .arg(&binary)
            .arg("temporary-agent")
            .args(["--port", port])
            .args(["--ca-pin", &invitation.ca_pin])
            .env(TOKEN_VARIABLE, &invitation.token);
        let mut child = command.spawn().context("cannot start srun")?;
        tokio::spawn(relay_stderr("srun".into(), child.stderr.take()));
        let step = run_until_stopped(child, agents.stop_token());
        agents.spawn(nodes.into_iter().collect(), step);
    }
    Ok(agents)
}

/// One job step, with an agent on each of its nodes.
struct Step {
    nodes: BTreeSet<String>,
    /// A step that names no GPUs inherits the job's request, which may be for one task's share.
    gpu_option: Option<String>,
}

/// The steps that give each node's agent as many GPUs as `counts` says.
///
/// Slurm refuses a `--gres` that some node of the job could not meet, even for a step that is not on
/// that node. And it does not spread `--gpus` over several nodes as the job has them. So the nodes
/// with the fewest GPUs share a step, and any other gets its own.
fn steps(nodes: &BTreeSet<String>, counts: &BTreeMap<String, u32>) -> Vec<Step> {
    let count_of = |node: &String| counts.get(node).copied().unwrap_or(0);
    let fewest = nodes.iter().map(count_of).min().unwrap_or(0);
    let (with_fewest, others): (BTreeSet<_>, BTreeSet<_>) = nodes
        .iter()
        .cloned()
        .partition(|node| count_of(node) == fewest);
    let gpu_option = match fewest {
        0 if others.is_empty() => None,
        0 => Some("--gres=none".into()),
        _ => Some(format!("--gres=gpu:{fewest}")),
    };
    let mut steps = vec![Step {
        nodes: with_fewest,
        gpu_option,
    }];
    for node in others {
        steps.push(Step {
            gpu_option: Some(format!("--gpus={}", count_of(&node))),
            nodes: [node].into(),
        });
    }
    steps
}

/// An srun command for one task on each node, to which the program is still to be added.
fn srun_on(nodes: &BTreeSet<String>) -> Command {
    let mut command = Command::new("srun");
    command
        .arg(format!("--nodes={}", nodes.len()))
        .arg(format!("--ntasks={}", nodes.len()))
        .arg(format!("--nodelist={}", hostlist::fold(nodes)))
        .args(SRUN_OPTIONS)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    for name in OWN_VARIABLES.into_iter().chain(GPU_REQUEST_VARIABLES) {
        command.env_remove(name);
    }
    // Ctrl-C must not reach srun, or the agents would die before they had sent their results.
    fleet_platform::process::start_in_own_group(command.as_std_mut());
    command
}

async fn run_until_stopped(mut srun: Child, stop: CancellationToken) {
    // `wait` would close standard input at once, so it is taken out and closed afterwards.
    let stdin = srun.stdin.take();
    stop.run_until_cancelled(srun.wait()).await;
    drop(stdin);
    wait_or_kill(srun).await;
}
