//! This node's name, and the settings of an agent that runs on it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use fleet_agent::link::Dial;
use fleet_agent::{Config, Jobs};
use fleet_proto::{Timings, ids};
use fleet_rpc::Addresses;

use super::folders;
use crate::cli::TIMINGS_VARIABLE;
use crate::cli::node::{LocalAgent, NAME_VARIABLE, SystemPaths};
use crate::exit::WrongUsage;

/// Where the host's /etc/hostname may be mounted in a container, whose own name is not the node's.
const MOUNTED_HOST_NAME: &str = "/etc/host-hostname";

/// The agent's state folder for a service account that has no home.
const SYSTEM_STATE_DIR: &str = "/var/lib/fleetctl/agent";

/// An agent's name and files, with the defaults filled in.
pub struct AgentFiles {
    /// The name of the agent's node.
    pub node: String,
    /// The folder for what must outlast a restart.
    pub state_dir: PathBuf,
    /// The file with the node's last verdict.
    pub status_file: PathBuf,
}

impl AgentFiles {
    /// Fills in whatever the flags leave out.
    pub fn of(agent: &LocalAgent) -> Result<Self> {
        let node = name(agent.name.clone())?;
        let state_dir = agent.state_dir.clone().unwrap_or_else(|| {
            folders::in_user_state(&format!("agent/{node}")).unwrap_or(SYSTEM_STATE_DIR.into())
        });
        let status_file = agent.status_file.clone();
        Ok(Self {
            status_file: status_file.unwrap_or(state_dir.join("status")),
            state_dir,
            node,
        })
    }
}

/// This node's name: the one given, else our variable's, else Slurm's, else the short host name.
pub fn name(given: Option<String>) -> Result<String> {
    let name = given
        .or_else(|| std::env::var(NAME_VARIABLE).ok())
        .or_else(|| std::env::var("SLURMD_NODENAME").ok())
        .unwrap_or_else(short_host_name);
    ids::check_node_name(&name)
        .map_err(|why| anyhow!("{why}. Set the name with {NAME_VARIABLE}, or an agent's --name"))?;
    Ok(name)
}

/// The host name up to its first dot, which is also what Slurm calls a node by default.
fn short_host_name() -> String {
    let full_name = std::fs::read_to_string(MOUNTED_HOST_NAME)
        .unwrap_or_else(|_| fleet_platform::this_process::host_name());
    full_name.trim().split('.').next().unwrap_or("").to_owned()
}

/// The deadlines for an agent or a coordinator that has no `--timings` flag.
pub fn timings_from_environment() -> Result<Timings, WrongUsage> {
    let text = std::env::var_os(TIMINGS_VARIABLE).unwrap_or_default();
    text.to_string_lossy()
        .parse()
        .map_err(|error| WrongUsage(format!("{TIMINGS_VARIABLE}: {error}")))
}

/// The settings of an agent that has no labels, and runs jobs under its own account.
pub fn agent_config(agent: &LocalAgent, paths: SystemPaths, timings: Timings) -> Result<Config> {
    let files = AgentFiles::of(agent)?;
    Ok(Config {
        node: files.node,
        labels: BTreeMap::new(),
        sysfs: paths.sysfs,
        kernel_log: paths.kernel_log,
        jobs: Jobs::AsItself,
        state_dir: files.state_dir,
        status_file: files.status_file,
        lock_dir: paths.lock_dir,
        listen_ports: None,
        timings,
    })
}

/// The settings of an agent that lasts for one command, and so has variables but no flags.
pub fn agent_config_from_environment(name: Option<String>) -> Result<Config> {
    agent_config(
        &LocalAgent::from_environment(name),
        SystemPaths::from_environment(),
        timings_from_environment()?,
    )
}

/// The file with an agent's key and certificate.
pub fn agent_credentials(config: &Config) -> PathBuf {
    config.state_dir.join("credentials.pem")
}

/// How an agent reaches the coordinator at `addresses`, if it needs no token to join.
pub fn dial(config: &Config, addresses: Addresses) -> Dial {
    Dial {
        addresses,
        node: config.node.clone(),
        credentials: agent_credentials(config),
        invitation: None,
    }
}
