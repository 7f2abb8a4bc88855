//! A fleet laid out in a private folder, which goes when this does.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use fleet_proto::ids;
use tempfile::TempDir;

use crate::node::{FLEET_VARIABLE, NODE_VARIABLE, Node};
use crate::{CardState, Fleet, beside_this_program};

/// Under every name that is looked for, or a real driver might win.
const LIBRARY_NAMES: [&str; 3] = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"];

pub struct World {
    folder: TempDir,
    pub(crate) nodes: Vec<Node>,
    /// Environment variables for every process of the fleet.
    pub(crate) variables: Vec<(String, String)>,
}

impl World {
    pub fn create(fleet: Fleet) -> Result<Self> {
        let library = beside_this_program("libgpu_sim.so")?;
        let folder = tempfile::Builder::new()
            .prefix("gpu-sim-")
            .tempdir()
            .context("cannot make a temporary folder")?;
        std::fs::create_dir(folder.path().join("lib"))?;
        for name in LIBRARY_NAMES {
            std::os::unix::fs::symlink(&library, folder.path().join("lib").join(name))?;
        }
        let create = |spec: crate::node::NodeSpec| {
            Node::create(folder.path().join(format!("node-{}", spec.name)), spec)
        };
        let nodes: Vec<Node> = fleet
            .nodes
            .into_iter()
            .map(create)
            .collect::<Result<_, _>>()?;
        for (node, cublas) in nodes
            .iter()
            .filter_map(|node| Some((node, node.spec.cublas?)))
        {
            std::fs::create_dir(node.libraries())?;
            std::os::unix::fs::symlink(
                &library,
                node.libraries()
                    .join(format!("libcublasLt.so.{}", cublas.major)),
            )?;
        }
        Ok(Self {
            folder,
            nodes,
            variables: Vec::new(),
        })
    }

    /// Sets an environment variable for the coordinator, and for whatever starts on a node, from
    /// now on.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.push((name.into(), value.into()));
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn node(&self, name: &str) -> Result<&Node> {
        self.nodes
            .iter()
            .find(|node| node.spec.name == name)
            .with_context(|| format!("the fleet has no node {name:?}"))
    }

    /// What a program needs to find the simulated driver.
    pub(crate) fn environment(&self) -> [(&str, OsString); 2] {
        let mut libraries = self.folder().join("lib").into_os_string();
        libraries.extend(
            std::env::var_os("LD_LIBRARY_PATH")
                .iter()
                .filter(|it| !it.is_empty())
                .flat_map(|it| [OsStr::new(":"), it]),
        );
        [
            ("LD_LIBRARY_PATH", libraries),
            (FLEET_VARIABLE, self.folder().into()),
        ]
    }

    /// A command that finds this node's cards, driver and sysfs.
    pub fn command_on(&self, node: &str, program: impl AsRef<OsStr>) -> Result<Command> {
        let node = self.node(node)?;
        let mut command = Command::new(program);
        let [(search_path, mut libraries), fleet] = self.environment();
        libraries.extend([OsStr::new(":"), node.libraries().as_os_str()]);
        command.envs([(search_path, libraries), fleet]);
        command
            .env(NODE_VARIABLE, &node.folder)
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env_remove("FLEETCTL_COORDINATOR");
        command
            .env("FLEETCTL_NODE", &node.spec.name)
            .env("FLEETCTL_SYSFS", node.sysfs());
        command
            .env("FLEETCTL_DATA_DIR", node.folder.join("data"))
            .env("FLEETCTL_KERNEL_LOG", node.kernel_log());
        command
            .env("FLEETCTL_STATE_DIR", node.folder.join("state"))
            .env("FLEETCTL_LOCK_DIR", node.folder.join("locks"))
            .env_remove("NVIDIA_VISIBLE_DEVICES")
            .envs(self.variables.clone())
            .envs(&node.spec.env);
        Ok(command)
    }

    pub fn folder_of(&self, node: &str) -> Result<&Path> {
        Ok(&self.node(node)?.folder)
    }

    /// Takes a node's faults away, for the processes that start from now on.
    pub fn mend(&self, node: &str) -> Result<()> {
        let mut node = self.node(node)?.clone();
        node.spec
            .cards
            .iter_mut()
            .for_each(|card| card.faults.clear());
        Ok(std::fs::write(
            node.folder.join(crate::node::SPEC_FILE),
            serde_json::to_vec(&node.spec)?,
        )?)
    }

    pub fn kernel_log(&self, node: &str) -> Result<std::path::PathBuf> {
        Ok(self.node(node)?.kernel_log())
    }

    /// What has really happened to a card, whatever the product says of it.
    pub fn card(&self, device: &str) -> Result<CardState> {
        self.change(device, |_| {})
    }

    pub fn change(&self, device: &str, change: impl FnOnce(&mut CardState)) -> Result<CardState> {
        let node = self.node(ids::node_of(device))?;
        let card = node
            .spec
            .cards
            .iter()
            .find(|card| ids::gpu(&node.spec.name, card.index) == device);
        Ok(node.update(
            card.with_context(|| format!("the fleet has no card {device:?}"))?,
            change,
        )?)
    }
}
