//! What is wrong with each port taken by itself, before any fault that ports share is looked for.

use std::collections::BTreeMap;

use super::flow::Memory;
use super::layout::Rail;
use super::{NetworkTest, PortIndex};
use crate::FlowOutcome;
use crate::rules::majority;

/// One error in 10^12 bits is within the InfiniBand standard. An hour at full rate allows this many.
const MOST_ERRORS: u64 = 120;
/// Ports of a lower rate were built that way if they are this many...
const LEAST_PORTS_OF_A_BUILD: usize = 3;
/// ...and at least one in this many of the ports with that adapter.
const ONE_IN_FOR_A_BUILD: usize = 5;

/// What is wrong with a port, or with the way between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    /// Data arrives damaged.
    WrongData,
    /// It has no link.
    Down,
    /// It reaches nothing.
    NoAnswer,
    /// Too many packets are lost.
    Lossy,
    /// It is slower than like ports.
    Slow,
    /// Its link has agreed on a lower rate than the same adapter has on most nodes.
    LowRate,
    /// It lost its link, or counted too many damaged packets.
    CountsErrors,
    /// It is as fast as like RDMA ports, and all are far slower than their links.
    BelowRate,
    /// The test's traffic is kept out.
    Blocked,
    /// Packets of its full MTU do not get through.
    OnlySmallPackets,
    /// Its MTU differs from that of most ports of its rail.
    OddMtu,
    /// It is bad only from GPU memory.
    BadFromGpuMemory,
    /// It is slow, but its host's cores set the pace.
    HostBound,
}

impl Symptom {
    /// What a flow with that outcome suffers from.
    pub(super) fn of(outcome: FlowOutcome) -> Option<Self> {
        match outcome {
            FlowOutcome::WrongData => Some(Self::WrongData),
            FlowOutcome::NoAnswer => Some(Self::NoAnswer),
            FlowOutcome::Blocked => Some(Self::Blocked),
            FlowOutcome::OnlySmallPackets => Some(Self::OnlySmallPackets),
            FlowOutcome::Lossy => Some(Self::Lossy),
            FlowOutcome::Slow => Some(Self::Slow),
            FlowOutcome::BadFromGpuMemory => Some(Self::BadFromGpuMemory),
            FlowOutcome::NotRun | FlowOutcome::Clean => None,
        }
    }

    /// The commonest symptom of these flows, or the gravest of the commonest.
    pub(super) fn of_most(outcomes: impl Iterator<Item = FlowOutcome>) -> Option<Self> {
        let mut counts = BTreeMap::<Self, usize>::new();
        for symptom in outcomes.filter_map(Self::of) {
            *counts.entry(symptom).or_default() += 1;
        }
        let (&symptom, _) = counts.iter().rev().max_by_key(|(_, count)| **count)?;
        Some(symptom)
    }
}

/// What is wrong with one port.
#[derive(Clone, Copy)]
pub(super) struct Trouble {
    pub symptom: Symptom,
    /// It has followed this port, or the port itself reports it. Otherwise the port has only never
    /// had a clean flow.
    pub is_its_own: bool,
}

/// What most ports of one rail are set to.
pub(crate) struct Settings<'a> {
    /// It is `None` where no MTU is the commonest, or the ports state none.
    pub mtu: Option<u32>,
    has_mixed_mtus: bool,
    /// The usual rate of each kind of adapter, and how many of its ports have each rate.
    rates: BTreeMap<&'a str, (Option<u64>, BTreeMap<u64, usize>)>,
}

impl Settings<'_> {
    /// The rate that most ports with that adapter have, if `mbit_per_s` is lower and rare.
    pub fn higher_rate(&self, model: &str, mbit_per_s: u64) -> Option<u64> {
        let (usual, counts) = self.rates.get(model)?;
        let alike = *counts.get(&mbit_per_s)?;
        let all: usize = counts.values().sum();
        let is_a_build = alike >= LEAST_PORTS_OF_A_BUILD && alike * ONE_IN_FOR_A_BUILD >= all;
        usual.filter(|&usual| usual > mbit_per_s && !is_a_build)
    }

    fn is_odd_mtu(&self, mtu: u32) -> bool {
        mtu > 0 && self.has_mixed_mtus && self.mtu != Some(mtu)
    }
}

impl<'a> NetworkTest<'a> {
    pub(crate) fn settings_of(&self, rail: &Rail) -> Settings<'a> {
        let ports = &self.layout.ports[rail.ports.clone()];
        let up = || ports.iter().map(|port| &port.facts).filter(|port| port.up);
        let mtus: Vec<_> = up().map(|port| port.mtu).filter(|&mtu| mtu > 0).collect();

        let mut rates_by_model = BTreeMap::<&str, Vec<_>>::new();
        for port in up().filter(|port| !port.model.is_empty() && port.mbit_per_s > 0) {
            let rates = rates_by_model.entry(&port.model).or_default();
            rates.push(port.mbit_per_s);
        }
        let mut rates = BTreeMap::new();
        for (model, all) in rates_by_model {
            let mut counts = BTreeMap::new();
            for &rate in &all {
                *counts.entry(rate).or_default() += 1;
            }
            rates.insert(model, (majority(all), counts));
        }
        Settings {
            has_mixed_mtus: mtus.iter().any(|&mtu| mtu != mtus[0]),
            mtu: majority(mtus),
            rates,
        }
    }

    /// What is wrong with a port, if anything is known to be.
    pub(super) fn trouble_of(&self, port: PortIndex, settings: &Settings<'_>) -> Option<Trouble> {
        let own = |symptom| Trouble {
            symptom,
            is_its_own: true,
        };
        let facts = &self.layout.ports[port].facts;
        let standing = &self.standings[port];
        if self.layout.ports[port].is_stale {
            return None;
        }
        if !facts.up {
            return Some(own(Symptom::Down));
        }
        if standing.corrupts_data {
            return Some(own(Symptom::WrongData));
        }
        // A wrong MTU can make a port slow or mute, so it comes before those.
        if settings.is_odd_mtu(facts.mtu) {
            return Some(own(Symptom::OddMtu));
        }
        if self.is_proven_bad(port) {
            let outcomes = self.flows_against(port).map(|(_, outcome)| outcome);
            return Symptom::of_most(outcomes).map(|symptom| own(self.as_set_up(port, symptom)));
        }
        if settings
            .higher_rate(&facts.model, facts.mbit_per_s)
            .is_some()
        {
            return Some(own(Symptom::LowRate));
        }
        if self.counts_errors(port) {
            return Some(own(Symptom::CountsErrors));
        }
        if standing.has_passed {
            let falls_short = self
                .norms
                .falls_short(self.layout, &self.layout.ports[port]);
            return falls_short.then_some(own(Symptom::BelowRate));
        }
        Some(Trouble {
            symptom: self.as_set_up(port, self.unproven_symptom(port)?),
            is_its_own: false,
        })
    }

    /// What kept a port from passing, unless that was only its partners' known faults.
    fn unproven_symptom(&self, port: PortIndex) -> Option<Symptom> {
        let telling = self.flows_of(port).filter(|(flow, _)| {
            let partner = flow.partner_of(port);
            !self.is_proven_bad(partner) && !self.standings[partner].corrupts_data
        });
        let symptom = Symptom::of_most(telling.clone().map(|(_, outcome)| outcome))?;
        let is_host_bound = telling.into_iter().any(|(flow, outcome)| {
            outcome == FlowOutcome::Slow && !self.counts_as_bad(flow, outcome)
        });
        if symptom == Symptom::Slow && is_host_bound {
            return Some(Symptom::HostBound);
        }
        Some(symptom)
    }

    /// RoCE that gets no answer over a cable which carries TCP is kept out by a setting.
    fn as_set_up(&self, port: PortIndex, symptom: Symptom) -> Symptom {
        let carries_tcp = |interface: PortIndex| {
            let mut flows = self.flows_of(interface);
            flows.any(|(flow, _)| flow.least_gbit_per_s(Memory::Host).is_some())
        };
        let interface = self.layout.ports[port].interface;
        if symptom == Symptom::NoAnswer && interface.is_some_and(carries_tcp) {
            return Symptom::Blocked;
        }
        symptom
    }

    /// A switch that cuts through passes damaged packets on. So the errors that a port counts
    /// beside a bad partner may be the partner's.
    fn counts_errors(&self, port: PortIndex) -> bool {
        let mut errors: u64 = 0;
        for (flow, _) in self.flows_of(port) {
            let rise = flow.end_of(port).rise();
            if rise.link_downs > Some(0) {
                return true;
            }
            if self.is_sound(flow.partner_of(port)) {
                errors = errors.saturating_add(rise.errors.unwrap_or(0));
            }
        }
        errors > MOST_ERRORS
    }
}
