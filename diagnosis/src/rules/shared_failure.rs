//! Failures that many devices share, which point at the driver, the node or fleetctl itself.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::{Miscompare, hostlist, text};

use super::case::{ids_of, nodes_of};
use super::stats::majority;
use super::wording::{account, sentence, whereabouts};
use super::{Case, Judgement, Outcome, symptom};
use crate::{Attempt, Code, Confidence, Finding, Target, Verdict};

/// When this many devices of one sort all fail, errors that wander are likely to be the software's.
const TOO_MANY_FOR_CHANCE: usize = 4;

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    let mut judgements = wrong_on_every_unit(case);

    // Only these devices have shown whether they work.
    let is_decided = |target: &&Target<'_>| {
        target.is_sound() || (target.first_trouble().is_some() && target.fit_for_load())
    };
    let decided = || case.targets.iter().filter(is_decided);
    let mut blamed_on_software = BTreeSet::new();
    let sorts = grouped(decided(), |target| {
        (target.gpu.is_some(), target.software(), target.model())
    });
    for sort in sorts {
        if all_fail(&sort) && fail_alike(&sort) && !fail_only_together(&sort) {
            let what = "Every device of this model failed, and none passed.";
            judgements.push(blame_software(Code::SameFailureEverywhere, &sort, what));
            blamed_on_software.extend(sort.iter().map(|target| &target.id));
        }
    }

    let other_cards =
        decided().filter(|target| target.gpu.is_some() && !blamed_on_software.contains(&target.id));
    for cards in grouped(other_cards, |card| card.node.name()) {
        if is_fault_of_node(case, &cards) {
            judgements.push(blame_node(&cards));
        }
    }

    for judgement in judgements {
        outcome.explained.extend(judgement.devices.iter().cloned());
        outcome.judgements.push(judgement);
    }
}

/// Groups devices by a key. No group is empty.
fn grouped<'a, Key: Ord>(
    targets: impl IntoIterator<Item = &'a Target<'a>>,
    key: impl Fn(&'a Target<'a>) -> Key,
) -> Vec<Vec<&'a Target<'a>>> {
    let mut groups = BTreeMap::<Key, Vec<_>>::new();
    for target in targets {
        groups.entry(key(target)).or_default().push(target);
    }
    groups.into_values().collect()
}

fn all_fail(group: &[&Target<'_>]) -> bool {
    group.len() > 1 && !group.iter().any(|target| target.is_sound())
}

fn any_is_localised(group: &[&Target<'_>]) -> bool {
    group.iter().any(|target| symptom::of(target).is_localised)
}

/// Whether their errors look like one cause, rather than a separate fault in each.
fn fail_alike(group: &[&Target<'_>]) -> bool {
    (group.len() >= TOO_MANY_FOR_CHANCE && !have_faults_of_their_own(group))
        || have_the_same_wrong_values(group)
        || !any_is_localised(group)
}

/// Whether each passes alone and some fail again together, which the power rule explains.
fn fail_only_together(group: &[&Target<'_>]) -> bool {
    let passes_alone = |target: &&Target<'_>| {
        let retest = target.attempt(Purpose::Retest);
        retest.is_some_and(Attempt::is_clean)
    };
    let fails_together = |target: &&Target<'_>| has_trouble(target, Purpose::Together);
    group.iter().all(passes_alone) && group.iter().any(fails_together)
}

/// Whether the device's test with this purpose hung, crashed or gave a wrong value.
pub(super) fn has_trouble(target: &Target<'_>, purpose: Purpose) -> bool {
    target.attempt(purpose).and_then(Attempt::trouble).is_some()
}

/// Whether all of a node's cards fail alone too, in no pattern, while a control stays clean.
fn is_fault_of_node(case: &Case<'_>, cards: &[&Target<'_>]) -> bool {
    all_fail(cards)
        && cards.iter().all(|card| has_trouble(card, Purpose::Retest))
        && cards.iter().any(|card| case.clean_control(card).is_some())
        && !any_is_localised(cards)
}

/// Whether at least half of them keep to one place, or to a bit that the others do not share.
fn have_faults_of_their_own(group: &[&Target<'_>]) -> bool {
    let bits: Vec<_> = group
        .iter()
        .map(|target| symptom::only_bit(target))
        .collect();
    let common_bit = majority(bits.iter().copied()).flatten();
    let mut with_own_fault = 0;
    for (target, bit) in group.iter().zip(bits) {
        if symptom::recurs_in_place(target) || (bit.is_some() && bit != common_bit) {
            with_own_fault += 1;
        }
    }
    2 * with_own_fault >= group.len()
}

/// Whether most errors flip the same bits in the same place on every device. Separate faults
/// match only by chance, in a few errors of many.
fn have_the_same_wrong_values(group: &[&Target<'_>]) -> bool {
    let errors_of = |target: &&Target<'_>| -> BTreeSet<_> {
        // Wrong arithmetic that keeps to other SMs on each card is no match.
        let keeps_to_its_sms = symptom::recurs_in_place(target);
        let key = |sample: &Miscompare| {
            let sm_matters = keeps_to_its_sms && sample.site() == Site::Compute;
            let sm = if sm_matters { sample.unit } else { None };
            (sample.site, sample.offset, sm, sample.flipped_bits())
        };
        let samples = target.attempts().flat_map(Attempt::samples);
        samples.map(key).collect()
    };
    let errors: Vec<_> = group.iter().map(errors_of).collect();
    let fewest = errors.iter().map(BTreeSet::len).min().unwrap_or(0);
    let shared = errors.into_iter().reduce(|shared, more| &shared & &more);
    shared.is_some_and(|shared| 2 * shared.len() > fewest)
}

/// One wrong answer from every SM is the software's fault, unless the same software is right on
/// the card's node and on the card's model.
fn wrong_on_every_unit(case: &Case<'_>) -> Vec<Judgement> {
    let is_wrong = |target: &&Target<'_>| target.ended(Kind::WrongEverywhere).is_some();
    let wrong: Vec<_> = case.targets.iter().filter(is_wrong).collect();
    if wrong.is_empty() {
        return Vec::new();
    }
    let mut sound_nodes = BTreeSet::new();
    let mut sound_sorts = BTreeSet::new();
    for card in case.targets {
        if card.gpu.is_some() && card.is_sound() {
            sound_nodes.insert(card.node.name());
            sound_sorts.insert((card.model(), card.software()));
        }
    }
    let (unlike_peers, shared): (Vec<_>, Vec<_>) = wrong.into_iter().partition(|card| {
        card.gpu.is_some()
            && sound_nodes.contains(card.node.name())
            && sound_sorts.contains(&(card.model(), card.software()))
    });

    let mut judgements = Vec::new();
    for group in grouped(shared, |target| (target.gpu.is_some(), target.software())) {
        let what = wrong_answer(group[0]);
        judgements.push(blame_software(Code::WrongOnEveryUnit, &group, &what));
    }
    judgements.extend(unlike_peers.into_iter().map(blame_card));
    judgements
}

/// The worker's own sentence on what every unit got wrong.
fn wrong_answer(target: &Target<'_>) -> String {
    match target.ended(Kind::WrongEverywhere) {
        Some(ending) => sentence(&ending.detail),
        None => String::new(),
    }
}

fn blame_card(card: &Target<'_>) -> Judgement {
    let summary = format!(
        "{} Another card of its node gives the right answer, and so does a card of its model with \
         the same driver. So the driver is not the cause.",
        wrong_answer(card)
    );
    let next_step = format!(
        "Drain and reboot {}, then test it again. If this recurs, run NVIDIA's field diagnostic \
         on {}.",
        card.node.name(),
        whereabouts(card)
    );
    let finding = Code::WrongUnlikePeers.finding(Confidence::Likely, summary, next_step);
    Judgement::of_device(card, finding, Verdict::Suspect)
}

fn blame_software(code: Code, group: &[&Target<'_>], what: &str) -> Judgement {
    let (noun, software) = match group[0].gpu {
        Some(_) => ("card", "driver"),
        None => ("host", "kernel"),
    };
    let version = group[0].software();
    let summary = format!(
        "{what} Faulty hardware is not that uniform: suspect {software} {version}, on {}, or \
         fleetctl itself.",
        text::count(group.len(), noun)
    );
    let nodes = hostlist::fold(nodes_of(group));
    let next_step = format!(
        "Replace no hardware. Try another {software} version on {nodes}; if nothing changes, \
         report a bug in fleetctl."
    );
    let finding = code.finding(Confidence::Likely, summary, next_step);
    of_group(finding, group, software, Verdict::Untested)
}

fn blame_node(cards: &[&Target<'_>]) -> Judgement {
    let node = cards[0].node.name();
    let summary = format!(
        "All {} of this node fail, even one at a time, while a card of another node stays clean.",
        text::count(cards.len(), "card")
    );
    let next_step = format!(
        "Drain and reboot {node}, then test it again. If this recurs, try one of its cards in \
         another node."
    );
    let finding = Code::NodeFailsEveryCard.finding(Confidence::Likely, summary, next_step);
    of_group(finding, cards, "node", Verdict::Suspect)
}

/// Names the group's nodes, cites each of its tests, and gives its devices the verdict.
fn of_group(
    mut finding: Finding,
    group: &[&Target<'_>],
    follows: &str,
    verdict: Verdict,
) -> Judgement {
    finding.nodes = nodes_of(group);
    finding.follows = vec![follows.into()];
    let accounts = group
        .iter()
        .flat_map(|target| target.attempts().map(|attempt| account(target, attempt)));
    Judgement {
        finding: finding.citing(accounts),
        verdict,
        devices: ids_of(group),
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn a_failure_on_every_card_blames_none() {
        check(
            "a/gpu0 everywhere; b/gpu0 sm:1 everywhere; new/gpu0 ok",
            "wrong-on-every-unit a b",
            "untested untested pass",
        );
        check(
            "a/gpu0 hung; a/gpu0 retest hung; a/gpu1 hung; a/gpu1 retest hung",
            "same-failure-everywhere a",
            "untested untested",
        );
        check(
            "a/gpu0 bit:8; a/gpu0 retest bit:8; b/gpu0 bit:8; b/gpu0 retest bit:8; new/gpu0 ok",
            "same-failure-everywhere a b",
            "untested untested pass",
        );
        check(
            "a/host bit:8; b/host bit:16; c/host bit:24; d/host bit:32",
            "same-failure-everywhere a b c d",
            "untested untested untested untested",
        );
    }

    #[test]
    fn two_cards_with_their_own_faults_both_fail() {
        let log = "a/gpu0 bit:8; a/gpu0 retest bit:8; a/gpu1 sm:4; a/gpu1 retest sm:4";
        check(
            log,
            "memory-stuck-bit a/gpu0; compute-bad-unit a/gpu1",
            "fail fail",
        );
    }

    #[test]
    fn cards_that_are_wrong_in_different_places_are_each_bad() {
        let log = "a/gpu0 sm:6; a/gpu0 retest sm:6; a/gpu1 sm:1; a/gpu1 retest sm:1";
        check(
            log,
            "compute-bad-unit a/gpu0; compute-bad-unit a/gpu1",
            "fail fail",
        );
        let rare =
            [0, 1, 2, 3].map(|card| format!("a/gpu{card} flip:{card}; a/gpu{card} retest ok"));
        let findings = [0, 1, 2, 3].map(|card| format!("error-not-confirmed a/gpu{card}"));
        check(
            &rare.join("; "),
            &findings.join("; "),
            "suspect suspect suspect suspect",
        );
        let one_chance_match = "a/gpu0 bit:8 bit:16 bit:24; a/gpu0 retest bit:8; \
                                a/gpu1 bit:24 bit:32; a/gpu1 retest bit:32";
        check(
            one_chance_match,
            "memory-errors a/gpu0; memory-errors a/gpu1",
            "fail fail",
        );
    }

    #[test]
    fn one_card_that_is_wrong_on_every_sm_beside_its_sound_like_is_not_the_drivers_fault() {
        check(
            "a/gpu0 everywhere; a/gpu1 ok",
            "wrong-unlike-peers a/gpu0",
            "suspect pass",
        );
        check(
            "a/gpu0 everywhere; a/gpu1 everywhere; b/gpu0 ok",
            "wrong-on-every-unit a",
            "untested untested pass",
        );
    }

    #[test]
    fn a_rerun_of_only_the_bad_cards_fails_them_again() {
        let log = [0, 1, 2, 3]
            .map(|card| format!("a/gpu{card} bit:{card}; a/gpu{card} retest bit:{card}"))
            .join("; ");
        check(
            &log,
            &[0, 1, 2, 3]
                .map(|card| format!("memory-stuck-bit a/gpu{card}"))
                .join("; "),
            "fail fail fail fail",
        );
    }

    #[test]
    fn when_all_cards_of_one_node_hang_the_node_is_named() {
        let log = "a/gpu0 hung; a/gpu0 retest hung; a/gpu1 hung; a/gpu1 retest hung; b/gpu0 ok; \
                   b/gpu0 control:a/gpu0";
        check(log, "node-fails-every-card a", "suspect suspect pass");
    }
}
