//! Fills the table with the runs of each file: a row for each of their nodes and cards.

use std::borrow::Cow;
use std::fmt::Write;

use anyhow::{Result, ensure};
use fleet_proto::outcome::{Ending, Result as RunResult};
use fleet_proto::outcome_table::OutcomeTable;
use fleet_proto::text;
use foldhash::HashSet;

use crate::cells::cards::{self, Card};
use crate::cells::states::State;
use crate::cells::{self, nodes};
use crate::columns::Role;
use crate::failures::Classifier;
use crate::identity::{self, Origin};
use crate::layout::MODEL;
use crate::records::{File, Record};
use crate::remarks::Remarks;
use crate::sheet::MAX_ROWS;
use crate::skips::{Reason, Skips};

const MAX_COLUMNS: usize = 64;
/// How much of an error message is kept.
const ERROR_CHARS: usize = 2000;
/// How much of a job's name or of a factor's value is kept.
const VALUE_CHARS: usize = 1000;
/// The factors that must be numbers.
const MEASURES: [&str; 2] = ["memory_mib", "temp_c"];
/// The factor that holds each run's number of GPUs.
pub(crate) const GPUS: &str = "gpus";

/// How many GPUs a run had.
#[derive(Default)]
pub(crate) struct RunSize {
    /// The cards that its rows name.
    pub(crate) counted: u32,
    /// What the file itself says, which is trusted over the count.
    pub(crate) stated: Option<u32>,
}

impl RunSize {
    pub(crate) fn gpus(&self) -> Option<u32> {
        self.stated.or((self.counted > 0).then_some(self.counted))
    }
}

/// The runs of all files so far.
#[derive(Default)]
pub(crate) struct Runs {
    pub(crate) table: OutcomeTable,
    /// For each run.
    pub(crate) sizes: Vec<RunSize>,
    /// For each run.
    pub(crate) origins: Vec<Origin>,
    /// What tells apart each of Slurm's records so far. Dumps of periods that overlap share some.
    slurm_records: HashSet<Box<str>>,
    /// Counts the files.
    files: u32,
}

/// How many of a file's rows went into the table.
#[derive(Default)]
pub(crate) struct Added {
    pub(crate) rows: u64,
    pub(crate) failed: u64,
}

/// Adds the records of one file to the runs.
pub(crate) struct Filler<'a, 'b> {
    pub(crate) file: File<'a>,
    pub(crate) runs: &'a mut Runs,
    pub(crate) classifier: &'a mut Classifier<'b>,
    pub(crate) skips: &'a mut Skips,
    pub(crate) remarks: &'a mut Remarks,
}

/// What the table's rows for one record have in common.
struct Line<'a> {
    run: u32,
    result: RunResult,
    error: String,
    /// The job and each factor, with its column in the table.
    values: Vec<(usize, Cow<'a, str>)>,
}

impl<'a> Filler<'a, '_> {
    pub(crate) fn fill(mut self, records: &[Record]) -> Result<Added> {
        self.runs.files += 1;
        let scope = identity::scope(records, self.runs.files);
        let factor_columns = self.factor_columns()?;
        let mut added = Added::default();
        let mut run_of_first = vec![None; records.len()];
        for (record, membership) in records.iter().zip(self.file.memberships(records)) {
            let Some(nodes) = self.nodes_if_new(record) else {
                continue;
            };
            let run = *run_of_first[membership.first]
                .get_or_insert_with(|| self.add_run(record.row, membership.has_siblings, scope));
            let (result, error) = self.result(record);
            let line = Line {
                run,
                result,
                error,
                values: self.values(record.row, &factor_columns),
            };
            self.add_rows(&line, record.row, &nodes)?;
            self.add_details(run, record);
            added.rows += 1;
            added.failed += u64::from(record.state.result() > RunResult::Pass);
        }
        Ok(added)
    }

    /// The table's column for each factor of the file.
    fn factor_columns(&mut self) -> Result<Vec<usize>> {
        let mut columns = Vec::new();
        for (_, name) in &self.file.layout.factors {
            let column = self.runs.table.column(name);
            ensure!(
                column < MAX_COLUMNS,
                "it has more than {MAX_COLUMNS} columns; leave some out with --ignore"
            );
            columns.push(column);
        }
        Ok(columns)
    }

    /// A record's nodes. `None` if it is skipped, because they cannot be read or it is a repeat.
    fn nodes_if_new(&mut self, record: &Record) -> Option<Vec<Cow<'a, str>>> {
        let file = self.file;
        let line = file.sheet.line(record.row);
        let cell = file.cell(record.row, Role::Node);
        let Some(nodes) = file.layout.node_style.read(cell) else {
            self.skips.add(Reason::OddNode, line, cell);
            if record.state == State::Passed {
                self.skips.note_pass();
            }
            return None;
        };
        let id = file.run_id(record.row);
        if file.layout.has_slurm_records && !id.is_empty() {
            let job = file.cell(record.row, Role::Job);
            let attempt = file.cell(record.row, Role::Attempt);
            let task = file.array_task(record.row);
            let times = record.times;
            let key = format!(
                "{id}\n{task}\n{job}\n{cell}\n{attempt}\n{} {} {}",
                record.state as u8, times.start_ms, times.length_ms
            );
            if !self.runs.slurm_records.insert(key.into()) {
                self.skips.add(Reason::Repeated, line, "");
                return None;
            }
        }
        Some(nodes)
    }

    fn add_run(&mut self, row: usize, has_siblings: bool, scope: u32) -> u32 {
        let run = self.runs.table.add_run();
        self.runs.table.details_mut(run).submission = self.file.submission(row, has_siblings);
        self.runs.sizes.push(RunSize::default());
        let origin = Origin::of(self.file, row, scope);
        self.runs.origins.push(origin);
        run
    }

    /// A record's result, and its error message if it failed.
    fn result(&mut self, record: &Record) -> (RunResult, String) {
        let cell = |role| self.file.cell(record.row, role);
        let stated = record.state.result();
        if stated != RunResult::Fail {
            return (stated, String::new());
        }
        let error = text::shorten(cell(Role::Error), ERROR_CHARS);
        // What a job says as its node goes down is only a consequence.
        if record.state == State::NodeFailed {
            return (stated, error);
        }
        let status = cells::status(cell(Role::Outcome)).or(cells::status(cell(Role::Exit)));
        (self.classifier.kind_of_failure(&error, status), error)
    }

    /// Adds what a record says of its run as a whole, once its rows are in.
    fn add_details(&mut self, run: u32, record: &Record) {
        let times = record.times;
        let newest_row = self.runs.table.rows() - 1;
        let result = self.runs.table.result_of_row(newest_row);
        let details = self.runs.table.details_mut(run);
        if times.start_ms > 0 && !(1..times.start_ms).contains(&details.start_unix_ms) {
            details.start_unix_ms = times.start_ms;
        }
        details.end_unix_ms = details.end_unix_ms.max(times.end_ms);
        details.length_ms = details.length_ms.max(times.length_ms);
        if details.start_unix_ms > 0 {
            let span_ms = details.end_unix_ms.saturating_sub(details.start_unix_ms);
            details.length_ms = details.length_ms.max(span_ms);
        }
        if details.ending != Ending::NodeFail && record.state.ending() != Ending::Unspecified {
            details.ending = record.state.ending();
        }
        // If one rank ran out of memory and the others out of time, the first is what happened.
        details.ending = match (details.ending, result) {
            (Ending::NodeFail, RunResult::Fail) | (Ending::Timeout, RunResult::NoEvidence) => {
                details.ending
            }
            _ => Ending::Unspecified,
        };

        let failed_node = cells::known(self.file.cell(record.row, Role::FailedNode));
        if record.state == State::NodeFailed && !nodes::is_none(failed_node) {
            let names = self.file.layout.node_style.read(failed_node);
            if let Some([name]) = names.as_deref() {
                self.runs.table.set_failed_node(run, name);
            }
        }
        let stated = self.stated_gpus(record.row);
        let has_count_cell = !cells::known(self.file.cell(record.row, Role::Gpus)).is_empty();
        if stated.is_none() && has_count_cell {
            self.lose_cell(record.row, Role::Gpus);
        }
        let size = &mut self.runs.sizes[run as usize];
        size.stated = size.stated.max(stated);
    }

    fn stated_gpus(&self, row: usize) -> Option<u32> {
        let file = self.file;
        let with_model = || cards::model_and_count(file.sheet.cell(row, file.layout.model?)).1;
        cards::count_in_resources(file.cell(row, Role::Resources))
            .or_else(|| cards::count(file.cell(row, Role::Gpus)))
            .or_else(with_model)
    }

    /// A row's job and factors, each with its column in the table.
    fn values(&mut self, row: usize, factor_columns: &[usize]) -> Vec<(usize, Cow<'a, str>)> {
        let File { sheet, layout } = self.file;
        let mut values = Vec::with_capacity(factor_columns.len() + 2);
        values.push((OutcomeTable::JOB, bounded(self.file.cell(row, Role::Job))));
        for ((source, name), &column) in layout.factors.iter().zip(factor_columns) {
            match factor_value(name, sheet.cell(row, *source)) {
                Some(value) => values.push((column, value)),
                None => self.remarks.lose_cell(row, *source),
            }
        }
        if let Some(source) = layout.model {
            let (model, _) = cards::model_and_count(cells::known(sheet.cell(row, source)));
            values.push((self.runs.table.column(MODEL), bounded(model)));
        }
        values
    }

    /// The cards that a row names, with their UUIDs where it is plain whose those are.
    fn cards(&mut self, row: usize, nodes: &[Cow<'_, str>]) -> Vec<Card<'a>> {
        let layout = self.file.layout;
        let mut cell = cells::known(self.file.cell(row, Role::Gpu));
        if layout.cards_have_decimals {
            cell = cells::whole(cell);
        }
        let mut cards = cards::read(cell, nodes).unwrap_or_else(|| {
            self.lose_cell(row, Role::Gpu);
            Vec::new()
        });
        let cell = cells::known_id(self.file.cell(row, Role::Uuid));
        // A stray word would pass for a new card in the slot, and make the old one's fault history.
        let is_stray = layout.uuids_have_prefix && !cards::items(cell).all(cards::is_uuid);
        if cells::is_complaint(cell) || is_stray {
            self.lose_cell(row, Role::Uuid);
        } else if !cell.is_empty() {
            let uuids: Vec<_> = cards::items(cell).collect();
            if cards.is_empty() {
                cards.resize(uuids.len(), Card::default());
            }
            if cards.len() != uuids.len() {
                self.lose_cell(row, Role::Uuid);
                return cards;
            }
            for (card, uuid) in cards.iter_mut().zip(uuids) {
                if card.uuid.is_empty() {
                    card.uuid = uuid;
                }
            }
        }
        if nodes.len() > 1 {
            // A UUID is of one card, and the row does not say on which of its nodes that is.
            for card in cards.iter_mut().filter(|card| card.node.is_none()) {
                card.uuid = "";
            }
            cards.retain(|card| !card.index.is_empty() || !card.uuid.is_empty());
        }
        cards
    }

    fn lose_cell(&mut self, row: usize, role: Role) {
        if let Some(column) = self.file.layout.column(role) {
            self.remarks.lose_cell(row, column);
        }
    }

    /// Adds a row for each card on each node, or one for the node if none of its cards is named.
    fn add_rows(&mut self, line: &Line<'_>, row: usize, nodes: &[Cow<'_, str>]) -> Result<()> {
        let cards = self.cards(row, nodes);
        let mut device_id = String::new();
        for (position, node) in nodes.iter().enumerate() {
            let is_here = |card: &&Card<'_>| card.node.is_none_or(|node| node == position);
            let mut cards_here = 0;
            for card in cards.iter().filter(is_here) {
                device_id.clear();
                if !card.index.is_empty() {
                    // Writing to a String cannot fail.
                    write!(device_id, "{node}/gpu{}", card.index).ok();
                }
                self.add_row(line, node)?;
                self.runs.table.set(OutcomeTable::DEVICE, &device_id);
                if !card.uuid.is_empty() {
                    self.runs.table.set(OutcomeTable::UUID, &bounded(card.uuid));
                }
                cards_here += 1;
            }
            if cards_here == 0 {
                self.add_row(line, node)?;
            }
            self.runs.sizes[line.run as usize].counted += cards_here;
        }
        Ok(())
    }

    fn add_row(&mut self, line: &Line<'_>, node: &str) -> Result<()> {
        let table = &mut self.runs.table;
        ensure!(
            table.rows() < MAX_ROWS,
            "its nodes and cards make over {MAX_ROWS} rows; take a shorter period"
        );
        table.add_row(line.run, line.result, &line.error);
        table.set(OutcomeTable::NODE, node);
        for (column, value) in &line.values {
            table.set(*column, value);
        }
        Ok(())
    }
}

/// What a cell gives its factor. `None` if it holds something that cannot be a value.
fn factor_value<'a>(name: &str, cell: &'a str) -> Option<Cow<'a, str>> {
    if MEASURES.contains(&name) {
        let is_failed_reading = cell.eq_ignore_ascii_case("nan");
        return cells::measure(cells::known(cell)).filter(|_| !is_failed_reading);
    }
    (!cells::is_complaint(cell)).then(|| bounded(cells::known(cell)))
}

fn bounded(value: &str) -> Cow<'_, str> {
    if value.len() <= VALUE_CHARS {
        return value.into();
    }
    text::shorten(value, VALUE_CHARS).into()
}
