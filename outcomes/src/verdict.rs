//! Finds the columns that say how each run ended.

use fleet_proto::outcome::Result as RunResult;

use crate::cells;
use crate::cells::states::{self, State};
use crate::columns::{self, FAULT_NAMES, Role};
use crate::remarks::Remarks;
use crate::sheet::Sheet;

/// Where a table says how each run ended.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// In a word or an exit code.
    State {
        column: usize,
        /// What "terminated" means in this table.
        terminated: State,
    },
    /// In true or false.
    Flag { column: usize, true_passes: bool },
    /// In whether it has a fault or an error.
    Fault { column: usize, empty_passes: bool },
}

impl Verdict {
    pub(crate) fn find(sheet: &Sheet, has_exit_codes: bool) -> Option<Self> {
        let names = &sheet.names;
        let is_state = |cell: &str| match State::read(cell) {
            Some(State::SeeExitCode) => has_exit_codes,
            state => state.is_some(),
        };
        let mut of_states = Role::Outcome.candidates(names);
        if let Some(column) = of_states.find(|&column| sheet.mostly(column, is_state)) {
            return Some(Self::of_states(sheet, column));
        }
        for (role, true_passes) in [(Role::Passed, true), (Role::Failed, false)] {
            let is_flag = |cell: &str| states::truth(cell).is_some();
            let mut of_flags = role.candidates(names);
            if let Some(column) = of_flags.find(|&column| sheet.mostly(column, is_flag)) {
                return Some(Self::Flag {
                    column,
                    true_passes,
                });
            }
        }
        // None can be read, and the rows will say why.
        if let Some(column) = Role::Outcome.candidates(names).next() {
            return Some(Self::of_states(sheet, column));
        }
        if let Some(column) = columns::columns_named(names, FAULT_NAMES).next() {
            return Some(Self::of_faults(sheet, column));
        }
        let of_flags = Role::Passed.candidates(names);
        let column = of_flags.chain(Role::Failed.candidates(names)).next()?;
        Some(Self::of_states(sheet, column))
    }

    fn of_states(sheet: &Sheet, column: usize) -> Self {
        let passes = |cell| matches!(State::read(cell), Some(State::Passed | State::Finished));
        let terminated = if sheet.values(column).any(passes) {
            State::Stopped
        } else {
            State::Passed
        };
        Self::State { column, terminated }
    }

    fn of_faults(sheet: &Sheet, column: usize) -> Self {
        let faults = sheet.values(column).filter(|cell| is_fault(cell)).count();
        Self::Fault {
            column,
            // Where most rows have a fault, it is a list of faults with a few gaps.
            empty_passes: faults * 2 <= sheet.rows(),
        }
    }

    /// Says how a column of 0 and 1 was read, if it could have been meant the other way round.
    pub(crate) fn note_doubts(self, sheet: &Sheet, remarks: &mut Remarks) {
        let Self::State { column, .. } = self else {
            return;
        };
        let is_exit_code = Role::Exit
            .candidates(&sheet.names)
            .any(|exit| exit == column);
        let is_bit = |cell: &str| matches!(cells::whole(cell), "0" | "1");
        let is_one = |cell: &str| cells::whole(cell) == "1";
        if !is_exit_code && sheet.values(column).all(is_bit) && sheet.mostly(column, is_one) {
            remarks.add(format!(
                "{} was read as exit codes, so each 1 is a failure. If 1 means a pass, call the \
                 column success",
                sheet.headings[column]
            ));
        }
    }

    pub(crate) fn column(self) -> usize {
        match self {
            Self::State { column, .. } | Self::Flag { column, .. } | Self::Fault { column, .. } => {
                column
            }
        }
    }
}

/// A further column that says how each run ended. `status` may only say that a run is over, and
/// leave it to `result` to say how it went.
#[derive(Clone, Copy)]
pub(crate) struct SecondVerdict {
    pub(crate) column: usize,
    wording: Wording,
}

/// How a further column says that a run did not pass.
#[derive(Clone, Copy)]
enum Wording {
    Word,
    ExitCode,
    Flag { true_passes: bool },
}

impl SecondVerdict {
    /// All such columns beside the `first`.
    pub(crate) fn find_all(sheet: &Sheet, first: Verdict) -> Vec<Self> {
        let mut found = Vec::new();
        for (role, wording) in [
            (Role::Outcome, Wording::Word),
            (Role::Exit, Wording::ExitCode),
            (Role::Passed, Wording::Flag { true_passes: true }),
            (Role::Failed, Wording::Flag { true_passes: false }),
        ] {
            for column in role.candidates(&sheet.names) {
                let is_readable = |cell: &str| wording.read(cell).is_some();
                if column != first.column() && sheet.mostly(column, is_readable) {
                    found.push(Self { column, wording });
                }
            }
        }
        found
    }

    /// How a row's run ended, if this column says that it did not pass.
    pub(crate) fn objection(self, sheet: &Sheet, row: usize) -> Option<State> {
        let state = self.wording.read(sheet.cell(row, self.column))?;
        let has_failed = state.result() > RunResult::Pass;
        let was_cut_short = matches!(state, State::TimedOut | State::Stopped);
        (has_failed || was_cut_short).then_some(state)
    }
}

impl Wording {
    fn read(self, cell: &str) -> Option<State> {
        match self {
            // A number under `result` may be what the job computed.
            Self::Word => State::read(cell).filter(|_| cells::status(cell).is_none()),
            Self::ExitCode => cells::status(cell).map(State::of_status),
            Self::Flag { true_passes } if states::truth(cell)? == true_passes => {
                Some(State::Passed)
            }
            Self::Flag { .. } => Some(State::Failed),
        }
    }
}

/// Whether a cell in a column of errors names one.
pub(crate) fn is_fault(cell: &str) -> bool {
    let says_none = states::truth(cell) == Some(false)
        || cell.eq_ignore_ascii_case("none")
        || State::read(cell) == Some(State::Passed);
    !cells::known(cell).is_empty() && !says_none
}
