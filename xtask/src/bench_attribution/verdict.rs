//! Compares a report with the hardware that is known to be bad.

use std::collections::BTreeSet;

use fleet_diagnosis::Report;

use super::seeded::blamed;

/// How well a report did, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    /// It blames the bad hardware and nothing else.
    Exact,
    /// It blames a card for its node or a node for its card, or only one of two culprits.
    Partly,
    /// It blames nothing, and has a bad node on its watch list.
    Watched,
    /// It neither blames nor watches a bad node.
    Missed,
    /// It blames sound hardware, whatever else it does.
    SoundBlamed,
}

impl Verdict {
    /// `bad` has the names of the bad nodes and cards.
    pub fn of(report: &Report, bad: &[String]) -> Self {
        let bad: BTreeSet<_> = bad.iter().map(String::as_str).collect();
        let blamed: BTreeSet<_> = blamed(report).into_iter().collect();
        let is_bad = |name: &str| bad.iter().any(|culprit| overlap(culprit, name));
        let mut watched = report.analysis.iter().flat_map(|found| &found.watch_list);
        if !blamed.iter().all(|name| is_bad(name)) {
            Self::SoundBlamed
        } else if blamed == bad {
            Self::Exact
        } else if !blamed.is_empty() {
            Self::Partly
        } else if watched.any(|watched| is_bad(&watched.node)) {
            Self::Watched
        } else {
            Self::Missed
        }
    }
}

/// Whether two names are of the same hardware, or of a node and one of its cards.
pub fn overlap(one: &str, other: &str) -> bool {
    one == other || node_of(one) == other || one == node_of(other)
}

fn node_of(name: &str) -> &str {
    name.split_once('/').map_or(name, |(node, _card)| node)
}

/// Prints the heading of a table that has a column for each verdict.
pub fn print_heading() {
    print_row("", ToString::to_string);
}

/// Prints how often each verdict was given.
pub fn print_counts(label: &str, verdicts: &[Verdict]) {
    let count = |wanted: &Verdict| verdicts.iter().filter(|&given| given == wanted).count();
    print_row(label, |verdict| count(verdict).to_string());
}

fn print_row(label: &str, cell: impl Fn(&Verdict) -> String) {
    print!("  {label:<26}");
    for verdict in <Verdict as strum::VariantArray>::VARIANTS {
        print!("{:>13}", cell(verdict));
    }
    println!();
}

#[cfg(test)]
mod tests {
    use super::overlap;

    #[test]
    fn a_card_overlaps_its_node_and_no_other_card() {
        assert!(overlap("n1/gpu0", "n1"));
        assert!(overlap("n1", "n1/gpu0"));
        assert!(!overlap("n1/gpu0", "n1/gpu1"));
        assert!(!overlap("n1", "n10/gpu0"));
    }
}
