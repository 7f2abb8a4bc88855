//! The headings under which people and programs put each thing that a run has.

/// What a column holds, if it is more than a factor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// The name of the program, which many runs share.
    Job,
    /// A node, or a list of them.
    Node,
    /// How the run ended, as a word or an exit code.
    Outcome,
    /// True if the run passed.
    Passed,
    /// True if the run failed.
    Failed,
    /// The name that the rows of one run share.
    Run,
    /// Which task of its array the run was.
    ArrayTask,
    /// Which of a job's attempts the run was.
    Attempt,
    /// The indexes of the cards, or their UUIDs.
    Gpu,
    /// The cards' UUIDs.
    Uuid,
    /// The error message.
    Error,
    /// The exit status.
    Exit,
    /// The number of GPUs.
    Gpus,
    /// Slurm's TRES or GRES, which hold the number of GPUs.
    Resources,
    /// Who ran it.
    User,
    /// The node that went down under it.
    FailedNode,
}

impl Role {
    pub(crate) const ALL: [Self; 16] = [
        Self::Job,
        Self::Node,
        Self::Outcome,
        Self::Passed,
        Self::Failed,
        Self::Run,
        Self::ArrayTask,
        Self::Attempt,
        Self::Gpu,
        Self::Uuid,
        Self::Error,
        Self::Exit,
        Self::Gpus,
        Self::Resources,
        Self::User,
        Self::FailedNode,
    ];

    /// What the report calls it.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Job => "job",
            Self::Node => "node",
            Self::Outcome | Self::Passed | Self::Failed => "outcome",
            Self::Run => "run",
            Self::ArrayTask => "array_task",
            Self::Attempt => "attempt",
            Self::Gpu => "gpu",
            Self::Uuid => "uuid",
            Self::Error => "error",
            Self::Exit => "exit_code",
            Self::Gpus | Self::Resources => "gpus",
            Self::User => "user",
            Self::FailedNode => "failed_node",
        }
    }

    /// The headings that can mean nothing else, the best first. They are never factors.
    fn plain_names(self) -> &'static str {
        match self {
            Self::Job => "job job_name jobname",
            Self::Node => "node nodelist nodes host hostname",
            Self::Outcome => "outcome state status result exit_code exitcode exit_status",
            Self::Passed => "success succeeded successful is_success passed pass ok",
            Self::Failed => "failed is_failed fail failure crashed",
            Self::Run => "run run_id jobid job_id jobidraw",
            Self::ArrayTask => "",
            Self::Attempt => "attempt attempt_id attempt_number restarts restart_count",
            Self::Gpu => "gpu gpu_index gpu_id device",
            Self::Uuid => "uuid gpu_uuid",
            Self::Error => "error message error_message error_msg error_text stderr",
            Self::Exit => "exit_code exitcode exit_status",
            Self::Gpus => "gpus",
            Self::Resources => "alloctres reqtres",
            Self::User => {
                "user username user_name owner job_owner submitter submitted_by uid user_id userid"
            }
            Self::FailedNode => "failednode failed_node",
        }
    }

    /// The headings that serve if there is no plain one. Beside one, they are factors.
    fn other_names(self) -> &'static str {
        match self {
            Self::Job => "name program application app workload experiment script",
            Self::Node => {
                "node_name nodename node_list host_name hosts hostnames hostlist exec_host machine \
                 machine_name server node_id"
            }
            Self::Outcome => {
                "job_state job_status final_state stat phase return_code returncode rc"
            }
            Self::Run => "runid slurm_job_id",
            Self::ArrayTask => {
                "array_task array_task_id arraytaskid array_index array_idx slurm_array_task_id"
            }
            Self::Gpu => {
                "gpu_ids gpu_idx gpu_indices gpu_indexes gpu_list devices device_id device_ids \
                 cuda_visible_devices gres_detail"
            }
            Self::Uuid => "uuids gpu_uuids",
            Self::Error => "fault fault_type error_type",
            Self::Exit => "return_code returncode rc",
            Self::Gpus => "num_gpus n_gpus ngpus gpu_count gpu_num",
            Self::Resources => "alloc_tres tres_alloc allocgres reqgres",
            Self::Passed | Self::Failed | Self::Attempt | Self::User | Self::FailedNode => "",
        }
    }

    /// The columns whose headings fit the role, the best first.
    pub(crate) fn candidates(self, names: &[String]) -> impl Iterator<Item = usize> {
        columns_named(names, self.plain_names()).chain(columns_named(names, self.other_names()))
    }
}

/// In a table with no outcome, a column with one of these names shows that its rows are failures.
pub(crate) const FAULT_NAMES: &str = "error error_message error_msg error_text error_type fault \
                                      fault_type failure failure_type failure_reason xid";
/// A failure decides the columns whose names start or end with these words. They are left out,
/// since they would seem to explain it.
const EFFECTS: &str = "time date timestamp start end started ended submit elapsed duration runtime \
                       seconds steps signal reason loss log";
/// Of sacct's hundred columns, these may be causes, beside the user.
const OF_SACCT: &str = "partition account cluster constraints";

/// Whether a list of words with spaces between them has this one.
pub(crate) fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|listed| listed == word) && !word.is_empty()
}

/// The columns that have the names in a list, in the list's order.
pub(crate) fn columns_named(names: &[String], list: &'static str) -> impl Iterator<Item = usize> {
    let wanted = list.split_ascii_whitespace();
    wanted.filter_map(|wanted| names.iter().position(|name| name == wanted))
}

/// Whether the header is that of Slurm's sacct.
pub(crate) fn is_sacct(names: &[String]) -> bool {
    let has = |list| columns_named(names, list).next().is_some();
    let has_only_ids = has("jobid jobidraw") && !has("job job_name");
    has("nodelist") && (has("jobname") || has_only_ids)
}

/// The usual headings of the columns that every table needs, and that this header lacks.
pub(crate) fn missing(names: &[String]) -> Vec<&'static str> {
    let has = |role: Role| role.candidates(names).next().is_some();
    let lists_faults = columns_named(names, FAULT_NAMES).next().is_some();
    let mut missing = Vec::new();
    if !has(Role::Node) {
        missing.push("node");
    }
    if !(has(Role::Outcome) || has(Role::Passed) || has(Role::Failed) || lists_faults) {
        missing.push("outcome");
    }
    missing
}

/// Whether failures may follow a column of this name that serves in no role.
pub(crate) fn may_be_factor(name: &str, is_sacct: bool) -> bool {
    if is_sacct {
        return is_among(name, OF_SACCT);
    }
    let first_word = name.split('_').next().unwrap_or("");
    let last_word = name.rsplit('_').next().unwrap_or("");
    let is_effect = is_among(first_word, EFFECTS) || is_among(last_word, EFFECTS);
    let mut roles = Role::ALL.iter();
    let has_role = roles.any(|role| is_among(name, role.plain_names()));
    !name.is_empty() && !has_role && !is_effect
}
