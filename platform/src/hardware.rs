//! What the kernel says of a node's cards, InfiniBand ports and memory.
//!
//! Each function takes the folder where the host's `/sys` is mounted, which differs in a container.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use fleet_proto::{Health, PciCard, Port};

const NVIDIA_VENDOR_ID: &str = "0x10de";
/// The PCI classes of VGA controllers and of 3D controllers.
const GPU_CLASSES: [&str; 2] = ["0x0300", "0x0302"];
/// The counters whose sum is a port's errors.
const PORT_ERROR_COUNTERS: [&str; 4] = [
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "link_downed",
];

/// The NVIDIA cards on the PCI bus, in the order of their addresses, whatever driver holds them.
/// The error's text names what could not be read.
pub fn pci_cards(sysfs: &Path) -> io::Result<Vec<PciCard>> {
    let unreadable = |error: io::Error| {
        let sysfs = sysfs.display();
        let message = format!("{sysfs}/bus/pci/devices cannot be read: {error}");
        io::Error::new(error.kind(), message)
    };
    let mut slots = HashMap::new();
    for slot in sorted_entries(&sysfs.join("bus/pci/slots")) {
        slots.insert(read_trimmed(slot.join("address")), file_name(&slot));
    }
    let mut cards = Vec::new();
    for entry in fs::read_dir(sysfs.join("bus/pci/devices")).map_err(unreadable)? {
        let device = entry.map_err(unreadable)?.path();
        if is_nvidia_card(&device) {
            cards.push(describe_card(&device, &slots));
        }
    }
    cards.sort_by(|left, right| left.address.cmp(&right.address));
    Ok(cards)
}

fn is_nvidia_card(device: &Path) -> bool {
    let class = read_trimmed(device.join("class"));
    GPU_CLASSES.iter().any(|prefix| class.starts_with(prefix))
        && read_trimmed(device.join("vendor")) == NVIDIA_VENDOR_ID
        // A virtual function is a share of a card that is counted already.
        && !device.join("physfn").exists()
}

/// `slots` has the name of each slot by its address, which lacks the function's number.
fn describe_card(device: &Path, slots: &HashMap<String, String>) -> PciCard {
    let address = file_name(device);
    let slot = address
        .split_once('.')
        .and_then(|(slot_address, _function)| slots.get(slot_address));
    let driver = fs::read_link(device.join("driver")).unwrap_or_default();
    PciCard {
        slot: slot.cloned().unwrap_or_default(),
        driver: file_name(&driver),
        port_width: read_number(device.join("../max_link_width")),
        failure: String::new(),
        address,
    }
}

/// The InfiniBand ports of every adapter.
pub fn ports(sysfs: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for adapter in sorted_entries(&sysfs.join("class/infiniband")) {
        for port in sorted_entries(&adapter.join("ports")) {
            if read_trimmed(port.join("link_layer")) == "InfiniBand" {
                ports.push(describe_port(&adapter, &port));
            }
        }
    }
    ports
}

fn describe_port(adapter: &Path, port: &Path) -> Port {
    // Such as "200 Gb/sec (4X HDR)" or "2.5 Gb/sec (1X SDR)".
    let rate = read_trimmed(port.join("rate"));
    let whole_gbit = rate.split([' ', '.']).next().unwrap_or_default();
    let counter = |name: &str| read_number(port.join("counters").join(name));
    let error_counts = PORT_ERROR_COUNTERS.into_iter().filter_map(counter);
    Port {
        name: format!("{}/{}", file_name(adapter), file_name(port)),
        active: read_trimmed(port.join("state")).ends_with("ACTIVE"),
        gbit_per_s: whole_gbit.parse().unwrap_or(0),
        errors: error_counts.fold(0, u64::saturating_add),
        link_downs: counter("link_downed"),
    }
}

/// The ECC errors of the host's memory as EDAC counts them, over all memory controllers.
pub fn host_health(sysfs: &Path) -> Health {
    let controllers = sorted_entries(&sysfs.join("devices/system/edac/mc"));
    let total = |file: &str| {
        controllers
            .iter()
            .filter_map(|controller| read_number(controller.join(file)))
            .reduce(u64::saturating_add)
    };
    Health {
        ecc_corrected: total("ce_count"),
        ecc_uncorrected: total("ue_count"),
        ..Health::default()
    }
}

/// A file's text without the space around it. A file that cannot be read counts as empty.
pub(crate) fn read_trimmed(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

pub(crate) fn read_number<T: FromStr>(path: PathBuf) -> Option<T> {
    read_trimmed(path).parse().ok()
}

pub(crate) fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into()
}

/// A folder that cannot be read counts as empty.
pub(crate) fn sorted_entries(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Vec::new();
    };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
