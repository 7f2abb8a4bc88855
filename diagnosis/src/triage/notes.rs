//! The remarks of a triage report, which say what was seen and is no finding.

use std::collections::BTreeSet;

use fleet_proto::text;

use super::item::Item;

/// Past this many, the rest are only counted.
const MOST_NOTES: usize = 12;

/// The notes so far.
#[derive(Default)]
pub(super) struct Notes {
    lines: Vec<String>,
    /// The summaries of the meanings that have a note.
    summaries: BTreeSet<String>,
}

impl Notes {
    pub(super) fn add(&mut self, note: String) {
        self.lines.push(note);
    }

    /// Adds a note that starts with the item's file and line.
    pub(super) fn add_about(&mut self, item: &Item<'_>, remark: &str) {
        self.add(format!("{}: {remark}", item.place()));
    }

    /// The same, unless an item that means the same already has a note.
    pub(super) fn add_once_about(&mut self, item: &Item<'_>, remark: &str) {
        if self.summaries.insert(item.meaning.summary.clone()) {
            self.add_about(item, remark);
        }
    }

    /// The notes as the report gives them.
    pub(super) fn into_lines(mut self) -> Vec<String> {
        let left_out = self.lines.len().saturating_sub(MOST_NOTES);
        if left_out > 0 {
            self.lines.truncate(MOST_NOTES);
            self.add(format!("And {}.", text::count(left_out, "more remark")));
        }
        self.lines
    }
}
