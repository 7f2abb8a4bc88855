//! What a sound flow does on each rail, and how each flow measures up to that.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::Thresholds;
use fleet_proto::flow::Stage;
use fleet_proto::flow_result::Problem;
use fleet_proto::network_port::Link;

use super::flow::{Loss, Memory};
use super::{FlowRecord, Layout, Port};
use crate::FlowOutcome;

/// A TCP flow is slow below this share of the usual speed. It varies far more than an RDMA flow.
const TCP_SLOW_BELOW: f64 = 0.7;
/// The same for a flow whose hosts set its pace, which shows only that the link is no slower.
const HOST_BOUND_SLOW_BELOW: f64 = 0.33;
/// The hosts set the pace if a direction's two threads are this busy together...
const HOST_BOUND_FROM: f64 = 0.9;
/// ...and at least this share as busy as those of other flows.
const HOST_BOUND_SHARE_OF_USUAL: f64 = 0.75;
/// A sound RDMA flow carries about 95% of its link's rate, and a fabric is slow below this.
const RDMA_SHARE_OF_RATE: f64 = 0.8;
/// A TCP rail gets a note below this share of its rate.
const NOTED_TCP_SHARE_OF_RATE: f64 = 0.4;
/// InfiniBand up to QDR states a rate of which this share is data.
const OLD_INFINIBAND_DATA_SHARE: f64 = 0.8;
const QDR_MBIT_PER_S: u64 = 40_000;
/// GPU memory is too slow below this share of the speed from host memory, even on every node.
const GPU_SHARE_OF_HOST: f64 = 0.5;

/// A flow is lossy if it sent at least this many packets again...
const LEAST_RESENT: u64 = 20;
/// ...which are at least this share of all...
const LEAST_LOSS: f64 = 0.001;
/// ...and this many times the share of the cleaner flows.
const LOSS_OVER_USUAL: f64 = 10.0;
/// No sound path loses this share, whatever other flows do.
const HEAVY_LOSS: f64 = 0.01;
/// TCP sends up to 45 packets at once, and a full queue drops them all. In a short and slow flow,
/// that may explain fewer lost packets than this...
const FULL_QUEUE_RESENT: u64 = 100;
/// ...if they are less than this share of all.
const FULL_QUEUE_LOSS: f64 = 0.05;

/// Among this many like ports or fewer, one round may have no sound flow in it.
const SMALL_CLASS: usize = 8;
/// Among this many, every round has one flow, and so loads the hosts alike.
const ONE_FLOW_CLASS: usize = 3;

/// Flows that should be alike: those of one rail, whose slower port has one rate.
type Class = (usize, u64);

/// What a sound flow of one class does.
#[derive(Clone, Copy, Default)]
pub(super) struct Norm {
    pub gbit_per_s: f64,
    gpu_gbit_per_s: f64,
    /// The share of packets that are sent again.
    loss: f64,
    /// How busy a direction's two threads are.
    busy: f64,
}

pub(super) struct Norms {
    by_class: BTreeMap<Class, Norm>,
    /// An RDMA flow is slow below this share of the usual speed.
    rdma_slow_below: f64,
}

/// The value that this share of the others lie below. It is 0 if there are none.
pub(super) fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.filter(|value| value.is_finite()).collect();
    if values.is_empty() {
        return 0.0;
    }
    let place = ((values.len() as f64 * share) as usize).min(values.len() - 1);
    *values.select_nth_unstable_by(place, f64::total_cmp).1
}

fn class_of(layout: &Layout, flow: &FlowRecord) -> Class {
    let [first, second] = flow.ports().map(|port| &layout.ports[port]);
    let rate = first.facts.mbit_per_s.min(second.facts.mbit_per_s);
    (first.rail, rate)
}

impl Norm {
    /// Quartiles and not medians, since one bad port spoils half of the flows among four nodes.
    fn of(flows: &[&FlowRecord]) -> Self {
        let directions = || flows.iter().flat_map(|&flow| [(flow, 0), (flow, 1)]);
        let speed_in = |memory| {
            let speeds = directions().filter_map(|(flow, sender)| flow.gbit_per_s(memory, sender));
            quantile(speeds, 0.75)
        };
        let losses = directions().filter_map(|(flow, sender)| flow.loss(sender));
        let busy = directions().filter_map(|(flow, sender)| flow.busy(sender));
        Self {
            gbit_per_s: speed_in(Memory::Host),
            gpu_gbit_per_s: speed_in(Memory::Gpu),
            loss: quantile(losses.map(Loss::share), 0.24),
            busy: quantile(busy, 0.5),
        }
    }

    /// The norm of the earliest round that carried data. Retests have the hosts to themselves, and
    /// so would set a norm that no full round can meet.
    fn of_class(flows: &[&FlowRecord]) -> Self {
        // Most of a rail may be busy, or have another rate.
        let ports: BTreeSet<_> = flows.iter().flat_map(|flow| flow.ports()).collect();
        let mut rounds = flows.chunk_by(|left, right| left.pairing.round == right.pairing.round);
        let mut norm = rounds.next().map(Self::of).unwrap_or_default();
        if ports.len() > SMALL_CLASS {
            return norm;
        }
        for round in rounds {
            let is_full = |flow: &&FlowRecord| flow.pairing.stage == Stage::Across;
            if ports.len() == ONE_FLOW_CLASS || round.iter().all(is_full) {
                let later = Self::of(round);
                norm.gbit_per_s = norm.gbit_per_s.max(later.gbit_per_s);
                norm.loss = norm.loss.min(later.loss);
            }
        }
        norm
    }
}

impl Norms {
    pub fn new(layout: &Layout, flows: &[FlowRecord], thresholds: Thresholds) -> Self {
        let mut flows_by_class = BTreeMap::<_, Vec<_>>::new();
        for flow in flows.iter().filter(|flow| flow.has_proof(Memory::Host)) {
            let class = class_of(layout, flow);
            flows_by_class.entry(class).or_default().push(flow);
        }
        let mut by_class = BTreeMap::new();
        for (class, flows) in flows_by_class {
            by_class.insert(class, Norm::of_class(&flows));
        }
        let mut norms = Self {
            by_class,
            rdma_slow_below: 1.0 - f64::from(thresholds.slower_percent) / 100.0,
        };
        norms.lend_to_lone_pairs(layout);
        norms
    }

    /// Two lone nodes have no like ports on one rail, so their other rails of that rate stand in.
    /// Those may be built differently, so only part of their speed is asked for.
    fn lend_to_lone_pairs(&mut self, layout: &Layout) {
        let mut fastest = BTreeMap::<_, f64>::new();
        for (&(rail, rate), norm) in &self.by_class {
            let speed = fastest.entry((layout.rails[rail].link, rate)).or_default();
            *speed = speed.max(norm.gbit_per_s);
        }
        for (&(rail, rate), norm) in &mut self.by_class {
            let rail = &layout.rails[rail];
            if rail.ports.len() == 2 && rate > 0 && !rail.link.is_rdma() {
                let lent = fastest.get(&(rail.link, rate)).copied().unwrap_or(0.0);
                norm.gbit_per_s = norm.gbit_per_s.max(TCP_SLOW_BELOW * lent);
            }
        }
    }

    /// What a sound flow between such ports does.
    pub fn of(&self, layout: &Layout, flow: &FlowRecord) -> Norm {
        let norm = self.by_class.get(&class_of(layout, flow));
        norm.copied().unwrap_or_default()
    }

    /// The usual speed of the fastest class of a rail, if any of its flows carried data.
    pub fn usual_gbit_per_s(&self, rail: usize) -> Option<f64> {
        let classes = self.by_class.range((rail, 0)..=(rail, u64::MAX));
        classes.map(|(_, norm)| norm.gbit_per_s).reduce(f64::max)
    }

    /// Whether it is an RDMA port, and those of its rate on its rail are usually far below that.
    pub fn falls_short(&self, layout: &Layout, port: &Port) -> bool {
        let Some(norm) = self.by_class.get(&(port.rail, port.facts.mbit_per_s)) else {
            return false;
        };
        // One connection uses one cable of a bond.
        let mbit_per_s = port.facts.cable_mbit_per_s();
        let data_share = match port.facts.link() {
            Link::Ip => return false,
            Link::Infiniband if mbit_per_s <= QDR_MBIT_PER_S => OLD_INFINIBAND_DATA_SHARE,
            Link::Infiniband | Link::Roce => 1.0,
        };
        let cap = layout.max_mbit_per_s.unwrap_or(u64::MAX) as f64;
        let possible = (data_share * mbit_per_s as f64).min(cap) / 1000.0;
        norm.gbit_per_s < RDMA_SHARE_OF_RATE * possible
    }

    /// The usual speed of a TCP rail and what its links allow, if it is far below that although
    /// the hosts' cores had time to spare.
    pub fn idle_shortfall(&self, layout: &Layout, rail: usize) -> Option<[f64; 2]> {
        let mut classes = self.by_class.range((rail, 1)..=(rail, u64::MAX));
        let (&(_, mbit_per_s), norm) = classes.next_back()?;
        let allowed = mbit_per_s.min(layout.max_mbit_per_s.unwrap_or(u64::MAX)) as f64 / 1000.0;
        let is_short = norm.gbit_per_s < NOTED_TCP_SHARE_OF_RATE * allowed;
        let is_tcp = !layout.rails[rail].link.is_rdma();
        (is_tcp && is_short && norm.busy < HOST_BOUND_FROM).then_some([norm.gbit_per_s, allowed])
    }

    /// A flow on that link is slow below this share of the usual speed.
    pub fn slow_below(&self, link: Link) -> f64 {
        if link.is_rdma() {
            self.rdma_slow_below
        } else {
            TCP_SLOW_BELOW
        }
    }

    /// How a flow went.
    pub fn grade(&self, layout: &Layout, flow: &FlowRecord) -> FlowOutcome {
        let link = layout.rail_of(flow.ports()[0]).link;
        if let Some(failure) = failure(flow, link) {
            return failure;
        }
        let norm = self.of(layout, flow);
        let slow_below = self.slow_below(link);
        let on_one_cable = share_on_one_cable(layout, flow);
        let is_slow = [0, 1].into_iter().any(|sender| {
            let speed = flow.gbit_per_s(Memory::Host, sender).unwrap_or(0.0);
            let is_host_bound = is_host_bound(flow, sender, norm);
            let least_share = if is_host_bound {
                HOST_BOUND_SLOW_BELOW
            } else {
                slow_below
            };
            speed < least_share * on_one_cable * norm.gbit_per_s
        });
        let mut losses = [0, 1].into_iter().filter_map(|sender| flow.loss(sender));
        // A queue before a slow link drops a few packets too. Heavy loss is a fault of its own.
        let is_own_fault = |loss| !is_slow || is_heavy(loss, link);
        let is_lossy = losses.any(|loss| is_lossy(loss, norm) && is_own_fault(loss));

        if is_lossy {
            FlowOutcome::Lossy
        } else if is_slow {
            FlowOutcome::Slow
        } else if is_bad_from_gpu_memory(flow, norm, slow_below * on_one_cable) {
            FlowOutcome::BadFromGpuMemory
        } else {
            FlowOutcome::Clean
        }
    }

    /// Whether the hosts set the pace of a flow's slower direction, so that its speed says nothing
    /// against its ports.
    pub fn is_host_bound(&self, layout: &Layout, flow: &FlowRecord) -> bool {
        let [there, back] = [0, 1].map(|sender| flow.gbit_per_s(Memory::Host, sender));
        let slower_sender = usize::from(back < there);
        is_host_bound(flow, slower_sender, self.of(layout, flow))
    }
}

/// A sound bond may hash all of a flow onto one of its cables. This share of the flow's rate is left.
fn share_on_one_cable(layout: &Layout, flow: &FlowRecord) -> f64 {
    let [first, second] = flow.ports().map(|port| &layout.ports[port].facts);
    let rate = first.mbit_per_s.min(second.mbit_per_s);
    if rate == 0 {
        return 1.0 / f64::from(first.cables().max(second.cables()));
    }
    first.cable_mbit_per_s().min(second.cable_mbit_per_s()) as f64 / rate as f64
}

/// The outcome of a flow that did not carry its data whole, whatever its speed.
fn failure(flow: &FlowRecord, link: Link) -> Option<FlowOutcome> {
    let is_whole = flow.results().count() == flow.ends.len();
    let has_no_answer = flow.has_problem(Problem::NoAnswer);
    // The subnet manager has reached an active InfiniBand port, so its cable carries packets.
    let is_kept_apart = has_no_answer && link == Link::Infiniband;
    let outcome = if flow.wrong(Memory::Host) > 0 {
        FlowOutcome::WrongData
    } else if !is_whole {
        FlowOutcome::NotRun
    } else if flow.has_problem(Problem::OnlySmallPackets) {
        FlowOutcome::OnlySmallPackets
    } else if flow.has_problem(Problem::Blocked) || is_kept_apart {
        FlowOutcome::Blocked
    } else if has_no_answer || flow.has_problem(Problem::BrokeOff) {
        FlowOutcome::NoAnswer
    } else if !flow.has_proof(Memory::Host) {
        FlowOutcome::NotRun
    } else {
        return None;
    };
    Some(outcome)
}

fn is_host_bound(flow: &FlowRecord, sender: usize, norm: Norm) -> bool {
    let least = HOST_BOUND_FROM.max(HOST_BOUND_SHARE_OF_USUAL * norm.busy);
    flow.busy(sender).is_some_and(|busy| busy >= least)
}

fn is_lossy(loss: Loss, norm: Norm) -> bool {
    let unusual = (LOSS_OVER_USUAL * norm.loss).clamp(LEAST_LOSS, HEAVY_LOSS);
    loss.resent >= LEAST_RESENT && loss.share() >= unusual
}

fn is_heavy(loss: Loss, link: Link) -> bool {
    let is_a_burst_or_two = loss.resent < FULL_QUEUE_RESENT && loss.share() < FULL_QUEUE_LOSS;
    let may_be_a_full_queue = !link.is_rdma() && is_a_burst_or_two;
    loss.share() >= HEAVY_LOSS && !may_be_a_full_queue
}

fn is_bad_from_gpu_memory(flow: &FlowRecord, norm: Norm, slow_below: f64) -> bool {
    if flow.transfers(Memory::Gpu).next().is_none() {
        return false;
    }
    let least = (slow_below * norm.gpu_gbit_per_s).max(GPU_SHARE_OF_HOST * norm.gbit_per_s);
    flow.wrong(Memory::Gpu) > 0
        || !flow.has_proof(Memory::Gpu)
        || flow.least_gbit_per_s(Memory::Gpu) < Some(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_that_a_full_queue_drops_is_no_heavy_loss() {
        let is_heavy_over_tcp = |resent, sent| is_heavy(Loss { sent, resent }, Link::Ip);
        assert!(!is_heavy_over_tcp(45, 1_500));
        assert!(!is_heavy_over_tcp(500, 100_000));
        assert!(is_heavy_over_tcp(300, 15_000));
        // A flow that loses this share stalls, and so sends few packets.
        assert!(is_heavy_over_tcp(45, 400));
    }
}
