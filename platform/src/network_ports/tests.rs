//! Ports in made-up trees of sysfs.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::symlink;

use nix::ifaddrs::InterfaceAddress;
use nix::net::if_::InterfaceFlags;
use tempfile::TempDir;

use super::addresses::{Address, gather};
use super::*;

struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Writes files, given as `name=text;name=text`.
    fn write(&self, folder: &str, files: &str) {
        for file in files.split(';') {
            let (name, text) = file.split_once('=').unwrap();
            let path = self.0.path().join(folder).join(name.trim());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
    }

    fn link(&self, from: &str, to: &str) {
        let from = self.0.path().join(from);
        fs::create_dir_all(from.parent().unwrap()).unwrap();
        symlink(self.0.path().join(to), from).unwrap();
    }

    fn adapter(&self, class_entry: &str, pci_path: &str) {
        let device = format!("devices/{pci_path}");
        self.write(&device, "vendor=0x15b3; device=0x1021");
        self.link(&format!("{device}/driver"), "bus/pci/drivers/mlx5_core");
        self.link(&format!("class/{class_entry}/device"), &device);
    }

    fn gpu(&self, pci_path: &str) {
        let device = format!("devices/{pci_path}");
        self.write(&device, "vendor=0x10de; class=0x030200");
        let address = pci_path.rsplit('/').next().unwrap();
        self.link(&format!("bus/pci/devices/{address}"), &device);
    }

    fn list(&self, interfaces: &[Interface]) -> Vec<NetworkPort> {
        let ports = list_with(self.0.path(), interfaces);
        for port in &ports {
            let read_alone = counters(self.0.path(), &port.name, port.link());
            assert_eq!(port.counters, Some(read_alone), "{}", port.name);
        }
        ports
    }
}

fn interface(name: &str, kind: &str) -> Interface {
    let ip = [10, 0, 0, 1].into();
    Interface {
        name: name.into(),
        addresses: vec![Address { ip, prefix: 24 }],
        has_carrier: true,
        kind: kind.into(),
        mtu: 1400,
        hardware_address: "02:00:00:00:00:01".into(),
    }
}

fn counted(errors: u64, link_downs: u64, retransmissions: Option<u64>) -> Option<PortCounters> {
    Some(PortCounters {
        errors: Some(errors),
        link_downs: Some(link_downs),
        sent_packets: Some(100),
        received_packets: Some(200),
        retransmissions,
    })
}

#[test]
fn addresses_are_gathered_under_their_interface() {
    let up = InterfaceFlags::IFF_UP;
    let entry = |name: &str, flags, ip: &str, mask: &str| {
        let storage = |text: &str| SocketAddr::new(text.parse::<IpAddr>().unwrap(), 0).into();
        InterfaceAddress {
            interface_name: name.into(),
            flags,
            address: Some(storage(ip)),
            netmask: Some(storage(mask)),
            broadcast: None,
            destination: None,
        }
    };
    let entries = [
        entry(
            "lo",
            up | InterfaceFlags::IFF_LOOPBACK,
            "127.0.0.1",
            "255.0.0.0",
        ),
        entry("off", InterfaceFlags::empty(), "10.1.0.1", "255.0.0.0"),
        entry("eth0", up, "fe80::1", "ffff::"),
        entry("eth0", up, "fd00::1", "ffff:ffff::"),
        entry("eth0:1", up, "10.0.0.1", "255.255.254.0"),
    ];
    let found = gather(entries.into_iter());
    assert_eq!(found.keys().collect::<Vec<_>>(), ["eth0"]);
    assert_eq!(found["eth0"].address_texts(), ["10.0.0.1/23", "fd00::1/32"]);
    assert!(!found["eth0"].has_carrier);
    assert!(found["eth0"].addresses[0].reaches([10, 0, 1, 9].into()));
    assert!(!found["eth0"].addresses[0].reaches([10, 0, 2, 9].into()));
}

#[test]
fn an_interface_counts_damage_and_not_congestion() {
    let tree = Tree::new();
    tree.adapter("net/eth0", "pci0000:3a/0000:3b:00.0");
    tree.write(
        "class/net/eth0",
        "carrier=0; speed=25000; mtu=9000; address=aa:bb; carrier_down_count=3",
    );
    tree.write(
        "class/net/eth0/statistics",
        "rx_crc_errors=4; rx_frame_errors=1; rx_errors=90; rx_missed_errors=85; rx_dropped=7;
         tx_packets=100; rx_packets=200",
    );
    let expected = NetworkPort {
        name: "eth0".into(),
        mbit_per_s: 25_000,
        mtu: 9000,
        addresses: vec!["10.0.0.1/24".into()],
        pci_address: "0000:3b:00.0".into(),
        hardware_address: "aa:bb".into(),
        model: "mlx5_core 15b3:1021".into(),
        counters: counted(5, 3, None),
        ..NetworkPort::default()
    };
    assert_eq!(tree.list(&[interface("eth0", "")]), [expected]);
}

#[test]
fn what_sysfs_lacks_comes_from_the_kernel_and_bridges_are_left_out() {
    let tree = Tree::new();
    tree.write("class/net/br0/bridge", "stp_state=0");
    let unaddressed = Interface {
        addresses: Vec::new(),
        ..interface("eth9", "")
    };
    let ports = tree.list(&[
        interface("br0", ""),
        interface("docker0", "bridge"),
        interface("eth0", "veth"),
        unaddressed,
    ]);
    let [port] = &ports[..] else {
        panic!("{ports:?}");
    };
    assert!(port.up);
    assert_eq!((port.mtu, port.mbit_per_s), (1400, 0));
    assert_eq!(port.model, "veth");
    assert_eq!(port.hardware_address, "02:00:00:00:00:01");
    assert_eq!(port.counters, Some(PortCounters::default()));
}

#[test]
fn an_infiniband_adapter_has_a_port_for_each_cable() {
    let tree = Tree::new();
    tree.adapter("infiniband/mlx4_0", "pci0000:3a/0000:3b:00.0");
    let device = "class/infiniband/mlx4_0";
    tree.write(
        device,
        "node_type=1: CA; device/net/ib0/dev_port=0; device/net/ib1/dev_port=1;
         ports/1/link_layer=InfiniBand; ports/1/state=1: DOWN; ports/1/rate=10 Gb/sec (4X SDR)",
    );
    tree.write(
        &format!("{device}/ports/2"),
        "link_layer=InfiniBand; state=4: ACTIVE; rate=2.5 Gb/sec (1X SDR);
         gids/0=fe80:0000:0000:0000:0002:c903:00f9:bfa2;
         counters/symbol_error=1; counters/port_rcv_errors=2; counters/link_error_recovery=4;
         counters/link_downed=8; counters/port_xmit_discards=16;
         counters/port_xmit_packets=100; counters/port_rcv_packets=200;
         hw_counters/packet_seq_err=5; hw_counters/local_ack_timeout_err=6;
         hw_counters/out_of_sequence=50",
    );
    let ports = tree.list(&[]);
    assert_eq!(ports[0].name, "mlx4_0");
    assert_eq!((ports[0].up, ports[0].mbit_per_s), (false, 0));
    let second = NetworkPort {
        name: "mlx4_0:2".into(),
        link: Link::Infiniband.into(),
        up: true,
        mbit_per_s: 2500,
        interface: "ib1".into(),
        pci_address: "0000:3b:00.0".into(),
        hardware_address: "0002:c903:00f9:bfa2".into(),
        model: "mlx5_core 15b3:1021".into(),
        counters: counted(7, 8, Some(11)),
        ..NetworkPort::default()
    };
    assert_eq!(ports[1..], [second]);
}

#[test]
fn roce_has_the_addresses_of_its_vlan_and_the_errors_of_its_cable() {
    let tree = Tree::new();
    tree.write(
        "class/infiniband/bnxt_re0/ports/1",
        "link_layer=Ethernet; state=4: ACTIVE; rate=400 Gb/sec (4X NDR);
         gid_attrs/ndevs/0=eth0; gid_attrs/ndevs/2=eth0.7; gid_attrs/ndevs/10=eth0.9;
         hw_counters/tx_pkts=100; hw_counters/rx_pkts=200;
         hw_counters/to_retransmits=1; hw_counters/seq_err_naks_rcvd=2",
    );
    tree.write(
        "class/net/eth0",
        "carrier_down_count=6; statistics/rx_crc_errors=9",
    );
    let port = &tree.list(&[interface("eth0.7", "vlan"), interface("eth0.9", "vlan")])[0];
    assert_eq!((port.link(), port.mbit_per_s), (Link::Roce, 400_000));
    assert_eq!((port.interface.as_str(), port.mtu), ("eth0.7", 1400));
    assert_eq!(port.addresses, ["10.0.0.1/24"]);
    assert_eq!(port.counters, counted(9, 6, Some(3)));
}

#[test]
fn soft_roce_is_listed_and_efa_and_iwarp_are_not() {
    let tree = Tree::new();
    tree.write(
        "class/infiniband",
        "efa_0/node_type=7: unspecified; efa_0/ports/1/link_layer=Unknown;
         cxgb4_0/node_type=4: RNIC; cxgb4_0/ports/1/link_layer=Ethernet;
         rxe0/node_type=1: CA; rxe0/parent=eth0",
    );
    tree.write(
        "class/infiniband/rxe0/ports/1",
        "link_layer=Ethernet; state=4: ACTIVE; rate=2.5 Gb/sec (1X SDR);
         hw_counters/sent_pkts=100; hw_counters/rcvd_pkts=200;
         hw_counters/rcvd_seq_err=71; hw_counters/completer_retry_err=75",
    );
    tree.write(
        "class/net/eth0",
        "speed=-1; carrier_down_count=1; statistics/rx_crc_errors=0",
    );
    let ports = tree.list(&[]);
    let [port] = &ports[..] else {
        panic!("{ports:?}");
    };
    assert_eq!((port.name.as_str(), port.model.as_str()), ("rxe0", "rxe"));
    assert_eq!((port.interface.as_str(), port.mbit_per_s), ("eth0", 0));
    assert_eq!(port.counters, counted(0, 1, Some(75)));
}

#[test]
fn the_nearest_gpu_shares_a_pcie_switch() {
    let tree = Tree::new();
    let switch = "pci0000:40/0000:40:01.0/0000:41:00.0";
    tree.gpu("pci0000:80/0000:80:02.0/0000:82:00.0");
    tree.gpu(&format!("{switch}/0000:42:00.0/0000:43:00.0"));
    tree.gpu(&format!("{switch}/0000:42:01.0/0000:44:00.0"));
    let adapters = [
        format!("{switch}/0000:42:02.0/0000:45:00.0"),
        format!("{switch}/0000:42:03.0/0000:46:00.0"),
        "pci0000:80/0000:81:00.0".into(),
    ];
    for (index, pci_path) in adapters.iter().enumerate() {
        let entry = format!("infiniband/mlx5_{index}");
        tree.adapter(&entry, pci_path);
        tree.write(&format!("class/{entry}"), "ports/1/link_layer=InfiniBand");
    }
    let gpus: Vec<_> = tree
        .list(&[])
        .into_iter()
        .map(|port| port.nearest_gpu)
        .collect();
    assert_eq!(gpus, ["0000:43:00.0", "0000:44:00.0", ""]);
}

#[test]
fn ports_that_only_manage_a_fabric_are_left_out() {
    let tree = Tree::new();
    for (name, function) in [
        ("mlx5_0", "0000:05:00.0"),
        ("mlx5_1", "0000:05:00.1"),
        ("mlx5_2", "0000:06:00.0"),
        ("smi0", "0000:07:00.0"),
    ] {
        tree.adapter(
            &format!("infiniband/{name}"),
            &format!("pci0000:00/{function}"),
        );
        tree.write(
            &format!("class/infiniband/{name}"),
            "ports/1/link_layer=InfiniBand",
        );
    }
    tree.write(
        "devices/pci0000:00/0000:05:00.1",
        "vpd=MLX:SMDL=SW_MNG:MODL=C7010Z",
    );
    let names: Vec<_> = tree.list(&[]).into_iter().map(|port| port.name).collect();
    assert_eq!(names, ["mlx5_2"]);
}

#[test]
fn a_bond_says_how_many_cables_share_its_traffic() {
    let tree = Tree::new();
    tree.write(
        "class/net",
        "bond0/lower_eth0=; bond0/lower_eth1=; bond0/bonding/mode=802.3ad 4; bond0.7/lower_bond0=;
         bond1/lower_eth2=; bond1/lower_eth3=; bond1/bonding/mode=active-backup 1;
         eth4.7/lower_eth4=; eth4/mtu=1500;
         br0.7/lower_br0=; br0/bridge/stp_state=0; br0/lower_eth5=; br0/lower_tap0=",
    );
    let names = ["bond0", "bond0.7", "bond1", "br0.7", "eth4.7"];
    let ports = tree.list(&names.map(|name| interface(name, "")));
    let cables: Vec<_> = ports.iter().map(|port| port.bonded_cables).collect();
    assert_eq!(cables, [2, 2, 0, 0, 0]);
}

#[test]
fn roce_has_the_rate_of_its_interface() {
    let tree = Tree::new();
    tree.write(
        "class/infiniband/bnxt_re0/ports/1",
        "link_layer=Ethernet; state=4: ACTIVE; rate=100 Gb/sec (4X EDR); gid_attrs/ndevs/0=eth0",
    );
    tree.write("class/net/eth0", "speed=50000");
    assert_eq!(tree.list(&[])[0].mbit_per_s, 50_000);
}
