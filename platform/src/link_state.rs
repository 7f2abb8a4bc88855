//! A quick look at one port's link, which tells a lost link from what an operator has done.
//!
//! It reads a few small files, and is meant to be called every few seconds.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use fleet_proto::NetworkPort;
use fleet_proto::network_port::Link;

use crate::hardware::read_trimmed;

/// The bit of an interface's flags that `ip link set up` sets.
const IFF_UP: u32 = 0x1;
/// The `type` of an interface for IP over InfiniBand.
const ARPHRD_INFINIBAND: &str = "32";
/// What a read of the PCI bus gives where no device answers.
const NO_VENDOR: [u8; 2] = [0xff, 0xff];

/// What has become of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    /// It has a link. An InfiniBand port that waits for its subnet manager has one too.
    Up,
    /// It is switched on, and has no link.
    Down,
    /// Someone has switched it off.
    SwitchedOff,
    /// It is not listed, but its adapter is on the bus. So its driver was unloaded, or it was
    /// renamed or moved into a container.
    Unlisted,
    /// Its adapter has left the PCI bus, or no longer answers there.
    Gone,
}

/// One look at a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkReading {
    /// Its state at that moment.
    pub state: LinkState,
    /// How often it has lost its link, if it counts that.
    pub losses: Option<u64>,
    /// A text that changes when its interface is made anew or given another MTU. Drivers drop the
    /// link for either.
    pub setup: String,
}

/// Whether the port has a cable of its own, which a virtual function, a veth, a bond and a
/// wireless interface have not. IP over InfiniBand uses the cable of an RDMA port.
pub fn has_own_cable(sysfs: &Path, port: &NetworkPort) -> bool {
    let folder = device_folder(sysfs, port);
    !port.pci_address.is_empty()
        && folder.join("device").exists()
        && !folder.join("device/physfn").exists()
        && !folder.join("phy80211").exists()
        && read_trimmed(folder.join("type")) != ARPHRD_INFINIBAND
}

/// Reads the link of a port that was listed at some time.
pub fn read(sysfs: &Path, port: &NetworkPort) -> LinkReading {
    let interface = match port.link() {
        Link::Ip => port.name.as_str(),
        Link::Roce => port.interface.as_str(),
        // Its link does not depend on its interface for IP.
        Link::Infiniband => "",
    };
    let reading = if interface.is_empty() {
        read_rdma_port(&rdma_port_folder(sysfs, port))
    } else {
        read_interface(&sysfs.join("class/net").join(interface))
    };
    let is_listed = device_folder(sysfs, port).exists();
    match reading.filter(|_| is_listed) {
        Some(reading) => reading,
        None => LinkReading {
            state: state_of_unlisted(sysfs, port),
            losses: None,
            setup: String::new(),
        },
    }
}

/// The device's name and the port's number, as in `mlx4_0:2`.
fn device_and_number(port: &NetworkPort) -> (&str, &str) {
    port.name.split_once(':').unwrap_or((&port.name, "1"))
}

fn device_folder(sysfs: &Path, port: &NetworkPort) -> PathBuf {
    if port.is_rdma() {
        let (device, _number) = device_and_number(port);
        sysfs.join("class/infiniband").join(device)
    } else {
        sysfs.join("class/net").join(&port.name)
    }
}

fn rdma_port_folder(sysfs: &Path, port: &NetworkPort) -> PathBuf {
    let (_device, number) = device_and_number(port);
    device_folder(sysfs, port).join("ports").join(number)
}

fn read_interface(folder: &Path) -> Option<LinkReading> {
    // The flags are read last, so that a port which is switched off meanwhile is seen to be so.
    let carrier = read_trimmed(folder.join("carrier"));
    let losses = read_trimmed(folder.join("carrier_down_count"));
    let flags = read_trimmed(folder.join("flags"));
    let flags = u32::from_str_radix(flags.strip_prefix("0x")?, 16).ok()?;
    let state = match carrier.as_str() {
        _ if flags & IFF_UP == 0 => LinkState::SwitchedOff,
        "1" => LinkState::Up,
        "0" => LinkState::Down,
        // The kernel refuses to give the carrier of an interface that is off.
        _ => LinkState::SwitchedOff,
    };
    let setup = ["ifindex", "mtu"].map(|file| read_trimmed(folder.join(file)));
    Some(LinkReading {
        state,
        losses: losses.parse().ok(),
        setup: setup.join(" "),
    })
}

fn read_rdma_port(folder: &Path) -> Option<LinkReading> {
    // Such as "4: ACTIVE". The physical state is no help: a dead module leaves it "Disabled", as an
    // operator does.
    let logical = read_trimmed(folder.join("state"));
    let losses = read_trimmed(folder.join("counters/link_downed"));
    let state = if logical.is_empty() {
        return None;
    } else if logical.ends_with("DOWN") {
        LinkState::Down
    } else {
        LinkState::Up
    };
    Some(LinkReading {
        state,
        losses: losses.parse().ok(),
        setup: String::new(),
    })
}

fn state_of_unlisted(sysfs: &Path, port: &NetworkPort) -> LinkState {
    let bus = sysfs.join("bus/pci/devices");
    let adapter = bus.join(&port.pci_address);
    // The file `vendor` is from when the adapter was found. `config` asks the adapter now.
    let mut vendor = [0; 2];
    let asked =
        File::open(adapter.join("config")).and_then(|mut file| file.read_exact(&mut vendor));
    let is_silent = asked.is_ok() && vendor == NO_VENDOR;
    if is_silent || (bus.exists() && !adapter.exists()) {
        LinkState::Gone
    } else {
        LinkState::Unlisted
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const ADAPTER: &str = "bus/pci/devices/0000:3b:00.0";

    fn write(sysfs: &Path, file: &str, bytes: impl AsRef<[u8]>) {
        let path = sysfs.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn port(name: &str, link: Link) -> NetworkPort {
        NetworkPort {
            name: name.into(),
            link: link.into(),
            interface: "eth1".into(),
            pci_address: "0000:3b:00.0".into(),
            ..NetworkPort::default()
        }
    }

    #[test]
    fn an_ethernet_link_is_lost_only_while_its_interface_is_switched_on() {
        let folder = tempfile::tempdir().unwrap();
        let sysfs = folder.path();
        write(sysfs, "class/net/eth1/carrier_down_count", "7\n");
        // A RoCE port says this whether its cable is out or its interface is off.
        write(
            sysfs,
            "class/infiniband/mlx5_0/ports/1/phys_state",
            "3: Disabled\n",
        );
        for (flags, carrier, state) in [
            ("0x1003", "1", LinkState::Up),
            ("0x1003", "0", LinkState::Down),
            ("0x1002", "", LinkState::SwitchedOff),
            ("0x1002", "0", LinkState::SwitchedOff),
        ] {
            write(sysfs, "class/net/eth1/flags", flags);
            write(sysfs, "class/net/eth1/carrier", carrier);
            for port in [port("eth1", Link::Ip), port("mlx5_0", Link::Roce)] {
                let reading = read(sysfs, &port);
                assert_eq!((reading.state, reading.losses), (state, Some(7)));
            }
        }
    }

    #[test]
    fn an_infiniband_port_without_a_subnet_manager_still_has_its_link() {
        let folder = tempfile::tempdir().unwrap();
        let sysfs = folder.path();
        for (logical, physical, state) in [
            ("4: ACTIVE", "5: LinkUp", LinkState::Up),
            ("2: INIT", "5: LinkUp", LinkState::Up),
            ("1: DOWN", "2: Polling", LinkState::Down),
            ("1: DOWN", "3: Disabled", LinkState::Down),
        ] {
            write(sysfs, "class/infiniband/mlx4_0/ports/2/state", logical);
            write(
                sysfs,
                "class/infiniband/mlx4_0/ports/2/phys_state",
                physical,
            );
            assert_eq!(
                read(sysfs, &port("mlx4_0:2", Link::Infiniband)).state,
                state
            );
        }
    }

    #[test]
    fn a_port_is_gone_only_if_its_adapter_is() {
        let folder = tempfile::tempdir().unwrap();
        let sysfs = folder.path();
        let state = || read(sysfs, &port("eth1", Link::Ip)).state;
        assert_eq!(state(), LinkState::Unlisted, "the bus cannot be read");
        write(sysfs, &format!("{ADAPTER}/config"), [0xb3, 0x15]);
        assert_eq!(state(), LinkState::Unlisted);
        write(sysfs, &format!("{ADAPTER}/config"), NO_VENDOR);
        assert_eq!(state(), LinkState::Gone);
        fs::remove_dir_all(sysfs.join(ADAPTER)).unwrap();
        assert_eq!(state(), LinkState::Gone);
    }

    #[test]
    fn only_a_wired_physical_port_has_its_own_cable() {
        let folder = tempfile::tempdir().unwrap();
        let sysfs = folder.path();
        for file in [
            "eth1/device/vendor",
            "veth1/flags",
            "eth1v0/device/physfn/vendor",
            "wlan0/device/vendor",
            "wlan0/phy80211/name",
            "ib0.8001/device/vendor",
        ] {
            write(sysfs, &format!("class/net/{file}"), "");
        }
        write(sysfs, "class/net/ib0.8001/type", "32\n");
        let names = ["eth1", "veth1", "eth1v0", "wlan0", "ib0.8001"];
        let found = names.map(|name| has_own_cable(sysfs, &port(name, Link::Ip)));
        assert_eq!(found, [true, false, false, false, false]);
    }
}
