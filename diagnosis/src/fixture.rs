//! Runs the rules on a burn-in that is written as a line of text.
//!
//! Semicolons separate the attempts. Each names its device and then says what happened, in words
//! that may take an argument: `a/gpu0 bit:64; a/gpu0 retest ok`. `Script::apply` lists the words.
//! All cards are of one model unless they say otherwise, and all nodes have the same driver except
//! the one called `new`.

use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::*;

use crate::{Evidence, NodeEvidence, Report, judge};

const PLAN: TestPlan = TestPlan {
    test: Test::March as i32,
    min_rounds: 1,
    first_round: 0,
};
/// What a zero word reads as with one bit flipped, and with many.
const ONE_BIT: u64 = 1 << 17;
const GARBAGE: u64 = 0xF00D;

/// Checks the report of a run, and returns it.
///
/// `findings` are the codes with their culprits, in order and between semicolons. `verdicts` are
/// those of the devices, in order.
#[track_caller]
pub(crate) fn check(log: &str, findings: &str, verdicts: &str) -> Report {
    check_with(log, |_| {}, findings, verdicts)
}

/// The same as [`check`], for a case that the words cannot say: `change` edits the evidence first.
#[track_caller]
pub(crate) fn check_with(
    log: &str,
    change: impl FnOnce(&mut Evidence),
    findings: &str,
    verdicts: &str,
) -> Report {
    let mut evidence = evidence(log);
    change(&mut evidence);
    let report = judge(&finished_run(log), &evidence);

    let mut found = Vec::new();
    for finding in &report.findings {
        let code = std::slice::from_ref(&finding.code);
        found.push([code, &finding.devices, &finding.nodes].concat().join(" "));
    }
    let devices = report.devices.iter();
    let judged: Vec<_> = devices.map(|device| device.verdict.to_string()).collect();
    assert_eq!(found.join("; "), findings, "the findings of {log}");
    assert_eq!(judged.join(" "), verdicts, "the verdicts of {log}");
    report
}

/// The report of a run.
pub(crate) fn report(log: &str) -> Report {
    judge(&finished_run(log), &evidence(log))
}

/// The evidence of a run.
pub(crate) fn evidence(log: &str) -> Evidence {
    let mut evidence = Evidence::default();
    for (number, line) in log.split(';').enumerate() {
        add_attempt(&mut evidence, number.to_string(), line);
    }
    evidence
}

fn finished_run(log: &str) -> Run {
    let spec = BurnInSpec {
        gpus: true,
        host: log.contains("/host"),
        tests: vec![PLAN],
        ..BurnInSpec::default()
    };
    Run {
        spec: Some(spec.into()),
        state: run::State::Finished.into(),
        ..Run::default()
    }
}

fn surveyed_node(name: &str) -> NodeEvidence {
    let driver = Driver {
        version: if name == "new" { "2" } else { "1" }.into(),
        ..Driver::default()
    };
    let inventory = Inventory {
        node: name.into(),
        host: Some(Host::default()),
        driver: Some(driver),
        ..Inventory::default()
    };
    NodeEvidence {
        inventory,
        surveyed: true,
        ..NodeEvidence::default()
    }
}

fn add_attempt(evidence: &mut Evidence, task_id: String, line: &str) {
    let mut words = line.split_whitespace();
    let device = words.next().unwrap();
    let (name, part) = device.split_once('/').unwrap();
    let node = evidence.nodes.entry(name.into());
    let inventory = &mut node.or_insert_with(|| surveyed_node(name)).inventory;

    let mut script = Script::passing(part);
    for word in words {
        let (word, argument) = word.split_once(':').unwrap_or((word, ""));
        script.apply(word, argument, inventory);
    }
    if let Some(gpu) = &script.stress.gpu
        && inventory.gpus.iter().all(|known| known.index != gpu.index)
    {
        inventory.gpus.push(gpu.clone());
    }

    let mut devices = vec![device.to_owned()];
    if let Some(peer) = &script.stress.peer {
        devices.push(format!("{name}/gpu{}", peer.index));
    }

    evidence.add_task(Task {
        id: task_id.clone(),
        node: name.into(),
        devices,
        work: Some(task::Work::Stress(script.stress.clone())),
        ..Task::default()
    });
    for fact in script.into_facts() {
        let observation = Observation {
            task: task_id.clone(),
            fact: Some(fact),
            ..Observation::default()
        };
        evidence.observe(name, &observation).unwrap();
    }
}

/// One attempt: its task, and what its agent will report.
#[derive(Default)]
struct Script {
    stress: Stress,
    tally: Tally,
    coverage: Coverage,
    wrong_values: Vec<Miscompare>,
    telemetry: TelemetryWindow,
    health_before: Health,
    health_after: Health,
    ports_after: Vec<Port>,
    roce_ports_after: Vec<NetworkPort>,
    other_facts: Vec<Fact>,
    ending: Kind,
}

impl Script {
    /// A clean first test of `part`, which is `host` or `gpuN`.
    fn passing(part: &str) -> Self {
        let gpu = part.strip_prefix("gpu").map(|index| Gpu {
            index: index.parse().unwrap(),
            pci_address: index.into(),
            ..Gpu::default()
        });
        Self {
            stress: Stress {
                gpu,
                tests: vec![PLAN],
                ..Stress::default()
            },
            tally: Tally {
                test: PLAN.test,
                rounds: 1,
                checked: 1000,
                planted: 1,
                planted_caught: 1,
                ..Tally::default()
            },
            coverage: Coverage {
                tested_bytes: 100,
                free_bytes: 100,
                units: 28,
                ..Coverage::default()
            },
            ending: Kind::Completed,
            ..Self::default()
        }
    }

    fn gpu(&mut self) -> &mut Gpu {
        self.stress.gpu.as_mut().unwrap()
    }

    /// Adds a word of memory that should have been zero.
    fn wrong_word(&mut self, offset: u64, got: u64) -> &mut Miscompare {
        self.wrong_values.push(Miscompare {
            offset,
            got,
            unit: Some(0),
            ..Miscompare::default()
        });
        self.wrong_values.last_mut().unwrap()
    }

    fn apply(&mut self, word: &str, argument: &str, node: &mut Inventory) {
        let number: u64 = argument.parse().unwrap_or(0);
        match word {
            "ok" => {}

            // Why the test ran. `control` takes the suspect device.
            "retest" => self.stress.set_purpose(Purpose::Retest),
            "together" => self.stress.set_purpose(Purpose::Together),
            "control" => {
                self.stress.set_purpose(Purpose::Control);
                self.stress.control_for = argument.into();
            }

            // How it ended.
            "cancelled" => self.ending = Kind::Cancelled,
            "too-hot" => self.ending = Kind::TooHot,
            "hung" => self.ending = Kind::Hung,
            "crashed" => self.ending = Kind::Crashed,
            "lost" => self.ending = Kind::CardLost,
            "everywhere" => self.ending = Kind::WrongEverywhere,

            // Wrong values. Each takes an offset, `flip` a bit that is its offset too, `sm` a unit.
            // `copied` takes the bit that is wrong in a copy with the host.
            "bit" => {
                self.wrong_word(number, ONE_BIT);
            }
            "flip" => {
                self.wrong_word(number, 1 << number);
            }
            "copied" => self.wrong_word(4096, 1 << number).set_site(Site::Link),
            "garbage" => {
                self.wrong_word(number, GARBAGE);
            }
            "garbled" => self.wrong_word(number, ONE_BIT).is_garbled = true,
            "alias" => self.wrong_word(number, GARBAGE).data_of_offset = Some(4096),
            "sm" => self.wrong_values.push(Miscompare {
                site: Site::Compute.into(),
                got: 3,
                unit: Some(number as u32),
                ..Miscompare::default()
            }),

            // A link's test. `link` takes the other card's index, and `own` the end that was wrong
            // at offset 64. `damaged` takes an offset, and `damaged-otherwise` flips other bits there.
            "link" => {
                self.stress.peer = Some(Box::new(Gpu {
                    index: number as u32,
                    ..Gpu::default()
                }));
            }
            "damaged" => self.wrong_word(number, ONE_BIT).set_site(Site::Link),
            "damaged-otherwise" => self.wrong_word(number, GARBAGE).set_site(Site::Link),
            "own" => self.wrong_word(64, ONE_BIT).link_end = Some(number as u32),

            // The work that it did. `speed` is in GB/s, and `covered` in percent.
            "blind" => self.tally.planted_caught = 0,
            "idle" => self.tally.checked = 0,
            "checked" => self.tally.checked = number,
            "copy-errors" => self.other_facts.push(Fact::Tally(Tally {
                test: Test::Copy.into(),
                wrong: number,
                ..self.tally
            })),
            "covered" => self.coverage.tested_bytes = number,
            "speed" => {
                self.tally.bytes_moved = number;
                self.tally.busy_ns = 1;
            }
            "cublas" => {
                let test = Test::Cublas.into();
                self.stress.tests.push(TestPlan { test, ..PLAN });
                let tally = Tally { test, ..self.tally };
                self.other_facts.push(Fact::Tally(tally));
            }

            // How far its counters rose, and the state of its links.
            "corrected" => {
                self.health_before.ecc_corrected = Some(70);
                self.health_after.ecc_corrected = Some(70 + number);
            }
            "uncorrected" => {
                self.health_before.ecc_uncorrected = Some(2);
                self.health_after.ecc_uncorrected = Some(2 + number);
            }
            "replays" => {
                self.health_before.pcie_replays = Some(50);
                self.health_after.pcie_replays = Some(50 + number);
            }
            "generation" => self.health_after.pcie_generation = Some(number as u32),
            "lanes" => {
                self.health_after.pcie_width = Some(number as u32);
                self.health_after.pcie_max_width = Some(16);
            }
            "nvlinks" => self.health_after.nvlinks_active = Some(number as u32),
            "xid" => self.other_facts.push(Fact::Clue(Clue {
                code: Clue::XID.into(),
                values: [("number".into(), argument.into())].into(),
                ..Clue::default()
            })),

            // Its sensors. The flags take a number of readings, and `capped` a clock in MHz.
            "minutes" => {
                self.telemetry.readings = 600 * number as u32;
                self.telemetry.end_unix_ms = 60_000 * number;
            }
            "peak" => {
                self.telemetry.temperature_c = Some(Spread {
                    min: 30.0,
                    mean: 60.0,
                    max: number as f32,
                });
            }
            "halved" => self.telemetry.other_slowdown_readings = number as u32,
            "braked" => self.telemetry.power_brake_readings = number as u32,
            "slowed" => self.telemetry.thermal_slowdown_readings = number as u32,
            "capped" => {
                self.telemetry.sm_clock_mhz = Some(steady(1900.0));
                self.telemetry.thermal_cap_sm_clock_mhz = Some(steady(number as f32));
                self.telemetry.thermal_cap_readings = 100;
            }

            // The card. `target` is its temperature target, and `port` the lanes above it.
            "h100" => {
                let gpu = self.gpu();
                gpu.model = "NVIDIA H100 80GB HBM3".into();
                gpu.arch = "sm_90".into();
                gpu.memory_mib = 81_559;
                gpu.max_sm_clock_mhz = Some(1980);
            }
            "target" => {
                self.gpu().target_c = Some(number as i32);
                self.gpu().max_sm_clock_mhz = Some(2100);
            }
            "port" => node.pci_cards.push(PciCard {
                address: self.gpu().pci_address.clone(),
                port_width: Some(number as u32),
                ..PciCard::default()
            }),

            // The node.
            "rack" => {
                node.labels.insert("rack".into(), argument.into());
            }
            "blind-driver" => {
                node.driver = Some(Driver {
                    problem: "hung".into(),
                    ..Driver::default()
                });
                node.pci_problem = "no sysfs".into();
            }
            "unseen-neighbour" => node.pci_cards = vec![PciCard::default(); 2],

            // The node's InfiniBand ports. `ports` comes first, and most others change port 0.
            "ports" => node.ports = (0..number).map(sound_port).collect(),
            "port-down" => node.ports[0].active = false,
            "old-ports" => {
                for port in &mut node.ports {
                    port.link_downs = None;
                }
            }
            "symbols" => self.ports_after.push(Port {
                errors: number,
                ..node.ports[0].clone()
            }),
            "link-downs" => self.ports_after.push(Port {
                link_downs: Some(number),
                ..node.ports[0].clone()
            }),

            // Its RoCE ports, in the same way.
            "roce" => {
                let port = |adapter| sound_roce_port(&node.node, adapter);
                node.network_ports = (0..number).map(port).collect();
            }
            "roce-down" => node.network_ports[0].up = false,
            "roce-unused" => node.network_ports[0].addresses.clear(),
            "roce-gbit" => node.network_ports[0].mbit_per_s = 1000 * number,
            "roce-errors" | "roce-link-downs" => {
                let mut port = node.network_ports[0].clone();
                let counters = port.counters.insert(PortCounters::default());
                if word.starts_with("roce-errors") {
                    counters.errors = Some(number);
                } else {
                    counters.link_downs = Some(number);
                }
                self.roce_ports_after.push(port);
            }

            _ => panic!("unknown word {word}"),
        }
    }

    fn into_facts(self) -> Vec<Fact> {
        let mut facts = Vec::new();
        if !self.wrong_values.is_empty() {
            facts.push(Fact::Miscompares(Miscompares {
                total: self.wrong_values.len() as u64,
                samples: self.wrong_values,
                ..Miscompares::default()
            }));
        }
        facts.extend(self.other_facts);
        let ports = self.ports_after;
        facts.extend([
            Fact::Health(self.health_before),
            Fact::Health(self.health_after),
            Fact::Ports(Ports {
                ports,
                roce_ports: self.roce_ports_after,
            }),
            Fact::Coverage(self.coverage),
            Fact::Tally(self.tally),
            Fact::Telemetry(self.telemetry),
            Fact::Ending(Ending::new(self.ending, "")),
        ]);
        facts
    }
}

fn steady(value: f32) -> Spread {
    Spread {
        min: value,
        mean: value,
        max: value,
    }
}

fn sound_roce_port(node: &str, adapter: u64) -> NetworkPort {
    let host = node.bytes().fold(0, u8::wrapping_add);
    NetworkPort {
        name: format!("mlx5_{adapter}"),
        link: network_port::Link::Roce.into(),
        up: true,
        mbit_per_s: 400_000,
        addresses: vec![format!("10.0.{adapter}.{host}/24")],
        ..NetworkPort::default()
    }
}

fn sound_port(adapter: u64) -> Port {
    Port {
        name: format!("mlx5_{adapter}/1"),
        active: true,
        gbit_per_s: 400,
        link_downs: Some(0),
        ..Port::default()
    }
}
