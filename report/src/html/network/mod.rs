//! The page's section on the network: the map of ports, the matrix of pairs and the collectives.
//!
//! None of it needs the script. Each cell's details are its `title`, which the style also shows
//! while the cell has the focus.

mod map;
mod matrix;

use fleet_diagnosis::{CollectiveOutcome, Report};
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::table;
use crate::network::{self, collectives};

fn collective_row(row: &collectives::Row) -> Markup {
    html! {
        tr.bad[row.outcome < CollectiveOutcome::NotRun] {
            @for cell in &row.cells { td { (printable(cell)) } }
        }
    }
}

fn collective_table(report: &Report) -> Markup {
    let rows = collectives::rows(report);
    html! {
        @if !rows.is_empty() {
            div #collectives {
                h3 { "Collectives" }
                p { small { (collectives::CAPTION) } }
                (table(collectives::HEADER, rows.iter().map(collective_row)))
            }
        }
    }
}

/// The section, if the report has ports or collectives.
pub(super) fn section(report: &Report) -> Markup {
    let has_ports = network::ports(report).next().is_some();
    html! {
        @if has_ports || !collectives::all(report).is_empty() {
            section #network {
                h2 { "Network" }
                @if let Some(summary) = network::traffic_summary(report) { p { (summary) } }
                div.pictures {
                    (map::figure(report))
                    (matrix::figures(report))
                }
                (collective_table(report))
            }
        }
    }
}
