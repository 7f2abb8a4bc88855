//! Reads what sacct prints by default: columns of fixed widths, under a rule of dashes.

use std::io::BufRead;

use anyhow::Result;

use crate::sheet::Sheet;

/// How many bytes each column has. One space stands between two columns.
pub(super) struct Widths(Vec<usize>);

impl Widths {
    /// Reads a line such as `------ ---------- -----`.
    pub(super) fn of_rule(line: &[u8]) -> Option<Self> {
        let dashes: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let is_dashes = |part: &&[u8]| !part.is_empty() && part.iter().all(|&byte| byte == b'-');
        let is_rule = dashes.len() > 1 && dashes.iter().all(is_dashes);
        is_rule.then(|| Self(dashes.iter().map(|part| part.len()).collect()))
    }

    /// The cells of a line.
    pub(super) fn split(&self, line: impl AsRef<[u8]>) -> Vec<String> {
        let mut rest = line.as_ref();
        let mut cells = Vec::new();
        for width in &self.0 {
            let (cell, after) = rest.split_at(rest.len().min(width + 1));
            cells.push(String::from_utf8_lossy(cell).trim().to_owned());
            rest = after;
        }
        cells
    }

    /// Reads the lines that follow the rule.
    pub(super) fn read(
        &self,
        text: impl BufRead,
        rule_line: u64,
        mut sheet: Sheet,
    ) -> Result<Sheet> {
        for (number, line) in (rule_line + 1..).zip(text.split(b'\n')) {
            let line = line?;
            if !line.trim_ascii().is_empty() {
                sheet.add_row(number, &self.split(line))?;
            }
        }
        Ok(sheet)
    }
}
