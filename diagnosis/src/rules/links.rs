//! Copies between two cards. Nothing says which end of a link is at fault, so both are named.

use fleet_proto::text;

use super::Judgement;
use crate::{Attempt, Confidence, Finding, NodeEvidence, Target, Verdict, codes};

/// A broken link damages some words. Only a transfer that never took place gets this share wrong.
const WHOLLY_WRONG_PERCENT: u64 = 90;

fn wholly_wrong(attempt: &Attempt) -> bool {
    let total = attempt.total();
    total.checked > 0 && total.wrong >= total.checked / 100 * WHOLLY_WRONG_PERCENT
}

fn account(attempt: &Attempt) -> String {
    let total = attempt.total();
    let way = attempt.coverage.as_ref().map_or("", |it| &it.code_path);
    format!(
        "{}, {way}: {} of {} wrong",
        attempt.task.devices.join(" and "),
        total.wrong,
        text::count(total.checked, "word")
    )
}

pub fn apply(node: &NodeEvidence, targets: &[Target<'_>]) -> Vec<Judgement> {
    let bad = node.links(targets).into_iter().filter(|link| {
        link.attempts
            .iter()
            .any(|attempt| attempt.total().wrong > 0)
    });
    let (blocked, damaged): (Vec<_>, Vec<_>) = bad.partition(|link| wholly_wrong(link.attempts[0]));
    let mut judgements = Vec::new();
    if !blocked.is_empty() {
        let summary = format!(
            "Over {}, every copy arrives wholly wrong. That is an IOMMU or ACS in the way, and no broken link.",
            text::count(blocked.len(), "link")
        );
        let next_step = format!(
            "Boot {} with iommu=pt, or turn ACS off, and test it again. Until then set NCCL_P2P_DISABLE=1.",
            node.name()
        );
        let finding = codes::PEER_COPIES_BLOCKED
            .finding(Confidence::Likely, summary, next_step)
            .citing(blocked.iter().map(|link| account(link.attempts[0])));
        judgements.push(Judgement::of_node(
            node,
            finding,
            Verdict::Untested,
            blocked
                .iter()
                .flat_map(|link| link.ends.map(|end| end.id.clone()))
                .collect(),
        ));
    }
    for link in damaged {
        let devices = link.ends.map(|end| end.id.clone()).to_vec();
        let recurred = link
            .attempts
            .iter()
            .filter(|it| it.total().wrong > 0)
            .count()
            > 1;
        let (confidence, again) = if recurred {
            (Confidence::Confirmed, "in a new process too")
        } else {
            (Confidence::Possible, "but only once")
        };
        let summary = format!(
            "Copies between these two cards arrive damaged, {again}. Each card's own copies with the host are sound."
        );
        let next_step = format!(
            "Drain {}, and reseat both cards and any bridge between them. If this recurs, have the baseboard serviced.",
            node.name()
        );
        let finding = codes::LINK_DAMAGES_COPIES
            .finding(confidence, summary, next_step)
            .citing(link.attempts.iter().map(|it| account(it)));
        judgements.push(Judgement {
            finding: Finding {
                devices: devices.clone(),
                follows: vec!["device".into()],
                ..finding
            },
            verdict: Verdict::Suspect,
            devices,
        });
    }
    judgements
}
