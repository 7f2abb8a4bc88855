//! What a device reports of itself: its flags, and how fast its counters rose during its tests.

use fleet_proto::{Health, ratings, text};

use super::wording::whereabouts;
use super::{Case, Judgement, logged, throttling};
use crate::{Attempt, Code, Component, Confidence, Finding, Target, Verdict};

/// NVIDIA replaces a card that has retired this many pages. DCGM waits for 63.
const RETIRED_PAGES_FOR_REPLACEMENT: u64 = 60;
/// DCGM's limit for NVLink CRC errors, which a link retries by itself.
const MOST_CRC_ERRORS_PER_SECOND: f64 = 100.0;
const MOST_NVLINK_ERRORS_PER_HOUR: f64 = 1.0;
/// DCGM allows a PCIe link one replay in this many bits.
const BITS_PER_REPLAY: f64 = 1e12;
/// DCGM's own PCIe test allows this many replays, however short it is.
const REPLAYS_ALWAYS_ALLOWED: f64 = 80.0;
const MOST_PCIE_LANES: u32 = 16;
/// NVML's number for "no recovery is needed".
const NO_RECOVERY_ACTION: u32 = 0;
/// NVML's numbers for the recovery actions that a reset of the card does not satisfy.
const RECOVERY_ACTIONS_THAT_REBOOT: [u32; 2] = [2, 7];
const SECONDS_PER_HOUR: f64 = 3600.0;

/// One device, with what every check below needs to know of it.
struct Device<'c, 'a> {
    case: &'c Case<'a>,
    target: &'c Target<'a>,
    health: Health,
    /// All its tests, those of its links included.
    attempts: Vec<&'a Attempt>,
    /// How long those took in all.
    seconds: f64,
    node: &'a str,
    /// How a next step names it.
    place: String,
}

/// Judges a device by its flags, its counters and the kernel's log.
pub(super) fn judge<'a>(case: &Case<'a>, target: &Target<'a>) -> Vec<Judgement> {
    let device = Device::new(case, target);
    let mut judgements = Vec::new();
    judgements.extend(device.beyond_repair());
    judgements.extend(device.uncorrected_errors());
    let has_failed = !judgements.is_empty();
    judgements.extend(device.corrected_errors());
    if !has_failed {
        judgements.extend(device.repair_due());
    }
    judgements.extend(device.pcie_replays());
    judgements.extend(device.nvlink_errors());
    judgements.extend(device.slowdown());
    if target.gpu.is_none() {
        // A host's only counters are those of its memory.
        for judgement in &mut judgements {
            judgement.finding.component = Some(Component::HostMemory);
        }
    }

    let attempts = device.attempts.iter();
    let clues: Vec<_> = attempts.flat_map(|attempt| &attempt.clues).collect();
    if !has_failed {
        judgements.extend(logged::judge(target, &clues));
    }
    if judgements.is_empty() {
        judgements.extend(device.recovery());
    }
    if let Some(first) = judgements.first_mut() {
        let lines = clues.iter().map(|clue| clue.text.clone());
        first.finding = first.finding.clone().citing(lines);
    }
    judgements
}

/// A time for a sentence, in whole seconds and at least one.
fn duration(seconds: f64) -> String {
    text::duration((seconds.max(1.0) as u64).saturating_mul(1000))
}

impl<'c, 'a> Device<'c, 'a> {
    fn new(case: &'c Case<'a>, target: &'c Target<'a>) -> Self {
        let is_own = |attempt: &&Attempt| target.id == *attempt.task.device();
        let attempts: Vec<_> = target.node.attempts.iter().filter(is_own).collect();
        Self {
            case,
            target,
            health: target.health(),
            seconds: attempts.iter().map(|attempt| attempt.seconds()).sum(),
            attempts,
            node: target.node.name(),
            place: whereabouts(target),
        }
    }

    fn blame(&self, finding: Finding, verdict: Verdict) -> Judgement {
        Judgement::of_device(self.target, finding, verdict)
    }

    /// How far a counter rose over all its tests.
    fn rise(&self, counter: fn(&Health) -> Option<u64>) -> u64 {
        self.attempts
            .iter()
            .filter_map(|attempt| attempt.rise(counter))
            .fold(0, u64::saturating_add)
    }

    fn beyond_repair(&self) -> Option<Judgement> {
        let pages = self.health.retired_pages.unwrap_or(0);
        let reason = if self.health.remap_failed == Some(true) {
            "It has run out of spare rows".into()
        } else if self.health.unrepairable_memory == Some(true) {
            "The driver calls its memory unrepairable".into()
        } else if self.health.sram_threshold_exceeded == Some(true) {
            "Its on-chip SRAM is past the threshold of uncorrectable errors".into()
        } else if pages >= RETIRED_PAGES_FOR_REPLACEMENT {
            format!("It has retired {pages} pages")
        } else {
            return None;
        };
        let summary = format!("{reason}, which meets NVIDIA's criterion for replacement.");
        let next_step = format!("Drain {} and replace {}.", self.node, self.place);
        let finding = Code::MemoryBeyondRepair.finding(Confidence::Confirmed, summary, next_step);
        Some(self.blame(finding, Verdict::Fail))
    }

    fn uncorrected_errors(&self) -> Option<Judgement> {
        let errors = self.rise(|health| health.ecc_uncorrected);
        if errors == 0 {
            return None;
        }
        let summary =
            format!("Its count of uncorrectable memory errors rose by {errors} during the test.");
        let Self { node, place, .. } = self;
        let next_step = match self.target.gpu {
            Some(_) => format!(
                "Drain {node}. Reset the card, so that it retires the cells, and test it again. \
                 If this recurs, replace {place}."
            ),
            None => format!("Drain {node}. Replace the module that EDAC names."),
        };
        let finding = Code::EccFailed.finding(Confidence::Confirmed, summary, next_step);
        Some(self.blame(finding, Verdict::Fail))
    }

    fn corrected_errors(&self) -> Option<Judgement> {
        let thresholds = self.case.thresholds();
        let mut too_many = thresholds.corrected_errors.max(1) as f64;
        if thresholds.corrected_errors_by_rate {
            // A shorter test is allowed a whole hour's errors.
            too_many *= (self.seconds / SECONDS_PER_HOUR).max(1.0);
        }
        let errors = self.rise(|health| health.ecc_corrected);
        if (errors as f64) < too_many {
            return None;
        }
        let summary = format!(
            "ECC corrected {errors} errors in {}. The results were right.",
            duration(self.seconds)
        );
        let next_step = match self.target.gpu {
            Some(_) => format!(
                "Reset {}, so that it retires weak cells, and test it again. If this recurs, run \
                 NVIDIA's field diagnostic.",
                self.place
            ),
            None => "Plan to replace the module that EDAC names, before it has an uncorrectable \
                     error."
                .into(),
        };
        let finding = Code::EccRising.finding(Confidence::Confirmed, summary, next_step);
        Some(self.blame(finding, Verdict::Suspect))
    }

    fn repair_due(&self) -> Option<Judgement> {
        let summary = if self.health.repair_pending == Some(true) {
            "It has found bad memory, and waits for a reset to retire it."
        } else if self.health.part_repair_pending == Some(true) {
            "It has found a bad memory channel or TPC, and waits for a reset to bring in a spare."
        } else {
            return None;
        };
        let next_step = format!("Reset {}, and test it again.", self.place);
        let finding = Code::MemoryRepairDue.finding(Confidence::Confirmed, summary, next_step);
        Some(self.blame(finding, Verdict::Suspect))
    }

    fn allowed_pcie_replays(&self) -> u64 {
        let thresholds = self.case.thresholds();
        if !thresholds.pcie_replays_by_rate {
            return thresholds.pcie_replays.saturating_sub(1);
        }
        // A link of which nothing is known gets the allowance of the fastest.
        let generation = self.health.pcie_generation;
        let generation = generation.or(self.health.pcie_max_generation);
        let gigatransfers = ratings::pcie_gigatransfers(generation.unwrap_or(u32::MAX));
        let lanes = self.health.pcie_width.or(self.health.pcie_max_width);
        let lanes = f64::from(lanes.unwrap_or(MOST_PCIE_LANES));
        let bits = 1e9 * gigatransfers * lanes * self.seconds;
        (bits / BITS_PER_REPLAY).ceil().max(REPLAYS_ALWAYS_ALLOWED) as u64
    }

    fn pcie_replays(&self) -> Option<Judgement> {
        let allowed = self.allowed_pcie_replays();
        let replays = self.rise(|health| health.pcie_replays);
        if replays <= allowed {
            return None;
        }
        let summary = format!(
            "Its PCIe link replayed {replays} packets in {}, where {allowed} are allowed.",
            duration(self.seconds)
        );
        let next_step = format!("Reseat {} and its riser.", self.place);
        let finding = Code::PcieReplays.finding(Confidence::Confirmed, summary, next_step);
        Some(self.blame(finding, Verdict::Suspect))
    }

    fn nvlink_errors(&self) -> Option<Judgement> {
        let mut errors = self.rise(|health| health.nvlink_errors);
        let mut crc_errors = self.rise(|health| health.nvlink_crc_errors);
        let mut seconds = self.seconds;
        // A link's test is filed under its first card, with what the second one counted.
        let ends_here = |attempt: &&Attempt| {
            attempt.is_of_link()
                && attempt
                    .task
                    .devices
                    .last()
                    .is_some_and(|far| *far == self.target.id)
        };
        for link in self.target.node.attempts.iter().filter(ends_here) {
            let rises = link.far_end.as_deref().copied().unwrap_or_default();
            errors = errors.saturating_add(rises.nvlink_errors);
            crc_errors = crc_errors.saturating_add(rises.nvlink_crc_errors);
            seconds += link.seconds();
        }
        let are_too_many = errors as f64 > MOST_NVLINK_ERRORS_PER_HOUR * seconds / SECONDS_PER_HOUR
            || crc_errors as f64 > MOST_CRC_ERRORS_PER_SECOND * seconds.max(1.0);
        // A card that is lost makes its sound neighbours count errors.
        if !are_too_many || self.target.node.has_lost_a_card() {
            return None;
        }
        let summary = format!(
            "Its NVLinks had {errors} replays, recoveries or bad packets and {crc_errors} CRC \
             errors in {}.",
            duration(seconds)
        );
        let next_step = format!(
            "Reset the cards of {} and test again. If this recurs, have the bridge or the \
             baseboard serviced.",
            self.node
        );
        let finding = Code::NvlinkErrors.finding(Confidence::Confirmed, summary, next_step);
        Some(self.blame(finding, Verdict::Suspect))
    }

    fn slowdown(&self) -> Option<Judgement> {
        let mut windows = self.attempts.iter().map(|attempt| &attempt.telemetry);
        let slowed = windows
            .find(|window| throttling::lasts(window.other_slowdown_readings, window.readings))?;
        let summary = format!(
            "The hardware cut its clocks to half or less in {} of {} readings. It gave neither \
             heat nor the power brake as the reason.",
            slowed.other_slowdown_readings, slowed.readings
        );
        let next_step = format!(
            "Check the power cables and the cooling of {}, then test it again.",
            self.place
        );
        let finding = Code::HardwareSlowdown.finding(Confidence::Likely, summary, next_step);
        Some(self.blame(finding, Verdict::Suspect))
    }

    /// Only for a device that passed: a test that went wrong says more than the driver's request.
    fn recovery(&self) -> Option<Judgement> {
        let action = self.health.recovery_action?;
        if action == NO_RECOVERY_ACTION || !self.target.is_sound() {
            return None;
        }
        let Self { node, place, .. } = self;
        let next_step = if RECOVERY_ACTIONS_THAT_REBOOT.contains(&action) {
            format!("Reboot {node}, and test it again.")
        } else {
            format!("Drain {node}, reset {place}, and test it again.")
        };
        let summary = format!(
            "Its tests passed, but the driver asks for recovery action {action} before it is \
             used. `nvidia-smi -q` names it."
        );
        let finding = Code::RecoveryNeeded.finding(Confidence::Confirmed, summary, next_step);
        Some(self.blame(finding, Verdict::Untested))
    }
}

#[cfg(test)]
mod tests {
    use crate::Evidence;
    use crate::fixture::{check, check_with};

    #[test]
    fn a_failed_remap_fails_the_card_and_hides_its_pending_repair() {
        let fail_remap = |evidence: &mut Evidence| {
            let health = &mut evidence.nodes.get_mut("a").unwrap().attempts[0].health;
            health.remap_failed = Some(true);
            health.repair_pending = Some(true);
        };
        check_with(
            "a/gpu0 ok",
            fail_remap,
            "memory-beyond-repair a/gpu0",
            "fail",
        );
    }

    #[test]
    fn only_a_rise_during_the_test_counts() {
        check(
            "a/gpu0 corrected:3; a/gpu1 corrected:500",
            "ecc-rising a/gpu1",
            "pass suspect",
        );
        check(
            "a/gpu0 uncorrected:1 crashed; a/host uncorrected:1",
            "ecc-failed a/gpu0; ecc-failed a/host",
            "fail fail",
        );
    }

    #[test]
    fn counters_are_judged_by_the_length_of_the_test_and_the_speed_of_the_link() {
        let soak = "minutes:240";
        check(
            &format!("a/gpu0 {soak} corrected:300; a/gpu1 {soak} corrected:500"),
            "ecc-rising a/gpu1",
            "pass suspect",
        );
        let gen5 = format!(
            "a/gpu0 {soak} generation:5 replays:7000; a/gpu1 {soak} generation:5 replays:7500"
        );
        check(&gen5, "pcie-replays a/gpu1", "pass suspect");
        check(
            &format!("a/gpu0 {soak} generation:4 replays:7000"),
            "pcie-replays a/gpu0",
            "suspect",
        );
        check(
            "a/gpu0 minutes:1 generation:3 replays:80; a/gpu1 minutes:1 generation:5 replays:81",
            "pcie-replays a/gpu1",
            "pass suspect",
        );
    }

    #[test]
    fn a_slowdown_that_names_no_reason_counts_when_it_lasts() {
        check(
            "a/gpu0 minutes:1 halved:20; a/gpu1 minutes:1 halved:400",
            "hardware-slowdown a/gpu1",
            "pass suspect",
        );
    }
}
