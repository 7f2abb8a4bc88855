//! What each column of a table is.

/// The earlier a name, the better its claim.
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
/// A failure decides these, so they would seem to explain it.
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

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Job,
    Node,
    Outcome,
    Run,
    Gpu,
    Uuid,
    Error,
    Exit,
    Gpus,
    /// Slurm's TRES, which hold the number of GPUs.
    Resources,
}

pub struct Columns {
    pub names: Vec<String>,
    roles: [Option<usize>; NAMES.len()],
}

impl Columns {
    pub fn new(names: Vec<String>) -> Self {
        let roles = NAMES.map(|(_, known)| {
            known
                .iter()
                .find_map(|known| names.iter().position(|name| name == known))
        });
        Self { names, roles }
    }

    pub fn of(&self, role: Role) -> Option<usize> {
        self.roles[role as usize]
    }

    pub fn missing(&self) -> Vec<&'static str> {
        NAMES[..3]
            .iter()
            .filter(|(role, _)| self.of(*role).is_none())
            .map(|(_, names)| names[0])
            .collect()
    }

    pub fn is_sacct(&self) -> bool {
        ["jobname", "nodelist"]
            .iter()
            .all(|wanted| self.names.iter().any(|name| name == wanted))
    }

    /// The columns that failures may follow.
    pub fn factors(&self) -> impl Iterator<Item = (usize, &str)> {
        let is_factor = |name: &str| {
            let first = name.split('_').next().unwrap_or("");
            let last = name.rsplit('_').next().unwrap_or("");
            let has_role = NAMES.iter().any(|(_, known)| known.contains(&name));
            let is_effect = name.is_empty() || EFFECTS.contains(&first) || EFFECTS.contains(&last);
            !has_role && !is_effect && (!self.is_sacct() || OF_SACCT.contains(&name))
        };
        self.names
            .iter()
            .map(String::as_str)
            .enumerate()
            .filter(move |(_, name)| is_factor(name))
    }
}
