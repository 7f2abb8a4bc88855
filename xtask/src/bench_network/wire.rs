//! What the flows of one round do in a model fleet, with noise.

use std::collections::HashMap;

use fastrand::Rng;
use fleet_diagnosis::network::{FlowEnd, FlowRecord, Pairing};
use fleet_proto::ending::Kind;
use fleet_proto::flow_result::Problem;
use fleet_proto::{Ending, FlowResult, PortCounters, Transfer};

use super::fleet::{Fleet, Place, PortFault, between};

/// The share of a link's rate that is data.
const DATA_SHARE: f64 = 0.94;
/// The standard deviation of a direction's speed.
const RDMA_NOISE: f64 = 0.02;
const TCP_NOISE: f64 = 0.05;
/// Other traffic slows this share of the flows, and half of those lose packets too.
const SHARE_DISTURBED: f64 = 0.01;
const LOSS_WHEN_DISTURBED: f64 = 0.003;
/// TCP loses up to this share of its packets on a sound path.
const USUAL_TCP_LOSS: f64 = 0.0001;
const FLOW_NS: u64 = 3_000_000_000;
const PACKET_BYTES: u64 = 4096;

/// The uplinks of one leaf on one rail, in one direction and in one half of a round.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Uplink {
    leaf: usize,
    rail: usize,
    is_outward: bool,
    half: usize,
}

/// What one direction of a flow did.
struct Direction {
    bytes: u64,
    loss: f64,
}

/// One round, whose flows all run at once.
struct Round<'a> {
    fleet: &'a Fleet,
    /// How many flows share each uplink.
    loads: HashMap<Uplink, usize>,
}

/// Runs the flows. `places` says where each port of the layout is.
pub fn run_round(
    fleet: &Fleet,
    places: &[Place],
    pairings: Vec<Pairing>,
    rng: &mut Rng,
) -> Vec<FlowRecord> {
    let ends_of = |pairing: &Pairing| pairing.ports.map(|port| places[port]);
    let mut loads = HashMap::new();
    for pairing in &pairings {
        for sender in [0, 1] {
            for uplink in uplinks(fleet, ends_of(pairing), sender) {
                *loads.entry(uplink).or_default() += 1;
            }
        }
    }
    let round = Round { fleet, loads };
    let record = |pairing| FlowRecord {
        ends: round.flow(ends_of(&pairing), rng).map(completed),
        pairing,
    };
    pairings.into_iter().map(record).collect()
}

/// The uplinks that one direction of a flow goes through.
fn uplinks(fleet: &Fleet, ends: [Place; 2], sender: usize) -> Vec<Uplink> {
    let leaves = ends.map(|end| fleet.leaf_of(end));
    if leaves[0] == leaves[1] {
        return Vec::new();
    }
    let uplink_of = |end: usize| Uplink {
        leaf: leaves[end],
        rail: ends[end].rail,
        is_outward: end == sender,
        half: sender,
    };
    vec![uplink_of(0), uplink_of(1)]
}

fn completed(result: FlowResult) -> FlowEnd {
    FlowEnd {
        result: Some(result),
        ending: Some(Ending::new(Kind::Completed, "")),
    }
}

/// Nearly normal, with a mean of 0 and a standard deviation of 1.
fn bell(rng: &mut Rng) -> f64 {
    (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0
}

impl Round<'_> {
    fn flow(&self, ends: [Place; 2], rng: &mut Rng) -> [FlowResult; 2] {
        let faults = ends.map(|end| self.fleet.bad_ports.get(&end).copied());
        let mut is_damaged = false;
        for fault in faults.into_iter().flatten() {
            match fault {
                PortFault::Cut => return [no_answer(), no_answer()],
                PortFault::Corrupts(chance) => is_damaged |= rng.f64() < chance,
                _ => {}
            }
        }
        let mut directions = [0, 1].map(|sender| self.direction(ends, sender, rng));
        if rng.f64() < SHARE_DISTURBED {
            let disturbed = &mut directions[rng.usize(..2)];
            disturbed.bytes = (disturbed.bytes as f64 * between(rng, 0.3, 0.8)) as u64;
            if rng.bool() {
                disturbed.loss += LOSS_WHEN_DISTURBED;
            }
        }
        [0, 1].map(|end| self.result(&directions[end], &directions[1 - end], is_damaged))
    }

    fn direction(&self, ends: [Place; 2], sender: usize, rng: &mut Rng) -> Direction {
        let fleet = self.fleet;
        let mut share: f64 = 1.0;
        let mut loss = 0.0;
        for (end, place) in ends.iter().enumerate() {
            let receives = end != sender;
            match fleet.bad_ports.get(place) {
                Some(&PortFault::Slow {
                    share: own,
                    is_one_way,
                }) if receives || !is_one_way => share = share.min(own),
                Some(&PortFault::Lossy(own)) if receives => loss += own,
                _ => {}
            }
            if let Some((_, own)) = fleet.bad_node.filter(|&(node, _)| node == place.node) {
                share = share.min(own);
            }
        }
        for uplink in uplinks(fleet, ends, sender) {
            share = share.min(self.capacity(uplink) / self.loads[&uplink] as f64);
        }
        let mut noise = RDMA_NOISE;
        if !fleet.link.is_rdma() {
            noise = TCP_NOISE;
            loss += USUAL_TCP_LOSS * rng.f64();
        }
        share *= 1.0 + noise * bell(rng);
        let bits_per_ns = share * DATA_SHARE * fleet.mbit_per_s as f64 / 1000.0;
        Direction {
            bytes: (bits_per_ns * FLOW_NS as f64 / 8.0) as u64,
            loss,
        }
    }

    /// How many ports' worth of traffic the uplink can carry.
    fn capacity(&self, uplink: Uplink) -> f64 {
        let built = self.fleet.leaf_size as f64 / self.fleet.oversubscription;
        match self.fleet.bad_uplink {
            Some(bad) if bad.leaf == uplink.leaf && bad.rail == uplink.rail => built * bad.share,
            _ => built,
        }
    }

    fn result(&self, sent: &Direction, received: &Direction, is_damaged: bool) -> FlowResult {
        let sent_packets = sent.bytes / PACKET_BYTES;
        let resent = (sent_packets as f64 * sent.loss) as u64;
        let mut transfer = Transfer {
            bytes: received.bytes,
            ns: FLOW_NS,
            checked: received.bytes / 8,
            wrong: is_damaged.into(),
            planted: 1,
            planted_caught: 1,
            ..Transfer::default()
        };
        let mut rise = PortCounters::default();
        if self.fleet.link.is_rdma() {
            rise.sent_packets = Some(sent_packets);
            rise.retransmissions = Some(resent);
        } else {
            transfer.sent_packets = sent_packets;
            transfer.retransmitted_packets = resent;
        }
        FlowResult {
            host_memory: Some(transfer),
            rise: Some(rise),
            ..FlowResult::default()
        }
    }
}

fn no_answer() -> FlowResult {
    FlowResult {
        problem: Problem::NoAnswer.into(),
        ..FlowResult::default()
    }
}
