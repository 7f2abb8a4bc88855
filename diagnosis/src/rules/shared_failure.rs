//! Failures that many devices share point at what they share: our code, the driver, or the node.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::{Miscompare, hostlist, text};

use super::{Case, Judgement, account, sentence, symptom};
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
    let wrong_everywhere = case.targets.iter().filter(|target| target.ended(Kind::WrongEverywhere).is_some());
    let mut judgements = Vec::new();
    for group in grouped(wrong_everywhere, |target| (target.gpu.is_some(), target.software())) {
        let what =
            group[0].ended(Kind::WrongEverywhere).map_or(String::new(), |ending| sentence(&ending.detail));
        judgements.push(on_software(codes::WRONG_ON_EVERY_UNIT, &group, &what));
    }

    let decided = || {
        case.targets
            .iter()
            .filter(|target| target.is_sound() || (target.first_trouble().is_some() && target.fit_for_load()))
    };
    let mut explained = BTreeSet::new();
    for group in grouped(decided(), |target| (target.gpu.is_some(), target.software(), target.model())) {
        let alike = (group.len() >= TOO_MANY_FOR_CHANCE
            && !group.iter().all(|target| recurs_in_place(target)))
            || same_wrong_value(&group)
            || !group.iter().any(|target| localised(target));
        let passes_alone =
            |target: &&Target<'_>| target.attempt(Purpose::Retest).is_some_and(Attempt::is_clean);
        let in_company =
            |target: &&Target<'_>| target.attempt(Purpose::Together).is_some_and(|it| it.trouble().is_some());
        if all_fail(&group) && alike && !(group.iter().all(passes_alone) && group.iter().any(in_company)) {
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
            target.attempt(Purpose::Retest).is_some_and(|retest| retest.trouble().is_some())
        };
        let controlled = |target: &&Target<'_>| {
            case.controls.get(&*target.id).is_some_and(|(control, attempt)| {
                attempt.is_clean() && control.software() == target.software()
            })
        };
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

fn all_fail(group: &Group<'_>) -> bool {
    group.len() > 1 && !group.iter().any(|target| target.is_sound())
}

fn localised(target: &Target<'_>) -> bool {
    symptom::of(target).localised
}

/// Its retest went wrong at the very address or unit that its first test did.
pub fn recurs_in_place(target: &Target<'_>) -> bool {
    let places = |attempt: Option<&Attempt>| -> BTreeSet<_> {
        let place =
            |sample: &Miscompare| (sample.offset, sample.unit.filter(|_| sample.site() == Site::Compute));
        attempt.into_iter().flat_map(Attempt::samples).map(place).collect()
    };
    localised(target)
        && !places(target.first_trouble()).is_disjoint(
            &(&places(target.attempt(Purpose::Retest)) | &places(target.attempt(Purpose::Together))),
        )
}

/// Separate faults do not flip the same bits in the same place.
fn same_wrong_value(group: &Group<'_>) -> bool {
    let errors = |target: &&Target<'_>| -> BTreeSet<_> {
        target
            .attempts()
            .flat_map(|attempt| attempt.samples())
            .map(|sample| (sample.site, sample.offset, sample.expected ^ sample.got))
            .collect()
    };
    group.iter().map(errors).reduce(|shared, more| &shared & &more).is_some_and(|shared| !shared.is_empty())
}

fn judgement(finding: Finding, group: &Group<'_>, follows: &str, verdict: Verdict) -> Judgement {
    let accounts = group.iter().flat_map(|target| target.attempts().map(|attempt| account(target, attempt)));
    let mut nodes: Vec<String> = group.iter().map(|target| target.node.name().into()).collect();
    nodes.dedup();
    let finding = Finding { nodes, follows: vec![follows.into()], ..finding.citing(accounts) };
    Judgement { finding, verdict, devices: group.iter().map(|target| target.id.clone()).collect() }
}

fn on_software(code: Code, group: &Group<'_>, what: &str) -> Judgement {
    let (noun, software) = if group[0].gpu.is_some() { ("card", "driver") } else { ("host", "kernel") };
    let (nodes, version) =
        (hostlist::fold(group.iter().map(|target| target.node.name())), group[0].software());
    let summary = format!(
        "{what} Faulty hardware is not that uniform: suspect {software} {version}, on {}, or fleetctl itself.",
        text::count(group.len(), noun)
    );
    let next_step = format!(
        "Replace no hardware. Try another {software} version on {nodes}; if nothing changes, report a bug in fleetctl."
    );
    judgement(code.finding(Confidence::Likely, summary, next_step), group, software, Verdict::Untested)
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
        check(log, "memory-stuck-bit a/gpu0; compute-bad-unit a/gpu1", "fail fail");
    }

    #[test]
    fn a_rerun_of_only_the_bad_cards_fails_them_again() {
        let log = [0, 1, 2, 3]
            .map(|card| format!("a/gpu{card} bit:{card}; a/gpu{card} retest bit:{card}"))
            .join("; ");
        check(
            &log,
            &[0, 1, 2, 3].map(|card| format!("memory-stuck-bit a/gpu{card}")).join("; "),
            "fail fail fail fail",
        );
    }

    #[test]
    fn when_all_cards_of_one_node_hang_the_node_is_named() {
        let log = "a/gpu0 hung; a/gpu0 retest hung; a/gpu1 hung; a/gpu1 retest hung; b/gpu0 ok; b/gpu0 control:a/gpu0";
        check(log, "node-fails-every-card a", "suspect suspect pass");
    }
}
