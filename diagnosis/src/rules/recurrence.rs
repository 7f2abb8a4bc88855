//! Wrong values, hangs and crashes of one device.
//!
//! The device fails only if its trouble recurs in a new process while a control stays clean.

use fleet_proto::ending::Kind;
use fleet_proto::stress::Purpose;

use super::symptom::{self, Symptom};
use super::wording::{account, coolest_error_c, soak_first, whereabouts};
use super::{Case, Judgement};
use crate::{Attempt, Code, Component, Confidence, Finding, Target, Trouble, Verdict};

/// Errors that begin this far above the starting temperature may be due to heat.
const HEAT_ONSET_MARGIN_C: i32 = 20;
/// CUDA's errors for an illegal address, a stack error, an illegal instruction, a misaligned
/// address, a wrong address space and an invalid program counter. An SM raises each of them.
const CUDA_ERRORS_OF_AN_SM: [u32; 6] = [700, 714, 715, 716, 717, 718];

/// Judges a device by its tests, or returns `None` if nothing went wrong in them.
pub(super) fn judge(case: &Case<'_>, target: &Target<'_>) -> Option<Judgement> {
    let (finding, verdict) = if target.ended(Kind::CardLost).is_some() {
        (lost(target), Verdict::Fail)
    } else {
        weigh(case, target)?
    };
    let own_accounts = target.attempts().map(|attempt| account(target, attempt));
    let control = case.control(target);
    let control_account = control.map(|control| account(control.device, control.attempt));
    let finding = finding.citing(own_accounts.chain(control_account));

    let mut judgement = Judgement::of_device(target, finding, verdict);
    if verdict == Verdict::Untested {
        // Nothing has shown that the trouble follows the device.
        judgement.finding.follows.clear();
    }
    Some(judgement)
}

fn lost(target: &Target<'_>) -> Finding {
    let summary = "The driver reports that the card has fallen off the bus.";
    let next_step = format!(
        "Power {} off, reseat {} and its power cables, and test it again.",
        target.node.name(),
        whereabouts(target)
    );
    Code::DeviceLost.finding(Confidence::Confirmed, summary, next_step)
}

/// The trouble to judge a device by. Wrong values say more than a hang or a crash does.
fn main_trouble(target: &Target<'_>) -> Option<Trouble> {
    let troubles = || target.attempts().filter_map(Attempt::trouble);
    if troubles().any(|trouble| trouble == Trouble::WrongResults) {
        return Some(Trouble::WrongResults);
    }
    troubles().next()
}

fn symptom_of(target: &Target<'_>, trouble: Trouble) -> Symptom {
    let (code, summary) = match trouble {
        Trouble::WrongResults => return symptom::of(target),
        Trouble::Hung => (Code::DeviceHangs, "Kernels hang on this card"),
        Trouble::Crashed => (Code::DeviceCrashes, "Kernels crash on this card"),
    };
    let crash = target.ended(Kind::Crashed);
    let component = match crash.and_then(|crash| crash.cuda_error) {
        Some(error) if CUDA_ERRORS_OF_AN_SM.contains(&error) => Component::Compute,
        _ => Component::Device,
    };
    Symptom {
        code,
        component,
        summary: summary.into(),
        is_localised: false,
    }
}

fn weigh(case: &Case<'_>, target: &Target<'_>) -> Option<(Finding, Verdict)> {
    let trouble = main_trouble(target)?;
    let symptom = symptom_of(target, trouble);
    let retest = target.attempt(Purpose::Retest);
    let passed_alone = retest.is_some_and(Attempt::is_clean);
    let came_again = target.attempts().filter_map(Attempt::trouble).count() > 1;
    // Errors that come only while other cards are loaded may be the power supply's, unless they
    // keep to one place or one bit.
    let is_its_own =
        !passed_alone || symptom::recurs_in_place(target) || symptom::only_bit(target).is_some();

    if !(came_again && is_its_own) {
        let what_followed = match (passed_alone, came_again) {
            (true, true) => "it came again only with the node's other cards loaded",
            (true, false) => "a retest did not repeat it",
            (false, _) => "no retest was completed",
        };
        return Some(unconfirmed(target, trouble, &symptom, what_followed));
    }
    let control = case.clean_control(target);
    if control.is_none() && !symptom.is_localised {
        return Some((without_control(target, &symptom), Verdict::Untested));
    }
    Some((confirmed(target, trouble, &symptom, control), Verdict::Fail))
}

/// For trouble that the device did not repeat by itself.
fn unconfirmed(
    target: &Target<'_>,
    trouble: Trouble,
    symptom: &Symptom,
    what_followed: &str,
) -> (Finding, Verdict) {
    let next_step = soak_first(target);
    let stopped = match trouble {
        Trouble::Hung => "hung",
        Trouble::Crashed => "crashed",
        Trouble::WrongResults => {
            let summary = format!("{}, but {what_followed}.", symptom.summary);
            let mut finding =
                Code::ErrorNotConfirmed.finding(Confidence::Possible, summary, next_step);
            finding.component = Some(symptom.component);
            return (finding, Verdict::Suspect);
        }
    };
    let summary = format!(
        "A test {stopped} once, and {what_followed}. That alone does not show that the card is bad."
    );
    let finding = Code::FailureUnexplained.finding(Confidence::Possible, summary, next_step);
    (finding, Verdict::Untested)
}

/// For trouble that recurred, and that the software could have caused just as well.
fn without_control(target: &Target<'_>, symptom: &Symptom) -> Finding {
    let summary = format!(
        "{}, in a new process too. No sound device with the same software ran beside it, so \
         either the hardware or the software may be at fault.",
        symptom.summary
    );
    let node = target.node.name();
    let next_step = format!("Test {node} together with a sound node that has the same driver.");
    Code::FailureUnexplained.finding(Confidence::Possible, summary, next_step)
}

/// For trouble that recurred while a control, or the rest of the device, stayed clean.
fn confirmed(
    target: &Target<'_>,
    trouble: Trouble,
    symptom: &Symptom,
    control: Option<&Target<'_>>,
) -> Finding {
    let mut summary = format!("{}.", symptom.summary);
    if let Some(celsius) = onset_temperature(target) {
        summary += &format!(" The first errors came at {celsius} C.");
    }
    let clean = control.map_or("the rest of the device", |control| &control.id);
    summary += &format!(" It recurred in a new process, while {clean} stayed clean.");

    // With no pattern to tie it to the card, it may follow whatever the control did not share.
    let confounded_with = match control {
        Some(control) if !symptom.is_localised => differences(target, control),
        _ => Vec::new(),
    };
    let confidence = if confounded_with.is_empty() {
        Confidence::Confirmed
    } else {
        Confidence::Likely
    };
    let next_step = repair(target, trouble, symptom.component);
    Finding {
        component: Some(symptom.component),
        confounded_with,
        ..symptom.code.finding(confidence, summary, next_step)
    }
}

/// The temperature at which errors began, if the device was sound while it was much cooler.
fn onset_temperature(target: &Target<'_>) -> Option<i32> {
    let coolest_c = target.attempts().filter_map(coolest_error_c).min()?;
    let first = target.attempt(Purpose::First)?;
    let start_c = first.telemetry.temperature_c?.min as i32;
    (coolest_c > start_c.saturating_add(HEAT_ONSET_MARGIN_C)).then_some(coolest_c)
}

/// The factors in which a control differs from the device that it is the control of.
fn differences(target: &Target<'_>, control: &Target<'_>) -> Vec<String> {
    let mut factors = Vec::new();
    if control.node.name() != target.node.name() {
        factors.push("node".into());
    }
    if control.model() != target.model() {
        factors.extend(["arch".into(), "model".into()]);
    }
    factors
}

/// The next step for a confirmed fault.
fn repair(target: &Target<'_>, trouble: Trouble, component: Component) -> String {
    let node = target.node.name();
    let card = whereabouts(target);
    if component == Component::HostMemory {
        format!(
            "Drain {node}, and find the module to replace with EDAC or a boot-time memory test."
        )
    } else if component == Component::Pcie {
        format!(
            "Drain {node}, and reseat {card} and its riser. If this recurs, try it in another slot."
        )
    } else if target.gpu.is_none() {
        format!("Drain {node}, and have its processor replaced.")
    } else if trouble == Trouble::WrongResults {
        format!("Drain {node} and replace {card}.")
    } else {
        format!("Drain and reboot {node}, then test it again. If this recurs, replace {card}.")
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn one_error_makes_a_suspect_and_a_repeat_a_failure() {
        check(
            "a/gpu0 bit:64; a/gpu0 retest ok",
            "error-not-confirmed a/gpu0",
            "suspect",
        );
        check(
            "a/gpu0 bit:64; a/gpu0 retest cancelled",
            "error-not-confirmed a/gpu0",
            "suspect",
        );
        check(
            "a/gpu0 bit:64; a/gpu0 retest bit:64",
            "memory-stuck-bit a/gpu0",
            "fail",
        );
        check(
            "a/host sm:1; a/host retest sm:1",
            "compute-bad-unit a/host",
            "fail",
        );
        check(
            "a/gpu0 sm:1; a/gpu0 retest sm:7",
            "failure-unexplained a/gpu0",
            "untested",
        );
    }

    #[test]
    fn a_hang_or_a_crash_needs_a_clean_control_with_the_same_driver() {
        check(
            "a/gpu0 hung; a/gpu0 retest hung; b/gpu0 ok; b/gpu0 control:a/gpu0",
            "device-hangs a/gpu0",
            "fail pass",
        );
        check(
            "a/gpu0 crashed; a/gpu0 retest crashed; b/gpu0 ok; b/gpu0 control:a/gpu0",
            "device-crashes a/gpu0",
            "fail pass",
        );
        check(
            "a/gpu0 hung; a/gpu0 retest hung",
            "failure-unexplained a/gpu0",
            "untested",
        );
        check(
            "a/gpu0 hung; a/gpu0 retest hung; new/gpu0 ok; new/gpu0 control:a/gpu0",
            "failure-unexplained a/gpu0",
            "untested pass",
        );
        check(
            "a/gpu0 hung; a/gpu0 retest hung; b/gpu0 ok; b/gpu0 control:a/gpu0 cancelled",
            "failure-unexplained a/gpu0",
            "untested pass",
        );
        check(
            "a/gpu0 crashed; a/gpu0 retest ok; b/gpu0 ok; b/gpu0 control:a/gpu0",
            "failure-unexplained a/gpu0",
            "untested pass",
        );
    }

    #[test]
    fn a_control_on_another_node_leaves_the_node_in_question() {
        let hang = |control: &str| {
            let log =
                format!("a/gpu0 hung; a/gpu0 retest hung; {control} ok; {control} control:a/gpu0");
            let finding = check(&log, "device-hangs a/gpu0", "fail pass")
                .findings
                .remove(0);
            format!("{} {:?}", finding.confidence, finding.confounded_with)
        };
        assert_eq!(
            [hang("a/gpu1"), hang("b/gpu0")],
            ["confirmed []", "likely [\"node\"]"]
        );
    }

    #[test]
    fn only_cards_that_passed_are_said_to_have() {
        let log =
            "a/gpu0 bit:8; a/gpu0 retest bit:8; a/gpu1 ok; a/gpu2 corrected:500; a/gpu3 covered:50";
        let report = crate::fixture::report(log);
        assert!(
            report.findings[0]
                .summary
                .ends_with(" 1 other card of this model passed."),
            "{:?}",
            report.findings[0]
        );
    }

    #[test]
    fn a_hang_is_retested_beside_sound_cards_and_a_stuck_bit_alone() {
        let finding = |log| crate::fixture::report(log).findings.remove(0);
        let hang = finding("a/gpu0 hung; a/gpu0 retest hung");
        assert!(hang.needs_peers());
        assert_eq!(
            hang.replay.unwrap(),
            "fleetctl burn-in --retest 0 --only a/gpu0"
        );
        let stuck_bit = finding("a/gpu0 bit:8; a/gpu0 retest bit:8");
        assert!(!stuck_bit.needs_peers());
        assert!(stuck_bit.replay.unwrap().contains("--seed"));
    }

    #[test]
    fn the_hardwares_own_word_needs_no_retest() {
        check("a/gpu0 lost; a/gpu1 ok", "device-lost a/gpu0", "fail pass");
    }

    #[test]
    fn a_control_with_no_cublas_says_nothing_of_a_crash_that_may_be_the_librarys() {
        let log = |control: &str| {
            format!(
                "a/gpu0 h100 cublas crashed; b/gpu0 h100 {control}; a/gpu0 retest crashed; \
                 b/gpu0 control:a/gpu0"
            )
        };
        check(&log("cublas"), "device-crashes a/gpu0", "fail pass");
        check(&log(""), "failure-unexplained a/gpu0", "untested pass");
    }
}
