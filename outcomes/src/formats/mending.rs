//! Mends a row that has more cells than the header, because a text in it holds the separator.
//!
//! sacct escapes nothing, and a script may print an error message without quotes. The columns
//! whose values have a known form show where the extra cells belong.

use std::ops::Range;

use crate::cells::states::State;
use crate::cells::{self, is_digits};
use crate::columns::{self, Role, is_among};

/// The columns of sacct in which users may put a bar.
const SACCT_TEXTS: &str = "jobname constraints comment extra licenses submitline workdir";
/// The most cells that are tried in one place or another, for one row.
const MOST_TRIES: usize = 20_000;

/// What a column's cells look like.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Any,
    /// It may hold the separator.
    Text,
    /// One of Slurm's states, which are words in capitals.
    SlurmState,
    /// The outcome of a run that has an error message, and so did not pass. It is a word, since
    /// a number could be any neighbour's.
    Failure,
    ExitCode,
    /// A job id, a time or a count.
    Figure,
}

impl Form {
    fn of_sacct(name: &str) -> Self {
        match name {
            "state" => Self::SlurmState,
            "exitcode" => Self::ExitCode,
            "jobid" | "jobidraw" | "start" | "end" | "submit" | "elapsed" | "cputime"
            | "nnodes" | "suspended" | "systemcpu" | "totalcpu" | "usercpu" => Self::Figure,
            _ if is_among(name, SACCT_TEXTS) => Self::Text,
            _ => Self::Any,
        }
    }

    fn fits(self, cell: &str) -> bool {
        let cell = cell.trim();
        match self {
            Self::Any | Self::Text => true,
            Self::SlurmState => cell.starts_with(char::is_uppercase) && State::read(cell).is_some(),
            Self::Failure => State::of_phrase(cell).is_some_and(|state| state != State::Passed),
            Self::ExitCode => cells::status(cell).is_some(),
            Self::Figure => cell.get(..1).is_some_and(is_digits) || is_among(cell, "Unknown None"),
        }
    }
}

/// For each column, the cells of the row that it takes.
type Shares = Vec<Range<usize>>;

/// Mends the rows of one file.
pub(super) struct Mender {
    forms: Vec<Form>,
    /// For each column, whether it may be read. A doubt about any other does no harm.
    matters: Vec<bool>,
    separator: String,
}

impl Mender {
    pub(super) fn new(names: &[String], separator: u8) -> Self {
        let mut forms = vec![Form::Any; names.len()];
        let mut matters = vec![true; names.len()];
        let outcome = Role::Outcome.candidates(names).next();
        let error = Role::Error.candidates(names).next();
        if columns::is_sacct(names) {
            forms = names.iter().map(|name| Form::of_sacct(name)).collect();
            matters = names
                .iter()
                .map(|name| columns::may_be_factor(name, true))
                .collect();
            for column in Role::ALL.iter().flat_map(|role| role.candidates(names)) {
                matters[column] = true;
            }
        } else if let (Some(outcome), Some(error)) = (outcome, error) {
            forms[outcome] = Form::Failure;
            forms[error] = Form::Text;
        }
        Self {
            forms,
            matters,
            separator: char::from(separator).into(),
        }
    }

    /// Whether a row's first cells are plainly not those of the header's columns.
    pub(super) fn is_shifted(&self, cells: &[&str]) -> bool {
        let is_word = |cell: &&str| State::of_phrase(cell.trim()).is_some();
        let mut pairs = self.forms.iter().zip(cells.windows(2));
        pairs.any(|(form, own_and_next)| match form {
            Form::Failure => !is_word(&own_and_next[0]) && is_word(&own_and_next[1]),
            _ => !form.fits(own_and_next[0]),
        })
    }

    /// The row with a cell for each column. `None` if there is no way to get one, or if there are
    /// several that differ in a column that matters.
    pub(super) fn mend(&self, cells: &[&str]) -> Option<Vec<String>> {
        let ways = self.ways(cells)?;
        let (first, others) = ways.split_first()?;
        let agrees = |other: &Shares| {
            let same = |column: usize| cells[first[column].clone()] == cells[other[column].clone()];
            (0..first.len()).all(|column| !self.matters[column] || same(column))
        };
        let join = |share: &Range<usize>| cells[share.clone()].join(&self.separator);
        let is_plain = others.iter().all(agrees);
        is_plain.then(|| first.iter().map(join).collect())
    }

    /// Every way to share the cells out so that each fits its column. `None` if that takes too long.
    fn ways(&self, cells: &[&str]) -> Option<Vec<Shares>> {
        let mut ways = vec![Shares::new()];
        let mut tries = 0;
        for (column, form) in self.forms.iter().enumerate() {
            let last_end = cells.len().checked_sub(self.forms.len() - column - 1)?;
            let mut longer_ways = Vec::new();
            for mut way in ways {
                let start = way.last().map_or(0, |share| share.end);
                let more_ends = match form {
                    Form::Text => start + 2..last_end + 1,
                    _ => 0..0,
                };
                tries += 1 + more_ends.len() * (column + 1);
                if tries > MOST_TRIES {
                    return None;
                }
                for end in more_ends {
                    let mut other_way = way.clone();
                    other_way.push(start..end);
                    longer_ways.push(other_way);
                }
                if form.fits(cells.get(start)?) {
                    way.push(start..start + 1);
                    longer_ways.push(way);
                }
            }
            ways = longer_ways;
        }
        ways.retain(|way| way.last().is_some_and(|share| share.end == cells.len()));
        Some(ways)
    }
}
