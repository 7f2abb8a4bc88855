//! InfiniBand and RoCE ports, from `class/infiniband`.

use std::path::{Path, PathBuf};

use fleet_proto::network_port::Link;
use fleet_proto::{NetworkPort, PortCounters};

use super::adapter::{Adapter, Gpus};
use super::addresses::Interface;
use super::{interface, sum_of};
use crate::hardware::{file_name, read_number, read_trimmed, sorted_entries};

/// Signs of damage on an InfiniBand link. Discards and overruns come of congestion.
const INFINIBAND_ERRORS: [&str; 4] = [
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/link_error_recovery",
    "counters/local_link_integrity_errors",
];
/// The times that a requester had to send again, under each driver's names.
const RETRANSMISSIONS: [&[&str]; 3] = [
    // mlx5. On RoCE it may send again before the time-out, and counts that apart.
    &[
        "hw_counters/packet_seq_err",
        "hw_counters/implied_nak_seq_err",
        "hw_counters/local_ack_timeout_err",
        "hw_counters/roce_adp_retrans",
    ],
    // bnxt_re.
    &[
        "hw_counters/seq_err_naks_rcvd",
        "hw_counters/to_retransmits",
    ],
    // rxe counts every retry here, so to add rcvd_seq_err would count the gaps twice.
    &["hw_counters/completer_retry_err"],
];
/// The first of these that exists counts: bnxt_re's, rxe's, and then the standard one.
const SENT_PACKETS: [&str; 3] = [
    "hw_counters/tx_pkts",
    "hw_counters/sent_pkts",
    "counters/port_xmit_packets",
];
const RECEIVED_PACKETS: [&str; 3] = [
    "hw_counters/rx_pkts",
    "hw_counters/rcvd_pkts",
    "counters/port_rcv_packets",
];
const MBIT_PER_GBIT: f64 = 1000.0;

/// One port of an RDMA device.
struct Port {
    device: PathBuf,
    /// Rises from 1.
    number: u32,
}

pub(super) fn list(sysfs: &Path, interfaces: &[Interface]) -> Vec<NetworkPort> {
    let mut ports = Vec::new();
    let mut gpus = None;
    for device in sorted_entries(&sysfs.join("class/infiniband")) {
        let adapter = Adapter::of(&device);
        if !carries_jobs_traffic(&device) || adapter.is_nvlink_bridge() {
            continue;
        }
        for number in numbered_entries(&device.join("ports")) {
            let device = device.clone();
            let Some(mut port) = describe(sysfs, &Port { device, number }, interfaces) else {
                continue;
            };
            let gpus = gpus.get_or_insert_with(|| Gpus::find(sysfs));
            port.nearest_gpu = gpus.match_with(&adapter).unwrap_or_default();
            port.pci_address = adapter.pci_address();
            if port.model.is_empty() {
                port.model = adapter.model().unwrap_or_default();
            }
            ports.push(port);
        }
    }
    ports
}

/// Only a channel adapter has the reliable connections of InfiniBand. iWARP is an RNIC, and EFA's
/// type is unspecified. A ConnectX-8 also has a device called smiN, which only manages the subnet.
fn carries_jobs_traffic(device: &Path) -> bool {
    let node_type = read_trimmed(device.join("node_type"));
    let is_channel_adapter = node_type.is_empty() || node_type.ends_with(": CA");
    is_channel_adapter && !file_name(device).starts_with("smi")
}

/// Describes all but its adapter.
fn describe(sysfs: &Path, port: &Port, interfaces: &[Interface]) -> Option<NetworkPort> {
    let folder = port.folder();
    let link = match read_trimmed(folder.join("link_layer")).as_str() {
        "InfiniBand" => Link::Infiniband,
        "Ethernet" => Link::Roce,
        _ => return None,
    };
    let up = crate::hardware::is_active(&read_trimmed(folder.join("state")));
    let mut described = NetworkPort {
        name: port.name(),
        link: link.into(),
        up,
        // A port with no link still states a rate.
        mbit_per_s: if up { port.mbit_per_s() } else { 0 },
        counters: Some(port.counters(sysfs, link)),
        ..NetworkPort::default()
    };
    if link == Link::Infiniband {
        described.interface = port.own_interface().unwrap_or_default();
        described.hardware_address = port.guid();
    } else if let Some(carrier) = port.addressed_interface(interfaces) {
        let carrier = interface::describe(sysfs, &carrier);
        described.interface = carrier.name;
        described.mtu = carrier.mtu;
        described.addresses = carrier.addresses;
        described.hardware_address = carrier.hardware_address;
        described.bonded_cables = carrier.bonded_cables;
        // Some drivers round the rate to one of InfiniBand's, and soft RoCE makes one up.
        let is_software = port.software_parent().is_some();
        if is_software || (up && carrier.mbit_per_s > 0) {
            described.mbit_per_s = carrier.mbit_per_s;
        }
        if is_software {
            described.model = "rxe".into();
        }
    }
    Some(described)
}

pub(super) fn counters(sysfs: &Path, name: &str, link: Link) -> PortCounters {
    let numbered = name.rsplit_once(':');
    let numbered = numbered.and_then(|(device, number)| Some((device, number.parse().ok()?)));
    let (device, number) = numbered.unwrap_or((name, 1));
    let device = sysfs.join("class/infiniband").join(device);
    Port { device, number }.counters(sysfs, link)
}

impl Port {
    fn folder(&self) -> PathBuf {
        self.device.join(format!("ports/{}", self.number))
    }

    fn name(&self) -> String {
        let device = file_name(&self.device);
        match self.number {
            1 => device,
            number => format!("{device}:{number}"),
        }
    }

    fn mbit_per_s(&self) -> u64 {
        // Such as "200 Gb/sec (4X HDR)" or "2.5 Gb/sec (1X SDR)".
        let rate = read_trimmed(self.folder().join("rate"));
        let gbit = rate.split(' ').next().unwrap_or_default();
        (gbit.parse().unwrap_or(0.0) * MBIT_PER_GBIT) as u64
    }

    /// The lower half of its first GID.
    fn guid(&self) -> String {
        let gid = read_trimmed(self.folder().join("gids/0"));
        gid.splitn(5, ':').nth(4).unwrap_or_default().into()
    }

    /// The interface that soft RoCE runs on.
    fn software_parent(&self) -> Option<String> {
        Some(read_trimmed(self.device.join("parent"))).filter(|name| !name.is_empty())
    }

    /// The interface of each of its GIDs: first its own, and then any VLANs on that.
    fn gid_interfaces(&self) -> impl Iterator<Item = String> {
        let folder = self.folder().join("gid_attrs/ndevs");
        let indices = numbered_entries(&folder).into_iter();
        let names = indices.map(move |index| read_trimmed(folder.join(index.to_string())));
        names.filter(|name| !name.is_empty())
    }

    /// The interface that shares its cable.
    fn own_interface(&self) -> Option<String> {
        let of_same_function = || {
            let is_of_this_port = |interface: &PathBuf| {
                let from_zero = read_number::<u32>(interface.join("dev_port")).unwrap_or(0);
                from_zero.saturating_add(1) == self.number
            };
            let interfaces = sorted_entries(&self.device.join("device/net"));
            Some(file_name(&interfaces.into_iter().find(is_of_this_port)?))
        };
        let named = self
            .software_parent()
            .or_else(|| self.gid_interfaces().next());
        named.or_else(of_same_function)
    }

    /// Its own interface, or a VLAN on that if only the VLAN has an address.
    fn addressed_interface(&self, interfaces: &[Interface]) -> Option<Interface> {
        let own = self.own_interface()?;
        let with_address = |name: String| {
            let found = interfaces.iter().find(|interface| interface.name == name);
            found
                .filter(|interface| !interface.addresses.is_empty())
                .cloned()
        };
        let addressed = with_address(own.clone());
        let addressed = addressed.or_else(|| self.gid_interfaces().find_map(with_address));
        Some(addressed.unwrap_or(Interface {
            name: own,
            ..Interface::default()
        }))
    }

    fn counters(&self, sysfs: &Path, link: Link) -> PortCounters {
        let folder = self.folder();
        let first_of =
            |files: &[&str]| files.iter().find_map(|file| read_number(folder.join(file)));
        let of_cable = if link == Link::Infiniband {
            PortCounters {
                errors: sum_of(&folder, &INFINIBAND_ERRORS),
                link_downs: read_number(folder.join("counters/link_downed")),
                ..PortCounters::default()
            }
        } else {
            let name = self.own_interface();
            name.map(|name| interface::counters(sysfs, &name))
                .unwrap_or_default()
        };
        PortCounters {
            sent_packets: first_of(&SENT_PACKETS),
            received_packets: first_of(&RECEIVED_PACKETS),
            retransmissions: RETRANSMISSIONS
                .iter()
                .find_map(|files| sum_of(&folder, files)),
            ..of_cable
        }
    }
}

/// The numbers that name a folder's entries, from the lowest.
fn numbered_entries(folder: &Path) -> Vec<u32> {
    let entries = sorted_entries(folder);
    let numbers = entries
        .iter()
        .filter_map(|entry| file_name(entry).parse().ok());
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_unstable();
    numbers
}
