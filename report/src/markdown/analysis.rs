//! The Markdown sections for what only `analyze` gives.

use fleet_diagnosis::{Analysis, PastFault, Rate};

use super::{MOST_ROWS, code, plain, table};
use crate::analysis::standing::{self, RATES_CAVEAT, Standings};
use crate::analysis::{self, PAST_FAULTS_CAPTION, impact, readings, reliability, watch_list};
use crate::wording::or_blank;

/// The most entries of any one list. The page and the JSON have more.
const MOST_ENTRIES: usize = 15;
const MOST_VALUES_OF_A_FACTOR: usize = 3;

fn paragraph_if_any(text: Option<String>) -> String {
    or_blank(text.map(|text| format!("\n{text}\n")))
}

/// The nodes that are worth a burn-in, and its command.
pub(super) fn watch_list(analysis: &Analysis) -> String {
    if analysis.watch_list.is_empty() {
        return String::new();
    }
    let excerpt = watch_list::excerpt(&analysis.watch_list, MOST_ENTRIES);
    let entries = excerpt.entries.into_iter();
    let rows = entries.map(|entry| [entry.places, entry.reason.into()]);
    let mut out = format!("\n### Watch list\n\n{}\n", watch_list::CAPTION);
    out += &table(["Node or card", "Why"], rows);
    out += &paragraph_if_any(excerpt.left_out);
    for (label, command) in excerpt.commands {
        out += &format!("\n**{label}:** {}\n", code(&command));
    }
    out
}

fn past_fault_row(fault: &PastFault) -> [String; 3] {
    [
        analysis::past_culprits(fault),
        impact::in_full(&fault.impact),
        fault.summary.clone(),
    ]
}

/// The faults that have ended.
pub(super) fn past_faults(analysis: &Analysis) -> String {
    let faults = &analysis.past_faults;
    if faults.is_empty() {
        return String::new();
    }
    let rows = faults.iter().take(MOST_ENTRIES).map(past_fault_row);
    let mut out = format!("\n### Past faults\n\n{PAST_FAULTS_CAPTION}\n");
    out += &table(["Node or card", "Impact", "What happened"], rows);
    out + &paragraph_if_any(analysis::left_out(faults.len(), MOST_ENTRIES))
}

/// The failures for each 1,000 node-days, and the mean time to failure.
pub(super) fn reliability(analysis: &Analysis) -> String {
    let Some(figures) = &analysis.reliability else {
        return String::new();
    };
    let mut out = format!("\n### Reliability\n\n{}\n", reliability::summary(figures));
    out += &table(reliability::RATE_HEADER, reliability::rate_rows(figures));
    if !figures.by_size.is_empty() {
        let header = reliability::size_header(figures);
        out += &format!("\n{}:\n", reliability::SIZE_CAPTION);
        out += &table(header, reliability::size_rows(figures));
    }
    out
}

/// The highest raw rates of each factor, with what the report concludes of each node and card.
pub(super) fn rates(rates: &[Rate], standings: &Standings<'_>) -> String {
    let factors = rates.chunk_by(|left, right| left.factor == right.factor);
    let highest = factors.flat_map(|rates| rates.iter().take(MOST_VALUES_OF_A_FACTOR));
    let rows = highest.map(|rate| standings.rate_cells(rate));
    let table = table(standing::HEADER, rows.take(MOST_ROWS));
    format!("\n### Failure rates\n\n{RATES_CAVEAT}\n{table}")
}

/// Which column served as what, and which rows were skipped.
pub(super) fn readings(analysis: &Analysis) -> String {
    if analysis.tables.is_empty() {
        return String::new();
    }
    let mut out = String::from("\n### How the input was read\n\n");
    for (label, text) in readings::lines(&analysis.tables, MOST_ENTRIES) {
        out += &format!("- {label}: {}\n", plain(&text));
    }
    out
}
