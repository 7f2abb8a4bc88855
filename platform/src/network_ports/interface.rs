//! A network interface, from `class/net`.

use std::path::{Path, PathBuf};

use fleet_proto::network_port::Link;
use fleet_proto::{NetworkPort, PortCounters};

use super::adapter::Adapter;
use super::addresses::Interface;
use super::sum_of;
use crate::hardware::{file_name, read_number, read_trimmed, sorted_entries};

/// Frames that arrived damaged. `rx_errors` would not do: many drivers add to it the frames that
/// they had no room for, and those that were longer than the MTU.
const ERRORS: [&str; 2] = ["statistics/rx_crc_errors", "statistics/rx_frame_errors"];
/// No real interface is stacked on more than this many others, as a VLAN is on a bond.
const DEEPEST_STACK: usize = 4;

fn folder(sysfs: &Path, name: &str) -> PathBuf {
    sysfs.join("class/net").join(name)
}

pub(super) fn is_bridge(sysfs: &Path, interface: &Interface) -> bool {
    interface.kind == "bridge" || folder(sysfs, &interface.name).join("bridge").exists()
}

/// Describes it from sysfs, and from `interface` where sysfs lacks it.
pub(super) fn describe(sysfs: &Path, interface: &Interface) -> NetworkPort {
    let folder = folder(sysfs, &interface.name);
    let adapter = Adapter::of(&folder);
    let carrier = read_number::<u8>(folder.join("carrier"));
    // An unknown speed is -1, which old kernels write as if it had no sign.
    let speed = read_number::<i32>(folder.join("speed")).unwrap_or(0);
    let hardware_address = read_trimmed(folder.join("address"));
    NetworkPort {
        name: interface.name.clone(),
        link: Link::Ip.into(),
        up: carrier.map_or(interface.has_carrier, |carrier| carrier == 1),
        mbit_per_s: speed.try_into().unwrap_or(0),
        mtu: read_number(folder.join("mtu")).unwrap_or(interface.mtu),
        addresses: interface.address_texts(),
        interface: String::new(),
        pci_address: adapter.pci_address(),
        hardware_address: if hardware_address.is_empty() {
            interface.hardware_address.clone()
        } else {
            hardware_address
        },
        model: adapter.model().unwrap_or_else(|| interface.kind.clone()),
        nearest_gpu: String::new(),
        counters: Some(counters(sysfs, &interface.name)),
        bonded_cables: bonded_cables(sysfs, &interface.name),
    }
}

/// How many members of the bond at or below the interface carry traffic, or 0 if only one does.
fn bonded_cables(sysfs: &Path, name: &str) -> u32 {
    let mut own = folder(sysfs, name);
    for _ in 0..DEEPEST_STACK {
        let entries = sorted_entries(&own);
        let lower_name =
            |entry: &PathBuf| Some(file_name(entry).strip_prefix("lower_")?.to_owned());
        let lower: Vec<_> = entries.iter().filter_map(lower_name).collect();
        match &lower[..] {
            [only] => own = folder(sysfs, only),
            // A bridge has its members below it too, and they lead to different places.
            _ if own.join("bridge").exists() => break,
            _ if read_trimmed(own.join("bonding/mode")).starts_with("active-backup") => break,
            members => return members.len() as u32,
        }
    }
    0
}

pub(super) fn counters(sysfs: &Path, name: &str) -> PortCounters {
    let folder = folder(sysfs, name);
    PortCounters {
        errors: sum_of(&folder, &ERRORS),
        link_downs: read_number(folder.join("carrier_down_count")),
        sent_packets: read_number(folder.join("statistics/tx_packets")),
        received_packets: read_number(folder.join("statistics/rx_packets")),
        retransmissions: None,
    }
}
