//! Judges a run, and puts the rules' findings together as the report of a burn-in.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Run, hostlist};

use crate::device::{self, known};
use crate::network::{FlowRecord, Layout, NetworkTest};
use crate::rules::{self, Case, Judgement};
use crate::speeds::Medians;
use crate::{
    Attempt, Device, DeviceKind, Evidence, Experiment, LinkResult, Network, Node, NodeEvidence,
    Report, RunSummary, Scope, Target, Verb, Verdict, collectives, not_tested, notes,
};

/// The last second that RFC 3339 can write.
const YEAR_9999_MS: u64 = 253_402_300_799_000;

/// The report of a burn-in or an experiment, from what has been observed of it so far.
pub fn judge(run: &Run, evidence: &Evidence) -> Report {
    let mut report = without_results(run, evidence);
    if let Some(spec) = run.burn_in() {
        for devices in by_node(&mut report.devices) {
            if let Some(node) = evidence.nodes.get(devices[0].node.as_str()) {
                add_results(devices, node, spec);
            }
        }
        report.links = evidence.nodes.values().flat_map(links).collect();
    }
    report
}

/// The same report as [`judge`] gives. In a burn-in, each node's attempts are dropped from the
/// evidence as their results go into the report, so that a large fleet's are never held twice.
pub fn judge_and_drop_attempts(run: &Run, evidence: &mut Evidence) -> Report {
    let mut report = without_results(run, evidence);
    if let Some(spec) = run.burn_in() {
        for devices in by_node(&mut report.devices) {
            if let Some(node) = evidence.nodes.get_mut(devices[0].node.as_str()) {
                add_results(devices, node, spec);
                node.attempts.retain(Attempt::is_of_link);
                node.attempts.shrink_to_fit();
            }
        }
        for node in evidence.nodes.values_mut() {
            report.links.extend(links(node));
            node.attempts = Vec::new();
            node.plain_links = Vec::new();
        }
    }
    report
}

fn by_node(devices: &mut [Device]) -> impl Iterator<Item = &mut [Device]> {
    devices.chunk_by_mut(|left, right| left.node == right.node)
}

/// `devices` are entries of this node.
fn add_results(devices: &mut [Device], node: &NodeEvidence, spec: &BurnInSpec) {
    let targets = node.targets(spec);
    for device in devices {
        let is_its_own = |target: &&Target<'_>| device.id == target.id;
        if device.kind != DeviceKind::Port
            && let Some(target) = targets.iter().find(is_its_own)
        {
            device::add_results(device, target);
        }
    }
}

/// An experiment's whole report, or a burn-in's without its links and its devices' results.
fn without_results(run: &Run, evidence: &Evidence) -> Report {
    let mut report = match run.reproduce() {
        Some(spec) => Experiment::new(spec, evidence).report(run),
        None => burn_in(run, evidence),
    };
    report.run = Some(run.into());
    let mut nodes = evidence.nodes.values();
    report.simulated = nodes.any(|node| node.inventory.simulated());
    report
}

fn burn_in(run: &Run, evidence: &Evidence) -> Report {
    let spec = &run.burn_in().cloned().unwrap_or_default();
    let mut targets: Vec<_> = evidence.targets(spec).collect();
    targets.sort_by(|left, right| hostlist::compare(left.node.name(), right.node.name()));

    let layout = Layout::of_run(spec, evidence);
    let flows = FlowRecord::all_of(&layout, evidence);
    let network = NetworkTest::new(&layout, &flows, spec.thresholds_or_usual());
    let network_faults = network.conclusions();

    let case = Case::new(run, spec, evidence, &targets, &network, &network_faults);
    let outcome = rules::apply(&case);
    let mut judgements = outcome.judgements;
    judgements.sort_by_key(|judgement| {
        let finding = &judgement.finding;
        (finding.cause, judgement.verdict, finding.confidence)
    });

    let devices = devices(&targets, &network, &judgements);
    let accepted_ports = &outcome.nodes_with_accepted_ports;
    let mut nodes = nodes(evidence, &devices, &judgements, accepted_ports);
    for node in &mut nodes {
        node.roce_ports_accepted = outcome.nodes_with_accepted_roce.contains(&node.name);
    }
    let unfit = nodes.iter().filter(|node| node.verdict <= Verdict::Suspect);
    let exclude = known(&hostlist::fold(unfit.map(|node| &node.name)));
    let findings = judgements.into_iter().map(|judgement| judgement.finding);
    Report {
        scope: Some(scope(run, spec)),
        exclude,
        network: spec.network.as_ref().map(|_| Network {
            collectives: collectives::summaries(evidence),
            ..network.summary(&network_faults)
        }),
        not_tested: not_tested::of(spec, evidence, &targets, &network),
        notes: [notes::of(spec, evidence, &targets), outcome.notes].concat(),
        trends: outcome.trends,
        nodes,
        devices,
        ..Report::new(Verb::BurnIn, findings.collect())
    }
}

/// Each device gets the verdict of its first judgement, or passes if it has none.
fn devices(
    targets: &[Target<'_>],
    network: &NetworkTest<'_>,
    judgements: &[Judgement],
) -> Vec<Device> {
    let mut first_judgements = BTreeMap::new();
    for judgement in judgements {
        for id in &judgement.devices {
            first_judgements.entry(id).or_insert(judgement);
        }
    }
    let verdict_of = |id| match first_judgements.get(id) {
        Some(judgement) => (judgement.verdict, Some(judgement.finding.code.clone())),
        None => (Verdict::Pass, None),
    };
    let ports = &network.layout.ports;
    let medians = Medians::of(targets);
    let mut devices = Vec::with_capacity(targets.len() + ports.len());
    for target in targets {
        let (verdict, reason) = verdict_of(&target.id);
        let mut device = device::describe(target, verdict, reason);
        device.speeds = medians.speeds_of(target);
        devices.push(device);
    }
    for (index, port) in ports.iter().enumerate() {
        let (verdict, reason) = verdict_of(&port.id);
        devices.push(network.device(index, verdict, reason));
    }
    if !ports.is_empty() {
        // A node's ports follow its cards and its host.
        devices.sort_by(|left, right| hostlist::compare(&left.node, &right.node));
    }
    devices
}

/// Each node gets the worst verdict of its devices and of the findings that name it.
fn nodes(
    evidence: &Evidence,
    devices: &[Device],
    judgements: &[Judgement],
    with_accepted_ports: &BTreeSet<String>,
) -> Vec<Node> {
    let of_devices = devices.iter().map(|device| (&device.node, device.verdict));
    let of_findings = judgements.iter().flat_map(|judgement| {
        let named = judgement.finding.nodes.iter();
        named.map(|node| (node, judgement.verdict))
    });
    let mut verdicts = BTreeMap::<&str, Verdict>::new();
    for (node, verdict) in of_devices.chain(of_findings) {
        let worst = verdicts.entry(node).or_insert(verdict);
        *worst = verdict.min(*worst);
    }

    // A run of NCCL alone lists no devices.
    for node in collectives::nodes_that_passed(evidence) {
        verdicts.entry(node).or_insert(Verdict::Pass);
    }

    let describe = |node: &NodeEvidence| {
        let name = node.name();
        Node {
            name: name.into(),
            verdict: verdicts.get(name).copied().unwrap_or(Verdict::Untested),
            labels: node.inventory.labels.clone(),
            driver: known(node.inventory.driver_version()),
            infiniband_ports: node.surveyed.then_some(node.inventory.ports.len()),
            infiniband_ports_accepted: with_accepted_ports.contains(name),
            roce_ports: Some(node.inventory.roce_ports().len())
                .filter(|&count| node.surveyed && count > 0),
            roce_ports_accepted: false,
            online: None,
            last_seen: None,
        }
    };
    let mut nodes: Vec<_> = evidence.nodes.values().map(describe).collect();
    nodes.sort_by(|left, right| hostlist::compare(&left.name, &right.name));
    nodes
}

/// The first test of each link of a node.
fn links(node: &NodeEvidence) -> Vec<LinkResult> {
    let is_first_of_a_link = |attempt: &&Attempt| {
        attempt.is_of_link() && !attempt.is_superseded && attempt.purpose() == Some(Purpose::First)
    };
    let kept_whole = node.attempts.iter().filter(is_first_of_a_link);
    let mut links: Vec<_> = kept_whole
        .filter_map(Attempt::link_summary)
        .map(|summary| device::link(&summary))
        .collect();
    links.extend(node.plain_links.iter().map(device::link));
    links.sort_by(|left, right| left.devices.cmp(&right.devices));
    links
}

fn scope(run: &Run, spec: &BurnInSpec) -> Scope {
    let mut devices = Vec::new();
    if spec.gpus {
        devices.push(DeviceKind::Gpu);
    }
    if spec.host {
        devices.push(DeviceKind::Host);
    }
    if spec.network.is_some() {
        devices.push(DeviceKind::Port);
    }
    Scope {
        selection: spec.nodes.clone(),
        hostlist: run.nodes.clone(),
        devices,
        suite: spec.suite.clone(),
        tests: spec.test_names().into_iter().map(Into::into).collect(),
        budget_seconds: spec.duration_ms as f64 / 1000.0,
        seed: spec.seed,
        partial: Some(!spec.only.is_empty()),
    }
}

/// A time as reports write it: RFC 3339, in UTC and to the second.
pub fn timestamp(unix_ms: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(unix_ms.min(YEAR_9999_MS));
    humantime::format_rfc3339_seconds(time).to_string()
}

impl From<&Run> for RunSummary {
    fn from(run: &Run) -> Self {
        let kind = match run.reproduce() {
            Some(_) => Verb::Reproduce,
            None => Verb::BurnIn,
        };
        let seconds_until = |ended: u64| ended.saturating_sub(run.started_unix_ms) as f64 / 1000.0;
        Self {
            id: run.id,
            kind,
            started_by: known(&run.started_by),
            state: run.state().name().into(),
            started: timestamp(run.started_unix_ms),
            ended: run.ended_unix_ms.map(timestamp),
            seconds: run.ended_unix_ms.map(seconds_until),
        }
    }
}
