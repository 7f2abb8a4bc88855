//! Reads CSV and its like, among them the output of `sacct --parsable2`.

use std::io::{BufRead, Read};

use anyhow::{Result, bail};
use csv::ByteRecord;

use super::mending::Mender;
use crate::cells::column_name;
use crate::cells::states::State;
use crate::sheet::Sheet;
use crate::skips::Reason;

const SEPARATORS: [u8; 4] = *b",;\t|";
const SACCT_SEPARATOR: u8 = b'|';

/// How a file marks where its cells end.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    separator: u8,
    has_quotes: bool,
}

impl Dialect {
    /// The dialects that a file with this header may have.
    pub(super) fn all_for(header: &[u8]) -> [Self; 4] {
        SEPARATORS.map(|separator| Self {
            separator,
            // sacct quotes nothing.
            has_quotes: separator != SACCT_SEPARATOR || header.starts_with(b"\""),
        })
    }
}

fn splitter<R: Read>(text: R, dialect: Dialect) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(dialect.separator)
        .has_headers(false)
        .flexible(true)
        .quoting(dialect.has_quotes)
        .from_reader(text)
}

/// The cells of a line that may be the header.
pub(super) fn headings(line: &[u8], dialect: Dialect) -> Result<Vec<String>> {
    let mut record = ByteRecord::new();
    splitter(line, dialect).read_byte_record(&mut record)?;
    Ok(record.iter().map(decoded).collect())
}

fn decoded(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell).replace('\u{a0}', " ")
}

/// Reads the lines that follow the header.
pub(super) fn read(
    text: impl BufRead,
    dialect: Dialect,
    header_line: u64,
    sheet: Sheet,
) -> Result<Sheet> {
    let mut reader = splitter(text, dialect);
    let mender = Mender::new(&sheet.names, dialect.separator);
    let mut rows = Rows { sheet, mender };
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
    mender: Mender,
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
        if cells.len() < width && self.mender.is_shifted(cells) {
            self.sheet.skips.add(Reason::TooFewCells, line, "");
            return Ok(());
        }
        let Some(extra) = cells.get(width..).filter(|extra| !extra.is_empty()) else {
            return self.sheet.add_row(line, cells);
        };
        if are_blank(extra) && !self.mender.is_shifted(cells) {
            return self.sheet.add_row(line, cells);
        }
        match self.mender.mend(cells) {
            Some(mended) => self.sheet.add_row(line, &mended),
            None => {
                self.sheet.skips.add(Reason::TooManyCells, line, "");
                if cells
                    .iter()
                    .any(|cell| State::of_phrase(cell.trim()) == Some(State::Passed))
                {
                    self.sheet.skips.note_pass();
                }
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
}

fn are_blank(cells: &[&str]) -> bool {
    cells.iter().all(|cell| cell.trim().is_empty())
}

/// Whether a row is the `|---|---|` under the header of a Markdown table.
fn is_markdown_rule(cells: &[&str]) -> bool {
    let is_dashes = |cell: &&str| cell.chars().all(|mark| "-: ".contains(mark));
    cells.iter().all(is_dashes)
}
