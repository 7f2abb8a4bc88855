//! Outcomes laid out for counting.
//!
//! A run is a list of marks, and a mark is one value of one factor.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ops::Range;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::outcome_table::{Column, OutcomeTable};

use super::cards;
use super::projection::{Projection, is_alias, measures_in};

/// The names of the factors that have a meaning of their own. Reports give them in `follows`.
pub(crate) mod factor {
    pub(crate) const JOB: &str = "job";
    pub(crate) const NODE: &str = "node";
    pub(crate) const DEVICE: &str = "device";
    pub(crate) const UUID: &str = "uuid";
    pub(crate) const USER: &str = "user";
    pub(crate) const TIME: &str = "time";
    /// A card's place in its node, such as `gpu3`.
    pub(crate) const SLOT: &str = "slot";
    pub(crate) const ARCH: &str = "arch";
    pub(crate) const MODEL: &str = "model";
    pub(crate) const MEMORY_MIB: &str = "memory_mib";
    pub(crate) const DRIVER: &str = "driver";
    /// The number of cards that the run had.
    pub(crate) const GPUS: &str = "gpus";
    pub(crate) const TEMP_C: &str = "temp_c";
    /// Present in a trial whose card was heated first.
    pub(crate) const HEATED: &str = "heated";
    /// The factor of a variable that an experiment varies is this and then the variable's name.
    pub(crate) const VARIED_PREFIX: &str = "env:";
}

/// A measure's values are grouped into at most this many levels.
const MOST_LEVELS: usize = 64;

/// One value of one factor. The marks of an axis are consecutive numbers.
pub(crate) type Mark = u32;

/// What a factor is about. The search tries the kinds in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Job,
    /// What a job was given, or who gave it.
    Input,
    Device,
    Node,
    /// What sort of card it is.
    Card,
    /// The number of cards in the run.
    Gpus,
    /// The card's temperature, or whether it was heated.
    Heat,
    /// Anything else, such as a driver or a rack.
    Label,
}

impl Kind {
    fn of(name: &str) -> Self {
        match name {
            factor::JOB => Self::Job,
            factor::DEVICE => Self::Device,
            factor::NODE => Self::Node,
            factor::ARCH | factor::MEMORY_MIB | factor::MODEL => Self::Card,
            factor::GPUS => Self::Gpus,
            factor::TEMP_C | factor::HEATED => Self::Heat,
            factor::USER | "account" | "input" | "dataset" | "batch" | "batch_size" | "commit" => {
                Self::Input
            }
            _ if name.starts_with(factor::VARIED_PREFIX) => Self::Input,
            _ => Self::Label,
        }
    }

    /// Whether a rule that starts with a term of this kind may have a second term.
    pub(crate) fn can_be_narrowed(self) -> bool {
        matches!(self, Self::Job | Self::Input | Self::Device | Self::Node)
    }

    /// Whether a rule that starts with a term of this kind may go on with one of that kind.
    pub(crate) fn is_narrowed_by(self, second: Self) -> bool {
        match self {
            Self::Job => second != Self::Job,
            Self::Input => matches!(second, Self::Card | Self::Gpus),
            Self::Device => matches!(second, Self::Heat | Self::Gpus),
            Self::Node => matches!(second, Self::Heat | Self::Gpus | Self::Device),
            Self::Card | Self::Gpus | Self::Heat | Self::Label => false,
        }
    }
}

/// How the marks of an axis are ordered.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    /// They are names, in no order.
    None,
    /// They are rising numbers, so a mark with those after it means "this or more".
    AtLeast,
    /// They are falling numbers, so a mark with those after it means "this or less".
    AtMost,
}

/// A factor's marks. A number has an axis for each direction, so that a threshold is always the
/// last few marks of an axis.
pub(crate) struct Axis {
    /// The name of its column.
    pub(crate) name: String,
    pub(crate) kind: Kind,
    pub(crate) order: Order,
    pub(crate) marks: Range<Mark>,
    /// Whether any run has several of its marks, as one that spans two racks has.
    pub(crate) has_shared_runs: bool,
}

impl Axis {
    /// The factor's name as the report gives it.
    pub(crate) fn factor(&self) -> &str {
        if self.kind == Kind::Heat {
            factor::TEMP_C
        } else {
            self.name.trim_start_matches(factor::VARIED_PREFIX)
        }
    }

    /// Whether its marks name single jobs, nodes or devices.
    pub(crate) fn is_identity(&self) -> bool {
        matches!(self.kind, Kind::Job | Kind::Node | Kind::Device)
    }

    /// Whether its marks are numbers. A run then has at most one of them.
    pub(crate) fn is_ordered(&self) -> bool {
        self.order != Order::None
    }
}

/// Every run's marks and result. Runs start with the numbers that they had in the [`OutcomeTable`].
pub(crate) struct Table {
    /// The axes of jobs, nodes and devices, at the indexes of their columns, and then the others.
    pub(crate) axes: Vec<Axis>,
    /// The text of each mark.
    pub(crate) labels: Vec<String>,
    /// How each run ended.
    pub(crate) results: Vec<RunResult>,
    /// The columns that were left out because failures seem to decide them.
    pub(crate) effects: BTreeSet<String>,
    /// The cards whose slot a later card has taken. They are named by their UUIDs.
    pub(crate) replaced_cards: BTreeSet<String>,
    /// The marks of all runs, one run after another, each run's in rising order.
    marks: Vec<Mark>,
    /// Where each run starts in `marks`, and last where they end.
    starts: Vec<usize>,
    /// The runs of each job, node, device and input, by its mark.
    members: OnceCell<Vec<Option<Vec<u32>>>>,
    /// The marks of users.
    users: Range<Mark>,
}

impl Table {
    pub(crate) fn new(mut outcomes: OutcomeTable) -> Self {
        let replaced_cards = cards::follow_by_uuid(&mut outcomes);
        let mut table = Self {
            axes: Vec::new(),
            labels: Vec::new(),
            results: Vec::new(),
            effects: BTreeSet::new(),
            replaced_cards,
            marks: Vec::new(),
            starts: vec![0],
            members: OnceCell::new(),
            users: 0..0,
        };
        let mut projections = Vec::new();
        for column in outcomes.columns() {
            if column.name() != factor::UUID {
                table.add_column(column, &outcomes, &mut projections);
            }
        }
        table.add_runs(&outcomes, &projections);
        table.results = outcomes.into_results();

        if let Some(users) = table.axes.iter().find(|axis| axis.name == factor::USER) {
            table.users = users.marks.clone();
        }
        table
    }

    /// Lists the runs of the marks that many rules are about.
    fn list_members(&self) -> Vec<Option<Vec<u32>>> {
        let mut members = Vec::with_capacity(self.labels.len());
        for axis in &self.axes {
            let is_listed = axis.is_identity() || axis.kind == Kind::Input;
            members.resize(axis.marks.end as usize, is_listed.then(Vec::new));
        }
        for run in self.runs() {
            for &mark in self.marks_of(run) {
                if let Some(list) = &mut members[mark as usize] {
                    list.push(run);
                }
            }
        }
        members
    }

    /// Adds a column's axes, and to `projections` those of them that runs are to have marks on.
    fn add_column<'a>(
        &mut self,
        column: &'a Column,
        outcomes: &OutcomeTable,
        projections: &mut Vec<Projection<'a>>,
    ) {
        let kind = Kind::of(column.name());
        if kind == Kind::Label && is_alias(column, outcomes) {
            return;
        }
        let numbers = measures_in(column, kind);
        let orders: &[Order] = match numbers {
            None => &[Order::None],
            // Cold does no harm.
            Some(_) if kind == Kind::Heat => &[Order::AtLeast],
            Some(_) => &[Order::AtLeast, Order::AtMost],
        };
        let numbers = numbers.unwrap_or_default();
        for &order in orders {
            let projection = Projection {
                column,
                axis: self.axes.len(),
                marks: self.add_axis(column, kind, order, &numbers),
                is_ordered: order != Order::None,
            };
            if kind == Kind::Label && projection.records_the_result(outcomes) {
                self.effects.insert(column.name().into());
            } else {
                projections.push(projection);
            }
        }
    }

    /// Returns the mark of each of the column's values. `numbers` are those values, for an order.
    fn add_axis(
        &mut self,
        column: &Column,
        kind: Kind,
        order: Order,
        numbers: &[f64],
    ) -> Vec<Mark> {
        let first_mark = self.labels.len() as Mark;
        let mut values: Vec<_> = (0..column.values().len()).collect();
        let rising = |&left: &usize, &right: &usize| numbers[left].total_cmp(&numbers[right]);
        // Ties are broken by marks, so those must not depend on the order of the rows.
        values.sort_unstable_by_key(|&value| &column.values()[value]);
        match order {
            Order::None => {}
            Order::AtLeast => values.sort_by(rising),
            Order::AtMost => values.sort_by(|left, right| rising(right, left)),
        }
        let values_a_level = match order {
            Order::None => 1,
            Order::AtLeast | Order::AtMost => values.len().div_ceil(MOST_LEVELS).max(1),
        };
        let mut marks = vec![0; values.len()];
        for level in values.chunks(values_a_level) {
            for &value in level {
                marks[value] = self.labels.len() as Mark;
            }
            self.labels.push(column.values()[level[0]].clone());
        }
        self.axes.push(Axis {
            name: column.name().into(),
            kind,
            order,
            marks: first_mark..self.labels.len() as Mark,
            has_shared_runs: false,
        });
        marks
    }

    fn add_runs(&mut self, outcomes: &OutcomeTable, projections: &[Projection<'_>]) {
        let run_of = |row: u32| outcomes.run_of_row(row as usize);
        let all_rows = outcomes.rows_by_run();
        let mut distinct = Vec::new();
        self.marks.reserve(outcomes.runs() * projections.len());
        for rows in all_rows.chunk_by(|&left, &right| run_of(left) == run_of(right)) {
            // A run that was skipped has no rows, and so no marks.
            let run = run_of(rows[0]) as usize;
            self.starts.resize(run + 1, self.marks.len());
            for projection in projections {
                let found = rows.iter().filter_map(|&row| projection.mark(row as usize));
                if projection.is_ordered || rows.len() == 1 {
                    // Of a measure, the run's most extreme card counts.
                    self.marks.extend(found.max());
                } else {
                    distinct.extend(found);
                    distinct.sort_unstable();
                    distinct.dedup();
                    self.axes[projection.axis].has_shared_runs |= distinct.len() > 1;
                    self.marks.append(&mut distinct);
                }
            }
        }
        self.starts.resize(outcomes.runs() + 1, self.marks.len());
    }

    /// Gives the first runs new numbers. `order` has their old ones, and later runs keep theirs.
    pub(crate) fn renumber(&mut self, order: &[u32]) {
        let later_runs = order.len() as u32..self.runs().end;
        let mut marks = Vec::with_capacity(self.marks.len());
        let mut starts = vec![0];
        let mut results = Vec::with_capacity(self.results.len());
        for run in order.iter().copied().chain(later_runs) {
            marks.extend_from_slice(self.marks_of(run));
            starts.push(marks.len());
            results.push(self.result(run));
        }
        self.marks = marks;
        self.starts = starts;
        self.results = results;
        self.members.take();
    }

    /// The numbers of all runs.
    pub(crate) fn runs(&self) -> Range<u32> {
        0..self.results.len() as u32
    }

    /// The runs that passed or failed, and were not cancelled.
    pub(crate) fn finished_runs(&self) -> impl Iterator<Item = u32> {
        self.runs()
            .filter(|&run| self.result(run) != RunResult::NoEvidence)
    }

    pub(crate) fn result(&self, run: u32) -> RunResult {
        self.results[run as usize]
    }

    /// Whether a run is evidence about that kind of failure: it passed, or failed in that way.
    pub(crate) fn bears_on(&self, run: u32, failure: RunResult) -> bool {
        let result = self.result(run);
        result == RunResult::Pass || result == failure
    }

    /// A run's marks, in rising order.
    pub(crate) fn marks_of(&self, run: u32) -> &[Mark] {
        &self.marks[self.starts[run as usize]..self.starts[run as usize + 1]]
    }

    /// Those of a run's marks that lie in a range, such as that of one axis.
    pub(crate) fn marks_in(&self, run: u32, range: &Range<Mark>) -> &[Mark] {
        let marks = self.marks_of(run);
        let position = |limit| marks.partition_point(|&mark| mark < limit);
        &marks[position(range.start)..position(range.end)]
    }

    /// The runs that have a mark, if it is a job's, a node's, a device's or an input's.
    pub(crate) fn runs_with(&self, mark: Mark) -> Option<&[u32]> {
        let members = self.members.get_or_init(|| self.list_members());
        members[mark as usize].as_deref()
    }

    pub(crate) fn axis_of(&self, mark: Mark) -> &Axis {
        &self.axes[self.axes.partition_point(|axis| axis.marks.end <= mark)]
    }

    /// The first axis of that kind.
    pub(crate) fn axis_of_kind(&self, kind: Kind) -> Option<&Axis> {
        self.axes.iter().find(|axis| axis.kind == kind)
    }

    pub(crate) fn label(&self, mark: Mark) -> &str {
        &self.labels[mark as usize]
    }

    /// A run's values of the factors of that kind.
    pub(crate) fn labels_of(&self, run: u32, kind: Kind) -> impl Iterator<Item = &str> {
        self.marks_of(run)
            .iter()
            .filter(move |&&mark| self.axis_of(mark).kind == kind)
            .map(|&mark| self.label(mark))
    }

    /// The marks of jobs, which are the first of all.
    pub(crate) fn jobs(&self) -> Range<Mark> {
        self.axes[OutcomeTable::JOB].marks.clone()
    }

    /// The marks of nodes.
    pub(crate) fn nodes(&self) -> Range<Mark> {
        self.axes[OutcomeTable::NODE].marks.clone()
    }

    pub(crate) fn node_named(&self, name: &str) -> Option<Mark> {
        let nodes = self.nodes();
        let names = &self.labels[nodes.start as usize..nodes.end as usize];
        let index = names
            .binary_search_by(|other| other.as_str().cmp(name))
            .ok()?;
        Some(nodes.start + index as Mark)
    }

    /// The marks of users, which are none if the table has no such column.
    pub(crate) fn users(&self) -> Range<Mark> {
        self.users.clone()
    }

    /// The marks of all but jobs, nodes and devices.
    pub(crate) fn other_marks(&self) -> Range<Mark> {
        self.devices().end..self.labels.len() as Mark
    }

    /// The marks of devices.
    pub(crate) fn devices(&self) -> Range<Mark> {
        self.axes[OutcomeTable::DEVICE].marks.clone()
    }

    /// The marks of nodes and devices.
    pub(crate) fn hardware(&self) -> Range<Mark> {
        self.jobs().end..self.devices().end
    }

    /// The marks of jobs, nodes and devices.
    pub(crate) fn identities(&self) -> Range<Mark> {
        0..self.devices().end
    }

    /// The job's name, if all runs are of one job.
    pub(crate) fn only_job(&self) -> Option<&str> {
        self.has_one_job().then(|| self.label(self.jobs().start))
    }

    pub(crate) fn has_one_job(&self) -> bool {
        self.jobs().len() == 1
    }
}
