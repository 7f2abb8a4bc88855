//! What a device says of itself: its counters, and what the kernel logged of it during its tests.

use fleet_proto::Health;

use super::{Case, Judgement, whereabouts};
use crate::codes::{self, Code};
use crate::{Cause, Component, Confidence, Finding, Meanings, Target, Verdict, Weight};

/// NVIDIA's figure for replacement.
const MOST_RETIRED_PAGES: u64 = 60;
/// DCGM's limit. A link retries these by itself.
const MOST_CRC_ERRORS_A_SECOND: u64 = 100;

pub fn apply(case: &Case<'_>, target: &Target<'_>) -> Vec<Judgement> {
    let (health, limits, node, card) =
        (target.health(), case.thresholds(), target.node.name(), whereabouts(target));
    // The tests of its links count too.
    let attempts = || target.node.attempts.iter().filter(|attempt| attempt.task.device() == target.id);
    let rise = |counter: fn(&Health) -> Option<u64>| {
        attempts().filter_map(|attempt| attempt.rise(counter)).fold(0, u64::saturating_add)
    };
    let (corrected, uncorrected) = (rise(|it| it.ecc_corrected), rise(|it| it.ecc_uncorrected));
    let (replays, of_nvlink, crc) =
        (rise(|it| it.pcie_replays), rise(|it| it.nvlink_errors), rise(|it| it.nvlink_crc_errors));
    let seconds = attempts()
        .map(|it| it.telemetry.end_unix_ms.saturating_sub(it.telemetry.start_unix_ms) / 1000)
        .sum::<u64>();
    let part = if target.gpu.is_some() { card.clone() } else { "the module that EDAC names".into() };

    let mut judgements = Vec::new();
    let mut add = |holds: bool, code: Code, verdict, summary: String, next_step: String| {
        let mut finding = code.finding(Confidence::Confirmed, summary, next_step);
        finding.component =
            finding.component.map(|own| if target.gpu.is_some() { own } else { Component::HostMemory });
        judgements.extend(holds.then(|| Judgement::of_device(target, finding, verdict)));
    };
    let pages = health.retired_pages.unwrap_or(0);
    let beyond_repair = match (health.remap_failed, health.sram_threshold_exceeded) {
        (Some(true), _) => Some("It has run out of spare rows".to_owned()),
        (_, Some(true)) => Some("Its on-chip SRAM is past the threshold of uncorrectable errors".to_owned()),
        _ => (pages >= MOST_RETIRED_PAGES).then(|| format!("It has retired {pages} pages")),
    };
    let summary = format!(
        "{}, which meets NVIDIA's criterion for replacement.",
        beyond_repair.clone().unwrap_or_default()
    );
    add(
        beyond_repair.is_some(),
        codes::MEMORY_BEYOND_REPAIR,
        Verdict::Fail,
        summary,
        format!("Drain {node} and replace {card}."),
    );
    let mend = if target.gpu.is_some() {
        "Reset the card, so that it retires the cells, and test it again. If this recurs, replace"
    } else {
        "Replace"
    };
    let summary = format!("Its count of uncorrectable memory errors rose by {uncorrected} during the test.");
    add(uncorrected > 0, codes::ECC_FAILED, Verdict::Fail, summary, format!("Drain {node}. {mend} {part}."));
    let summary = format!("ECC corrected {corrected} errors during the test. The results were right.");
    add(
        corrected >= limits.corrected_errors.max(1),
        codes::ECC_RISING,
        Verdict::Suspect,
        summary,
        format!("Plan to replace {part}, before an error comes that cannot be corrected."),
    );
    let due = health.repair_pending == Some(true) && uncorrected == 0 && beyond_repair.is_none();
    add(
        due,
        codes::MEMORY_REPAIR_DUE,
        Verdict::Suspect,
        "It has found bad memory, and waits for a reset to retire it.".into(),
        format!("Reset {card}, and test it again."),
    );
    let summary = format!("Its PCIe link replayed {replays} packets during the test.");
    add(
        replays >= limits.pcie_replays.max(1),
        codes::PCIE_REPLAYS,
        Verdict::Suspect,
        summary,
        format!("Reseat {card} and its riser."),
    );
    let summary =
        format!("Its NVLinks had {of_nvlink} replays or recoveries and {crc} CRC errors during the test.");
    let next_step = format!(
        "Reset the cards of {node} and test again. If this recurs, have the bridge or the baseboard serviced."
    );
    add(
        of_nvlink > 0 || crc > MOST_CRC_ERRORS_A_SECOND * seconds.max(1),
        codes::NVLINK_ERRORS,
        Verdict::Suspect,
        summary,
        next_step,
    );

    let lines: Vec<_> = attempts().flat_map(|attempt| &attempt.clues).collect();
    let is_told = judgements.iter().any(|it| it.verdict == Verdict::Fail)
        || target.ended(fleet_proto::ending::Kind::CardLost).is_some();
    let of_hardware = lines.iter().find_map(|&clue| {
        let count = lines
            .iter()
            .filter(|other| other.code == clue.code)
            .map(|other| other.count)
            .fold(0, u64::saturating_add);
        let meaning = Meanings::built_in().of(&fleet_proto::Clue { count, ..clue.clone() })?;
        // A switch or a disk that fails while the host is tested is not the host's memory or processor.
        let is_own =
            target.gpu.is_some() || matches!(meaning.component, Some(Component::HostMemory | Component::Cpu));
        Some(meaning).filter(|it| it.role == Weight::Cause && it.cause == Cause::Hardware && is_own)
    });
    if let Some(meaning) = of_hardware.filter(|_| !is_told) {
        let harmless_so_far = meaning.serious_from.is_some() || meaning.code == "memory-repair-pending";
        let finding = Finding {
            next_step: meaning.next_step.replace("NODE", node),
            ..meaning.finding(Confidence::Confirmed)
        };
        judgements.push(Judgement::of_device(
            target,
            finding,
            if harmless_so_far { Verdict::Suspect } else { Verdict::Fail },
        ));
    }
    if let Some(first) = judgements.first_mut() {
        first.finding = first.finding.clone().citing(lines.iter().map(|clue| clue.text.clone()));
    }
    judgements
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn only_a_rise_during_the_test_counts_and_only_an_xid_that_blames_the_card() {
        check("a/gpu0 corrected:3; a/gpu1 corrected:500", "ecc-rising a/gpu1", "pass suspect");
        check(
            "a/gpu0 uncorrected:1 crashed; a/host uncorrected:1",
            "ecc-failed a/gpu0; ecc-failed a/host",
            "fail fail",
        );
        check("a/gpu0 xid:45 xid:43 xid:31; a/gpu1 xid:74", "nvlink-failed a/gpu1", "pass fail");
    }
}
