//! One device's trouble: it fails only if that recurs in a new process while a control stays clean.

use fleet_proto::ending::Kind;
use fleet_proto::stress::Purpose;

use super::symptom::{self, Symptom};
use super::{Case, Judgement, account, shared_failure, whereabouts};
use crate::{Component, Confidence, Finding, Target, Trouble, Verdict, codes};

pub fn apply(case: &Case<'_>, target: &Target<'_>) -> Option<Judgement> {
    let (finding, verdict) = match target.ended(Kind::CardLost) {
        Some(_) => lost(target),
        None => weigh(case, target)?,
    };
    let control = case
        .controls
        .get(&*target.id)
        .map(|(control, attempt)| account(control, attempt));
    let accounts = target
        .attempts()
        .map(|attempt| account(target, attempt))
        .chain(control);
    let mut finding = Finding {
        replay: Some(case.replay(
            std::slice::from_ref(&target.id),
            verdict == Verdict::Untested || !wrong_values(target),
        )),
        ..finding.on_device(&target.id).citing(accounts)
    };
    if verdict == Verdict::Untested {
        finding.follows.clear();
    }
    Some(Judgement {
        finding,
        verdict,
        devices: vec![target.id.clone()],
    })
}

fn wrong_values(target: &Target<'_>) -> bool {
    target
        .attempts()
        .any(|attempt| attempt.trouble() == Some(Trouble::WrongResults))
}

/// An SM makes the addresses and decodes the instructions that these errors are about.
fn faulted_in_an_sm(target: &Target<'_>) -> bool {
    target
        .ended(Kind::Crashed)
        .is_some_and(|ending| matches!(ending.cuda_error, Some(700 | 714..=718)))
}

fn lost(target: &Target<'_>) -> (Finding, Verdict) {
    let next_step = format!(
        "Power {} off, reseat {} and its power cables, and test it again.",
        target.node.name(),
        whereabouts(target)
    );
    (
        codes::DEVICE_LOST.finding(
            Confidence::Confirmed,
            "The driver reports that the card has fallen off the bus.",
            next_step,
        ),
        Verdict::Fail,
    )
}

fn weigh(case: &Case<'_>, target: &Target<'_>) -> Option<(Finding, Verdict)> {
    let first = target.attempts().find_map(|attempt| attempt.trouble())?;
    let retest = target.attempt(Purpose::Retest);
    let passed_alone = retest.is_some_and(|retest| retest.is_clean());
    let wrong_values = wrong_values(target);
    let stopped = |code, summary: &str| Symptom {
        code,
        component: if faulted_in_an_sm(target) {
            Component::Compute
        } else {
            Component::Device
        },
        summary: summary.into(),
        localised: false,
    };
    let symptom = match first {
        _ if wrong_values => symptom::of(target),
        Trouble::Hung => stopped(codes::DEVICE_HANGS, "Kernels hang on this card"),
        _ => stopped(codes::DEVICE_CRASHES, "Kernels crash on this card"),
    };
    // Errors that come only in company may be the supply's, unless they keep to one place or one bit.
    let is_own = !passed_alone
        || shared_failure::recurs_in_place(target)
        || symptom::only_bit(target).is_some();
    let came_again = target
        .attempts()
        .filter(|attempt| attempt.trouble().is_some())
        .count()
        > 1;
    let recurred = came_again && is_own;
    let control = case.clean_control(target);
    let Symptom { summary, .. } = &symptom;
    let node = target.node.name();

    if recurred && (control.is_some() || symptom.localised) {
        return Some((
            confirmed(target, &symptom, control, wrong_values),
            Verdict::Fail,
        ));
    }
    if recurred {
        let summary = format!(
            "{summary}, in a new process too. No sound device with the same software ran beside it, so the hardware cannot be told from the software."
        );
        let next_step = format!("Test {node} together with a sound node that has the same driver.");
        return Some((
            codes::FAILURE_UNEXPLAINED.finding(Confidence::Possible, summary, next_step),
            Verdict::Untested,
        ));
    }
    let outcome = match (passed_alone, came_again) {
        (true, true) => "it came again only with the node's other cards loaded",
        (true, false) => "a retest did not repeat it",
        (false, _) => "no retest was completed",
    };
    let next_step = format!("Test {node} again with --suite soak before anything is replaced.");
    if !wrong_values {
        let summary = format!(
            "A test {} once, and {outcome}. That alone says nothing of the card.",
            if first == Trouble::Hung {
                "hung"
            } else {
                "crashed"
            }
        );
        return Some((
            codes::FAILURE_UNEXPLAINED.finding(Confidence::Possible, summary, next_step),
            Verdict::Untested,
        ));
    }
    let finding = codes::ERROR_NOT_CONFIRMED.finding(
        Confidence::Possible,
        format!("{summary}, but {outcome}."),
        next_step,
    );
    Some((
        Finding {
            component: Some(symptom.component),
            ..finding
        },
        Verdict::Suspect,
    ))
}

fn confirmed(
    target: &Target<'_>,
    symptom: &Symptom,
    control: Option<&Target<'_>>,
    wrong_values: bool,
) -> Finding {
    let node = target.node.name();
    let card = whereabouts(target);
    let next_step = match symptom.component {
        Component::HostMemory => {
            format!(
                "Drain {node}, and find the module to replace with EDAC or a boot-time memory test."
            )
        }
        Component::Pcie => {
            format!(
                "Drain {node}, and reseat {card} and its riser. If this recurs, try it in another slot."
            )
        }
        _ if target.gpu.is_none() => format!("Drain {node}, and have its processor replaced."),
        _ if wrong_values => format!("Drain {node} and replace {card}."),
        _ => {
            format!("Drain and reboot {node}, then test it again. If this recurs, replace {card}.")
        }
    };
    let controlled = match control {
        Some(control) => format!("while {} stayed clean", control.id),
        None => "while the rest of the device stayed clean".into(),
    };
    let coolest = target
        .attempts()
        .flat_map(|it| &it.errors)
        .filter_map(|errors| errors.temperature_c)
        .min();
    let started_c = target
        .attempt(Purpose::First)
        .and_then(|first| first.telemetry.temperature_c)
        .map(|heat| heat.min as i32);
    let onset_c = coolest.filter(|&celsius| started_c.is_some_and(|start| celsius > start + 20));
    let summary = format!(
        "{}.{} It recurred in a new process, {controlled}.",
        symptom.summary,
        onset_c
            .map(|celsius| format!(" The first errors came at {celsius} C."))
            .unwrap_or_default(),
    );
    // With no pattern to tie it to the card, it may follow whatever else the control did not share.
    let differences = |control: &Target<'_>| {
        let other_model = control.model() != target.model();
        [
            ("node", control.node.name() != node),
            ("arch", other_model),
            ("model", other_model),
        ]
    };
    let rivals = control
        .filter(|_| !symptom.localised)
        .into_iter()
        .flat_map(differences);
    let confounded_with: Vec<_> = rivals
        .filter(|(_, differs)| *differs)
        .map(|(factor, _)| factor.into())
        .collect();
    let confidence = if confounded_with.is_empty() {
        Confidence::Confirmed
    } else {
        Confidence::Likely
    };

    Finding {
        component: Some(symptom.component),
        confounded_with,
        ..symptom.code.finding(confidence, summary, next_step)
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
    fn the_hardwares_own_word_needs_no_retest() {
        check("a/gpu0 lost; a/gpu1 ok", "device-lost a/gpu0", "fail pass");
    }

    #[test]
    fn a_control_with_no_cublas_says_nothing_of_a_crash_that_may_be_the_librarys() {
        let log = |control: &str| {
            format!(
                "a/gpu0 h100 cublas crashed; b/gpu0 h100 {control}; a/gpu0 retest crashed; b/gpu0 control:a/gpu0"
            )
        };
        check(&log("cublas"), "device-crashes a/gpu0", "fail pass");
        check(&log(""), "failure-unexplained a/gpu0", "untested pass");
    }
}
