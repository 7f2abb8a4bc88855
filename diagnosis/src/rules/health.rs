//! What a device says of itself: its flags, and how fast its counters rose during its tests.

use fleet_proto::{Health, ratings};

use super::{Case, Judgement, logged, throttling, whereabouts};
use crate::codes;
use crate::{Attempt, Component, Confidence, Finding, Target, Verdict};

/// NVIDIA's figure for replacement. DCGM waits for 63.
const MOST_RETIRED_PAGES: u64 = 60;
/// DCGM's limit. A link retries these by itself.
const MOST_CRC_ERRORS_A_SECOND: f64 = 100.0;
const MOST_NVLINK_ERRORS_AN_HOUR: f64 = 1.0;
/// DCGM allows a link one replay in 10^12 bits, and its own PCIe test 80 in all.
const BITS_A_REPLAY: f64 = 1e12;
const REPLAYS_ALWAYS_ALLOWED: f64 = 80.0;
const HOUR_S: f64 = 3600.0;

struct Device<'c, 'a> {
    case: &'c Case<'a>,
    target: &'c Target<'a>,
    health: Health,
    /// The tests of its links count too.
    attempts: Vec<&'a Attempt>,
    seconds: f64,
    node: &'a str,
    place: String,
}

type Word = Option<(Finding, Verdict)>;

pub fn apply<'a>(case: &Case<'a>, target: &Target<'a>) -> Vec<Judgement> {
    let attempts: Vec<_> = target
        .node
        .attempts
        .iter()
        .filter(|attempt| attempt.task.device() == target.id)
        .collect();
    let device = Device {
        case,
        target,
        health: target.health(),
        seconds: attempts.iter().map(|attempt| attempt.seconds()).sum(),
        attempts,
        node: target.node.name(),
        place: whereabouts(target),
    };
    let mut words: Vec<_> = [device.beyond_repair(), device.uncorrected()]
        .into_iter()
        .flatten()
        .collect();
    let has_failed = !words.is_empty();
    words.extend(device.corrected());
    words.extend(device.repair_due().filter(|_| !has_failed));
    words.extend(
        [device.replays(), device.nvlink_errors(), device.slowdown()]
            .into_iter()
            .flatten(),
    );
    if target.gpu.is_none() {
        words
            .iter_mut()
            .for_each(|(finding, _)| finding.component = Some(Component::HostMemory));
    }

    let lines: Vec<_> = device
        .attempts
        .iter()
        .flat_map(|attempt| &attempt.clues)
        .collect();
    words.extend(logged::apply(target, &lines).filter(|_| !has_failed));
    if words.is_empty() {
        words.extend(device.recovery());
    }
    if let Some((first, _)) = words.first_mut() {
        *first = first
            .clone()
            .citing(lines.iter().map(|clue| clue.text.clone()));
    }
    words
        .into_iter()
        .map(|(finding, verdict)| Judgement::of_device(target, finding, verdict))
        .collect()
}

fn during(seconds: f64) -> String {
    format!(
        "in {}",
        fleet_proto::text::duration((seconds.max(1.0) as u64).saturating_mul(1000))
    )
}

impl Device<'_, '_> {
    fn rise(&self, counter: fn(&Health) -> Option<u64>) -> u64 {
        self.attempts
            .iter()
            .filter_map(|attempt| attempt.rise(counter))
            .fold(0, u64::saturating_add)
    }

    fn beyond_repair(&self) -> Word {
        let pages = self.health.retired_pages.unwrap_or(0);
        let reason = match self.health {
            Health {
                remap_failed: Some(true),
                ..
            } => "It has run out of spare rows".into(),
            Health {
                unrepairable_memory: Some(true),
                ..
            } => "The driver calls its memory unrepairable".into(),
            Health {
                sram_threshold_exceeded: Some(true),
                ..
            } => "Its on-chip SRAM is past the threshold of uncorrectable errors".into(),
            _ if pages >= MOST_RETIRED_PAGES => format!("It has retired {pages} pages"),
            _ => return None,
        };
        let summary = format!("{reason}, which meets NVIDIA's criterion for replacement.");
        let next_step = format!("Drain {} and replace {}.", self.node, self.place);
        Some((
            codes::MEMORY_BEYOND_REPAIR.finding(Confidence::Confirmed, summary, next_step),
            Verdict::Fail,
        ))
    }

    fn uncorrected(&self) -> Word {
        let errors =
            Some(self.rise(|health| health.ecc_uncorrected)).filter(|&errors| errors > 0)?;
        let summary =
            format!("Its count of uncorrectable memory errors rose by {errors} during the test.");
        let Self { node, place, .. } = self;
        let next_step = match self.target.gpu {
            Some(_) => format!(
                "Drain {node}. Reset the card, so that it retires the cells, and test it again. If this recurs, replace {place}."
            ),
            None => format!("Drain {node}. Replace the module that EDAC names."),
        };
        Some((
            codes::ECC_FAILED.finding(Confidence::Confirmed, summary, next_step),
            Verdict::Fail,
        ))
    }

    fn corrected(&self) -> Word {
        let limits = self.case.thresholds();
        let hours = if limits.corrected_errors_by_rate {
            (self.seconds / HOUR_S).max(1.0)
        } else {
            1.0
        };
        let errors = self.rise(|health| health.ecc_corrected);
        if (errors as f64) < limits.corrected_errors.max(1) as f64 * hours {
            return None;
        }
        let summary = format!(
            "ECC corrected {errors} errors {}. The results were right.",
            during(self.seconds)
        );
        let next_step = match self.target.gpu {
            Some(_) => format!(
                "Reset {}, so that it retires weak cells, and test it again. If this recurs, run NVIDIA's field diagnostic.",
                self.place
            ),
            None => {
                "Plan to replace the module that EDAC names, before an error comes that cannot be corrected."
                    .into()
            }
        };
        Some((
            codes::ECC_RISING.finding(Confidence::Confirmed, summary, next_step),
            Verdict::Suspect,
        ))
    }

    fn repair_due(&self) -> Word {
        let summary = match self.health {
            Health {
                repair_pending: Some(true),
                ..
            } => "It has found bad memory, and waits for a reset to retire it.",
            Health {
                part_repair_pending: Some(true),
                ..
            } => {
                "It has found a bad memory channel or TPC, and waits for a reset to bring in a spare."
            }
            _ => return None,
        };
        let next_step = format!("Reset {}, and test it again.", self.place);
        Some((
            codes::MEMORY_REPAIR_DUE.finding(Confidence::Confirmed, summary, next_step),
            Verdict::Suspect,
        ))
    }

    fn replays(&self) -> Word {
        let limits = self.case.thresholds();
        // A link of which nothing is known gets the allowance of the fastest.
        let generation = self
            .health
            .pcie_generation
            .or(self.health.pcie_max_generation)
            .unwrap_or(u32::MAX);
        let lanes = self
            .health
            .pcie_width
            .or(self.health.pcie_max_width)
            .unwrap_or(16);
        let bits = 1e9 * ratings::pcie_gigatransfers(generation) * f64::from(lanes) * self.seconds;
        let allowed = match limits.pcie_replays_by_rate {
            true => (bits / BITS_A_REPLAY).ceil().max(REPLAYS_ALWAYS_ALLOWED) as u64,
            false => limits.pcie_replays.saturating_sub(1),
        };
        let replays =
            Some(self.rise(|health| health.pcie_replays)).filter(|&replays| replays > allowed)?;
        let summary = format!(
            "Its PCIe link replayed {replays} packets {}, where {allowed} are allowed.",
            during(self.seconds)
        );
        let next_step = format!("Reseat {} and its riser.", self.place);
        Some((
            codes::PCIE_REPLAYS.finding(Confidence::Confirmed, summary, next_step),
            Verdict::Suspect,
        ))
    }

    fn nvlink_errors(&self) -> Word {
        let is_at_far_end =
            |it: &&Attempt| it.is_of_link() && it.task.devices.last() == Some(&self.target.id);
        let mut errors = self.rise(|health| health.nvlink_errors);
        let mut crc_errors = self.rise(|health| health.nvlink_crc_errors);
        let mut seconds = self.seconds;
        for link in self.target.node.attempts.iter().filter(is_at_far_end) {
            let rises = link.far_end.as_deref().copied().unwrap_or_default();
            errors = errors.saturating_add(rises.nvlink_errors);
            crc_errors = crc_errors.saturating_add(rises.nvlink_crc_errors);
            seconds += link.seconds();
        }
        let are_too_many = errors as f64 > MOST_NVLINK_ERRORS_AN_HOUR * seconds / HOUR_S
            || crc_errors as f64 > MOST_CRC_ERRORS_A_SECOND * seconds.max(1.0);
        // A card that is lost makes its sound neighbours count errors.
        if !are_too_many || self.target.node.has_lost_a_card() {
            return None;
        }
        let summary = format!(
            "Its NVLinks had {errors} replays, recoveries or bad packets and {crc_errors} CRC errors {}.",
            during(seconds)
        );
        let next_step = format!(
            "Reset the cards of {} and test again. If this recurs, have the bridge or the baseboard serviced.",
            self.node
        );
        Some((
            codes::NVLINK_ERRORS.finding(Confidence::Confirmed, summary, next_step),
            Verdict::Suspect,
        ))
    }

    fn slowdown(&self) -> Word {
        let mut windows = self.attempts.iter().map(|attempt| attempt.telemetry);
        let all =
            windows.find(|all| throttling::lasts(all.other_slowdown_readings, all.readings))?;
        let summary = format!(
            "The hardware halved its clocks or worse in {} of {} readings, and named neither heat nor the power brake.",
            all.other_slowdown_readings, all.readings
        );
        let next_step = format!(
            "Check the power cables and the cooling of {}, then test it again.",
            self.place
        );
        Some((
            codes::HARDWARE_SLOWDOWN.finding(Confidence::Likely, summary, next_step),
            Verdict::Suspect,
        ))
    }

    /// Where a test went wrong too, that says more.
    fn recovery(&self) -> Word {
        const REBOOTS: [u32; 2] = [2, 7];
        let action = self
            .health
            .recovery_action
            .filter(|&action| action != 0 && self.target.is_sound())?;
        let next_step = match REBOOTS.contains(&action) {
            true => format!("Reboot {}, and test it again.", self.node),
            false => format!(
                "Drain {}, reset {}, and test it again.",
                self.node, self.place
            ),
        };
        let summary = format!(
            "Its tests passed, but the driver asks for recovery action {action} before it is used. `nvidia-smi -q` names it."
        );
        Some((
            codes::RECOVERY_NEEDED.finding(Confidence::Confirmed, summary, next_step),
            Verdict::Untested,
        ))
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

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
