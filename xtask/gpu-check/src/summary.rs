//! What the check says, on the terminal and in one file.

use std::fs::File;
use std::io::Write;

use anyhow::Result;
use fleet_proto::text::printable;

/// The check's lines so far, and whether it has passed.
pub struct Summary {
    file: File,
    /// Whether the cards are simulated. Their figures then neither meet a goal nor miss it.
    pub simulated: bool,
    passed: bool,
    not_checked: Vec<String>,
}

impl Summary {
    /// Starts a summary that is also written to this file.
    pub fn new(file: File) -> Self {
        Self {
            file,
            simulated: false,
            passed: true,
            not_checked: Vec::new(),
        }
    }

    /// Prints a line as it is.
    pub fn say(&mut self, line: &str) -> Result<()> {
        println!("{}", printable(line));
        Ok(writeln!(self.file, "{}", printable(line))?)
    }

    /// Prints a line that neither passes nor fails.
    pub fn remark(&mut self, line: &str) -> Result<()> {
        self.say(&format!("     {line}"))
    }

    /// Prints a claim, and fails the check unless it holds.
    pub fn judge(&mut self, good: bool, claim: &str) -> Result<()> {
        self.passed &= good;
        self.say(&format!("{} {claim}", if good { "ok  " } else { "FAIL" }))
    }

    /// Judges a claim about speed or power, unless the cards are simulated.
    pub fn goal(&mut self, met: bool, claim: &str) -> Result<()> {
        if self.simulated {
            self.remark(claim)
        } else {
            self.judge(met, claim)
        }
    }

    /// Notes something that could not be checked. That fails nothing, and is printed at the end,
    /// where it will be seen.
    pub fn skip(&mut self, what: &str, why: &str) {
        let line = format!("NOT CHECKED: {what}, because {why}");
        if !self.not_checked.contains(&line) {
            self.not_checked.push(line);
        }
    }

    /// Prints what was not checked and the outcome, and returns whether the check passed.
    pub fn close(mut self, closing_remark: &str) -> Result<bool> {
        let not_checked = std::mem::take(&mut self.not_checked);
        for line in &not_checked {
            self.say(line)?;
        }
        let outcome = if self.passed { "PASSED" } else { "FAILED" };
        let gaps = if not_checked.is_empty() {
            String::new()
        } else {
            format!(", WITH {} NOT CHECKED,", not_checked.len())
        };
        self.say(&format!("{outcome}{gaps} {closing_remark}"))?;
        Ok(self.passed)
    }
}
