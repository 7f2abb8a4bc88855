//! What no burn-in has tested, for the `not_tested` of the fleet's report.

use std::collections::BTreeMap;

use fleet_proto::text::count;
use fleet_proto::{Inventory, Test, hostlist};

use super::records::Record;
use super::sign_off::{Past, applying_to};
use crate::not_tested::UNCOVERED_ON_GPUS;
use crate::{Device, DeviceKind, Verdict};

/// With more of its tests missing than this, a line names the few that a device did have.
const MOST_MISSING_NAMED: usize = 12;

/// Collects the gaps, device by device.
#[derive(Default)]
pub(super) struct Gaps {
    /// The node of each device, by what it lacks and its kind. Devices that are alike share a line.
    by_gap: BTreeMap<(Gap, &'static str), Vec<String>>,
    untested_hosts: Vec<String>,
    has_cards: bool,
    has_tested_ports: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Gap {
    Everything,
    /// So many are missing that its line names those that it had.
    Most {
        had: Vec<&'static str>,
        missing: Vec<&'static str>,
    },
    Tests(Vec<&'static str>),
    /// Its node could not run them.
    Skipped(Vec<&'static str>),
    /// An older fleetctl did not store which tests it had.
    Unrecorded {
        had_every_test: bool,
    },
}

impl Gap {
    /// The tests that are known to be missing from a device that has had some.
    fn tests(&self) -> &[&'static str] {
        match self {
            Self::Most { missing, .. } | Self::Tests(missing) | Self::Skipped(missing) => missing,
            Self::Everything | Self::Unrecorded { .. } => &[],
        }
    }
}

impl Gaps {
    /// Takes in one device of the report, and gives it its own `not_tested`.
    pub(super) fn add_device(&mut self, device: &mut Device, node: &Inventory, past: Past<'_>) {
        let noun = match device.kind {
            DeviceKind::Gpu => "card",
            DeviceKind::Host if device.tested.is_some() => "host",
            DeviceKind::Host => return,
            DeviceKind::Port => {
                self.has_tested_ports |= device.tested.is_some();
                return;
            }
        };
        self.has_cards |= device.kind == DeviceKind::Gpu;
        for gap in gaps_of(device, node, past) {
            device
                .not_tested
                .extend(gap.tests().iter().map(|&name| name.into()));
            let nodes = self.by_gap.entry((gap, noun)).or_default();
            nodes.push(node.node.clone());
        }
    }

    /// Takes in a node, whose host may have no row among its `devices`.
    pub(super) fn add_node(&mut self, node: &str, devices: &[Device]) {
        let mut hosts = devices
            .iter()
            .filter(|device| device.kind == DeviceKind::Host);
        if !hosts.any(|host| host.tested.is_some()) {
            self.untested_hosts.push(node.into());
        }
    }

    /// The lines for the report.
    pub(super) fn lines(self) -> Vec<String> {
        let mut lines = Vec::new();
        for ((gap, noun), nodes) in self.by_gap {
            let devices = format!("{} of {}", count(nodes.len(), noun), hostlist::fold(&nodes));
            lines.push(match gap {
                Gap::Everything => devices,
                Gap::Most { had, .. } => format!("every test but {} on {devices}", had.join(", ")),
                Gap::Tests(missing) => format!("{} on {devices}", missing.join(", ")),
                Gap::Skipped(tests) => format!(
                    "{} on {devices} (the driver or a library could not run that)",
                    tests.join(", ")
                ),
                Gap::Unrecorded { had_every_test } => {
                    let left_out_by = if had_every_test {
                        "its suite"
                    } else {
                        "--tests"
                    };
                    format!(
                        "what {left_out_by} left out on {devices} (an older fleetctl did not store \
                         the tests)"
                    )
                }
            });
        }
        if !self.untested_hosts.is_empty() {
            let nodes = hostlist::fold(&self.untested_hosts);
            lines.push(format!("the host memory and cores of {nodes}"));
        }
        if self.has_cards {
            lines.push(UNCOVERED_ON_GPUS.into());
        }
        if !self.has_tested_ports {
            lines.push("traffic between nodes".into());
        }
        lines
    }
}

fn gaps_of(device: &Device, node: &Inventory, past: Past<'_>) -> Vec<Gap> {
    let Some(last) = &device.tested else {
        return vec![Gap::Everything];
    };
    let records = past.records.iter();
    let judged: Vec<&Record> = records
        .filter(|record| record.verdict != Verdict::Untested)
        .collect();
    if judged.is_empty() {
        let had_every_test = last.every_test;
        return vec![Gap::Unrecorded { had_every_test }];
    }

    let applies = applying_to(device, node);
    let mut had = Vec::new();
    let mut skipped = Vec::new();
    let mut missing = Vec::new();
    for test in Test::all().filter(|&test| applies(test)) {
        let list = if judged.iter().any(|record| record.ran(test)) {
            &mut had
        } else if judged.iter().any(|record| record.skipped.contains(test)) {
            &mut skipped
        } else {
            &mut missing
        };
        list.push(test.name());
    }

    let mut gaps = Vec::new();
    if missing.len() > MOST_MISSING_NAMED && !had.is_empty() {
        gaps.push(Gap::Most { had, missing });
    } else if !missing.is_empty() {
        gaps.push(Gap::Tests(missing));
    }
    if !skipped.is_empty() {
        gaps.push(Gap::Skipped(skipped));
    }
    gaps
}
