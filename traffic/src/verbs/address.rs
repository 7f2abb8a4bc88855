//! What the two ends tell each other through the coordinator, and the route that follows from it.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use fleet_platform::neighbours::ArpSetup;
use fleet_platform::rdma::Gid;

use crate::secret::Secret;

/// Names the protocol, so that agents of two versions do not misread each other.
const TAG: &str = "verbs1";
/// Packet sequence numbers and the numbers of queue pairs have 24 bits.
pub(super) const LARGEST_NUMBER: u32 = (1 << 24) - 1;
const MTU_CODES: std::ops::RangeInclusive<u8> = 1..=5;
const ARP_SETUPS: [ArpSetup; 3] = [ArpSetup::Plain, ArpSetup::Flux, ArpSetup::Ignores];

/// All that the partner needs to connect to one end. The keys of its memory are not among that.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Endpoint {
    pub gid: Ipv6Addr,
    /// 0 on RoCE.
    pub lid: u16,
    pub needs_global_route: bool,
    /// From 1 for 256 bytes to 5 for 4,096.
    pub mtu: u8,
    /// The number of each lane's queue pair.
    pub queue_pairs: [u32; 2],
    /// The sequence number of its first packet.
    pub first_psn: u32,
    pub has_gpu_memory: bool,
    pub secret: Secret,
    /// How its node treats the partner's ARP requests, on RoCE.
    pub arp: ArpSetup,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [main, spare] = self.queue_pairs;
        write!(out, "{TAG} {} {} ", self.gid, self.lid)?;
        write!(out, "{} {} ", self.needs_global_route, self.mtu)?;
        write!(out, "{main} {spare} {} ", self.first_psn)?;
        write!(out, "{} {} ", self.has_gpu_memory, self.secret)?;
        write!(out, "{}", self.arp as u8)
    }
}

impl Endpoint {
    /// Reads what [`fmt::Display`] wrote.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let words: Vec<_> = text.split(' ').collect();
        let [
            TAG,
            gid,
            lid,
            global,
            mtu,
            main,
            spare,
            psn,
            gpu,
            secret,
            arp,
        ] = words[..]
        else {
            return None;
        };
        let number = |word: &str| word.parse().ok().filter(|&found| found <= LARGEST_NUMBER);
        Some(Self {
            gid: gid.parse().ok()?,
            lid: lid.parse().ok()?,
            needs_global_route: global.parse().ok()?,
            mtu: mtu.parse().ok().filter(|code| MTU_CODES.contains(code))?,
            queue_pairs: [number(main)?, number(spare)?],
            first_psn: number(psn)?,
            has_gpu_memory: gpu.parse().ok()?,
            secret: secret.parse().ok()?,
            arp: ARP_SETUPS
                .into_iter()
                .find(|&setup| arp.parse() == Ok(setup as u8))?,
        })
    }

    /// The IP address that a RoCE GID stands for.
    pub(super) fn ip(&self) -> IpAddr {
        self.gid.to_canonical()
    }

    pub(super) fn is_roce(&self) -> bool {
        self.lid == 0
    }

    /// Why no packet could get from here to the partner, if their addresses show that.
    pub(super) fn mismatch(&self, partner: &Self) -> Option<String> {
        let subnet = |end: &Self| end.gid.to_bits() >> 64;
        let clause = match (self.is_roce(), partner.is_roce()) {
            (true, true) if self.ip().is_ipv4() != partner.ip().is_ipv4() => {
                "one port's GID is IPv4, and the other's is IPv6"
            }
            // In another subnet, the partner's LID may be that of any node.
            (false, false) if subnet(self) != subnet(partner) => {
                "the ports are in different InfiniBand subnets"
            }
            (true, false) | (false, true) => "one port is InfiniBand, and the other is RoCE",
            _ => return None,
        };
        Some(format!("{clause} ({} and {})", self.gid, partner.gid))
    }
}

/// The fabric's queue that the packets take. A RoCE fabric is often lossless in only one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Class {
    pub traffic_class: u8,
    pub service_level: u8,
    /// The place of its partition in the port's table.
    pub pkey_index: u8,
}

impl Class {
    /// The one that the site has chosen for NCCL.
    pub(super) fn of_site(variable: impl Fn(&str) -> Option<String>) -> Self {
        const SERVICE_LEVELS: u8 = 16;
        let number = |name| variable(name)?.trim().parse::<u8>().ok();
        let service_level = number("NCCL_IB_SL").filter(|&level| level < SERVICE_LEVELS);
        Self {
            traffic_class: number("NCCL_IB_TC").unwrap_or(0),
            service_level: service_level.unwrap_or(0),
            pkey_index: number("NCCL_IB_PKEY").unwrap_or(0),
        }
    }
}

/// How this end's packets reach the partner.
pub(super) struct Route {
    pub partner: Endpoint,
    pub gid_index: u8,
    pub first_psn: u32,
    pub mtu: u8,
    /// The packets are addressed by GID, and not by LID alone.
    pub is_global: bool,
    pub class: Class,
}

impl Route {
    pub(super) fn new(own: &Endpoint, gid_index: u8, partner: Endpoint, class: Class) -> Self {
        Self {
            gid_index,
            first_psn: own.first_psn,
            mtu: own.mtu.min(partner.mtu),
            is_global: own.is_roce() || own.needs_global_route || partner.needs_global_route,
            partner,
            class,
        }
    }
}

/// Reads an IP address, which may have the length of a prefix after it.
pub(super) fn ip_of(address: &str) -> Option<IpAddr> {
    address.split('/').next()?.parse().ok()
}

/// The RoCE v2 GID of that address. With no address, it is the one most likely to be routed.
pub(super) fn choose_roce_gid<'a>(gids: &'a [Gid], address: &str) -> Option<&'a Gid> {
    let distance = |gid: &&Gid| match gid.address.to_canonical() {
        IpAddr::V4(address) if !address.is_link_local() => 0,
        IpAddr::V6(address) if !address.is_unicast_link_local() => 1,
        _ => 2,
    };
    gids.iter()
        .filter(|gid| gid.is_roce_v2)
        .filter(|gid| address.is_empty() || ip_of(address) == Some(gid.address.to_canonical()))
        .min_by_key(distance)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn endpoint(gid: &str, lid: u16, mtu: u8) -> Endpoint {
        let text = format!("{TAG} {gid} {lid} false {mtu} 17 18 99 false 1f 0");
        Endpoint::parse(&text).unwrap()
    }

    #[test]
    fn the_gid_is_the_v2_one_of_the_address_or_else_the_best() {
        let table = [
            ("fe80::1", false),
            ("fe80::1", true),
            ("::ffff:10.0.0.1", false),
            ("fd00::1", true),
            ("::ffff:10.0.0.1", true),
            ("::ffff:10.0.1.1", true),
        ];
        let gid = |(index, (address, is_roce_v2)): (u8, (&str, bool))| Gid {
            index,
            address: address.parse().unwrap(),
            is_roce_v2,
            interface: "eth1".into(),
        };
        let gids: Vec<_> = (0..).zip(table).map(gid).collect();
        let chosen = |gids, address| choose_roce_gid(gids, address).map(|gid| gid.index);
        assert_eq!(chosen(&gids, "10.0.0.1"), Some(4));
        assert_eq!(chosen(&gids, "10.0.1.1/24"), Some(5));
        assert_eq!(chosen(&gids, "fd00::1/64"), Some(3));
        assert_eq!(chosen(&gids, "10.9.9.9"), None);
        assert_eq!(chosen(&gids, ""), Some(4));
        assert_eq!(chosen(&gids[..4], ""), Some(3));
        assert_eq!(chosen(&gids[..3], ""), Some(1));
        assert_eq!(chosen(&gids[..3], "10.0.0.1"), None);
    }

    #[test]
    fn a_route_has_the_smaller_mtu_and_a_global_header_only_where_it_is_needed() {
        let class = Class::of_site(|_| None);
        let route = |own: Endpoint, partner| Route::new(&own, 0, partner, class);
        let small = endpoint("fe80::1", 7, 3);
        let large = endpoint("fe80::2", 8, 5);
        assert_eq!((route(small, large).mtu, route(large, small).mtu), (3, 3));
        assert!(!route(small, large).is_global);
        let virtual_port = Endpoint {
            needs_global_route: true,
            ..large
        };
        assert!(route(small, virtual_port).is_global);
        let roce = endpoint("::ffff:10.0.0.1", 0, 3);
        assert!(route(roce, roce).is_global);
    }

    #[test]
    fn ends_that_cannot_reach_each_other_are_told_apart_by_their_addresses() {
        let infiniband = endpoint("fe80::1", 7, 5);
        let roce = endpoint("::ffff:10.0.0.1", 0, 5);
        assert_eq!(infiniband.mismatch(&endpoint("fe80::2", 8, 5)), None);
        assert_eq!(roce.mismatch(&endpoint("::ffff:10.7.0.2", 0, 5)), None);
        assert!(infiniband.mismatch(&endpoint("fec0::2", 8, 5)).is_some());
        assert!(roce.mismatch(&endpoint("fd00::2", 0, 5)).is_some());
        assert!(roce.mismatch(&infiniband).is_some());
    }

    #[test]
    fn the_class_is_that_of_nccl_where_it_is_valid() {
        let class = |text: &str| {
            let class = Class::of_site(|_| Some(text.into()));
            (class.traffic_class, class.service_level)
        };
        assert_eq!(class("3"), (3, 3));
        assert_eq!(class("106"), (106, 0));
        assert_eq!(class("-1"), (0, 0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_endpoint_is_short_and_is_read_as_it_was_written(
            gid: u128, lid: u16, flags: [bool; 2], mtu in MTU_CODES,
            numbers in [0..=LARGEST_NUMBER, 0..=LARGEST_NUMBER, 0..=LARGEST_NUMBER], secret: u128,
        ) {
            let written = Endpoint {
                gid: gid.into(),
                lid,
                needs_global_route: flags[0],
                mtu,
                queue_pairs: [numbers[0], numbers[1]],
                first_psn: numbers[2],
                has_gpu_memory: flags[1],
                secret: Secret(secret),
                arp: ARP_SETUPS[usize::from(lid % 3)],
            };
            let text = written.to_string();
            prop_assert!(text.len() <= 512);
            prop_assert!(Endpoint::parse(&text) == Some(written));
        }

        #[test]
        fn an_endpoint_with_a_spoilt_word_is_refused(place in 0..11_usize, word in "[g-z]{0,3}|-1") {
            let text = endpoint("fe80::1", 7, 5).to_string();
            let mut words: Vec<_> = text.split(' ').collect();
            words[place] = &word;
            prop_assert!(Endpoint::parse(&words.join(" ")).is_none());
        }
    }
}
