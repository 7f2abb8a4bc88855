//! What a burn-in's traffic says of each port, node and leaf switch.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use fleet_proto::ids::DeviceId;
use fleet_proto::{BurnInSpec, Inventory, NetworkSpec, Run, hostlist, run};

use super::burn_in::{kept_verdict, verdict_for};
use super::run_findings::RunFindings;
use super::{StateUpdate, record, tested_in};
use crate::fleet_state::StateKey;
use crate::fleet_state::criteria::ClearCriteria;
use crate::fleet_state::fault::Fault;
use crate::fleet_state::ports::{PortRecord, listed};
use crate::fleet_state::records::Record;
use crate::fleet_state::traffic::{RunTraffic, TrafficCriteria};
use crate::{
    Cause, Code, CollectiveOutcome, Component, Device, DeviceKind, Evidence, Finding, Node,
    Property, Report, Tested, Verdict,
};

/// An all-reduce is judged beside one like node's, and its retest brings no more.
const SUSPECT_AND_CONTROL: usize = 2;

/// What the updates of one test of the network have in common.
struct NetworkRun<'a> {
    spec: &'a BurnInSpec,
    findings: &'a RunFindings<'a>,
    traffic: RunTraffic<'a>,
    tested: Tested,
    /// The devices and nodes of `--only`. It is empty if the run took all.
    chosen: HashSet<&'a String>,
    /// The nodes of the all-reduces that did not run to their end.
    cut_short: HashSet<String>,
    /// How many nodes the run reached.
    nodes: usize,
    /// It was not cancelled, so each leaf has had all of its flows.
    is_finished: bool,
}

pub(super) fn updates(
    run: &Run,
    spec: &BurnInSpec,
    evidence: &Evidence,
    report: &Report,
    findings: &RunFindings<'_>,
) -> Vec<StateUpdate> {
    let test = NetworkRun {
        spec,
        findings,
        traffic: RunTraffic::new(report),
        tested: Tested {
            every_test: true,
            tests: spec
                .network
                .iter()
                .flat_map(NetworkSpec::transports)
                .map(Into::into)
                .collect(),
            ..tested_in(run, spec)
        },
        chosen: spec.only.iter().collect(),
        cut_short: nodes_cut_short(report),
        nodes: evidence.nodes.values().filter(|node| node.surveyed).count(),
        is_finished: run.state() == run::State::Finished,
    };
    let by_node = report
        .devices
        .chunk_by(|left, right| left.node == right.node);
    let devices_by_node: HashMap<_, _> =
        by_node.map(|devices| (&devices[0].node, devices)).collect();

    let mut updates = Vec::new();
    for node in &report.nodes {
        let inventory = evidence.nodes.get(node.name.as_str());
        let listing = Arc::new(ports_of(&node.name, inventory.map(|node| &node.inventory)));
        for port in test.traffic.ports_of(&node.name) {
            updates.extend(updates_of_cable(port, &listing));
            updates.push(StateUpdate {
                listing: Some(listing.clone()),
                ..test.update_of_port(port)
            });
        }
        let devices = devices_by_node.get(&node.name).copied();
        updates.push(test.update_of_node(node, devices.unwrap_or_default()));
    }
    let leaves: BTreeSet<_> = test.traffic.leaves().chain(findings.leaves()).collect();
    updates.extend(leaves.into_iter().map(|leaf| test.update_of_leaf(leaf)));
    updates
}

fn nodes_cut_short(report: &Report) -> HashSet<String> {
    let all_reduces = report.network.iter().flat_map(|it| &it.collectives);
    all_reduces
        .filter(|all_reduce| all_reduce.outcome == CollectiveOutcome::NotRun)
        .flat_map(|all_reduce| hostlist::expand(&all_reduce.nodes).unwrap_or_default())
        .collect()
}

/// A node's inventory, with nothing but its ports.
fn ports_of(node: &str, inventory: Option<&Inventory>) -> Inventory {
    let ports = inventory.map(|inventory| inventory.network_ports.clone());
    Inventory {
        node: node.into(),
        network_ports: ports.unwrap_or_default(),
        ..Inventory::default()
    }
}

/// A port's pass shows that its cable works. That answers what the watch saw of the RDMA port or
/// the interface that shares the cable.
fn updates_of_cable(port: &Device, node: &Inventory) -> Vec<StateUpdate> {
    let name = port.id.split_once('/').map_or("", |(_, name)| name);
    let Some(own) = listed(node, name).filter(|_| port.verdict == Verdict::Pass) else {
        return Vec::new();
    };
    let mut updates = Vec::new();
    for other in &node.network_ports {
        if other.interface == own.name || other.name == own.interface {
            let id = DeviceId::port(&node.node, &other.name);
            let given = ClearCriteria::of_traffic(TrafficCriteria::default());
            let key = StateKey::Device(id.clone());
            updates.push(StateUpdate::new(
                key,
                &id,
                Some(Verdict::Pass),
                given,
                Vec::new(),
            ));
        }
    }
    updates
}

/// Whether it is a fault that traffic from a card's memory has brought out in the card.
fn is_of_loaded_card(finding: &Finding) -> bool {
    finding.is(Code::DeviceLost) || finding.is(Code::Overheats)
}

/// The run has no entry for the card. So its node keeps the finding, until its cards have passed.
fn fault_of_cards(mut finding: Finding, node: &Node, devices: &[Device]) -> Fault {
    if let Some(open) = &mut finding.open {
        let command = format!("fleetctl burn-in --nodes {} --devices gpu", node.name);
        open.retest = Some(command);
    }
    Fault {
        verdict: kept_verdict(&finding, verdict_for(&finding, node, devices)),
        finding,
        needs: ClearCriteria {
            whole_node: true,
            ..ClearCriteria::default()
        },
        logged: None,
    }
}

impl NetworkRun<'_> {
    fn budget_seconds(&self) -> f64 {
        self.spec.duration_ms as f64 / 1000.0
    }

    fn given(&self, traffic: TrafficCriteria) -> ClearCriteria {
        ClearCriteria {
            budget_seconds: self.budget_seconds(),
            nodes: self.nodes,
            ..ClearCriteria::of_traffic(traffic)
        }
    }

    fn fault(&self, finding: Finding, verdict: Verdict, traffic: TrafficCriteria) -> Fault {
        let mut needs = ClearCriteria::of_traffic(traffic);
        if finding.cause == Cause::Hardware {
            needs.budget_seconds = self.budget_seconds();
        }
        if finding.has(Property::ComparesNodes) {
            needs.nodes = self.nodes.min(SUSPECT_AND_CONTROL);
        }
        Fault {
            verdict: kept_verdict(&finding, verdict),
            finding,
            needs,
            logged: None,
        }
    }

    fn record(&self, verdict: Verdict) -> Box<Record> {
        Box::new(record::whole(
            self.spec,
            DeviceKind::Port,
            verdict,
            &self.tested,
        ))
    }

    /// The record of a node's network as a whole, if the run took all of it.
    fn record_of_node(&self, node: &Node) -> Option<Box<Record>> {
        let ports = self.traffic.ports_of(&node.name);
        let is_chosen_whole = self.chosen.is_empty() || self.chosen.contains(&node.name);
        let were_given = !ports.is_empty() && ports.iter().all(|port| record::was_given(port));
        let is_finished = self.is_finished && !self.cut_short.contains(&node.name);
        if !(is_finished && is_chosen_whole && were_given) {
            return None;
        }
        // A port that failed has a finding of its own, and its retest need not take the others.
        let were_tested = ports.iter().all(|port| port.verdict != Verdict::Untested);
        Some(self.record(if were_tested {
            Verdict::Pass
        } else {
            Verdict::Untested
        }))
    }

    fn update_of_port(&self, port: &Device) -> StateUpdate {
        let mut faults = Vec::new();
        for finding in self.findings.about(port) {
            let needed = self.traffic.needed_by_port(&finding, port);
            faults.push(self.fault(finding, port.verdict, needed));
        }
        let given = self.given(self.traffic.given_to_port(port));
        let key = StateKey::of_device(port);
        StateUpdate {
            tested: (port.verdict != Verdict::Untested).then(|| self.tested.clone()),
            record: record::was_given(port).then(|| self.record(port.verdict)),
            port: PortRecord::of_device(port, self.traffic.is_capped()),
            ..StateUpdate::new(key, &port.id, Some(port.verdict), given, faults)
        }
    }

    /// Whether a finding that names a node is this test's, and not that of its cards or its host.
    fn owns(&self, finding: &Finding) -> bool {
        let is_of_adapters = finding.component == Some(Component::Network);
        finding.has(Property::NeedsTraffic) || (self.spec.is_network_only() && is_of_adapters)
    }

    fn update_of_node(&self, node: &Node, devices: &[Device]) -> StateUpdate {
        let mut faults = Vec::new();
        for finding in self.findings.blaming_node(&node.name) {
            if self.owns(&finding) && !finding.has(Property::MereAbsence) {
                let verdict = verdict_for(&finding, node, devices);
                let needed = self.traffic.needed_by_node(&finding, &node.name);
                faults.push(self.fault(finding, verdict, needed));
            } else if self.spec.is_network_only() && is_of_loaded_card(&finding) {
                faults.push(fault_of_cards(finding, node, devices));
            }
        }

        let mut ports = self.traffic.ports_of(&node.name).iter();
        let names_ports = self.spec.network.iter().any(|spec| !spec.ports.is_empty());
        let mut given = self.traffic.given_to_node(&node.name);
        given.every_port = (self.chosen.is_empty() || self.chosen.contains(&node.name))
            && !names_ports
            && ports.all(|port| port.verdict != Verdict::Untested);
        // Whatever its ports' verdicts, a fault of the node that did not show again is answered.
        let verdict = given.shows_anything().then_some(Verdict::Pass);
        StateUpdate {
            record: self.record_of_node(node),
            ..StateUpdate::of_node(&node.name, verdict, self.given(given), faults)
        }
    }

    fn update_of_leaf(&self, leaf: &str) -> StateUpdate {
        let mut faults = Vec::new();
        for finding in self.findings.blaming_leaf(leaf) {
            let needed = self.traffic.needed_by_leaf(&finding, leaf);
            faults.push(self.fault(finding, Verdict::Suspect, needed));
        }
        let given = self.traffic.given_to_leaf(leaf);
        let verdict = (self.is_finished && given.shows_anything()).then_some(Verdict::Pass);
        StateUpdate::new(
            StateKey::Leaf(leaf.into()),
            "",
            verdict,
            self.given(given),
            faults,
        )
    }
}
