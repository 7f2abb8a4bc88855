//! What a person should know of how a file was read, beside its roles and its skipped rows.

use std::collections::BTreeMap;

use fleet_proto::text::count;

use crate::cells;
use crate::sheet::Sheet;

/// The cells of one column that could not be read.
struct LostCells {
    cells: u64,
    first_row: usize,
}

/// The remarks on one file.
#[derive(Default)]
pub(crate) struct Remarks {
    sentences: Vec<String>,
    /// By column.
    lost: BTreeMap<usize, LostCells>,
}

impl Remarks {
    /// Adds a remark, which has no full stop at its end.
    pub(crate) fn add(&mut self, sentence: String) {
        self.sentences.push(sentence);
    }

    /// Counts a cell that could not be read, and whose run is kept without it.
    pub(crate) fn lose_cell(&mut self, row: usize, column: usize) {
        let lost = self.lost.entry(column).or_insert(LostCells {
            cells: 0,
            first_row: row,
        });
        lost.cells += 1;
    }

    pub(crate) fn into_sentences(mut self, sheet: &Sheet) -> Vec<String> {
        for (column, lost) in self.lost {
            self.sentences.push(format!(
                "{} of {} could not be used and counted as empty. The first is {:?}, at {}",
                count(lost.cells, "cell"),
                sheet.headings[column],
                cells::quotable(sheet.cell(lost.first_row, column)),
                sheet.place(sheet.line(lost.first_row))
            ));
        }
        self.sentences
    }
}
