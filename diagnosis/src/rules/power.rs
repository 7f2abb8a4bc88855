//! Cards that fail together and pass alone, and a node that goes down under them: the box is at fault.

use fleet_proto::ending::Kind;
use fleet_proto::stress::Purpose;
use fleet_proto::text;

use super::{Judgement, account, shared_failure};
use crate::{Attempt, Confidence, NodeEvidence, Target, Verdict, codes};

/// About half a second. The flag can blink while clocks change.
const LASTING_READINGS: u32 = 5;

fn has_trouble(target: &Target<'_>, purpose: Purpose) -> bool {
    target.attempt(purpose).is_some_and(|attempt| attempt.trouble().is_some())
}

pub fn apply(node: &NodeEvidence, targets: &[Target<'_>]) -> Option<Judgement> {
    let name = node.name();
    let next_step =
        format!("Replace no card. Check the power supplies of {name}, their cables and its BMC's event log.");
    let cards: Vec<_> = targets.iter().filter(|target| target.gpu.is_some()).collect();
    let all_passed =
        |cards_then: u32| cards.iter().filter(|card| card.is_sound()).count() >= cards_then as usize;
    let just_now = node
        .attempts
        .iter()
        .find_map(|attempt| attempt.ended(Kind::WentDown))
        .map(|ending| format!("It {}.", ending.detail));
    let before = node
        .inventory
        .collapse
        .as_ref()
        .filter(|load| !all_passed(load.cards))
        .map(|load| format!("In run {}, it {}.", load.run, load.account()));
    if let Some(summary) = just_now.or(before) {
        let finding = codes::NODE_WENT_DOWN.finding(
            Confidence::Likely,
            summary + " That load was not resumed.",
            next_step,
        );
        return Some(Judgement::of_node(node, finding, Verdict::Suspect, Vec::new()));
    }

    let braked = |card: &&&Target<'_>| {
        card.attempts().any(|attempt| attempt.telemetry.power_brake_readings >= LASTING_READINGS)
    };
    let only_in_company = |card: &&&Target<'_>| match card.attempt(Purpose::Retest) {
        Some(alone) => alone.is_clean() && !shared_failure::recurs_in_place(card),
        None => card.first_trouble().is_none() && has_trouble(card, Purpose::Together),
    };
    let (braked, victims): (Vec<_>, Vec<_>) =
        (cards.iter().filter(braked).collect(), cards.iter().filter(only_in_company).collect());
    let brake = Some(braked.len())
        .filter(|&cards| cards > 0)
        .map(|cards| format!("The power brake was put on {}.", text::count(cards, "card")));
    let (code, confidence, summary) = if victims.iter().any(|card| has_trouble(card, Purpose::Together)) {
        let loaded = cards.iter().filter(|card| card.attempt(Purpose::Together).is_some()).count();
        let summary = format!(
            "With {loaded} cards loaded at once, a test failed both times, and alone it passed. {}",
            brake.clone().unwrap_or_default()
        );
        (
            codes::CARDS_FAIL_TOGETHER,
            if brake.is_some() { Confidence::Confirmed } else { Confidence::Likely },
            summary.trim_end().into(),
        )
    } else {
        (codes::POWER_BRAKED, Confidence::Confirmed, brake? + " That comes from outside the card.")
    };
    let telling = |attempt: &&Attempt| attempt.purpose() != Some(Purpose::Control);
    let accounts =
        victims.iter().flat_map(|card| card.attempts().filter(telling).map(|attempt| account(card, attempt)));
    let finding = code.finding(confidence, summary, next_step).citing(accounts);
    Some(Judgement::of_node(
        node,
        finding,
        Verdict::Suspect,
        victims.iter().map(|card| card.id.clone()).collect(),
    ))
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn failing_only_in_company_blames_the_box_unless_it_is_the_same_cell_again() {
        let alone = "a/gpu0 crashed; a/gpu1 ok; a/gpu0 retest ok";
        check(
            &format!("{alone}; a/gpu0 together ok; a/gpu1 together crashed"),
            "cards-fail-together a",
            "suspect suspect",
        );
        check(
            &format!("{alone}; a/gpu0 together ok; a/gpu1 together ok"),
            "failure-unexplained a/gpu0",
            "untested pass",
        );
        check(
            "a/gpu0 bit:8; a/gpu1 ok; a/gpu0 retest ok; a/gpu0 together bit:8",
            "memory-stuck-bit a/gpu0",
            "fail pass",
        );
    }
}
