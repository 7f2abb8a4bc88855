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
/// The kernel gives 0 or 255 for a port that does not state its lanes, as a virtual one may not.
const LINK_WIDTHS: std::ops::RangeInclusive<u32> = 1..=32;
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
    // A domain has four hexadecimal digits or more.
    cards.sort_by_key(|card| (card.address.len(), card.address.clone()));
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
        port_width: read_number(device.join("../max_link_width"))
            .filter(|lanes| LINK_WIDTHS.contains(lanes)),
        failure: String::new(),
        address,
    }
}

/// The N of a card's `/dev/nvidiaN`, as NVIDIA's driver gives it in `/proc`.
pub fn device_minor(card: &PciCard) -> Option<u32> {
    let address = &card.address;
    let information = read_trimmed(format!("/proc/driver/nvidia/gpus/{address}/information"));
    let mut lines = information.lines();
    let minor = lines.find_map(|line| line.strip_prefix("Device Minor:"))?;
    minor.trim().parse().ok()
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
        active: is_active(&read_trimmed(port.join("state"))),
        gbit_per_s: whole_gbit.parse().unwrap_or(0),
        errors: error_counts.fold(0, u64::saturating_add),
        link_downs: counter("link_downed"),
    }
}

/// `state` is such as `4: ACTIVE`. `5: ACTIVE_DEFER` is an active port that is getting over an error.
pub(crate) fn is_active(state: &str) -> bool {
    state.contains("ACTIVE")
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

#[cfg(test)]
mod tests {
    use super::*;

    fn write(folder: &Path, files: &[(&str, &str)]) {
        fs::create_dir_all(folder).unwrap();
        for (name, line) in files {
            fs::write(folder.join(name), format!("{line}\n")).unwrap();
        }
    }

    #[test]
    fn long_domains_come_last_and_an_unknown_width_is_no_width() {
        let sysfs = tempfile::tempdir().unwrap();
        write(&sysfs.path().join("bus/pci/devices"), &[]);
        for (address, lanes) in [
            ("10000:01:00.0", "255"),
            ("c000:01:00.0", "0"),
            ("0000:01:00.0", "8"),
        ] {
            let port = sysfs.path().join(format!("port-{lanes}"));
            write(&port, &[("max_link_width", lanes)]);
            write(
                &port.join(address),
                &[("vendor", "0x10de"), ("class", "0x030200")],
            );
            let on_the_bus = sysfs.path().join("bus/pci/devices").join(address);
            std::os::unix::fs::symlink(port.join(address), on_the_bus).unwrap();
        }
        let cards = pci_cards(sysfs.path()).unwrap();
        let found: Vec<_> = cards
            .iter()
            .map(|card| (&card.address[..2], card.port_width))
            .collect();
        assert_eq!(found, [("00", Some(8)), ("c0", None), ("10", None)]);
    }

    #[test]
    fn a_port_that_is_recovering_is_active_and_a_counter_may_be_missing() {
        let sysfs = tempfile::tempdir().unwrap();
        let port = sysfs.path().join("class/infiniband/mlx5_0/ports/1");
        write(
            &port,
            &[("link_layer", "InfiniBand"), ("state", "5: ACTIVE_DEFER")],
        );
        write(&port.join("counters"), &[("link_downed", "N/A (no PMA)")]);
        let found = &ports(sysfs.path())[0];
        assert!(found.active && found.link_downs.is_none());
    }
}
