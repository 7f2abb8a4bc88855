//! What the flows across leaves show of the uplinks.
//!
//! Many fabrics are oversubscribed, so flows across leaves may all be slower than those within one.
//! An uplink is bad only if it does worse than the others, or carries less than a single port.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::flow::Stage;

use super::flow::Memory;
use super::layout::Rail;
use super::norms::quantile;
use super::standing::comes_by_chance;
use super::{FlowIndex, FlowRecord, NetworkTest, PortIndex};
use crate::FlowOutcome;

/// A leaf is in doubt if at least this share of its flows in a round are bad.
const MOST_FLOWS: f64 = 0.75;
/// Its flows are slow beside other leaves' below this share of their speed...
const FLOW_SHARE_OF_USUAL: f64 = 0.7;
/// ...if it also carries less than this share of what they do. A large leaf may have slow flows
/// only because it has many.
const TOTAL_SHARE_OF_USUAL: f64 = 0.8;
/// Chance is ruled out by this many bad flows, and no more are run.
const ENOUGH_BAD_FLOWS: usize = 4;
/// A leaf is named on no fewer, once the rounds have run out.
const LEAST_BAD_FLOWS: usize = 3;
/// With no topology, this many slow pairs of nodes in a row are taken to share an uplink.
const LEAST_PAIRS_IN_A_ROW: usize = 4;
/// No more than this share of flows is slow by chance.
const CHANCE_OF_A_SLOW_FLOW: f64 = 0.02;
/// A slow pair is reported if chance would give such a pair in less than this share of runs.
const MOST_FALSE_ALARMS: f64 = 0.02;

/// What the flows across the leaves of one rail show.
pub(super) struct Across<'t, 'a> {
    test: &'t NetworkTest<'a>,
    /// The flows of each pair, oldest first.
    by_pair: BTreeMap<[PortIndex; 2], Vec<FlowIndex>>,
    /// The flows of each leaf that was poor in all of its rounds, oldest first.
    poor_leaves: BTreeMap<usize, Vec<FlowIndex>>,
}

/// Leaves whose way to the others is bad. Several are named where no flow tells them apart.
pub(super) struct BadUplinks {
    pub leaves: Vec<usize>,
    /// The bad flows that show it.
    pub flows: Vec<FlowIndex>,
}

/// How fast the flows of one leaf were in one round.
#[derive(Clone, Copy)]
struct Throughput {
    /// The speed of its faster flows.
    of_a_flow: f64,
    total: f64,
}

impl<'a> NetworkTest<'a> {
    /// Weighs the flows across the leaves of a rail. Those of a port that has turned out to be bad
    /// say nothing of the way between.
    pub(super) fn across(&self, rail: &Rail) -> Across<'_, 'a> {
        let mut flows = BTreeSet::new();
        for port in rail.ports.clone() {
            flows.extend(self.standings[port].flows.iter().filter(|&&index| {
                let flow = &self.flows[index];
                flow.is_across()
                    && self.outcomes[index] != FlowOutcome::NotRun
                    && flow.ports().iter().all(|&end| self.is_sound(end))
            }));
        }
        let mut by_pair = BTreeMap::<_, Vec<_>>::new();
        let mut by_leaf = BTreeMap::<_, Vec<_>>::new();
        for index in flows {
            let flow: &FlowRecord = &self.flows[index];
            by_pair.entry(flow.ports()).or_default().push(index);
            let [near, far] = flow.ports().map(|port| self.layout.ports[port].leaf);
            if near != far {
                for leaf in near.into_iter().chain(far) {
                    by_leaf.entry(leaf).or_default().push(index);
                }
            }
        }
        let mut across = Across {
            test: self,
            by_pair,
            poor_leaves: BTreeMap::new(),
        };
        across.poor_leaves = across.keep_poor(by_leaf);
        across
    }
}

impl Across<'_, '_> {
    fn is_bad(&self, flow: FlowIndex) -> bool {
        let test = self.test;
        test.counts_as_bad(&test.flows[flow], test.outcomes[flow])
    }

    fn is_beyond_chance(&self, flow: FlowIndex) -> bool {
        self.is_bad(flow) && !comes_by_chance(self.test.outcomes[flow])
    }

    fn speed(&self, flow: FlowIndex) -> f64 {
        let speed = self.test.flows[flow].least_gbit_per_s(Memory::Host);
        speed.unwrap_or(0.0)
    }

    fn leaves_of(&self, flow: FlowIndex) -> [Option<usize>; 2] {
        let ports = self.test.flows[flow].ports();
        ports.map(|port| self.test.layout.ports[port].leaf)
    }

    fn rounds_of<'f>(&self, flows: &'f [FlowIndex]) -> impl Iterator<Item = &'f [FlowIndex]> {
        let round_of = |flow: &FlowIndex| self.test.flows[*flow].pairing.round;
        flows.chunk_by(move |left, right| round_of(left) == round_of(right))
    }

    fn throughput(&self, flows: &[FlowIndex]) -> Throughput {
        let speeds = || flows.iter().map(|&flow| self.speed(flow));
        Throughput {
            of_a_flow: quantile(speeds(), MOST_FLOWS),
            total: speeds().sum(),
        }
    }

    fn keep_poor(
        &self,
        mut by_leaf: BTreeMap<usize, Vec<FlowIndex>>,
    ) -> BTreeMap<usize, Vec<FlowIndex>> {
        let first_rounds = by_leaf
            .values()
            .filter_map(|all| self.rounds_of(all).next());
        let throughputs: Vec<_> = first_rounds.map(|flows| self.throughput(flows)).collect();
        let usual = Throughput {
            of_a_flow: quantile(throughputs.iter().map(|leaf| leaf.of_a_flow), 0.5),
            total: quantile(throughputs.iter().map(|leaf| leaf.total), 0.5),
        };
        by_leaf.retain(|&leaf, flows| {
            let mut rounds = self.rounds_of(flows);
            rounds.all(|round| self.is_poor(leaf, round, usual))
        });
        by_leaf
    }

    /// Whether the flows of one leaf in one round are worse than sharing its uplinks explains.
    fn is_poor(&self, leaf: usize, flows: &[FlowIndex], usual: Throughput) -> bool {
        let are_most = |is_so: &dyn Fn(FlowIndex) -> bool| {
            let count = flows.iter().filter(|&&flow| is_so(flow)).count();
            count as f64 >= MOST_FLOWS * flows.len() as f64
        };
        if !are_most(&|flow| self.is_bad(flow)) {
            return false;
        }
        let test = self.test;
        let first = &test.flows[flows[0]];
        let slow_below = test
            .norms
            .slow_below(test.layout.rail_of(first.ports()[0]).link);
        let least_of_a_port = slow_below * test.norms.of(test.layout, first).gbit_per_s;
        // A full uplink drops packets too, but not while its flows run at full speed.
        let loses_at_full_speed =
            |flow| test.outcomes[flow] == FlowOutcome::Lossy && self.speed(flow) >= least_of_a_port;
        let own = self.throughput(flows);
        let is_worse_than_others = own.of_a_flow < FLOW_SHARE_OF_USUAL * usual.of_a_flow
            && own.total < TOTAL_SHARE_OF_USUAL * usual.total;

        are_most(&|flow| self.is_beyond_chance(flow) || loses_at_full_speed(flow))
            || is_worse_than_others
            || self.most_carried(leaf, flows) < least_of_a_port
    }

    /// The most that the leaf's uplinks carried at one time, in their worse direction.
    fn most_carried(&self, leaf: usize, flows: &[FlowIndex]) -> f64 {
        // By direction, out and in, and then by the half of the round.
        let mut carried = [[0.0_f64; 2]; 2];
        for &flow in flows {
            let own_end = usize::from(self.leaves_of(flow)[1] == Some(leaf));
            for sender in [0, 1] {
                let speed = self.test.flows[flow].gbit_per_s(Memory::Host, sender);
                carried[usize::from(sender != own_end)][sender] += speed.unwrap_or(0.0);
            }
        }
        let [outwards, inwards] = carried.map(|[first, second]| first.max(second));
        outwards.min(inwards)
    }

    fn bad_among(&self, flows: &[FlowIndex]) -> Vec<FlowIndex> {
        let bad = flows.iter().copied().filter(|&flow| self.is_bad(flow));
        bad.collect()
    }

    /// The pairs that were bad each time that they ran, and belong to no poor leaf.
    fn bad_pairs(&self) -> impl Iterator<Item = &[FlowIndex]> {
        let is_poor = |leaf: usize| self.poor_leaves.contains_key(&leaf);
        self.by_pair
            .values()
            .map(Vec::as_slice)
            .filter(move |flows| {
                let mut leaves = self.leaves_of(flows[0]).into_iter().flatten();
                !leaves.any(is_poor) && flows.iter().all(|&flow| self.is_bad(flow))
            })
    }

    /// With no topology, the neighbouring pairs that were far slower than the others each time.
    /// They stay slow only while they run together, as the flows of one leaf do.
    fn slow_rows(&self) -> Vec<&[FlowIndex]> {
        let least = FLOW_SHARE_OF_USUAL * self.usual_gbit_per_s().unwrap_or(0.0);
        let lags = |&flow: &FlowIndex| {
            self.leaves_of(flow) == [None, None] && self.is_bad(flow) && self.speed(flow) < least
        };
        let pairs: Vec<_> = self.by_pair.values().map(Vec::as_slice).collect();
        let rows = pairs.split(|flows| !flows.iter().all(lags));
        let long_rows = rows.filter(|row| row.len() >= LEAST_PAIRS_IN_A_ROW);
        long_rows.flatten().copied().collect()
    }

    /// The pairs whose flows have to run again before anything is concluded from them.
    pub fn pairs_to_repeat(&self) -> Vec<[PortIndex; 2]> {
        let flows = self.test.flows;
        let mut repeated = BTreeSet::new();
        for of_leaf in self.poor_leaves.values() {
            let is_repeat = |&flow: &FlowIndex| flows[flow].pairing.stage == Stage::AcrossAgain;
            if !of_leaf.iter().any(is_repeat) || self.bad_among(of_leaf).len() < ENOUGH_BAD_FLOWS {
                repeated.extend(self.rounds_of(of_leaf).last().unwrap_or_default());
            }
        }
        let rows = self.slow_rows().into_iter();
        repeated.extend(rows.filter(|flows| flows.len() == 1).flatten());

        let mut slow_pairs = Vec::new();
        for of_pair in self.bad_pairs() {
            // After wrong data, a new partner for each end tells more than the same pair would.
            let is_damaged = self.test.outcomes[of_pair[0]] == FlowOutcome::WrongData;
            if !self.is_beyond_chance(of_pair[0]) {
                slow_pairs.push(of_pair);
            } else if of_pair.len() == 1 && !is_damaged {
                repeated.insert(of_pair[0]);
            }
        }
        // Flows that share a link slow each other. So a slow pair is repeated with its leaves to
        // itself: one that is under way, or else the slowest.
        let leaves_of_repeats = repeated.iter().flat_map(|&flow| self.leaves_of(flow));
        let mut busy_leaves: BTreeSet<_> = leaves_of_repeats.collect();
        if !self.slow_rows().is_empty() {
            busy_leaves.insert(None);
        }
        slow_pairs.sort_by(|left, right| {
            let slowest_first = self.speed(left[0]).total_cmp(&self.speed(right[0]));
            right.len().cmp(&left.len()).then(slowest_first)
        });
        let was_repeated_already = self.by_pair.values().any(|of_pair| of_pair.len() > 1);
        for of_pair in slow_pairs {
            let leaves = self.leaves_of(of_pair[0]);
            let is_too_late_to_begin = was_repeated_already && of_pair.len() == 1;
            if !is_too_late_to_begin
                && of_pair.len() < ENOUGH_BAD_FLOWS
                && !leaves.iter().any(|leaf| busy_leaves.contains(leaf))
            {
                busy_leaves.extend(leaves);
                repeated.insert(of_pair[0]);
            }
        }
        repeated
            .into_iter()
            .map(|flow| flows[flow].ports())
            .collect()
    }

    /// The leaves whose uplinks are bad.
    pub fn bad_uplinks(&self) -> Vec<BadUplinks> {
        let mut poor = BTreeMap::new();
        for (&leaf, flows) in &self.poor_leaves {
            let bad = self.bad_among(flows);
            if bad.len() >= LEAST_BAD_FLOWS || bad.iter().all(|&flow| self.is_beyond_chance(flow)) {
                poor.insert(leaf, bad);
            }
        }
        let is_poor = |leaf: &Option<usize>| leaf.is_some_and(|leaf| poor.contains_key(&leaf));
        let meets_a_sound_leaf = |&flow: &FlowIndex| !self.leaves_of(flow).iter().all(is_poor);
        let (culprits, others): (BTreeMap<_, _>, BTreeMap<_, _>) = poor
            .iter()
            .partition(|(_, flows)| flows.iter().any(meets_a_sound_leaf));

        // A leaf that met only bad ones may be sound. Leaves that met only each other go together.
        let is_explained = |flow: FlowIndex| {
            let mut leaves = self.leaves_of(flow).into_iter().flatten();
            leaves.any(|leaf| culprits.contains_key(&leaf))
        };
        let unexplained = others.values().copied().flatten().copied();
        let flows: BTreeSet<_> = unexplained.filter(|&flow| !is_explained(flow)).collect();
        let leaves: BTreeSet<_> = flows
            .iter()
            .flat_map(|&flow| self.leaves_of(flow))
            .collect();

        let mut bad = Vec::new();
        for (&&leaf, &flows) in &culprits {
            bad.push(BadUplinks {
                leaves: vec![leaf],
                flows: flows.clone(),
            });
        }
        if !flows.is_empty() {
            bad.push(BadUplinks {
                leaves: leaves.into_iter().flatten().collect(),
                flows: flows.into_iter().collect(),
            });
        }
        bad
    }

    /// The flows of the pairs that stayed bad when they were repeated, though no leaf is named.
    pub fn bad_paths(&self, uplinks: &[BadUplinks]) -> Vec<FlowIndex> {
        let named: BTreeSet<_> = uplinks.iter().flat_map(|bad| &bad.leaves).collect();
        let rows = self.slow_rows().into_iter();
        let mut bad: BTreeSet<_> = rows.filter(|flows| flows.len() > 1).flatten().collect();
        for flows in self.by_pair.values() {
            let mut leaves = self.leaves_of(flows[0]).into_iter().flatten();
            if leaves.any(|leaf| named.contains(&leaf)) || self.bad_among(flows) != *flows {
                continue;
            }
            let by_chance = CHANCE_OF_A_SLOW_FLOW.powi(flows.len() as i32);
            let is_rare = by_chance * (self.by_pair.len() as f64) < MOST_FALSE_ALARMS;
            if is_rare || flows.iter().all(|&flow| self.is_beyond_chance(flow)) {
                bad.extend(flows);
            }
        }
        bad.into_iter().copied().collect()
    }

    /// The speed of the middle flow when all ran together, if any did.
    pub fn usual_gbit_per_s(&self) -> Option<f64> {
        let speeds = self.by_pair.values().map(|flows| self.speed(flows[0]));
        (!self.by_pair.is_empty()).then(|| quantile(speeds, 0.5))
    }

    /// The leaves that had a flow to another.
    pub fn leaves_crossed(&self) -> BTreeSet<usize> {
        let ends = self.by_pair.values().map(|flows| self.leaves_of(flows[0]));
        let crossing = ends.filter(|[near, far]| near != far);
        crossing.flatten().flatten().collect()
    }
}
