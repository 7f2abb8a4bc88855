//! Rules, each of which picks the runs that have one or two things in common.

use std::f64::consts::LN_2;

use super::table::{Axis, Kind, Mark, Order, Table, factor};

/// What a second term costs beyond the choice of its value, as a log of odds.
const SECOND_TERM_COST: f64 = 4.5;
/// What a model costs beyond other factors. A model is an architecture with a memory size, and
/// those say more.
const MODEL_COST: f64 = 1.0;

/// Some marks of one axis, at least one and in rising order. A run with any of them has the term.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Term {
    pub(crate) marks: Vec<Mark>,
}

impl Term {
    /// That mark alone.
    pub(crate) fn single(mark: Mark) -> Self {
        Self { marks: vec![mark] }
    }

    /// That mark alone, or for a number, the threshold there.
    pub(crate) fn at(table: &Table, mark: Mark) -> Self {
        let axis = table.axis_of(mark);
        if !axis.is_ordered() {
            return Self::single(mark);
        }
        Self {
            marks: (mark..axis.marks.end).collect(),
        }
    }

    /// Its mark, if it has just one.
    pub(crate) fn only_mark(&self) -> Option<Mark> {
        match self.marks[..] {
            [mark] => Some(mark),
            _ => None,
        }
    }

    pub(crate) fn axis<'a>(&self, table: &'a Table) -> &'a Axis {
        table.axis_of(self.marks[0])
    }

    pub(crate) fn kind(&self, table: &Table) -> Kind {
        self.axis(table).kind
    }

    /// Whether a run has the term.
    pub(crate) fn holds(&self, table: &Table, run: u32) -> bool {
        // Most marks are of other axes, and this rules them out without a search.
        let span = self.marks[0]..=self.marks[self.marks.len() - 1];
        let is_own = |mark| span.contains(mark) && self.marks.binary_search(mark).is_ok();
        table.marks_of(run).iter().any(is_own)
    }

    /// Whether no run can have two of its marks, so that their counts add up to the term's.
    pub(crate) fn is_countable_by_mark(&self, table: &Table) -> bool {
        self.marks.len() == 1 || !self.axis(table).has_shared_runs
    }

    pub(crate) fn labels<'a>(&self, table: &'a Table) -> Vec<&'a str> {
        self.marks.iter().map(|&mark| table.label(mark)).collect()
    }

    /// The log of the number of terms like it that could have been picked.
    fn log_choices(&self, table: &Table) -> f64 {
        let axis = self.axis(table);
        let values = axis.marks.len() as f64;
        // A threshold is one choice, however many marks lie beyond it.
        let picked = if axis.is_ordered() {
            1
        } else {
            self.marks.len()
        };
        let by_picking_each = picked as f64 * values.ln();
        let among_all_subsets = values * LN_2;
        let extra = if axis.name == factor::MODEL {
            MODEL_COST
        } else {
            0.0
        };
        by_picking_each.min(among_all_subsets) + extra
    }

    /// The term in words, such as "memory_mib 16384 or more".
    pub(crate) fn describe(&self, table: &Table) -> String {
        let axis = self.axis(table);
        let labels = self.labels(table);
        let name = axis.factor();
        match axis.order {
            _ if axis.name == factor::HEATED => "heating first".into(),
            Order::AtLeast => format!("{name} {} or more", labels[0]),
            Order::AtMost => format!("{name} {} or less", labels[0]),
            Order::None => format!("{name} {}", labels.join(" or ")),
        }
    }

    /// Its opposite in words, such as "memory_mib under 16384".
    pub(crate) fn describe_opposite(&self, table: &Table) -> String {
        let axis = self.axis(table);
        let labels = self.labels(table);
        let name = axis.factor();
        match axis.order {
            _ if axis.name == factor::HEATED => "no heating".into(),
            Order::AtLeast => format!("{name} under {}", labels[0]),
            Order::AtMost => format!("{name} over {}", labels[0]),
            Order::None => format!("{name} other than {}", labels.join(" or ")),
        }
    }
}

/// One or two terms. A rule holds in the runs that have all of them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    pub(crate) terms: Vec<Term>,
}

impl From<Term> for Rule {
    fn from(term: Term) -> Self {
        Self { terms: vec![term] }
    }
}

impl Rule {
    /// The runs that have both terms.
    pub(crate) fn pair(first: &Term, second: &Term) -> Self {
        Self {
            terms: vec![first.clone(), second.clone()],
        }
    }

    /// The term that it starts from, and that a second one only narrows.
    pub(crate) fn first(&self) -> &Term {
        &self.terms[0]
    }

    /// Its term, if it has just one.
    pub(crate) fn only_term(&self) -> Option<&Term> {
        match &self.terms[..] {
            [term] => Some(term),
            _ => None,
        }
    }

    pub(crate) fn holds(&self, table: &Table, run: u32) -> bool {
        self.terms.iter().all(|term| term.holds(table, run))
    }

    /// The runs that it holds in and that pass a test, in rising order.
    pub(crate) fn runs(&self, table: &Table, keep: impl Fn(u32) -> bool) -> Vec<u32> {
        // A rule that names jobs, nodes, devices or inputs needs no pass over the whole table.
        let lists_of = |term: &Term| -> Option<Vec<&[u32]>> {
            term.marks
                .iter()
                .map(|&mark| table.runs_with(mark))
                .collect()
        };
        let length = |lists: &Vec<&[u32]>| lists.iter().map(|list| list.len()).sum::<usize>();
        let Some(lists) = self.terms.iter().filter_map(lists_of).min_by_key(length) else {
            return table
                .runs()
                .filter(|&run| keep(run) && self.holds(table, run))
                .collect();
        };
        let mut runs = lists.concat();
        if lists.len() > 1 {
            runs.sort_unstable();
            runs.dedup();
        }
        runs.retain(|&run| keep(run) && (self.terms.len() == 1 || self.holds(table, run)));
        runs
    }

    /// Its term of that kind.
    pub(crate) fn term(&self, table: &Table, kind: Kind) -> Option<&Term> {
        self.terms.iter().find(|term| term.kind(table) == kind)
    }

    /// The values of its term of that kind, or none if it has no such term.
    pub(crate) fn labels<'a>(&self, table: &'a Table, kind: Kind) -> Vec<&'a str> {
        self.term(table, kind)
            .map(|term| term.labels(table))
            .unwrap_or_default()
    }

    /// Whether it names a device or a node.
    pub(crate) fn blames_hardware(&self, table: &Table) -> bool {
        let mut kinds = self.terms.iter().map(|term| term.kind(table));
        kinds.any(|kind| matches!(kind, Kind::Device | Kind::Node))
    }

    /// The name of each term's factor, as the report gives it.
    pub(crate) fn factors<'a>(&self, table: &'a Table) -> Vec<&'a str> {
        let axes = self.terms.iter().map(|term| term.axis(table));
        axes.map(Axis::factor).collect()
    }

    /// The price of having searched for the rule: minus the log of its share of the prior.
    pub(crate) fn cost(&self, table: &Table, suspects: &[Mark]) -> f64 {
        let first = self.first();
        let is_suspect = first
            .only_mark()
            .is_some_and(|mark| suspects.contains(&mark));
        let first_cost = if is_suspect {
            // Those that were named beforehand share half of the prior.
            (2.0 * suspects.len() as f64).ln()
        } else if first.axis(table).is_identity() {
            // Jobs, nodes and devices have a quarter each.
            first.log_choices(table) + 2.0 * LN_2
        } else {
            first.log_choices(table) + (table.axes.len() as f64).ln()
        };
        let second_cost = match self.terms.get(1) {
            Some(second) => second.log_choices(table) + SECOND_TERM_COST,
            None => 0.0,
        };
        first_cost + second_cost
    }

    /// The rule in words, such as "job train and arch Turing".
    pub(crate) fn describe(&self, table: &Table) -> String {
        let terms: Vec<_> = self.terms.iter().map(|term| term.describe(table)).collect();
        terms.join(" and ")
    }
}
