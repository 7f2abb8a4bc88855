//! The network in Markdown: the map of ports, and the collectives.

use fleet_diagnosis::{Report, Verdict};
use fleet_proto::hostlist;

use super::{plain, table};
use crate::network::map::{Block, Cell, Map, Room, Row};
use crate::network::{self, collectives, is_culprit};

const ROOM: Room = Room {
    nodes: 32,
    leaves: 16,
};

fn table_row(cells: &[String]) -> String {
    format!("| {} |\n", cells.join(" | "))
}

fn cell(cell: &Cell<'_>) -> String {
    match cell.verdict() {
        None | Some(Verdict::Pass) => cell.text(),
        Some(_) => format!("**{}**", cell.text()),
    }
}

fn leaf_cell(block: &Block<'_>) -> String {
    match block.finding {
        Some(code) => format!("**{}: {}**", plain(&block.title), plain(code)),
        None => plain(&block.title),
    }
}

/// A ticket may be all that its reader has, so blamed nodes are always named.
fn nodes_cell(row: &Row<'_>) -> String {
    if is_culprit(row.verdict) {
        plain(&hostlist::fold(&row.nodes))
    } else {
        plain(&row.label())
    }
}

fn map(map: &Map<'_>, report: &Report) -> String {
    let has_leaves = map.blocks.iter().any(|block| !block.title.is_empty());
    let mut header = Vec::from_iter(has_leaves.then(|| "Leaf".to_owned()));
    header.push("Nodes".into());
    let labels = header.len();
    header.extend(map.columns.iter().map(|column| plain(&column.title)));

    let mut out = format!(
        "\n{}\n\n{}",
        plain(&map.caption(report)),
        table_row(&header)
    );
    out += &format!("|{}", "---|".repeat(labels));
    out += &format!("{}\n", "--:|".repeat(map.columns.len()));
    for block in &map.blocks {
        for row in &block.rows {
            let mut cells = Vec::from_iter(has_leaves.then(|| leaf_cell(block)));
            cells.push(nodes_cell(row));
            cells.extend(row.cells.iter().map(cell));
            out += &table_row(&cells);
        }
    }
    out
}

/// The section, or nothing if the report has neither ports nor collectives.
pub(super) fn section(report: &Report) -> String {
    let mut out = String::new();
    if let Some(summary) = network::traffic_summary(report) {
        out += &format!("\n{summary}\n");
    }
    out.extend(Map::of(report, ROOM).map(|ports| map(&ports, report)));
    let rows = collectives::rows(report);
    if !rows.is_empty() {
        out += &format!("\n{}\n", collectives::CAPTION);
        out += &table(collectives::HEADER, rows.into_iter().map(|row| row.cells));
    }
    if out.is_empty() {
        return out;
    }
    format!("\n### Network\n{out}")
}
