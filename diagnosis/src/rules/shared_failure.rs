//! Failures that many devices share point at what they share: our code, the driver, or the node.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::{Miscompare, hostlist, text};

use super::{Case, Judgement, account, sentence, symptom, whereabouts};
use crate::codes::{self, Code};
use crate::{Attempt, Confidence, Finding, Target, Verdict};

/// When this many alike all fail and none passes, errors that wander are more likely ours than theirs.
const TOO_MANY_FOR_CHANCE: usize = 4;

type Group<'a> = Vec<&'a Target<'a>>;

fn grouped<'a, K: Ord>(
    targets: impl Iterator<Item = &'a Target<'a>>,
    key: impl Fn(&'a Target<'a>) -> K,
) -> Vec<Group<'a>> {
    let mut groups: BTreeMap<K, Group<'a>> = BTreeMap::new();
    targets.for_each(|target| groups.entry(key(target)).or_default().push(target));
    groups.into_values().collect()
}

pub fn apply(case: &Case<'_>) -> Vec<Judgement> {
    let mut judgements = wrong_on_every_unit(case);
    let decided = || {
        case.targets.iter().filter(|target| {
            target.is_sound() || (target.first_trouble().is_some() && target.fit_for_load())
        })
    };
    let mut explained = BTreeSet::new();
    for group in grouped(decided(), |target| {
        (target.gpu.is_some(), target.software(), target.model())
    }) {
        if !all_fail(&group) {
            continue;
        }
        let alike = (group.len() >= TOO_MANY_FOR_CHANCE && !have_faults_of_their_own(&group))
            || same_wrong_value(&group)
            || !group.iter().any(|target| localised(target));
        let passes_alone = |target: &&Target<'_>| {
            target
                .attempt(Purpose::Retest)
                .is_some_and(Attempt::is_clean)
        };
        let in_company = |target: &&Target<'_>| {
            target
                .attempt(Purpose::Together)
                .is_some_and(|it| it.trouble().is_some())
        };
        if alike && !(group.iter().all(passes_alone) && group.iter().any(in_company)) {
            judgements.push(on_software(
                codes::SAME_FAILURE_EVERYWHERE,
                &group,
                "Every device of this model failed, and none passed.",
            ));
            explained.extend(group.iter().map(|target| &target.id));
        }
    }

    let cards = decided().filter(|target| target.gpu.is_some() && !explained.contains(&target.id));
    for group in grouped(cards, |target| target.node.name()) {
        let recurs = |target: &&Target<'_>| {
            target
                .attempt(Purpose::Retest)
                .is_some_and(|retest| retest.trouble().is_some())
        };
        let controlled = |target: &&Target<'_>| case.clean_control(target).is_some();
        if all_fail(&group)
            && group.iter().all(recurs)
            && group.iter().any(controlled)
            && !group.iter().any(|target| localised(target))
        {
            judgements.push(on_node(&group));
        }
    }
    judgements
}

/// One wrong answer from every SM is the software's, unless that software is right on the card's node and on its model.
fn wrong_on_every_unit(case: &Case<'_>) -> Vec<Judgement> {
    let detail = |target: &Target<'_>| {
        target
            .ended(Kind::WrongEverywhere)
            .map(|ending| sentence(&ending.detail))
    };
    let wrong: Group<'_> = case
        .targets
        .iter()
        .filter(|target| detail(target).is_some())
        .collect();
    if wrong.is_empty() {
        return Vec::new();
    }
    let sound_cards = || {
        case.targets
            .iter()
            .filter(|target| target.gpu.is_some() && target.is_sound())
    };
    let sound_nodes: BTreeSet<_> = sound_cards().map(|card| card.node.name()).collect();
    let sound_sorts: BTreeSet<_> = sound_cards()
        .map(|card| (card.model(), card.software()))
        .collect();
    let (own, shared): (Group<'_>, Group<'_>) = wrong.into_iter().partition(|card| {
        card.gpu.is_some()
            && sound_nodes.contains(card.node.name())
            && sound_sorts.contains(&(card.model(), card.software()))
    });

    let mut judgements = Vec::new();
    for group in grouped(shared.into_iter(), |target| {
        (target.gpu.is_some(), target.software())
    }) {
        judgements.push(on_software(
            codes::WRONG_ON_EVERY_UNIT,
            &group,
            &detail(group[0]).unwrap_or_default(),
        ));
    }
    for card in own {
        let summary = format!(
            "{} Another card of its node is right, and so is its model with the same driver, so that is not the driver's doing.",
            detail(card).unwrap_or_default()
        );
        let next_step = format!(
            "Drain and reboot {}, then test it again. If this recurs, run NVIDIA's field diagnostic on {}.",
            card.node.name(),
            whereabouts(card)
        );
        let finding = codes::WRONG_UNLIKE_PEERS.finding(Confidence::Likely, summary, next_step);
        judgements.push(Judgement::of_device(card, finding, Verdict::Suspect));
    }
    judgements
}

/// At least half of them keep to a place, or to a bit that is not the others' too.
fn have_faults_of_their_own(group: &Group<'_>) -> bool {
    let bits: Vec<_> = group
        .iter()
        .map(|target| symptom::only_bit(target))
        .collect();
    let common_bit = super::majority(bits.iter().copied()).flatten();
    let is_own = |(target, bit): &(&&Target<'_>, &Option<u32>)| {
        recurs_in_place(target) || (bit.is_some() && **bit != common_bit)
    };
    2 * group.iter().zip(&bits).filter(is_own).count() >= group.len()
}

fn all_fail(group: &Group<'_>) -> bool {
    group.len() > 1 && !group.iter().any(|target| target.is_sound())
}

fn localised(target: &Target<'_>) -> bool {
    symptom::of(target).localised
}

/// Its retest went wrong at the very address or unit that its first test did.
pub fn recurs_in_place(target: &Target<'_>) -> bool {
    let places = |attempt: Option<&Attempt>| -> BTreeSet<_> {
        let place = |sample: &Miscompare| {
            (
                sample.offset,
                sample.unit.filter(|_| sample.site() == Site::Compute),
            )
        };
        attempt
            .into_iter()
            .flat_map(Attempt::samples)
            .map(place)
            .collect()
    };
    localised(target)
        && !places(target.first_trouble()).is_disjoint(
            &(&places(target.attempt(Purpose::Retest))
                | &places(target.attempt(Purpose::Together))),
        )
}

/// Separate faults do not flip the same bits in the same place, but for a chance match among many errors.
/// Wrong arithmetic that keeps to other SMs on each card is no match.
fn same_wrong_value(group: &Group<'_>) -> bool {
    let errors = |target: &&Target<'_>| -> BTreeSet<_> {
        let keeps_to_its_sms = recurs_in_place(target);
        let key = |sample: &Miscompare| {
            let sm = sample
                .unit
                .filter(|_| keeps_to_its_sms && sample.site() == Site::Compute);
            (sample.site, sample.offset, sm, sample.expected ^ sample.got)
        };
        target
            .attempts()
            .flat_map(Attempt::samples)
            .map(key)
            .collect()
    };
    let all: Vec<_> = group.iter().map(errors).collect();
    let fewest = all.iter().map(BTreeSet::len).min().unwrap_or(0);
    all.into_iter()
        .reduce(|shared, more| &shared & &more)
        .is_some_and(|shared| 2 * shared.len() > fewest)
}

fn judgement(finding: Finding, group: &Group<'_>, follows: &str, verdict: Verdict) -> Judgement {
    let accounts = group
        .iter()
        .flat_map(|target| target.attempts().map(|attempt| account(target, attempt)));
    let mut nodes: Vec<String> = group
        .iter()
        .map(|target| target.node.name().into())
        .collect();
    nodes.dedup();
    let finding = Finding {
        nodes,
        follows: vec![follows.into()],
        ..finding.citing(accounts)
    };
    Judgement {
        finding,
        verdict,
        devices: group.iter().map(|target| target.id.clone()).collect(),
    }
}

fn on_software(code: Code, group: &Group<'_>, what: &str) -> Judgement {
    let (noun, software) = if group[0].gpu.is_some() {
        ("card", "driver")
    } else {
        ("host", "kernel")
    };
    let nodes = hostlist::fold(group.iter().map(|target| target.node.name()));
    let version = group[0].software();
    let summary = format!(
        "{what} Faulty hardware is not that uniform: suspect {software} {version}, on {}, or fleetctl itself.",
        text::count(group.len(), noun)
    );
    let next_step = format!(
        "Replace no hardware. Try another {software} version on {nodes}; if nothing changes, report a bug in fleetctl."
    );
    judgement(
        code.finding(Confidence::Likely, summary, next_step),
        group,
        software,
        Verdict::Untested,
    )
}

fn on_node(group: &Group<'_>) -> Judgement {
    let node = group[0].node.name();
    let summary = format!(
        "All {} of this node fail, one at a time too, while a card of another node stays clean.",
        text::count(group.len(), "card")
    );
    let next_step = format!(
        "Drain and reboot {node}, then test it again. If this recurs, try one of its cards in another node."
    );
    judgement(
        codes::NODE_FAILS_EVERY_CARD.finding(Confidence::Likely, summary, next_step),
        group,
        "node",
        Verdict::Suspect,
    )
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
        let one_chance_match = "a/gpu0 bit:8 bit:16 bit:24; a/gpu0 retest bit:8; a/gpu1 bit:24 bit:32; a/gpu1 retest bit:32";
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
        let log = "a/gpu0 hung; a/gpu0 retest hung; a/gpu1 hung; a/gpu1 retest hung; b/gpu0 ok; b/gpu0 control:a/gpu0";
        check(log, "node-fails-every-card a", "suspect suspect pass");
    }
}
