//! Copies between two cards. Nothing says which end of a link is at fault, so both are named.

use fleet_proto::text;

use super::case::ids_of;
use super::{Case, Judgement, Outcome};
use crate::{Attempt, Code, Confidence, Link, NodeEvidence, Verdict};

/// A broken link damages some words. Only a transfer that never took place gets this share wrong.
const WHOLLY_WRONG_PERCENT: u64 = 90;

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    for (node, targets) in case.nodes() {
        let mut bad_links = node.links(targets);
        bad_links.retain(|link| failed_tests(link) > 0);
        let (blocked, damaged): (Vec<_>, Vec<_>) = bad_links
            .into_iter()
            .partition(|link| is_wholly_wrong(link.attempts[0]));
        if !blocked.is_empty() {
            outcome.judgements.push(of_blocked(node, &blocked));
        }
        for link in damaged {
            outcome.judgements.push(of_damaged(node, &link));
        }
    }
}

fn failed_tests(link: &Link<'_, '_>) -> usize {
    let attempts = link.attempts.iter();
    attempts.filter(|attempt| attempt.total().wrong > 0).count()
}

fn is_wholly_wrong(attempt: &Attempt) -> bool {
    let total = attempt.total();
    total.checked > 0 && total.wrong >= total.checked / 100 * WHOLLY_WRONG_PERCENT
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
    let (confidence, how_often) = if failed_tests(link) > 1 {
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
