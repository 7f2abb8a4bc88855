//! The page's sections for what only `analyze` gives, but for the timeline.

use fleet_diagnosis::{Analysis, Impact, PastFault};
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::table;
use crate::analysis::standing::Standing;
use crate::analysis::{self, PAST_FAULTS_CAPTION, impact, readings, reliability, watch_list};

/// The entries of a list after these are folded away.
const ENTRIES_SHOWN_AT_FIRST: usize = 10;
const MOST_ENTRIES: usize = 500;
const MOST_READINGS: usize = 50;

/// What a fault has cost and when it showed, for a table's cell.
pub(super) fn impact_lines(impact: &Impact) -> Markup {
    html! {
        @if let Some(lost) = impact::gpu_hours(impact) { div { b { (lost) } } }
        div { (impact::failed_runs(impact)) }
        @for (label, time) in impact::times(impact) {
            div { small { (label) " " (printable(&time)) } }
        }
    }
}

/// What the report concludes of a node or a card, as a link to where it says so.
pub(super) fn standing_link(standing: Standing) -> Markup {
    let target = match standing {
        Standing::Finding(number) => format!("#finding-{number}"),
        Standing::Watched => "#watch-list".into(),
        Standing::PastFault => "#past-faults".into(),
        Standing::NotBlamed => return html! { (standing) },
    };
    html! { a href=(target) { (standing) } }
}

/// A table whose later rows are folded away.
fn folded_table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = Markup>) -> Markup {
    let mut rows = rows.peekable();
    html! {
        (table(header, rows.by_ref().take(ENTRIES_SHOWN_AT_FIRST)))
        @if rows.peek().is_some() {
            details {
                summary { "The rest of the list" }
                (table(header, rows))
            }
        }
    }
}

/// A long hostlist wraps at its commas, and not in the middle of a number.
fn places_cell(places: &str) -> Markup {
    html! { td.places { @for part in printable(places).split_inclusive(',') { (part) wbr; } } }
}

fn watch_row(entry: &watch_list::Entry<'_>) -> Markup {
    html! {
        tr {
            (places_cell(&entry.places))
            td { (printable(entry.reason)) }
        }
    }
}

/// The nodes that are worth a burn-in, and its command.
pub(super) fn watch_list(analysis: &Analysis) -> Markup {
    if analysis.watch_list.is_empty() {
        return html! {};
    }
    let excerpt = watch_list::excerpt(&analysis.watch_list, MOST_ENTRIES);
    html! {
        section #watch-list .stacks {
            h2 { "Watch list" }
            p { small { (watch_list::CAPTION) } }
            (folded_table(["Node or card", "Why"], excerpt.entries.iter().map(watch_row)))
            @if let Some(more) = &excerpt.left_out { p { (more) } }
            @for (label, command) in &excerpt.commands {
                p { b { (label) ": " } code { (printable(command)) } }
            }
        }
    }
}

fn past_fault_row(fault: &PastFault) -> Markup {
    html! {
        tr {
            (places_cell(&analysis::past_culprits(fault)))
            td.impact { (impact_lines(&fault.impact)) }
            td { (printable(&fault.summary)) }
        }
    }
}

/// The faults that have ended.
pub(super) fn past_faults(analysis: &Analysis) -> Markup {
    let faults = &analysis.past_faults;
    let rows = faults.iter().take(MOST_ENTRIES).map(past_fault_row);
    html! {
        @if !faults.is_empty() {
            section #past-faults .stacks {
                h2 { "Past faults" }
                p { small { (PAST_FAULTS_CAPTION) } }
                (folded_table(["Node or card", "Impact", "What happened"], rows))
                @if let Some(more) = analysis::left_out(faults.len(), MOST_ENTRIES) { p { (more) } }
            }
        }
    }
}

fn text_row<const N: usize>(cells: [String; N]) -> Markup {
    html! { tr { @for cell in cells { td { (printable(&cell)) } } } }
}

/// The failures for each 1,000 node-days, and the mean time to failure.
pub(super) fn reliability(analysis: &Analysis) -> Markup {
    let Some(figures) = &analysis.reliability else {
        return html! {};
    };
    let rates = reliability::rate_rows(figures).map(text_row);
    let sizes = reliability::size_rows(figures).map(text_row);
    html! {
        section #reliability {
            h2 { "Reliability" }
            p { (reliability::summary(figures)) }
            div.side-by-side {
                article {
                    h3 { "Failures by kind" }
                    (table(reliability::RATE_HEADER, rates))
                }
                @if !figures.by_size.is_empty() {
                    article {
                        h3 { (reliability::SIZE_CAPTION) }
                        (table(reliability::size_header(figures), sizes))
                    }
                }
            }
        }
    }
}

/// Which column served as what, and which rows were skipped.
pub(super) fn readings(analysis: &Analysis) -> Markup {
    html! {
        @if !analysis.tables.is_empty() {
            section #readings {
                h2 { "How the input was read" }
                ul {
                    @for (label, text) in readings::lines(&analysis.tables, MOST_READINGS) {
                        li { b { (label) ": " } (printable(&text)) }
                    }
                }
            }
        }
    }
}
