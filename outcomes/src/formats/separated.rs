//! Reads CSV and its like, and mends rows in which a text holds the separator without quotes.

use std::io::{BufRead, Read};

use anyhow::{Result, bail};
use csv::ByteRecord;

use crate::cells::column_name;
use crate::cells::states::State;
use crate::columns::{self, Role};
use crate::sheet::Sheet;
use crate::skips::Reason;

pub(super) const SEPARATORS: [u8; 4] = *b",;\t|";
const SACCT_SEPARATOR: u8 = b'|';
/// The columns of sacct in which users may put a bar.
const SACCT_FREE_TEXTS: &str = "jobname constraints comment submitline workdir";
/// A row with more cells than this beyond the header's is not mended.
const MOST_EXTRA_CELLS: usize = 32;

fn splitter<R: Read>(text: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        // sacct quotes nothing.
        .quoting(separator != SACCT_SEPARATOR)
        .from_reader(text)
}

/// The cells of a line that may be the header.
pub(super) fn headings(line: &[u8], separator: u8) -> Result<Vec<String>> {
    let mut record = ByteRecord::new();
    splitter(line, separator).read_byte_record(&mut record)?;
    Ok(record.iter().map(decoded).collect())
}

fn decoded(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell).replace('\u{a0}', " ")
}

/// Reads the lines that follow the header.
pub(super) fn read(
    text: impl BufRead,
    separator: u8,
    header_line: u64,
    sheet: Sheet,
) -> Result<Sheet> {
    let mut reader = splitter(text, separator);
    let mut rows = Rows { sheet, separator };
    let mut record = ByteRecord::new();
    while reader.read_byte_record(&mut record)? {
        let bytes = record.as_slice();
        let line_ends_within = bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        let last_line = reader.position().line() - 1;
        let line = header_line + last_line.saturating_sub(line_ends_within).max(1);
        // Only a quote that is never closed takes the file's last line end into a record.
        if bytes.ends_with(b"\n") && line_ends_within > 1 && reader.get_mut().fill_buf()?.is_empty()
        {
            bail!("line {line}: a quote is never closed");
        }
        rows.add_record(line, &record)?;
    }
    Ok(rows.sheet)
}

/// The sheet that is being filled.
struct Rows {
    sheet: Sheet,
    separator: u8,
}

impl Rows {
    fn add_record(&mut self, line: u64, record: &ByteRecord) -> Result<()> {
        // Nearly every record is ASCII, and its cells then need no copy.
        if let Ok(text) = std::str::from_utf8(record.as_slice())
            && text.is_ascii()
        {
            let cell = |index| record.range(index).and_then(|range| text.get(range));
            let cells = (0..record.len()).map(|index| cell(index).unwrap_or(""));
            return self.add_row(line, &cells.collect::<Vec<_>>());
        }
        let cells: Vec<_> = record.iter().map(decoded).collect();
        self.add_row(line, &cells.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn add_row(&mut self, line: u64, cells: &[&str]) -> Result<()> {
        if are_blank(cells) || self.is_header_again(cells) || is_markdown_rule(cells) {
            return Ok(());
        }
        let width = self.sheet.names.len();
        let Some(extra) = cells.get(width..).filter(|extra| !extra.is_empty()) else {
            return self.sheet.add_row(line, cells);
        };
        let may_be_shifted = self.separator == SACCT_SEPARATOR && !self.is_plausible(cells);
        if are_blank(extra) && !may_be_shifted {
            return self.sheet.add_row(line, cells);
        }
        match self.mended(cells) {
            Some(mended) => self.sheet.add_row(line, &mended),
            None if are_blank(extra) => self.sheet.add_row(line, cells),
            None => {
                self.sheet.skips.add(Reason::TooManyCells, line, "");
                Ok(())
            }
        }
    }

    /// Whether a row is the header again, as where files were joined.
    fn is_header_again(&self, cells: &[&str]) -> bool {
        let is_heading = |(cell, name): (&&str, &String)| {
            // The first letter settles it for nearly every row, at no cost.
            let letter = cell.chars().find(|letter| letter.is_alphanumeric());
            let letter = letter.and_then(|letter| letter.to_lowercase().next());
            letter == name.chars().next() && column_name(cell) == *name
        };
        cells.iter().zip(&self.sheet.names).all(is_heading)
    }

    /// The columns whose texts may hold the separator.
    fn free_texts(&self) -> Vec<usize> {
        let names = &self.sheet.names;
        if self.separator == SACCT_SEPARATOR && columns::is_sacct(names) {
            return columns::columns_named(names, SACCT_FREE_TEXTS).collect();
        }
        let error = Role::Error.candidates(names).next();
        error.into_iter().collect()
    }

    /// Joins the extra cells of a row into one or two of its free texts. `None` unless exactly one
    /// way to do so gives a plausible row.
    fn mended(&self, cells: &[&str]) -> Option<Vec<String>> {
        let width = self.sheet.names.len();
        let extra = cells.len() - width;
        if extra > MOST_EXTRA_CELLS {
            return None;
        }
        let free_texts = self.free_texts();
        let mut ways = Vec::new();
        for (position, &first) in free_texts.iter().enumerate() {
            ways.push(vec![(first, extra)]);
            for &second in &free_texts[position + 1..] {
                let split = |share| vec![(first, share), (second, extra - share)];
                ways.extend((1..extra).map(split));
            }
        }
        let rows = ways.iter().map(|way| self.joined(cells, way));
        let mut plausible = rows.filter(|row| self.is_plausible(row));
        let row = plausible.next()?;
        plausible.next().is_none().then_some(row)
    }

    /// The row in which each column of `shares` has taken so many more cells.
    fn joined(&self, mut cells: &[&str], shares: &[(usize, usize)]) -> Vec<String> {
        let separator = char::from(self.separator).to_string();
        let mut row = Vec::new();
        for column in 0..self.sheet.names.len() {
            let share = shares.iter().find(|(other, _)| *other == column);
            let (taken, rest) = cells.split_at(1 + share.map_or(0, |(_, more)| *more));
            row.push(taken.join(&separator));
            cells = rest;
        }
        row
    }

    /// Whether a row has an outcome where the header has one.
    fn is_plausible(&self, row: &[impl AsRef<str>]) -> bool {
        let names = &self.sheet.names;
        let column = Role::Outcome.candidates(names).next();
        let cell = column.and_then(|column| row.get(column));
        let Some(state) = cell.and_then(|cell| State::read(cell.as_ref().trim())) else {
            return false;
        };
        if columns::is_sacct(names) {
            // sacct's states are words, while its neighbouring columns may hold numbers.
            return cell.is_some_and(|cell| cell.as_ref().starts_with(char::is_uppercase));
        }
        // A run that passed has no error message to hold the separator.
        state != State::Passed
    }
}

fn are_blank(cells: &[&str]) -> bool {
    cells.iter().all(|cell| cell.trim().is_empty())
}

/// Whether a row is the `|---|---|` under the header of a Markdown table.
fn is_markdown_rule(cells: &[&str]) -> bool {
    let is_dashes = |cell: &&str| cell.chars().all(|mark| "-: ".contains(mark));
    cells.iter().all(is_dashes)
}
