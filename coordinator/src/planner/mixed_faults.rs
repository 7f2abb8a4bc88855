//! Mixes two or three faults and set-ups at random, lets the planner run a burn-in on them, and
//! judges what that stored. No sound card may be blamed, and no faulty one cleared.

use fastrand::Rng;
use fleet_diagnosis::{Action, Cause, Report, Verdict, judge};
use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::*;

use super::*;

const FLEETS: u64 = 1500;
const READINGS: u32 = 600;

/// What is wrong with one card.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    StuckBit {
        offset: u64,
        bit: u32,
    },
    BadSm(u32),
    /// It shows in the first test, and in half of the others.
    RareFlip {
        bit: u32,
    },
    WrongOnEverySm,
    Hangs,
    Slow {
        percent: u32,
    },
    Overheats,
    HeldBackByHeat,
    Lanes(u32),
    Nvlinks(u32),
    UncorrectedEcc,
}

/// What is amiss around a node whose cards are sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Setup {
    BadDriver,
    BlockedAirflow,
    WeakSupply,
    PowerCap,
    LockedClocks,
    NarrowSlots,
    NvlinkTurnedOff,
    Busy,
    OurToolFailsOnce,
}

#[derive(Debug)]
struct Fleet {
    nodes: usize,
    cards: u32,
    faults: Vec<(String, Fault)>,
    setups: BTreeSet<(String, Setup)>,
}

fn random_fault(random: &mut Rng) -> Fault {
    let faults = [
        Fault::StuckBit {
            offset: 8 * random.u64(..1 << 30),
            bit: random.u32(..64),
        },
        Fault::BadSm(random.u32(..132)),
        Fault::RareFlip {
            bit: random.u32(..64),
        },
        Fault::WrongOnEverySm,
        Fault::Hangs,
        Fault::Slow {
            percent: random.u32(30..60),
        },
        Fault::Overheats,
        Fault::HeldBackByHeat,
        Fault::Lanes(1 << random.u32(..3)),
        Fault::Nvlinks(random.u32(..18)),
        Fault::UncorrectedEcc,
    ];
    faults[random.usize(..faults.len())]
}

fn random_setup(random: &mut Rng) -> Setup {
    use Setup::*;
    let setups = [
        BadDriver,
        BlockedAirflow,
        WeakSupply,
        PowerCap,
        LockedClocks,
        NarrowSlots,
        NvlinkTurnedOff,
        Busy,
        OurToolFailsOnce,
    ];
    setups[random.usize(..setups.len())]
}

impl Fleet {
    fn random(random: &mut Rng) -> Self {
        let nodes = random.usize(1..=4);
        let cards = 1 << random.u32(1..=3);
        let mut fleet = Self {
            nodes,
            cards,
            faults: Vec::new(),
            setups: BTreeSet::new(),
        };
        for _ in 0..random.usize(2..=3) {
            let node = random.usize(..nodes);
            if random.u32(..5) < 3 {
                fleet.faults.push((
                    format!("n{node}/gpu{}", random.u32(..cards)),
                    random_fault(random),
                ));
                continue;
            }
            // A room or an image is shared by several nodes.
            let setup = random_setup(random);
            let first = if random.bool() { node } else { 0 };
            fleet
                .setups
                .extend((first..=node).map(|node| (format!("n{node}"), setup)));
        }
        fleet
    }

    fn has(&self, node: &str, setup: Setup) -> bool {
        self.setups.contains(&(node.into(), setup))
    }

    fn faults_of(&self, card: &str) -> Vec<Fault> {
        self.faults
            .iter()
            .filter(|(faulty, _)| faulty == card)
            .map(|&(_, fault)| fault)
            .collect()
    }

    fn inventory(&self, node: &str) -> Inventory {
        let gpu = |index: u32| Gpu {
            index,
            pci_address: index.to_string(),
            model: "NVIDIA H100 80GB HBM3".into(),
            arch: "sm_90".into(),
            memory_mib: 81_559,
            max_sm_clock_mhz: Some(1980),
            power_limit_w: Some(if self.has(node, Setup::PowerCap) {
                400
            } else {
                700
            }),
            default_power_limit_w: Some(700),
            obstacle: (index == 0 && self.has(node, Setup::Busy))
                .then(|| Ending::new(Kind::Busy, "")),
            ..Gpu::default()
        };
        let slot = |index: u32| PciCard {
            address: index.to_string(),
            port_width: Some(if self.has(node, Setup::NarrowSlots) {
                8
            } else {
                16
            }),
            ..PciCard::default()
        };
        let version = if self.has(node, Setup::BadDriver) {
            "2"
        } else {
            "1"
        };
        Inventory {
            node: node.into(),
            host: Some(Host::default()),
            driver: Some(Driver {
                version: version.into(),
                ..Driver::default()
            }),
            gpus: (0..self.cards).map(gpu).collect(),
            pci_cards: (0..self.cards).map(slot).collect(),
            ..Inventory::default()
        }
    }

    /// What the agent would observe.
    fn perform(&self, task: &Task, random: &mut Rng) -> Vec<Fact> {
        let Some(stress) = task.stress() else {
            return vec![
                Fact::Inventory(self.inventory(&task.node)),
                Fact::Ending(Ending::new(Kind::Completed, "")),
            ];
        };
        let mut outcome = Outcome::sound(random);
        for (_, setup) in self.setups.iter().filter(|(node, _)| *node == task.node) {
            outcome.set_up(*setup, stress, random);
        }
        for fault in self.faults_of(task.device()) {
            outcome.suffer(fault, stress, random);
        }
        outcome.facts(stress)
    }
}

/// What one task on one card comes to.
struct Outcome {
    gb_per_s: f64,
    health: Health,
    window: TelemetryWindow,
    samples: Vec<Miscompare>,
    ending: Kind,
}

impl Outcome {
    fn sound(random: &mut Rng) -> Self {
        let health = Health {
            ecc_uncorrected: Some(0),
            pcie_width: Some(16),
            pcie_max_width: Some(16),
            nvlinks_active: Some(18),
            ..Health::default()
        };
        let window = TelemetryWindow {
            readings: READINGS,
            temperature_c: Some(Spread {
                min: 30.0,
                mean: 60.0,
                max: random.u8(65..78).into(),
            }),
            sm_clock_mhz: Some(Spread {
                min: 1700.0,
                mean: 1800.0,
                max: 1980.0,
            }),
            ..TelemetryWindow::default()
        };
        Self {
            gb_per_s: random.u32(2850..3000).into(),
            health,
            window,
            samples: Vec::new(),
            ending: Kind::Completed,
        }
    }

    fn set_up(&mut self, setup: Setup, stress: &Stress, random: &mut Rng) {
        let in_company = matches!(stress.purpose(), Purpose::First | Purpose::Together);
        match setup {
            Setup::BadDriver => self.ending = Kind::WrongEverywhere,
            Setup::BlockedAirflow => self.ending = Kind::TooHot,
            Setup::WeakSupply if in_company && random.bool() => self.ending = Kind::Crashed,
            Setup::PowerCap => self.gb_per_s *= 0.7,
            Setup::LockedClocks => self.gb_per_s *= 0.6,
            Setup::NarrowSlots => self.health.pcie_width = Some(8),
            Setup::NvlinkTurnedOff => self.health.nvlinks_active = Some(0),
            Setup::OurToolFailsOnce if !stress.second_try => self.ending = Kind::ToolFailed,
            Setup::WeakSupply | Setup::OurToolFailsOnce | Setup::Busy => {}
        }
    }

    fn suffer(&mut self, fault: Fault, stress: &Stress, random: &mut Rng) {
        let flip = |offset, bit: u32| Miscompare {
            offset,
            got: 1 << bit,
            ..Miscompare::default()
        };
        match fault {
            Fault::StuckBit { offset, bit } => self.samples.push(flip(offset, bit)),
            Fault::BadSm(sm) => self.samples.push(Miscompare {
                site: Site::Compute.into(),
                unit: Some(sm),
                ..flip(0, 3)
            }),
            Fault::RareFlip { bit } if stress.purpose() == Purpose::First || random.bool() => {
                self.samples.push(flip(8 * random.u64(..1 << 30), bit));
            }
            Fault::RareFlip { .. } => {}
            Fault::WrongOnEverySm => self.ending = Kind::WrongEverywhere,
            Fault::Hangs => self.ending = Kind::Hung,
            Fault::Slow { percent } => self.gb_per_s *= f64::from(percent) / 100.0,
            Fault::Overheats => self.ending = Kind::TooHot,
            Fault::HeldBackByHeat => {
                self.window.thermal_cap_readings = READINGS / 2;
                self.window.thermal_cap_sm_clock_mhz = Some(Spread {
                    min: 1000.0,
                    mean: 1090.0,
                    max: 1200.0,
                });
            }
            Fault::Lanes(lanes) => self.health.pcie_width = Some(lanes),
            Fault::Nvlinks(up) => {
                self.health.nvlinks_active = self.health.nvlinks_active.min(Some(up))
            }
            Fault::UncorrectedEcc => self.health.ecc_uncorrected = Some(1),
        }
    }

    fn facts(self, stress: &Stress) -> Vec<Fact> {
        let tally = |plan: &TestPlan| Tally {
            test: plan.test,
            rounds: 9,
            checked: 1000,
            planted: 9,
            planted_caught: 9,
            bytes_moved: (1e9 * self.gb_per_s) as u64,
            busy_ns: 1_000_000_000,
            ..Tally::default()
        };
        let mut facts = vec![
            Fact::Health(Health {
                ecc_uncorrected: Some(0),
                ..self.health
            }),
            Fact::Coverage(Coverage {
                tested_bytes: 100,
                free_bytes: 100,
                units: 132,
                ..Coverage::default()
            }),
            Fact::Telemetry(self.window),
        ];
        facts.extend(stress.tests.iter().map(tally).map(Fact::Tally));
        if !self.samples.is_empty() {
            let test = Test::March.into();
            let total = self.samples.len() as u64;
            facts.push(Fact::Miscompares(Miscompares {
                test,
                total,
                samples: self.samples,
                ..Miscompares::default()
            }));
        }
        facts.extend([
            Fact::Health(self.health),
            Fact::Ending(Ending::new(self.ending, "")),
        ]);
        facts
    }
}

fn burn_in(fleet: &Fleet, random: &mut Rng) -> Report {
    let tests = [Test::Heat, Test::March].map(|test| TestPlan {
        test: test.into(),
        min_rounds: 1,
        first_round: 0,
    });
    let spec = BurnInSpec {
        gpus: true,
        tests: tests.into(),
        duration_ms: 60_000,
        ..BurnInSpec::default()
    };
    let names: BTreeSet<_> = (0..fleet.nodes).map(|node| format!("n{node}")).collect();
    let mut evidence = Evidence::new(names.iter().map(|node| fleet.inventory(node)));
    let around = Surroundings {
        presence: &|_| Presence::Online,
        limits: &[],
        loaded_elsewhere: &[],
        elapsed_ms: 0,
        starts: usize::MAX,
    };
    let spec = RunSpec::from(spec);
    let mut ids = 0..;
    loop {
        let mut unsettled = names.iter().map(|name| name.as_str().into()).collect();
        let plan = next(&spec, &evidence, &mut unsettled, &around);
        let tasks: Vec<_> = plan.steps.iter().flat_map(Step::tasks).cloned().collect();
        if tasks.is_empty() {
            let run = Run {
                spec: Some(spec),
                state: run::State::Finished.into(),
                ..Run::default()
            };
            return judge(&run, &evidence);
        }
        for (task, id) in tasks.into_iter().zip(&mut ids) {
            assert!(id < 1000, "the planner does not come to an end: {fleet:?}");
            let task = Task {
                id: id.to_string(),
                ..task
            };
            evidence.add_task(task.clone());
            for fact in fleet.perform(&task, random) {
                let observation = Observation {
                    task: task.id.clone(),
                    fact: Some(fact),
                    ..Observation::default()
                };
                evidence.observe(&task.node, &observation);
            }
        }
    }
}

/// What is wrong with the report.
fn mistakes(fleet: &Fleet, report: &Report) -> Vec<String> {
    let mut mistakes = Vec::new();
    for card in &report.devices {
        let mut findings = report
            .findings
            .iter()
            .filter(|finding| finding.devices.contains(&card.id));
        let is_blamed = card.verdict == Verdict::Fail
            || findings.any(|finding| {
                finding.cause == Cause::Hardware || finding.action == Action::Replace
            });
        let setups = fleet.setups.iter().filter(|(node, _)| *node == card.node);
        let harmless = [Setup::PowerCap, Setup::NarrowSlots, Setup::OurToolFailsOnce];
        let should_pass = setups
            .map(|(_, setup)| setup)
            .all(|setup| harmless.contains(setup));
        let mistake = match (
            fleet.faults_of(&card.id).is_empty(),
            card.verdict == Verdict::Pass,
        ) {
            (true, _) if is_blamed => "is blamed",
            (true, false) if should_pass => "does not pass",
            (false, true) => "is cleared",
            _ => continue,
        };
        mistakes.push(format!(
            "{} {mistake} ({})",
            card.id,
            card.reason.as_deref().unwrap_or("")
        ));
    }
    mistakes
}

#[test]
fn no_sound_card_is_blamed_and_no_faulty_one_is_cleared() {
    let mut wrong = Vec::new();
    for seed in 0..FLEETS {
        let mut random = Rng::with_seed(seed);
        let fleet = Fleet::random(&mut random);
        let mistakes = mistakes(&fleet, &burn_in(&fleet, &mut random));
        wrong.extend(
            (!mistakes.is_empty()).then(|| format!("seed {seed}: {mistakes:?} in {fleet:?}")),
        );
    }
    assert!(
        wrong.is_empty(),
        "{} of {FLEETS}:\n{}",
        wrong.len(),
        wrong.join("\n")
    );
}
