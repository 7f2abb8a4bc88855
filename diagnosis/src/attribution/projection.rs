//! Decides what a column is good for: a label, a measure, or nothing.

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::outcome_table::{ABSENT, Column, OutcomeTable};
use foldhash::HashMap;

use super::table::{Kind, Mark, factor};

/// A column of numbers with more values than this is a measure, and not a label.
const MOST_LABELS: usize = 32;
/// With fewer values, a column cannot be told to be another name for nodes or cards.
const FEWEST_VALUES_OF_AN_ALIAS: usize = 3;
/// A column records the result if it gets fewer than one failure in this many wrong.
const FAILURES_PER_MISS: u32 = 4;

/// Where one column's values go on one axis.
pub(super) struct Projection<'a> {
    pub(super) column: &'a Column,
    /// The index of the axis.
    pub(super) axis: usize,
    /// The mark of each of the column's values.
    pub(super) marks: Vec<Mark>,
    pub(super) is_ordered: bool,
}

impl Projection<'_> {
    pub(super) fn mark(&self, row: usize) -> Option<Mark> {
        self.marks.get(self.column.cell(row) as usize).copied()
    }

    /// Whether the column behaves as an error code does: it tells nearly every failure from every
    /// pass, and it changes from run to run on one node.
    pub(super) fn records_the_result(&self, outcomes: &OutcomeTable) -> bool {
        #[derive(Clone, Default)]
        struct Rows {
            passed: u32,
            failed: u32,
        }

        if [factor::SLOT, factor::DRIVER].contains(&self.column.name()) {
            return false;
        }
        let first_mark = self.marks.iter().copied().min().unwrap_or(0);
        // Level 0 is for the rows with no value.
        let level_of = |row| {
            self.mark(row)
                .map_or(0, |mark| (mark - first_mark) as usize + 1)
        };
        let mut by_level = vec![Rows::default(); self.marks.len() + 1];
        for row in 0..outcomes.rows() {
            let level = level_of(row);
            match outcomes.result_of_row(row) {
                RunResult::NoEvidence => continue,
                RunResult::Pass => by_level[level].passed += 1,
                _ => by_level[level].failed += 1,
            }
        }
        let failures: u32 = by_level.iter().map(|rows| rows.failed).sum();
        // The rows that a guess from the level alone would get wrong.
        let misses: u32 = by_level
            .iter()
            .map(|rows| rows.passed.min(rows.failed))
            .sum();
        FAILURES_PER_MISS * misses < failures && self.changes_on_nodes(outcomes)
    }

    /// Whether there is more than one row for every two nodes that lacks its node's usual value.
    fn changes_on_nodes(&self, outcomes: &OutcomeTable) -> bool {
        let nodes = &outcomes.columns()[OutcomeTable::NODE];
        let mut rows_by_value = HashMap::<(u32, Option<Mark>), usize>::default();
        for row in 0..outcomes.rows() {
            *rows_by_value
                .entry((nodes.cell(row), self.mark(row)))
                .or_default() += 1;
        }
        let mut usual_rows = HashMap::<u32, usize>::default();
        for ((node, _), rows) in rows_by_value {
            let usual = usual_rows.entry(node).or_default();
            *usual = rows.max(*usual);
        }
        let unusual_rows = outcomes.rows() - usual_rows.values().sum::<usize>();
        2 * unusual_rows > nodes.values().len()
    }
}

/// The column's values as numbers, if it is a measure and not a set of labels.
pub(super) fn measures_in(column: &Column, kind: Kind) -> Option<Vec<f64>> {
    let is_known_measure =
        [factor::MEMORY_MIB, factor::TEMP_C, factor::GPUS].contains(&column.name());
    let has_many_values =
        matches!(kind, Kind::Label | Kind::Input) && column.values().len() > MOST_LABELS;
    // A user may be given by number.
    if column.name() == factor::USER || (!is_known_measure && !has_many_values) {
        return None;
    }
    let values = column.values().iter();
    values.map(|text| text.parse().ok()).collect()
}

/// Whether a column only names nodes or cards over again, as a host name or a serial number does.
pub(super) fn is_alias(column: &Column, outcomes: &OutcomeTable) -> bool {
    let nodes = &outcomes.columns()[OutcomeTable::NODE];
    let fewest_values = nodes.values().len().max(FEWEST_VALUES_OF_AN_ALIAS);
    if column.name() == factor::DRIVER || column.values().len() < fewest_values {
        return false;
    }
    let mut node_of_value = vec![ABSENT; column.values().len()];
    for row in 0..outcomes.rows() {
        if let Some(node) = node_of_value.get_mut(column.cell(row) as usize) {
            if *node != ABSENT && *node != nodes.cell(row) {
                return false;
            }
            *node = nodes.cell(row);
        }
    }
    true
}
