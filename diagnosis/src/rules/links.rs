//! Copies between two cards.
//!
//! Nothing says which end of one bad link is at fault, so both are named. A card is named alone if
//! the wrong values were its own, or if all the bad links of its node meet in it.

use std::collections::BTreeSet;

use fleet_proto::{Miscompare, text};

use super::case::ids_of;
use super::wording::{soak_first, whereabouts};
use super::{Case, Judgement, Outcome};
use crate::{Attempt, Code, Confidence, Link, NodeEvidence, Target, Verdict};

/// A broken link damages some words. Only a transfer that never took place gets this share wrong.
const WHOLLY_WRONG_PERCENT: u64 = 90;

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    for (node, targets) in case.nodes() {
        let (blocked, links): (Vec<_>, Vec<_>) =
            node.links(targets).into_iter().partition(is_blocked);
        if !blocked.is_empty() {
            outcome.judgements.push(of_blocked(node, &blocked));
        }
        for card in targets {
            outcome.judgements.extend(of_own_errors(card, &links));
        }

        let (damaged, others): (Vec<_>, Vec<_>) =
            links.into_iter().partition(|link| damaged_tests(link) > 0);
        match common_end(node, &damaged, &others) {
            Some(card) => outcome.judgements.push(of_common_end(card, &damaged)),
            None => {
                let of_each = damaged.iter().map(|link| of_damaged(node, link));
                outcome.judgements.extend(of_each);
            }
        }
    }
}

/// In how many of its tests a value went wrong between the two cards.
fn damaged_tests(link: &Link<'_, '_>) -> usize {
    let bad_cells = traced_to_a_card(link);
    // A cell that comes and goes may be right again by the time that the worker looks at it.
    let is_of_link = |sample: &Miscompare| !bad_cells.contains(&word_and_bits(sample));
    let is_damaged = |attempt: &Attempt| {
        // Wrong values that nobody described cannot be put down to a card.
        let is_undescribed = attempt.total().wrong > 0 && attempt.samples().next().is_none();
        is_undescribed || attempt.samples().any(is_of_link)
    };
    let attempts = link.attempts.iter();
    attempts.filter(|attempt| is_damaged(attempt)).count()
}

/// The wrong values that were traced to one of the two cards, in any test of the link.
fn traced_to_a_card(link: &Link<'_, '_>) -> BTreeSet<(u64, u64)> {
    let samples = link.attempts.iter().flat_map(|attempt| attempt.samples());
    let traced = samples.filter(|sample| sample.link_end.is_some());
    traced.map(word_and_bits).collect()
}

/// A wrong value's offset and its flipped bits. A link damages words at random, so it does not
/// repeat those of a bad cell.
fn word_and_bits(sample: &Miscompare) -> (u64, u64) {
    (sample.offset, sample.flipped_bits())
}

fn is_blocked(link: &Link<'_, '_>) -> bool {
    let Some(first) = link.attempts.first() else {
        return false;
    };
    let total = first.total();
    let is_wholly_wrong = total.wrong >= total.checked / 100 * WHOLLY_WRONG_PERCENT;
    total.checked > 0 && is_wholly_wrong && damaged_tests(link) > 0
}

/// The card in which several damaged links meet, if each of its partners has a sound link too.
fn common_end<'t, 'a>(
    node: &NodeEvidence,
    damaged: &[Link<'t, 'a>],
    others: &[Link<'t, 'a>],
) -> Option<&'t Target<'a>> {
    let [first, _, ..] = damaged else {
        return None;
    };
    let is_in_all = |card: &&Target<'_>| damaged.iter().all(|link| link.place_of(card).is_some());
    let culprit = first.ends.into_iter().find(is_in_all)?;

    let has_sound_link = |card: &Target<'_>| {
        let mut plain = node.plain_links.iter();
        let mut own = others.iter().filter(|link| link.place_of(card).is_some());
        plain.any(|link| link.ends.contains(&card.id))
            || own.any(|link| link.attempts.iter().any(|attempt| attempt.is_clean()))
    };
    let ends = damaged.iter().flat_map(|link| link.ends);
    let mut partners = ends.filter(|end| end.id != culprit.id);
    partners.all(has_sound_link).then_some(culprit)
}

/// One line of evidence on a link's test.
fn account(attempt: &Attempt) -> String {
    let total = attempt.total();
    let coverage = attempt.coverage.as_ref();
    let path = coverage.map_or("", |coverage| &coverage.code_path);
    format!(
        "{}, {path}: {} of {} wrong",
        attempt.task.devices.join(" and "),
        total.wrong,
        text::count(total.checked, "word")
    )
}

fn of_blocked(node: &NodeEvidence, links: &[Link<'_, '_>]) -> Judgement {
    let summary = format!(
        "On {}, every copy arrives wholly wrong. That points at an IOMMU or ACS that blocks the \
         copies, not at a broken link.",
        text::count(links.len(), "link")
    );
    let next_step = format!(
        "Boot {} with iommu=pt, or turn ACS off, and test it again. Until then set \
         NCCL_P2P_DISABLE=1.",
        node.name()
    );
    let finding = Code::PeerCopiesBlocked
        .finding(Confidence::Likely, summary, next_step)
        .citing(links.iter().map(|link| account(link.attempts[0])));
    let devices = links.iter().flat_map(|link| ids_of(&link.ends)).collect();
    Judgement::of_node(node, finding, Verdict::Untested, devices)
}

fn of_damaged(node: &NodeEvidence, link: &Link<'_, '_>) -> Judgement {
    let (confidence, how_often) = if damaged_tests(link) > 1 {
        (Confidence::Confirmed, "in a new process too")
    } else {
        (Confidence::Possible, "but only once")
    };
    let summary = format!(
        "Copies between these two cards arrive damaged, {how_often}. Each card's own copies with \
         the host are sound."
    );
    let next_step = format!(
        "Drain {}, and reseat both cards and any bridge between them. If this recurs, have the \
         baseboard serviced.",
        node.name()
    );
    let mut finding = Code::LinkDamagesCopies
        .finding(confidence, summary, next_step)
        .citing(link.attempts.iter().copied().map(account));
    finding.devices = link.ends.map(|end| end.id.to_string()).into();
    finding.follows = vec!["device".into()];
    Judgement {
        finding,
        verdict: Verdict::Suspect,
        devices: ids_of(&link.ends),
    }
}

fn of_common_end(card: &Target<'_>, links: &[Link<'_, '_>]) -> Judgement {
    let confidence = if links.iter().any(|link| damaged_tests(link) > 1) {
        Confidence::Confirmed
    } else {
        Confidence::Likely
    };
    let summary = format!(
        "Copies between this card and {} others arrive damaged. Each of those has a sound link.",
        links.len()
    );
    let next_step = format!(
        "Drain {}, and reseat {} and any bridge on it. If this recurs, try it in another slot.",
        card.node.name(),
        whereabouts(card)
    );
    let attempts = links.iter().flat_map(|link| &link.attempts);
    let finding = Code::CardLinksDamageCopies
        .finding(confidence, summary, next_step)
        .citing(attempts.copied().map(account));
    Judgement::of_device(card, finding, Verdict::Suspect)
}

/// For a card that itself got values wrong while its links were tested. It has passed its own tests,
/// so those values alone do not fail it.
fn of_own_errors(card: &Target<'_>, links: &[Link<'_, '_>]) -> Option<Judgement> {
    let mut attempts = Vec::new();
    for link in links {
        let Some(place) = link.place_of(card) else {
            continue;
        };
        let is_its_fault = |attempt: &&Attempt| {
            let mut samples = attempt.samples();
            samples.any(|sample| sample.link_end == Some(place))
        };
        attempts.extend(link.attempts.iter().copied().filter(is_its_fault));
    }
    if attempts.is_empty() {
        return None;
    }

    let summary = "It passed its own tests, but wrong words in copies with other cards were \
                   traced to its memory.";
    let next_step = soak_first(card);
    let finding = Code::MemoryWrongInLinkTest
        .finding(Confidence::Possible, summary, next_step)
        .citing(attempts.into_iter().map(account));
    Some(Judgement::of_device(card, finding, Verdict::Suspect))
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    const TWO: &str = "a/gpu0 ok; a/gpu1 ok";
    const THREE: &str = "a/gpu0 ok; a/gpu1 ok; a/gpu2 ok";

    #[test]
    fn a_cards_own_error_in_the_test_of_a_link_leaves_its_partner_alone() {
        check(
            &format!("{TWO}; a/gpu0 link:1 own:0; a/gpu0 link:1 retest"),
            "memory-wrong-in-link-test a/gpu0",
            "suspect pass",
        );
        check(
            &format!("{TWO}; a/gpu0 link:1 own:1; a/gpu0 link:1 retest own:1"),
            "memory-wrong-in-link-test a/gpu1",
            "pass suspect",
        );
    }

    #[test]
    fn a_cell_that_comes_and_goes_leaves_the_other_card_alone() {
        for (first, retest) in [
            ("own:1 damaged:64", ""),
            ("own:1", "damaged:64"),
            ("damaged:64", "own:1 damaged:64"),
        ] {
            check(
                &format!("{TWO}; a/gpu0 link:1 {first}; a/gpu0 link:1 retest {retest}"),
                "memory-wrong-in-link-test a/gpu1",
                "pass suspect",
            );
        }
    }

    #[test]
    fn a_cards_own_error_does_not_hide_a_bad_link() {
        // Another word, and other bits of the same word.
        for damage in ["damaged:8", "damaged-otherwise:64"] {
            check(
                &format!("{TWO}; a/gpu0 link:1 own:1 {damage}; a/gpu0 link:1 retest {damage}"),
                "link-damages-copies a/gpu0 a/gpu1; memory-wrong-in-link-test a/gpu1",
                "suspect suspect",
            );
        }
    }

    #[test]
    fn bad_links_that_meet_in_one_card_name_only_that_card() {
        let bad_links = "a/gpu0 link:2 damaged; a/gpu1 link:2 damaged";
        // A sound link is folded to a summary only once a later task has begun.
        let sound_first = format!("{THREE}; a/gpu0 link:1; {bad_links}");
        let sound_last = format!("{THREE}; {bad_links}; a/gpu0 link:1");
        for log in [sound_first, sound_last] {
            let report = check(&log, "card-links-damage-copies a/gpu2", "pass pass suspect");
            assert_eq!(
                report.findings[0].replay.as_deref(),
                Some("fleetctl burn-in --retest 0 --only a/gpu2")
            );
        }
    }

    #[test]
    fn a_partner_with_no_sound_link_is_not_cleared() {
        check(
            &format!("{THREE}; a/gpu0 link:2 damaged; a/gpu1 link:2 damaged; a/gpu0 link:1 hung"),
            "link-damages-copies a/gpu0 a/gpu2; link-damages-copies a/gpu1 a/gpu2",
            "suspect suspect suspect",
        );
    }
}
