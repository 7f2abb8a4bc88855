//! What the check says, on the terminal and in one file.

use std::fs::File;
use std::io::Write;

use anyhow::Result;
use fleet_proto::text::printable;

pub struct Summary {
    file: File,
    /// A model's figure neither meets a goal nor misses it.
    pub simulated: bool,
    passed: bool,
    not_checked: Vec<String>,
}

impl Summary {
    pub fn new(file: File) -> Self {
        Self {
            file,
            simulated: false,
            passed: true,
            not_checked: Vec::new(),
        }
    }

    pub fn say(&mut self, line: &str) -> Result<()> {
        println!("{}", printable(line));
        Ok(writeln!(self.file, "{}", printable(line))?)
    }

    pub fn remark(&mut self, line: &str) -> Result<()> {
        self.say(&format!("     {line}"))
    }

    pub fn judge(&mut self, good: bool, claim: &str) -> Result<()> {
        self.passed &= good;
        self.say(&format!("{} {claim}", if good { "ok  " } else { "FAIL" }))
    }

    pub fn goal(&mut self, met: bool, claim: &str) -> Result<()> {
        if self.simulated {
            self.remark(claim)
        } else {
            self.judge(met, claim)
        }
    }

    /// It fails nothing, and is said at the end, where it is not missed.
    pub fn skip(&mut self, what: &str, why: &str) {
        let line = format!("NOT CHECKED: {what}, because {why}");
        if !self.not_checked.contains(&line) {
            self.not_checked.push(line);
        }
    }

    /// Gives whether the check passed.
    pub fn close(mut self, last_words: &str) -> Result<bool> {
        let not_checked = std::mem::take(&mut self.not_checked);
        not_checked.iter().try_for_each(|line| self.say(line))?;
        let outcome = if self.passed { "PASSED" } else { "FAILED" };
        let gaps = if not_checked.is_empty() {
            String::new()
        } else {
            format!(", WITH {} NOT CHECKED,", not_checked.len())
        };
        self.say(&format!("{outcome}{gaps} {last_words}"))?;
        Ok(self.passed)
    }
}
