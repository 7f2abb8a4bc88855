//! A coordinator and its agents that last for one command. They talk gRPC like any others, over a
//! socket in a private folder.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fleet_coordinator::{Coordinator, Database, Listener, Mode, Settings};
use fleet_rpc::Address;
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::data_dir::{DataDir, Holder, Lock};
use crate::config::this_node;
use crate::launcher::{Launcher, TemporaryAgents};

/// The time that an agent gets to join, beyond the time that it may wait for NVML.
const JOIN_MARGIN: Duration = Duration::from_secs(75);

/// Temporary agents' certificates must outlast the longest run.
const CERTIFICATE_LIFETIME_MS: u64 = 90 * 24 * 3600 * 1000;

const BACKGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The agents that an embedded coordinator gets.
#[derive(Clone, Copy)]
pub enum Agents<'a> {
    /// No agent, for a command that only reads or writes the store.
    None,
    /// One for this machine, inside this process.
    ThisMachine,
    /// Temporary ones on other machines.
    Temporary(&'a Launcher),
}

/// A task that runs until it is told to stop.
struct Service {
    task: JoinHandle<Result<()>>,
    stop: CancellationToken,
}

impl Service {
    async fn stop(self) -> Result<()> {
        self.stop.cancel();
        self.task.await?
    }
}

/// A coordinator that runs inside this process.
pub struct Embedded {
    /// The socket that it listens on.
    pub address: Address,
    data_dir: DataDir,
    coordinator: Service,
    local_agent: Option<Service>,
    temporary_agents: Option<TemporaryAgents>,
    /// It is removed when this is dropped.
    _socket_folder: TempDir,
}

impl Embedded {
    /// Opens the store and starts the agents, but does not wait for them to join.
    pub async fn start(data_dir: DataDir, agents: Agents<'_>) -> Result<Self> {
        let agent_config = this_node::agent_config_from_environment(None)?;
        let folder = fleet_platform::folders::private_temporary()
            .context("cannot make a folder in TMPDIR")?;
        let address = Address::Unix(folder.path().join("socket"));
        let mut listeners = vec![Listener::bind(&address).await?];
        let settings = Settings {
            tls: matches!(agents, Agents::Temporary(launcher) if launcher.needs_tls()),
            certificate_lifetime_ms: CERTIFICATE_LIFETIME_MS,
            timings: agent_config.timings,
            ..Settings::plain(Database::in_folder(&data_dir.path), Mode::Embedded)
        };
        let coordinator = Coordinator::open(&settings)
            .await
            .with_context(|| format!("in {}", data_dir.path.display()))?;

        let mut local_agent = None;
        let mut temporary_agents = None;
        match agents {
            Agents::None => {}
            Agents::ThisMachine => local_agent = Some(spawn_agent(agent_config, address.clone())),
            Agents::Temporary(launcher) => {
                let launching = launcher.launch(&coordinator, folder.path(), &mut listeners);
                temporary_agents = Some(launching.await?);
            }
        }
        Ok(Self {
            address,
            data_dir,
            coordinator: spawn_coordinator(coordinator, listeners),
            local_agent,
            temporary_agents,
            _socket_folder: folder,
        })
    }

    /// Lets other commands on this machine use this coordinator, to watch or cancel its run.
    pub fn share(&self) -> Result<()> {
        self.data_dir.announce(&Holder::Run(self.address.clone()))
    }

    /// The nodes whose temporary agents have ended since the last call, and so will never join.
    pub fn lost_nodes(&mut self) -> Vec<String> {
        match &mut self.temporary_agents {
            Some(agents) => agents.lost_nodes(),
            None => Vec::new(),
        }
    }

    /// Stops the agents and then the coordinator. Returns the error of any that had failed.
    pub async fn stop(self) -> Result<()> {
        self.data_dir.announce(&Holder::Unknown)?;
        if let Some(agents) = self.temporary_agents {
            agents.stop().await;
        }
        if let Some(agent) = self.local_agent {
            agent.stop().await?;
        }
        self.coordinator.stop().await
    }
}

fn spawn_agent(config: fleet_agent::Config, coordinator: Address) -> Service {
    let stop = CancellationToken::new();
    let dial = this_node::dial(&config, coordinator.into());
    let lifetime = fleet_agent::Lifetime::OneCommand;
    let running = fleet_agent::serve(config, dial, lifetime, stop.clone());
    let task = tokio::spawn(async { Ok(running.await?) });
    Service { task, stop }
}

fn spawn_coordinator(coordinator: Coordinator, listeners: Vec<Listener>) -> Service {
    let stop = CancellationToken::new();
    let serving = coordinator.serve(listeners, None, stop.clone());
    let task = tokio::spawn(async { Ok(serving.await?) });
    Service { task, stop }
}

/// How long to wait for an agent to join. It is two minutes, unless NVML has been given longer.
pub fn join_timeout() -> Result<Duration> {
    let usual = fleet_proto::Timings::default().nvml;
    Ok(this_node::timings_from_environment()?.nvml.max(usual) + JOIN_MARGIN)
}

/// Hands the data directory to `fleetctl background`, a process that outlives this one. Returns the
/// address of its coordinator.
pub async fn start_in_background(data_dir: DataDir) -> Result<Address> {
    let timeout = join_timeout()?;
    let path = data_dir.path.clone();
    // This releases the lock, for the new process to take.
    drop(data_dir);
    let log = path.join("background.log");
    let mut child = Command::new(std::env::current_exe()?)
        .arg("background")
        .arg(&path)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(&log)?)
        .spawn()
        .context("cannot start the background process")?;
    let began = Instant::now();
    while child.try_wait()?.is_none() && began.elapsed() < timeout {
        tokio::time::sleep(BACKGROUND_POLL_INTERVAL).await;
        if let Lock::HeldBy(Holder::Run(address)) = DataDir::try_lock(&path)? {
            return Ok(address);
        }
    }
    let its_errors = std::fs::read_to_string(log)?;
    bail!(
        "the background process did not start: {}",
        its_errors.trim()
    )
}
