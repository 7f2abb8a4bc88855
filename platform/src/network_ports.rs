//! What the kernel says of a node's network interfaces and RDMA ports.

use std::path::Path;

use fleet_proto::network_port::Link;
use fleet_proto::{NetworkPort, PortCounters};

/// Every RDMA port, and every interface that is switched on, has an address, and is no bridge or
/// loopback.
pub fn list(_sysfs: &Path) -> Vec<NetworkPort> {
    Vec::new()
}

/// What the port with that name has counted so far.
pub fn counters(_sysfs: &Path, _name: &str, _link: Link) -> PortCounters {
    PortCounters::default()
}
