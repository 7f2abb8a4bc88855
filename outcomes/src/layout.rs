//! Decides what each column of a file holds, from its heading and its cells.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, bail};
use foldhash::HashSet;

use crate::Options;
use crate::cells::nodes::{self, NodeStyle};
use crate::cells::{self, cards};
use crate::columns::{self, Role};
use crate::remarks::Remarks;
use crate::sheet::Sheet;
use crate::times::TimeColumns;
use crate::verdict::{SecondVerdict, Verdict};

/// The factor that holds who ran each job.
const USER: &str = "user";
/// The factor that holds the model of each card.
pub(crate) const MODEL: &str = "model";
/// In fewer rows than this, a gap among the cards' indexes may be chance.
const FEWEST_ROWS_TO_TELL_COUNTS: usize = 20;
/// The smallest number of GPUs that gives a column of counts away.
const SMALLEST_TELLING_COUNT: u32 = 4;
/// No run has more GPUs. A larger number is a serial number.
const LARGEST_COUNT: u32 = 200_000;
/// The numbers that models such as 980 and 4090 go by are in this range, and end in 0.
const MODEL_NUMBERS: Range<u32> = 600..10_000;
/// Lists are no stray cells if at least one cell in this many is one.
const MOST_CELLS_PER_LIST: usize = 10;
/// In one table, the slots have had no more cards than this on average, ...
const MOST_CARDS_A_SLOT: usize = 3;
/// ... and the nodes no more than this.
const MOST_CARDS_A_NODE: usize = 32;

/// What each column of a file holds.
pub(crate) struct Layout {
    roles: [Option<usize>; Role::ALL.len()],
    pub(crate) is_sacct: bool,
    /// Whether each row is one of Slurm's records, and not one card of a run.
    pub(crate) has_slurm_records: bool,
    /// Whether a run id with a dot is one of a Slurm job's steps.
    pub(crate) has_steps: bool,
    pub(crate) verdict: Verdict,
    pub(crate) second_verdicts: Vec<SecondVerdict>,
    pub(crate) node_style: NodeStyle,
    /// Whether `1,0` is card 1, as a spreadsheet with decimal commas saves it.
    pub(crate) cards_have_decimals: bool,
    /// Whether the cards' UUIDs are written as the driver gives them, with `GPU-` or `MIG-` first.
    pub(crate) uuids_have_prefix: bool,
    /// A column that is named for cards, but holds their model.
    pub(crate) model: Option<usize>,
    pub(crate) times: TimeColumns,
    /// The columns that failures may follow, each with the name of its factor.
    pub(crate) factors: Vec<(usize, String)>,
}

impl Layout {
    pub(crate) fn of(sheet: &Sheet, options: &Options, remarks: &mut Remarks) -> Result<Self> {
        let mut roles = Role::ALL.map(|role| role.candidates(&sheet.names).next());
        let has_exit_codes = roles[Role::Exit as usize].is_some();
        let (Some(node), Some(verdict)) = (
            node_column(sheet, remarks)?,
            Verdict::find(sheet, has_exit_codes),
        ) else {
            bail!(
                "it has no {}. Each run needs node and outcome",
                columns::missing(&sheet.names).join(" and no ")
            );
        };
        roles[Role::Node as usize] = Some(node);
        roles[Role::Outcome as usize] = Some(verdict.column());
        roles[Role::Passed as usize] = None;
        roles[Role::Failed as usize] = None;
        let is_sacct = columns::is_sacct(&sheet.names);
        let has = |role: Role| roles[role as usize].is_some();
        let has_batch_step = |column| sheet.values(column).any(|id| id.ends_with(".batch"));
        let mut layout = Self {
            roles,
            is_sacct,
            has_slurm_records: is_sacct && has(Role::Run) && !has(Role::Gpu) && !has(Role::Uuid),
            has_steps: is_sacct || roles[Role::Run as usize].is_some_and(has_batch_step),
            verdict,
            second_verdicts: SecondVerdict::find_all(sheet, verdict),
            node_style: NodeStyle {
                spaces_separate: nodes::spaces_separate(&sheet.sample(node)),
                is_exec_host: sheet.names[node] == "exec_host",
            },
            cards_have_decimals: false,
            uuids_have_prefix: false,
            model: None,
            times: TimeColumns::find(sheet, options, remarks)?,
            factors: Vec::new(),
        };
        if let Verdict::Fault { empty_passes, .. } = verdict {
            let heading = &sheet.headings[verdict.column()];
            let rest = if empty_passes {
                ", and the others as passes"
            } else {
                ""
            };
            remarks.add(format!(
                "it has no outcome column, so the rows with a value in {heading} count as \
                 failures{rest}"
            ));
        }
        verdict.note_doubts(sheet, remarks);
        layout.sort_out_cards(sheet, remarks);
        layout.sort_out_uuids(sheet, remarks);
        layout.find_factors(sheet, options.ignored);
        Ok(layout)
    }

    /// The column that serves in a role.
    #[inline]
    pub(crate) fn column(&self, role: Role) -> Option<usize> {
        self.roles[role as usize]
    }

    /// Whether a column says how each run ended, beside the one that serves as the outcome.
    pub(crate) fn is_second_verdict(&self, column: usize) -> bool {
        self.second_verdicts
            .iter()
            .any(|other| other.column == column)
    }

    /// Tells apart the columns of cards, of their number and of their model, which all go by
    /// `gpu` or `gpus`.
    fn sort_out_cards(&mut self, sheet: &Sheet, remarks: &mut Remarks) {
        let mut cards_column = None;
        for column in Role::Gpu.candidates(&sheet.names) {
            let heading = &sheet.headings[column];
            if !self.names_cards(sheet, column) {
                self.model.get_or_insert(column);
            } else if sheet.names[column] == "gpu" && holds_counts(sheet, column) {
                self.roles[Role::Gpus as usize].get_or_insert(column);
                remarks.add(format!(
                    "{heading} was read as each run's number of GPUs, since it has the gaps of 1, \
                     2, 4, 8. If it holds the cards' indexes, call it gpu_index"
                ));
            } else if sheet.values(column).next().is_some() {
                cards_column = Some(column);
                break;
            }
        }
        if let Some(column) = self.column(Role::Gpus)
            && holds_lists(sheet, column)
        {
            self.roles[Role::Gpus as usize] = None;
            cards_column.get_or_insert(column);
        }
        self.roles[Role::Gpu as usize] = cards_column;
        let Some(column) = cards_column else { return };
        self.cards_have_decimals = cards::has_decimal_comma(&sheet.sample(column));
        if sheet.names[column] == "gpu" && may_hold_counts(sheet, column) {
            remarks.add(format!(
                "{} was read as the cards' indexes, though none is 0. If it is each run's number \
                 of GPUs, call it gpus",
                sheet.headings[column]
            ));
        } else if sheet.names[column] == "gpu" && has_gaps_of_counts(sheet, column) {
            remarks.add(format!(
                "{} was read as the cards' indexes, since one is 0. If it is each run's number \
                 of GPUs, call it gpus",
                sheet.headings[column]
            ));
        }
    }

    /// Gives up a column of UUIDs that are not the cards', but the runs' or the pods'.
    fn sort_out_uuids(&mut self, sheet: &Sheet, remarks: &mut Remarks) {
        let Some(column) = self.column(Role::Uuid) else {
            return;
        };
        self.uuids_have_prefix =
            sheet.mostly(column, |cell| cards::items(cell).any(cards::is_uuid));
        if self.uuids_have_prefix {
            return;
        }
        let place = |row| [Role::Node, Role::Gpu].map(|role| sheet.cell_in(row, self.column(role)));
        let places: HashSet<_> = (0..sheet.rows()).map(place).collect();
        let mut slots = HashSet::default();
        for [node, cell] in places {
            let cards = cards::read(cell, &[]).unwrap_or_default();
            // The node itself counts, for rows that name no card.
            slots.insert((node, None));
            slots.extend(cards.into_iter().map(|card| (node, Some(card.index))));
        }
        let uuids: HashSet<_> = sheet.values(column).flat_map(cards::items).collect();
        let most_a_place = match self.column(Role::Gpu) {
            Some(_) => MOST_CARDS_A_SLOT,
            None => MOST_CARDS_A_NODE,
        };
        if uuids.len() > (most_a_place * slots.len()).max(MOST_CARDS_A_NODE) {
            self.roles[Role::Uuid as usize] = None;
            remarks.add(format!(
                "{} was not read as the cards' UUIDs, since it has far more values than there can \
                 be cards",
                sheet.headings[column]
            ));
        }
    }

    /// Whether at least half of a column's values name cards.
    fn names_cards(&self, sheet: &Sheet, column: usize) -> bool {
        let may_hold_models = columns::is_among(&sheet.names[column], "gpu device");
        let names_cards = |&&row: &&usize| {
            let nodes = sheet.cell_in(row, self.column(Role::Node));
            let cell = sheet.cell(row, column);
            if may_hold_models && is_model_number(cell) {
                return false;
            }
            let names_its_nodes = || cards::read(cell, &self.node_style.read(nodes)?);
            cards::read(cell, &[]).or_else(names_its_nodes).is_some()
        };
        let rows = sheet.sample_rows(column);
        rows.iter().filter(names_cards).count() * 2 >= rows.len()
    }

    fn find_factors(&mut self, sheet: &Sheet, ignored: &[String]) {
        let is_ignored = |name: &str| ignored.iter().any(|other| other == name);
        let is_wanted = |column: &usize| !is_ignored(&sheet.names[*column]);
        let user = self.column(Role::User).filter(is_wanted);
        let user = user.filter(|_| !is_ignored(USER));
        self.roles[Role::User as usize] = user;
        self.factors
            .extend(user.map(|column| (column, USER.into())));
        let is_model_wanted = !is_ignored(MODEL) && sheet.position(MODEL).is_none();
        self.model = self.model.filter(is_wanted).filter(|_| is_model_wanted);

        for (column, name) in sheet.names.iter().enumerate() {
            let is_taken = self.roles.contains(&Some(column))
                || self.model == Some(column)
                || self.is_second_verdict(column)
                || self.times.all.contains(&column);
            if !is_taken && !is_ignored(name) && columns::may_be_factor(name, self.is_sacct) {
                self.factors.push((column, name.clone()));
            }
        }
    }

    /// The column that serves in each role, by what the report calls the role.
    pub(crate) fn roles(&self) -> BTreeMap<&'static str, usize> {
        let with_column = |role: &Role| Some((role.label(), self.column(*role)?));
        let mut roles: BTreeMap<_, _> = Role::ALL.iter().filter_map(with_column).collect();
        roles.extend(self.times.roles());
        roles.extend(self.model.map(|column| (MODEL, column)));
        roles
    }
}

/// The best column of nodes. One called `nodes` may hold only how many there were.
fn node_column(sheet: &Sheet, remarks: &mut Remarks) -> Result<Option<usize>> {
    let is_count =
        |&column: &usize| sheet.names[column] == "nodes" && sheet.mostly(column, nodes::is_count);
    let candidates: Vec<_> = Role::Node.candidates(&sheet.names).collect();
    let column = candidates.iter().find(|column| !is_count(column));
    let (None, Some(&numbers)) = (column, candidates.first()) else {
        return Ok(column.copied());
    };
    let heading = &sheet.headings[numbers];
    if plainly_counts_nodes(sheet, numbers) {
        bail!(
            "{heading} holds numbers, which look like counts, and no column names the nodes. Add one \
             called node, or rename this one to node if the numbers are the nodes' names"
        );
    }
    remarks.add(format!(
        "the numbers in {heading} were read as the nodes' names. If they are counts, add a column \
         called node"
    ));
    Ok(Some(numbers))
}

/// Whether a column's numbers include 1, or are all powers of two, as the sizes of jobs are.
fn plainly_counts_nodes(sheet: &Sheet, column: usize) -> bool {
    let number = |cell: &str| cells::whole(cell).parse::<u32>().ok();
    let numbers: BTreeSet<_> = sheet.values(column).filter_map(number).collect();
    // A job that never started had no nodes.
    let is_usual_size = |&size: &u32| size == 0 || size.is_power_of_two();
    numbers.contains(&1) || (!numbers.is_empty() && numbers.iter().all(is_usual_size))
}

fn is_model_number(cell: &str) -> bool {
    let number = cells::whole(cell).parse::<u32>();
    number.is_ok_and(|number| MODEL_NUMBERS.contains(&number) && number.is_multiple_of(10))
}

/// Whether a column that is named for counts holds lists of cards, and not just a stray one.
fn holds_lists(sheet: &Sheet, column: usize) -> bool {
    let sample = sheet.sample(column);
    let lists = sample.iter().filter(|cell| lists_cards(cell)).count();
    let are_common = lists * MOST_CELLS_PER_LIST >= sample.len();
    // Where most runs have one card, the plain numbers show that they are indexes.
    let numbers: BTreeSet<_> = sample
        .iter()
        .filter_map(|cell| cards::count(cell))
        .collect();
    let are_indexes = numbers.contains(&0) && !has_gaps(&numbers);
    lists > 0 && (are_common || are_indexes)
}

/// Whether a cell is a list of cards, and so cannot be a count.
fn lists_cards(cell: &str) -> bool {
    let is_number = cells::number(cell, false).is_some() && !cell.contains([',', ' ']);
    let is_grouped = cell
        .split([',', ' '])
        .skip(1)
        .any(|group| group.len() == "000".len());
    let is_count = is_number || is_grouped || cards::count(cell).is_some();
    !is_count && cards::read(cell, &[]).is_some_and(|cards| !cards.is_empty())
}

/// The distinct numbers of a column. `None` if it has few rows, or other values than numbers.
fn distinct_counts(sheet: &Sheet, column: usize) -> Option<BTreeSet<u32>> {
    let mut counts = BTreeSet::new();
    let mut numbers = 0;
    let mut others = 0;
    for value in sheet.values(column) {
        if let Some(count) = cards::count(value) {
            counts.insert(count);
            numbers += 1;
        } else if lists_cards(value) {
            return None;
        } else {
            others += 1;
        }
    }
    (numbers >= FEWEST_ROWS_TO_TELL_COUNTS && numbers > others).then_some(counts)
}

/// Whether a column's numbers are counts of GPUs. A 0 is more likely the first card.
fn holds_counts(sheet: &Sheet, column: usize) -> bool {
    distinct_counts(sheet, column).is_some_and(|counts| has_gaps(&counts) && !counts.contains(&0))
}

fn has_gaps_of_counts(sheet: &Sheet, column: usize) -> bool {
    distinct_counts(sheet, column).is_some_and(|counts| has_gaps(&counts))
}

/// Indexes have no gap below the largest, while counts go 1, 2, 4, 8.
fn has_gaps(counts: &BTreeSet<u32>) -> bool {
    counts.last().is_some_and(|&largest| {
        (SMALLEST_TELLING_COUNT..LARGEST_COUNT).contains(&largest)
            && largest.is_multiple_of(SMALLEST_TELLING_COUNT)
            && !counts.contains(&(largest - 1))
    })
}

/// Whether a column's numbers could be counts as well as indexes.
fn may_hold_counts(sheet: &Sheet, column: usize) -> bool {
    distinct_counts(sheet, column).is_some_and(|counts| counts.first() == Some(&1))
}
