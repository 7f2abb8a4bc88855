//! Faults of a node's power: cards that fail together and pass alone, the power brake, and a node
//! that goes down under load. The node is blamed, and none of its cards.

use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::text;

use super::case::ids_of;
use super::shared_failure::has_trouble;
use super::wording::account;
use super::{Case, Judgement, Outcome, symptom, throttling};
use crate::{Attempt, Code, Confidence, Finding, NodeEvidence, Target, Trouble, Verdict};

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    for (node, targets) in case.nodes() {
        let victims = victims(targets);
        outcome.judgements.extend(went_down(node, targets));
        outcome.judgements.extend(supply(node, targets, &victims));
        outcome.explained.extend(ids_of(&victims));
    }
}

fn next_step(node: &NodeEvidence) -> String {
    format!(
        "Replace no card. Check the power supplies of {}, their cables and its BMC's event log.",
        node.name()
    )
}

/// The first test during which the power brake was on.
fn braked_attempt<'a>(card: &Target<'a>) -> Option<&'a Attempt> {
    card.attempts().find(|attempt| {
        let telemetry = &attempt.telemetry;
        throttling::is_braked(telemetry.power_brake_readings, telemetry.readings)
    })
}

/// Whether a card failed only while others were loaded, and not twice in the same place.
fn fails_only_together(card: &Target<'_>) -> bool {
    match card.attempt(Purpose::Retest) {
        Some(alone) => alone.is_clean() && !symptom::recurs_in_place(card),
        None => card.first_trouble().is_none() && has_trouble(card, Purpose::Together),
    }
}

fn hung_or_crashed(card: &Target<'_>) -> bool {
    card.attempts()
        .any(|attempt| matches!(attempt.trouble(), Some(Trouble::Hung | Trouble::Crashed)))
}

fn only_miscomputes(card: &Target<'_>) -> bool {
    let mut samples = card.attempts().flat_map(Attempt::samples);
    samples.all(|sample| sample.site() == Site::Compute)
}

/// Whether one of them failed again when the node's cards were loaded together a second time.
fn failed_together_again(cards: &[&Target<'_>]) -> bool {
    cards
        .iter()
        .any(|card| has_trouble(card, Purpose::Together))
}

/// The cards of one node whose failures are put down to its power supply.
fn victims<'t, 'a>(targets: &'t [Target<'a>]) -> Vec<&'t Target<'a>> {
    let mut cards: Vec<_> = targets
        .iter()
        .filter(|card| card.gpu.is_some() && fails_only_together(card))
        .collect();
    if targets.iter().any(|card| braked_attempt(card).is_some()) {
        return cards;
    }
    // A rare fault of a card's own also passes a retest now and then. So without a power brake,
    // the supply is blamed only for crashes, hangs, and wrong arithmetic that moves between cards.
    let moves_between_cards = cards.len() > 1 && cards.iter().all(|card| only_miscomputes(card));
    if !moves_between_cards {
        cards.retain(|card| hung_or_crashed(card));
    }
    if !failed_together_again(&cards) {
        cards.clear();
    }
    cards
}

fn went_down(node: &NodeEvidence, targets: &[Target<'_>]) -> Option<Judgement> {
    let mut attempts = node.attempts.iter();
    let what = match attempts.find_map(|attempt| attempt.ended(Kind::WentDown)) {
        Some(ending) => format!("It {}.", ending.detail),
        None => went_down_earlier(node, targets)?,
    };
    let summary = format!("{what} That load was not resumed.");
    let finding = Code::NodeWentDown.finding(Confidence::Likely, summary, next_step(node));
    let verdict = Verdict::Suspect;
    Some(Judgement::of_node(node, finding, verdict, Vec::new()))
}

/// A crash in an earlier run counts until as many cards have passed as were loaded then.
fn went_down_earlier(node: &NodeEvidence, targets: &[Target<'_>]) -> Option<String> {
    let load = node.inventory.collapse.as_ref()?;
    let has_passed = |card: &&Target<'_>| card.gpu.is_some() && card.is_sound();
    let passed = targets.iter().filter(has_passed).count();
    (passed < load.cards as usize).then(|| format!("In run {}, it {}.", load.run, load.account()))
}

fn supply(
    node: &NodeEvidence,
    targets: &[Target<'_>],
    victims: &[&Target<'_>],
) -> Option<Judgement> {
    let is_braked = |card: &&Target<'_>| braked_attempt(card).is_some();
    let braked: Vec<_> = targets.iter().filter(is_braked).collect();
    let finding = if failed_together_again(victims) {
        cards_fail_together(node, targets, braked.len())
    } else if !braked.is_empty() {
        let brake = brake_sentence(braked.len());
        let summary = format!("{brake} That comes from outside the card.");
        Code::PowerBraked.finding(Confidence::Confirmed, summary, next_step(node))
    } else {
        return None;
    };

    let mut lines = Vec::new();
    for card in victims {
        for attempt in card.attempts() {
            if attempt.purpose() != Some(Purpose::Control) {
                lines.push(account(card, attempt));
            }
        }
    }
    lines.extend(braked.iter().filter_map(|card| brake_line(card)));
    let finding = finding.citing(lines);
    let devices = [ids_of(victims), ids_of(&braked)].concat();
    Some(Judgement::of_node(node, finding, Verdict::Suspect, devices))
}

fn cards_fail_together(node: &NodeEvidence, targets: &[Target<'_>], braked: usize) -> Finding {
    let was_loaded = |card: &&Target<'_>| card.attempt(Purpose::Together).is_some();
    let loaded = targets.iter().filter(was_loaded).count();
    let mut summary = format!(
        "With {loaded} cards loaded at once, a test failed both times, and alone it passed."
    );
    let mut confidence = Confidence::Likely;
    if braked > 0 {
        summary += &format!(" {}", brake_sentence(braked));
        confidence = Confidence::Confirmed;
    }
    Code::CardsFailTogether.finding(confidence, summary, next_step(node))
}

fn brake_sentence(cards: usize) -> String {
    format!("The power brake was put on {}.", text::count(cards, "card"))
}

fn brake_line(card: &Target<'_>) -> Option<String> {
    let telemetry = &braked_attempt(card)?.telemetry;
    let mut line = format!(
        "{}: braked in {} of {} readings",
        card.id, telemetry.power_brake_readings, telemetry.readings
    );
    if let Some(clock) = telemetry.sm_clock_mhz {
        line += &format!(", with its clock as low as {:.0} MHz", clock.min);
    }
    Some(line)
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

    #[test]
    fn a_rare_error_that_a_retest_misses_stays_with_its_card() {
        let alone = |first: &str| {
            format!("a/gpu0 {first}; a/gpu1 ok; a/gpu0 retest ok; a/gpu1 control:a/gpu0")
        };
        let then = |first, own, other| {
            format!(
                "{}; a/gpu0 together {own}; a/gpu1 together {other}",
                alone(first)
            )
        };
        check(
            &then("bit:8", "bit:64", "ok"),
            "memory-errors a/gpu0",
            "fail pass",
        );
        check(
            &then("sm:1", "sm:5", "ok"),
            "error-not-confirmed a/gpu0",
            "suspect pass",
        );
        check(
            &then("bit:8", "ok", "flip:3"),
            "error-not-confirmed a/gpu0; error-not-confirmed a/gpu1",
            "suspect suspect",
        );
        check(
            &then("sm:1", "ok", "sm:5"),
            "cards-fail-together a",
            "suspect suspect",
        );
    }

    #[test]
    fn the_brake_names_its_cards_and_hides_no_fault_of_their_own() {
        let report = check(
            "a/gpu0 braked:50; a/gpu1 braked:2",
            "power-braked a",
            "suspect pass",
        );
        assert!(
            report.findings[0].evidence[0]
                .text
                .starts_with("a/gpu0: braked")
        );
        check(
            "a/gpu0 braked:50 bit:8; a/gpu0 retest bit:8",
            "memory-stuck-bit a/gpu0; power-braked a",
            "fail",
        );
    }
}
