//! The adapter that a port belongs to, and the GPU that is nearest to it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::hardware::{file_name, pci_cards, read_trimmed, sorted_entries};

/// What the product data of an HGX B200's or B300's bridge to its NVLink switches contains.
const NVLINK_BRIDGE_MARK: &[u8] = b"SMDL=SW_MNG";

/// Whether each PCI function has that mark. Product data is slow to read, and never changes.
static IS_MARKED: Mutex<BTreeMap<PathBuf, bool>> = Mutex::new(BTreeMap::new());

/// The device behind an interface or an RDMA device. A virtual one has none.
pub(super) struct Adapter {
    /// The folder of its PCI function, with every bridge above it in the path.
    pci: Option<PathBuf>,
    driver: String,
}

impl Adapter {
    /// The adapter of an entry in `class/net` or `class/infiniband`.
    pub(super) fn of(class_entry: &Path) -> Self {
        let device = fs::canonicalize(class_entry.join("device")).unwrap_or_default();
        // A virtio device or a subfunction lies one level below its PCI function.
        let mut candidates = device.ancestors().take(2);
        let pci = candidates.find(|folder| is_pci_address(&file_name(folder)));
        let driver = fs::read_link(class_entry.join("device/driver")).unwrap_or_default();
        Self {
            pci: pci.map(Path::to_owned),
            driver: file_name(&driver),
        }
    }

    pub(super) fn pci_address(&self) -> String {
        self.pci.as_deref().map(file_name).unwrap_or_default()
    }

    /// Whether it only manages the node's own NVLink switches, and so reaches no other node. Only
    /// some functions of such an adapter say so, and only to root.
    pub(super) fn is_nvlink_bridge(&self) -> bool {
        let Some(pci) = &self.pci else {
            return false;
        };
        let mut functions = sorted_entries(pci.parent().unwrap_or(pci));
        functions.retain(|other| other.file_stem() == pci.file_stem());
        functions.into_iter().any(has_nvlink_bridge_mark)
    }

    /// Such as `mlx5_core 15b3:1021`.
    pub(super) fn model(&self) -> Option<String> {
        let id = |file: &str| {
            let text = read_trimmed(self.pci.as_ref()?.join(file));
            text.strip_prefix("0x").map(str::to_owned)
        };
        let model = match id("vendor").zip(id("device")) {
            Some((vendor, device)) => format!("{} {vendor}:{device}", self.driver),
            None => self.driver.clone(),
        };
        (!model.is_empty()).then(|| model.trim().into())
    }
}

fn has_nvlink_bridge_mark(function: PathBuf) -> bool {
    let mut known = IS_MARKED.lock().unwrap_or_else(PoisonError::into_inner);
    *known.entry(function).or_insert_with_key(|function| {
        let product_data = fs::read(function.join("vpd")).unwrap_or_default();
        let mut pieces = product_data.windows(NVLINK_BRIDGE_MARK.len());
        pieces.any(|piece| piece == NVLINK_BRIDGE_MARK)
    })
}

/// Whether it has the form 0000:3b:00.0.
fn is_pci_address(name: &str) -> bool {
    let parts: Vec<_> = name.split([':', '.']).collect();
    let is_hex = |part: &&str| u32::from_str_radix(part, 16).is_ok();
    parts.len() == 4 && parts.iter().all(is_hex)
}

/// The node's GPUs, to be matched with its adapters.
pub(super) struct Gpus(Vec<Gpu>);

struct Gpu {
    address: String,
    folder: PathBuf,
    /// How many ports it has been matched with.
    ports: usize,
}

impl Gpus {
    pub(super) fn find(sysfs: &Path) -> Self {
        let cards = pci_cards(sysfs).unwrap_or_default();
        let gpus = cards.into_iter().map(|card| {
            let link = sysfs.join("bus/pci/devices").join(&card.address);
            Gpu {
                address: card.address,
                folder: fs::canonicalize(link).unwrap_or_default(),
                ports: 0,
            }
        });
        Self(gpus.collect())
    }

    /// The address of the GPU that shares the most PCI bridges with `adapter`. Of several, it is
    /// the one with the fewest ports so far. One that shares none is left out, as NCCL leaves it
    /// out: peer traffic through the processor is slow on sound nodes.
    pub(super) fn match_with(&mut self, adapter: &Adapter) -> Option<String> {
        let pci = adapter.pci.as_ref()?;
        let shared_bridges = |gpu: &Gpu| {
            let above_both = pci
                .ancestors()
                .filter(|above| gpu.folder.starts_with(above));
            let bridges = above_both.filter(|above| is_pci_address(&file_name(above)));
            bridges.count()
        };
        let near = self.0.iter_mut().filter(|gpu| shared_bridges(gpu) > 0);
        let nearest = near.min_by_key(|gpu| (Reverse(shared_bridges(gpu)), gpu.ports))?;
        nearest.ports += 1;
        Some(nearest.address.clone())
    }
}
