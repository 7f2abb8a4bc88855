//! What the flows so far show of each port: whether it has passed, and whether it needs more.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use fleet_proto::Ending;
use fleet_proto::ending::Kind;

use super::flow::Memory;
use super::{FlowIndex, FlowRecord, Layout, NetworkTest, PortIndex};
use crate::FlowOutcome;

/// A port is blamed only if it is bad with this many different partners that have passed.
pub(super) const LEAST_PARTNERS: usize = 2;
/// About one flow in a hundred is slow by chance. So it takes this many to blame a port...
const LEAST_POOR_FLOWS: usize = 3;
/// ...and one more is run on a rail with more ports than this, where chance has more to pick from.
const LARGE_RAIL: usize = 64;
/// A port whose own end of a flow fails this often gets no more.
const MOST_OWN_FAILURES: usize = 2;

/// What is known of one port.
#[derive(Clone, Default)]
pub(crate) struct Standing {
    /// Its flows, oldest first.
    pub flows: Vec<FlowIndex>,
    /// It has had a clean flow, with a partner that could show its faults.
    pub has_passed: bool,
    /// Wrong data has followed it from partner to partner, though it may have had clean flows too.
    pub corrupts_data: bool,
}

pub(super) fn of_every_port(
    layout: &Layout,
    flows: &[FlowRecord],
    outcomes: &[FlowOutcome],
) -> Vec<Standing> {
    let mut standings = vec![Standing::default(); layout.ports.len()];
    for (index, flow) in flows.iter().enumerate() {
        for port in flow.ports() {
            standings[port].flows.push(index);
        }
    }
    for (port, standing) in standings.iter_mut().enumerate() {
        let own = || {
            standing
                .flows
                .iter()
                .map(|&flow| (&flows[flow], outcomes[flow]))
        };
        let doubts_gpu = own().any(|(_, outcome)| outcome == FlowOutcome::BadFromGpuMemory);
        let has_passed = own().any(|(flow, outcome)| {
            let answers_doubt = !doubts_gpu || flow.has_proof(Memory::Gpu);
            outcome == FlowOutcome::Clean
                && answers_doubt
                && layout.can_keep_up(flow.partner_of(port), port)
        });
        standing.has_passed = has_passed;
    }
    find_corrupters(&mut standings, flows, outcomes);
    standings
}

/// Marks the fewest ports that account for the wrong data. Those with the most partners go first,
/// so that a sound port which met two bad ones is not taken for a third.
fn find_corrupters(standings: &mut [Standing], flows: &[FlowRecord], outcomes: &[FlowOutcome]) {
    let witnesses = |standings: &[Standing], port: PortIndex| {
        let mut partners = BTreeSet::new();
        let mut has_one_nearby = false;
        for &flow in &standings[port].flows {
            let partner = flows[flow].partner_of(port);
            let is_sound = standings[partner].has_passed && !standings[partner].corrupts_data;
            if outcomes[flow] == FlowOutcome::WrongData && is_sound {
                partners.insert(partner);
                has_one_nearby |= !flows[flow].is_across();
            }
        }
        // Data that is damaged only on its way across leaves may be damaged by a switch.
        if has_one_nearby { partners.len() } else { 0 }
    };
    let mut accused: Vec<_> = (0..standings.len())
        .filter(|&port| witnesses(standings, port) >= LEAST_PARTNERS)
        .collect();
    accused.sort_by_cached_key(|&port| {
        let has_passed = standings[port].has_passed;
        (Reverse(witnesses(standings, port)), has_passed)
    });
    for port in accused {
        standings[port].corrupts_data = witnesses(standings, port) >= LEAST_PARTNERS;
    }
}

impl NetworkTest<'_> {
    /// The flows of one port, oldest first, each with how it went.
    pub(crate) fn flows_of(
        &self,
        port: PortIndex,
    ) -> impl Iterator<Item = (&FlowRecord, FlowOutcome)> + Clone {
        let indexes = self.standings[port].flows.iter();
        indexes.map(|&flow| (&self.flows[flow], self.outcomes[flow]))
    }

    /// The ports that have not passed, or that a fault is named for.
    pub fn ports_in_doubt(&self) -> BTreeSet<PortIndex> {
        let all = 0..self.layout.ports.len();
        let mut in_doubt: BTreeSet<_> = all.filter(|&port| !self.is_sound(port)).collect();
        in_doubt.extend(self.conclusions().into_iter().flat_map(|fault| fault.ports));
        in_doubt
    }

    /// Whether the port's word counts against a partner.
    pub(super) fn is_sound(&self, port: PortIndex) -> bool {
        let standing = &self.standings[port];
        standing.has_passed && !standing.corrupts_data
    }

    pub(super) fn have_met(&self, port: PortIndex, other: PortIndex) -> bool {
        self.flows_of(port)
            .any(|(flow, outcome)| flow.partner_of(port) == other && outcome != FlowOutcome::NotRun)
    }

    /// The endings with which the port's own end failed, oldest first.
    pub(crate) fn own_failures(&self, port: PortIndex) -> impl Iterator<Item = &Ending> {
        let flows = self.flows_of(port);
        flows.filter_map(move |(flow, _)| flow.end_of(port).own_failure())
    }

    /// Whether another flow could run on the port.
    pub(super) fn is_usable(&self, port: PortIndex) -> bool {
        // The planner leaves out a card that has failed a flow, so that is no fault of the port's.
        let failures = || self.own_failures(port).filter(|end| end.device.is_empty());
        self.layout.ports[port].facts.up
            && failures().all(|ending| ending.kind() == Kind::ToolFailed)
            && failures().count() < MOST_OWN_FAILURES
    }

    /// Whether a flow went badly in a way that counts against what it ran over.
    pub(super) fn counts_as_bad(&self, flow: &FlowRecord, outcome: FlowOutcome) -> bool {
        match outcome {
            FlowOutcome::Clean | FlowOutcome::NotRun => false,
            FlowOutcome::Slow => !self.norms.is_host_bound(self.layout, flow),
            _ => true,
        }
    }

    /// The port's bad flows with sound partners.
    pub(crate) fn flows_against(
        &self,
        port: PortIndex,
    ) -> impl Iterator<Item = (&FlowRecord, FlowOutcome)> + Clone {
        self.flows_of(port).filter(move |&(flow, outcome)| {
            self.counts_as_bad(flow, outcome) && self.is_sound(flow.partner_of(port))
        })
    }

    /// Whether the port has never passed, and has been bad often enough with sound partners.
    pub(super) fn is_proven_bad(&self, port: PortIndex) -> bool {
        let against = || self.flows_against(port);
        let partners: BTreeSet<_> = against().map(|(flow, _)| flow.partner_of(port)).collect();
        let beyond_chance = against().filter(|(_, outcome)| !comes_by_chance(*outcome));
        !self.standings[port].has_passed
            && partners.len() >= LEAST_PARTNERS
            && (beyond_chance.count() >= LEAST_PARTNERS || against().count() >= LEAST_POOR_FLOWS)
    }

    /// The port's flows with wrong data for which neither end has been blamed.
    pub(super) fn unexplained_damage(&self, port: PortIndex) -> impl Iterator<Item = &FlowRecord> {
        let is_to_blame =
            |end: &PortIndex| self.standings[*end].corrupts_data || self.is_proven_bad(*end);
        let flows = self.flows_of(port).map(|(flow, _)| flow);
        flows.filter(move |flow| {
            let is_damaged = flow.wrong(Memory::Host) > 0 || flow.wrong(Memory::Gpu) > 0;
            is_damaged && !flow.ports().iter().any(is_to_blame)
        })
    }

    /// Whether another flow with a sound partner would tell more of the port.
    pub(super) fn needs_retest(&self, port: PortIndex) -> bool {
        let standing = &self.standings[port];
        if standing.corrupts_data {
            return false;
        }
        if standing.has_passed {
            // One clean flow does not answer for wrong data, since that can be rare.
            return self.unexplained_damage(port).next().is_some();
        }
        let rail_size = self.layout.rail_of(port).ports.len();
        if rail_size == 2 {
            // Two lone nodes can show only that the fault recurs.
            let bad = self.flows_of(port);
            let bad = bad.filter(|&(flow, outcome)| self.counts_as_bad(flow, outcome));
            return bad.count() < LEAST_POOR_FLOWS;
        }
        let may_be_chance = self
            .flows_against(port)
            .all(|(_, outcome)| comes_by_chance(outcome));
        let wants_one_more = may_be_chance
            && rail_size > LARGE_RAIL
            && self.flows_against(port).count() <= LEAST_POOR_FLOWS;
        !self.is_proven_bad(port) || wants_one_more
    }
}

/// Whether other traffic can bring this about between two sound ports.
pub(super) fn comes_by_chance(outcome: FlowOutcome) -> bool {
    matches!(
        outcome,
        FlowOutcome::Slow | FlowOutcome::Lossy | FlowOutcome::BadFromGpuMemory
    )
}
