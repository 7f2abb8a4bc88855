//! The cells of one file, as text.
//!
//! A file is held whole, because some cells can be read only in the light of their column:
//! `03/04/2026` as a date, `1,0` as cards, `4` as a card or as a count.

use anyhow::{Result, ensure};

use crate::cells::{self, column_name};
use crate::skips::Skips;

/// The most lines of one file, and the most rows of the table that all files make.
pub(crate) const MAX_ROWS: usize = 20_000_000;
const MAX_HEADINGS: usize = 2000;
/// The most memory for one file's cells. It keeps each offset within a `u32`.
const MAX_BYTES: u64 = (4 << 30) - (2 << 20);
/// About this many of a column's cells show what kind of column it is.
const SAMPLE_CELLS: usize = 2000;

/// The cells of one column, end to end.
#[derive(Default)]
struct Cells {
    text: String,
    /// Where each row's cell ends in `text`, up to the last row that has one.
    ends: Vec<u32>,
}

/// The headings and cells of one file.
#[derive(Default)]
pub(crate) struct Sheet {
    /// Each heading as the file has it.
    pub(crate) headings: Vec<String>,
    /// Each heading as [`column_name`] spells it.
    pub(crate) names: Vec<String>,
    /// The lines that could not be split into cells.
    pub(crate) skips: Skips,
    /// Whether the rows are the items of a JSON array, and so are counted as items and not lines.
    pub(crate) counts_items: bool,
    columns: Vec<Cells>,
    /// The line of the file on which each row starts.
    lines: Vec<u64>,
    bytes: u64,
}

impl Sheet {
    /// Starts a sheet with these headings, no two of which may be alike.
    pub(crate) fn new(headings: &[impl AsRef<str>]) -> Result<Self> {
        let mut sheet = Self::default();
        for heading in headings {
            let name = column_name(heading.as_ref());
            ensure!(
                name.is_empty() || sheet.position(&name).is_none(),
                "two columns are called {name}: rename one"
            );
            sheet.add_column(heading.as_ref())?;
        }
        Ok(sheet)
    }

    /// Adds an empty column, and returns its position.
    pub(crate) fn add_column(&mut self, heading: &str) -> Result<usize> {
        ensure!(
            self.columns.len() < MAX_HEADINGS,
            "it has more than {MAX_HEADINGS} columns; a table has one run to a line"
        );
        self.headings.push(cells::quotable(heading.trim()));
        self.names.push(column_name(heading));
        self.columns.push(Cells::default());
        Ok(self.columns.len() - 1)
    }

    /// The position of the column with that name.
    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|other| other == name)
    }

    /// Adds a row with a cell for each of the first columns.
    pub(crate) fn add_row(&mut self, line: u64, cells: &[impl AsRef<str>]) -> Result<()> {
        self.start_row(line)?;
        for (column, cell) in cells.iter().enumerate().take(self.columns.len()) {
            self.set(column, cell.as_ref())?;
        }
        Ok(())
    }

    /// Adds a row whose cells are all empty.
    pub(crate) fn start_row(&mut self, line: u64) -> Result<()> {
        ensure!(
            self.lines.len() < MAX_ROWS,
            "it has over {MAX_ROWS} rows; take a shorter period"
        );
        self.lines.push(line);
        Ok(())
    }

    /// Fills a cell of the newest row, unless it is filled already.
    pub(crate) fn set(&mut self, column: usize, text: &str) -> Result<()> {
        let text = text.trim();
        let rows = self.lines.len();
        let cells = &mut self.columns[column];
        if text.is_empty() || cells.ends.len() == rows {
            return Ok(());
        }
        let new_ends = rows - cells.ends.len();
        self.bytes += (text.len() + new_ends * size_of::<u32>()) as u64;
        ensure!(
            self.bytes < MAX_BYTES,
            "it holds over 4 GiB of text; take a shorter period, or fewer columns"
        );
        cells.ends.resize(rows - 1, cells.text.len() as u32);
        cells.text.push_str(text);
        cells.ends.push(cells.text.len() as u32);
        Ok(())
    }

    pub(crate) fn rows(&self) -> usize {
        self.lines.len()
    }

    /// The line of the file on which a row starts.
    pub(crate) fn line(&self, row: usize) -> u64 {
        self.lines[row]
    }

    /// Where a line is, for a message: "line 7".
    pub(crate) fn place(&self, line: u64) -> String {
        let unit = if self.counts_items { "item" } else { "line" };
        format!("{unit} {line}")
    }

    #[inline]
    pub(crate) fn cell(&self, row: usize, column: usize) -> &str {
        let cells = &self.columns[column];
        let Some(&end) = cells.ends.get(row) else {
            return "";
        };
        let start = row.checked_sub(1).map_or(0, |before| cells.ends[before]);
        &cells.text[start as usize..end as usize]
    }

    /// A row's cell in a column that the table may lack. It is then empty.
    #[inline]
    pub(crate) fn cell_in(&self, row: usize, column: Option<usize>) -> &str {
        column.map_or("", |column| self.cell(row, column))
    }

    /// The cells of a column that have a value.
    pub(crate) fn values(&self, column: usize) -> impl Iterator<Item = &str> {
        let cells = (0..self.rows()).map(move |row| cells::known(self.cell(row, column)));
        cells.filter(|cell| !cell.is_empty())
    }

    /// Rows from all over the file that have a value in this column.
    pub(crate) fn sample_rows(&self, column: usize) -> Vec<usize> {
        let has_value = |&row: &usize| !cells::known(self.cell(row, column)).is_empty();
        let step = (self.rows() / SAMPLE_CELLS).max(1);
        let spread: Vec<_> = (0..self.rows()).step_by(step).filter(has_value).collect();
        if spread.is_empty() {
            let rare = (0..self.rows()).filter(has_value);
            return rare.take(SAMPLE_CELLS).collect();
        }
        spread
    }

    /// The values of [`Self::sample_rows`].
    pub(crate) fn sample(&self, column: usize) -> Vec<&str> {
        let rows = self.sample_rows(column).into_iter();
        rows.map(|row| self.cell(row, column)).collect()
    }

    /// Whether more than half of a column's values pass the test.
    pub(crate) fn mostly(&self, column: usize, test: impl Fn(&str) -> bool) -> bool {
        let sample = self.sample(column);
        let passing = sample.iter().filter(|value| test(value)).count();
        passing * 2 > sample.len()
    }
}
