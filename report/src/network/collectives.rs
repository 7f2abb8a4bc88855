//! The table of NCCL's all-reduces that the terminal, Markdown and the page share.

use std::collections::BTreeMap;

use fleet_diagnosis::{Collective, CollectiveOutcome, Report};
use fleet_proto::hostlist;
use fleet_proto::text::{bytes, count};

use super::figure_range;
use crate::wording::{comma_list, or_blank};

/// The titles of the table's columns.
pub(crate) const HEADER: [&str; 6] = ["Nodes", "Group", "Outcome", "Bus GB/s", "Size", "NCCL"];

/// Explains the table.
pub(crate) const CAPTION: &str = "Checked all-reduces through NCCL, with the bus bandwidth as \
    nccl-tests defines it. One that went wrong does not show which of its nodes is at fault.";

/// With more all-reduces than this, those that went alike share a row.
const MOST_ROWS: usize = 8;

/// One all-reduce, or several that went alike.
pub(crate) struct Row {
    pub outcome: CollectiveOutcome,
    /// The cells under [`HEADER`].
    pub cells: [String; 6],
}

/// A report's all-reduces.
pub(crate) fn all(report: &Report) -> &[Collective] {
    let network = report.network.as_ref();
    network.map_or(&[], |network| &network.collectives)
}

/// Says how many all-reduces were clean, if any was.
pub(crate) fn counted_clean(report: &Report) -> Option<String> {
    match all(report).iter().filter(|each| is_clean(each)).count() {
        0 => None,
        1 => Some("1 all-reduce was clean".into()),
        clean => Some(format!("{clean} all-reduces were clean")),
    }
}

fn is_clean(collective: &Collective) -> bool {
    collective.outcome == CollectiveOutcome::Clean
}

/// The names of its nodes. A hostlist that cannot be read stands for itself.
fn nodes_of(collective: &Collective) -> Vec<String> {
    hostlist::expand(&collective.nodes).unwrap_or_else(|_| vec![collective.nodes.clone()])
}

fn row(alike: &[&Collective], nodes_in_each: usize) -> Row {
    let first = alike[0];
    let mut group = count(first.ranks, "GPU");
    if nodes_in_each > 1 {
        group += &format!(" on {nodes_in_each} nodes");
    }
    if alike.len() > 1 {
        group = format!("{} x {group}", alike.len());
    }
    let wrong = alike.iter().map(|collective| collective.wrong);
    let wrong = wrong.fold(0, u64::saturating_add);
    let outcome = comma_list([
        first.outcome.to_string(),
        or_blank((wrong > 0).then(|| count(wrong, "sum"))),
        or_blank(first.retest.then_some("retest")),
    ]);
    let cells = [
        hostlist::fold(alike.iter().flat_map(|collective| nodes_of(collective))),
        group,
        outcome,
        figure_range(alike.iter().filter_map(|each| each.bus_gb_per_s)),
        or_blank((first.bytes > 0).then(|| bytes(first.bytes))),
        or_blank(first.nccl_version.as_ref()),
    ];
    Row {
        outcome: first.outcome,
        cells,
    }
}

/// The table's rows, the worst first. Every all-reduce is in one of them.
pub(crate) fn rows(report: &Report) -> Vec<Row> {
    let all = all(report);
    let not_clean = all.iter().filter(|each| !is_clean(each)).count();
    let mut groups = BTreeMap::<_, Vec<&Collective>>::new();
    for (position, collective) in all.iter().enumerate() {
        let is_alone = all.len() <= MOST_ROWS || (!is_clean(collective) && not_clean <= MOST_ROWS);
        let nodes = nodes_of(collective).len();
        let version = &collective.nccl_version;
        let sort = (collective.ranks, collective.bytes, version);
        let own_row = is_alone.then_some(position);
        let key = (collective.outcome, nodes, own_row, collective.retest, sort);
        groups.entry(key).or_default().push(collective);
    }
    let rows = groups.iter();
    rows.map(|(&(_, nodes, ..), alike)| row(alike, nodes))
        .collect()
}
