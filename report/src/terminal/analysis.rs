//! The terminal's sections for what only `analyze` gives.

use fleet_diagnosis::{Analysis, Impact};

use crate::analysis::{self, PAST_FAULTS_CAPTION, impact, readings, reliability, watch_list};
use crate::layout::{Style, Table};

/// The most entries of any one list. The page and the JSON have more.
const MOST_ENTRIES: usize = 5;

/// Which column served as what, and which rows were skipped.
pub(super) fn readings(analysis: &Analysis, style: Style) -> String {
    let mut out = String::new();
    for (label, text) in readings::lines(&analysis.tables, MOST_ENTRIES) {
        out += &style.paragraph(&format!("{label}: "), &text);
    }
    out
}

/// The failures for each 1,000 node-days, and the mean time to failure.
pub(super) fn reliability(analysis: &Analysis, style: Style) -> String {
    let Some(figures) = &analysis.reliability else {
        return String::new();
    };
    let mut rates = Table::new(reliability::RATE_HEADER);
    for cells in reliability::rate_rows(figures) {
        rates.add_row(cells);
    }
    let mut out = style.paragraph("", &reliability::summary(figures));
    out += &rates.render(style);
    if figures.by_size.is_empty() {
        return out;
    }
    let mut sizes = Table::new(reliability::size_header(figures));
    for cells in reliability::size_rows(figures) {
        sizes.add_row(cells);
    }
    out += "\n";
    out += &style.paragraph("", &format!("{}:", reliability::SIZE_CAPTION));
    out + &sizes.render(style)
}

/// The cost on one line and the period on the next, so that no time is split between two.
pub(super) fn impact_lines(indent: &str, impact: &Impact, style: Style) -> String {
    let lead = format!("{indent}Impact: ");
    let mut out = style.paragraph(&lead, &impact::cost(impact));
    if let Some(period) = impact::period(impact) {
        out += &style.paragraph(&" ".repeat(lead.len()), &period);
    }
    out
}

/// The nodes that are worth a burn-in, and its command.
pub(super) fn watch_list(analysis: &Analysis, style: Style) -> String {
    if analysis.watch_list.is_empty() {
        return String::new();
    }
    let excerpt = watch_list::excerpt(&analysis.watch_list, MOST_ENTRIES);
    let mut out = style.heading("", &format!("Watch list. {}", watch_list::CAPTION));
    for entry in excerpt.entries {
        out += &style.paragraph("- ", &format!("{}: {}", entry.places, entry.reason));
    }
    if let Some(more) = excerpt.left_out {
        out += &style.paragraph("- ", &more);
    }
    for (label, command) in excerpt.commands {
        // The label has a line of its own, which leaves the width to a long list of nodes.
        out += &style.paragraph("", &format!("{label}:"));
        out += &style.command("  ", &command);
    }
    out
}

/// The faults that have ended.
pub(super) fn past_faults(analysis: &Analysis, style: Style) -> String {
    if analysis.past_faults.is_empty() {
        return String::new();
    }
    let mut out = style.heading("", &format!("Past faults. {PAST_FAULTS_CAPTION}"));
    for fault in analysis.past_faults.iter().take(MOST_ENTRIES) {
        let culprits = analysis::past_culprits(fault);
        out += &style.paragraph("- ", &format!("{culprits}: {}", fault.summary));
        out += &impact_lines("  ", &fault.impact, style);
    }
    if let Some(more) = analysis::left_out(analysis.past_faults.len(), MOST_ENTRIES) {
        out += &style.paragraph("- ", &more);
    }
    out
}
