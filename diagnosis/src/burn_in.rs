//! Puts the rules' findings together as the report of a burn-in.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Run, hostlist};

use crate::rules::{self, Case, Judgement};
use crate::speeds::Medians;
use crate::{
    Confidence, Device, DeviceKind, Evidence, Node, NodeEvidence, Report, RunSummary, Scope,
    Target, Verb, Verdict,
};
use crate::{codes, device, not_tested};

/// The last second that RFC 3339 can write.
const YEAR_9999_MS: u64 = 253_402_300_799_000;

pub fn judge(run: &Run, evidence: &Evidence) -> Report {
    let report = match run.reproduce() {
        Some(spec) => crate::Experiment::new(spec, evidence).report(run),
        None => {
            let report = burn_in(run, evidence);
            // Afterwards, so that a large fleet's links can have the memory that judging took.
            let links = evidence.nodes.values().flat_map(links).collect();
            Report { links, ..report }
        }
    };
    Report {
        run: Some(run.into()),
        simulated: evidence
            .nodes
            .values()
            .any(|node| node.inventory.simulated()),
        ..report
    }
}

fn burn_in(run: &Run, evidence: &Evidence) -> Report {
    let spec = &run.burn_in().cloned().unwrap_or_default();
    let mut targets: Vec<_> = evidence.targets(spec).collect();
    targets.sort_by(|left, right| hostlist::compare(left.node.name(), right.node.name()));
    let case = Case::new(run, spec, evidence, &targets);

    let (mut judgements, remarks) = rules::apply(&case);
    if targets.is_empty() && run.is_over() {
        let summary = format!("Nothing was tested: no GPU was found on {}.", run.nodes);
        let finding = codes::NOTHING_TO_TEST.finding(
            Confidence::Confirmed,
            summary,
            "Check --nodes, or test the hosts with --devices host.",
        );
        judgements.push(Judgement {
            finding,
            verdict: Verdict::Untested,
            devices: Vec::new(),
        });
    }
    judgements.sort_by_key(|judged| {
        (
            judged.finding.cause,
            judged.verdict,
            judged.finding.confidence,
        )
    });

    // Backwards, so that a device's first finding is the one that stays.
    let worst: BTreeMap<_, _> = judgements
        .iter()
        .rev()
        .flat_map(|judged| judged.devices.iter().map(move |id| (id, judged)))
        .collect();
    let describe = |target: &Target<'_>| match worst.get(&target.id) {
        Some(judged) => device::describe(target, judged.verdict, Some(judged.finding.code.clone())),
        None => device::describe(target, Verdict::Pass, None),
    };
    let medians = Medians::of(&targets);
    let devices: Vec<_> = targets
        .iter()
        .map(|target| Device {
            speeds: medians.beside(target),
            ..describe(target)
        })
        .collect();

    let mut verdicts: BTreeMap<&str, Verdict> = BTreeMap::new();
    let named = judgements.iter().flat_map(|judged| {
        judged
            .finding
            .nodes
            .iter()
            .map(|node| (node, judged.verdict))
    });
    for (node, verdict) in devices
        .iter()
        .map(|device| (&device.node, device.verdict))
        .chain(named)
    {
        verdicts
            .entry(node)
            .and_modify(|worst| *worst = verdict.min(*worst))
            .or_insert(verdict);
    }
    let with_accepted_ports = rules::network::nodes_with_accepted_count(&case);
    let node = |node: &NodeEvidence| Node {
        name: node.name().into(),
        verdict: verdicts
            .get(node.name())
            .copied()
            .unwrap_or(Verdict::Untested),
        labels: node.inventory.labels.clone(),
        driver: device::known(node.inventory.driver_version()),
        infiniband_ports: node.surveyed.then_some(node.inventory.ports.len()),
        infiniband_ports_accepted: with_accepted_ports.contains(node.name()),
    };
    let mut nodes: Vec<_> = evidence.nodes.values().map(node).collect();
    nodes.sort_by(|left, right| hostlist::compare(&left.name, &right.name));

    Report {
        scope: Some(scope(run, spec)),

        exclude: device::known(&hostlist::fold(
            nodes
                .iter()
                .filter(|node| node.verdict <= Verdict::Suspect)
                .map(|node| &node.name),
        )),
        not_tested: not_tested::of(spec, evidence, &targets),
        notes: [notes(spec, evidence, &targets), remarks].concat(),
        nodes,
        devices,
        ..Report::new(
            Verb::BurnIn,
            judgements
                .iter()
                .map(|judged| judged.finding.clone())
                .collect(),
        )
    }
}

fn links(node: &NodeEvidence) -> Vec<crate::LinkResult> {
    let whole = node
        .attempts
        .iter()
        .filter(|it| it.is_of_link() && !it.is_superseded && it.purpose() == Some(Purpose::First));
    let mut links: Vec<_> = whole
        .map(device::link)
        .chain(node.plain_links.iter().cloned())
        .collect();
    links.sort_by(|left, right| left.devices.cmp(&right.devices));
    links
}

pub fn timestamp(unix_ms: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_ms.min(YEAR_9999_MS)))
        .to_string()
}

impl From<&Run> for RunSummary {
    fn from(run: &Run) -> Self {
        Self {
            id: run.id,
            kind: if run.reproduce().is_some() {
                Verb::Reproduce
            } else {
                Verb::BurnIn
            },
            started_by: device::known(&run.started_by),
            state: run.state().name().into(),
            started: timestamp(run.started_unix_ms),
            ended: run.ended_unix_ms.map(timestamp),
            seconds: run
                .ended_unix_ms
                .map(|ended| ended.saturating_sub(run.started_unix_ms) as f64 / 1000.0),
        }
    }
}

fn scope(run: &Run, spec: &BurnInSpec) -> Scope {
    let kinds = [(spec.gpus, DeviceKind::Gpu), (spec.host, DeviceKind::Host)];
    Scope {
        selection: spec.nodes.clone(),
        hostlist: run.nodes.clone(),
        devices: kinds
            .into_iter()
            .filter_map(|(wanted, kind)| wanted.then_some(kind))
            .collect(),
        suite: spec.suite.clone(),
        tests: spec
            .tests
            .iter()
            .map(|plan| plan.test().name().into())
            .collect(),
        budget_seconds: spec.duration_ms as f64 / 1000.0,
        seed: spec.seed,
        partial: Some(!spec.only.is_empty()),
    }
}

fn notes(spec: &BurnInSpec, evidence: &Evidence, targets: &[Target<'_>]) -> Vec<String> {
    let nodes = |which: &dyn Fn(&NodeEvidence) -> bool| {
        let names = evidence
            .nodes
            .values()
            .filter(|node| spec.gpus && node.surveyed && which(node))
            .map(NodeEvidence::name);
        device::known(&hostlist::fold(names))
    };
    let cards = |which: &dyn Fn(&crate::Attempt) -> bool| {
        let cards = targets.iter().filter(|target| {
            target.gpu.is_some() && target.attempt(Purpose::First).is_some_and(which)
        });
        let cards: Vec<_> = cards.collect();
        (!cards.is_empty()).then(|| rules::counted(&cards))
    };
    [
        nodes(&|node| node.inventory.gpus.is_empty() && node.inventory.pci_cards.is_empty() && node.blinding_driver().is_none()).map(|nodes| format!("No GPU was found on {nodes}.")),
        nodes(&|node| node.inventory.pci_cards.is_empty() && node.blinding_driver().is_none() && node.inventory.driver_problem().is_some_and(|driver| !driver.absent))
            .map(|nodes| format!("NVIDIA's libraries are on {nodes}, but its kernel module is not loaded or does not work. `fleetctl doctor` says more there.")),
        nodes(&|node| !node.inventory.pci_problem.is_empty())
            .map(|nodes| format!("The PCI bus of {nodes} cannot be read, so a card that the driver misses would go unnoticed.")),
        nodes(&|node| !node.inventory.kernel_log_problem.is_empty() && !node.inventory.gpus.is_empty())
            .map(|nodes| format!("The kernel log of {nodes} cannot be read, so its Xid and AER lines were not checked.")),
        cards(&|attempt| attempt.rise(|health| health.ecc_corrected).is_some_and(|rise| rise > 0))
            .map(|cards| format!("On {cards}, ECC corrected some errors.")),
        cards(&|attempt| attempt.health_before.is_some_and(|before| before.ecc_uncorrected > Some(0)))
            .map(|cards| format!("On {cards}, ECC had counted an uncorrectable error before the test.")),
        cards(&|attempt| attempt.health.pcie_generation.is_some() && attempt.health.pcie_generation < attempt.health.pcie_max_generation)
            .map(|cards| format!("On {cards}, the PCIe link stayed below the generation that the card and its slot allow.")),
        cards(&|attempt| attempt.gpu().is_some_and(|gpu| gpu.power_limit_w.is_some() && gpu.power_limit_w < gpu.default_power_limit_w))
            .map(|cards| format!("On {cards}, the power limit is below its default, so they ran slower and cooler than they can.")),
        cards(&|attempt| attempt.coverage.as_ref().is_some_and(|coverage| coverage.headroom_bytes > 0))
            .map(|cards| format!("On {cards}, some memory was left free for the desktop, and not tested.")),
        cards(&|attempt| attempt.telemetry.thermal_cap_readings > attempt.telemetry.readings / 2)
            .map(|cards| format!("On {cards}, heat held the clocks down for most of the test.")),
        cards(&|attempt| attempt.heated.as_ref().is_some_and(|heated| !heated.levelled))
            .map(|cards| format!("On {cards}, the temperature was still rising when testing began. A longer --duration tests them hotter.")),
    ]
    .into_iter()
    .flatten()
    .chain(second_tries(evidence))
    .collect()
}

fn second_tries(evidence: &Evidence) -> Option<String> {
    let mut failed = evidence
        .nodes
        .values()
        .flat_map(|node| &node.attempts)
        .filter(|attempt| attempt.is_superseded);
    let first = failed.next()?;
    let more = Some(failed.count())
        .filter(|&more| more > 0)
        .map(|more| format!(", as were {more} more"));
    Some(format!(
        "A test of {} was run a second time{}, because fleetctl itself failed in the first: {}.",
        first.task.devices.join(" and "),
        more.unwrap_or_default(),
        first.ending.as_ref()?.detail
    ))
}
