//! One simulated node. It is a folder, through which all the node's processes share its cards.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::card::CardSpec;
use crate::fault::Kind;
use crate::model::{CublasVersion, DriverVersion, NcclVersion};
use crate::state::{CardState, Xid};
use crate::sysfs;

/// The variable that names the folder of the node that a process is on.
pub const NODE_VARIABLE: &str = "GPU_SIM_NODE";
/// The variable that names the folder of all nodes, for a job that is given only cards' UUIDs.
pub const FLEET_VARIABLE: &str = "GPU_SIM_FLEET";
const SPEC_FILE: &str = "node.json";

/// One node, as the fleet file describes it.
#[derive(Clone, Deserialize, Serialize)]
pub struct NodeSpec {
    /// The name under which its agent joins.
    pub name: String,
    /// The labels that its agent is given.
    pub labels: BTreeMap<String, String>,
    /// The version of its NVIDIA driver.
    pub driver: DriverVersion,
    /// The version of its cuBLAS, if it has one.
    pub cublas: Option<CublasVersion>,
    /// The version of its NCCL, if it has one.
    pub nccl: Option<NcclVersion>,
    /// Its cards, in NVML's order.
    pub cards: Vec<CardSpec>,
    /// Environment variables for whatever starts on it.
    pub env: BTreeMap<String, String>,
    /// Each InfiniBand port's rate in Gbit/s, or 0 for one that is down.
    pub infiniband: Vec<u32>,
}

/// A node that has been laid out on disk.
#[derive(Clone)]
pub struct Node {
    /// The folder of its spec, its cards' states, its sysfs and its kernel log.
    pub folder: PathBuf,
    /// What it has.
    pub spec: NodeSpec,
}

impl Node {
    /// Lays a node out in a folder, with its cards at rest.
    pub fn create(folder: PathBuf, spec: NodeSpec) -> io::Result<Self> {
        let node = Self { folder, spec };
        sysfs::create(&node.sysfs(), &node.spec)?;
        node.save_spec()?;
        fs::write(node.kernel_log(), "")?;
        for card in &node.spec.cards {
            let state = CardState::idle(card, fleet_platform::unix_ms());
            fs::write(node.state_file(card), serde_json::to_vec(&state)?)?;
        }
        Ok(node)
    }

    /// Writes its spec, which each process reads when it first calls the driver.
    pub fn save_spec(&self) -> io::Result<()> {
        fs::write(self.folder.join(SPEC_FILE), serde_json::to_vec(&self.spec)?)
    }

    fn open(folder: PathBuf) -> Option<Self> {
        let spec = fs::read(folder.join(SPEC_FILE)).ok()?;
        let spec = serde_json::from_slice(&spec).ok()?;
        Some(Self { folder, spec })
    }

    /// The node that the environment names, or else the one that has the cards that it names.
    pub fn of_this_process() -> Option<Self> {
        if let Some(folder) = std::env::var_os(NODE_VARIABLE) {
            return Self::open(folder.into());
        }
        let fleet_folder = std::env::var_os(FLEET_VARIABLE)?;
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok()?;
        let is_visible = |card: &CardSpec| visible.contains(&card.uuid_text());
        let entries = fs::read_dir(fleet_folder).ok()?.flatten();
        let mut nodes = entries.filter_map(|entry| Self::open(entry.path()));
        nodes.find(|node| node.spec.cards.iter().any(is_visible))
    }

    /// The folder that stands in for `/sys`.
    pub fn sysfs(&self) -> PathBuf {
        self.folder.join("sys")
    }

    /// The folder of the libraries that this node alone has.
    pub fn libraries(&self) -> PathBuf {
        self.folder.join("lib")
    }

    /// The file that stands in for `/dev/kmsg`.
    pub fn kernel_log(&self) -> PathBuf {
        self.folder.join("kernel.log")
    }

    fn state_file(&self, card: &CardSpec) -> PathBuf {
        self.folder.join(format!("gpu{}.json", card.index))
    }

    /// Whether any of its cards has this fault.
    pub fn has(&self, kind: Kind) -> bool {
        self.spec.cards.iter().any(|card| card.has(kind))
    }

    /// The cards that the driver shows, in NVML's order.
    pub fn shown(&self) -> impl DoubleEndedIterator<Item = &CardSpec> {
        let cards = self.spec.cards.iter();
        cards.filter(|card| !card.has(Kind::Missing {}) && !card.has(Kind::Withheld {}))
    }

    /// A card's state, brought up to now.
    pub fn state_of(&self, card: &CardSpec) -> io::Result<CardState> {
        self.update(card, |_| {})
    }

    /// Brings a card's state up to now and changes it, under a lock that all processes share.
    /// Any new Xid goes to the kernel log.
    pub fn update(
        &self,
        card: &CardSpec,
        change: impl FnOnce(&mut CardState),
    ) -> io::Result<CardState> {
        let path = self.state_file(card);
        let file = File::options().read(true).write(true).open(path)?;
        file.lock()?;
        let old_text = io::read_to_string(&file)?;
        let mut state: CardState = serde_json::from_str(&old_text)?;
        let was_lost = state.lost;
        let xids_before = state.xids.len();
        state.advance(card, fleet_platform::unix_ms());
        if state.lost && !was_lost {
            let xid = Xid::new(Xid::FELL_OFF_BUS, "GPU has fallen off the bus.");
            state.xids.push(xid);
        }
        change(&mut state);

        // One write covers the old text, so that a process killed here leaves a whole state.
        let new_text = serde_json::to_string(&state)?;
        let padded = format!("{new_text:width$}", width = old_text.len());
        file.write_all_at(padded.as_bytes(), 0)?;
        for xid in &state.xids[xids_before..] {
            // A test may have taken the log away.
            self.log(card, xid).ok();
        }
        Ok(state)
    }

    fn log(&self, card: &CardSpec, xid: &Xid) -> io::Result<()> {
        let Xid { number, text } = xid;
        let line = format!("NVRM: Xid (PCI:{}): {number}, {text}\n", card.profile.pci);
        let mut log = File::options().append(true).open(self.kernel_log())?;
        log.write_all(line.as_bytes())
    }
}
