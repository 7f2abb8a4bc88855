//! A real coordinator, and a real agent on each simulated node.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::unistd::{Uid, User};
use wait_timeout::ChildExt;

use crate::World;

/// This is long enough for an agent to give up on a card whose NVML hangs.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Finds a program or a library of the same build as the running program.
pub fn beside_this_program(name: &str) -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    // Cargo keeps tests, and a library that only tests asked for, in `deps`.
    for folder in ["deps", ".", ".."] {
        let path = program.with_file_name(folder).join(name);
        if path.is_file() {
            return Ok(path.canonicalize()?);
        }
    }
    let program = program.display();
    bail!("{name} is not beside {program}: build the whole workspace")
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
        let child = command.spawn().context("cannot start fleetctl")?;
        Ok(Self { child, log })
    }

    /// Fails, with its log, if it has ended.
    fn check_running(&mut self) -> Result<()> {
        if let Some(status) = self.child.try_wait()? {
            let log = std::fs::read_to_string(&self.log)?;
            bail!("fleetctl ended with {status}:\n{log}");
        }
        Ok(())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Closing its stdin asks it to stop.
        self.child.stdin = None;
        let has_stopped = matches!(self.child.wait_timeout(STOP_TIMEOUT), Ok(Some(_)));
        if !has_stopped && self.child.kill().is_ok() {
            self.child.wait().ok();
        }
    }
}

/// A fleet with its coordinator and its agents running. They stop when this is dropped.
pub struct Cluster {
    // The fields drop in this order: the agents, then the coordinator, then their files.
    agents: BTreeMap<String, Service>,
    coordinator: Option<Service>,
    fleetctl: PathBuf,
    /// The nodes and their cards.
    pub world: World,
}

impl Cluster {
    /// Starts the coordinator and the agents, and returns once every agent has joined.
    pub fn start(world: World) -> Result<Self> {
        let nodes = world.nodes.iter();
        let names: Vec<_> = nodes.map(|node| node.spec.name.clone()).collect();
        let mut cluster = Self {
            agents: BTreeMap::new(),
            coordinator: None,
            fleetctl: beside_this_program("fleetctl")?,
            world,
        };
        cluster.start_coordinator()?;
        for name in names {
            cluster.start_agent(&name)?;
        }
        cluster.wait_for_agents()?;
        Ok(cluster)
    }

    fn address(&self) -> String {
        format!("unix:{}", self.world.folder().join("socket").display())
    }

    /// Starts the coordinator, with its store in the folder `store` and its log in
    /// `coordinator.log`.
    pub fn start_coordinator(&mut self) -> Result<()> {
        let folder = self.world.folder();
        let mut command = Command::new(&self.fleetctl);
        command
            .args(["coordinator", "--listen", &self.address(), "--data-dir"])
            .arg(folder.join("store"))
            .envs(&self.world.variables);
        self.coordinator = Some(Service::start(command, folder.join("coordinator.log"))?);
        Ok(())
    }

    /// Starts a node's agent, which runs users' jobs as the caller.
    pub fn start_agent(&mut self, name: &str) -> Result<()> {
        let node = self.world.node(name)?;
        let mut command = self.world.command_on(name, &self.fleetctl)?;
        command
            .args(["agent", "--coordinator", &self.address(), "--allow-jobs"])
            .env_remove("FLEETCTL_LABELS")
            .env_remove("SLURM_JOB_ID");
        if let Some(caller) = User::from_uid(Uid::effective())? {
            command.arg(format!("--job-user={}", caller.name));
        }
        for (key, value) in &node.spec.labels {
            command.arg(format!("--label={key}={value}"));
        }
        let agent = Service::start(command, node.folder.join("agent.log"))?;
        self.agents.insert(name.into(), agent);
        Ok(())
    }

    /// The process id of a node's agent, if that has been started.
    pub fn agent_pid(&self, node: &str) -> Option<u32> {
        Some(self.agents.get(node)?.child.id())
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

    /// Kills the coordinator, starts it again on the same store, and waits for the agents.
    pub fn restart_coordinator(&mut self) -> Result<()> {
        self.kill_coordinator()?;
        self.start_coordinator()?;
        self.wait_for_agents()
    }

    /// Waits until the coordinator has as many nodes online as there are agents running.
    pub fn wait_for_agents(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            let online = self.count_online()?;
            if online == Some(self.agents.len()) {
                return Ok(());
            }
            for service in self.agents.values_mut().chain(&mut self.coordinator) {
                service.check_running()?;
            }
            if began.elapsed() > START_TIMEOUT {
                let online = online.unwrap_or(0);
                bail!("only {online} of {} agents joined", self.agents.len());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Returns `None` while the coordinator does not answer.
    fn count_online(&self) -> Result<Option<usize>> {
        let mut list = self.fleetctl();
        list.args(["nodes", "--format", "json"]);
        let listed = list.stdin(Stdio::null()).output()?;
        if !listed.status.success() {
            return Ok(None);
        }
        let nodes: Vec<serde_json::Value> =
            serde_json::from_slice(&listed.stdout).unwrap_or_default();
        let online = nodes.iter().filter(|node| node["online"] == true);
        Ok(Some(online.count()))
    }

    /// A fleetctl that is a client of this cluster.
    pub fn fleetctl(&self) -> Command {
        // Its jobs get its environment, and find their node by the cards that they are given.
        let mut command = self.world.command(&self.fleetctl);
        command.env("FLEETCTL_COORDINATOR", self.address());
        command.env_remove("SLURM_JOB_ID");
        command
    }
}
