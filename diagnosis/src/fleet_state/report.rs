//! The fleet's state as a report, with a row for each card where it is now.

use fleet_proto::text::count;
use fleet_proto::{Inventory, hostlist};

use super::FleetState;
use super::fault::{self, Fault, is_silenced};
use super::gaps::Gaps;
use super::network_report::{missing_ports_finding, new_ports_finding};
use super::rows::{Presence, Row};
use super::shortfalls::Inspection;
use super::sign_off::Requirement;
use super::time::Time;
use crate::device::known;
use crate::{
    Code, Confidence, Device, DeviceKind, Finding, Node, Report, SignOff, Verb, Verdict, timestamp,
};

/// One node's part of the report.
struct NodePart {
    node: Node,
    devices: Vec<Device>,
    faults: Vec<Fault>,
}

impl FleetState {
    /// Reports on those of `nodes` that are wanted. `nodes` must be all that the fleet has.
    pub fn report(
        &self,
        nodes: &[Inventory],
        is_wanted: impl Fn(&Inventory) -> bool,
        now_ms: u64,
    ) -> Report {
        self.sign_off(nodes, is_wanted, &Requirement::default(), now_ms)
    }

    /// The same report, in which a device passes only if it meets `requirement` too.
    pub fn sign_off(
        &self,
        nodes: &[Inventory],
        is_wanted: impl Fn(&Inventory) -> bool,
        requirement: &Requirement,
        now_ms: u64,
    ) -> Report {
        let now = Time::from_unix_ms(now_ms);
        let mut inspection = Inspection::new(requirement, now);
        let mut gaps = Gaps::default();
        let mut wanted: Vec<_> = self
            .rows_with_hosts(nodes, inspection.covers_hosts())
            .filter(|(node, _)| is_wanted(node))
            .collect();
        wanted.sort_by(|(left, _), (right, _)| hostlist::compare(&left.node, &right.node));
        let simulated = wanted.iter().any(|(node, _)| node.simulated());
        let inventories: Vec<_> = wanted.iter().map(|(node, _)| *node).collect();

        let mut nodes: Vec<Node> = Vec::new();
        let mut devices = Vec::new();
        let mut faults = Vec::new();
        let mut excluded = Vec::new();
        for (inventory, rows) in wanted {
            let part = self.part_of(inventory, rows, &mut inspection, &mut gaps, now);
            if part.faults.iter().any(keeps_jobs_off) {
                excluded.push(&inventory.node);
            }
            nodes.push(part.node);
            devices.extend(part.devices);
            faults.extend(part.faults);
        }

        let faults_of_leaves = self.faults_of_leaves(&devices, now);
        let behind_bad_leaves = inspection.inspect_leaves(&faults_of_leaves, &devices);
        for node in &mut nodes {
            if behind_bad_leaves.contains(&node.name) {
                node.verdict = node.verdict.min(Verdict::Untested);
            }
        }
        faults.extend(faults_of_leaves);

        let (acknowledged, mut findings): (Vec<_>, Vec<_>) =
            fault::join(faults).into_iter().partition(is_silenced);
        if nodes.is_empty() {
            findings.push(no_node_finding());
        }
        findings.extend(missing_ports_finding(&devices));
        findings.extend(never_tested_finding(&devices, &inspection));
        findings.extend(new_ports_finding(&devices));
        findings.extend(inspection.findings());
        let sign_off = requirement.is_given().then(|| SignOff {
            suite: requirement.suite.as_ref().map(|spec| spec.suite.clone()),
            max_age_seconds: requirement.max_age_ms.map(|ms| ms as f64 / 1000.0),
            met: findings.is_empty(),
        });
        let note = format!(
            "This is the state at {}. A finding stays open until a retest passes that is as \
             thorough as the test that found it.",
            timestamp(now_ms)
        );
        Report {
            simulated,
            exclude: known(&hostlist::fold(excluded)),
            acknowledged,
            sign_off,
            not_tested: [self.network_gaps(&inventories, &devices), gaps.lines()].concat(),
            notes: vec![note],
            nodes,
            devices,
            ..Report::new(Verb::Fleet, findings)
        }
    }

    /// A row's device with its verdict, its passes and its latest figures.
    fn device_of(&self, row: &Row, faults: &[Fault]) -> Device {
        let tested = self.last_test(row).cloned();
        let worst = faults.iter().min_by_key(|fault| fault.verdict);
        let (verdict, reason) = match worst {
            Some(fault) => (fault.verdict, Some(fault.finding.code.clone())),
            None if row.presence == Presence::MissingPort => {
                (Verdict::Untested, Some(Code::PortMissing.to_string()))
            }
            None if tested.is_some() => (Verdict::Pass, None),
            None => (Verdict::Untested, Some(Code::NeverTested.to_string())),
        };
        let past = self.past_of(row);
        let recorded = past.passes().map(|pass| &pass.tested);
        let state = row.keys.first().and_then(|key| self.states.get(key));
        Device {
            verdict,
            reason,
            tested,
            passes: recorded.chain(past.unrecorded_pass).cloned().collect(),
            speeds: state.and_then(|state| state.speeds.clone()),
            measured: state.and_then(|state| state.measured.clone()),
            ..row.device.clone()
        }
    }

    fn part_of(
        &self,
        inventory: &Inventory,
        rows: Vec<Row>,
        inspection: &mut Inspection<'_>,
        gaps: &mut Gaps,
        now: Time,
    ) -> NodePart {
        let mut faults = self.faults_of_node(&inventory.node, now);
        let falls_short = inspection.inspect_node(inventory, &faults);
        let mut devices = Vec::new();
        for row in rows {
            let own_faults = self.faults_of_row(&row, now);
            let mut device = self.device_of(&row, &own_faults);
            // A device that is missing or was never tested has a finding though it has no fault.
            let has_finding = match &own_faults[..] {
                [] => device.verdict != Verdict::Pass,
                open => open.iter().any(|fault| !is_silenced(&fault.finding)),
            };
            let past = self.past_of(&row);
            inspection.inspect(&mut device, inventory, past, has_finding);
            gaps.add_device(&mut device, inventory, past);
            devices.push(device);
            faults.extend(own_faults);
        }
        gaps.add_node(&inventory.node, &devices);

        let network = self.past_of_network(&inventory.node);
        let lacks_network = inspection.inspect_network(&inventory.node, network);
        let of_whole = (falls_short || lacks_network).then_some(Verdict::Untested);
        let of_devices = devices.iter().map(|device| device.verdict).chain(of_whole);
        let of_faults = faults.iter().map(|fault| fault.verdict);
        let node = Node {
            name: inventory.node.clone(),
            verdict: of_devices.chain(of_faults).min().unwrap_or(Verdict::Pass),
            labels: inventory.labels.clone(),
            driver: known(inventory.driver_version()),
            infiniband_ports: None,
            infiniband_ports_accepted: false,
            roce_ports: None,
            roce_ports_accepted: false,
            online: None,
            last_seen: None,
        };
        NodePart {
            node,
            devices,
            faults,
        }
    }
}

fn keeps_jobs_off(fault: &Fault) -> bool {
    matches!(fault.verdict, Verdict::Fail | Verdict::Suspect) && !is_silenced(&fault.finding)
}

/// The node of each device that meets a condition, so a node comes once for each such device.
fn nodes_of(devices: &[Device], condition: impl Fn(&Device) -> bool) -> Vec<&String> {
    let chosen = devices.iter().filter(|device| condition(device));
    chosen.map(|device| &device.node).collect()
}

/// Gives "3 devices of n[1-2]" for the result of [`nodes_of`].
fn counted(nodes: &[&String]) -> String {
    format!(
        "{} of {}",
        count(nodes.len(), "device"),
        hostlist::fold(nodes)
    )
}

fn no_node_finding() -> Finding {
    Code::NeverTested.finding(
        Confidence::Confirmed,
        "No node is known yet.",
        "Run `fleetctl burn-in --nodes all`.",
    )
}

fn never_tested_finding(devices: &[Device], inspection: &Inspection<'_>) -> Option<Finding> {
    let nodes = nodes_of(devices, |device| {
        device.kind != DeviceKind::Port && device.reason.as_deref() == Some(Code::NeverTested.id())
    });
    if nodes.is_empty() {
        return None;
    }
    Some(Code::NeverTested.finding(
        Confidence::Confirmed,
        format!("No burn-in has tested {}.", counted(&nodes)),
        inspection.next_step(&nodes),
    ))
}
