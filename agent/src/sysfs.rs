//! What the kernel says of a node's cards, InfiniBand ports and memory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use fleet_proto::{Health, PciCard, Port};

const PORT_ERRORS: [&str; 4] = [
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "link_downed",
];

pub fn read_line(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

fn entries(folder: PathBuf) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

pub fn pci_cards(sysfs: &Path) -> io::Result<Vec<PciCard>> {
    let slots: HashMap<_, _> = entries(sysfs.join("bus/pci/slots"))
        .iter()
        .map(|slot| (read_line(slot.join("address")), name(slot)))
        .collect();
    let mut cards = Vec::new();
    for device in fs::read_dir(sysfs.join("bus/pci/devices"))? {
        let path = device?.path();
        let is_gpu = ["0x0300", "0x0302"]
            .iter()
            .any(|class| read_line(path.join("class")).starts_with(class));
        // A virtual function is a share of a card that is already counted.
        if is_gpu && read_line(path.join("vendor")) == "0x10de" && !path.join("physfn").exists() {
            let address = name(&path);
            cards.push(PciCard {
                slot: address
                    .split_once('.')
                    .and_then(|(device, _)| slots.get(device))
                    .cloned()
                    .unwrap_or_default(),
                driver: fs::read_link(path.join("driver"))
                    .map(|driver| name(&driver))
                    .unwrap_or_default(),
                port_width: read_line(path.join("../max_link_width")).parse().ok(),
                failure: String::new(),
                address,
            });
        }
    }
    cards.sort_by(|left, right| left.address.cmp(&right.address));
    Ok(cards)
}

pub fn ports(sysfs: &Path) -> Vec<Port> {
    let of_adapter = |adapter: PathBuf| {
        let describe = move |port: PathBuf| Port {
            name: format!(
                "{}/{}",
                name(port.ancestors().nth(2).unwrap_or(&port)),
                name(&port)
            ),
            active: read_line(port.join("state")).ends_with("ACTIVE"),
            gbit_per_s: read_line(port.join("rate"))
                .split([' ', '.'])
                .next()
                .and_then(|rate| rate.parse().ok())
                .unwrap_or(0),
            errors: PORT_ERRORS
                .iter()
                .filter_map(|it| read_line(port.join("counters").join(it)).parse().ok())
                .fold(0, u64::saturating_add),
            link_downs: read_line(port.join("counters/link_downed")).parse().ok(),
        };
        entries(adapter.join("ports"))
            .into_iter()
            .filter(|port| read_line(port.join("link_layer")) == "InfiniBand")
            .map(describe)
    };
    entries(sysfs.join("class/infiniband"))
        .into_iter()
        .flat_map(of_adapter)
        .collect()
}

/// EDAC's counts, over all memory controllers.
pub fn host_health(sysfs: &Path) -> Health {
    let controllers = entries(sysfs.join("devices/system/edac/mc"));
    let total = |file: &str| {
        controllers
            .iter()
            .filter_map(|it| read_line(it.join(file)).parse().ok())
            .reduce(u64::saturating_add)
    };
    Health {
        ecc_corrected: total("ce_count"),
        ecc_uncorrected: total("ue_count"),
        ..Health::default()
    }
}
