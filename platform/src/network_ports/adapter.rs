//! The adapter that a port belongs to, and the GPU that is nearest to it.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use crate::hardware::{file_name, pci_cards, read_trimmed};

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
    numa_node: String,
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
                numa_node: read_trimmed(link.join("numa_node")),
                folder: fs::canonicalize(link).unwrap_or_default(),
                ports: 0,
            }
        });
        Self(gpus.collect())
    }

    /// The address of the GPU that shares the longest PCI path with `adapter`. Of several, one on
    /// its NUMA node comes first, and then the one with the fewest ports so far.
    pub(super) fn match_with(&mut self, adapter: &Adapter) -> Option<String> {
        let pci = adapter.pci.as_ref()?;
        let numa_node = read_trimmed(pci.join("numa_node"));
        let nearest = self.0.iter_mut().min_by_key(|gpu| {
            let levels = pci.components().zip(gpu.folder.components());
            let shared = levels.take_while(|(left, right)| left == right).count();
            (Reverse(shared), gpu.numa_node != numa_node, gpu.ports)
        })?;
        nearest.ports += 1;
        Some(nearest.address.clone())
    }
}
