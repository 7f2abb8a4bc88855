//! Turns the pairs of the network test into steps: one task for each of the two ports.

use std::collections::{BTreeMap, BTreeSet};

use fleet_diagnosis::network::{FlowRecord, Layout, NetworkTest, Pairing, Port};
use fleet_diagnosis::{Evidence, NodeEvidence};
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Flow, Gpu, NetworkSpec, Task, Traffic, traffic};

use super::gate::Gate;
use super::{SECOND_MS, Step};

/// Each direction of a flow gets one part in so many of a device's budget. Five rounds of two
/// directions then take half of it.
const BUDGET_SHARE: u64 = 20;
/// A sound fleet has two rounds of flows, each both ways.
const DIRECTIONS_IF_SOUND: u64 = 4;
const SHORTEST_MS: u64 = SECOND_MS / 2;
const LONGEST_MS: u64 = 300 * SECOND_MS;
/// Added to a flow's deadline, for holds, for starting CUDA and for waiting on a dead link.
const DEADLINE_ALLOWANCE_MS: u64 = 600 * SECOND_MS;
/// About what one core sends over one TCP connection while it checks the data.
const MBIT_PER_STREAM: u64 = 12_500;
const MOST_STREAMS: u64 = 16;

/// How long the flows of a sound fleet send.
pub fn planned_ms(spec: &BurnInSpec) -> u64 {
    DIRECTIONS_IF_SOUND * direction_ms(spec)
}

/// How long each direction of a flow sends.
fn direction_ms(spec: &BurnInSpec) -> u64 {
    (spec.duration_ms / BUDGET_SHARE).clamp(SHORTEST_MS, LONGEST_MS)
}

/// What a run's flows come to, at a time when none is running.
pub struct Flows<'a> {
    spec: &'a BurnInSpec,
    evidence: &'a Evidence,
    layout: Layout,
    records: Vec<FlowRecord>,
}

impl<'a> Flows<'a> {
    pub fn new(spec: &'a BurnInSpec, evidence: &'a Evidence) -> Self {
        let layout = Layout::of_run(spec, evidence);
        Self {
            records: FlowRecord::all_of(&layout, evidence),
            spec,
            evidence,
            layout,
        }
    }

    fn test(&self) -> NetworkTest<'_> {
        NetworkTest::new(&self.layout, &self.records, self.spec.thresholds_or_usual())
    }

    fn node_of(&self, port: &Port) -> Option<&'a NodeEvidence> {
        self.evidence.nodes.get(port.id.node())
    }

    /// The flows to start now. There are none once the last round is over, unless the gate is
    /// holding some back.
    pub fn next(
        &self,
        is_available: &dyn Fn(&NodeEvidence) -> bool,
        gate: &mut Gate<'a>,
    ) -> Vec<Step> {
        let Some(network) = &self.spec.network else {
            return Vec::new();
        };
        let ports = &self.layout.ports;
        let is_port_available = |port: usize| self.node_of(&ports[port]).is_some_and(is_available);
        let mut due = self.test().pairings_due(&is_port_available);

        // An RDMA port and its interface share a cable, so TCP waits until RDMA has had its turn.
        let is_rdma = |pairing: &Pairing| ports[pairing.ports[0]].facts.is_rdma();
        if due.iter().any(is_rdma) {
            due.retain(is_rdma);
        }
        let mut lent = LentCards::default();
        let mut steps = Vec::new();
        for pairing in due {
            let ends = pairing.ports.map(|port| &ports[port]);
            if let [Some(first), Some(second)] = ends.map(|port| self.node_of(port))
                && gate.admit(&[first, second])
            {
                let cards = lent.lend([(first, ends[0]), (second, ends[1])], self.spec);
                steps.push(self.step(network, pairing, cards));
            }
        }
        steps
    }

    /// The nodes with a port that has not passed.
    pub fn nodes_in_doubt(&self) -> BTreeSet<&str> {
        let in_doubt = self.test().ports_in_doubt();
        let ports = in_doubt.into_iter().map(|port| &self.layout.ports[port]);
        ports.map(|port| port.id.node()).collect()
    }

    fn step(&self, network: &NetworkSpec, pairing: Pairing, cards: Option<[&Gpu; 2]>) -> Step {
        let ends = pairing.ports.map(|port| &self.layout.ports[port]);
        let task_of = |end: usize| {
            let own = ends[end];
            let partner = ends[1 - end];
            let flow = Flow {
                round: pairing.round,
                stage: pairing.stage.into(),
                port: own.facts.name.clone(),
                link: own.facts.link,
                partner: partner.id.to_string(),
                address: own.address.clone(),
                partner_address: partner.address.clone(),
                duration_ms: direction_ms(self.spec),
                streams: streams(network, ends),
                max_mbit_per_s: network.max_mbit_per_s,
                listen: network.listen,
                gpu_memory: cards.is_some(),
            };
            let card = cards.map(|cards| cards[end]);
            let node = own.id.node();
            let mut devices = vec![own.id.to_string()];
            devices.extend(card.map(|card| fleet_proto::ids::gpu(node, card.index)));
            let traffic = Traffic {
                gpus: card.into_iter().cloned().collect(),
                kind: Some(traffic::Kind::Flow(flow)),
            };
            Task {
                node: node.into(),
                devices,
                // Each round has data of its own.
                seed: self.spec.seed.wrapping_add(pairing.round.into()),
                deadline_ms: 2 * traffic.budget_ms() + DEADLINE_ALLOWANCE_MS,
                work: Some(Work::Traffic(Box::new(traffic))),
                ..Task::default()
            }
        };
        Step::together(vec![task_of(0), task_of(1)], Vec::new())
    }
}

/// Enough TCP connections to fill the slower of two links.
fn streams(network: &NetworkSpec, ends: [&Port; 2]) -> u32 {
    if network.streams > 0 {
        return network.streams;
    }
    // A bond hashes each connection onto one cable, so it takes many to load them all.
    if ends.iter().any(|port| port.facts.cables() > 1) {
        return MOST_STREAMS as u32;
    }
    let mut mbit_per_s = ends[0].facts.mbit_per_s.min(ends[1].facts.mbit_per_s);
    if network.max_mbit_per_s > 0 {
        mbit_per_s = mbit_per_s.min(network.max_mbit_per_s);
    }
    mbit_per_s.div_ceil(MBIT_PER_STREAM).clamp(1, MOST_STREAMS) as u32
}

/// The cards whose memory the flows of one wave use, by their node. A task holds its card alone.
#[derive(Default)]
struct LentCards<'a>(BTreeMap<&'a str, Vec<u32>>);

impl<'a> LentCards<'a> {
    /// The card nearest to each of two RDMA ports, if both are free and sound.
    fn lend(
        &mut self,
        ends: [(&'a NodeEvidence, &Port); 2],
        spec: &BurnInSpec,
    ) -> Option<[&'a Gpu; 2]> {
        let [first, second] = ends.map(|(node, port)| self.free_card(node, port, spec));
        let cards = [first?, second?];
        for ((node, _), card) in ends.into_iter().zip(cards) {
            self.0.entry(node.name()).or_default().push(card.index);
        }
        Some(cards)
    }

    fn free_card(&self, node: &'a NodeEvidence, port: &Port, spec: &BurnInSpec) -> Option<&'a Gpu> {
        let nearest = &port.facts.nearest_gpu;
        if !port.facts.is_rdma() || nearest.is_empty() {
            return None;
        }
        let mut cards = node.inventory.gpus.iter();
        let card = cards.find(|card| card.pci_address == *nearest && card.obstacle.is_none())?;
        let id = node.inventory.gpu_id(card.index);

        let lent = self.0.get(node.name());
        let is_lent = lent.is_some_and(|lent| lent.contains(&card.index));
        let mut targets = node.targets(spec).into_iter();
        let has_failed_its_test = targets.any(|target| id == target.id && !target.is_sound());
        // Such a flow ends early, and the next one must run without the card.
        let has_stopped_a_flow = node.attempts.iter().any(|attempt| {
            let ending = attempt.ending.as_ref();
            attempt.task.flow().is_some() && ending.is_some_and(|ending| ending.device == id)
        });
        (!is_lent && !has_failed_its_test && !has_stopped_a_flow).then_some(card)
    }
}
