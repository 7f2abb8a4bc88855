//! Gathers the rows of files into runs.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use fleet_logs::Signatures;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::outcome_table::{FailureSign, OutcomeTable};
use fleet_proto::{hostlist, text};
use foldhash::HashMap;

use crate::columns::{Columns, Role};
use crate::{Classify, cells};

/// The table has a row for each card, or for each node of a hostlist.
const MAX_ROWS: usize = 20_000_000;
const MAX_COLUMNS: usize = 64;
/// How much of an error message is kept.
const ERROR_CHARS: usize = 2000;
/// How much of a bad cell a message quotes.
const QUOTED_CHARS: usize = 60;
/// The factors that must be numbers.
const MEASURES: [&str; 2] = ["memory_mib", "temp_c"];
/// The factor that holds each run's number of GPUs.
const GPUS: &str = "gpus";

/// A column of the current file that failures may follow.
struct Factor {
    /// Its position in the file's rows.
    cell: usize,
    /// Its position in the table.
    column: usize,
    is_measure: bool,
}

/// How many GPUs a run had.
#[derive(Default)]
struct RunSize {
    /// The cards that its rows name.
    counted: u32,
    /// What the file itself says, which is trusted over the count.
    stated: Option<u32>,
}

impl RunSize {
    fn gpus(&self) -> Option<u32> {
        self.stated.or((self.counted > 0).then_some(self.counted))
    }
}

/// What the cards of one line of a file have in common.
struct Line<'a> {
    cells: &'a [&'a str],
    job: &'a str,
    run: u32,
    result: RunResult,
    error: &'a str,
}

/// The table that is being filled, and the state of the file that is being read.
pub(crate) struct Rows<'a> {
    signatures: &'a Signatures,
    classify: Classify,
    ignored: &'a [String],
    table: OutcomeTable,
    /// Counts the files.
    file: u32,
    columns: Columns,
    factors: Vec<Factor>,
    /// The number of each run that has a name, by its file and its name with its job. The file is
    /// part of the key, since two files may both count their runs from 1.
    named_runs: HashMap<(u32, Box<str>), u32>,
    /// For each run.
    sizes: Vec<RunSize>,
    /// The result for each error message so far, since the same few recur.
    classified: HashMap<String, RunResult>,
    /// Reused, so that a row allocates nothing for its device's id.
    device_id: String,
}

impl<'a> Rows<'a> {
    pub(crate) fn new(
        signatures: &'a Signatures,
        ignored: &'a [String],
        classify: Classify,
    ) -> Self {
        Self {
            signatures,
            classify,
            ignored,
            table: OutcomeTable::default(),
            file: 0,
            columns: Columns::default(),
            factors: Vec::new(),
            named_runs: HashMap::default(),
            sizes: Vec::new(),
            classified: HashMap::default(),
            device_id: String::new(),
        }
    }

    /// Starts another file, whose runs are apart from all before even if they have the same names.
    pub(crate) fn next_file(&mut self) {
        self.file += 1;
    }

    /// Sets the columns of the rows that follow.
    pub(crate) fn header(&mut self, columns: Columns) -> Result<()> {
        if let Some(name) = columns.duplicate() {
            bail!("two columns are called {name}: rename one");
        }
        self.factors.clear();
        for (cell, name) in columns.factors() {
            if self.is_ignored(name) {
                continue;
            }
            let column = self.table.column(name);
            ensure!(
                column < MAX_COLUMNS,
                "it has more than {MAX_COLUMNS} columns; leave some out with --ignore"
            );
            self.factors.push(Factor {
                cell,
                column,
                is_measure: MEASURES.contains(&name),
            });
        }
        self.columns = columns;
        Ok(())
    }

    /// Adds one line of a file, whose cells may have blanks around them.
    pub(crate) fn untrimmed_row(&mut self, cells: &[String]) -> Result<()> {
        let cells: Vec<_> = cells.iter().map(|cell| cell.trim()).collect();
        self.row(&cells)
    }

    /// Adds one line of a file. It gives a row of the table for each of its nodes and cards.
    pub(crate) fn row(&mut self, cells: &[&str]) -> Result<()> {
        let Some(stated) = self.stated_result(cells)? else {
            return Ok(());
        };
        let job = self.columns.cell(Role::Job, cells);
        let nodes = self.columns.cell(Role::Node, cells);
        ensure!(
            !job.is_empty() && !nodes.is_empty(),
            "its job or its node is empty"
        );
        let mut result = stated;
        let mut error = String::new();
        if stated == RunResult::Fail {
            error = text::shorten(self.columns.cell(Role::Error, cells), ERROR_CHARS);
            result = self.kind_of_failure(cells, &error);
        }
        let run = self.run_of(cells, result);
        self.sizes[run as usize].stated = self.stated_gpus(cells);

        let line = Line {
            cells,
            job,
            run,
            result,
            error: &error,
        };
        let is_hostlist = nodes.contains([',', '[']);
        if !is_hostlist {
            return self.add_node(&line, nodes);
        }
        for node in hostlist::expand(nodes)? {
            self.add_node(&line, &node)?;
        }
        Ok(())
    }

    /// Each run's name with its job, by its number. A run with no name is left out.
    pub(crate) fn run_names(&self) -> HashMap<u32, Box<str>> {
        self.named_runs
            .iter()
            .map(|((_, name), &run)| (run, name.clone()))
            .collect()
    }

    /// The table, with each run's number of GPUs, which is known only once all rows are in.
    pub(crate) fn finished_table(&mut self) -> &mut OutcomeTable {
        if !self.is_ignored(GPUS) {
            let gpus_of = |run: u32| self.sizes.get(run as usize)?.gpus();
            self.table.fill(GPUS, gpus_of);
        }
        &mut self.table
    }

    fn is_ignored(&self, column: &str) -> bool {
        self.ignored.iter().any(|name| name == column)
    }

    /// How the line says that its run ended, or `None` for a line that is no run.
    fn stated_result(&self, cells: &[&str]) -> Result<Option<RunResult>> {
        let columns = &self.columns;
        if cells.iter().all(|cell| cell.is_empty()) {
            return Ok(None);
        }
        if columns.is_sacct {
            let is_step_of_a_job = columns.cell(Role::Run, cells).contains('.');
            let never_started = columns.cell(Role::Node, cells).starts_with("None");
            if is_step_of_a_job || never_started {
                return Ok(None);
            }
        }
        let outcome = columns.cell(Role::Outcome, cells);
        let result = cells::result(outcome);
        if result.is_none() && columns.is_repeated_in(cells) {
            return Ok(None);
        }
        let width = columns.names.len();
        ensure!(
            cells.iter().skip(width).all(|cell| cell.is_empty()),
            "it has {} cells, and the header {width}. Quote a value that holds the separator",
            cells.len()
        );
        ensure!(
            result.is_some(),
            "{:?} is no outcome. Write pass, fail, one of Slurm's states, or an exit code",
            text::shorten(outcome, QUOTED_CHARS)
        );
        Ok(result)
    }

    /// Asks what kind of failure the error message shows, or without one, the exit status.
    fn kind_of_failure(&mut self, cells: &[&str], error: &str) -> RunResult {
        if !error.is_empty() {
            return self.classify_message(error);
        }
        let status_in = |role| cells::status(self.columns.cell(role, cells));
        match status_in(Role::Outcome).or_else(|| status_in(Role::Exit)) {
            None | Some(0) => RunResult::Fail,
            Some(status) => (self.classify)(FailureSign::ExitStatus(status)),
        }
    }

    fn classify_message(&mut self, error: &str) -> RunResult {
        if let Some(&result) = self.classified.get(error) {
            return result;
        }
        let log = fleet_logs::read("", error.as_bytes(), self.signatures);
        let result = (self.classify)(FailureSign::Message(Box::new(log)));
        self.classified.insert(error.into(), result);
        result
    }

    /// The number of the line's run, which is added if it is new.
    fn run_of(&mut self, cells: &[&str], result: RunResult) -> u32 {
        let name = self.columns.cell(Role::Run, cells);
        let job = self.columns.cell(Role::Job, cells);
        let mut add_run = || {
            self.sizes.push(RunSize::default());
            self.table.add_run()
        };
        if name.is_empty() {
            return add_run();
        }
        let key = match name.split_once('_') {
            // The tasks of a Slurm array share their input and their bugs, so those that ended
            // alike on one node count once.
            Some((array, _task)) if self.columns.is_sacct => {
                let node = self.columns.cell(Role::Node, cells);
                format!("{array} {node} {}\n{job}", result as i32)
            }
            _ => [name, job].join("\n"),
        };
        let known = self.named_runs.entry((self.file, key.into()));
        *known.or_insert_with(add_run)
    }

    fn stated_gpus(&self, cells: &[&str]) -> Option<u32> {
        let mut resources = self.columns.cell(Role::Resources, cells).split(',');
        let of_slurm = resources.find_map(|part| part.strip_prefix("gres/gpu="));
        let of_column = cells::whole(self.columns.cell(Role::Gpus, cells));
        of_slurm.unwrap_or(of_column).parse().ok()
    }

    /// Adds a row for each card that the line names, or one for the node if it names none.
    fn add_node(&mut self, line: &Line<'_>, node: &str) -> Result<()> {
        let gpus = cells::whole(cells::known(self.columns.cell(Role::Gpu, line.cells)));
        let uuid = cells::known(self.columns.cell(Role::Uuid, line.cells));
        for gpu in gpus.split(',').map(str::trim) {
            ensure!(
                self.table.rows() < MAX_ROWS,
                "that makes over {MAX_ROWS} rows; take a shorter period"
            );
            self.table.add_row(line.run, line.result, line.error);
            self.table.set(OutcomeTable::JOB, line.job);
            self.table.set(OutcomeTable::NODE, node);
            if cells::is_uuid(gpu) {
                self.set_card(line.run, node, "", gpu);
            } else {
                self.set_card(line.run, node, gpu, uuid);
            }
            self.set_factors(line.cells)?;
        }
        Ok(())
    }

    /// Names the card of the newest row. Its index and its UUID may each be empty.
    fn set_card(&mut self, run: u32, node: &str, index: &str, uuid: &str) {
        if !index.is_empty() {
            self.device_id.clear();
            // Writing to a String cannot fail.
            write!(self.device_id, "{node}/gpu{}", cells::gpu_index(index)).ok();
            self.table.set(OutcomeTable::DEVICE, &self.device_id);
        }
        if !uuid.is_empty() {
            self.table.set(OutcomeTable::UUID, uuid);
        }
        if !index.is_empty() || !uuid.is_empty() {
            self.sizes[run as usize].counted += 1;
        }
    }

    /// Fills the factors of the newest row.
    fn set_factors(&mut self, cells: &[&str]) -> Result<()> {
        for factor in &self.factors {
            let given = cells::known(cells.get(factor.cell).unwrap_or(&""));
            if !factor.is_measure {
                self.table.set(factor.column, given);
                continue;
            }
            let number = cells::measure(given).with_context(|| {
                format!(
                    "{:?} is not a number, as {} must be",
                    text::shorten(given, QUOTED_CHARS),
                    self.columns.names[factor.cell]
                )
            })?;
            self.table.set(factor.column, &number);
        }
        Ok(())
    }
}
