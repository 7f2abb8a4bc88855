//! Finds a file's format and header, and splits it into cells.

mod aligned;
mod bare_words;
mod json;
mod line_ends;
mod mending;
mod sacct_json;
mod separated;

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, bail};

use self::line_ends::{MAX_LINE_BYTES, ShortLines};
use crate::cells::column_name;
use crate::columns;
use crate::sheet::Sheet;

const BUFFER_BYTES: usize = 256 << 10;
/// The header is among this many first lines.
const MOST_TITLE_LINES: u64 = 50;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// The line that came nearest to being a header, for the message if none is one.
struct NearMiss {
    line: u64,
    missing: Vec<&'static str>,
    is_of_slurm: bool,
}

impl NearMiss {
    /// What a line with these cells lacks to be a header. `None` if it is one.
    fn of(line: u64, headings: &[String]) -> Option<Self> {
        let names: Vec<_> = headings.iter().map(|text| column_name(text)).collect();
        let missing = columns::missing(&names);
        (!missing.is_empty()).then(|| Self {
            line,
            missing,
            is_of_slurm: names.iter().any(|name| name == "jobid"),
        })
    }
}

/// Reads one file.
pub(crate) fn read(mut text: impl Read) -> Result<Sheet> {
    let mut head = Vec::new();
    let mut start = text.by_ref().take(MAX_LINE_BYTES as u64);
    start.read_to_end(&mut head)?;
    let head = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&head);
    let whole = head.chain(text);
    if json::is_document(head) {
        return json::read_document(BufReader::with_capacity(BUFFER_BYTES, whole));
    }
    read_lines(BufReader::with_capacity(
        BUFFER_BYTES,
        ShortLines::new(whole),
    ))
}

/// Reads a file that has a run to a line. Every line of `text` must end in LF.
fn read_lines(mut text: impl BufRead) -> Result<Sheet> {
    let mut line = Vec::new();
    let mut line_before = String::new();
    let mut nearest: Option<NearMiss> = None;
    let mut is_header = |number, headings: &[String]| {
        let Some(miss) = NearMiss::of(number, headings) else {
            return true;
        };
        let rank = |miss: &NearMiss| (miss.missing.len(), !miss.is_of_slurm);
        if nearest
            .as_ref()
            .is_none_or(|other| rank(&miss) < rank(other))
        {
            nearest = Some(miss);
        }
        false
    };
    for number in 1..=MOST_TITLE_LINES {
        line.clear();
        if text.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let line = line.trim_ascii_end();
        if line.trim_ascii_start().starts_with(b"{") {
            return json::read_lines(line.chain(b"\n".as_slice()).chain(text), number);
        }
        for dialect in separated::Dialect::all_for(line) {
            let headings = separated::headings(line, dialect)?;
            if is_header(number, &headings) {
                let sheet = Sheet::new(&headings).with_context(|| format!("line {number}"))?;
                return separated::read(text, dialect, number, sheet);
            }
        }
        if let Some(widths) = aligned::Widths::of_rule(line) {
            let headings = widths.split(&line_before);
            if is_header(number - 1, &headings) {
                return widths.read(text, number, Sheet::new(&headings)?);
            }
        }
        line_before = String::from_utf8_lossy(line).into();
    }
    let nearest = nearest.context("it is empty")?;
    let way_out = if nearest.is_of_slurm {
        "Give sacct --parsable2 and -o JobID,JobName,User,Start,End,State,ExitCode,NodeList"
    } else {
        "A table needs node and outcome, with commas, semicolons, tabs or bars between its columns"
    };
    bail!(
        "line {}: the header has no column {}. {way_out}",
        nearest.line,
        nearest.missing.join(" and no ")
    )
}
