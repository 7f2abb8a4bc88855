//! Gives each run an id that is the same in whatever file it comes, so that it is stored once.

use fleet_proto::Outcome;
use fleet_proto::digest::{hex, sha256};
use fleet_proto::outcome::{Card, Result as RunResult};
use foldhash::HashMap;
use prost::Message;

use crate::cells::lengths::{DAY_MS, SECOND_MS};
use crate::columns::Role;
use crate::records::{File, Record};

/// How much of a run's SHA-256 digest its id holds.
const DIGEST_BYTES: usize = 16;
/// What the id of a run with times starts with.
const TIMED_PREFIX: &str = "run/";

/// The part of a run's SHA-256 digest that its id holds.
pub(crate) type Digest = [u8; DIGEST_BYTES];

/// What tells a run from others, beside its content.
pub(crate) struct Origin {
    /// Its run id and job, and any times that could not be read. It may be empty.
    name: Box<str>,
    /// Runs that are alike are numbered within this. See [`scope`].
    scope: u32,
    /// Whether it has a job id from Slurm.
    is_slurms: bool,
}

impl Origin {
    pub(crate) fn of(file: File<'_>, row: usize, scope: u32) -> Self {
        let id = file.run_id(row);
        let mut name = String::new();
        if !id.is_empty() {
            name = [id, file.cell(row, Role::Job)].join("\n");
        }
        let task = file.array_task(row);
        if !task.is_empty() {
            name.push('\n');
            name.push_str(task);
        }
        let is_slurms = file.layout.is_sacct && !id.is_empty();
        let attempt = file.layout.column(Role::Attempt).filter(|_| !is_slurms);
        for &column in attempt.iter().chain(&file.layout.times.unread) {
            name.push('\n');
            name.push_str(file.sheet.cell(row, column));
        }
        Self {
            name: name.into(),
            scope,
            is_slurms,
        }
    }
}

/// The scope of a file's runs: its own number, or 0, which files share.
///
/// Two runs in two files that are alike down to their time of day are one run. If the files have
/// only dates, or no times, they are two.
pub(crate) fn scope(records: &[Record], file_number: u32) -> u32 {
    if have_times_of_day(records) {
        file_number
    } else {
        0
    }
}

/// Whether a file's runs have ids or times of day, to tell them from another file's.
pub(crate) fn can_tell_apart(file: File<'_>, records: &[Record]) -> bool {
    let has_id = |record: &Record| !file.run_id(record.row).is_empty();
    records.iter().any(has_id) || have_times_of_day(records)
}

fn have_times_of_day(records: &[Record]) -> bool {
    let moments = |record: &Record| [record.times.start_ms, record.times.end_ms];
    let has_time_of_day = |ms: u64| ms % DAY_MS >= SECOND_MS;
    records.iter().flat_map(moments).any(has_time_of_day)
}

/// Numbers the runs that are alike, in the order in which they come.
#[derive(Default)]
pub(crate) struct Identifier {
    /// How many runs have had each digest in each scope.
    times_seen: HashMap<(u32, Digest), u64>,
}

impl Identifier {
    /// Puts a run's cards in order, and gives it its id.
    pub(crate) fn identify(&mut self, mut outcome: Outcome, origin: &Origin) -> Outcome {
        outcome.cards.sort_by_cached_key(Message::encode_to_vec);
        let digest = if origin.is_slurms && outcome.start_unix_ms > 0 {
            digest(&slurm_record(&outcome), &origin.name)
        } else {
            digest(&outcome, &origin.name)
        };
        let seen = self.times_seen.entry((origin.scope, digest)).or_default();
        let has_times = [outcome.start_unix_ms, outcome.unix_ms, outcome.length_ms] != [0; 3];
        let prefix = if has_times {
            TIMED_PREFIX
        } else {
            Outcome::UNTIMED_ID_PREFIX
        };
        outcome.id = id(prefix, &digest, *seen);
        *seen += 1;
        outcome
    }
}

/// What every source says alike of one attempt of a Slurm job: the epilog, and sacct with any
/// columns.
fn slurm_record(outcome: &Outcome) -> Outcome {
    let mut nodes: Vec<_> = outcome.cards.iter().map(|card| &card.node).collect();
    nodes.dedup();
    let card = |node: &String| Card {
        node: node.clone(),
        ..Card::default()
    };
    Outcome {
        start_unix_ms: outcome.start_unix_ms,
        cards: nodes.into_iter().map(card).collect(),
        ..Outcome::default()
    }
}

/// The digest of a run whose cards are in order. Stores hold ids made of it, so it must not change.
pub(crate) fn digest(outcome: &Outcome, name: &str) -> Digest {
    let content = Outcome {
        // Every kind of failure counts as one, since a later version may class an error better.
        result: outcome.result().min(RunResult::Fail).into(),
        // It depends on which other runs the file has.
        submission: 0,
        ..outcome.clone()
    };
    let mut bytes = content.encode_to_vec();
    bytes.extend(name.as_bytes());
    sha256(&bytes).first_chunk().copied().unwrap_or_default()
}

/// The id of the run with this digest that has `earlier` runs like it.
pub(crate) fn id(prefix: &str, digest: &Digest, earlier: u64) -> String {
    format!("{prefix}{}/{earlier}", hex(digest))
}
