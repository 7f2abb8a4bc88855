//! One flow between two ports, folded from what its two ends reported.

use std::collections::BTreeMap;

use fleet_proto::ending::Kind;
use fleet_proto::flow::Stage;
use fleet_proto::flow_result::Problem;
use fleet_proto::{Ending, FlowResult, PortCounters, Transfer};

use super::{Layout, Pairing, PortIndex};
use crate::{Attempt, Evidence};

/// What one end of a flow has reported so far.
#[derive(Clone, Debug, Default)]
pub struct FlowEnd {
    /// What it saw, if it got that far.
    pub result: Option<FlowResult>,
    /// How its task ended, once it has.
    pub ending: Option<Ending>,
}

/// One flow. A direction is given by the end that sends: 0 or 1.
#[derive(Clone, Debug)]
pub struct FlowRecord {
    /// Its ports, its round, and why they were paired.
    pub pairing: Pairing,
    /// What each of the two ports reported.
    pub ends: [FlowEnd; 2],
}

/// The packets that one end sent, and those of them that it had to send again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Loss {
    pub sent: u64,
    pub resent: u64,
}

impl Loss {
    pub fn share(self) -> f64 {
        self.resent as f64 / self.sent.max(self.resent).max(1) as f64
    }
}

/// Which memory a flow's data came from and went to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Memory {
    Host,
    Gpu,
}

impl FlowEnd {
    fn of(attempt: &Attempt) -> Self {
        Self {
            result: attempt.flow_result.as_deref().cloned(),
            ending: attempt.ending.clone(),
        }
    }

    /// What this end received in that memory.
    pub(crate) fn transfer(&self, memory: Memory) -> Option<&Transfer> {
        let result = self.result.as_ref()?;
        match memory {
            Memory::Host => result.host_memory.as_ref(),
            Memory::Gpu => result.gpu_memory.as_ref(),
        }
    }

    /// How far its port's counters rose.
    pub(crate) fn rise(&self) -> PortCounters {
        let rise = self.result.as_ref().and_then(|result| result.rise);
        rise.unwrap_or_default()
    }

    /// Its ending, if this end could not do its part for a reason of its own.
    pub(crate) fn own_failure(&self) -> Option<&Ending> {
        let is_own =
            |ending: &&Ending| !matches!(ending.kind(), Kind::Completed | Kind::PartnerEnded);
        self.ending.as_ref().filter(is_own)
    }
}

impl FlowRecord {
    /// Every flow of a run, in the order of their rounds.
    pub fn all_of(layout: &Layout, evidence: &Evidence) -> Vec<Self> {
        let mut flows = BTreeMap::new();
        for attempt in evidence.attempts() {
            let Some(flow) = attempt.task.flow() else {
                continue;
            };
            let own = layout.index_of(attempt.task.device());
            let Some((own, partner)) = own.zip(layout.index_of(&flow.partner)) else {
                continue;
            };
            let is_first = attempt.task.member_index() == 0;
            let pairing = Pairing {
                round: flow.round,
                stage: flow.stage(),
                ports: if is_first {
                    [own, partner]
                } else {
                    [partner, own]
                },
            };
            let record = flows.entry((flow.round, pairing.ports)).or_insert(Self {
                pairing,
                ends: Default::default(),
            });
            record.ends[usize::from(!is_first)] = FlowEnd::of(attempt);
        }
        flows.into_values().collect()
    }

    pub(crate) fn ports(&self) -> [PortIndex; 2] {
        self.pairing.ports
    }

    /// Which end `port` is, given that it is one.
    pub(crate) fn end_of(&self, port: PortIndex) -> &FlowEnd {
        &self.ends[usize::from(self.ports()[1] == port)]
    }

    /// The port at the other end from `port`.
    pub(crate) fn partner_of(&self, port: PortIndex) -> PortIndex {
        self.ports()[usize::from(self.ports()[0] == port)]
    }

    /// Whether it tests the way between two ports that had both passed.
    pub(crate) fn is_across(&self) -> bool {
        matches!(self.pairing.stage, Stage::Across | Stage::AcrossAgain)
    }

    pub(crate) fn results(&self) -> impl Iterator<Item = &FlowResult> {
        self.ends.iter().filter_map(|end| end.result.as_ref())
    }

    pub(super) fn has_problem(&self, problem: Problem) -> bool {
        self.results().any(|result| result.problem() == problem)
    }

    /// What the two ends received in that memory, as far as they reported it.
    pub(crate) fn transfers(&self, memory: Memory) -> impl Iterator<Item = &Transfer> {
        self.ends.iter().filter_map(move |end| end.transfer(memory))
    }

    /// How many words arrived wrong in that memory, in both directions.
    pub(crate) fn wrong(&self, memory: Memory) -> u64 {
        let counts = self.transfers(memory).map(|transfer| transfer.wrong);
        counts.fold(0, u64::saturating_add)
    }

    /// Whether both ends checked data in that memory, and caught the errors planted in it.
    pub(super) fn has_proof(&self, memory: Memory) -> bool {
        let is_proven = |transfer: &&Transfer| {
            transfer.ns > 0
                && transfer.checked > 0
                && transfer.planted > 0
                && transfer.planted_caught == transfer.planted
        };
        self.transfers(memory).filter(is_proven).count() == self.ends.len()
    }

    /// The speed of one direction, as its receiver measured it.
    pub(crate) fn gbit_per_s(&self, memory: Memory, sender: usize) -> Option<f64> {
        let received = self.ends[1 - sender].transfer(memory)?;
        (received.ns > 0).then(|| received.bytes as f64 * 8.0 / received.ns as f64)
    }

    /// The speed of the slower direction.
    pub(crate) fn least_gbit_per_s(&self, memory: Memory) -> Option<f64> {
        Some(self.gbit_per_s(memory, 0)?.min(self.gbit_per_s(memory, 1)?))
    }

    /// What the sender of one direction had to send again. TCP counts that for each connection,
    /// and an RDMA port for all that it sends.
    pub(crate) fn loss(&self, sender: usize) -> Option<Loss> {
        let end = &self.ends[sender];
        let transfer = end.transfer(Memory::Host)?;
        if transfer.sent_packets > 0 {
            return Some(Loss {
                sent: transfer.sent_packets,
                resent: transfer.retransmitted_packets,
            });
        }
        Some(Loss {
            sent: end.rise().sent_packets?,
            resent: end.rise().retransmissions?,
        })
    }

    /// The share of packets that were sent again, in the worse direction.
    pub(crate) fn worst_loss(&self) -> Option<f64> {
        let shares = [0, 1].map(|sender| self.loss(sender).map(Loss::share));
        shares.into_iter().flatten().reduce(f64::max)
    }

    /// How busy the threads of one direction were: the sender's share of the time plus the
    /// receiver's. Where the link sets the pace, both mostly sleep.
    pub(super) fn busy(&self, sender: usize) -> Option<f64> {
        let sending = self.ends[sender].transfer(Memory::Host)?.sending_busy?;
        let receiving = self.ends[1 - sender]
            .transfer(Memory::Host)?
            .receiving_busy?;
        Some(f64::from(sending + receiving))
    }

    pub(crate) fn latency_us(&self) -> Option<f64> {
        let lowest_ns = self.results().filter_map(|result| result.latency_ns).min();
        lowest_ns.map(|ns| ns as f64 / 1000.0)
    }
}
