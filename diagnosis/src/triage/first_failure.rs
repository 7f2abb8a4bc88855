//! Picks, of all the failures in a job's logs, the one that the others followed from.

use super::item::{Item, earliest};
use super::meanings::Weight;
use crate::{Cause, Code, Property};

/// An exception and the one that its handler raised stand within this many lines.
const CHAINED_LINES: u64 = 40;

/// The first cause beats its consequences. Gives `None` only if there are no failures.
pub(super) fn first_failure<'i, 'a>(failures: &[&'i Item<'a>]) -> Option<&'i Item<'a>> {
    let failures = Failures(failures);
    let telling = failures.first(|item| item.role() <= Weight::Symptom && !item.meaning.yields);
    let yielding = failures.first(|item| item.meaning.yields);
    match (telling, yielding) {
        (Some(exception), _) if exception.is(Code::ProgramError) => {
            failures.raised_by_handler_of(exception).or(telling)
        }
        (Some(cause), _) if cause.is_cause() => telling,
        (Some(symptom), Some(weaker)) if weaker.precedes(symptom) => {
            failures.cause_logged_late().or(yielding)
        }
        (Some(_symptom), _) => failures.cause_logged_late().or(telling),
        (None, Some(limit)) if limit.is(Code::TimeLimit) => {
            failures.trouble_before(limit).or(yielding)
        }
        (None, Some(_weaker)) => yielding,
        (None, None) => failures.weightiest(),
    }
}

struct Failures<'s, 'i, 'a>(&'s [&'i Item<'a>]);

impl<'i, 'a> Failures<'_, 'i, 'a> {
    /// The earliest that passes the test.
    fn first(&self, is_wanted: impl Fn(&Item<'a>) -> bool) -> Option<&'i Item<'a>> {
        earliest(self.0.iter().copied().filter(|item| is_wanted(item)))
    }

    /// A handler that fails in its turn, and not with another bug, gives the better reason.
    fn raised_by_handler_of(&self, exception: &Item<'a>) -> Option<&'i Item<'a>> {
        let just_below = exception.clue.line..exception.clue.line + CHAINED_LINES;
        self.first(|item| {
            let is_chained = item.clue.raised
                && item.same_log(exception)
                && item.clue.rank == exception.clue.rank
                && just_below.contains(&item.clue.line);
            is_chained && item.is_cause() && item.meaning.cause != Cause::Code
        })
    }

    /// A cause that explains a symptom even though it stands after that.
    fn cause_logged_late(&self) -> Option<&'i Item<'a>> {
        self.first(|item| item.is_cause() && item.meaning.late)
            .or_else(|| self.first(Item::is_hardware))
    }

    /// A job that hung or went bad runs on until its time is up.
    fn trouble_before(&self, time_limit: &Item<'a>) -> Option<&'i Item<'a>> {
        self.first(|item| item.has(Property::RunsUntilTimeLimit) && item.precedes(time_limit))
    }

    /// The earliest of those that decide the most.
    fn weightiest(&self) -> Option<&'i Item<'a>> {
        let role = self.0.iter().map(|item| item.role()).min()?;
        self.first(|item| item.role() == role)
    }
}
