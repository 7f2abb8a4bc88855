//! What the kernel knows of another machine on the same link, through ARP or neighbour discovery.
//!
//! Firewalls let ARP through, so it tells a machine that is cut off from one that is guarded.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use nix::net::if_::if_nametoindex;

use crate::hardware::read_number;
use crate::netlink::{self, attribute, family, octets, push_attribute, u16_at, u32_at};
use crate::network_ports::addresses;

/// The size of both `ndmsg` and `rtmsg`.
const HEADER_BYTES: usize = 12;
/// Where `ndmsg` has the interface's index, and the state.
const INDEX_OFFSET: usize = 4;
const STATE_OFFSET: usize = 8;
/// The kernel gives ages in USER_HZ, which is 100 a second.
const CLOCK_TICK: Duration = Duration::from_millis(10);
const STRICT_RP_FILTER: u32 = 1;

/// What the kernel is doing about a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It relies on an earlier answer, and will ask again later.
    Trusted,
    /// It is asking now.
    Asking,
    /// It will ask once there is a packet to send.
    Unused,
    /// It never asks: the entry is static, or the link has no ARP.
    Fixed,
}

/// An entry of the kernel's table of neighbours.
#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    /// What the kernel is doing about it.
    pub state: State,
    /// How long ago it last answered. Absent if no answer stands.
    pub answered_ago: Option<Duration>,
}

/// The entry for `address` on `interface`, if there is one. This needs no privilege.
pub fn find(interface: &str, address: IpAddr) -> io::Result<Option<Neighbour>> {
    let index = if_nametoindex(interface)?;
    let mut request = vec![0; HEADER_BYTES];
    request[0] = family(address);
    // Old kernels ignore this filter, so the answer is filtered too.
    push_attribute(&mut request, libc::NDA_IFINDEX, &index.to_ne_bytes());
    let entries = netlink::ask(libc::RTM_GETNEIGH, libc::NLM_F_DUMP, &request)?;
    let wanted = octets(address);
    let entry = entries.iter().find(|entry| {
        u32_at(entry, INDEX_OFFSET) == Some(index)
            && attribute(entry, HEADER_BYTES, libc::NDA_DST) == Some(&wanted)
    });
    Ok(entry.and_then(|entry| read_entry(entry)))
}

fn read_entry(entry: &[u8]) -> Option<Neighbour> {
    let kernel_state = u16_at(entry, STATE_OFFSET)?;
    let state = match kernel_state {
        libc::NUD_REACHABLE | libc::NUD_DELAY => State::Trusted,
        libc::NUD_INCOMPLETE | libc::NUD_PROBE => State::Asking,
        libc::NUD_PERMANENT | libc::NUD_NOARP => State::Fixed,
        _ => State::Unused,
    };
    let resolved = libc::NUD_REACHABLE | libc::NUD_DELAY | libc::NUD_STALE | libc::NUD_PROBE;
    let ticks = u32_at(attribute(entry, HEADER_BYTES, libc::NDA_CACHEINFO)?, 0)?;
    Some(Neighbour {
        state,
        answered_ago: (kernel_state & resolved != 0).then(|| CLOCK_TICK * ticks),
    })
}

/// Makes the kernel ask a [`State::Trusted`] neighbour now. Traffic to it goes on meanwhile.
/// This needs CAP_NET_ADMIN.
pub fn ask_again(interface: &str, address: IpAddr) -> io::Result<()> {
    let mut request = vec![family(address), 0, 0, 0];
    request.extend(if_nametoindex(interface)?.to_ne_bytes());
    request.extend(libc::NUD_PROBE.to_ne_bytes());
    request.resize(HEADER_BYTES, 0);
    push_attribute(&mut request, libc::NDA_DST, &octets(address));
    netlink::ask(libc::RTM_NEWNEIGH, libc::NLM_F_REPLACE, &request).map(drop)
}

/// Whether `address` is in a subnet of `interface`, so that no router lies between.
pub fn is_on_link(interface: &str, address: IpAddr) -> bool {
    let interfaces = addresses::switched_on();
    let named = interfaces.iter().filter(|each| each.name == interface);
    let mut own = named.flat_map(|each| &each.addresses);
    own.any(|own| own.reaches(address))
}

/// How a node's other interfaces bear on the ARP of one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArpSetup {
    /// The interface answers for its address, and no other does.
    Plain,
    /// Another interface in the subnet answers too, and so may draw its packets: ARP flux.
    Flux,
    /// The interface ignores the partner's requests, because the way back is through another.
    Ignores,
}

/// How this node treats the ARP requests of `partner` for `own`, an address of `interface`.
pub fn arp_setup(interface: &str, own: IpAddr, partner: IpAddr) -> ArpSetup {
    // IPv6 answers only on the interface that has the address.
    if own.is_ipv6() || own.is_loopback() {
        return ArpSetup::Plain;
    }
    let way_back = outgoing_interface(own, partner);
    let is_way_back = |name: &str| way_back.is_none() || way_back == if_nametoindex(name).ok();
    let would_answer = |name: &str| {
        let filters =
            setting(name, "arp_filter") != 0 || setting(name, "rp_filter") == STRICT_RP_FILTER;
        !filters || is_way_back(name)
    };
    if !would_answer(interface) {
        return ArpSetup::Ignores;
    }
    let answers_too = |other: &addresses::Interface| {
        other.name != interface
            && other.addresses.iter().any(|address| address.reaches(own))
            && !matches!(setting(&other.name, "arp_ignore"), 1 | 2 | 8)
            && would_answer(&other.name)
    };
    if addresses::switched_on().iter().any(answers_too) {
        ArpSetup::Flux
    } else {
        ArpSetup::Plain
    }
}

/// A setting of IPv4. The greater of the interface's own and that of all interfaces applies.
fn setting(interface: &str, name: &str) -> u32 {
    let of = |scope: &str| read_number(format!("/proc/sys/net/ipv4/conf/{scope}/{name}").into());
    of(interface).max(of("all")).unwrap_or(0)
}

/// The index of the interface that the routes choose for a packet between two IPv4 addresses.
fn outgoing_interface(from: IpAddr, to: IpAddr) -> Option<u32> {
    const HOST_PREFIX: u8 = 32;
    let mut request = vec![family(to), HOST_PREFIX, HOST_PREFIX];
    request.resize(HEADER_BYTES, 0);
    push_attribute(&mut request, libc::RTA_DST, &octets(to));
    push_attribute(&mut request, libc::RTA_SRC, &octets(from));
    let routes = netlink::ask(libc::RTM_GETROUTE, 0, &request).ok()?;
    u32_at(attribute(routes.first()?, HEADER_BYTES, libc::RTA_OIF)?, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(state: u16, ticks: u32) -> Neighbour {
        let mut entry = vec![0; STATE_OFFSET];
        entry.extend(state.to_ne_bytes());
        entry.resize(HEADER_BYTES, 0);
        push_attribute(&mut entry, libc::NDA_CACHEINFO, &ticks.to_ne_bytes());
        read_entry(&entry).unwrap()
    }

    #[test]
    fn only_a_resolved_entry_has_an_answer() {
        let reachable = entry(libc::NUD_REACHABLE, 150);
        assert_eq!(reachable.state, State::Trusted);
        assert_eq!(reachable.answered_ago, Some(Duration::from_millis(1500)));
        for unanswered in [libc::NUD_INCOMPLETE, libc::NUD_FAILED, libc::NUD_PERMANENT] {
            assert_eq!(entry(unanswered, 0).answered_ago, None);
        }
    }

    #[test]
    fn the_kernel_gives_its_routes_and_neighbours() {
        let loopback = IpAddr::from([127, 0, 0, 1]);
        assert_eq!(
            outgoing_interface(loopback, loopback),
            if_nametoindex("lo").ok()
        );
        assert!(find("lo", [127, 9, 9, 9].into()).unwrap().is_none());
    }
}
