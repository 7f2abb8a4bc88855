//! The interfaces of this process's own network namespace, which sysfs may not show.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use crate::netlink::{self, attribute, u32_at};

/// The size of `ifinfomsg`.
const LINK_HEADER_BYTES: usize = 16;

/// An interface that is switched on, and is no loopback.
#[derive(Clone, Debug, Default)]
pub(crate) struct Interface {
    pub name: String,
    /// IPv4 first. Link-local IPv6 addresses are left out.
    pub addresses: Vec<Address>,
    pub has_carrier: bool,
    /// The kind of a virtual interface, such as bridge or veth.
    pub kind: String,
    pub mtu: u32,
    pub hardware_address: String,
}

/// An address, with the length of its subnet's prefix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub ip: IpAddr,
    pub prefix: u32,
}

impl Address {
    /// Whether `other` is in its subnet.
    pub(crate) fn reaches(self, other: IpAddr) -> bool {
        let shared_bits = match (self.ip, other) {
            (IpAddr::V4(own), IpAddr::V4(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(own), IpAddr::V6(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        shared_bits >= self.prefix
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.ip, self.prefix)
    }
}

impl Interface {
    pub(super) fn address_texts(&self) -> Vec<String> {
        self.addresses.iter().map(Address::to_string).collect()
    }
}

/// The interfaces that are switched on, in the order of their names.
pub(crate) fn switched_on() -> Vec<Interface> {
    let mut by_name = gather(getifaddrs().into_iter().flatten());
    let request = [0; LINK_HEADER_BYTES];
    for link in netlink::ask(libc::RTM_GETLINK, libc::NLM_F_DUMP, &request).unwrap_or_default() {
        let name = text(attribute(&link, LINK_HEADER_BYTES, libc::IFLA_IFNAME));
        if let Some(interface) = by_name.get_mut(&name) {
            add_link_details(interface, &link);
        }
    }
    by_name.into_values().collect()
}

pub(super) fn gather(
    entries: impl Iterator<Item = InterfaceAddress>,
) -> BTreeMap<String, Interface> {
    let mut by_name = BTreeMap::<String, Interface>::new();
    for entry in entries {
        let flags = entry.flags;
        if !flags.contains(InterfaceFlags::IFF_UP) || flags.contains(InterfaceFlags::IFF_LOOPBACK) {
            continue;
        }
        // An address may have a label, such as eth0:1. No interface has a colon in its name.
        let name = entry.interface_name.split(':').next().unwrap_or_default();
        let interface = by_name.entry(name.into()).or_default();
        interface.name = name.into();
        interface.has_carrier = flags.contains(InterfaceFlags::IFF_LOWER_UP);
        interface.addresses.extend(address_of(&entry));
    }
    for interface in by_name.values_mut() {
        interface
            .addresses
            .sort_by_key(|address| address.ip.is_ipv6());
    }
    by_name
}

fn address_of(entry: &InterfaceAddress) -> Option<Address> {
    let ip = ip_of(entry.address?)?;
    if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        return None;
    }
    let prefix = match ip_of(entry.netmask?)? {
        IpAddr::V4(mask) => mask.to_bits().count_ones(),
        IpAddr::V6(mask) => mask.to_bits().count_ones(),
    };
    Some(Address { ip, prefix })
}

fn ip_of(address: SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

fn add_link_details(interface: &mut Interface, link: &[u8]) {
    let detail = |kind| attribute(link, LINK_HEADER_BYTES, kind).unwrap_or_default();
    interface.kind = text(attribute(
        detail(libc::IFLA_LINKINFO),
        0,
        libc::IFLA_INFO_KIND,
    ));
    interface.mtu = u32_at(detail(libc::IFLA_MTU), 0).unwrap_or(0);
    let octets = detail(libc::IFLA_ADDRESS).iter();
    let octets: Vec<_> = octets.map(|octet| format!("{octet:02x}")).collect();
    interface.hardware_address = octets.join(":");
}

fn text(value: Option<&[u8]>) -> String {
    let text = String::from_utf8_lossy(value.unwrap_or_default());
    text.trim_end_matches('\0').into()
}
