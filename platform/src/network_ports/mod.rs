//! What the kernel says of a node's network interfaces and RDMA ports.
//!
//! Each function takes the folder where the host's `/sys` is mounted, which differs in a container.

mod adapter;
pub(crate) mod addresses;
mod interface;
mod rdma;
#[cfg(test)]
mod tests;

use std::path::Path;

use fleet_proto::network_port::Link;
use fleet_proto::{NetworkPort, PortCounters};

use self::addresses::Interface;
use crate::hardware::read_number;

/// Every RDMA port, and every interface that is switched on, has an address, and is no bridge or
/// loopback.
pub fn list(sysfs: &Path) -> Vec<NetworkPort> {
    list_with(sysfs, &addresses::switched_on())
}

fn list_with(sysfs: &Path, interfaces: &[Interface]) -> Vec<NetworkPort> {
    let mut ports = rdma::list(sysfs, interfaces);
    for each in interfaces {
        if !each.addresses.is_empty() && !interface::is_bridge(sysfs, each) {
            ports.push(interface::describe(sysfs, each));
        }
    }
    ports
}

/// What the port with that name has counted so far.
pub fn counters(sysfs: &Path, name: &str, link: Link) -> PortCounters {
    match link {
        Link::Ip => interface::counters(sysfs, name),
        Link::Roce | Link::Infiniband => rdma::counters(sysfs, name, link),
    }
}

/// The sum of those of the files that hold a number, if any does.
fn sum_of(folder: &Path, files: &[&str]) -> Option<u64> {
    let counts = files
        .iter()
        .filter_map(|file| read_number(folder.join(file)));
    counts.reduce(u64::saturating_add)
}
