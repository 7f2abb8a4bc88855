//! Small conveniences on the generated types of `network.proto`.

use std::fmt;
use std::str::FromStr;

use crate::network_port::Link;
use crate::{
    AllReduce, Flow, ListenRange, NetworkPort, NetworkSpec, Port, PortCounters, Task, Traffic,
};
use crate::{task, traffic};

impl ListenRange {
    /// The range of a site that sets none. It has room for 64 flows on one address.
    pub const USUAL: Self = Self {
        first: 7420,
        last: 7483,
    };

    /// The ports that are in both ranges, if there are any.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let first = self.first.max(other.first);
        let last = self.last.min(other.last);
        (first <= last).then_some(Self { first, last })
    }

    /// Whether it has at least one port, and only ports that exist.
    pub fn is_valid(self) -> bool {
        0 < self.first && self.first <= self.last && self.last <= u16::MAX.into()
    }

    /// Each of its ports, from the lowest.
    pub fn ports(self) -> impl Iterator<Item = u16> {
        (self.first.max(1)..=self.last).map_while(|port| u16::try_from(port).ok())
    }
}

impl fmt::Display for ListenRange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.first, self.last)
    }
}

/// A text that is no range of TCP ports.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "give a range of TCP ports from 1 to 65535, such as {}",
    ListenRange::USUAL
)]
pub struct BadListenRange;

impl FromStr for ListenRange {
    type Err = BadListenRange;

    /// Reads `FIRST-LAST`, or one port.
    fn from_str(text: &str) -> Result<Self, BadListenRange> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        let range = Self {
            first: first.trim().parse().map_err(|_| BadListenRange)?,
            last: last.trim().parse().map_err(|_| BadListenRange)?,
        };
        range.is_valid().then_some(range).ok_or(BadListenRange)
    }
}

impl Link {
    /// Whether such a port is tested through libibverbs, and not over TCP.
    pub fn is_rdma(self) -> bool {
        self != Self::Ip
    }
}

impl NetworkPort {
    /// Whether it is tested through libibverbs, and not over TCP.
    pub fn is_rdma(&self) -> bool {
        self.link().is_rdma()
    }

    /// How many cables share its traffic. It is more than one only for a bond.
    pub fn cables(&self) -> u32 {
        self.bonded_cables.max(1)
    }

    /// The rate of one of its cables, or 0 if that is unknown.
    pub fn cable_mbit_per_s(&self) -> u64 {
        self.mbit_per_s / u64::from(self.cables())
    }

    /// Whether it has that name. A name that ends in `*` stands for all that begin so.
    pub fn is_called(&self, pattern: &str) -> bool {
        match pattern.strip_suffix('*') {
            Some(start) => self.name.starts_with(start),
            None => self.name == pattern,
        }
    }
}

impl NetworkSpec {
    /// The names of the ways to send, as `--transports` takes them.
    pub const TRANSPORTS: [&str; 3] = ["tcp", "rdma", "nccl"];

    /// The names of those that it uses.
    pub fn transports(&self) -> Vec<&'static str> {
        let all = Self::TRANSPORTS
            .into_iter()
            .zip([self.tcp, self.rdma, self.nccl]);
        all.filter_map(|(name, is_used)| is_used.then_some(name))
            .collect()
    }

    /// Whether its transports and its list of ports allow that port.
    pub fn takes(&self, port: &NetworkPort) -> bool {
        let has_transport = if port.is_rdma() { self.rdma } else { self.tcp };
        let is_listed = self.ports.iter().any(|pattern| port.is_called(pattern));
        has_transport && (is_listed || self.ports.is_empty())
    }
}

impl Port {
    /// Those of `ports` that are RoCE ports, in the form that InfiniBand ports have.
    pub fn of_roce(ports: &[NetworkPort]) -> Vec<Self> {
        let convert = |port: &NetworkPort| {
            let counters = port.counters.unwrap_or_default();
            Self {
                name: port.name.clone(),
                active: port.up,
                gbit_per_s: u32::try_from(port.mbit_per_s / 1000).unwrap_or(u32::MAX),
                errors: counters.errors.unwrap_or(0),
                link_downs: Some(counters.link_downs.unwrap_or(0)),
            }
        };
        let roce = ports.iter().filter(|port| port.link() == Link::Roce);
        roce.map(convert).collect()
    }
}

impl crate::Inventory {
    /// Its RoCE ports, in the form that its InfiniBand ports have.
    pub fn roce_ports(&self) -> Vec<Port> {
        Port::of_roce(&self.network_ports)
    }
}

impl crate::BurnInSpec {
    /// Whether it tests the network and nothing else. It still lists its suite's other tests.
    pub fn is_network_only(&self) -> bool {
        self.network.is_some() && !self.gpus && !self.host
    }
}

impl PortCounters {
    /// How far each counter has risen since `before`. One that went down was reset.
    pub fn since(self, before: Self) -> Self {
        let rise = |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then?));
        Self {
            errors: rise(self.errors, before.errors),
            link_downs: rise(self.link_downs, before.link_downs),
            sent_packets: rise(self.sent_packets, before.sent_packets),
            received_packets: rise(self.received_packets, before.received_packets),
            retransmissions: rise(self.retransmissions, before.retransmissions),
        }
    }
}

impl Traffic {
    /// How long it should take.
    pub fn budget_ms(&self) -> u64 {
        match &self.kind {
            Some(traffic::Kind::Flow(flow)) => {
                let directions = if flow.gpu_memory { 4 } else { 2 };
                flow.duration_ms.saturating_mul(directions)
            }
            Some(traffic::Kind::AllReduce(all_reduce)) => all_reduce.duration_ms,
            None => 0,
        }
    }
}

impl Task {
    /// Its work, if it sends traffic.
    pub fn traffic(&self) -> Option<&Traffic> {
        match &self.work {
            Some(task::Work::Traffic(traffic)) => Some(traffic),
            _ => None,
        }
    }

    /// Its work, if it is one end of a flow.
    pub fn flow(&self) -> Option<&Flow> {
        match &self.traffic()?.kind {
            Some(traffic::Kind::Flow(flow)) => Some(flow),
            _ => None,
        }
    }

    /// Its work, if it is one node's part of an all-reduce.
    pub fn all_reduce(&self) -> Option<&AllReduce> {
        match &self.traffic()?.kind {
            Some(traffic::Kind::AllReduce(all_reduce)) => Some(all_reduce),
            _ => None,
        }
    }

    /// Its place among the members of its step. A task that runs alone is the first.
    pub fn member_index(&self) -> usize {
        self.member.as_ref().map_or(0, |member| member.index) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_read_as_firewalls_write_it() {
        let range = |first, last| Ok(ListenRange { first, last });
        assert_eq!("7000-7010".parse(), range(7000, 7010));
        assert_eq!("7000:7010".parse(), range(7000, 7010));
        assert_eq!(" 7000 ".parse(), range(7000, 7000));
        for bad in ["", "0-10", "20-10", "1-65536", "a-b", "1-2-3", "-5"] {
            assert_eq!(bad.parse::<ListenRange>(), Err(BadListenRange), "{bad:?}");
        }
    }
}
