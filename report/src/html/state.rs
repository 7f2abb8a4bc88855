//! The parts of the page that only the fleet's state has.

use fleet_diagnosis::{Report, Verb};
use fleet_proto::text::{printable, shorten};
use maud::{Markup, html};

use super::{sentence, table};
use crate::{state, wording};

/// Every device's details have its own burn-ins, so the table need not be whole.
const MOST_ROWS: usize = 200;
const MOST_CELL_CHARACTERS: usize = 300;

/// Names the nodes that are offline, if any are.
pub(super) fn offline(report: &Report) -> Markup {
    html! {
        @if let Some(offline) = state::offline(report) {
            p #offline { b { "Offline: " } (printable(&offline)) }
        }
    }
}

fn row(cells: &[String; 5]) -> Markup {
    html! { tr { @for cell in cells { td { (printable(&shorten(cell, MOST_CELL_CHARACTERS))) } } } }
}

/// What each device was given and when, and what was never tested.
pub(super) fn section(report: &Report) -> Markup {
    let rows = state::given_rows(report);
    html! {
        @if report.kind == Verb::Fleet {
            section #given {
                h2 { "What was tested" }
                @if !rows.is_empty() {
                    p { small { (state::GIVEN_CAPTION) } }
                    (table(state::GIVEN_HEADER, rows.iter().take(MOST_ROWS).map(row)))
                }
                @if rows.len() > MOST_ROWS {
                    p { "And " (rows.len() - MOST_ROWS) " older rows. Click a device for its own." }
                }
                p { b { "Not tested: " } (sentence(&wording::not_tested(report))) }
            }
        }
    }
}
