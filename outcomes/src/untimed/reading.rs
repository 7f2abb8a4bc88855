//! Reads a file as fleetctl did before it kept times, faults and all, to get the same digests.
//!
//! Stores hold those digests, so nothing here may follow the rest of the crate as that improves.

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::outcome_table::OutcomeTable;
use fleet_proto::{hostlist, text};
use foldhash::HashMap;
use prost::Message;

use crate::cells;
use crate::columns::{columns_named, is_among};
use crate::failures::Classifier;
use crate::identity::{self, Digest};
use crate::rows::RunSize;
use crate::sheet::{MAX_ROWS, Sheet};

const JOB: &str = "job job_name jobname";
const NODE: &str = "node nodelist nodes host hostname";
const OUTCOME: &str = "outcome state status result exit_code exitcode exit_status";
const RUN: &str = "run run_id jobid job_id jobidraw";
const GPU: &str = "gpu gpu_index gpu_id device";
const UUID: &str = "uuid gpu_uuid";
const ERROR: &str = "error message error_message error_msg error_text stderr";
const EXIT: &str = "exit_code exitcode exit_status";
const GPUS: &str = "gpus";
const RESOURCES: &str = "alloctres reqtres";
const ROLES: [&str; 10] = [
    JOB, NODE, OUTCOME, RUN, GPU, UUID, ERROR, EXIT, GPUS, RESOURCES,
];
const NO_FACTORS: &str = "time date timestamp start end started ended submit elapsed duration \
                          runtime seconds steps signal reason loss log";
const SACCT_FACTORS: &str = "partition user account cluster constraints";
const MEASURES: &str = "memory_mib temp_c";
const RESULTS: [(RunResult, &str); 4] = [
    (
        RunResult::Pass,
        "pass passed ok success succeeded completed complete",
    ),
    (
        RunResult::Fail,
        "fail failed failure error crash crashed hang node_fail boot_fail",
    ),
    (RunResult::OutOfMemory, "out_of_memory oom oomkilled"),
    (
        RunResult::NoEvidence,
        "cancelled canceled timeout deadline preempted pending running requeued resizing revoked \
         suspended skipped",
    ),
];
const ERROR_CHARS: usize = 2000;

/// One run, as it was stored.
pub(super) struct OldRun {
    pub(super) digest: Digest,
    /// Its size without its id.
    pub(super) bytes: usize,
    /// Whether it has a run id.
    pub(super) is_named: bool,
    pub(super) has_failed: bool,
}

/// One file, as it was stored. A file that was refused has no runs.
#[derive(Default)]
pub(super) struct OldFile {
    pub(super) runs: Vec<OldRun>,
    pub(super) is_sacct: bool,
}

/// The names of the columns, with those that are not in the list left blank.
pub(super) fn only(names: &[String], list: &str) -> Vec<String> {
    let kept = |name: &String| is_among(name, list).then(|| name.clone());
    let names = names.iter().map(kept);
    names.map(Option::unwrap_or_default).collect()
}

/// Reads the sheet's columns under these `names`.
pub(super) fn read(
    sheet: &Sheet,
    names: &[String],
    ignored: &[String],
    classifier: &mut Classifier<'_>,
) -> OldFile {
    let mut reader = Reader::new(sheet, names, ignored);
    if (0..sheet.rows()).any(|row| reader.add_row(row, classifier).is_none()) {
        return OldFile::default();
    }
    if !ignored.iter().any(|name| name == GPUS) {
        let gpus_of = |run: u32| reader.sizes[run as usize].gpus();
        reader.table.fill(GPUS, gpus_of);
    }
    reader.into_file()
}

struct Reader<'a> {
    sheet: &'a Sheet,
    /// The column of each of [`ROLES`].
    roles: [Option<usize>; ROLES.len()],
    is_sacct: bool,
    /// Each factor's column in the sheet and in the table.
    factors: Vec<(usize, usize)>,
    table: OutcomeTable,
    sizes: Vec<RunSize>,
    run_of_name: HashMap<String, u32>,
}

impl<'a> Reader<'a> {
    fn new(sheet: &'a Sheet, names: &[String], ignored: &[String]) -> Self {
        let is_sacct = columns_named(names, "jobname nodelist").count() == 2;
        let mut table = OutcomeTable::default();
        let mut factors = Vec::new();
        for (column, name) in names.iter().enumerate() {
            if is_factor(name, is_sacct) && !ignored.contains(name) {
                factors.push((column, table.column(name)));
            }
        }
        Self {
            sheet,
            roles: ROLES.map(|list| columns_named(names, list).next()),
            is_sacct,
            factors,
            table,
            sizes: Vec::new(),
            run_of_name: HashMap::default(),
        }
    }

    /// `None` if the row made the file be refused.
    fn add_row(&mut self, row: usize, classifier: &mut Classifier<'_>) -> Option<()> {
        let sheet = self.sheet;
        let [
            job,
            nodes,
            outcome,
            id,
            gpus,
            uuid,
            error,
            exit,
            size,
            resources,
        ] = self.roles.map(|column| sheet.cell_in(row, column));
        if self.is_sacct && (id.contains('.') || nodes.starts_with("None")) {
            return Some(());
        }
        let mut result = result(outcome).filter(|_| !job.is_empty() && !nodes.is_empty())?;
        let mut message = String::new();
        if result == RunResult::Fail {
            message = text::shorten(error, ERROR_CHARS);
            let status = cells::status(outcome).or(cells::status(exit));
            result = classifier.kind_of_failure(&message, status);
        }
        let run = match id.split_once('_').filter(|_| self.is_sacct) {
            Some((array, _)) => self.run(&format!("{array} {nodes} {}", result as i32), job),
            None => self.run(id, job),
        };
        let mut resources = resources.split(',');
        let of_slurm = resources.find_map(|part| part.strip_prefix("gres/gpu="));
        self.sizes[run as usize].stated = of_slurm.unwrap_or(cells::whole(size)).parse().ok();

        let nodes = if nodes.contains([',', '[']) {
            hostlist::expand(nodes).ok()?
        } else {
            vec![nodes.into()]
        };
        for node in &nodes {
            for gpu in cells::whole(cells::known(gpus)).split(',') {
                if self.table.rows() >= MAX_ROWS {
                    return None;
                }
                self.table.add_row(run, result, &message);
                self.table.set(OutcomeTable::JOB, job);
                self.set_card(run, node, gpu.trim(), cells::known(uuid));
                self.set_factors(row)?;
            }
        }
        Some(())
    }

    fn run(&mut self, id: &str, job: &str) -> u32 {
        let mut add_run = || {
            self.sizes.push(RunSize::default());
            self.table.add_run()
        };
        if id.is_empty() {
            return add_run();
        }
        let known = self.run_of_name.entry([id, job].join("\n"));
        *known.or_insert_with(add_run)
    }

    fn set_card(&mut self, run: u32, node: &str, gpu: &str, uuid: &str) {
        let is_uuid = gpu.len() > "GPU-12345678".len() && gpu.starts_with("GPU-");
        let (index, uuid) = if is_uuid { ("", gpu) } else { (gpu, uuid) };
        self.table.set(OutcomeTable::NODE, node);
        self.table.set(OutcomeTable::UUID, uuid);
        if !index.is_empty() {
            let last_digits = index.rsplit(|letter: char| !letter.is_ascii_digit()).next();
            let number = last_digits.filter(|digits| !digits.is_empty() && !index.contains('.'));
            let device = format!("{node}/gpu{}", number.unwrap_or(index));
            self.table.set(OutcomeTable::DEVICE, &device);
        }
        self.sizes[run as usize].counted += u32::from(!index.is_empty() || !uuid.is_empty());
    }

    fn set_factors(&mut self, row: usize) -> Option<()> {
        for &(source, column) in &self.factors {
            let value = cells::known(self.sheet.cell(row, source));
            if is_among(&self.sheet.names[source], MEASURES) {
                self.table.set(column, &cells::measure(value)?);
            } else {
                self.table.set(column, value);
            }
        }
        Some(())
    }

    fn into_file(self) -> OldFile {
        let mut names = vec![""; self.table.runs()];
        for (name, &run) in &self.run_of_name {
            names[run as usize] = name;
        }
        let mut runs = Vec::new();
        for (run, mut outcome) in self.table.outcomes() {
            outcome.cards.sort_by_cached_key(Message::encode_to_vec);
            let name = names[run as usize];
            runs.push(OldRun {
                digest: identity::digest(&outcome, name),
                bytes: outcome.encoded_len(),
                is_named: !name.is_empty(),
                has_failed: outcome.result() > RunResult::Pass,
            });
        }
        OldFile {
            runs,
            is_sacct: self.is_sacct,
        }
    }
}

fn is_factor(name: &str, is_sacct: bool) -> bool {
    if is_sacct {
        return is_among(name, SACCT_FACTORS);
    }
    let outer_words = [name.split('_').next(), name.rsplit('_').next()];
    let mut outer_words = outer_words.into_iter().flatten();
    !name.is_empty()
        && !ROLES.iter().any(|list| is_among(name, list))
        && !outer_words.any(|word| is_among(word, NO_FACTORS))
}

fn result(text: &str) -> Option<RunResult> {
    let word = text.split([' ', '+']).next()?.to_ascii_lowercase();
    let named = RESULTS.iter().find(|(_, words)| is_among(&word, words));
    match (named, cells::status(text)) {
        (Some(&(result, _)), _) => Some(result),
        (None, Some(0)) => Some(RunResult::Pass),
        (None, status) => status.map(|_| RunResult::Fail),
    }
}
