//! Counts the rows that give no run, and refuses a file that has too many of them.

use anyhow::{Result, bail};
use fleet_proto::text::count;

use crate::cells;
use crate::sheet::Sheet;

/// Fewer unreadable rows than this are never taken for a file's failures.
const FEWEST_HIDDEN_FAILURES: u64 = 3;

/// Why a row gives no run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reason {
    Step,
    NeverStarted,
    NotEnded,
    Repeated,
    Totals,
    NoNode,
    NoOutcome,
    OddNode,
    OddOutcome,
    TooManyCells,
    TooFewCells,
    NotAnObject,
}

impl Reason {
    /// What is odd about such a row, for a person.
    fn text(self) -> &'static str {
        match self {
            Self::Step => "a step of a job",
            Self::NeverStarted => "the job never started",
            Self::NotEnded => "the job has not ended",
            Self::Repeated => "it repeats an earlier record",
            Self::Totals => "it is a line of totals",
            Self::NoNode => "it names no node",
            Self::NoOutcome => "it has no outcome",
            Self::OddNode => "its node is neither a name nor a list of names",
            Self::OddOutcome => "its outcome is not understood",
            Self::TooManyCells => "it has more cells than the header",
            Self::TooFewCells => "it is only a part of a row",
            Self::NotAnObject => "it is not one JSON object",
        }
    }

    /// How to mend a file with many such rows. `None` if sound files have them too.
    fn way_out(self) -> Option<&'static str> {
        match self {
            Self::Step | Self::NeverStarted | Self::NotEnded | Self::Repeated | Self::Totals => {
                None
            }
            Self::NoNode => Some("Each run needs the name of its node"),
            Self::OddNode => {
                Some("Write a name or a hostlist such as gpu[01-16,20]. Give sacct --parsable2")
            }
            Self::NoOutcome | Self::OddOutcome => Some(
                "Write pass, fail, one of Slurm's states, or an exit code. \
                 Call a column of true and false `success` or `failed`",
            ),
            Self::TooManyCells => {
                Some("Quote a value that holds the separator, or give sacct a tab as --delimiter")
            }
            Self::TooFewCells => Some("Keep each run on one line"),
            Self::NotAnObject => Some("Write one object for each run"),
        }
    }

    /// Whether the failures of a file may all be among such rows, as when they have a word of
    /// their own or a message that holds the separator.
    fn may_hide_failures(self) -> bool {
        matches!(
            self,
            Self::OddOutcome | Self::OddNode | Self::TooManyCells | Self::NotAnObject
        )
    }
}

/// The rows of a file that were skipped for one reason.
#[derive(Clone, Debug, PartialEq)]
pub struct Skipped {
    /// What is odd about them, for a person.
    pub reason: String,
    /// How many they are.
    pub rows: u64,
    /// The line of the first of them.
    pub first_line: u64,
}

#[derive(Clone)]
struct Tally {
    reason: Reason,
    rows: u64,
    first_line: u64,
    /// The odd cell of the first row, if one is to blame.
    example: String,
}

impl Tally {
    fn text(&self) -> String {
        match self.example.as_str() {
            "" => self.reason.text().into(),
            example => format!("{} ({example:?})", self.reason.text()),
        }
    }
}

/// The rows of one file that were skipped.
#[derive(Clone, Default)]
pub(crate) struct Skips {
    tallies: Vec<Tally>,
    /// How many of the unreadable rows are known to be passes.
    passes: u64,
}

impl Skips {
    /// Counts one row. `cell` is what is odd in it, and may be empty.
    pub(crate) fn add(&mut self, reason: Reason, line: u64, cell: &str) {
        let mut tallies = self.tallies.iter_mut();
        match tallies.find(|tally| tally.reason == reason) {
            Some(tally) => tally.rows += 1,
            None => self.tallies.push(Tally {
                reason,
                rows: 1,
                first_line: line,
                example: cells::quotable(cell),
            }),
        }
    }

    /// Says that the row just counted, which could not be read, is no failure.
    pub(crate) fn note_pass(&mut self) {
        self.passes += 1;
    }

    /// The counts, in the order of their first lines.
    pub(crate) fn counts(&self) -> Vec<Skipped> {
        let skipped = |tally: &Tally| Skipped {
            reason: tally.text(),
            rows: tally.rows,
            first_line: tally.first_line,
        };
        let mut counts: Vec<_> = self.tallies.iter().map(skipped).collect();
        counts.sort_by_key(|skipped| skipped.first_line);
        counts
    }

    /// Refuses the file if a report on the rows that were `read`, of which `failed` are failures,
    /// would mislead.
    pub(crate) fn check(&self, sheet: &Sheet, read: u64, failed: u64) -> Result<()> {
        let is_odd = |reason: Reason| reason.way_out().is_some();
        let odd = self.rows(is_odd);
        let sound = read + self.rows(|reason| reason == Reason::Repeated);
        let all = sound + odd;
        if odd > sound {
            return self.refuse(sheet, is_odd, &format!("of {all}"));
        }
        let hiding = self.rows(Reason::may_hide_failures) - self.passes;
        if hiding >= FEWEST_HIDDEN_FAILURES && hiding > failed && read > 0 {
            let beside = format!("beside {} that could be read", count(failed, "failure"));
            return self.refuse(sheet, Reason::may_hide_failures, &beside);
        }
        let steps = self.rows(|reason| reason == Reason::Step);
        if steps > 0 && steps == self.rows(|_| true) + read {
            bail!(
                "it has only job steps ({}), and no job. Give sacct --allocations (-X), and keep \
                 the rows whose JobID has no dot",
                count(steps, "row")
            );
        }
        Ok(())
    }

    fn rows(&self, is_meant: impl Fn(Reason) -> bool) -> u64 {
        let meant = self.tallies.iter().filter(|tally| is_meant(tally.reason));
        meant.map(|tally| tally.rows).sum()
    }

    /// Fails with the commonest of the reasons that are meant.
    fn refuse(&self, sheet: &Sheet, is_meant: impl Fn(Reason) -> bool, among: &str) -> Result<()> {
        let meant = self.tallies.iter().filter(|tally| is_meant(tally.reason));
        let Some(commonest) = meant.max_by_key(|tally| tally.rows) else {
            return Ok(());
        };
        bail!(
            "{}: {}. That holds for {}, {among}. {}",
            sheet.place(commonest.first_line),
            commonest.text(),
            count(commonest.rows, "row"),
            commonest.reason.way_out().unwrap_or_default()
        )
    }
}
