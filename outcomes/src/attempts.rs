//! Tells which rows of a file are one run, and which runs come from one submission.
//!
//! In sacct's output each record is a run. In other tables the rows with one run id are the cards
//! of one run, unless their times show that the job was started again.

use fleet_proto::digest::sha256;
use foldhash::{HashMap, HashSet};

use crate::cells::lengths::{HOUR_MS, MINUTE_MS, SECOND_MS};
use crate::cells::states::State;
use crate::cells::{self, is_digits};
use crate::columns::Role;
use crate::records::{File, Record};

/// The ranks of one run start within this time of each other.
const START_SPREAD_MS: u64 = 2 * MINUTE_MS;
/// If one of them has ended before another starts, they start within this time.
const SHORT_RUN_SPREAD_MS: u64 = 30 * SECOND_MS;
/// They end within this time. After one rank's crash, the others wait for a time-out.
const END_SPREAD_MS: u64 = HOUR_MS;

/// The run that a record belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Membership {
    /// The position of the run's first record in the file, which may be this one.
    pub(crate) first: usize,
    /// Whether the file has other attempts of the same job.
    pub(crate) has_siblings: bool,
}

impl File<'_> {
    /// A row's run id. It is empty if it has none.
    pub(crate) fn run_id(&self, row: usize) -> &str {
        cells::known_id(self.cell(row, Role::Run))
    }

    /// A row's place in its array, where a column gives that apart from the id. It may be empty.
    pub(crate) fn array_task(&self, row: usize) -> &str {
        cells::known_id(self.cell(row, Role::ArrayTask))
    }

    /// The run of each record.
    pub(crate) fn memberships(self, records: &[Record]) -> Vec<Membership> {
        let alone = |first| Membership {
            first,
            has_siblings: false,
        };
        let mut memberships: Vec<_> = (0..records.len()).map(alone).collect();
        let by_job = self.sorted_by_job(records);
        for of_job in by_job.chunk_by(|left, right| left.0 == right.0) {
            if of_job.len() == 1 {
                continue;
            }
            let positions = of_job.iter().map(|&(_, position)| position).collect();
            let attempts = if self.layout.has_slurm_records {
                by_start(records, positions)
            } else {
                self.attempts(records, positions)
            };
            for attempt in &attempts {
                let membership = Membership {
                    first: attempt.iter().copied().min().unwrap_or_default(),
                    has_siblings: attempts.len() > 1,
                };
                for &position in attempt {
                    memberships[position] = membership;
                }
            }
        }
        memberships
    }

    /// For each record with a run id: the position of the first with that id, task and job,
    /// and its own.
    fn sorted_by_job(&self, records: &[Record]) -> Vec<(usize, usize)> {
        let mut first_of_job = HashMap::default();
        let mut pairs = Vec::new();
        for (position, record) in records.iter().enumerate() {
            let id = self.run_id(record.row);
            if !id.is_empty() {
                let task = self.array_task(record.row);
                let job = (id, task, self.cell(record.row, Role::Job));
                pairs.push((*first_of_job.entry(job).or_insert(position), position));
            }
        }
        pairs.sort_unstable();
        pairs
    }

    /// Splits the records of one job into its attempts.
    fn attempts(self, records: &[Record], mut positions: Vec<usize>) -> Vec<Vec<usize>> {
        // A run cannot both pass and lose a node, whether or not its rows have times.
        let has_passed = |&position: &usize| records[position].state == State::Passed;
        let passed_at_last = positions.iter().any(has_passed);
        let number = |record: &Record| {
            let was_cut_off = passed_at_last && record.state == State::NodeFailed;
            (self.cell(record.row, Role::Attempt), was_cut_off)
        };
        positions.sort_by_key(|&position| {
            let record = &records[position];
            (number(record), record.times.start_ms, record.times.end_ms)
        });
        let mut attempts: Vec<Vec<usize>> = Vec::new();
        let mut current = Attempt::default();
        let mut last_number = None;
        for position in positions {
            let record = &records[position];
            let place = [Role::Node, Role::Gpu, Role::Uuid].map(|role| self.cell(record.row, role));
            if last_number != Some(number(record)) || current.is_over_by(record, &place) {
                attempts.push(Vec::new());
                current = Attempt::default();
            }
            last_number = Some(number(record));
            current.add(record, place);
            if let Some(attempt) = attempts.last_mut() {
                attempt.push(position);
            }
        }
        attempts
    }

    /// The number that a row's run shares with the other tasks of its array and the other attempts
    /// of its job. It is 0 for a run that has neither.
    pub(crate) fn submission(self, row: usize, has_siblings: bool) -> u64 {
        let id = self.run_id(row);
        let is_task = !id.is_empty() && !self.array_task(row).is_empty();
        let array = array_of(id).or(is_task.then_some(id));
        // The other attempts of a Slurm job may be in another file.
        let is_slurms = self.layout.is_sacct && !id.is_empty();
        if array.is_none() && !has_siblings && !is_slurms {
            return 0;
        }
        // Slurm's ids are unique. Other tables may count from 1 for each job.
        let job = if is_slurms {
            ""
        } else {
            self.cell(row, Role::Job)
        };
        let key = [array.unwrap_or(id), self.cell(row, Role::User), job].join("\n");
        let digest = sha256(key.as_bytes());
        let first_bytes = digest.first_chunk().copied().unwrap_or_default();
        u64::from_le_bytes(first_bytes).max(1)
    }
}

/// Splits Slurm's records of one job. Each is an attempt, unless someone has made a row of each node.
fn by_start(records: &[Record], mut positions: Vec<usize>) -> Vec<Vec<usize>> {
    let start_ms = |position: &usize| records[*position].times.start_ms;
    positions.sort_by_key(start_ms);
    let groups =
        positions.chunk_by(|left, right| start_ms(left) == start_ms(right) && start_ms(left) > 0);
    groups.map(<[usize]>::to_vec).collect()
}

/// The id of the array in `4737_12`, or of the heterogeneous job in `4737+1`.
fn array_of(id: &str) -> Option<&str> {
    let (array, task) = id.split_once(['_', '+'])?;
    let is_date_and_time =
        array.len() == "20260302".len() && array.starts_with("20") && task.len() == "143000".len();
    (is_digits(array) && is_digits(task) && !is_date_and_time).then_some(array)
}

/// A row's node, card and UUID.
type Place<'a> = [&'a str; 3];

/// The rows so far of one attempt, which come in the order of their times.
#[derive(Default)]
struct Attempt<'a> {
    latest_start_ms: u64,
    latest_end_ms: u64,
    places: HashSet<Place<'a>>,
}

impl<'a> Attempt<'a> {
    fn add(&mut self, record: &Record, place: Place<'a>) {
        self.latest_start_ms = self.latest_start_ms.max(record.times.start_ms);
        self.latest_end_ms = self.latest_end_ms.max(record.times.end_ms);
        self.places.insert(place);
    }

    /// Whether a later row is of another attempt.
    fn is_over_by(&self, record: &Record, place: &Place<'a>) -> bool {
        let times = record.times;
        // Where rows name no card, several of one run have the same place.
        let [_, index, uuid] = place;
        let names_card = !index.is_empty() || !uuid.is_empty();
        let is_same_place = self.places.contains(place);
        let is_same_card = names_card && is_same_place;
        if self.latest_start_ms == 0 || times.start_ms == 0 {
            let later_ms = times.end_ms.saturating_sub(self.latest_end_ms);
            let are_ends_known = self.latest_end_ms > 0;
            return are_ends_known && (later_ms > END_SPREAD_MS || (is_same_card && later_ms > 0));
        }
        let later_ms = times.start_ms - self.latest_start_ms;
        if later_ms == 0 || times.start_ms < self.latest_end_ms {
            return false;
        }
        let ran_and_ended = self.latest_end_ms > self.latest_start_ms;
        let is_retry = ran_and_ended && (later_ms > SHORT_RUN_SPREAD_MS || is_same_place);
        later_ms > START_SPREAD_MS || is_same_card || is_retry
    }
}
