//! Made-up reports of the network, with flows paired roughly as the planner pairs them.

use fleet_diagnosis::{Cause, Device, FlowOutcome, FlowStage, FlowSummary, Report, Verdict};
use serde_json::{Value, json};

use crate::fixture::{burn_in, finding};

/// The speed of a sound flow, in Gbit/s.
const USUAL: f64 = 390.0;
/// The speed through a bad port or uplink.
const SLOWED: f64 = 190.0;

/// A fleet whose nodes are n1, n2 and so on, with the ports eth0, eth1 and so on.
#[derive(Default)]
pub struct Fabric {
    pub nodes: usize,
    pub rails: usize,
    /// The nodes on each of leaf1, leaf2 and so on. With none, the topology is unknown.
    pub leaf_size: Option<usize>,
    /// The number of the node and of the rail of each bad port, and how its flows go.
    pub bad_ports: Vec<(usize, usize, FlowOutcome)>,
    /// The number of a leaf whose uplink is slow on the first rail.
    pub slow_uplink: Option<usize>,
}

/// A finding that names a leaf switch, and no device or node.
pub fn uplink_finding(leaf: &str) -> Value {
    let mut finding = finding("");
    finding["code"] = json!("uplink-faulty");
    finding["cause"] = json!("environment");
    finding["devices"] = json!([]);
    finding["switches"] = json!([leaf]);
    finding["summary"] = json!("Its flows to other leaves are slow.");
    finding["next_step"] = json!("Check its uplinks.");
    finding
}

/// An all-reduce of eight GPUs on each of these nodes.
pub fn collective(nodes: &str, outcome: &str, bus_gb_per_s: f64) -> Value {
    let ranks = 8 * fleet_proto::hostlist::expand(nodes).map_or(1, |nodes| nodes.len());
    json!({
        "nodes": nodes, "ranks": ranks, "retest": false, "outcome": outcome,
        "nccl_version": "2.27.5", "bytes": 1 << 30, "bus_gb_per_s": bus_gb_per_s,
        "checked": 1000, "wrong": 0,
    })
}

fn port_id(node: usize, rail: usize) -> String {
    format!("n{node}/eth{rail}")
}

fn rail_name(rail: usize) -> String {
    format!("10.0.{rail}.0/24")
}

impl Fabric {
    /// A sound fleet with no known topology.
    pub fn new(nodes: usize, rails: usize) -> Self {
        Self {
            nodes,
            rails,
            ..Self::default()
        }
    }

    /// Four nodes of two rails, in which n3/eth1 is slow.
    pub fn with_slow_port() -> Self {
        Self {
            bad_ports: vec![(3, 1, FlowOutcome::Slow)],
            ..Self::new(4, 2)
        }
    }

    fn leaf(&self, node: usize) -> Option<usize> {
        Some((node - 1) / self.leaf_size? + 1)
    }

    fn fault(&self, node: usize, rail: usize) -> Option<FlowOutcome> {
        let mut bad_ports = self.bad_ports.iter();
        Some(bad_ports.find(|bad| (bad.0, bad.1) == (node, rail))?.2)
    }

    fn port(&self, sound: &Device, node: usize, rail: usize) -> Device {
        let mut device = sound.clone();
        device.id = port_id(node, rail);
        device.node = format!("n{node}");
        let port = device.port.as_mut().unwrap();
        port.rail = Some(rail_name(rail));
        port.leaf = self.leaf(node).map(|leaf| format!("leaf{leaf}"));
        if self.fault(node, rail).is_some() {
            port.gbit_per_s = Some(SLOWED);
            device.verdict = Verdict::Fail;
            device.reason = Some("port-slow".into());
        }
        device
    }

    fn flow(&self, round: u32, stage: FlowStage, rail: usize, nodes: [usize; 2]) -> FlowSummary {
        let leaves = nodes.map(|node| self.leaf(node));
        let is_slowed = rail == 0 && leaves[0] != leaves[1] && leaves.contains(&self.slow_uplink);
        let faults = nodes.iter().filter_map(|&node| self.fault(node, rail));
        let fault = faults.min().or(is_slowed.then_some(FlowOutcome::Slow));
        FlowSummary {
            round,
            stage,
            rail: rail_name(rail),
            ports: nodes.map(|node| port_id(node, rail)),
            outcome: fault.unwrap_or(FlowOutcome::Clean),
            gbit_per_s: [Some(if fault.is_some() { SLOWED } else { USUAL }); 2],
            latency_us: Some(2.0),
            retransmitted_percent: None,
            wrong: 0,
        }
    }

    /// Neighbours first, then each bad port with two more partners, and last across leaves.
    fn flows(&self, rail: usize) -> Vec<FlowSummary> {
        let after = |node: usize, steps: usize| (node - 1 + steps) % self.nodes + 1;
        let mut flows = Vec::new();
        for node in (1..=self.nodes).step_by(2) {
            flows.push(self.flow(1, FlowStage::First, rail, [node, after(node, 1)]));
        }
        for &(node, ..) in self.bad_ports.iter().filter(|bad| bad.1 == rail) {
            for (round, steps) in [(2, 2), (3, if node % 2 == 0 { 1 } else { 3 })] {
                let pair = [node, after(node, steps)];
                flows.extend(
                    (pair[0] != pair[1]).then(|| self.flow(round, FlowStage::Retest, rail, pair)),
                );
            }
        }
        let leaf_size = self.leaf_size.unwrap_or(self.nodes / 2);
        let other_leaves = (self.nodes / leaf_size).max(2) - 1;
        for node in (1..=self.nodes).step_by(2) {
            let steps = leaf_size * (1 + node / 2 % other_leaves) + 1;
            let pair = [node, after(node, steps)];
            if pair[0] != pair[1] && pair.iter().all(|&end| self.fault(end, rail).is_none()) {
                flows.push(self.flow(4, FlowStage::Across, rail, pair));
            }
        }
        flows
    }

    fn findings(&self) -> Vec<Value> {
        let mut findings = Vec::new();
        for &(node, rail, _) in &self.bad_ports {
            let mut slow = finding(&port_id(node, rail));
            slow["code"] = json!("port-slow");
            slow["summary"] = json!("It was slow with every partner.");
            slow["next_step"] = json!("Reseat its cable.");
            findings.push(slow);
        }
        let uplink = self.slow_uplink.map(|leaf| format!("leaf{leaf}"));
        findings.extend(uplink.as_deref().map(uplink_finding));
        findings
    }

    /// The report of a burn-in of the network alone.
    pub fn report(&self) -> Report {
        let tcp = json!({
            "name": "tcp", "role": "first", "rounds": 2, "failed_rounds": 0, "checked": 1000,
            "wrong": 0, "planted": 2, "planted_caught": 2, "seconds": 4.0,
        });
        let sound = json!({
            "id": "", "node": "", "kind": "port", "verdict": "pass", "model": "ConnectX-7",
            "tests": [tcp], "errors": [],
            "port": {
                "link": "ip", "hardware_address": "02:00:00:00:00:01", "rate_gbit_per_s": 400.0,
                "mtu": 9000, "gbit_per_s": USUAL, "latency_us": 2.0,
            },
        });
        let sound: Device = serde_json::from_value(sound).unwrap();
        let rail = |rail| json!({"name": rail_name(rail), "link": "ip", "usual_gbit_per_s": USUAL});
        let rails: Vec<_> = (0..self.rails).map(rail).collect();
        let network = json!({"rounds": 4, "rails": rails, "flows": [], "collectives": []});
        let mut network: fleet_diagnosis::Network = serde_json::from_value(network).unwrap();
        network.flows = (0..self.rails).flat_map(|rail| self.flows(rail)).collect();

        let mut report = burn_in(Vec::new(), self.findings());
        report.simulated = false;
        report.cause = report
            .findings
            .first()
            .map_or(Cause::None, |first| first.cause);
        report.network = Some(network);
        for node in 1..=self.nodes {
            let ports = (0..self.rails).map(|rail| self.port(&sound, node, rail));
            report.devices.extend(ports);
        }
        report
    }
}
