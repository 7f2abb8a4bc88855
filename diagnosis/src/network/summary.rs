//! The figures of a test, as the report gives them.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::flow::Stage;
use fleet_proto::{PortCounters, Transfer, hostlist, text};

use super::flow::Memory;
use super::{Conclusion, FlowIndex, FlowRecord, NetworkTest, PortIndex};
use crate::device::{known, rounded};
use crate::rules::short_hostlist;
use crate::{
    Device, DeviceKind, FlowOutcome, FlowStage, FlowSummary, Network, PortDetails, Rail, Role,
    TestResult, Verdict, WrongValue,
};

/// The report shows this many wrong words of each port.
const WRONG_WORDS_SHOWN: usize = 16;
/// Flows across leaves that are slower than this share of those within one get a note.
const NOTED_SHARE_ACROSS: f64 = 0.7;

fn gbit(speed: f64) -> f64 {
    rounded(speed, 4)
}

fn percent(share: f64) -> f64 {
    rounded(100.0 * share, 3)
}

fn role_of(flow: &FlowRecord) -> Role {
    match flow.pairing.stage {
        Stage::Retest | Stage::AcrossAgain => Role::Retest,
        Stage::First | Stage::Across => Role::First,
    }
}

impl NetworkTest<'_> {
    /// The report's account of the rails and the flows.
    pub(crate) fn summary(&self, conclusions: &[Conclusion]) -> Network {
        let rails = self
            .layout
            .rails
            .iter()
            .enumerate()
            .map(|(index, rail)| Rail {
                name: rail.name.clone(),
                link: rail.link.into(),
                usual_gbit_per_s: self.norms.usual_gbit_per_s(index).map(gbit),
            });
        let cited: BTreeSet<_> = conclusions.iter().flat_map(|named| &named.flows).collect();
        let flows =
            (0..self.flows.len()).map(|flow| self.flow_summary(flow, cited.contains(&flow)));
        Network {
            rounds: self.rounds(),
            max_gbit_per_s: self.layout.max_mbit_per_s.map(|most| most as f64 / 1000.0),
            rails: rails.collect(),
            flows: flows.collect(),
            collectives: Vec::new(),
        }
    }

    fn flow_summary(&self, index: FlowIndex, is_cited: bool) -> FlowSummary {
        let flow = &self.flows[index];
        let mut outcome = self.outcomes[index];
        // Flows across leaves share the uplinks, so they are slow only where a finding says so.
        let are_both_sound = flow.ports().iter().all(|&port| self.is_sound(port));
        let may_be_congestion = matches!(outcome, FlowOutcome::Slow | FlowOutcome::Lossy);
        if flow.is_across() && are_both_sound && may_be_congestion && !is_cited {
            outcome = FlowOutcome::Clean;
        }
        FlowSummary {
            round: flow.pairing.round,
            stage: match flow.pairing.stage {
                Stage::First => FlowStage::First,
                Stage::Retest => FlowStage::Retest,
                Stage::Across => FlowStage::Across,
                Stage::AcrossAgain => FlowStage::AcrossAgain,
            },
            rail: self.layout.rail_of(flow.ports()[0]).name.clone(),
            ports: flow
                .ports()
                .map(|port| self.layout.ports[port].id.to_string()),
            outcome,
            gbit_per_s: [0, 1].map(|sender| flow.gbit_per_s(Memory::Host, sender).map(gbit)),
            latency_us: flow.latency_us().map(|us| rounded(us, 1)),
            retransmitted_percent: flow.worst_loss().map(percent),
            wrong: flow
                .wrong(Memory::Host)
                .saturating_add(flow.wrong(Memory::Gpu)),
        }
    }

    /// The speed of sound flows between ports like those of this flow.
    pub(crate) fn usual_gbit_per_s(&self, flow: &FlowRecord) -> f64 {
        self.norms.of(self.layout, flow).gbit_per_s
    }

    /// A port's entry among the report's devices.
    pub(crate) fn device(
        &self,
        index: PortIndex,
        verdict: Verdict,
        reason: Option<String>,
    ) -> Device {
        let port = &self.layout.ports[index];
        Device {
            reason,
            model: known(&port.facts.model),
            pci_address: known(&port.facts.pci_address),
            tests: self.test_results(index),
            errors: self.wrong_values(index),
            port: Some(Box::new(self.details(index))),
            ..Device::bare(&port.id, DeviceKind::Port, verdict)
        }
    }

    fn details(&self, index: PortIndex) -> PortDetails {
        let port = &self.layout.ports[index];
        let flows = || self.flows_of(index).map(|(flow, _)| flow);
        let best_in = |memory| {
            let speeds = flows().filter_map(|flow| flow.least_gbit_per_s(memory));
            speeds.reduce(f64::max).map(gbit)
        };
        let total_of = |counter: fn(PortCounters) -> Option<u64>| {
            let rises = flows().filter_map(|flow| counter(flow.end_of(index).rise()));
            rises.reduce(u64::saturating_add)
        };
        let latency = flows().filter_map(FlowRecord::latency_us).reduce(f64::min);
        let loss = flows().filter_map(FlowRecord::worst_loss).reduce(f64::min);
        let mbit_per_s = port.facts.mbit_per_s;
        PortDetails {
            link: port.facts.link().into(),
            rail: Some(self.layout.rail_of(index).name.clone()),
            leaf: self.layout.leaf_name(index).map(Into::into),
            address: known(&port.address),
            hardware_address: known(&port.facts.hardware_address),
            rate_gbit_per_s: (mbit_per_s > 0).then_some(mbit_per_s as f64 / 1000.0),
            mtu: Some(port.facts.mtu).filter(|&mtu| mtu > 0),
            gbit_per_s: best_in(Memory::Host),
            gpu_gbit_per_s: best_in(Memory::Gpu),
            latency_us: latency.map(|us| rounded(us, 1)),
            retransmitted_percent: loss.map(percent),
            errors: total_of(|rise| rise.errors),
            link_downs: total_of(|rise| rise.link_downs),
        }
    }

    fn test_name(&self, port: PortIndex, memory: Memory) -> &'static str {
        match (self.layout.ports[port].facts.is_rdma(), memory) {
            (false, _) => "tcp",
            (true, Memory::Host) => "rdma",
            (true, Memory::Gpu) => "rdma-gpu",
        }
    }

    /// What the port received. A flow with a bad partner says nothing of a sound port, and is left
    /// out, so that the port is not shown with wrong words that are not its own.
    fn received(&self, port: PortIndex, memory: Memory) -> Vec<(&FlowRecord, &Transfer)> {
        let mut received = Vec::new();
        for (flow, _) in self.flows_of(port) {
            let is_partners_fault = self.is_sound(port) && !self.is_sound(flow.partner_of(port));
            if !is_partners_fault && let Some(transfer) = flow.end_of(port).transfer(memory) {
                received.push((flow, transfer));
            }
        }
        received
    }

    fn test_results(&self, port: PortIndex) -> Vec<TestResult> {
        let mut results = Vec::new();
        for memory in [Memory::Host, Memory::Gpu] {
            let received = self.received(port, memory);
            if received.is_empty() {
                continue;
            }
            let total_of = |figure: fn(&Transfer) -> u64| {
                let figures = received.iter().map(|(_, transfer)| figure(transfer));
                figures.fold(0, u64::saturating_add)
            };
            let ns = total_of(|transfer| transfer.ns) as f64;
            let bytes = total_of(|transfer| transfer.bytes) as f64;
            results.push(TestResult {
                name: self.test_name(port, memory).into(),
                role: Role::First,
                rounds: received.len() as u64,
                failed_rounds: total_of(|transfer| u64::from(transfer.wrong > 0)),
                checked: total_of(|transfer| transfer.checked),
                wrong: total_of(|transfer| transfer.wrong),
                planted: total_of(|transfer| transfer.planted),
                planted_caught: total_of(|transfer| transfer.planted_caught),
                seconds: rounded(ns / 1e9, 6),
                gb_per_s: (ns > 0.0).then(|| rounded(bytes / ns, 4)),
                gflop_per_s: None,
            });
        }
        results
    }

    fn wrong_values(&self, port: PortIndex) -> Vec<WrongValue> {
        let mut values = Vec::new();
        for memory in [Memory::Host, Memory::Gpu] {
            for (flow, transfer) in self.received(port, memory) {
                values.extend(transfer.samples.iter().map(|word| WrongValue {
                    test: self.test_name(port, memory).into(),
                    role: role_of(flow),
                    round: flow.pairing.round.into(),
                    offset: Some(word.offset),
                    expected: format!("{:#018x}", word.expected),
                    got: format!("{:#018x}", word.got),
                    unit: None,
                    part: None,
                    temperature_c: None,
                }));
            }
        }
        values.truncate(WRONG_WORDS_SHOWN);
        values
    }

    /// Remarks on speeds that are low, and name no culprit.
    pub(crate) fn notes(&self, conclusions: &[Conclusion]) -> Vec<String> {
        let cited = conclusions.iter().flat_map(|named| named.flows.first());
        let rail_of = |&flow: &FlowIndex| self.layout.ports[self.flows[flow].ports()[0]].rail;
        let with_finding: BTreeSet<_> = cited.map(rail_of).collect();
        let mut notes = Vec::new();
        for (index, rail) in self.layout.rails.iter().enumerate() {
            if let Some(speeds) = self.norms.idle_shortfall(self.layout, index) {
                let [usual, allowed] = speeds.map(text::bit_rate);
                notes.push(format!(
                    "On {}, TCP usually reached {usual} of {allowed}, and the hosts' cores were not \
                     the limit. Check what its ports share.",
                    rail.name
                ));
            }
            let across = self.across(rail).usual_gbit_per_s();
            if let Some((across, within)) = across.zip(self.norms.usual_gbit_per_s(index))
                && across < NOTED_SHARE_ACROSS * within
                && !with_finding.contains(&index)
            {
                notes.push(format!(
                    "On {}, flows between distant nodes ran at {} while all ran together, and those \
                     between neighbours at {}. An oversubscribed fabric does that, and so do busy \
                     hosts.",
                    rail.name,
                    text::bit_rate(across),
                    text::bit_rate(within)
                ));
            }
        }
        notes
    }

    /// What the flows left out, as lines of the report's `not_tested`.
    pub(crate) fn gaps(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (why, ports) in &self.layout.unused {
            let names = short_hostlist(ports.iter().filter_map(|id| Some(id.split_once('/')?.1)));
            let nodes = short_hostlist(ports.iter().map(|id| id.node()));
            lines.push(format!("{names} on {nodes} ({why})"));
        }
        if self.flows.is_empty() {
            return lines;
        }
        if let Some(most) = self.layout.max_mbit_per_s {
            let most = text::bit_rate(most as f64 / 1000.0);
            lines.push(format!("speeds above {most} (left out by --max-rate)"));
        }
        lines.extend(self.untested_routes());
        lines.extend(self.untested_uplinks());
        lines.extend(self.untested_gpu_memory());
        let lone_pairs = self.layout.rails.iter();
        let has_sent = |port: &PortIndex| !self.standings[*port].flows.is_empty();
        let lone_pairs = lone_pairs.filter(|rail| {
            !rail.link.is_rdma() && rail.ports.clone().filter(has_sent).count() == 2
        });
        let names: Vec<_> = lone_pairs.map(|rail| rail.name.as_str()).collect();
        if !names.is_empty() {
            let names = names.join(", ");
            lines.push(format!(
                "speed against like ports on {names} (there are only two)"
            ));
        }
        lines
    }

    /// Ports of one name in different subnets, as with one for each rack, are not paired unless asked.
    fn untested_routes(&self) -> Option<String> {
        let layout = self.layout;
        let with_subnets = || {
            let ports = layout.ports.iter();
            ports.filter_map(|port| Some((port, layout.rails[port.rail].subnet?)))
        };
        let mut subnets_by_node = BTreeMap::<_, BTreeSet<_>>::new();
        let mut subnets_by_name = BTreeMap::<_, BTreeSet<_>>::new();
        for (port, subnet) in with_subnets() {
            let of_node = subnets_by_node.entry(port.id.node()).or_default();
            of_node.insert(subnet);
            let of_name = subnets_by_name.entry(&port.facts.name).or_default();
            of_name.insert(subnet);
        }
        let mut names = BTreeSet::new();
        for (port, _) in with_subnets() {
            let name = &port.facts.name;
            if !subnets_by_name[name].is_subset(&subnets_by_node[port.id.node()]) {
                names.insert(name.as_str());
            }
        }
        let line = format!(
            "traffic between the subnets of {} (--routed tests that)",
            short_hostlist(&names)
        );
        (!names.is_empty()).then_some(line)
    }

    fn untested_uplinks(&self) -> Option<String> {
        let layout = self.layout;
        if layout.leaves.is_empty() {
            let may_have_several = layout.rails.iter().any(|rail| rail.ports.len() > 2);
            let line = "each switch's uplinks by name (no topology was given)";
            return may_have_several.then(|| line.into());
        }
        let mut untested = BTreeSet::new();
        for rail in &layout.rails {
            let crossed = self.across(rail).leaves_crossed();
            let leaves = rail
                .ports
                .clone()
                .filter_map(|port| layout.ports[port].leaf);
            untested.extend(leaves.filter(|leaf| !crossed.contains(leaf)));
        }
        let names = hostlist::fold(untested.iter().map(|&leaf| &layout.leaves[leaf]));
        let names = text::shorten(&names, 200);
        let why = "no rail has sound ports there and on another leaf";
        (!names.is_empty()).then(|| format!("the uplinks of {names} ({why})"))
    }

    fn untested_gpu_memory(&self) -> Option<String> {
        let mut nodes = BTreeSet::new();
        let mut reason = None;
        for (index, port) in self.layout.ports.iter().enumerate() {
            let flows = || self.flows_of(index).map(|(flow, _)| flow);
            let was_tested = flows().any(|flow| flow.transfers(Memory::Gpu).next().is_some());
            if port.facts.is_rdma() && self.standings[index].has_passed && !was_tested {
                nodes.insert(port.id.node());
                let results = flows().filter_map(|flow| flow.end_of(index).result.as_ref());
                let mut reasons = results.filter_map(|result| known(&result.no_gpu_memory));
                reason = reason.or_else(|| reasons.next());
            }
        }
        let reason = reason
            .unwrap_or_else(|| "a port or its partner had no free GPU on its PCIe switch".into());
        let line = format!(
            "RDMA from GPU memory on {} ({})",
            short_hostlist(&nodes),
            text::shorten(&reason, 200)
        );
        (!nodes.is_empty()).then_some(line)
    }
}
