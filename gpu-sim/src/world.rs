//! A fleet laid out on disk, and the environment with which a program finds its nodes.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use fleet_proto::ids;
use tempfile::TempDir;

use crate::node::{FLEET_VARIABLE, NODE_VARIABLE, Node};
use crate::{CardState, Fleet, beside_this_program};

/// The simulator goes under every name that is looked for, or a real driver might be found first.
const LIBRARY_NAMES: [&str; 3] = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"];
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// A fleet in a private folder, which is deleted when this is dropped. It starts no process.
pub struct World {
    folder: TempDir,
    pub(crate) nodes: Vec<Node>,
    /// Environment variables for every process of the fleet.
    pub(crate) variables: BTreeMap<String, String>,
}

impl World {
    /// Lays the fleet out, with every card at rest.
    pub fn create(fleet: Fleet) -> Result<Self> {
        let library = beside_this_program("libgpu_sim.so")?;
        let folder = TempDir::with_prefix("gpu-sim-").context("cannot make a temporary folder")?;
        let libraries = folder.path().join("lib");
        std::fs::create_dir(&libraries)?;
        for name in LIBRARY_NAMES {
            symlink(&library, libraries.join(name))?;
        }

        let mut nodes = Vec::new();
        for spec in fleet.nodes {
            let node = Node::create(folder.path().join(format!("node-{}", spec.name)), spec)?;
            if let Some(cublas) = node.spec.cublas {
                std::fs::create_dir(node.libraries())?;
                let name = format!("libcublasLt.so.{}", cublas.major);
                symlink(&library, node.libraries().join(name))?;
            }
            if node.spec.nccl.is_some() {
                std::fs::create_dir_all(node.libraries())?;
                symlink(&library, node.libraries().join("libnccl.so.2"))?;
            }
            nodes.push(node);
        }
        Ok(Self {
            folder,
            nodes,
            variables: BTreeMap::new(),
        })
    }

    /// Sets an environment variable for the coordinator, and for whatever starts on a node, from
    /// now on.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }

    /// The fleet's folder. A test may keep its own files there.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn node(&self, name: &str) -> Result<&Node> {
        let node = self.nodes.iter().find(|node| node.spec.name == name);
        node.with_context(|| format!("the fleet has no node {name:?}"))
    }

    /// This process's search path for libraries, with the simulated driver in front.
    fn library_path(&self) -> OsString {
        let mut path = self.folder().join("lib").into_os_string();
        let inherited = std::env::var_os(LIBRARY_PATH).unwrap_or_default();
        if !inherited.is_empty() {
            path.push(":");
            path.push(inherited);
        }
        path
    }

    /// A command that finds the simulated driver, but is on no particular node.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env(LIBRARY_PATH, self.library_path());
        command.env(FLEET_VARIABLE, self.folder());
        command
    }

    /// A command that finds this node's cards, driver and sysfs, and keeps its state in the node's
    /// folder.
    pub fn command_on(&self, node: &str, program: impl AsRef<OsStr>) -> Result<Command> {
        let node = self.node(node)?;
        let mut library_path = self.library_path();
        library_path.push(":");
        library_path.push(node.libraries());

        let mut command = self.command(program);
        command
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env_remove("NVIDIA_VISIBLE_DEVICES")
            .env_remove("FLEETCTL_COORDINATOR")
            .env(LIBRARY_PATH, library_path)
            .env(NODE_VARIABLE, &node.folder)
            .env("FLEETCTL_NODE", &node.spec.name)
            .env("FLEETCTL_SYSFS", node.sysfs())
            .env("FLEETCTL_KERNEL_LOG", node.kernel_log())
            .env("FLEETCTL_DATA_DIR", node.folder.join("data"))
            .env("FLEETCTL_STATE_DIR", node.folder.join("state"))
            .env("FLEETCTL_LOCK_DIR", node.folder.join("locks"))
            .envs(&self.variables)
            .envs(&node.spec.env);
        Ok(command)
    }

    /// A node's folder, which holds its agent's `state`, its `locks` and its `agent.log`.
    pub fn folder_of(&self, node: &str) -> Result<&Path> {
        Ok(&self.node(node)?.folder)
    }

    /// Takes a node's faults away, for the processes that start from now on.
    pub fn mend(&self, node: &str) -> Result<()> {
        let mut node = self.node(node)?.clone();
        for card in &mut node.spec.cards {
            card.faults.clear();
        }
        Ok(node.save_spec()?)
    }

    /// The file that a node's agent reads as its kernel log.
    pub fn kernel_log(&self, node: &str) -> Result<PathBuf> {
        Ok(self.node(node)?.kernel_log())
    }

    /// What has really happened to a card, such as `n1/gpu0`, whatever the product says of it.
    pub fn card(&self, device: &str) -> Result<CardState> {
        self.change(device, |_| {})
    }

    /// Changes a card's state for all processes, and returns the new state.
    pub fn change(&self, device: &str, change: impl FnOnce(&mut CardState)) -> Result<CardState> {
        let node = self.node(ids::node_of(device))?;
        let mut cards = node.spec.cards.iter();
        let card = cards.find(|card| ids::gpu(&node.spec.name, card.index) == device);
        let card = card.with_context(|| format!("the fleet has no card {device:?}"))?;
        Ok(node.update(card, change)?)
    }
}
