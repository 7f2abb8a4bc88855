//! The remarks of an analysis: what was counted, what was left out, and what stays open.

use fleet_proto::outcome::Ending;
use fleet_proto::text;

use super::factors::Explained;
use super::runs::Runs;
use crate::attribution::{Count, counted};

/// What the table cannot show.
pub(super) fn not_tested(runs: &Runs<'_>) -> Vec<String> {
    let mut lines = vec!["the hardware itself: these are past runs, and no experiment"];
    if !runs.has_users {
        lines.push(
            "whether a node's failures are all one user's: the table does not tell users apart",
        );
    }
    if !runs.has_times {
        lines.push(
            "whether failures are retries, one outage, or a fault that has been repaired: the \
             table has no times, or they are too close together",
        );
    } else if runs.clock.has_only_dates {
        lines.push("whether there were outages of less than a day: the table has only dates");
    }
    if !runs.has_lengths {
        lines.push(
            "whether a node only gets longer jobs: the table does not say how long runs took",
        );
    }
    lines.into_iter().map(String::from).collect()
}

/// The overall rate, and what was left out of the findings.
pub(super) fn on_table(runs: &Runs<'_>, of_size: &[Explained], has_findings: bool) -> Vec<String> {
    let table = runs.table;
    let finished = runs.iter().filter(|run| run.is_finished());
    let all: Count = finished.map(|run| Count::of_one(run.failed())).sum();
    let mut notes = vec![format!("Of all runs, {}.", counted(all))];

    let timeouts = runs
        .iter()
        .filter(|run| run.ending == Ending::Timeout)
        .count();
    let cut_short = (runs.len() - all.runs as usize).saturating_sub(timeouts);
    if cut_short > 0 {
        let runs = text::count(cut_short, "run");
        notes.push(format!("Left out as cancelled or unfinished: {runs}."));
    }
    if timeouts > 0 {
        let runs = text::count(timeouts, "run");
        notes.push(format!(
            "Tested apart, as hangs may be among them: {runs} that timed out."
        ));
    }
    for Explained { explanation, .. } in of_size {
        notes.push(format!(
            "With {}, {}: more cards are more to go wrong.",
            explanation.rule.describe(table),
            counted(explanation.inside)
        ));
    }
    for name in &table.effects {
        notes.push(format!(
            "The column {name} was left out: it seems to record failures, and not to cause them."
        ));
    }
    if !has_findings && all.failed > 0 {
        notes.push(String::from(
            "No fault that is still there explains those failures. A card or a job with few runs \
             can still hide among them.",
        ));
    }
    notes
}
