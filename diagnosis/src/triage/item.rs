//! A clue with its meaning and its log, and how two of them stand in time.

use fleet_proto::{Clue, Log};

use super::meanings::{Meaning, Weight};
use crate::{Cause, Confidence, Exhibit, Finding};

#[derive(Clone)]
pub struct Item<'a> {
    pub log: &'a Log,
    pub clue: &'a Clue,
    pub meaning: Meaning,
}

impl<'a> Item<'a> {
    pub fn is(&self, code: &str) -> bool {
        self.meaning.code == code
    }

    pub fn is_hardware(&self) -> bool {
        self.meaning.role == Weight::Cause && self.meaning.cause == Cause::Hardware
    }

    pub fn same_log(&self, other: &Item<'_>) -> bool {
        std::ptr::eq(self.log, other.log)
    }

    pub fn ms_after(&self, other: &Item<'_>) -> Option<i64> {
        self.clue.at?.ms_after(&other.clue.at?)
    }

    /// Whether it is known to have come first. Within a file the order of lines is surer than their stamps.
    pub fn precedes(&self, other: &Item<'_>) -> bool {
        if self.same_log(other) {
            return (self.clue.line, self.clue.column) < (other.clue.line, other.clue.column);
        }
        self.ms_after(other).is_some_and(|after| after < 0)
    }

    pub fn card(&self) -> (&'a str, &'a str) {
        (&self.clue.node, &self.clue.pci_address)
    }

    /// The same clue, as the ground for a conclusion that it does not give alone.
    pub fn meaning(&self, meaning: Option<&Meaning>) -> Option<Self> {
        Some(Self {
            meaning: meaning?.clone(),
            ..self.clone()
        })
    }

    pub fn place(&self) -> String {
        if self.clue.line == 0 {
            self.log.name.clone()
        } else {
            format!("{}:{}", self.log.name, self.clue.line)
        }
    }
}

/// The one that nothing else is known to precede. Among equals, the one that was given first.
pub fn earliest<'i, 'a>(items: impl IntoIterator<Item = &'i Item<'a>>) -> Option<&'i Item<'a>> {
    items
        .into_iter()
        .reduce(|first, next| if next.precedes(first) { next } else { first })
}

pub fn exhibit(log: &Log, clue: &Clue) -> Exhibit {
    let time = clue
        .at
        .filter(|at| at.zone_known && !at.year_missing)
        .and_then(|at| at.unix_ms?.try_into().ok())
        .map(crate::timestamp);
    Exhibit {
        text: clue.text.clone(),
        file: Some(log.name.clone()),
        line: Some(clue.line).filter(|&line| line > 0),
        count: Some(clue.count),
        time,
    }
}

impl Meaning {
    pub fn finding(&self, confidence: Confidence) -> Finding {
        Finding {
            code: self.code.clone(),
            cause: self.cause,
            component: self.component,
            action: self.action,
            ..crate::codes::TOOL_FAILED.finding(confidence, &self.summary, &self.next_step)
        }
    }
}
