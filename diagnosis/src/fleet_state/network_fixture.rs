//! A fleet for tests, whose runs are given as the reports that they end with.

use fleet_proto::network_port::Link;
use fleet_proto::{
    BurnInSpec, Capability, Clue, Moment, NetworkPort, NetworkSpec, NodeVerdict, Run, Test,
    TestPlan, ids,
};
use fleet_proto::{Inventory, run};
use serde_json::{Value, from_value, json};

use super::{Changes, FleetState, update_of_fault, updates_of_run};
use crate::{Code, Confidence, Device, Evidence, Finding, Report, Verdict, fixture, judge};

pub(crate) const DAY_MS: u64 = 86_400_000;
const SOUND_CARDS: &str = "n1/gpu0 ok; n2/gpu0 ok; n3/gpu0 ok; n4/gpu0 ok";

/// Four nodes, each with a card, the interface eth1, and the RoCE port mlx5_0 on the same cable.
/// The first two are on the leaf `a`, and the others on `b`. Run N ends with day N.
pub(crate) struct Fleet {
    pub state: FleetState,
    pub evidence: Evidence,
    pub runs: Vec<Run>,
}

/// A run that has not been taken in yet.
pub(crate) struct Draft {
    pub spec: BurnInSpec,
    pub report: Report,
}

fn listed_port(node: &str, name: &str, link: Link) -> NetworkPort {
    NetworkPort {
        name: name.into(),
        link: link.into(),
        up: true,
        interface: if link == Link::Ip { "" } else { "eth1" }.into(),
        pci_address: "0000:3b:00.0".into(),
        hardware_address: format!("mac-{node}"),
        ..NetworkPort::default()
    }
}

fn port_device(node: &str, port: &NetworkPort) -> Device {
    let link = if port.is_rdma() { "roce" } else { "ip" };
    let leaf = if node < "n3" { "a" } else { "b" };
    let device = json!({
        "id": format!("{node}/{}", port.name), "node": node, "kind": "port", "verdict": "pass",
        "pci_address": port.pci_address, "tests": [], "errors": [],
        "port": {
            "link": link, "rail": link, "leaf": leaf, "hardware_address": port.hardware_address,
            "gbit_per_s": 90.0,
        },
    });
    from_value(device).unwrap()
}

impl Fleet {
    pub fn new() -> Self {
        let mut evidence = fixture::evidence(SOUND_CARDS);
        for node in evidence.nodes.values_mut() {
            let inventory = &mut node.inventory;
            inventory.gpus[0].uuid = format!("GPU-{}", inventory.node);
            inventory.capabilities.push(Capability::Traffic.into());
            inventory.network_ports = vec![
                listed_port(&inventory.node, "eth1", Link::Ip),
                listed_port(&inventory.node, "mlx5_0", Link::Roce),
            ];
        }
        Self {
            state: FleetState::default(),
            evidence,
            runs: Vec::new(),
        }
    }

    pub fn nodes(&self) -> Vec<Inventory> {
        let nodes = self.evidence.nodes.values();
        nodes.map(|node| node.inventory.clone()).collect()
    }

    pub fn ports_of(&mut self, node: &str) -> &mut Vec<NetworkPort> {
        let node = self.evidence.nodes.get_mut(node).unwrap();
        &mut node.inventory.network_ports
    }

    /// A run in which all passes. `parts` has some of the words gpu, tcp, rdma, nccl and across.
    pub fn draft(&self, parts: &str) -> Draft {
        let has = |word: &str| parts.contains(word);
        let plan = |test: Test| TestPlan {
            test: test.into(),
            ..TestPlan::default()
        };
        let mut spec = BurnInSpec {
            gpus: true,
            tests: vec![plan(Test::March)],
            duration_ms: 1000,
            ..BurnInSpec::default()
        };
        let mut report = judge(&self.next_run(spec.clone()), &self.evidence);
        if !has("gpu") {
            report.devices.clear();
            spec.gpus = false;
            spec.tests = Test::all().map(plan).collect();
        }
        if parts == "gpu" {
            return Draft { spec, report };
        }

        spec.network = Some(NetworkSpec::default());
        for node in self.nodes() {
            let is_taken = |port: &&NetworkPort| has(if port.is_rdma() { "rdma" } else { "tcp" });
            let ports = node.network_ports.iter().filter(is_taken);
            report
                .devices
                .extend(ports.map(|port| port_device(&node.node, port)));
        }
        report.devices.sort_by_key(|device| device.node.clone());
        let mut flows: Vec<Value> = Vec::new();
        for (transport, rail, name) in [("tcp", "ip", "eth1"), ("rdma", "roce", "mlx5_0")] {
            for (stage, partner) in [("first", "n2"), ("across", "n3")] {
                if has(transport) && (stage == "first" || has("across")) {
                    flows.push(json!({
                        "round": 1, "stage": stage, "rail": rail, "outcome": "clean", "wrong": 0,
                        "ports": [format!("n1/{name}"), format!("{partner}/{name}")],
                        "gbit_per_s": [null, null],
                    }));
                }
            }
        }
        let collectives = has("nccl").then(|| {
            json!({
                "nodes": "n[1-4]", "ranks": 4, "retest": false, "outcome": "clean", "bytes": 8,
                "checked": 1, "wrong": 0,
            })
        });
        let rail = |flow: &Value| json!({"name": flow["rail"], "link": flow["rail"]});
        let rails: Vec<_> = flows.iter().map(rail).collect();
        let network = json!({
            "rounds": 1, "rails": rails, "flows": flows, "collectives": collectives.as_slice(),
        });
        report.network = from_value(network).unwrap();
        Draft { spec, report }
    }

    fn next_run(&self, spec: BurnInSpec) -> Run {
        let id = self.runs.len() as u64 + 1;
        Run {
            id,
            spec: Some(spec.into()),
            state: run::State::Finished.into(),
            started_unix_ms: id * DAY_MS - DAY_MS / 4,
            ended_unix_ms: Some(id * DAY_MS),
            ..Run::default()
        }
    }

    pub fn end(&mut self, draft: &Draft) -> Changes {
        let run = self.next_run(draft.spec.clone());
        let updates = updates_of_run(&run, &self.evidence, &draft.report);
        self.runs.push(run);
        self.state.apply(updates)
    }

    pub fn pass(&mut self, parts: &str) -> Changes {
        self.end(&self.draft(parts))
    }

    /// Has the agent of a port's node report it, and returns the new findings.
    pub fn watch(&mut self, id: &str, code: &str, unix_ms: u64) -> Vec<Finding> {
        let (node, name) = id.split_once('/').unwrap();
        let clue = Clue {
            code: code.into(),
            last_at: Some(Moment::utc(unix_ms)),
            values: [(Clue::PORT.into(), name.into())].into(),
            ..Clue::default()
        };
        let inventory = &self.evidence.nodes[node].inventory;
        let event = crate::event_of_clue(inventory, &clue, 0).unwrap();
        let update = update_of_fault(inventory, &event).unwrap();
        self.state.apply(vec![update]).findings
    }

    pub fn report(&self) -> Report {
        self.state.report(&self.nodes(), |_| true, 0)
    }

    /// Each open finding's code and culprits, between semicolons.
    pub fn open(&self) -> String {
        let line = |finding: Finding| {
            let words = [
                vec![finding.code],
                finding.devices,
                finding.nodes,
                finding.switches,
            ];
            words.concat().join(" ")
        };
        let lines: Vec<_> = self.report().findings.into_iter().map(line).collect();
        lines.join("; ")
    }

    pub fn verdict_of(&self, node: &str) -> NodeVerdict {
        let mut verdicts = self.state.verdicts(&self.nodes(), 0).into_iter();
        verdicts.find(|verdict| verdict.node == node).unwrap()
    }
}

impl Draft {
    /// Adds a finding against a port, or a node, or with `a` or `b` a leaf, or with "" nobody.
    /// A node's ports get the verdict too, unless the run has an all-reduce.
    pub fn blaming(mut self, culprit: &str, code: Code, verdict: Verdict) -> Self {
        let mut finding = code.finding(Confidence::Confirmed, "", "");
        let is_of_nccl = self
            .report
            .network
            .iter()
            .any(|network| !network.collectives.is_empty());
        match culprit {
            "" | "a" | "b" => {
                finding.switches.extend(crate::device::known(culprit));
                let flows = &mut self.report.network.as_mut().unwrap().flows;
                flows.last_mut().unwrap().outcome = crate::FlowOutcome::Slow;
            }
            _ if culprit.contains('/') => finding.devices.push(culprit.into()),
            _ => finding.nodes.push(culprit.into()),
        }
        if is_of_nccl {
            let collectives = &mut self.report.network.as_mut().unwrap().collectives;
            collectives[0].outcome = crate::CollectiveOutcome::Failed;
        }
        for device in &mut self.report.devices {
            let is_its_port = device.node == culprit && device.port.is_some() && !is_of_nccl;
            if device.id == culprit || (is_its_port && code.has(crate::Property::NeedsTraffic)) {
                device.verdict = verdict;
                device.reason = Some(code.to_string());
            }
        }
        for node in &mut self.report.nodes {
            if node.name == ids::node_of(culprit) {
                node.verdict = node.verdict.min(verdict);
            }
        }
        self.report.findings.push(finding);
        self
    }

    pub fn capped(mut self, gbit_per_s: f64) -> Self {
        self.report.network.as_mut().unwrap().max_gbit_per_s = Some(gbit_per_s);
        self
    }

    /// Takes only these ports.
    pub fn only(mut self, ids: &[&str]) -> Self {
        self.spec.only = ids.iter().map(|&id| id.into()).collect();
        self.report
            .devices
            .retain(|device| ids.contains(&device.id.as_str()));
        self
    }
}
