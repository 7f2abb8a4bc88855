//! An explanation: the runs that have one or two things in common.

use std::f64::consts::LN_2;

use super::table::{Axis, HEATED, Kind, Order, Table};

/// A second term has to be this much more likely than chance, as a log, beyond the choice of its value.
const SECOND_TERM: f64 = 4.5;
/// A model is an architecture with a memory size, and those say more.
const MODEL_RATHER_THAN_ITS_PARTS: f64 = 1.0;

/// Some marks of one axis, in order. A run with any of them has the term.
#[derive(Clone, Debug, PartialEq)]
pub struct Term(pub Vec<u32>);

#[derive(Clone, Debug, PartialEq)]
pub struct Rule(pub Vec<Term>);

impl Term {
    /// The value alone, or for a number the threshold there.
    pub fn at(table: &Table, mark: u32) -> Self {
        let axis = table.axis_of(mark);
        Self(
            (mark..if axis.order == Order::None {
                mark + 1
            } else {
                axis.marks.end
            })
                .collect(),
        )
    }

    pub fn axis<'a>(&self, table: &'a Table) -> &'a Axis {
        table.axis_of(self.0[0])
    }

    pub fn holds(&self, marks: &[u32]) -> bool {
        let span = self.0[0]..=self.0[self.0.len() - 1];
        marks
            .iter()
            .any(|mark| span.contains(mark) && self.0.binary_search(mark).is_ok())
    }

    pub fn labels<'a>(&self, table: &'a Table) -> Vec<&'a str> {
        self.0.iter().map(|&mark| table.label(mark)).collect()
    }

    /// The log of the number of terms like it that could have been picked.
    fn choices(&self, table: &Table) -> f64 {
        let axis = self.axis(table);
        let values = axis.marks.len() as f64;
        let picked = if axis.order == Order::None {
            self.0.len() as f64
        } else {
            1.0
        };
        (picked * values.ln()).min(values * LN_2)
            + if axis.name == "model" {
                MODEL_RATHER_THAN_ITS_PARTS
            } else {
                0.0
            }
    }

    pub fn describe(&self, table: &Table, negated: bool) -> String {
        let axis = self.axis(table);
        let labels = self.labels(table);
        let name = axis.factor();
        match (axis.order, negated) {
            _ if axis.name == HEATED => if negated {
                "no heating"
            } else {
                "heating first"
            }
            .into(),
            (Order::AtLeast, false) => format!("{name} {} or more", labels[0]),
            (Order::AtLeast, true) => format!("{name} under {}", labels[0]),
            (Order::AtMost, false) => format!("{name} {} or less", labels[0]),
            (Order::AtMost, true) => format!("{name} over {}", labels[0]),
            (Order::None, false) => format!("{name} {}", labels.join(" or ")),
            (Order::None, true) => format!("{name} other than {}", labels.join(" or ")),
        }
    }
}

/// Whether a term of the second kind may narrow one of the first.
pub fn narrows(first: Kind, second: Kind) -> bool {
    match first {
        Kind::Job => second != Kind::Job,
        Kind::Input => matches!(second, Kind::Card | Kind::Gpus),
        Kind::Device => matches!(second, Kind::Heat | Kind::Gpus),
        Kind::Node => matches!(second, Kind::Heat | Kind::Gpus | Kind::Device),
        _ => false,
    }
}

impl Rule {
    pub fn holds(&self, table: &Table, run: u32) -> bool {
        self.0.iter().all(|term| term.holds(table.marks_of(run)))
    }

    pub fn term(&self, table: &Table, kind: Kind) -> Option<&Term> {
        self.0.iter().find(|term| term.axis(table).kind == kind)
    }

    pub fn blames_hardware(&self, table: &Table) -> bool {
        self.term(table, Kind::Device)
            .or(self.term(table, Kind::Node))
            .is_some()
    }

    pub fn factors<'a>(&self, table: &'a Table) -> Vec<&'a str> {
        self.0
            .iter()
            .map(|term| term.axis(table).factor())
            .collect()
    }

    /// Minus the log of its share of the prior: the price of having searched for it. Those named beforehand share half.
    pub fn cost(&self, table: &Table, suspects: &[u32]) -> f64 {
        let first = &self.0[0];
        let picking = match first.0[..] {
            [mark] if suspects.contains(&mark) => (2.0 * suspects.len() as f64).ln(),
            _ if first.axis(table).is_identity() => first.choices(table) + 2.0 * LN_2,
            _ => first.choices(table) + (table.axes.len() as f64).ln(),
        };
        picking
            + self.0[1..]
                .iter()
                .map(|term| term.choices(table) + SECOND_TERM)
                .sum::<f64>()
    }

    pub fn describe(&self, table: &Table) -> String {
        self.0
            .iter()
            .map(|term| term.describe(table, false))
            .collect::<Vec<_>>()
            .join(" and ")
    }
}
