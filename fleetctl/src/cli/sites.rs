//! The arguments that fit fleetctl into a site: its scheduler, its SSH, and its nodes' own checks.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::*;

#[derive(Args)]
#[command(next_help_heading = "Reaching the nodes")]
pub struct Reach {
    /// Start temporary agents on these hosts, through your own ssh. No coordinator is used
    #[arg(long, value_parser = node_names, conflicts_with_all = ["srun", "detach"], value_name = "HOSTLIST")]
    pub ssh: Option<String>,
    /// The same through srun, on the nodes of this allocation. It is the default there, if no coordinator is configured
    #[arg(long, conflicts_with = "detach")]
    pub srun: bool,
    /// Where fleetctl is on those nodes [default: ssh sends this binary, and srun uses its path]
    #[arg(long, env = "FLEETCTL_REMOTE_BINARY", value_name = "PATH")]
    pub remote_binary: Option<String>,
    /// Under Slurm, also load nodes that someone else has drained, for as long as they stay so
    #[arg(long)]
    pub on_drained: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SchedulerKind {
    Slurm,
    #[value(alias = "k8s")]
    Kubernetes,
}

#[derive(Args)]
#[command(next_help_heading = "Scheduler")]
pub struct Scheduling {
    /// The scheduler whose jobs are kept off, by drains or by taints
    #[arg(long, env = "FLEETCTL_SCHEDULER", value_enum, ignore_case = true)]
    pub scheduler: Option<SchedulerKind>,
    /// Quarantine stops if more than this share of the nodes would be out
    #[arg(long, env = "FLEETCTL_MAX_QUARANTINED", default_value = "10", value_parser = percent, value_name = "PERCENT")]
    pub max_quarantined: u8,
    /// The folder of a Kubernetes service account, with ca.crt and token
    #[arg(
        long,
        env = "FLEETCTL_KUBERNETES_ACCOUNT",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount",
        value_name = "DIR"
    )]
    pub kubernetes_account: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum QuarantineMode {
    Off,
    DryRun,
    On,
}

#[derive(Args)]
pub struct Quarantine {
    /// Say what would be done, and do nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub scheduling: Scheduling,
    #[command(flatten)]
    pub client: Client,
}

/// Where a standing agent on this node keeps its things.
#[derive(Args)]
pub struct OwnAgent {
    /// This node's name [default: the host name up to its first dot]
    #[arg(long, env = NODE_VARIABLE)]
    pub name: Option<String>,
    /// For the agent's certificate, and results that wait to be sent [default: ~/.local/state/fleetctl/agent/NODE]
    #[arg(long, env = STATE_VARIABLE, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Where the agent keeps its last verdict, for anyone to read [default: in --state-dir]
    #[arg(long, env = "FLEETCTL_STATUS_FILE", value_name = "FILE")]
    pub status_file: Option<PathBuf>,
}

/// What an agent reads of its node.
#[derive(Args)]
pub struct NodePaths {
    /// Where the host's /sys is mounted
    #[arg(long, env = SYSFS_VARIABLE, default_value = DEFAULT_SYSFS, value_name = "DIR")]
    pub sysfs: PathBuf,
    /// The host's kernel log: the device, or a file that it is copied to
    #[arg(long, env = KERNEL_LOG_VARIABLE, default_value = DEFAULT_KERNEL_LOG, value_name = "FILE")]
    pub kernel_log: PathBuf,
    /// For the lock on each card, which all agents of the node share
    #[arg(long, env = LOCK_VARIABLE, default_value = DEFAULT_LOCK_DIR, value_name = "DIR")]
    pub lock_dir: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Asker {
    /// 0 pass, 1 suspect, 2 fail, 3 untested or not known
    Nagios,
    /// node-problem-detector: 0 pass, 1 suspect or fail, 2 untested or not known
    Npd,
    /// 1 for a confirmed failure of the hardware, and otherwise 0
    Slurm,
    /// 0 while this container's agent or coordinator is alive, whatever the verdict
    Container,
}

#[derive(Args)]
pub struct Health {
    /// Whose exit statuses to use
    #[arg(
        long = "for",
        value_enum,
        default_value = "nagios",
        ignore_case = true,
        value_name = "CALLER"
    )]
    pub asker: Asker,
    #[command(flatten)]
    pub agent: OwnAgent,
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: Format,
}

#[derive(Args)]
pub struct LetGo {
    /// It takes them up again after this long
    #[arg(long = "for", default_value = "10m", value_parser = duration, value_name = "DURATION")]
    pub time: Duration,
    /// Take them up again now
    #[arg(long, conflicts_with = "time")]
    pub resume: bool,
    #[command(flatten)]
    pub agent: OwnAgent,
}

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    pub agent: OwnAgent,
    #[command(flatten)]
    pub paths: NodePaths,
    #[command(flatten)]
    pub remote: Remote,
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: Format,
}

#[derive(Args)]
pub struct TemporaryAgent {
    #[arg(long)]
    pub name: Option<String>,
    /// Of the machine that srun was started on. With none, standard input and output are the connection.
    #[arg(long)]
    pub port: Option<u16>,
    /// The deadlines of the command that started it, since ssh passes no variables on.
    #[arg(long)]
    pub timings: Option<fleet_proto::Timings>,
    #[command(flatten)]
    pub joining: Joining,
}

#[derive(Clone)]
pub struct Invite {
    pub role: fleet_proto::Role,
    /// A folder, or `secret:NAME`.
    pub place: String,
}

pub fn invite(text: &str) -> Result<Invite, String> {
    match text.split_once('=').filter(|it| !it.1.is_empty()) {
        Some(("agent", place)) => Ok(Invite {
            role: fleet_proto::Role::Agent,
            place: place.into(),
        }),
        Some(("operator", place)) => Ok(Invite {
            role: fleet_proto::Role::Operator,
            place: place.into(),
        }),
        _ => Err("give agent= or operator=, and then a folder or secret:NAME".into()),
    }
}

fn percent(text: &str) -> Result<u8, String> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|&percent| percent <= 100)
        .ok_or("give a whole percentage, such as 10".into())
}
