//! What a burn-in left out, so that a pass is not read as more than it is.

use std::collections::BTreeMap;

use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Gpu, NetworkSpec, Test, hostlist, text};

use crate::network::NetworkTest;
use crate::rules::counted;
use crate::{Attempt, Evidence, Target, collectives};

pub(crate) const UNCOVERED_ON_GPUS: &str =
    "tensor cores in fp4, texture and ray-tracing units, and video engines";
const OTHER_DEVICES: &str = "the other devices of these nodes (left out by --only or --retest)";
/// The driver and our own context take less of a card than this, plus a share of its memory.
const USUAL_TAKEN_BYTES: u64 = 2 << 30;
/// That share is one part in this many.
const USUAL_TAKEN_ONE_IN: u64 = 20;
/// Compute capabilities, as `Gpu::target` gives them.
const AMPERE: u32 = 80;
const HOPPER: u32 = 90;

/// The lines of a report's `not_tested`.
pub(crate) fn of(
    spec: &BurnInSpec,
    evidence: &Evidence,
    targets: &[Target<'_>],
    network: &NetworkTest<'_>,
) -> Vec<String> {
    let has_cards = targets.iter().any(|target| target.gpu.is_some());
    let mut lines = withheld_cards(evidence);
    lines.extend(left_out_by_the_user(spec, has_cards));
    lines.extend(untested_host_memory(targets));
    lines.extend(gaps_of_cards(spec, targets));
    if has_cards {
        lines.push(UNCOVERED_ON_GPUS.into());
    }
    lines.extend(gaps_of_network(spec, evidence, network));
    lines
}

fn gaps_of_network(spec: &BurnInSpec, evidence: &Evidence, test: &NetworkTest<'_>) -> Vec<String> {
    let Some(network) = &spec.network else {
        return vec!["traffic between nodes".into()];
    };
    let mut lines = Vec::new();
    if evidence.nodes.len() == 1 {
        lines.push("traffic between nodes (the run has only one)".into());
    }
    let chosen = network.transports();
    let mut left_out = NetworkSpec::TRANSPORTS.to_vec();
    left_out.retain(|transport| !chosen.contains(transport));
    if !left_out.is_empty() {
        lines.push(format!(
            "{} (left out by --transports)",
            left_out.join(", ")
        ));
    }
    if !network.ports.is_empty() {
        let names = network.ports.join(", ");
        lines.push(format!("ports other than {names} (left out by --ports)"));
    }
    lines.extend(test.gaps());
    lines.extend(collectives::not_tested(spec, evidence));
    lines
}

/// The cards that a scheduler or a container keeps from the agent.
fn withheld_cards(evidence: &Evidence) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for node in evidence.nodes.values() {
        let inventory = &node.inventory;
        let withheld = inventory
            .pci_cards
            .len()
            .saturating_sub(inventory.gpus.len());
        if withheld > 0 && !inventory.restricted_by.is_empty() {
            let key = (withheld, &inventory.restricted_by);
            groups.entry(key).or_default().push(node.name());
        }
    }
    let mut lines = Vec::new();
    for ((withheld, restricted_by), nodes) in groups {
        lines.push(format!(
            "{} of {}, which {restricted_by} keeps from the agent",
            text::count(withheld, "card"),
            hostlist::fold(nodes)
        ));
    }
    lines
}

fn left_out_by_the_user(spec: &BurnInSpec, has_cards: bool) -> Vec<String> {
    let mut lines = Vec::new();
    if !spec.only.is_empty() {
        lines.push(OTHER_DEVICES.into());
    }
    if !spec.gpus {
        lines.push("GPUs (left out by --devices)".into());
    }
    if !spec.host {
        lines.push("host memory and cores (left out by --devices)".into());
    }
    let tests: Vec<_> = Test::all()
        .filter(|test| has_cards || test.applies_to_host())
        .filter(|&test| spec.tests.iter().all(|plan| plan.test() != test))
        .map(Test::name)
        .collect();
    if !tests.is_empty() && (spec.gpus || spec.host) {
        let tests = tests.join(", ");
        lines.push(format!("{tests} (left out by the suite or --tests)"));
    }
    lines
}

fn untested_host_memory(targets: &[Target<'_>]) -> Option<String> {
    let mut tested: u64 = 0;
    let mut total: u64 = 0;
    let hosts = targets.iter().filter(|target| target.gpu.is_none());
    for coverage in hosts.filter_map(|host| host.attempt(Purpose::First)?.coverage.as_ref()) {
        tested = tested.saturating_add(coverage.tested_bytes);
        total = total.saturating_add(coverage.total_bytes);
    }
    if tested >= total {
        return None;
    }
    Some(format!(
        "{} of the {} of host memory (in use, kept free, or beyond the time budget)",
        text::bytes(total - tested),
        text::bytes(total)
    ))
}

/// What was left out on cards that were loaded. Cards with the same gap share a line.
fn gaps_of_cards(spec: &BurnInSpec, targets: &[Target<'_>]) -> Vec<String> {
    let mut cards_by_gap = BTreeMap::<_, Vec<_>>::new();
    for card in targets {
        for gap in gaps_of_card(spec, card) {
            cards_by_gap.entry(gap).or_default().push(card);
        }
    }
    let mut lines = Vec::new();
    for ((reason, things), cards) in cards_by_gap {
        let things = things.join(", ");
        lines.push(format!("{things} on {} ({reason})", counted(&cards)));
    }
    lines
}

/// The things that were left out on one card, by the reason.
fn gaps_of_card<'a>(spec: &BurnInSpec, card: &Target<'a>) -> BTreeMap<&'a str, Vec<&'static str>> {
    let mut gaps = BTreeMap::<&str, Vec<&str>>::new();
    let Some(gpu) = &card.gpu else {
        return gaps;
    };
    let Some(first) = card.attempt(Purpose::First) else {
        return gaps;
    };
    let Some(coverage) = &first.coverage else {
        return gaps;
    };

    let mut add = |reason, thing| gaps.entry(reason).or_default().push(thing);
    for skipped in &first.skipped {
        add(&skipped.reason, skipped.test().name());
    }
    for test in spec.tests.iter().map(|plan| plan.test()) {
        if test.applies_to(gpu) && !card.node.inventory.can_run(test) {
            add("the agent is too old", test.name());
        }
    }
    for reading in unreported(gpu, first) {
        add("the driver does not report that", reading);
    }
    let taken = coverage.total_bytes.saturating_sub(coverage.free_bytes);
    if taken > USUAL_TAKEN_BYTES + coverage.total_bytes / USUAL_TAKEN_ONE_IN {
        add("it is in use", "part of the memory");
    }
    gaps
}

/// The readings that the rules would have judged. Those that such a card cannot have are no loss.
fn unreported(gpu: &Gpu, attempt: &Attempt) -> Vec<&'static str> {
    let health = &attempt.health;
    let telemetry = &attempt.telemetry;
    let has_ecc = gpu.ecc.unwrap_or(!gpu.is_geforce());
    let remaps_rows = has_ecc && gpu.target() >= AMPERE;
    let has_fabric = gpu.is_module() && gpu.target() >= HOPPER;
    let has_nvlinks = gpu.is_module() || health.nvlinks_active > Some(0);

    let mut missing = Vec::new();
    let mut expect = |name, is_reported: bool| {
        if !is_reported {
            missing.push(name);
        }
    };
    let counts_ecc = health.ecc_corrected.is_some() && health.ecc_uncorrected.is_some();
    expect("ECC counters", counts_ecc);
    if has_ecc {
        expect("retired memory", health.repair_pending.is_some());
    }
    if remaps_rows {
        expect("failed remaps", health.remap_failed.is_some());
        expect(
            "the SRAM threshold",
            health.sram_threshold_exceeded.is_some(),
        );
        expect(
            "channel and TPC repair",
            health.part_repair_pending.is_some(),
        );
    }
    if has_fabric {
        expect("unrepairable memory", health.unrepairable_memory.is_some());
    }
    expect("the recovery action", health.recovery_action.is_some());
    expect(
        "memory temperature",
        telemetry.max_memory_temperature_c.is_some(),
    );
    if gpu.slowdown_margin_c.is_some() {
        expect("T.Limit", telemetry.min_margin_c.is_some());
    }
    expect("throttling", telemetry.throttle_reasons.is_some());
    expect("power", telemetry.power_w.is_some());
    expect("PCIe lanes", health.pcie_width.is_some());
    expect("PCIe replays", health.pcie_replays.is_some());
    if gpu.is_module() {
        expect("NVLink state", health.nvlinks_active.is_some());
    }
    if has_nvlinks {
        expect("NVLink errors", health.nvlink_errors.is_some());
    }
    if has_fabric {
        expect("the fabric's state", health.fabric.is_some());
    }
    missing
}
