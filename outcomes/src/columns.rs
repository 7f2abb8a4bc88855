//! Tells from a table's header what each of its columns holds.

use crate::cells::column_name;

/// The headings of each role, in the order of [`Role`]. Where a table has several, the earliest
/// here is taken.
const NAMES: [(Role, &[&str]); 10] = [
    (Role::Job, &["job", "job_name", "jobname"]),
    (
        Role::Node,
        &["node", "nodelist", "nodes", "host", "hostname"],
    ),
    (
        Role::Outcome,
        &[
            "outcome",
            "state",
            "status",
            "result",
            "exit_code",
            "exitcode",
            "exit_status",
        ],
    ),
    (Role::Run, &["run", "run_id", "jobid", "job_id", "jobidraw"]),
    (Role::Gpu, &["gpu", "gpu_index", "gpu_id", "device"]),
    (Role::Uuid, &["uuid", "gpu_uuid"]),
    (
        Role::Error,
        &[
            "error",
            "message",
            "error_message",
            "error_msg",
            "error_text",
            "stderr",
        ],
    ),
    (Role::Exit, &["exit_code", "exitcode", "exit_status"]),
    (Role::Gpus, &["gpus"]),
    (Role::Resources, &["alloctres", "reqtres"]),
];
/// The roles that every table must have.
const REQUIRED: [Role; 3] = [Role::Job, Role::Node, Role::Outcome];
/// A failure decides the columns whose names start or end with these words. They are left out,
/// since they would seem to explain it.
const EFFECTS: [&str; 17] = [
    "time",
    "date",
    "timestamp",
    "start",
    "end",
    "started",
    "ended",
    "submit",
    "elapsed",
    "duration",
    "runtime",
    "seconds",
    "steps",
    "signal",
    "reason",
    "loss",
    "log",
];
/// Of sacct's hundred columns, these may be causes.
const OF_SACCT: [&str; 5] = ["partition", "user", "account", "cluster", "constraints"];

/// What a column holds, if it is not a factor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// The name of the program, which many runs share.
    Job,
    /// A node, or a hostlist.
    Node,
    /// How the run ended.
    Outcome,
    /// The name that the rows of one run share.
    Run,
    /// The indexes of the cards, or their UUIDs.
    Gpu,
    /// The card's UUID.
    Uuid,
    /// The error message.
    Error,
    /// The exit status.
    Exit,
    /// The number of GPUs.
    Gpus,
    /// Slurm's TRES, which hold the number of GPUs.
    Resources,
}

/// The header of a table.
#[derive(Default)]
pub(crate) struct Columns {
    /// Each heading, as [`column_name`] spells it.
    pub(crate) names: Vec<String>,
    /// The column of each role.
    roles: [Option<usize>; NAMES.len()],
    /// Whether the table is the output of Slurm's sacct.
    pub(crate) is_sacct: bool,
}

impl Columns {
    pub(crate) fn new(headings: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names: Vec<_> = headings
            .into_iter()
            .map(|heading| column_name(heading.as_ref()))
            .collect();
        let position = |wanted: &str| names.iter().position(|name| name == wanted);
        Self {
            roles: NAMES.map(|(_, known)| known.iter().copied().find_map(position)),
            is_sacct: position("jobname").is_some() && position("nodelist").is_some(),
            names,
        }
    }

    /// A row's cell with that role. It is empty if the table or the row has none.
    pub(crate) fn cell<'a>(&self, role: Role, row: &[&'a str]) -> &'a str {
        let cell = self.roles[role as usize].and_then(|column| row.get(column));
        cell.copied().unwrap_or("")
    }

    /// The usual headings of the required columns that the table lacks.
    pub(crate) fn missing(&self) -> Vec<&'static str> {
        NAMES
            .iter()
            .filter(|(role, _)| REQUIRED.contains(role) && self.roles[*role as usize].is_none())
            .map(|(_, names)| names[0])
            .collect()
    }

    /// A name that two columns have, if there is one.
    pub(crate) fn duplicate(&self) -> Option<&str> {
        let mut names: Vec<_> = self.names.iter().filter(|name| !name.is_empty()).collect();
        names.sort();
        let pair = names.windows(2).find(|pair| pair[0] == pair[1])?;
        Some(pair[0])
    }

    /// Whether a row is this header again, as where files were joined.
    pub(crate) fn is_repeated_in(&self, row: &[&str]) -> bool {
        let mut pairs = row.iter().zip(&self.names);
        pairs.all(|(cell, name)| column_name(cell) == *name)
    }

    /// The columns that failures may follow, each with its position.
    pub(crate) fn factors(&self) -> impl Iterator<Item = (usize, &str)> {
        let names = self.names.iter().map(String::as_str);
        names.enumerate().filter(|(_, name)| self.is_factor(name))
    }

    fn is_factor(&self, name: &str) -> bool {
        if self.is_sacct {
            return OF_SACCT.contains(&name);
        }
        let first_word = name.split('_').next().unwrap_or("");
        let last_word = name.rsplit('_').next().unwrap_or("");
        let has_role = NAMES.iter().any(|(_, known)| known.contains(&name));
        let is_effect = EFFECTS.contains(&first_word) || EFFECTS.contains(&last_word);
        !name.is_empty() && !has_role && !is_effect
    }
}
