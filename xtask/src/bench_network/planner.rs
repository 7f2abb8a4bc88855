//! Runs the real planner and rules on model fleets, and counts what they find and whom they blame.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use fastrand::Rng;
use fleet_diagnosis::Code;
use fleet_diagnosis::network::{Conclusion, FlowRecord, Layout, NetworkTest};
use fleet_proto::BurnInSpec;

use super::fleet::{BadUplink, Fleet, Place, PortFault, leaf_name};
use super::wire;

const FLEETS: u64 = 1000;
const MOST_NODES: usize = 10_000;
const MOST_ROUNDS: u32 = 5;
const LEAST_SHARE_FOUND: f64 = 0.99;
const MOST_FLEETS_WITH_FALSE_BLAME: usize = 5;
/// The codes that tell an operator to touch a node's hardware.
const BLAMING_CODES: [Code; 8] = [
    Code::PortCorruptsData,
    Code::PortUnreachable,
    Code::PortDown,
    Code::PortLosesPackets,
    Code::PortSlow,
    Code::PortCountsErrors,
    Code::NodePortsFaulty,
    Code::NetworkPathFaulty,
];

/// How many faults of one kind were planted, and the seed of each that was missed.
#[derive(Default)]
struct Recall {
    planted: usize,
    missed: Vec<u64>,
}

/// What a number of fleets came to. Fleets are listed by their seeds.
#[derive(Default)]
struct Tally {
    by_kind: BTreeMap<&'static str, Recall>,
    with_sound_port_blamed: Vec<u64>,
    with_sound_leaf_named: Vec<u64>,
    /// A sound port did not pass, though it was not blamed.
    with_sound_port_in_doubt: Vec<u64>,
    without_faults: usize,
    without_faults_but_with_findings: Vec<u64>,
    most_rounds: u32,
    most_ports: usize,
}

/// One fleet's test, once it is over.
struct Outcome<'a> {
    fleet: &'a Fleet,
    layout: &'a Layout,
    places: &'a [Place],
    flows: &'a [FlowRecord],
    conclusions: Vec<Conclusion>,
}

impl Outcome<'_> {
    fn names(&self, code: Code, place: Place) -> bool {
        let with_code = self.conclusions.iter().filter(|found| found.code == code);
        let mut named = with_code.flat_map(|found| &found.ports);
        named.any(|&port| self.places[port] == place)
    }

    /// With no topology no switch may be named, so it is enough that its flows are reported.
    fn finds_uplink(&self, bad: BadUplink) -> bool {
        let is_behind_it = |&port: &usize| {
            let place = self.places[port];
            place.rail == bad.rail && self.fleet.leaf_of(place) == bad.leaf
        };
        self.conclusions.iter().any(|found| {
            let cited = found.flows.iter();
            let mut ends = cited.flat_map(|&flow| &self.flows[flow].pairing.ports);
            let names_only_it = self.leaf_names(found) == [leaf_name(bad.leaf)];
            ends.any(is_behind_it) && (names_only_it || !self.fleet.has_topology)
        })
    }

    fn leaf_names(&self, found: &Conclusion) -> Vec<String> {
        let leaves = found.leaves.iter();
        leaves
            .map(|&leaf| self.layout.leaves[leaf].clone())
            .collect()
    }

    /// The kind of each planted fault, and whether the right finding names it.
    fn faults(&self) -> Vec<(&'static str, bool)> {
        let mut faults = Vec::new();
        for (&place, fault) in &self.fleet.bad_ports {
            let (kind, code) = match fault {
                PortFault::Slow { .. } => ("slow port", Code::PortSlow),
                PortFault::Lossy(_) => ("lossy port", Code::PortLosesPackets),
                PortFault::Corrupts(_) => ("port that corrupts data", Code::PortCorruptsData),
                PortFault::Cut => ("cut port", Code::PortUnreachable),
                PortFault::Down => ("port with no link", Code::PortDown),
            };
            faults.push((kind, self.names(code, place)));
        }
        if let Some((node, _)) = self.fleet.bad_node {
            let mut ports = (0..self.fleet.rails).map(|rail| Place { node, rail });
            let is_found = ports.any(|place| self.names(Code::NodePortsFaulty, place));
            faults.push(("slow node", is_found));
        }
        if let Some(bad) = self.fleet.bad_uplink {
            let kind = if self.fleet.has_topology {
                "slow uplink"
            } else {
                "slow uplink, with no topology"
            };
            faults.push((kind, self.finds_uplink(bad)));
        }
        faults
    }

    fn is_sound(&self, port: usize) -> bool {
        !self.fleet.is_bad(self.places[port])
    }

    fn blames_a_sound_port(&self) -> bool {
        let all = self.conclusions.iter();
        let blaming = all.filter(|found| BLAMING_CODES.contains(&found.code));
        let mut blamed = blaming.flat_map(|found| &found.ports);
        blamed.any(|&port| self.is_sound(port))
    }

    fn names_a_sound_leaf(&self) -> bool {
        let bad_leaf = self.fleet.bad_uplink.map(|bad| leaf_name(bad.leaf));
        let all = self.conclusions.iter();
        let mut named = all.flat_map(|found| self.leaf_names(found));
        named.any(|name| Some(name) != bad_leaf)
    }
}

impl Tally {
    fn of(seeds: Range<u64>, most_nodes: usize) -> Self {
        let mut tally = Self::default();
        for seed in seeds {
            tally.add_fleet(seed, most_nodes);
        }
        tally
    }

    fn add_fleet(&mut self, seed: u64, most_nodes: usize) {
        let mut rng = Rng::with_seed(seed);
        let fleet = Fleet::draw(&mut rng, most_nodes);
        let (layout, places) = fleet.layout();
        let thresholds = BurnInSpec::default().thresholds_or_usual();
        let mut flows = Vec::new();
        loop {
            let due = NetworkTest::new(&layout, &flows, thresholds).pairings_due(&|_| true);
            if due.is_empty() {
                break;
            }
            flows.extend(wire::run_round(&fleet, &places, due, &mut rng));
        }
        let test = NetworkTest::new(&layout, &flows, thresholds);
        let outcome = Outcome {
            fleet: &fleet,
            layout: &layout,
            places: &places,
            flows: &flows,
            conclusions: test.conclusions(),
        };
        self.most_rounds = self.most_rounds.max(test.rounds());
        self.most_ports = self.most_ports.max(places.len());
        let mut in_doubt = test.ports_in_doubt().into_iter();
        if in_doubt.any(|port| outcome.is_sound(port)) {
            self.with_sound_port_in_doubt.push(seed);
        }
        self.add_findings(seed, &outcome);
    }

    fn add_findings(&mut self, seed: u64, outcome: &Outcome<'_>) {
        let faults = outcome.faults();
        if faults.is_empty() {
            self.without_faults += 1;
            if !outcome.conclusions.is_empty() {
                self.without_faults_but_with_findings.push(seed);
            }
        }
        for (kind, is_found) in faults {
            let recall = self.by_kind.entry(kind).or_default();
            recall.planted += 1;
            if !is_found {
                recall.missed.push(seed);
            }
        }
        if outcome.blames_a_sound_port() {
            self.with_sound_port_blamed.push(seed);
        }
        if outcome.names_a_sound_leaf() {
            self.with_sound_leaf_named.push(seed);
        }
    }

    fn share_found(&self) -> f64 {
        let kinds = || self.by_kind.values();
        let planted: usize = kinds().map(|recall| recall.planted).sum();
        let missed: usize = kinds().map(|recall| recall.missed.len()).sum();
        1.0 - missed as f64 / planted as f64
    }

    fn print(&self) {
        for (kind, recall) in &self.by_kind {
            let found = recall.planted - recall.missed.len();
            let missed = listed(&recall.missed);
            println!(
                "{kind:<32}{found:>5} of {:>5} found; missed {missed}",
                recall.planted
            );
        }
        println!("Found: {:.2}%", 100.0 * self.share_found());
        println!("Most rounds: {}", self.most_rounds);
        println!("Most ports: {}", self.most_ports);
        let of_no_fault = format!("a finding, of {} with no fault", self.without_faults);
        for (what, seeds) in [
            ("a sound port blamed", &self.with_sound_port_blamed),
            ("a sound leaf named", &self.with_sound_leaf_named),
            (
                "a sound port that did not pass",
                &self.with_sound_port_in_doubt,
            ),
            (&of_no_fault, &self.without_faults_but_with_findings),
        ] {
            println!("Fleets with {what}: {}", listed(seeds));
        }
    }
}

/// How many seeds there are, and the first few.
fn listed(seeds: &[u64]) -> String {
    match seeds.len() {
        0 => "0".into(),
        count => format!("{count}, such as seeds {:?}", &seeds[..count.min(5)]),
    }
}

/// Runs the benchmark, and fails if a figure is past its bound.
pub fn run(first_seed: u64) -> Result<()> {
    let tally = Tally::of(first_seed..first_seed.saturating_add(FLEETS), MOST_NODES);
    tally.print();
    ensure!(
        tally.most_rounds <= MOST_ROUNDS,
        "a test took more than {MOST_ROUNDS} rounds"
    );
    ensure!(
        tally.share_found() >= LEAST_SHARE_FOUND,
        "too few of the planted faults were found"
    );
    ensure!(
        tally.with_sound_port_blamed.len() <= MOST_FLEETS_WITH_FALSE_BLAME,
        "sound ports were blamed in too many fleets"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_model_fleets_have_their_faults_named_in_five_rounds() {
        let tally = Tally::of(5000..5200, 200);
        tally.print();
        assert!(tally.most_rounds <= MOST_ROUNDS);
        assert!(tally.share_found() > 0.97);
        assert_eq!(tally.with_sound_port_blamed, [0; 0]);
        assert_eq!(tally.without_faults_but_with_findings, [0; 0]);
    }
}
