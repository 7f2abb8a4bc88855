//! Gives news of a network link another meaning, where other lines show that it has one.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{Clue, Moment};

use super::context::Context;
use super::item::Item;
use super::meanings::Meanings;
use crate::Code;

/// A driver reports its unused ports within this long of starting.
const START_UP_MS: i64 = 1_000_000;
/// A driver has looked at each port's module within this long of the boot.
const FIRST_PROBE_MS: i64 = 120_000;
/// This many nodes are unlikely to lose a port each, by themselves, within `TOGETHER_MS`.
pub(crate) const NODES_THAT_SHARE_A_CAUSE: usize = 3;
pub(crate) const TOGETHER_MS: i64 = 2 * 60 * 1000;
/// A line about a port and the watch's word on it are the same news if they are this close.
const SAME_NEWS_MS: i64 = 10 * 60 * 1000;

/// A link that is down is only a remark at the boot. At any other time, it went down.
pub(super) fn notice_links_lost_in_use(
    meanings: &Meanings,
    context: &Context<'_>,
    items: &mut [Item<'_>],
) {
    let Some(went_down) = meanings.of_code(Code::LinkWentDown) else {
        return;
    };
    let mut starts_by_node = BTreeMap::<_, Vec<Option<Moment>>>::new();
    for (_, start) in context.values("driver_started") {
        let of_node = starts_by_node.entry(start.clue.node.as_str()).or_default();
        of_node.push(start.clue.at);
    }
    for item in items.iter_mut().filter(|item| item.is(Code::LinkWasDown)) {
        let at = item.clue.at;
        // A signature has already told the two apart where the line gives the time since the boot.
        let has_uptime = at.is_some_and(|at| at.uptime_ms.is_some());
        let is_just_after = |start: &Option<Moment>| {
            let gap_ms = at.zip(*start).and_then(|(at, start)| at.ms_after(&start));
            gap_ms.is_none_or(|gap_ms| (0..START_UP_MS).contains(&gap_ms))
        };
        let starts = starts_by_node.get(item.clue.node.as_str());
        if !has_uptime && !starts.is_some_and(|starts| starts.iter().any(is_just_after)) {
            item.meaning = went_down.clone();
        }
    }
}

/// A module that is faulty from the boot on may sit in a port that nobody uses.
pub(super) fn doubt_ports_that_never_worked(meanings: &Meanings, items: &mut [Item<'_>]) {
    let Some(trouble) = meanings.of_code(Code::DriverTrouble) else {
        return;
    };
    for item in items
        .iter_mut()
        .filter(|item| item.is(Code::PortFailed) && item.clue.about_node)
    {
        let uptime_ms = item.clue.last_at.and_then(|at| at.uptime_ms);
        if uptime_ms.is_some_and(|uptime_ms| uptime_ms < FIRST_PROBE_MS) {
            item.meaning = trouble.clone();
        }
    }
}

/// Leaves one account of each port's trouble. A line that states a failure is a better one than
/// the watch's, and the watch's is better than a line that only says that the link was down.
pub(super) fn drop_second_accounts(items: &mut Vec<Item<'_>>) {
    let mut watched = BTreeMap::<&str, Vec<&Clue>>::new();
    let mut failures = BTreeMap::<&str, Vec<&Clue>>::new();
    for item in items.iter() {
        let clue = item.clue;
        if clue.watched_port().is_some() {
            watched.entry(&clue.node).or_default().push(clue);
        } else if item.is(Code::PortFailed) || item.is(Code::AdapterFailed) {
            failures.entry(&clue.node).or_default().push(clue);
        }
    }
    items.retain(|item| {
        let clue = item.clue;
        if clue.watched_port().is_some() {
            let mut lines = failures.get(clue.node.as_str()).into_iter().flatten();
            !lines.any(|line| is_same_news(clue, line))
        } else if item.is(Code::LinkWasDown) {
            let mut words = watched.get(clue.node.as_str()).into_iter().flatten();
            !words.any(|word| is_same_news(word, clue))
        } else {
            true
        }
    });
}

/// Whether a line of the same node is about the port and the time that the watch speaks of.
fn is_same_news(watched: &Clue, line: &Clue) -> bool {
    let adapter = watched.values.get(Clue::ADAPTER);
    let names_port = watched
        .watched_port()
        .is_some_and(|port| has_name(&line.text, port))
        || adapter.is_some_and(|address| !address.is_empty() && line.text.contains(address));
    // A line without a time may be of any.
    let is_long_after = |later: Option<Moment>, earlier: Option<Moment>| {
        let gap_ms = later
            .zip(earlier)
            .and_then(|(later, earlier)| later.ms_after(&earlier));
        gap_ms.is_some_and(|gap_ms| gap_ms > SAME_NEWS_MS)
    };
    names_port
        && !is_long_after(line.at, watched.last_at)
        && !is_long_after(watched.at, line.last_at.or(line.at))
}

/// Whether `name` stands in `text` as a whole: mlx5_1 does not in mlx5_10.
fn has_name(text: &str, name: &str) -> bool {
    let is_in_a_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    text.match_indices(name).any(|(start, _)| {
        let before = &text[..start];
        let after = &text[start + name.len()..];
        !before.ends_with(is_in_a_name) && !after.starts_with(is_in_a_name)
    })
}

/// Ports that fail on several nodes at once blame none of those nodes.
pub(super) fn doubt_ports_that_failed_together(meanings: &Meanings, items: &mut [Item<'_>]) {
    let Some(together) = meanings.of_code(Code::PortsFailedTogether) else {
        return;
    };
    // NCCL's lines have no time, and those of one job are taken to be of one moment.
    let moment = |item: &Item<'_>| Some(item.clue.at?.unix_ms? / TOGETHER_MS);
    let mut nodes_by_moment = BTreeMap::<_, BTreeSet<_>>::new();
    let is_lost = |item: &Item<'_>| item.is(Code::PortFailed) || item.clue.watched_port().is_some();
    for item in items.iter().filter(|item| is_lost(item)) {
        let nodes = nodes_by_moment.entry(moment(item)).or_default();
        nodes.insert(item.clue.node.as_str());
    }
    for item in items.iter_mut().filter(|item| is_lost(item)) {
        let from = moment(item).map(|moment| moment - 1);
        let to = moment(item).map(|moment| moment + 1);
        let nearby = nodes_by_moment.range(from..=to);
        let nodes = nearby.flat_map(|(_, nodes)| nodes.iter().take(NODES_THAT_SHARE_A_CAUSE));
        if nodes.collect::<BTreeSet<_>>().len() >= NODES_THAT_SHARE_A_CAUSE {
            item.meaning = together.clone();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::has_name;

    #[test]
    fn a_name_is_found_whole_and_may_have_punctuation() {
        assert!(has_name("port mlx4_0:2 is down", "mlx4_0:2"));
        assert!(has_name("mlx5_10 and mlx5_1: down", "mlx5_1"));
        assert!(!has_name("mlx5_10: down", "mlx5_1"));
        assert!(!has_name("veth1: down", "eth1"));
    }
}
