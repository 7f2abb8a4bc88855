//! A real coordinator, and a real agent on each simulated node.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use wait_timeout::ChildExt;

use crate::World;

/// Long enough for an agent to give up on a card whose NVML hangs.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// A file of the same build. Cargo keeps tests, and a library that only tests asked for, in `deps`.
pub fn beside_this_program(name: &str) -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let places = ["deps", ".", ".."].map(|folder| program.with_file_name(folder).join(name));
    let found = places.iter().find(|path| path.is_file());
    Ok(found
        .with_context(|| {
            format!(
                "{name} is not beside {}: build the whole workspace",
                program.display()
            )
        })?
        .canonicalize()?)
}

/// A process that stops when its stdin closes, so that none outlives this one, however it ends.
struct Service {
    child: Child,
    log: PathBuf,
}

impl Service {
    fn start(mut command: Command, log: PathBuf) -> Result<Self> {
        let output = File::options().create(true).append(true).open(&log)?;
        // In a group of its own, it does not see the terminal's Ctrl-C.
        command
            .arg("--until-stdin-closes")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(output.try_clone()?)
            .stderr(output);
        Ok(Self {
            child: command.spawn().context("cannot start fleetctl")?,
            log,
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        if !matches!(self.child.wait_timeout(STOP_TIMEOUT), Ok(Some(_))) {
            self.child.kill().and_then(|()| self.child.wait()).ok();
        }
    }
}

/// The fields drop in this order: agents, then the coordinator, then their files.
pub struct Cluster {
    agents: BTreeMap<String, Service>,
    coordinator: Option<Service>,
    fleetctl: PathBuf,
    pub world: World,
}

impl Cluster {
    /// Returns once every agent has joined.
    pub fn start(world: World) -> Result<Self> {
        let mut cluster = Self {
            agents: BTreeMap::new(),
            coordinator: None,
            fleetctl: beside_this_program("fleetctl")?,
            world,
        };
        cluster.start_coordinator()?;
        for name in cluster
            .world
            .nodes
            .iter()
            .map(|node| node.spec.name.clone())
            .collect::<Vec<_>>()
        {
            cluster.start_agent(&name)?;
        }
        cluster.wait_for_agents()?;
        Ok(cluster)
    }

    fn address(&self) -> String {
        format!("unix:{}", self.world.folder().join("socket").display())
    }

    pub fn start_coordinator(&mut self) -> Result<()> {
        let mut command = Command::new(&self.fleetctl);
        command
            .args(["coordinator", "--listen", &self.address(), "--data-dir"])
            .arg(self.world.folder().join("store"))
            .envs(self.world.variables.clone());
        self.coordinator = Some(Service::start(
            command,
            self.world.folder().join("coordinator.log"),
        )?);
        Ok(())
    }

    pub fn start_agent(&mut self, name: &str) -> Result<()> {
        let node = self.world.node(name)?;
        let mut command = self.world.command_on(name, &self.fleetctl)?;
        command
            .args(["agent", "--coordinator", &self.address()])
            .env_remove("FLEETCTL_LABELS")
            .env_remove("SLURM_JOB_ID");
        let caller = nix::unistd::User::from_uid(nix::unistd::Uid::effective())?;
        command
            .arg("--allow-jobs")
            .args(caller.map(|user| format!("--job-user={}", user.name)));
        command.args(
            node.spec
                .labels
                .iter()
                .map(|(key, value)| format!("--label={key}={value}")),
        );
        self.agents.insert(
            name.into(),
            Service::start(command, node.folder.join("agent.log"))?,
        );
        Ok(())
    }

    /// Kills a node's agent, as a crash would.
    pub fn kill_agent(&mut self, node: &str) -> Result<()> {
        let mut agent = self.agents.remove(node).context("it is not running")?;
        Ok(agent.child.kill()?)
    }

    /// Kills the coordinator, as a crash would.
    pub fn kill_coordinator(&mut self) -> Result<()> {
        let mut coordinator = self.coordinator.take().context("it is not running")?;
        Ok(coordinator.child.kill()?)
    }

    /// Kills the coordinator, starts it again on the same store, and waits for the agents to return.
    pub fn restart_coordinator(&mut self) -> Result<()> {
        self.kill_coordinator()?;
        self.start_coordinator()?;
        self.wait_for_agents()
    }

    pub fn wait_for_agents(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            let listed = self
                .fleetctl()
                .args(["nodes", "--format", "json"])
                .stdin(Stdio::null())
                .output()?;
            let nodes: Vec<serde_json::Value> =
                serde_json::from_slice(&listed.stdout).unwrap_or_default();
            let online = nodes.iter().filter(|node| node["online"] == true).count();
            if listed.status.success() && online == self.agents.len() {
                return Ok(());
            }
            for service in self.agents.values_mut().chain(&mut self.coordinator) {
                if let Some(status) = service.child.try_wait()? {
                    bail!(
                        "fleetctl ended with {status}:\n{}",
                        std::fs::read_to_string(&service.log)?
                    );
                }
            }
            if began.elapsed() > START_TIMEOUT {
                bail!("only {online} of {} agents joined", self.agents.len());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// A client of this cluster.
    pub fn fleetctl(&self) -> Command {
        let mut command = Command::new(&self.fleetctl);
        // Its jobs get its environment, and find their node by the cards that they are given.
        command
            .env("FLEETCTL_COORDINATOR", self.address())
            .env_remove("SLURM_JOB_ID")
            .envs(self.world.environment());
        command
    }
}
