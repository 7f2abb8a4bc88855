//! The page's table of each card's speeds, under the rating and the median of its model.

use fleet_diagnosis::Report;
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::{badge, device_link, table};
use crate::speeds::{self, Row};

/// Past this, only failed and suspect cards get a row. Every card's details have its speeds.
const MOST_CARDS: usize = 64;

fn row(row: &Row<'_>) -> Markup {
    let [name, figures @ ..] = &row.cells;
    html! {
        tr.summary[row.card.is_none()] {
            td {
                @match row.card {
                    Some(card) => { (badge(card.verdict)) " " (device_link(card)) }
                    None => { (printable(name)) }
                }
            }
            @for figure in figures { td { (figure) } }
        }
    }
}

/// The table, if any speed was measured.
pub(super) fn section(report: &Report) -> Markup {
    let rows = speeds::rows(report, MOST_CARDS);
    html! {
        @if !rows.is_empty() {
            section #speeds {
                h2 { "Speeds" }
                p { small { (speeds::caption(report)) } }
                (table(speeds::HEADER, rows.iter().map(row)))
            }
        }
    }
}
