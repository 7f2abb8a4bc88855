//! Compares the findings that name whole nodes, and the nodes' drivers.

use std::collections::{BTreeMap, HashMap};

use fleet_proto::hostlist;

use super::{Blame, Change, Diff, IndexedReport, Outcome, mended_text};
use crate::{Cause, DeviceKind, Finding, Node, Property, Verdict};

pub(super) fn compare(before: &IndexedReport<'_>, after: &IndexedReport<'_>, diff: &mut Diff) {
    let earlier_nodes = before.report.nodes.iter();
    let earlier: HashMap<_, _> = earlier_nodes.map(|node| (&node.name, node)).collect();
    let mut nodes_by_upgrade = BTreeMap::<_, Vec<_>>::new();
    for now in &after.report.nodes {
        let then = earlier.get(&now.name);
        if let Some(then) = then
            && let Some(old) = &then.driver
            && let Some(new) = &now.driver
            && old != new
        {
            nodes_by_upgrade
                .entry((old, new))
                .or_default()
                .push(&now.name);
        }

        let Some((outcome, finding)) = outcome(before, after, now) else {
            continue;
        };
        let change = Change {
            id: now.name.clone(),
            uuid: None,
            before: then.map(|then| then.verdict),
            after: Some(now.verdict),
            code: Some(finding.code.clone()),
            text: match outcome {
                Outcome::Mended => mended_text(&finding.summary),
                _ => finding.summary.clone(),
            },
        };
        diff.add(outcome, change);
    }

    for ((old, new), names) in nodes_by_upgrade {
        diff.changed.push(Change {
            id: hostlist::fold(names),
            uuid: None,
            before: None,
            after: None,
            code: None,
            text: format!("driver {old} is now {new}"),
        });
    }
}

/// The list that a node goes in, if any, and the finding that puts it there.
fn outcome<'a>(
    before: &IndexedReport<'a>,
    after: &IndexedReport<'a>,
    node: &Node,
) -> Option<(Outcome, &'a Finding)> {
    let outcome_among = |old: &Blame<'a>, new: &Blame<'a>| match (
        hardware_finding(old, node),
        hardware_finding(new, node),
    ) {
        (None, None) => None,
        (None, Some(new)) => Some((Outcome::Broke, new)),
        (Some(_), Some(new)) => Some((Outcome::StillUnwell, new)),
        (Some(old), None) if was_retested(before, after, node, old) => Some((Outcome::Mended, old)),
        (Some(old), None) => Some((Outcome::NotRetested, old)),
    };
    let outcomes = [
        outcome_among(&before.blame, &after.blame),
        outcome_among(&before.blame_by_traffic, &after.blame_by_traffic),
    ];
    outcomes
        .into_iter()
        .flatten()
        .min_by_key(|(outcome, _)| *outcome)
}

fn hardware_finding<'a>(blame: &Blame<'a>, node: &Node) -> Option<&'a Finding> {
    let finding = *blame.get(node.name.as_str())?;
    (finding.cause == Cause::Hardware).then_some(finding)
}

/// Whether the later run loaded enough of a node for its fault to have shown again.
fn was_retested(
    before: &IndexedReport<'_>,
    after: &IndexedReport<'_>,
    node: &Node,
    finding: &Finding,
) -> bool {
    if finding.has(Property::NeedsTraffic) {
        let given = after.traffic.given_to_node(&node.name);
        let needed = before.traffic.needed_by_node(finding, &node.name);
        return given.shows_anything() && given.meets(&needed);
    }
    let is_network_only = |run: &IndexedReport<'_>| {
        let mut scope = run.report.scope.iter();
        scope.any(|scope| scope.devices == [DeviceKind::Port])
    };
    if is_network_only(after) && !is_network_only(before) {
        return false;
    }
    let loaded_before = before.cards_loaded_on(&node.name);
    // A run of whole nodes loads all the cards that there are, though a repair may have left fewer.
    let cards_needed = if after.report.is_partial() {
        loaded_before
    } else {
        loaded_before.min(1)
    };
    node.verdict != Verdict::Untested && after.cards_loaded_on(&node.name) >= cards_needed
}
