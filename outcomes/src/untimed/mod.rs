//! Finds the copies of a file's runs that were stored before fleetctl kept times.
//!
//! Such a copy has the id `table/DIGEST/N`, where N counts the runs alike in one import. With no
//! time in the digest, Monday's first "train passed on n01" has the id of Tuesday's, so an id in
//! the store does not show that a file was imported. The order of the stored rows does.

mod reading;

use fleet_proto::{Outcome, UntimedOutcome};
use foldhash::{HashMap, HashSet};

use self::reading::OldRun;
use crate::failures::Classifier;
use crate::identity::{self, Digest};
use crate::sheet::Sheet;

/// How many bytes of outcomes such an import sent at a time.
const BATCH_BYTES: usize = 256 << 10;
/// Fewer runs than this may match a part of another day's file by chance.
const FEWEST_TELLING_RUNS: usize = 20;
/// The columns of the `sacct` command that the manual gave then.
const OLD_SACCT_COLUMNS: &str = "jobid jobname nodelist state alloctres partition";

/// The runs of the files so far, as an import without times would have stored them.
#[derive(Default)]
pub struct UntimedRuns {
    runs: Vec<OldRun>,
    /// Where each file's runs end in `runs`.
    file_ends: Vec<usize>,
    /// The digests that no other run can have, since they hold a job id from Slurm.
    unique: Vec<Digest>,
}

impl UntimedRuns {
    pub(crate) fn add(
        &mut self,
        sheet: &Sheet,
        ignored: &[String],
        classifier: &mut Classifier<'_>,
    ) {
        let file = reading::read(sheet, &sheet.names, ignored, classifier);
        // Other programs may start their run ids afresh each day, and at any number.
        if file.is_sacct {
            let named = file.runs.iter().filter(|run| run.is_named);
            self.unique.extend(named.map(|run| run.digest));
            // The same jobs may have come in a dump that had fewer columns.
            let names = reading::only(&sheet.names, OLD_SACCT_COLUMNS);
            let narrower = reading::read(sheet, &names, ignored, classifier).runs;
            let named = narrower.iter().filter(|run| run.is_named);
            self.unique.extend(named.map(|run| run.digest));
        }
        self.runs.extend(file.runs);
        self.file_ends.push(self.runs.len());
    }

    /// The ids under which one import of all the files stored their runs.
    pub fn ids(&self) -> Vec<String> {
        numbered(&self.runs)
    }

    /// The ids of the `stored` outcomes that are copies of these runs, and are not retired yet.
    /// `stored` is in the order of its numbers.
    pub fn copies_in(&self, stored: &[UntimedOutcome]) -> Vec<String> {
        let mut store = Store::new(stored);
        if store.is_live.contains(&true) {
            self.take_copies(&mut store);
        }
        store.taken
    }

    fn take_copies(&self, store: &mut Store<'_>) {
        for digest in &self.unique {
            let ids = (0..).map(|earlier| untimed_id(digest, earlier));
            let rows: Vec<_> = ids.map_while(|id| store.row_of(&id)).collect();
            store.take(rows);
        }
        // The files may have been imported together, or one at a time.
        let mut runs_taken = 0;
        if self.file_ends.len() > 1 {
            let rows = store.rows_of_import(&self.runs);
            runs_taken = rows.len();
            store.take(rows);
        }
        let mut start = 0;
        for &end in &self.file_ends {
            if end > runs_taken {
                let runs = &self.runs[start..end];
                let rows = store.stretch_of(runs);
                store.take(rows.unwrap_or_else(|| store.rows_of_import(runs)));
            }
            start = end;
        }
    }
}

fn untimed_id(digest: &Digest, earlier: u64) -> String {
    identity::id(Outcome::UNTIMED_ID_PREFIX, digest, earlier)
}

/// The id of each of these runs, if they are imported together.
fn numbered(runs: &[OldRun]) -> Vec<String> {
    let mut times_seen = HashMap::<Digest, u64>::default();
    let mut ids = Vec::with_capacity(runs.len());
    for run in runs {
        let seen = times_seen.entry(run.digest).or_default();
        ids.push(untimed_id(&run.digest, *seen));
        *seen += 1;
    }
    ids
}

/// Whether another day's file is unlikely to have these runs too. A check that passes once on each
/// node gives the same runs every day, however many they are.
fn are_telling(runs: &[OldRun]) -> bool {
    let has_failure = runs.iter().any(|run| run.has_failed);
    let digests: HashSet<_> = runs.iter().map(|run| run.digest).collect();
    let has_repeat = digests.len() < runs.len();
    runs.len() >= FEWEST_TELLING_RUNS && (has_failure || has_repeat)
}

/// The position of the first run of the batch that has the run at `position`.
fn batch_start(runs: &[OldRun], ids: &[String], position: usize) -> usize {
    let mut start = 0;
    let mut bytes = 0;
    for (index, (run, id)) in runs.iter().zip(ids).enumerate().take(position + 1) {
        let run_bytes = run.bytes + prost::encoding::string::encoded_len(1, id);
        if bytes > 0 && bytes + run_bytes > BATCH_BYTES {
            start = index;
            bytes = 0;
        }
        bytes += run_bytes;
    }
    start
}

/// A part of an id's digest. The sum of these tells one set of runs from another, in any order.
fn summand(id: &str) -> u64 {
    const DIGITS: usize = 16;
    let digest = id.strip_prefix(Outcome::UNTIMED_ID_PREFIX);
    let digits = digest.and_then(|digest| digest.get(..DIGITS)).unwrap_or("");
    u64::from_str_radix(digits, 16).unwrap_or(0)
}

/// The stored outcomes that have no times. A row is a position among them.
struct Store<'a> {
    stored: &'a [UntimedOutcome],
    row_of_id: HashMap<&'a str, usize>,
    summands: Vec<u64>,
    /// For each row, whether it is neither retired nor taken.
    is_live: Vec<bool>,
    /// The ids of the copies so far.
    taken: Vec<String>,
}

impl<'a> Store<'a> {
    fn new(stored: &'a [UntimedOutcome]) -> Self {
        let ids = stored.iter().map(|outcome| outcome.id.as_str());
        Self {
            stored,
            row_of_id: ids.clone().zip(0..).collect(),
            summands: ids.map(summand).collect(),
            is_live: stored.iter().map(|outcome| !outcome.retired).collect(),
            taken: Vec::new(),
        }
    }

    fn row_of(&self, id: &str) -> Option<usize> {
        self.row_of_id.get(id).copied()
    }

    fn take(&mut self, rows: Vec<usize>) {
        for row in rows {
            if std::mem::take(&mut self.is_live[row]) {
                self.taken.push(self.stored[row].id.clone());
            }
        }
    }

    /// Rows next to each other that hold just these runs, in any order. A file's runs lie so if its
    /// import dropped none of them, whatever other files came with it.
    fn stretch_of(&self, runs: &[OldRun]) -> Option<Vec<usize>> {
        if !are_telling(runs) {
            return None;
        }
        let summands = runs.iter().map(|run| summand(&untimed_id(&run.digest, 0)));
        let wanted = summands.fold(0, u64::wrapping_add);
        let mut sum: u64 = 0;
        let mut start = 0;
        for (row, summand) in self.summands.iter().enumerate() {
            if !self.is_live[row] {
                sum = 0;
                start = row + 1;
                continue;
            }
            sum = sum.wrapping_add(*summand);
            if row - start == runs.len() {
                sum = sum.wrapping_sub(self.summands[start]);
                start += 1;
            }
            if sum == wanted {
                return Some((start..=row).collect());
            }
        }
        None
    }

    /// The rows of these runs, if the store shows that they were once imported together. If only
    /// the first of them were, and were the last import, the file has grown since.
    fn rows_of_import(&self, runs: &[OldRun]) -> Vec<usize> {
        let ids = numbered(runs);
        let mut rows: Vec<_> = ids.iter().map_while(|id| self.row_of(id)).collect();
        let newest = rows.iter().zip(0..).max();
        let Some((&newest_row, position)) = newest else {
            return rows;
        };
        if rows.len() < runs.len() {
            rows.truncate(position + 1);
            if newest_row + 1 < self.stored.len() || !are_telling(&runs[..rows.len()]) {
                return Vec::new();
            }
        } else if !are_telling(runs) && !self.are_all_that_is_left(&rows) {
            // The store does not show where an import ended, so these may be a part of another.
            return Vec::new();
        }
        let batch = &rows[batch_start(runs, &ids, position)..=position];
        if self.was_one_batch(batch) {
            rows
        } else {
            Vec::new()
        }
    }

    /// Whether no row is live but these.
    fn are_all_that_is_left(&self, rows: &[usize]) -> bool {
        let live_among_them = rows.iter().filter(|&&row| self.is_live[row]).count();
        let live_in_all = self.is_live.iter().filter(|&&is_live| is_live).count();
        live_among_them == live_in_all
    }

    /// Whether these rows, of which the last is the newest, were sent as the start of one batch.
    ///
    /// A batch was numbered on from the newest outcome in the store. A run whose id was there
    /// already left its number unused.
    fn was_one_batch(&self, rows: &[usize]) -> bool {
        let Some(&newest_row) = rows.last() else {
            return false;
        };
        let newest_number = self.stored[newest_row].number;
        let Some(number_before) = newest_number.checked_sub(rows.len() as u64) else {
            return false;
        };
        let first_row = self
            .stored
            .partition_point(|row| row.number <= number_before);
        let is_in_place = |row: usize| {
            let position = self.stored[row].number.checked_sub(number_before + 1);
            position.and_then(|position| rows.get(position as usize)) == Some(&row)
        };
        let first = self.stored.get(first_row);
        first.is_some_and(|first| first.previous_number == number_before)
            && (first_row..=newest_row).all(is_in_place)
    }
}
