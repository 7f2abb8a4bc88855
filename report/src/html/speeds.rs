//! Each card's speeds, under the rating and the median of its model.

use fleet_diagnosis::Report;
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::{encoded, sign, table};
use crate::speeds::{self, Row};

/// Past this, only the cards that are unwell get a row. Every card's details have its speeds.
const MOST_CARDS: usize = 64;

fn row(
    Row {
        card,
        cells: [name, figures @ ..],
    }: &Row<'_>,
) -> Markup {
    html! {
        tr.summary[card.is_none()] {
            td {
                @if let Some(card) = card {
                    i class={ "cell " (card.verdict) } { (sign(card.verdict)) }
                    " " a href={ "#device=" (encoded(&card.id)) } { (printable(name)) }
                } @else { (printable(name)) }
            }
            @for figure in figures { td { (figure) } }
        }
    }
}

pub fn section(report: &Report) -> Markup {
    let rows = speeds::rows(report, MOST_CARDS);
    html! {
        @if !rows.is_empty() { section #speeds {
            h2 { "Speeds" }
            p { small { (speeds::caption(report)) } }
            (table(speeds::HEADER, html! { @for it in &rows { (row(it)) } }))
        } }
    }
}
