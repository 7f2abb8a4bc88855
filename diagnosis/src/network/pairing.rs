//! Chooses the pairs of each round. Every rail is planned by itself, and all run at once.
//!
//! Round 1 pairs neighbours within a leaf. Each port that has not passed then gets a new partner in
//! every round, until it passes or is proven bad. Once those are through, and in round 4 at the
//! latest, the ports that passed are paired across leaves. What goes wrong there is repeated.

use std::collections::BTreeSet;

use fleet_proto::flow::Stage;

use super::layout::Rail;
use super::{NetworkTest, PortIndex};

/// A test never has more rounds than this, whatever the size of the fleet.
pub const MOST_ROUNDS: u32 = 5;
/// The round across leaves comes no later, so that one is left to repeat it.
const LATEST_ROUND_ACROSS: u32 = MOST_ROUNDS - 1;
/// On a rail of this many ports or fewer, every pair is tried. That takes three rounds.
const TINY_RAIL: usize = 4;
const ROUNDS_FOR_EVERY_PAIR: u32 = 3;
/// A port has met fewer partners than this, so it is enough to look this far to either side.
const REACH: usize = 2 * MOST_ROUNDS as usize;
/// With no topology, suspects that have been bad with this many sound partners try each other.
const BAD_FLOWS_BEFORE_MEETING_A_SUSPECT: usize = 2;

/// Two ports that are to run a flow. The first sends first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pairing {
    /// Rises from 1.
    pub round: u32,
    /// Why they were paired.
    pub stage: Stage,
    /// Their places in the layout.
    pub ports: [PortIndex; 2],
}

/// Where a suspect's partner comes from.
#[derive(Clone, Copy)]
enum Pool {
    Sound,
    Suspects,
}

/// Which partners will do, in one pass over the suspects.
#[derive(Clone, Copy)]
struct Choice {
    pool: Pool,
    must_be_new: bool,
    must_share_leaf: bool,
}

const fn choice(pool: Pool, must_be_new: bool, must_share_leaf: bool) -> Choice {
    Choice {
        pool,
        must_be_new,
        must_share_leaf,
    }
}

/// The best first. A flow within a leaf leaves the uplinks out, and a new partner tells the most.
const CHOICES: [Choice; 6] = [
    choice(Pool::Sound, true, true),
    choice(Pool::Suspects, true, true),
    choice(Pool::Sound, true, false),
    choice(Pool::Suspects, true, false),
    choice(Pool::Sound, false, false),
    choice(Pool::Suspects, false, false),
];

/// One round of one rail, while it is being planned.
struct Round<'t, 'a> {
    test: &'t NetworkTest<'a>,
    number: u32,
    /// The free ports that need a retest.
    suspects: BTreeSet<PortIndex>,
    /// The free ports that have passed.
    sound: BTreeSet<PortIndex>,
    pairings: Vec<Pairing>,
}

impl NetworkTest<'_> {
    /// The flows to run now, given that none is running. There are none when the test is over.
    ///
    /// They are what is left of the present round, or else the whole of the next. So the caller may
    /// start only some of them, and ask again when those have ended.
    pub fn pairings_due(&self, is_available: &dyn Fn(PortIndex) -> bool) -> Vec<Pairing> {
        let present = self.rounds();
        if present > 0 {
            let earlier = self
                .flows
                .partition_point(|flow| flow.pairing.round < present);
            let before = NetworkTest::new(self.layout, &self.flows[..earlier], self.thresholds);
            let has_had_its_turn = |&port: &PortIndex| {
                let last = self.flows_of(port).last();
                last.is_some_and(|(flow, _)| flow.pairing.round == present)
            };
            let mut left = before.plan_round(present, is_available);
            left.retain(|pairing| !pairing.ports.iter().any(has_had_its_turn));
            if !left.is_empty() {
                return left;
            }
        }
        (present + 1..=MOST_ROUNDS)
            .map(|round| self.plan_round(round, is_available))
            .find(|pairings| !pairings.is_empty())
            .unwrap_or_default()
    }

    /// How many rounds have begun.
    pub fn rounds(&self) -> u32 {
        self.flows.last().map_or(0, |flow| flow.pairing.round)
    }

    /// The pairs across leaves, if every available port were to pass.
    pub fn pairs_across_if_sound(
        &self,
        is_available: &dyn Fn(PortIndex) -> bool,
    ) -> Vec<[PortIndex; 2]> {
        let mut pairs = Vec::new();
        for rail in self.layout.rails.iter().filter(|rail| rail.ports.len() > 2) {
            let ports: Vec<_> = self.free_ports(rail, is_available).collect();
            pairs.extend(self.pairs_across(&ports));
        }
        pairs
    }

    fn free_ports(
        &self,
        rail: &Rail,
        is_available: &dyn Fn(PortIndex) -> bool,
    ) -> impl Iterator<Item = PortIndex> {
        let ports = rail.ports.clone();
        ports.filter(move |&port| is_available(port) && self.is_usable(port))
    }

    fn plan_round(&self, number: u32, is_available: &dyn Fn(PortIndex) -> bool) -> Vec<Pairing> {
        let mut pairings = Vec::new();
        for rail in &self.layout.rails {
            let mut round = Round {
                test: self,
                number,
                suspects: BTreeSet::new(),
                sound: BTreeSet::new(),
                pairings: Vec::new(),
            };
            for port in self.free_ports(rail, is_available) {
                if self.needs_retest(port) {
                    round.suspects.insert(port);
                } else if self.is_sound(port) {
                    round.sound.insert(port);
                }
            }
            round.plan(rail);
            pairings.extend(round.pairings);
        }
        pairings
    }
}

impl Round<'_, '_> {
    fn plan(&mut self, rail: &Rail) {
        if self.number == 1 {
            self.pair_neighbours();
            return;
        }
        for pair in self.test.across(rail).pairs_to_repeat() {
            if pair.iter().all(|port| self.is_free(*port)) {
                self.add(Stage::AcrossAgain, pair);
            }
        }
        self.pair_suspects_that_may_share_a_switch();
        for choice in CHOICES {
            self.pair_suspects(choice);
        }
        if self.is_time_to_go_across(rail) {
            let sound: Vec<_> = self.sound.iter().copied().collect();
            for pair in self.test.pairs_across(&sound) {
                self.add(Stage::Across, pair);
            }
        }
    }

    fn is_free(&self, port: PortIndex) -> bool {
        self.sound.contains(&port) || self.suspects.contains(&port)
    }

    fn add(&mut self, stage: Stage, ports: [PortIndex; 2]) {
        for port in ports {
            self.suspects.remove(&port);
            self.sound.remove(&port);
        }
        self.pairings.push(Pairing {
            round: self.number,
            stage,
            ports,
        });
    }

    /// With no topology, nodes whose names are next to each other are the likeliest to share a leaf.
    /// The odd port of a leaf waits for round 2, unless it has the leaf to itself.
    fn pair_neighbours(&mut self) {
        let all_ports = &self.test.layout.ports;
        let ports: Vec<_> = self.suspects.iter().copied().collect();
        let mut alone = Vec::new();
        for leaf in ports.chunk_by(|&left, &right| all_ports[left].leaf == all_ports[right].leaf) {
            if let [only] = leaf {
                alone.push(*only);
            }
            for &pair in leaf.as_chunks().0 {
                self.add(Stage::First, pair);
            }
        }
        for &pair in alone.as_chunks().0 {
            self.add(Stage::First, pair);
        }
    }

    /// Ports behind a bad uplink are bad with every sound partner outside, and clean with each
    /// other. Where no topology says who those are, this keeps them from being blamed.
    fn pair_suspects_that_may_share_a_switch(&mut self) {
        let test = self.test;
        let is_due = |&port: &PortIndex| {
            let has_met_a_suspect = test.flows_of(port).any(|(flow, _)| {
                flow.pairing.stage == Stage::Retest && !test.is_sound(flow.partner_of(port))
            });
            test.layout.ports[port].leaf.is_none()
                && test.flows_against(port).count() >= BAD_FLOWS_BEFORE_MEETING_A_SUSPECT
                && !has_met_a_suspect
        };
        let due: Vec<_> = self.suspects.iter().copied().filter(is_due).collect();
        for &[first, second] in due.as_chunks().0 {
            if !test.have_met(first, second) {
                self.add(Stage::Retest, [first, second]);
            }
        }
    }

    fn pair_suspects(&mut self, choice: Choice) {
        let suspects: Vec<_> = self.suspects.iter().copied().collect();
        for suspect in suspects {
            if self.suspects.contains(&suspect)
                && let Some(partner) = self.nearest_partner(suspect, choice)
            {
                self.add(Stage::Retest, [suspect, partner]);
            }
        }
    }

    fn nearest_partner(&self, suspect: PortIndex, choice: Choice) -> Option<PortIndex> {
        let layout = self.test.layout;
        let pool = match choice.pool {
            Pool::Sound => &self.sound,
            Pool::Suspects => &self.suspects,
        };
        let before = pool.range(..suspect).rev().take(REACH);
        let after = pool.range(suspect + 1..).take(REACH);
        let will_do = |&partner: &PortIndex| {
            let shares_leaf = layout.ports[partner].leaf == layout.ports[suspect].leaf;
            let is_new = !self.test.have_met(suspect, partner);
            (shares_leaf || !choice.must_share_leaf)
                && (is_new || !choice.must_be_new)
                && layout.can_keep_up(partner, suspect)
        };
        let times_met = |partner| {
            let flows = self.test.flows_of(suspect);
            flows
                .filter(|(flow, _)| flow.partner_of(suspect) == partner)
                .count()
        };
        let candidates = before.chain(after).copied().filter(will_do);
        candidates.min_by_key(|&partner| (times_met(partner), partner.abs_diff(suspect)))
    }

    fn is_time_to_go_across(&self, rail: &Rail) -> bool {
        let test = self.test;
        let has_been_across = rail.ports.clone().any(|port| {
            let mut flows = test.flows_of(port);
            flows.any(|(flow, _)| flow.is_across())
        });
        let is_quiet = self.pairings.is_empty();
        if rail.ports.len() <= TINY_RAIL && self.number <= ROUNDS_FOR_EVERY_PAIR {
            return is_quiet;
        }
        !has_been_across && (is_quiet || self.number >= LATEST_ROUND_ACROSS)
    }
}
