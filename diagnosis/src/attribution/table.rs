//! Outcomes laid out for counting. A run is a list of marks, and a mark is one value of one factor.

use std::collections::BTreeSet;
use std::ops::Range;

use fleet_proto::outcome::Result as RunResult;

use super::outcome_table::{ABSENT, Column, OutcomeTable, SLOT};

/// The factor of a variable that an experiment varies is this and then its name.
pub const VARIED: &str = "env:";
/// The factor of a trial on a card that was heated first.
pub const HEATED: &str = "heated";
/// A column of numbers with more values than this is a measure, and not a label.
const MOST_LABELS: usize = 32;
const MOST_LEVELS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Job,
    /// What a job was given, or who gave it.
    Input,
    Device,
    Node,
    /// What sort of card it is.
    Card,
    Gpus,
    Heat,
    Label,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    None,
    AtLeast,
    AtMost,
}

/// A factor's marks. A number has two axes, one for each direction, so that a threshold is always a last few.
pub struct Axis {
    pub name: String,
    pub kind: Kind,
    pub order: Order,
    pub marks: Range<u32>,
}

pub struct Table {
    pub axes: Vec<Axis>,
    /// Of each mark.
    pub labels: Vec<String>,
    pub results: Vec<RunResult>,
    /// The columns that were left out because failures seem to decide them.
    pub effects: BTreeSet<String>,
    /// Each run's marks, in order, and where they start.
    marks: Vec<u32>,
    starts: Vec<usize>,
}

/// Where one column's values go on one axis.
struct Projection<'a> {
    column: &'a Column,
    marks: Vec<u32>,
    ordered: bool,
}

impl Projection<'_> {
    /// It tells nearly every failure from every pass, and changes from run to run on a node, as an error code does.
    fn records_the_result(&self, sheet: &OutcomeTable) -> bool {
        let nodes = &sheet.columns[OutcomeTable::NODE];
        let first = self.marks.iter().copied().min().unwrap_or(0);
        let mut counts = vec![[0u32; 2]; self.marks.len() + 1];
        let mut last_on_node = vec![None; nodes.values.len()];
        let mut changes = 0;
        for row in
            (0..sheet.rows()).filter(|&row| sheet.result_of_row(row) != RunResult::NoEvidence)
        {
            let level = self
                .marks
                .get(self.column.cell(row) as usize)
                .map_or(0, |mark| (mark - first) as usize + 1);
            counts[level][usize::from(sheet.result_of_row(row) != RunResult::Pass)] += 1;
            let last = last_on_node
                .get_mut(nodes.cell(row) as usize)
                .and_then(|last| last.replace(level));
            changes += usize::from(last.is_some_and(|last| last != level));
        }
        let (failures, mixed) = counts.iter().fold((0, 0), |sum, [passed, failed]| {
            (sum.0 + failed, sum.1 + passed.min(failed))
        });
        changes > nodes.values.len()
            && 4 * mixed < failures
            && ![SLOT, "driver"].contains(&&*self.column.name)
    }
}

fn kind_of(name: &str) -> Kind {
    match name {
        "job" => Kind::Job,
        "device" => Kind::Device,
        "node" => Kind::Node,
        "arch" | "memory_mib" | "model" => Kind::Card,
        "gpus" => Kind::Gpus,
        "temp_c" | HEATED => Kind::Heat,
        "user" | "account" | "input" | "dataset" | "batch" | "batch_size" | "commit" => Kind::Input,
        _ if name.starts_with(VARIED) => Kind::Input,
        _ => Kind::Label,
    }
}

/// Whether it only names nodes or cards over again, as a host name or a serial does.
fn is_alias(column: &Column, sheet: &OutcomeTable) -> bool {
    let nodes = &sheet.columns[OutcomeTable::NODE];
    let mut node_of = vec![ABSENT; column.values.len()];
    let on_one_node = |row| {
        node_of
            .get_mut(column.cell(row) as usize)
            .is_none_or(|node| {
                [ABSENT, nodes.cell(row)].contains(&std::mem::replace(node, nodes.cell(row)))
            })
    };
    column.name != "driver"
        && column.values.len() >= nodes.values.len().max(3)
        && (0..sheet.rows()).all(on_one_node)
}

impl Table {
    pub fn new(mut sheet: OutcomeTable) -> Self {
        sheet.follow_cards_by_uuid();
        let mut table = Self {
            axes: Vec::new(),
            labels: Vec::new(),
            results: Vec::new(),
            effects: BTreeSet::new(),
            marks: Vec::new(),
            starts: vec![0],
        };
        let mut projections = Vec::new();
        for column in sheet.columns.iter().filter(|column| column.name != "uuid") {
            let kind = kind_of(&column.name);
            let numbers: Option<Vec<f64>> =
                column.values.iter().map(|text| text.parse().ok()).collect();
            let is_measure = matches!(&*column.name, "memory_mib" | "temp_c" | "gpus")
                || (matches!(kind, Kind::Label | Kind::Input) && column.values.len() > MOST_LABELS);
            let orders: &[Order] = match numbers.as_ref().filter(|_| is_measure) {
                _ if kind == Kind::Label && is_alias(column, &sheet) => &[],
                Some(_) if kind == Kind::Heat => &[Order::AtLeast],
                Some(_) => &[Order::AtLeast, Order::AtMost],
                None => &[Order::None],
            };
            for &order in orders {
                let marks = table.add_axis(column, kind, order, numbers.as_deref().unwrap_or(&[]));
                let projection = Projection {
                    column,
                    marks,
                    ordered: order != Order::None,
                };
                if kind == Kind::Label && projection.records_the_result(&sheet) {
                    table.effects.insert(column.name.clone());
                } else {
                    projections.push(projection);
                }
            }
        }
        table.add_runs(&sheet, &projections);
        table.results = sheet.results;
        table
    }

    /// Returns the mark of each of the column's values.
    fn add_axis(&mut self, column: &Column, kind: Kind, order: Order, numbers: &[f64]) -> Vec<u32> {
        let first = self.labels.len() as u32;
        let mut values = (0..column.values.len()).collect::<Vec<_>>();
        match order {
            Order::None => {}
            Order::AtLeast => {
                values.sort_by(|&left, &right| numbers[left].total_cmp(&numbers[right]))
            }
            Order::AtMost => {
                values.sort_by(|&left, &right| numbers[right].total_cmp(&numbers[left]))
            }
        }
        let mut marks = vec![0; values.len()];
        let in_a_level = if order == Order::None {
            1
        } else {
            values.len().div_ceil(MOST_LEVELS).max(1)
        };
        for level in values.chunks(in_a_level) {
            level
                .iter()
                .for_each(|&value| marks[value] = self.labels.len() as u32);
            self.labels.push(column.values[level[0]].clone());
        }
        self.axes.push(Axis {
            name: column.name.clone(),
            kind,
            order,
            marks: first..self.labels.len() as u32,
        });
        marks
    }

    fn add_runs(&mut self, sheet: &OutcomeTable, projections: &[Projection<'_>]) {
        let rows = sheet.rows_by_run();
        let mut own = Vec::new();
        self.marks.reserve(sheet.results.len() * projections.len());
        for rows in rows.chunk_by(|&left, &right| {
            sheet.run_of_row[left as usize] == sheet.run_of_row[right as usize]
        }) {
            self.starts.resize(
                sheet.run_of_row[rows[0] as usize] as usize + 1,
                self.marks.len(),
            );
            for Projection {
                column,
                marks,
                ordered,
            } in projections
            {
                let found = rows
                    .iter()
                    .filter_map(|&row| marks.get(column.cell(row as usize) as usize).copied());
                if *ordered || rows.len() == 1 {
                    self.marks.extend(found.max());
                } else {
                    own.extend(found);
                    own.sort_unstable();
                    own.dedup();
                    self.marks.append(&mut own);
                }
            }
        }
        self.starts
            .resize(sheet.results.len() + 1, self.marks.len());
    }

    pub fn runs(&self) -> Range<u32> {
        0..self.results.len() as u32
    }

    pub fn marks_of(&self, run: u32) -> &[u32] {
        &self.marks[self.starts[run as usize]..self.starts[run as usize + 1]]
    }

    pub fn axis_of(&self, mark: u32) -> &Axis {
        &self.axes[self.axes.partition_point(|axis| axis.marks.end <= mark)]
    }

    pub fn label(&self, mark: u32) -> &str {
        &self.labels[mark as usize]
    }

    /// Jobs, nodes and devices have the first marks.
    pub fn identities(&self) -> Range<u32> {
        0..self.axes[OutcomeTable::DEVICE].marks.end
    }

    pub fn labels_of(&self, run: u32, kind: Kind) -> impl Iterator<Item = &str> {
        self.marks_of(run)
            .iter()
            .filter(move |&&mark| self.axis_of(mark).kind == kind)
            .map(|&mark| self.label(mark))
    }

    pub fn has_one_job(&self) -> bool {
        self.axes[OutcomeTable::JOB].marks.len() == 1
    }
}

impl Axis {
    /// As the report calls it.
    pub fn factor(&self) -> &str {
        if self.kind == Kind::Heat {
            "temp_c"
        } else {
            self.name.trim_start_matches(VARIED)
        }
    }

    pub fn is_identity(&self) -> bool {
        matches!(self.kind, Kind::Job | Kind::Node | Kind::Device)
    }
}
