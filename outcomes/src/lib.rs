//! Reads tables of job outcomes, as people and schedulers save them. Internal to fleetctl.
//!
//! It reads what a table says, and judges nothing. What kind of failure an error message or an
//! exit status shows is for `diagnosis` to say, through the [`Classify`] that the caller passes in.
//!
//! A file goes through four steps. `formats` splits it into the cells of a `sheet`. `layout`
//! decides what each column holds. `records` picks the rows that are runs, and `attempts` groups
//! them. `rows` then adds them to the table.

mod attempts;
mod cells;
mod columns;
mod failures;
mod formats;
mod identity;
mod layout;
mod records;
mod remarks;
mod rows;
mod sheet;
mod skips;
mod times;
mod untimed;
mod verdict;

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result};
use fleet_logs::Signatures;
use fleet_proto::Outcome;
use fleet_proto::outcome_table::OutcomeTable;

pub use self::cells::column_name;
pub use self::cells::dates::DateOrder;
use self::failures::Classifier;
pub use self::failures::Classify;
use self::identity::Identifier;
use self::layout::Layout;
use self::records::File;
use self::remarks::Remarks;
use self::rows::{Filler, GPUS, Runs};
use self::sheet::Sheet;
pub use self::skips::Skipped;
use self::times::{Shown, TimeColumns};
pub use self::untimed::UntimedRuns;

const NOTHING_TELLS_RUNS_APART: &str = "it has no run ids and no times of day, so a run counts as \
    stored if an earlier import had one just like it. Add a column for either, or import all such \
    files with one command";

/// How one file was read.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The heading of the column that served in each role, such as `node` or `start`.
    pub roles: BTreeMap<String, String>,
    /// The headings of the columns that are tried as factors.
    pub factors: Vec<String>,
    /// The headings of the columns that were not used.
    pub unused: Vec<String>,
    /// The rows that gave no run, by reason.
    pub skipped: Vec<Skipped>,
    /// What was ambiguous, and which cells could not be read. None ends in a full stop.
    pub remarks: Vec<String>,
}

/// What the caller has asked for.
struct Options<'a> {
    ignored: &'a [String],
    date_order: Option<DateOrder>,
    /// The order that some of the files have proven, for those whose own dates leave it open.
    order_of_other_files: Option<DateOrder>,
    /// Whether the runs are to be stored, where a wrong guess would stay.
    is_import: bool,
}

/// Gathers the runs of any number of tables.
pub struct OutcomeReader<'a> {
    options: Options<'a>,
    classifier: Classifier<'a>,
    runs: Runs,
    /// It is filled only for an import.
    untimed: UntimedRuns,
}

impl<'a> OutcomeReader<'a> {
    /// Starts with no runs. Error messages are read with `signatures` and given to `classify`.
    /// The `ignored` columns, named as by [`column_name`], are not read.
    pub fn new(signatures: &'a Signatures, ignored: &'a [String], classify: Classify) -> Self {
        Self {
            options: Options {
                ignored,
                date_order: None,
                order_of_other_files: None,
                is_import: false,
            },
            classifier: Classifier::new(signatures, classify),
            runs: Runs::default(),
            untimed: UntimedRuns::default(),
        }
    }

    /// Says how dates such as `03/04/2026` are meant. With `None`, each file's dates decide.
    pub fn set_date_order(&mut self, order: Option<DateOrder>) {
        self.options.date_order = order;
    }

    /// Looks through the files to come for the order of their dates, which holds for the rest if all
    /// that prove one agree. A file that cannot be read is passed over, and [`Self::read`] says why.
    pub fn learn_date_order(&mut self, files: impl IntoIterator<Item = impl Read>) {
        let options = Options {
            is_import: false,
            ..self.options
        };
        let mut proven = Vec::new();
        for raw in files {
            let times = sheet_of(raw)
                .and_then(|sheet| TimeColumns::find(&sheet, &options, &mut Remarks::default()));
            if let Ok(Shown::Proven(order)) = times.map(|times| times.order_shown) {
                proven.push(order);
            }
        }
        proven.dedup();
        if let [order] = proven[..] {
            self.options.order_of_other_files = Some(order);
        }
    }

    /// Says that the files to come are for the store. Dates are then never guessed, and
    /// [`Self::untimed`] is kept.
    pub fn prepare_import(&mut self) {
        self.options.is_import = true;
    }

    /// What a version of fleetctl that kept no times would have stored of the files.
    pub fn untimed(&self) -> &UntimedRuns {
        &self.untimed
    }

    /// Adds the runs of one file: CSV, TSV, JSON or sacct's, plain or compressed.
    ///
    /// After an error the reader may hold some of the file's runs.
    pub fn read(&mut self, raw: impl Read) -> Result<Reading> {
        self.add_sheet(&sheet_of(raw)?)
    }

    /// Adds the runs of a table that is already split into cells, as if it were a file.
    pub fn add_rows(&mut self, columns: &[&str], rows: &[Vec<String>]) -> Result<Reading> {
        let mut sheet = Sheet::new(columns)?;
        for (line, row) in (1..).zip(rows) {
            sheet.add_row(line, row)?;
        }
        self.add_sheet(&sheet)
    }

    /// All runs that were read.
    pub fn into_table(mut self) -> OutcomeTable {
        self.fill_gpus();
        self.runs.table
    }

    /// All runs that were read, each with an id that follows from its name, its times and its
    /// content.
    ///
    /// So the same run has the same id in any file. Runs that are alike in all of these are
    /// numbered.
    pub fn identified(&mut self) -> impl Iterator<Item = Outcome> {
        self.fill_gpus();
        let mut identifier = Identifier::default();
        let origins = &self.runs.origins;
        let outcomes = self.runs.table.outcomes();
        outcomes.map(move |(run, outcome)| identifier.identify(outcome, &origins[run as usize]))
    }

    fn add_sheet(&mut self, sheet: &Sheet) -> Result<Reading> {
        let mut remarks = Remarks::default();
        let mut skips = sheet.skips.clone();
        if sheet.names.is_empty() {
            // It is JSON, and has no object.
            skips.check(sheet, 0, 0)?;
            return Ok(Reading::default());
        }
        let layout = Layout::of(sheet, &self.options, &mut remarks)?;
        let file = File {
            sheet,
            layout: &layout,
        };
        let records = file.records(&mut skips, &mut remarks);
        let filler = Filler {
            file,
            runs: &mut self.runs,
            classifier: &mut self.classifier,
            skips: &mut skips,
            remarks: &mut remarks,
        };
        let added = filler.fill(&records)?;
        skips.check(sheet, added.rows, added.failed)?;
        if self.options.is_import {
            let ignored = self.options.ignored;
            self.untimed.add(sheet, ignored, &mut self.classifier);
            if added.rows > 0 && !identity::can_tell_apart(file, &records) {
                remarks.add(NOTHING_TELLS_RUNS_APART.into());
            }
        }
        Ok(Reading {
            skipped: skips.counts(),
            remarks: remarks.into_sentences(sheet),
            ..use_of_columns(file)
        })
    }

    /// Gives the table each run's number of GPUs, which is known only once all rows are in.
    fn fill_gpus(&mut self) {
        if !self.options.ignored.iter().any(|name| name == GPUS) {
            let gpus_of = |run: u32| self.runs.sizes.get(run as usize)?.gpus();
            self.runs.table.fill(GPUS, gpus_of);
        }
    }
}

fn sheet_of(raw: impl Read) -> Result<Sheet> {
    let text =
        fleet_logs::text_of(Box::new(raw))?.context("it is not text; save a spreadsheet as CSV")?;
    formats::read(text)
}

/// Sorts a file's headings into roles, factors and the rest.
fn use_of_columns(File { sheet, layout }: File<'_>) -> Reading {
    let mut reading = Reading::default();
    let roles = layout.roles();
    for (&role, &column) in &roles {
        let heading = sheet.headings[column].clone();
        reading.roles.insert(role.into(), heading);
    }
    for (column, heading) in sheet.headings.iter().enumerate() {
        let has_role = roles.values().any(|&other| other == column);
        if layout.factors.iter().any(|(factor, _)| *factor == column) {
            reading.factors.push(heading.clone());
        } else if !heading.is_empty() && !has_role && !layout.is_second_verdict(column) {
            reading.unused.push(heading.clone());
        }
    }
    reading
}
