//! Gathers rows into runs.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::OutcomeTable;
use fleet_logs::Signatures;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{hostlist, text};
use foldhash::HashMap;

use crate::cells;
use crate::columns::{Columns, Role};

/// A row for each card, or for each node of a hostlist.
const MAX_ROWS: usize = 20_000_000;
const MAX_COLUMNS: usize = 64;
const ERROR_CHARS: usize = 2000;

struct Factor {
    cell: usize,
    column: usize,
    is_measure: bool,
}

pub struct Rows<'a> {
    signatures: &'a Signatures,
    ignored: &'a [String],
    sheet: OutcomeTable,
    columns: Columns,
    is_sacct: bool,
    factors: Vec<Factor>,
    /// By file, name and job: two files may both count from 1.
    runs: HashMap<(u32, Box<str>), u32>,
    file: u32,
    /// The number of cards that each run names, and what the table says itself.
    sizes: Vec<(u32, Option<u32>)>,
    kinds_of_error: HashMap<String, RunResult>,
    scratch: String,
}

impl<'a> Rows<'a> {
    pub fn new(signatures: &'a Signatures, ignored: &'a [String]) -> Self {
        let (sheet, factors, runs, sizes, kinds_of_error, scratch) = Default::default();
        let columns = Columns::new(Vec::new());
        Self {
            signatures,
            ignored,
            sheet,
            columns,
            is_sacct: false,
            factors,
            runs,
            file: 0,
            sizes,
            kinds_of_error,
            scratch,
        }
    }

    pub fn next_file(&mut self) {
        self.file += 1;
    }

    pub fn header(&mut self, columns: Columns) -> Result<()> {
        let mut names: Vec<_> = columns
            .names
            .iter()
            .filter(|name| !name.is_empty())
            .collect();
        names.sort();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            anyhow::bail!("two columns are called {}: rename one", pair[0]);
        }
        self.factors.clear();
        for (cell, name) in columns
            .factors()
            .filter(|(_, name)| !self.ignored.iter().any(|it| it == name))
        {
            let column = self.sheet.column(name);
            ensure!(
                column < MAX_COLUMNS,
                "it has more than {MAX_COLUMNS} columns; leave some out with --ignore"
            );
            self.factors.push(Factor {
                cell,
                column,
                is_measure: ["memory_mib", "temp_c"].contains(&name),
            });
        }
        self.is_sacct = columns.is_sacct();
        self.columns = columns;
        Ok(())
    }

    pub fn row(&mut self, cells: &[&str]) -> Result<()> {
        let of = |role| {
            self.columns
                .of(role)
                .and_then(|index| cells.get(index).copied())
                .unwrap_or("")
        };
        let [
            job,
            node,
            outcome,
            run,
            gpus,
            uuid,
            error,
            exit,
            size,
            resources,
        ] = [
            Role::Job,
            Role::Node,
            Role::Outcome,
            Role::Run,
            Role::Gpu,
            Role::Uuid,
            Role::Error,
            Role::Exit,
            Role::Gpus,
            Role::Resources,
        ]
        .map(of);
        // A job's steps repeat it, and one that never started has no node.
        if cells.iter().all(|cell| cell.is_empty())
            || (self.is_sacct && (run.contains('.') || node.starts_with("None")))
        {
            return Ok(());
        }
        let width = self.columns.names.len();
        let result = cells::result(outcome);
        if result.is_none()
            && cells
                .iter()
                .zip(&self.columns.names)
                .all(|(cell, name)| cells::column_name(cell) == *name)
        {
            return Ok(());
        }
        ensure!(
            cells.iter().skip(width).all(|cell| cell.is_empty()),
            "it has {} cells, and the header {width}. Quote a value that holds the separator",
            cells.len()
        );
        let result = result.with_context(|| {
            format!(
                "{:?} is no outcome. Write pass, fail, one of Slurm's states, or an exit code",
                text::shorten(outcome, 60)
            )
        })?;
        ensure!(
            !job.is_empty() && !node.is_empty(),
            "its job or its node is empty"
        );
        let error = text::shorten(
            if result == RunResult::Fail { error } else { "" },
            ERROR_CHARS,
        );
        let result = match cells::status(outcome)
            .or(cells::status(exit))
            .filter(|&status| status != 0)
        {
            _ if !error.is_empty() => self.kind_of(&error),
            Some(status) if result == RunResult::Fail => fleet_diagnosis::result_of_status(status),
            _ => result,
        };
        // The tasks of an array share their input and their bugs, so those on one node count once.
        let array = run
            .split_once('_')
            .filter(|_| self.is_sacct)
            .map(|(array, _)| format!("{array} {node} {}", result as i32));
        let run = self.run(array.as_deref().unwrap_or(run), job);
        let of_slurm = resources
            .split(',')
            .find_map(|part| part.strip_prefix("gres/gpu="));
        self.sizes[run as usize].1 = of_slurm.unwrap_or(cells::whole(size)).parse().ok();

        let listed = node
            .contains([',', '['])
            .then(|| hostlist::expand(node))
            .transpose()?;
        for node in listed
            .iter()
            .flatten()
            .map(String::as_str)
            .chain(listed.is_none().then_some(node))
        {
            for gpu in cells::whole(cells::known(gpus)).split(',').map(str::trim) {
                ensure!(
                    self.sheet.rows() < MAX_ROWS,
                    "that makes over {MAX_ROWS} rows; take a shorter period"
                );
                self.sheet.add_row(run, result, &error);
                self.sheet.set(OutcomeTable::JOB, job);
                self.card(run, node, gpu, cells::known(uuid));
                for &Factor {
                    cell,
                    column,
                    is_measure,
                } in &self.factors
                {
                    let given = cells::known(cells.get(cell).unwrap_or(&""));
                    let not_a_number = || {
                        format!(
                            "{:?} is not a number, as {} must be",
                            text::shorten(given, 60),
                            self.columns.names[cell]
                        )
                    };
                    let value = if is_measure {
                        cells::measure(given).with_context(not_a_number)?
                    } else {
                        given.into()
                    };
                    self.sheet.set(column, &value);
                }
            }
        }
        Ok(())
    }

    fn card(&mut self, run: u32, node: &str, gpu: &str, uuid: &str) {
        let (index, uuid) = if gpu.len() > 12 && gpu.starts_with("GPU-") {
            ("", gpu)
        } else {
            (gpu, uuid)
        };
        let number = index
            .rsplit(|c: char| !c.is_ascii_digit())
            .next()
            .filter(|_| !index.contains('.'));
        self.sheet.set(OutcomeTable::NODE, node);
        if !index.is_empty() {
            self.scratch.clear();
            write!(
                self.scratch,
                "{node}/gpu{}",
                number.filter(|number| !number.is_empty()).unwrap_or(index)
            )
            .ok();
            self.sheet.set(OutcomeTable::DEVICE, &self.scratch);
        }
        if !uuid.is_empty() {
            self.sheet.set(OutcomeTable::UUID, uuid);
        }
        self.sizes[run as usize].0 += u32::from(!index.is_empty() || !uuid.is_empty());
    }

    fn run(&mut self, name: &str, job: &str) -> u32 {
        let mut new = || {
            self.sizes.push((0, None));
            self.sheet.add_run()
        };
        if name.is_empty() {
            new()
        } else {
            *self
                .runs
                .entry((self.file, [name, job].join("\n").into()))
                .or_insert_with(new)
        }
    }

    fn kind_of(&mut self, error: &str) -> RunResult {
        let read =
            || fleet_diagnosis::result_of(fleet_logs::read("", error.as_bytes(), self.signatures));
        *self.kinds_of_error.entry(error.into()).or_insert_with(read)
    }

    pub fn run_names(&self) -> HashMap<u32, Box<str>> {
        self.runs
            .iter()
            .map(|((_, name), &run)| (run, name.clone()))
            .collect()
    }

    /// With the number of GPUs of each run, which is known only once all rows are in.
    pub fn sheet(&mut self) -> &mut OutcomeTable {
        let sizes = std::mem::take(&mut self.sizes);
        let size = |run: u32| {
            sizes
                .get(run as usize)
                .and_then(|(counted, given)| given.or(Some(*counted).filter(|&cards| cards > 0)))
        };
        if !self.ignored.iter().any(|name| name == "gpus") {
            self.sheet.fill("gpus", size);
        }
        self.sizes = sizes;
        &mut self.sheet
    }
}
