//! Finds a table's format, header and separator, and splits its lines into cells.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use serde_json::{Map, Value};

use crate::columns::Columns;
use crate::rows::Rows;

const SEPARATORS: [u8; 4] = *b",;\t|";
const SACCT_SEPARATOR: u8 = b'|';
/// The header is among this many first lines.
const MOST_TITLE_LINES: u64 = 50;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// The line that came nearest to being a header, for the message if none is one.
struct NearMiss {
    line: u64,
    missing: Vec<&'static str>,
}

/// Reads one file into `rows`. Every line of `text` must end in LF.
pub(crate) fn read(mut text: impl BufRead, rows: &mut Rows<'_>) -> Result<()> {
    let mut line = Vec::new();
    let mut nearest: Option<NearMiss> = None;
    for number in 1..=MOST_TITLE_LINES {
        line.clear();
        if text.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
        let line = line.trim_ascii_end();
        if line.trim_ascii_start().starts_with(b"{") {
            let from_this_line = line.chain(b"\n".as_slice()).chain(text);
            return json_lines(from_this_line, number, rows);
        }
        if number == 1 && (line == b"[" || line.starts_with(b"[{")) {
            bail!("it is a JSON array; `jq -c '.[]'` makes JSON lines of it");
        }
        for separator in SEPARATORS {
            let columns = as_header(line, separator)?;
            let missing = columns.missing();
            if missing.is_empty() {
                let header = rows.header(columns);
                header.with_context(|| format!("line {number}"))?;
                return separated(text, separator, number, rows);
            }
            let is_nearer = |other: &NearMiss| missing.len() < other.missing.len();
            if nearest.as_ref().is_none_or(is_nearer) {
                nearest = Some(NearMiss {
                    line: number,
                    missing,
                });
            }
        }
    }
    let NearMiss { line, missing } = nearest.context("it is empty")?;
    bail!(
        "line {line}: the header has no column {}. A table needs job, node and outcome",
        missing.join(" and no ")
    )
}

fn splitter<R: Read>(text: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        // sacct quotes nothing.
        .quoting(separator != SACCT_SEPARATOR)
        .from_reader(text)
}

fn as_header(line: &[u8], separator: u8) -> Result<Columns> {
    let mut record = ByteRecord::new();
    splitter(line, separator).read_byte_record(&mut record)?;
    Ok(Columns::new(record.iter().map(String::from_utf8_lossy)))
}

/// Reads the lines that follow the header of a CSV file or its like.
fn separated(
    text: impl BufRead,
    separator: u8,
    header_line: u64,
    rows: &mut Rows<'_>,
) -> Result<()> {
    let mut reader = splitter(text, separator);
    let mut record = ByteRecord::new();
    while reader.read_byte_record(&mut record)? {
        let next_line = reader.position().line();
        let place = || {
            let first_line = (next_line - 1).saturating_sub(line_ends_within(&record));
            format!("line {}", header_line + first_line.max(1))
        };
        // Only a quote that is never closed takes the file's last line end into a record.
        if record.as_slice().ends_with(b"\n")
            && reader.get_mut().fill_buf()?.is_empty()
            && line_ends_within(&record) > 1
        {
            bail!("{}: a quote is never closed", place());
        }
        add_record(&record, rows).with_context(place)?;
    }
    Ok(())
}

fn line_ends_within(record: &ByteRecord) -> u64 {
    let bytes = record.as_slice().iter();
    bytes.filter(|&&byte| byte == b'\n').count() as u64
}

fn add_record(record: &ByteRecord, rows: &mut Rows<'_>) -> Result<()> {
    // Nearly every record is ASCII, and its cells then need no copy.
    if let Ok(text) = std::str::from_utf8(record.as_slice())
        && text.is_ascii()
    {
        let cell = |index| record.range(index).and_then(|range| text.get(range));
        let cells: Vec<_> = (0..record.len())
            .map(|index| cell(index).unwrap_or("").trim())
            .collect();
        return rows.row(&cells);
    }
    let decoded: Vec<_> = record
        .iter()
        .map(|cell| String::from_utf8_lossy(cell).replace('\u{a0}', " "))
        .collect();
    rows.untrimmed_row(&decoded)
}

fn json_lines(text: impl BufRead, first_line: u64, rows: &mut Rows<'_>) -> Result<()> {
    let mut keys = Vec::new();
    for (number, line) in (first_line..).zip(text.split(b'\n')) {
        let line = line?;
        if !line.trim_ascii().is_empty() {
            add_object(&line, &mut keys, rows).with_context(|| format!("line {number}"))?;
        }
    }
    Ok(())
}

/// `keys` are those of the line before. An object with other keys starts a new header.
fn add_object(line: &[u8], keys: &mut Vec<String>, rows: &mut Rows<'_>) -> Result<()> {
    let object: Map<String, Value> =
        serde_json::from_slice(line).context("it is not one JSON object")?;
    if !object.keys().eq(keys.iter()) {
        *keys = object.keys().cloned().collect();
        let columns = Columns::new(keys.iter());
        let missing = columns.missing();
        ensure!(
            missing.is_empty(),
            "it has no {}. Each line needs job, node and outcome",
            missing.join(" and no ")
        );
        rows.header(columns)?;
    }
    let cells: Vec<_> = object.values().map(as_cell).collect();
    rows.untrimmed_row(&cells)
}

/// A JSON value as a CSV file would have it.
fn as_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
