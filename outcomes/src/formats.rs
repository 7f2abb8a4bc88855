//! Finds a table's header and separator, and splits its lines.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::cells::column_name;
use crate::columns::Columns;
use crate::rows::Rows;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header is among this many first lines.
const MOST_TITLE_LINES: u64 = 50;
const MAX_LINE_BYTES: usize = 1 << 20;

/// Refuses a line that would fill the memory, and ends every line in LF, the last one too.
pub struct ShortLines<R> {
    inner: R,
    unbroken: usize,
    after_cr: bool,
}

impl<R> ShortLines<R> {
    pub fn new(inner: R) -> Self {
        Self {
            inner,
            unbroken: 0,
            after_cr: false,
        }
    }
}

impl<R: Read> Read for ShortLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut kept = 0;
        while kept == 0 {
            let bytes = match self.inner.read(buffer)? {
                0 if self.unbroken == 0 => return Ok(0),
                0 => (&b"\n"[..]).read(buffer)?,
                bytes => bytes,
            };
            for index in 0..bytes {
                let byte = buffer[index];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(
                    !(std::mem::replace(&mut self.after_cr, byte == b'\r') && byte == b'\n'),
                );
            }
        }
        self.unbroken = buffer[..kept]
            .iter()
            .rev()
            .position(|&byte| byte == b'\n')
            .unwrap_or(self.unbroken + kept);
        if self.unbroken > MAX_LINE_BYTES {
            return Err(io::Error::other(
                "it has a line of over 1 MiB; a table has one run to a line",
            ));
        }
        Ok(kept)
    }
}

fn splitter(separator: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    // sacct quotes nothing.
    builder
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .quoting(separator != b'|');
    builder
}

pub fn read(mut text: impl BufRead, rows: &mut Rows<'_>) -> Result<()> {
    let mut line = Vec::new();
    let mut nearest = None::<(u64, Vec<&str>)>;
    for number in 1..=MOST_TITLE_LINES {
        line.clear();
        if text.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let line = line
            .strip_prefix(b"\xef\xbb\xbf")
            .unwrap_or(&line)
            .trim_ascii_end();
        if line.trim_ascii_start().starts_with(b"{") {
            return json_lines(line.chain(&b"\n"[..]).chain(text), number, rows);
        }
        ensure!(
            number > 1 || !(line == b"[" || line.starts_with(b"[{")),
            "it is a JSON array; `jq -c '.[]'` makes JSON lines of it"
        );
        for separator in SEPARATORS {
            let record = splitter(separator)
                .from_reader(line)
                .into_byte_records()
                .next()
                .transpose()?
                .unwrap_or_default();
            let columns = Columns::new(
                record
                    .iter()
                    .map(|name| column_name(&String::from_utf8_lossy(name)))
                    .collect(),
            );
            let missing = columns.missing();
            if missing.is_empty() {
                rows.header(columns)
                    .with_context(|| format!("line {number}"))?;
                return separated(text, separator, number, rows);
            }
            if nearest
                .as_ref()
                .is_none_or(|(_, fewest)| missing.len() < fewest.len())
            {
                nearest = Some((number, missing));
            }
        }
    }
    let (number, missing) = nearest.context("it is empty")?;
    bail!(
        "line {number}: the header has no column {}. A table needs job, node and outcome",
        missing.join(" and no ")
    )
}

fn separated(
    text: impl BufRead,
    separator: u8,
    header_line: u64,
    rows: &mut Rows<'_>,
) -> Result<()> {
    let mut reader = splitter(separator).from_reader(text);
    let mut record = csv::ByteRecord::new();
    while reader.read_byte_record(&mut record)? {
        let all = record.as_slice();
        let end = reader.position().line();
        let inner_breaks = || all.iter().filter(|&&byte| byte == b'\n').count() as u64;
        let line = || {
            format!(
                "line {}",
                header_line + (end - 1).saturating_sub(inner_breaks()).max(1)
            )
        };
        // Only a quote that is never closed takes a record's own line end into it.
        ensure!(
            !(all.ends_with(b"\n")
                && reader.get_mut().fill_buf()?.is_empty()
                && inner_breaks() > 1),
            "{}: a quote is never closed",
            line()
        );
        let lossy;
        let cells: Vec<_> = match std::str::from_utf8(all).ok().filter(|all| all.is_ascii()) {
            Some(all) => (0..record.len())
                .map(|cell| {
                    record
                        .range(cell)
                        .and_then(|range| all.get(range))
                        .unwrap_or("")
                        .trim()
                })
                .collect(),
            None => {
                lossy = record
                    .iter()
                    .map(|cell| String::from_utf8_lossy(cell).replace('\u{a0}', " "))
                    .collect::<Vec<_>>();
                lossy.iter().map(|cell| cell.trim()).collect()
            }
        };
        rows.row(&cells).with_context(line)?;
    }
    Ok(())
}

fn json_lines(text: impl BufRead, first_line: u64, rows: &mut Rows<'_>) -> Result<()> {
    let mut keys = Vec::new();
    for (number, line) in (first_line..).zip(text.split(b'\n')) {
        let line = line?;
        let mut add = || {
            let object: Map<String, Value> =
                serde_json::from_slice(&line).context("it is not one JSON object")?;
            if !object.keys().eq(&keys) {
                keys = object.keys().cloned().collect();
                let columns = Columns::new(keys.iter().map(|key| column_name(key)).collect());
                ensure!(
                    columns.missing().is_empty(),
                    "it has no {}. Each line needs job, node and outcome",
                    columns.missing().join(" and no ")
                );
                rows.header(columns)?;
            }
            let cells: Vec<_> = object.values().map(cell).collect();
            rows.row(&cells.iter().map(|cell| cell.trim()).collect::<Vec<_>>())
        };
        if !line.trim_ascii().is_empty() {
            add().with_context(|| format!("line {number}"))?;
        }
    }
    Ok(())
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
