//! What changed between two burn-ins, as `fleetctl diff` shows it in a terminal.

use fleet_diagnosis::{Change, Diff, RunSummary};
use fleet_proto::text::count;

use crate::layout::Style;
use crate::wording::SIMULATED;

const MOST_CHANGES_IN_A_LIST: usize = 50;

/// A change that has nothing to do with verdicts, such as a new driver.
fn plain_line(change: &Change) -> String {
    format!("{}: {}", change.id, change.text)
}

/// The verdict now, and the earlier one if it differs.
fn verdicts(change: &Change) -> String {
    match (change.before, change.after) {
        (Some(before), Some(after)) if before != after => format!("was {before}, now {after}"),
        (_, Some(after)) => after.to_string(),
        (Some(before), None) => format!("was {before}"),
        (None, None) => String::new(),
    }
}

/// A device or a node that did not pass the later run, and why.
fn problem_line(change: &Change) -> String {
    let mut line = format!("{}: {}", change.id, verdicts(change));
    if let Some(code) = &change.code {
        line += &format!(" ({code})");
    }
    format!("{line}. {}", change.text)
}

/// Leaves out the change's text, which describes the old fault as if it were still there.
fn mended_line(change: &Change) -> String {
    let line = format!("{}: {}.", change.id, verdicts(change));
    match &change.code {
        Some(code) => format!("{line} The earlier finding, {code}, is gone."),
        None => line,
    }
}

fn list(title: &str, changes: &[Change], line: fn(&Change) -> String, style: Style) -> String {
    if changes.is_empty() {
        return String::new();
    }
    let mut out = String::from("\n");
    out += &style.heading("", &format!("{title}: {}", changes.len()));
    for change in changes.iter().take(MOST_CHANGES_IN_A_LIST) {
        out += &style.paragraph("- ", &line(change));
    }
    if changes.len() > MOST_CHANGES_IN_A_LIST {
        let more = changes.len() - MOST_CHANGES_IN_A_LIST;
        out += &style.paragraph("- ", &format!("and {more} more, which --format json lists"));
    }
    out
}

fn run_name(run: Option<&RunSummary>) -> String {
    run.map(|run| format!("run {} ({})", run.id, run.started))
        .unwrap_or_default()
}

fn totals(diff: &Diff) -> String {
    let mut totals = format!(
        "{} broke, {} slowed, {} mended, {} unchanged.",
        diff.broke.len(),
        diff.slowed.len(),
        diff.mended.len(),
        diff.unchanged
    );
    if diff.left_out > 0 {
        let left_out = count(diff.left_out, "device");
        totals += &format!(" The later run did not include {left_out} of the earlier one.");
    }
    totals
}

/// Lists what broke, slowed, was mended or changed, and ends with the totals.
pub fn diff_text(diff: &Diff, style: Style) -> String {
    let before = run_name(diff.before.as_ref());
    let after = run_name(diff.after.as_ref());
    let mut out = style.heading("", &format!("From {before} to {after}"));
    if diff.simulated {
        out += &style.paragraph("", SIMULATED);
    }
    out += &list("Broke", &diff.broke, problem_line, style);
    out += &list("Slowed", &diff.slowed, plain_line, style);
    out += &list("Mended", &diff.mended, mended_line, style);
    out += &list("Still not passing", &diff.still_unwell, problem_line, style);
    out += &list("Not tested again", &diff.not_retested, problem_line, style);
    out += &list("Other changes", &diff.changed, plain_line, style);
    out += "\n";
    out + &style.paragraph("", &totals(diff))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{burn_in, card, columns, one_failure};

    #[test]
    fn a_mended_card_is_not_described_as_if_it_were_still_faulty() {
        let faulty = one_failure();
        let healthy = burn_in(vec![card("n1", 0), card("n1", 1)], Vec::new());
        let text =
            |before, after| diff_text(&fleet_diagnosis::diff(before, after, 10.0), columns(80));

        let mended = text(&faulty, &healthy);
        let line =
            "- n1/gpu0: was fail, now pass. The earlier finding, memory-stuck-bit, is gone.\n";
        assert!(
            mended.contains(line) && !mended.contains("Bit 17"),
            "{mended}"
        );

        let broke = text(&healthy, &faulty);
        let line = "- n1/gpu0: was pass, now fail (memory-stuck-bit). Bit 17 reads 1.\n";
        assert!(broke.contains(line), "{broke}");
    }
}
