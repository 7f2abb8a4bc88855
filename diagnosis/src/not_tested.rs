//! What a burn-in left out, so that a pass is not read as more than it is.

use std::collections::BTreeMap;

use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Gpu, Inventory, Test, hostlist, text};

use crate::rules::counted;
use crate::{Attempt, Evidence, Target};

const UNCOVERED_ON_GPUS: &str =
    "tensor cores in fp4, texture and ray-tracing units, and video engines";
pub const OTHER_DEVICES: &str = "the other devices of these nodes (left out by --only or --retest)";
/// The driver and our own context take less than this much of a card, and a twentieth.
const USUAL_TAKEN_BYTES: u64 = 2 << 30;

pub fn of(spec: &BurnInSpec, evidence: &Evidence, targets: &[Target<'_>]) -> Vec<String> {
    let mut lines: Vec<_> = withheld(evidence).chain(left_out(spec, targets)).collect();
    lines.extend(of_cards(spec, targets));
    lines.extend(
        targets
            .iter()
            .any(|target| target.gpu.is_some())
            .then(|| UNCOVERED_ON_GPUS.into()),
    );
    lines.push("traffic between nodes".into());
    lines
}

/// Cards that lack the same things for the same reason share a line.
fn of_cards(spec: &BurnInSpec, targets: &[Target<'_>]) -> Vec<String> {
    let mut groups = BTreeMap::<(&str, Vec<&str>), Vec<_>>::new();
    for card in targets {
        let loaded = card
            .attempt(Purpose::First)
            .filter(|attempt| attempt.coverage.is_some());
        let Some((gpu, first)) = card.gpu.as_ref().zip(loaded) else {
            continue;
        };
        let mut by_reason = BTreeMap::<&str, Vec<&str>>::new();
        for skipped in &first.skipped {
            by_reason
                .entry(&skipped.reason)
                .or_default()
                .push(skipped.test().name());
        }
        let planned = spec
            .tests
            .iter()
            .map(|plan| plan.test())
            .filter(|test| test.applies_to(gpu));
        let too_new = planned.filter(|&test| !card.node.inventory.can_run(test));
        by_reason.insert("the agent is too old", too_new.map(Test::name).collect());
        by_reason.insert("the driver does not report that", unread(gpu, first));
        if has_much_memory_in_use(first) {
            by_reason.insert("it is in use", vec!["part of the memory"]);
        }
        for key in by_reason
            .into_iter()
            .filter(|(_, things)| !things.is_empty())
        {
            groups.entry(key).or_default().push(card);
        }
    }
    let lines = groups.into_iter().map(|((reason, things), cards)| {
        format!("{} on {} ({reason})", things.join(", "), counted(&cards))
    });
    lines.collect()
}

fn has_much_memory_in_use(attempt: &Attempt) -> bool {
    attempt.coverage.as_ref().is_some_and(|it| {
        it.total_bytes.saturating_sub(it.free_bytes) > USUAL_TAKEN_BYTES + it.total_bytes / 20
    })
}

/// What the rules would have judged. Fields that a card of its sort cannot have are no loss.
fn unread(gpu: &Gpu, attempt: &Attempt) -> Vec<&'static str> {
    let Attempt {
        health, telemetry, ..
    } = attempt;
    let has_ecc = gpu.ecc.unwrap_or(!gpu.is_geforce());
    let remaps = has_ecc && gpu.target() >= 80;
    let is_module = gpu.is_module();
    let has_fabric = is_module && gpu.target() >= 90;
    let fields = [
        (
            "ECC counters",
            true,
            health.ecc_corrected.and(health.ecc_uncorrected).is_some(),
        ),
        ("retired memory", has_ecc, health.repair_pending.is_some()),
        ("failed remaps", remaps, health.remap_failed.is_some()),
        (
            "the SRAM threshold",
            remaps,
            health.sram_threshold_exceeded.is_some(),
        ),
        (
            "channel and TPC repair",
            remaps,
            health.part_repair_pending.is_some(),
        ),
        (
            "unrepairable memory",
            has_fabric,
            health.unrepairable_memory.is_some(),
        ),
        (
            "the recovery action",
            true,
            health.recovery_action.is_some(),
        ),
        (
            "memory temperature",
            true,
            telemetry.max_memory_temperature_c.is_some(),
        ),
        (
            "T.Limit",
            gpu.slowdown_margin_c.is_some(),
            telemetry.min_margin_c.is_some(),
        ),
        ("throttling", true, telemetry.throttle_reasons.is_some()),
        ("power", true, telemetry.power_w.is_some()),
        ("PCIe lanes", true, health.pcie_width.is_some()),
        ("PCIe replays", true, health.pcie_replays.is_some()),
        ("NVLink state", is_module, health.nvlinks_active.is_some()),
        (
            "NVLink errors",
            is_module || health.nvlinks_active > Some(0),
            health.nvlink_errors.is_some(),
        ),
        ("the fabric's state", has_fabric, health.fabric.is_some()),
    ];
    fields
        .into_iter()
        .filter(|&(_, applies, was_read)| applies && !was_read)
        .map(|(name, ..)| name)
        .collect()
}

fn withheld(evidence: &Evidence) -> impl Iterator<Item = String> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for Inventory {
        node,
        restricted_by,
        gpus,
        pci_cards,
        ..
    } in evidence.nodes.values().map(|node| &node.inventory)
    {
        if !restricted_by.is_empty() && pci_cards.len() > gpus.len() {
            nodes
                .entry((pci_cards.len() - gpus.len(), restricted_by))
                .or_default()
                .push(node);
        }
    }
    nodes.into_iter().map(|((cards, by), nodes)| {
        format!(
            "{} of {}, which {by} keeps from the agent",
            text::count(cards, "card"),
            hostlist::fold(nodes)
        )
    })
}

fn left_out(spec: &BurnInSpec, targets: &[Target<'_>]) -> Vec<String> {
    let (cards, hosts): (Vec<_>, Vec<_>) = targets.iter().partition(|target| target.gpu.is_some());
    let applies = |test: &Test| !cards.is_empty() || test.applies_to_host();
    let left_out: Vec<_> = Test::all()
        .filter(applies)
        .filter(|&test| spec.tests.iter().all(|plan| plan.test() != test))
        .map(Test::name)
        .collect();
    let mut lines = Vec::new();
    lines.extend((!spec.only.is_empty()).then(|| OTHER_DEVICES.into()));
    lines.extend((!spec.gpus).then(|| "GPUs (left out by --devices)".into()));
    lines.extend((!spec.host).then(|| "host memory and cores (left out by --devices)".into()));
    lines.extend(
        (!left_out.is_empty())
            .then(|| format!("{} (left out by the suite or --tests)", left_out.join(", "))),
    );

    let coverage = hosts
        .iter()
        .filter_map(|host| host.attempt(Purpose::First)?.coverage.as_ref());
    let (tested, total) = coverage.fold((0, 0), |sum, it| {
        (
            it.tested_bytes.saturating_add(sum.0),
            it.total_bytes.saturating_add(sum.1),
        )
    });
    if tested < total {
        let left = text::bytes(total - tested);
        let total = text::bytes(total);
        lines.push(format!(
            "{left} of the {total} of host memory (in use, kept free, or beyond the time budget)"
        ));
    }
    lines
}
