//! Runs the rules on a run written as text: one attempt between semicolons, its device and then what happened.
//! All cards are of one model unless they say otherwise, and have one driver except on the node called `new`.

use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::*;

use crate::{Evidence, NodeEvidence, judge};

const PLAN: TestPlan = TestPlan {
    test: Test::March as i32,
    min_rounds: 1,
    first_round: 0,
};

fn add(evidence: &mut Evidence, id: String, line: &str) {
    let mut words = line.split_whitespace();
    let device = words.next().unwrap();
    let (name, part) = device.split_once('/').unwrap();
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
    let node = evidence.nodes.entry(name.into()).or_insert(NodeEvidence {
        inventory,
        surveyed: true,
        ..NodeEvidence::default()
    });
    let gpu = part.strip_prefix("gpu").map(|index| Gpu {
        index: index.parse().unwrap(),
        pci_address: index.into(),
        ..Gpu::default()
    });

    let mut stress = Stress {
        gpu,
        tests: vec![PLAN],
        ..Stress::default()
    };
    let mut tally = Tally {
        test: PLAN.test,
        rounds: 1,
        checked: 1000,
        planted: 1,
        planted_caught: 1,
        ..Tally::default()
    };
    let mut coverage = Coverage {
        tested_bytes: 100,
        free_bytes: 100,
        units: 28,
        ..Coverage::default()
    };
    let mut samples = Vec::new();
    let mut window = TelemetryWindow::default();
    let mut ending = Kind::Completed;
    let mut extra = Vec::new();
    let mut before = Health::default();
    let mut after = Health::default();
    let mut ports_after = Vec::new();
    for word in words {
        let (word, argument) = word.split_once(':').unwrap_or((word, ""));
        let number: u64 = argument.parse().unwrap_or(0);
        let at_offset = |got| Miscompare {
            offset: number,
            got,
            unit: Some(0),
            ..Miscompare::default()
        };
        match word {
            "ok" => {}
            "retest" => stress.set_purpose(Purpose::Retest),
            "control" => {
                (stress.purpose, stress.control_for) = (Purpose::Control.into(), argument.into())
            }
            "bit" => samples.push(at_offset(1 << 17)),
            "garbage" => samples.push(at_offset(0xF00D)),
            "garbled" => samples.push(Miscompare {
                is_garbled: true,
                ..at_offset(1 << 17)
            }),
            "alias" => samples.push(Miscompare {
                data_of_offset: Some(4096),
                ..at_offset(0xF00D)
            }),
            "sm" => samples.push(Miscompare {
                site: Site::Compute.into(),
                got: 3,
                unit: Some(number as u32),
                ..Miscompare::default()
            }),
            "together" => stress.set_purpose(Purpose::Together),
            "speed" => (tally.bytes_moved, tally.busy_ns) = (number, 1),
            "flip" => samples.push(at_offset(1 << number)),
            "corrected" => {
                (before.ecc_corrected, after.ecc_corrected) = (Some(70), Some(70 + number))
            }
            "uncorrected" => {
                (before.ecc_uncorrected, after.ecc_uncorrected) = (Some(2), Some(2 + number))
            }
            "replays" => (before.pcie_replays, after.pcie_replays) = (Some(50), Some(50 + number)),
            "generation" => after.pcie_generation = Some(number as u32),
            "lanes" => (after.pcie_width, after.pcie_max_width) = (Some(number as u32), Some(16)),
            "port" => node.inventory.pci_cards.push(PciCard {
                address: stress.gpu.as_ref().unwrap().pci_address.clone(),
                port_width: Some(number as u32),
                ..PciCard::default()
            }),
            "nvlinks" => after.nvlinks_active = Some(number as u32),
            "minutes" => {
                (window.readings, window.end_unix_ms) = (600 * number as u32, 60_000 * number)
            }
            "peak" => {
                window.temperature_c = Some(Spread {
                    min: 30.0,
                    mean: 60.0,
                    max: number as f32,
                })
            }
            "halved" => window.other_slowdown_readings = number as u32,
            "braked" => window.power_brake_readings = number as u32,
            "rack" => drop(node.inventory.labels.insert("rack".into(), argument.into())),
            "ports" => {
                let port = |port| Port {
                    name: format!("mlx5_{port}/1"),
                    active: true,
                    gbit_per_s: 400,
                    link_downs: Some(0),
                    ..Port::default()
                };
                node.inventory.ports = (0..number).map(port).collect();
            }
            "port-down" => node.inventory.ports[0].active = false,
            "old-ports" => node
                .inventory
                .ports
                .iter_mut()
                .for_each(|port| port.link_downs = None),
            "cublas" => {
                stress.tests.push(TestPlan {
                    test: Test::Cublas.into(),
                    ..PLAN
                });
                extra.push(Fact::Tally(Tally {
                    test: Test::Cublas.into(),
                    ..tally
                }));
            }
            "symbols" => ports_after.push(Port {
                errors: number,
                ..node.inventory.ports[0].clone()
            }),
            "link-downs" => ports_after.push(Port {
                link_downs: Some(number),
                ..node.inventory.ports[0].clone()
            }),
            "h100" => {
                let gpu = stress.gpu.as_mut().unwrap();
                gpu.model = "NVIDIA H100 80GB HBM3".into();
                gpu.arch = "sm_90".into();
                gpu.memory_mib = 81_559;
                gpu.max_sm_clock_mhz = Some(1980);
            }
            "target" => {
                let gpu = stress.gpu.as_mut().unwrap();
                gpu.target_c = Some(number as i32);
                gpu.max_sm_clock_mhz = Some(2100);
            }
            "xid" => extra.push(Fact::Clue(Clue {
                code: "xid".into(),
                values: [("number".into(), argument.into())].into(),
                ..Clue::default()
            })),
            "blind" => tally.planted_caught = 0,
            "idle" => tally.checked = 0,
            "covered" => coverage.tested_bytes = number,
            "slowed" => window.thermal_slowdown_readings = number as u32,
            "capped" => {
                let clock = |mhz| {
                    Some(Spread {
                        min: mhz,
                        mean: mhz,
                        max: mhz,
                    })
                };
                window.sm_clock_mhz = clock(1900.0);
                window.thermal_cap_sm_clock_mhz = clock(number as f32);
                window.thermal_cap_readings = 100;
            }
            "blind-driver" => {
                (node.inventory.driver, node.inventory.pci_problem) = (
                    Some(Driver {
                        problem: "hung".into(),
                        ..Driver::default()
                    }),
                    "no sysfs".into(),
                )
            }
            "unseen-neighbour" => node.inventory.pci_cards = vec![PciCard::default(); 2],
            "cancelled" => ending = Kind::Cancelled,
            "too-hot" => ending = Kind::TooHot,
            "hung" => ending = Kind::Hung,
            "crashed" => ending = Kind::Crashed,
            "lost" => ending = Kind::CardLost,
            "everywhere" => ending = Kind::WrongEverywhere,
            _ => panic!("unknown word {word}"),
        }
    }
    let is_new = |gpu: &Gpu| {
        node.inventory
            .gpus
            .iter()
            .all(|known| known.index != gpu.index)
    };
    node.inventory
        .gpus
        .extend(stress.gpu.clone().filter(is_new));
    extra.extend([
        Fact::Health(before),
        Fact::Health(after),
        Fact::Ports(Ports { ports: ports_after }),
    ]);
    let errors = (!samples.is_empty()).then(|| {
        Fact::Miscompares(Miscompares {
            total: samples.len() as u64,
            samples,
            ..Miscompares::default()
        })
    });
    let work = Some(task::Work::Stress(stress));
    evidence.add_task(Task {
        id: id.clone(),
        node: name.into(),
        devices: vec![device.into()],
        work,
        ..Task::default()
    });
    for fact in errors.into_iter().chain(extra).chain([
        Fact::Coverage(coverage),
        Fact::Tally(tally),
        Fact::Telemetry(window),
        Fact::Ending(Ending::new(ending, "")),
    ]) {
        evidence
            .observe(
                name,
                &Observation {
                    task: id.clone(),
                    fact: Some(fact),
                    ..Observation::default()
                },
            )
            .unwrap();
    }
}

pub fn evidence(log: &str) -> Evidence {
    let mut evidence = Evidence::default();
    log.split(';')
        .enumerate()
        .for_each(|(number, line)| add(&mut evidence, number.to_string(), line));
    evidence
}

pub fn report(log: &str) -> crate::Report {
    let spec = BurnInSpec {
        gpus: true,
        host: log.contains("/host"),
        tests: vec![PLAN],
        ..BurnInSpec::default()
    };
    judge(
        &Run {
            spec: Some(spec.into()),
            state: run::State::Finished.into(),
            ..Run::default()
        },
        &evidence(log),
    )
}

/// `findings` are codes with their culprits, in order. `verdicts` are those of the devices, in order.
#[track_caller]
pub fn check(log: &str, findings: &str, verdicts: &str) -> crate::Report {
    let report = report(log);
    let found = report.findings.iter().map(|finding| {
        [
            std::slice::from_ref(&finding.code),
            &finding.devices,
            &finding.nodes,
        ]
        .concat()
        .join(" ")
    });
    let judged = report
        .devices
        .iter()
        .map(|device| device.verdict.to_string());
    assert_eq!(
        (
            &*found.collect::<Vec<_>>().join("; "),
            &*judged.collect::<Vec<_>>().join(" ")
        ),
        (findings, verdicts)
    );
    report
}
