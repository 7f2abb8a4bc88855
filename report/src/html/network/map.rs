//! The map of ports, as a small table for each leaf, or as one table if its nodes share rows.

use fleet_diagnosis::{Device, Report, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::{count, printable};
use maud::{Markup, html};

use crate::html::device_fragment;
use crate::network::columns::Column;
use crate::network::map::{Block, Cell, Map, Room, Row};
use crate::network::{self, figure_range, is_culprit};
use crate::wording::{comma_list, or_blank};

const ROOM: Room = Room {
    nodes: 64,
    leaves: 24,
};
/// A longer block is cut into tables that can stand side by side.
const MOST_ROWS_IN_A_TABLE: usize = 16;

fn port_details(port: &Device) -> String {
    comma_list([
        format!("{}: {}", port.id, port.verdict),
        or_blank(port.reason.as_ref()),
        network::measurements(port),
        or_blank(network::leaf(port).map(|leaf| format!("leaf {leaf}"))),
    ])
}

fn group_details(ports: &[&Device], verdict: Verdict) -> String {
    let with_verdict = ports.iter().filter(|port| port.verdict == verdict).count();
    let mut details = format!("{}: {with_verdict} {verdict}", count(ports.len(), "port"));
    let speeds = figure_range(ports.iter().filter_map(|port| network::speed(port)));
    if !speeds.is_empty() {
        details += &format!(", {speeds} Gbit/s");
    }
    details
}

fn cell(cell: &Cell<'_>) -> Markup {
    html! {
        td {
            @match (&cell.ports[..], cell.verdict()) {
                ([port], _) => {
                    a class={ "cell " (port.verdict) } href=(device_fragment(&port.id))
                        title=(printable(&port_details(port))) { (cell.text()) }
                }
                (ports, Some(verdict)) => {
                    span class={ "cell several " (verdict) } tabindex="0"
                        title=(group_details(ports, verdict)) { (cell.text()) }
                }
                (_, None) => {}
            }
        }
    }
}

/// A row's label and cells. A label that is only a count unfolds to name its nodes.
fn row(row: &Row<'_>) -> Markup {
    let label = row.label();
    let nodes = hostlist::fold(&row.nodes);
    html! {
        th.blamed[is_culprit(row.verdict)] scope="row" {
            @if label == nodes {
                (printable(&label))
            } @else {
                details { summary { (printable(&label)) } (printable(&nodes)) }
            }
        }
        @for each in &row.cells { (cell(each)) }
    }
}

fn column_titles(columns: &[Column<'_>]) -> Markup {
    html! {
        @for column in columns {
            @let rail = column.rail.map(|rail| format!("Rail {}", printable(rail)));
            th scope="col" title=[rail] { (printable(&column.title)) }
        }
    }
}

fn leaf_title(block: &Block<'_>) -> Markup {
    html! {
        (printable(&block.title))
        @if let Some(code) = block.finding { " " mark { (printable(code)) } }
    }
}

fn tiles(map: &Map<'_>) -> Markup {
    html! {
        @for block in &map.blocks {
            @for rows in block.rows.chunks(MOST_ROWS_IN_A_TABLE) {
                div.leaf.scroll.named[block.finding.is_some()] {
                    @if !block.title.is_empty() { h4 { (leaf_title(block)) } }
                    table {
                        tr { td {} (column_titles(&map.columns)) }
                        @for each in rows { tr { (row(each)) } }
                    }
                }
            }
        }
    }
}

/// A folded leaf has only a few rows, so all go in one table, where the rails line up.
fn one_table(map: &Map<'_>) -> Markup {
    html! {
        div.leaf.scroll {
            table {
                thead { tr { td colspan="2" {} (column_titles(&map.columns)) } }
                @for block in &map.blocks {
                    tbody.named[block.finding.is_some()] {
                        @for (index, each) in block.rows.iter().enumerate() {
                            tr {
                                @if index == 0 {
                                    th scope="rowgroup" rowspan=(block.rows.len()) {
                                        (leaf_title(block))
                                    }
                                }
                                (row(each))
                            }
                        }
                    }
                }
            }
        }
    }
}

/// The map, if the report has ports.
pub(super) fn figure(report: &Report) -> Markup {
    html! {
        @if let Some(map) = Map::of(report, ROOM) {
            div #ports {
                h3 { "Nodes by rail" }
                p { small { (printable(&map.caption(report))) " Click a port for its details." } }
                div.tiles { @if map.is_folded() { (one_table(&map)) } @else { (tiles(&map)) } }
            }
        }
    }
}
