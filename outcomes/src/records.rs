//! Picks the rows of a file that are runs, and reads how and when each ended.

use fleet_proto::text::count;

use crate::cells::states::{self, State};
use crate::cells::{self, column_name, nodes};
use crate::columns::{FAULT_NAMES, Role, columns_named, is_among};
use crate::layout::Layout;
use crate::remarks::Remarks;
use crate::sheet::Sheet;
use crate::skips::{Reason, Skips};
use crate::times::Times;
use crate::verdict::{self, Verdict};

/// The names of the steps that Slurm adds to a job by itself.
const SLURM_STEPS: [&str; 2] = ["batch", "extern"];
/// A line of totals is among this many last rows, and starts with one of these.
const FOOTER_ROWS: usize = 3;
const TOTALS: &str = "total totals grand_total subtotal";

/// A row that is a run, or a part of one.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(crate) row: usize,
    pub(crate) state: State,
    pub(crate) times: Times,
}

/// A file's cells, with what each column holds.
#[derive(Clone, Copy)]
pub(crate) struct File<'a> {
    pub(crate) sheet: &'a Sheet,
    pub(crate) layout: &'a Layout,
}

/// Why a row is no run, and the cell that shows it.
type Skip<'a> = (Reason, &'a str);

impl<'a> File<'a> {
    /// A row's cell with that role. It is empty if the table or the row has none.
    #[inline]
    pub(crate) fn cell(self, row: usize, role: Role) -> &'a str {
        self.sheet.cell_in(row, self.layout.column(role))
    }

    /// The rows that are runs. The others are counted in `skips`.
    pub(crate) fn records(self, skips: &mut Skips, remarks: &mut Remarks) -> Vec<Record> {
        let mut records = Vec::with_capacity(self.sheet.rows());
        for row in 0..self.sheet.rows() {
            match self.state_of_run(row) {
                Ok(state) => records.push(Record {
                    row,
                    state,
                    times: self.layout.times.read(self.sheet, row, remarks),
                }),
                Err((reason, cell)) => skips.add(reason, self.sheet.line(row), cell),
            }
        }
        self.note_overruled_passes(&records, remarks);
        self.note_unheeded_errors(&records, remarks);
        records
    }

    fn note_overruled_passes(self, records: &[Record], remarks: &mut Remarks) {
        let is_overruled = |record: &&Record| {
            record.state != State::Passed && self.first_state(record.row) == Ok(State::Passed)
        };
        if let Some((rows, first)) = self.tally(records.iter().filter(is_overruled)) {
            let heading = &self.sheet.headings[self.layout.verdict.column()];
            remarks.add(format!(
                "{rows} passed by {heading} but not by another column, which was believed. The \
                 first is at {first}"
            ));
        }
    }

    /// A job may get over an error, and a kill may leave a message. Such a run has not failed.
    fn note_unheeded_errors(self, records: &[Record], remarks: &mut Remarks) {
        let has_passed = |record: &Record| record.state == State::Passed;
        let was_killed = |record: &Record| {
            record.state == State::Stopped
                && states::may_mean_crash(self.cell(record.row, Role::Outcome))
        };
        for column in columns_named(&self.sheet.names, FAULT_NAMES) {
            let heading = &self.sheet.headings[column];
            let has_error =
                |record: &&Record| verdict::is_fault(self.sheet.cell(record.row, column));
            let passed = records.iter().filter(|record| has_passed(record));
            let killed = records.iter().filter(|record| was_killed(record));
            for (counted_as, tally) in [
                ("passed", self.tally(passed.filter(has_error))),
                ("cancelled", self.tally(killed.filter(has_error))),
            ] {
                let Some((rows, first)) = tally else { continue };
                remarks.add(format!(
                    "{rows} with a value in {heading} counted as {counted_as}, first at {first}. \
                     If such runs failed, give them the outcome fail"
                ));
            }
        }
    }

    /// How many rows the records are, and where the first is, in words. `None` if there are none.
    fn tally<'r>(self, mut records: impl Iterator<Item = &'r Record>) -> Option<(String, String)> {
        let first_line = self.sheet.line(records.next()?.row);
        let rows = 1 + records.count() as u64;
        Some((count(rows, "row"), self.sheet.place(first_line)))
    }

    fn state_of_run(self, row: usize) -> Result<State, Skip<'a>> {
        if self.is_step(row) {
            return Err((Reason::Step, ""));
        }
        if self.is_totals(row) {
            return Err((Reason::Totals, ""));
        }
        let state = self.state(row);
        if state == Ok(State::NotEnded) {
            return Err((Reason::NotEnded, ""));
        }
        if nodes::is_none(cells::known(self.cell(row, Role::Node))) {
            let never_started = self.layout.is_sacct || state == Ok(State::Stopped);
            return match state {
                Ok(_) if never_started => Err((Reason::NeverStarted, "")),
                _ => Err((Reason::NoNode, "")),
            };
        }
        state
    }

    /// A number under the outcomes of a line of totals would pass for an exit code.
    fn is_totals(self, row: usize) -> bool {
        if row + FOOTER_ROWS < self.sheet.rows() {
            return false;
        }
        let mut cells = (0..self.sheet.names.len()).map(|column| self.sheet.cell(row, column));
        let first_cell = cells.find(|cell| !cell.is_empty()).unwrap_or("");
        let has_state = State::of_phrase(self.cell(row, Role::Outcome)).is_some();
        is_among(&column_name(first_cell), TOTALS) && !has_state
    }

    fn is_step(self, row: usize) -> bool {
        if !self.layout.has_steps {
            return false;
        }
        match self.layout.column(Role::Run) {
            Some(column) => self.sheet.cell(row, column).contains('.'),
            None => SLURM_STEPS.contains(&self.cell(row, Role::Job)),
        }
    }

    /// How a row's run ended, by all the columns that say so.
    fn state(self, row: usize) -> Result<State, Skip<'a>> {
        let first = self.first_state(row);
        // A cancelled run also has a bad exit code and no success, and yet has not failed.
        if !matches!(first, Ok(State::Passed) | Err((Reason::NoOutcome, _))) {
            return first;
        }
        let others = self.layout.second_verdicts.iter();
        let mut objections = others.filter_map(|other| other.objection(self.sheet, row));
        // A word is more exact than an exit code or a flag, and its column comes before theirs.
        objections.next().map_or(first, Ok)
    }

    /// Whether a run that is called aborted or killed has the exit code of a crash.
    fn was_ended_by_crash(self, row: usize) -> bool {
        let status = cells::status(self.cell(row, Role::Exit));
        status.is_some_and(cells::is_crash) && states::may_mean_crash(self.cell(row, Role::Outcome))
    }

    /// How a row's run ended, by the column that serves as the outcome.
    fn first_state(self, row: usize) -> Result<State, Skip<'a>> {
        let cell = self.cell(row, Role::Outcome);
        let by_exit_code = || cells::status(self.cell(row, Role::Exit)).map(State::of_status);
        let of_passing = |passed| if passed { State::Passed } else { State::Failed };
        let state = match self.layout.verdict {
            Verdict::State { terminated, .. } => match State::read(cell) {
                Some(State::Finished) => by_exit_code().or(Some(State::Passed)),
                Some(State::Terminated) => by_exit_code().or(Some(terminated)),
                Some(State::SeeExitCode) => by_exit_code(),
                Some(State::Stopped) if self.was_ended_by_crash(row) => Some(State::Failed),
                state => state,
            },
            Verdict::Flag { true_passes, .. } => {
                states::truth(cell).map(|truth| of_passing(truth == true_passes))
            }
            Verdict::Fault { .. } if verdict::is_fault(cell) => Some(State::Failed),
            Verdict::Fault { empty_passes, .. } => {
                (empty_passes || !cells::known(cell).is_empty()).then_some(State::Passed)
            }
        };
        let says_nothing = || {
            let is_unknown = matches!(column_name(cell).as_str(), "none" | "unknown" | "unkwn");
            cells::known(cell).is_empty() || is_unknown
        };
        match state {
            Some(state) => Ok(state),
            None if says_nothing() => Err((Reason::NoOutcome, "")),
            None => Err((Reason::OddOutcome, cell)),
        }
    }
}
