//! Job outcomes stored by column, which is how millions of them fit in memory.
//!
//! There is a row for each card of each run, and each distinct text of a column is kept once.
//! `outcomes` fills a table from files, the coordinator fills one from its store, and `diagnosis`
//! reads it.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::outcome::{Card, Ending, Result as RunResult};
use crate::{Log, Outcome};

/// What [`Column::cell`] gives for a row that has no value.
pub const ABSENT: u32 = u32::MAX;

/// All that a table says of why a run failed. `diagnosis` tells the kind of failure from it.
pub enum FailureSign {
    /// The run's error message, read as a log.
    Message(Box<Log>),
    /// The run's exit status, as a shell gives it.
    ExitStatus(i32),
}

/// When a run took place, and what else is known of it as a whole. The fields are an
/// [`Outcome`]'s, and each is 0 where it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RunDetails {
    /// When it started.
    pub start_unix_ms: u64,
    /// When it ended.
    pub end_unix_ms: u64,
    /// How long it ran, which may be known where its start and end are not.
    pub length_ms: u64,
    /// What the scheduler says ended it.
    pub ending: Ending,
    /// What the tasks of one array share, and the attempts of one requeued job.
    pub submission: u64,
}

/// One column of an [`OutcomeTable`].
#[derive(Default)]
pub struct Column {
    name: String,
    values: Vec<String>,
    /// The index in `values` of each row's text, up to the last row that was set.
    cells: Vec<u32>,
    /// The index in `values` of each text.
    index: HashMap<String, u32>,
}

impl Column {
    /// Makes a column with no values.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// The column's heading, such as `driver`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The distinct texts of the column, in the order in which they first appeared.
    pub fn values(&self) -> &[String] {
        &self.values
    }

    /// The index in [`Self::values`] of the row's text, or [`ABSENT`].
    #[inline]
    pub fn cell(&self, row: usize) -> u32 {
        self.cells.get(row).copied().unwrap_or(ABSENT)
    }

    /// The row's text, which is empty if it has none.
    #[inline]
    pub fn text(&self, row: usize) -> &str {
        self.values
            .get(self.cell(row) as usize)
            .map_or("", String::as_str)
    }

    /// Sets a row's text, and drops any later rows. An empty text leaves the cell absent.
    #[inline]
    pub fn set(&mut self, row: usize, text: &str) {
        let value = self.intern(text);
        self.cells.resize(row, ABSENT);
        self.cells.push(value);
    }

    /// Makes a column whose text in each row follows from this column's text there.
    pub fn derive<'a>(&'a self, name: &str, text_for: impl Fn(&'a str) -> &'a str) -> Self {
        let mut derived = Self::new(name);
        let new_values: Vec<u32> = self
            .values
            .iter()
            .map(|text| derived.intern(text_for(text)))
            .collect();
        let new_value = |&old: &u32| new_values.get(old as usize).copied().unwrap_or(ABSENT);
        derived.cells = self.cells.iter().map(new_value).collect();
        derived
    }

    /// The index of a text in `values`, to which it is added if it is new.
    #[inline]
    fn intern(&mut self, text: &str) -> u32 {
        if let Some(&value) = self.index.get(text) {
            return value;
        }
        if text.is_empty() {
            return ABSENT;
        }
        let value = self.values.len() as u32;
        self.values.push(text.into());
        self.index.insert(text.into(), value);
        value
    }
}

/// The outcomes of many runs. Runs are numbered from 0, in the order in which they were added.
pub struct OutcomeTable {
    /// The four fixed columns, and then one for each factor.
    columns: Vec<Column>,
    run_of_row: Vec<u32>,
    /// How each run ended.
    results: Vec<RunResult>,
    /// The error message of each failed run that has one.
    errors: BTreeMap<u32, String>,
    /// For each run.
    details: Vec<RunDetails>,
    /// The node that went down under each run for which the scheduler names one.
    failed_nodes: BTreeMap<u32, String>,
}

impl Default for OutcomeTable {
    fn default() -> Self {
        Self {
            columns: ["job", "node", "device", "uuid"].map(Column::new).into(),
            run_of_row: Vec::new(),
            results: Vec::new(),
            errors: BTreeMap::new(),
            details: Vec::new(),
            failed_nodes: BTreeMap::new(),
        }
    }
}

impl OutcomeTable {
    /// The index of the column of job names.
    pub const JOB: usize = 0;
    /// The index of the column of node names.
    pub const NODE: usize = 1;
    /// The index of the column of device ids, each written as `NODE/gpuN`.
    pub const DEVICE: usize = 2;
    /// The index of the column of the cards' UUIDs.
    pub const UUID: usize = 3;
    const FIRST_FACTOR: usize = 4;

    /// The index of the column with that name, which is added if there is none.
    pub fn column(&mut self, name: &str) -> usize {
        if let Some(index) = self.columns.iter().position(|column| column.name == name) {
            return index;
        }
        self.columns.push(Column::new(name));
        self.columns.len() - 1
    }

    /// All columns, the four fixed ones first.
    #[inline]
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Adds a whole column, in place of any that has its name.
    pub fn put_column(&mut self, column: Column) {
        let index = self.column(&column.name);
        self.columns[index] = column;
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.run_of_row.len()
    }

    /// The number of runs.
    pub fn runs(&self) -> usize {
        self.results.len()
    }

    /// The run that a row belongs to.
    #[inline]
    pub fn run_of_row(&self, row: usize) -> u32 {
        self.run_of_row[row]
    }

    /// How the run that a row belongs to ended.
    #[inline]
    pub fn result_of_row(&self, row: usize) -> RunResult {
        self.results[self.run_of_row[row] as usize]
    }

    /// The details of each run.
    pub fn details(&self) -> &[RunDetails] {
        &self.details
    }

    /// The details of one run, to be filled in.
    #[inline]
    pub fn details_mut(&mut self, run: u32) -> &mut RunDetails {
        &mut self.details[run as usize]
    }

    /// Each run for which the scheduler names the node that went down, with that node.
    pub fn failed_nodes(&self) -> &BTreeMap<u32, String> {
        &self.failed_nodes
    }

    /// Names the node that went down under a run. An empty name says nothing.
    pub fn set_failed_node(&mut self, run: u32, node: &str) {
        if !node.is_empty() {
            self.failed_nodes.insert(run, node.into());
        }
    }

    /// Keeps only how each run ended.
    pub fn into_results(self) -> Vec<RunResult> {
        self.results
    }

    /// Adds a run with no rows, and returns its number.
    #[inline]
    pub fn add_run(&mut self) -> u32 {
        self.results.push(RunResult::NoEvidence);
        self.details.push(RunDetails::default());
        self.results.len() as u32 - 1
    }

    /// Adds an empty row to a run. Where its rows disagree, the most specific result holds.
    #[inline]
    pub fn add_row(&mut self, run: u32, result: RunResult, error: &str) {
        self.run_of_row.push(run);
        if result > self.results[run as usize] {
            self.results[run as usize] = result;
            if result > RunResult::Pass && !error.is_empty() {
                self.errors.insert(run, error.into());
            }
        }
    }

    /// Fills a cell of the newest row.
    #[inline]
    pub fn set(&mut self, column: usize, text: &str) {
        let newest = self.rows().saturating_sub(1);
        self.columns[column].set(newest, text);
    }

    /// Fills a whole column with a number for each run.
    pub fn fill(&mut self, name: &str, number_of_run: impl Fn(u32) -> Option<u32>) {
        let index = self.column(name);
        // Neighbouring rows mostly have the same number, which is then formatted only once.
        let mut last_number = None;
        let mut text = String::new();
        for (row, &run) in self.run_of_row.iter().enumerate() {
            let number = number_of_run(run);
            if number != last_number {
                last_number = number;
                text = number.map(|number| number.to_string()).unwrap_or_default();
            }
            self.columns[index].set(row, &text);
        }
    }

    /// Adds one run, with a row for each of its cards.
    pub fn add(&mut self, outcome: &Outcome) {
        let run = self.add_run();
        self.details[run as usize] = RunDetails {
            start_unix_ms: outcome.start_unix_ms,
            end_unix_ms: outcome.unix_ms,
            length_ms: match outcome.start_unix_ms {
                0 => outcome.length_ms,
                _ if outcome.length_ms > 0 => outcome.length_ms,
                start => outcome.unix_ms.saturating_sub(start),
            },
            ending: outcome.ending(),
            submission: outcome.submission,
        };
        self.set_failed_node(run, &outcome.failed_node);
        for card in &outcome.cards {
            self.add_row(run, outcome.result(), &outcome.error);
            self.set(Self::JOB, &outcome.job);
            self.set(Self::NODE, &card.node);
            self.set(Self::DEVICE, &card.device);
            self.set(Self::UUID, &card.uuid);
            for (name, text) in &card.factors {
                let column = self.column(name);
                self.set(column, text);
            }
        }
    }

    /// The rows in the order of their runs.
    pub fn rows_by_run(&self) -> Vec<u32> {
        let mut rows: Vec<_> = (0..self.rows() as u32).collect();
        rows.sort_by_key(|&row| self.run_of_row[row as usize]);
        rows
    }

    /// Each run that has rows, with its number.
    pub fn outcomes(&self) -> impl Iterator<Item = (u32, Outcome)> {
        let rows = self.rows_by_run().into_iter();
        let mut rows = rows.map(|row| row as usize).peekable();
        std::iter::from_fn(move || {
            let first_row = *rows.peek()?;
            let run = self.run_of_row[first_row];
            let mut cards = Vec::new();
            while let Some(row) = rows.next_if(|&row| self.run_of_row[row] == run) {
                cards.push(self.card(row));
            }
            let details = self.details[run as usize];
            let outcome = Outcome {
                job: self.columns[Self::JOB].text(first_row).into(),
                result: self.results[run as usize].into(),
                error: self.errors.get(&run).cloned().unwrap_or_default(),
                cards,
                unix_ms: details.end_unix_ms,
                start_unix_ms: details.start_unix_ms,
                length_ms: details.length_ms,
                ending: details.ending.into(),
                failed_node: self.failed_nodes.get(&run).cloned().unwrap_or_default(),
                submission: details.submission,
                ..Outcome::default()
            };
            Some((run, outcome))
        })
    }

    fn card(&self, row: usize) -> Card {
        let factors = self.columns[Self::FIRST_FACTOR..]
            .iter()
            .filter(|column| column.cell(row) != ABSENT)
            .map(|column| (column.name.clone(), column.text(row).into()))
            .collect();
        Card {
            node: self.columns[Self::NODE].text(row).into(),
            device: self.columns[Self::DEVICE].text(row).into(),
            uuid: self.columns[Self::UUID].text(row).into(),
            factors,
        }
    }
}

impl Outcome {
    /// What the id of an imported run starts with, if it was stored without its times.
    pub const UNTIMED_ID_PREFIX: &str = "table/";

    /// Forgets the factors with these names, and the times that `start`, `end` and `elapsed` name.
    pub fn leave_out(&mut self, names: &[String]) {
        for card in &mut self.cards {
            card.factors.retain(|name, _| !names.contains(name));
        }
        for name in names {
            match name.as_str() {
                "start" => self.start_unix_ms = 0,
                "end" => self.unix_ms = 0,
                "elapsed" => {}
                _ => continue,
            }
            // With the length, either time would give the other.
            self.length_ms = 0;
        }
    }
}
