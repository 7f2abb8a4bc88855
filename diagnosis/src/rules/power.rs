//! Cards that fail together and pass alone, and a node that goes down under them: the box is at fault.

use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::text;

use super::{Judgement, account, shared_failure, throttling};
use crate::{Attempt, Confidence, NodeEvidence, Target, Trouble, Verdict, codes};

fn next_step(node: &NodeEvidence) -> String {
    format!(
        "Replace no card. Check the power supplies of {}, their cables and its BMC's event log.",
        node.name()
    )
}

fn has_trouble(target: &Target<'_>, purpose: Purpose) -> bool {
    target
        .attempt(purpose)
        .is_some_and(|attempt| attempt.trouble().is_some())
}

fn braked_attempt<'a>(card: &Target<'a>) -> Option<&'a Attempt> {
    card.attempts()
        .find(|it| throttling::is_braked(it.telemetry.power_brake_readings, it.telemetry.readings))
}

/// The cards whose failures, which came only in company, are put down to the supply.
pub fn victims<'t, 'a>(targets: &'t [Target<'a>]) -> Vec<&'t Target<'a>> {
    let only_in_company = |card: &&Target<'_>| match card.attempt(Purpose::Retest) {
        Some(alone) => alone.is_clean() && !shared_failure::recurs_in_place(card),
        None => card.first_trouble().is_none() && has_trouble(card, Purpose::Together),
    };
    let cards: Vec<_> = targets
        .iter()
        .filter(|it| it.gpu.is_some())
        .filter(only_in_company)
        .collect();
    if targets.iter().any(|card| braked_attempt(card).is_some()) {
        return cards;
    }
    // A rare fault of a card's own also passes a retest now and then. So with no brake to show for it, a supply is
    // blamed for crashes and hangs, and for wrong arithmetic only where that moves from card to card.
    let stopped = |card: &&Target<'_>| {
        card.attempts()
            .any(|it| matches!(it.trouble(), Some(Trouble::Hung | Trouble::Crashed)))
    };
    let only_miscomputes = |card: &&Target<'_>| {
        card.attempts()
            .flat_map(Attempt::samples)
            .all(|it| it.site() == Site::Compute)
    };
    let wanders = cards.len() > 1 && cards.iter().all(only_miscomputes);
    let victims: Vec<_> = cards
        .into_iter()
        .filter(|card| wanders || stopped(card))
        .collect();
    if victims
        .iter()
        .any(|card| has_trouble(card, Purpose::Together))
    {
        victims
    } else {
        Vec::new()
    }
}

fn went_down(node: &NodeEvidence, targets: &[Target<'_>]) -> Option<Judgement> {
    let passed = targets
        .iter()
        .filter(|card| card.gpu.is_some() && card.is_sound())
        .count();
    let in_this_run = node
        .attempts
        .iter()
        .find_map(|attempt| attempt.ended(Kind::WentDown));
    let earlier = node
        .inventory
        .collapse
        .as_ref()
        .filter(|load| passed < load.cards as usize);
    let summary = match (in_this_run, earlier) {
        (Some(ending), _) => format!("It {}.", ending.detail),
        (_, Some(load)) => format!("In run {}, it {}.", load.run, load.account()),
        _ => return None,
    };
    let finding = codes::NODE_WENT_DOWN.finding(
        Confidence::Likely,
        summary + " That load was not resumed.",
        next_step(node),
    );
    Some(Judgement::of_node(
        node,
        finding,
        Verdict::Suspect,
        Vec::new(),
    ))
}

fn supply(node: &NodeEvidence, targets: &[Target<'_>]) -> Option<Judgement> {
    let victims = victims(targets);
    let braked: Vec<_> = targets
        .iter()
        .filter_map(|card| Some((card, braked_attempt(card)?)))
        .collect();
    let brake = (!braked.is_empty()).then(|| {
        format!(
            "The power brake was put on {}.",
            text::count(braked.len(), "card")
        )
    });
    let finding = if victims
        .iter()
        .any(|card| has_trouble(card, Purpose::Together))
    {
        let loaded = targets
            .iter()
            .filter(|card| card.attempt(Purpose::Together).is_some())
            .count();
        let mut summary = format!(
            "With {loaded} cards loaded at once, a test failed both times, and alone it passed."
        );
        summary.extend(brake.iter().map(|brake| format!(" {brake}")));
        let confidence = if brake.is_some() {
            Confidence::Confirmed
        } else {
            Confidence::Likely
        };
        codes::CARDS_FAIL_TOGETHER.finding(confidence, summary, next_step(node))
    } else {
        codes::POWER_BRAKED.finding(
            Confidence::Confirmed,
            brake? + " That comes from outside the card.",
            next_step(node),
        )
    };

    let telling = |attempt: &&Attempt| attempt.purpose() != Some(Purpose::Control);
    let accounts = victims.iter().flat_map(|card| {
        card.attempts()
            .filter(telling)
            .map(|attempt| account(card, attempt))
    });
    let brakes = braked.iter().map(|(card, attempt)| {
        let all = attempt.telemetry;
        let clock = all
            .sm_clock_mhz
            .map(|clock| format!(", with its clock as low as {:.0} MHz", clock.min));
        format!(
            "{}: braked in {} of {} readings{}",
            card.id,
            all.power_brake_readings,
            all.readings,
            clock.unwrap_or_default()
        )
    });
    let finding = finding.citing(accounts.chain(brakes));
    let devices = victims
        .iter()
        .copied()
        .chain(braked.iter().map(|(card, _)| *card))
        .map(|card| card.id.clone());
    Some(Judgement::of_node(
        node,
        finding,
        Verdict::Suspect,
        devices.collect(),
    ))
}

pub fn apply(node: &NodeEvidence, targets: &[Target<'_>]) -> impl Iterator<Item = Judgement> {
    went_down(node, targets)
        .into_iter()
        .chain(supply(node, targets))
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
