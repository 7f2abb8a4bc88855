//! Writes the part of a node's sysfs that an agent reads: its cards' PCI entries, their slots, and
//! its InfiniBand ports.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use crate::card::CardSpec;
use crate::fault::Kind;
use crate::node::NodeSpec;

const NVIDIA: &str = "0x10de";
const CLASS_VGA: &str = "0x030000";
const CLASS_3D: &str = "0x030200";
const CLASS_AUDIO: &str = "0x040300";
/// The rate that the kernel shows for a port that is down.
const LOWEST_GBIT_PER_S: u32 = 10;

/// Creates the node's sysfs in the folder `root`.
pub fn create(root: &Path, node: &NodeSpec) -> io::Result<()> {
    fs::create_dir_all(root.join("bus/pci/devices"))?;
    for card in &node.cards {
        add_card(root, card)?;
    }
    for (adapter, &gbit_per_s) in node.infiniband.iter().enumerate() {
        add_infiniband_port(root, adapter, gbit_per_s)?;
    }
    Ok(())
}

fn add_card(root: &Path, card: &CardSpec) -> io::Result<()> {
    let pci = card.profile.pci.to_string();
    let slot = card.index + 1;
    let port = format!("devices/pci0000:00/0000:00:{slot:02x}.0");
    let lanes = card.wired_lanes().to_string();
    write_files(&root.join(&port), &[("max_link_width", &lanes)])?;
    let slot_folder = root.join(format!("bus/pci/slots/{slot}"));
    write_files(&slot_folder, &[("address", &pci)])?;

    let is_consumer = card.model.is_consumer();
    let gpu_class = if is_consumer { CLASS_VGA } else { CLASS_3D };
    // Function 1 is the card's audio device, which has the same vendor and is no GPU.
    for (function, class) in [(0, gpu_class), (1, CLASS_AUDIO)] {
        let address = format!("{pci}.{function}");
        let device = format!("{port}/{address}");
        write_files(&root.join(&device), &[("vendor", NVIDIA), ("class", class)])?;
        let on_the_bus = root.join("bus/pci/devices").join(address);
        symlink(format!("../../../{device}"), on_the_bus)?;
    }

    if !card.has(Kind::Missing {}) {
        let driver = root.join(format!("bus/pci/devices/{pci}.0/driver"));
        symlink("../../../../bus/pci/drivers/nvidia", driver)?;
    }
    Ok(())
}

fn add_infiniband_port(root: &Path, adapter: usize, gbit_per_s: u32) -> io::Result<()> {
    let port = root.join(format!("class/infiniband/mlx5_{adapter}/ports/1"));
    let state = match gbit_per_s {
        0 => "1: DOWN",
        _ => "4: ACTIVE",
    };
    let rate = format!("{} Gb/sec (4X)", gbit_per_s.max(LOWEST_GBIT_PER_S));
    let settings = [
        ("state", state),
        ("rate", &rate),
        ("link_layer", "InfiniBand"),
    ];
    write_files(&port, &settings)?;
    // Even a sound port has counted a few errors since the boot.
    let counters = [("symbol_error", "3"), ("link_downed", "1")];
    write_files(&port.join("counters"), &counters)
}

/// Creates a folder with files of one line each, given as pairs of a name and its line.
fn write_files(folder: &Path, files: &[(&str, &str)]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for (name, line) in files {
        fs::write(folder.join(name), format!("{line}\n"))?;
    }
    Ok(())
}
