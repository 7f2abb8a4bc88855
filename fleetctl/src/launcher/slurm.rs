//! Starts one Slurm job step with an agent on each node. The agents join over TLS, with a token
//! that only the step's environment holds.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use fleet_coordinator::{Coordinator, Listener};
use fleet_proto::hostlist;
use fleet_rpc::Address;
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

use super::processes::{TemporaryAgents, relay_stderr, wait_or_kill};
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

/// These would give every agent the caller's name or token, or hide some GPUs from it.
const VARIABLES_NOT_PASSED_ON: [&str; 7] = [
    NAME_VARIABLE,
    "FLEETCTL_TOKEN_FILE",
    "FLEETCTL_INVITATION",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND",
    "SLURM_GPU_BIND",
];

/// Starts the step, and adds the listener that its agents will connect to.
pub async fn launch(
    nodes: &BTreeSet<String>,
    remote_binary: Option<&str>,
    coordinator: &Coordinator,
    listeners: &mut Vec<Listener>,
) -> Result<TemporaryAgents> {
    let any_free_port = Address::Tls("0.0.0.0:0".into());
    let listener = Listener::bind(&any_free_port).await?;
    let address = listener.address.to_string();
    let port = address.rsplit(':').next().unwrap_or("");
    listeners.push(listener);
    let invitation = coordinator.invite_guests(nodes.len() as u32).await?;
    let binary = match remote_binary {
        Some(path) => PathBuf::from(path),
        None => std::env::current_exe()?,
    };

    let mut command = srun_on(nodes);
    command
        .arg(binary)
        .arg("temporary-agent")
        .args(["--port", port])
        .args(["--ca-pin", &invitation.ca_pin])
        .env(TOKEN_VARIABLE, invitation.token);
    let mut child = command.spawn().context("cannot start srun")?;
    tokio::spawn(relay_stderr("srun".into(), child.stderr.take()));

    let mut agents = TemporaryAgents::new();
    let step = run_until_stopped(child, agents.stop_token());
    agents.spawn(nodes.iter().cloned().collect(), step);
    Ok(agents)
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
    for name in VARIABLES_NOT_PASSED_ON {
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
