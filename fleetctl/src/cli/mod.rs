//! The command line. Its verbs and flags are a public contract.

mod access;
mod examples;
mod jobs;
mod reports;
mod services;
mod sites;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, ValueEnum};
use fleet_proto::{Selection, Test};
use fleet_rpc::Addresses;

pub use self::access::{Revoke, Role, Token};
pub use self::examples::with_examples;
pub use self::jobs::{Analyze, Record, Reproduce};
pub use self::reports::{Ack, Bundle, Diff, Report, View, Views};
pub use self::services::{Agent, Coordinator, Joining, Level, Limits, Service};
pub use self::sites::*;

const EXIT_STATUSES: &str = "Exit status: 0 no fault, 1 could not run, 2 wrong usage, 10 hardware, 11 code, 12 capacity, 13 environment, 14 undetermined.";

#[derive(Parser)]
#[command(name = "fleetctl", version, about = "Tests GPU fleets, and tells hardware faults from code", after_help = EXIT_STATUSES)]
pub enum Verb {
    /// Load and check every device of some nodes, and give each a verdict
    #[command(after_help = EXIT_STATUSES)]
    BurnIn(BurnIn),
    /// Say from a failed job's logs what caused it, and what to do
    #[command(after_help = EXIT_STATUSES)]
    Triage(Triage),
    /// Run a failing job on a suspect and on controls, and find what its failure follows
    #[command(after_help = EXIT_STATUSES)]
    Reproduce(Reproduce),
    /// Run a job, watch its machine meanwhile, and explain it if it dies. The exit status is the job's
    Record(Record),
    /// Find what the failures of many past jobs follow
    #[command(after_help = EXIT_STATUSES)]
    Analyze(Analyze),
    /// Show one card's life: its slots, burn-ins, Xids and failed jobs
    History {
        /// A UUID or its start, a serial, or an id such as n01/gpu0
        #[arg(value_name = "DEVICE")]
        card: String,
        #[command(flatten)]
        client: Client,
    },
    /// Say what an Xid, a CUDA error or a finding code means
    Explain(Explain),
    /// List the nodes and their GPUs
    Nodes {
        /// Only these: `all`, a hostlist or labels
        #[arg(long, default_value = "all", value_parser = selection, value_name = "SELECTION")]
        nodes: String,
        #[command(flatten)]
        client: Client,
    },
    /// List the suites of tests, or print one
    Suites {
        /// A suite that ships, or a file to check
        name: Option<String>,
        #[arg(long, value_enum, default_value = "text", ignore_case = true)]
        format: Format,
    },
    /// List the runs, newest first
    Runs {
        /// Show at most this many; 0 is all
        #[arg(long, default_value_t = 20)]
        limit: u32,
        #[command(flatten)]
        client: Client,
    },
    /// Print a run's report, or with --latest the state of every card
    Report(Report),
    /// Say what broke, what was mended and what slowed between two burn-ins
    Diff(Diff),
    /// Silence an open finding, with a reason and an end date
    Ack(Ack),
    /// Pack the evidence against one card, for a return request
    Bundle(Bundle),
    /// Follow a run to its end, and print its report. Ctrl-C leaves it running
    Watch {
        /// A run's number, or `latest`
        #[arg(default_value = "latest", value_parser = run_id)]
        run: u64,
        #[command(flatten)]
        client: Connection,
        #[command(flatten)]
        views: Views,
    },
    /// Stop a run's load everywhere, and keep its results so far
    Cancel {
        /// A run's number, or `latest`
        #[arg(value_parser = run_id)]
        run: u64,
        #[command(flatten)]
        client: Client,
    },
    /// Serve a fleet's agents and operators, and store their runs
    Coordinator(Coordinator),
    /// Serve a coordinator from this node
    Agent(Agent),
    /// Give this node's last verdict at once, for Slurm, node-problem-detector or Nagios
    Health(Health),
    /// Check this machine's driver, permissions, clock and way to the coordinator
    Doctor(Doctor),
    /// Have this node's agent close its cards, so that they can be reset
    LetGo(LetGo),
    /// Drain or taint the nodes with a confirmed failure, and return those that have passed since
    Quarantine(Quarantine),
    /// Store a Slurm job's outcome for `analyze`. It is for EpilogSlurmctld, and always exits with 0
    Epilog(Connection),
    /// Make a token, and print the command that joins a node or logs a person in with it
    Token(Token),
    /// Trade a token for your own certificate
    Login {
        #[command(flatten)]
        remote: Remote,
        #[command(flatten)]
        joining: Joining,
    },
    /// List the tokens and the certificates
    Access(Client),
    /// Revoke a token, or the certificates of nodes or of a user, at once
    Revoke(Revoke),
    /// List who changed what
    Audit {
        /// Show the newest so many; 0 is all
        #[arg(long, default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        client: Client,
    },
    /// Drop retired nodes, so that `--nodes all` no longer expects them
    Forget {
        #[arg(value_parser = node_names, value_name = "HOSTLIST")]
        nodes: String,
        #[command(flatten)]
        client: Client,
    },
    /// Copy a coordinator's SQLite store, while it runs or not
    Backup {
        /// A new file
        file: PathBuf,
        /// The coordinator's [default: ~/.local/state/fleetctl/coordinator]
        #[arg(long, env = "FLEETCTL_DATA_DIR", value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Print the report's JSON Schema
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
    /// What --ssh and --srun start
    #[command(hide = true)]
    TemporaryAgent(TemporaryAgent),
    /// Carries a detached run when no coordinator is configured
    #[command(hide = true)]
    Background { data_dir: PathBuf },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Devices {
    #[value(alias = "gpus")]
    Gpu,
    Host,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options")]
pub struct Remote {
    /// HOST:PORT, several between commas, or unix:PATH. With none, this machine alone
    #[arg(long, env = "FLEETCTL_COORDINATOR", value_name = "ADDR")]
    pub coordinator: Option<Addresses>,
    /// Your key and certificate [default: where `fleetctl login` put them]
    #[arg(long, env = "FLEETCTL_CREDENTIALS", value_name = "FILE")]
    pub credentials: Option<PathBuf>,
}

#[derive(Args)]
pub struct Connection {
    #[command(flatten)]
    pub remote: Remote,
    /// Where runs are stored when no coordinator is given [default: ~/.local/state/fleetctl/local/NODE]
    #[arg(long, env = "FLEETCTL_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct Client {
    #[command(flatten)]
    pub connection: Connection,
    /// With `json`, stdout holds the JSON and nothing else
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: Format,
}

impl std::ops::Deref for Client {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

#[derive(Args)]
pub struct BurnIn {
    /// `all`, a hostlist such as gpu[01-16,20], or labels such as rack=r1
    #[arg(long, required_unless_present_any = ["only", "retest", "ssh", "srun"], value_parser = selection, value_name = "SELECTION")]
    pub nodes: Vec<String>,
    /// Only these devices: ids such as n02/gpu1, UUIDs, or whole nodes
    #[arg(long, value_delimiter = ',', value_name = "DEVICE")]
    pub only: Vec<String>,
    /// Repeat whatever did not pass in this run, or `latest`, with its suite and seed
    #[arg(long, value_parser = run_id, conflicts_with_all = ["nodes", "expect_nodes", "suite", "tests", "devices"], value_name = "RUN")]
    pub retest: Option<u64>,
    /// Nodes that ought to exist. One that never joined is reported as untested
    #[arg(long, value_parser = node_names, value_name = "HOSTLIST")]
    pub expect_nodes: Vec<String>,
    /// What to test on each node
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "gpu,host",
        ignore_case = true
    )]
    pub devices: Vec<Devices>,
    /// quick, standard, soak, acceptance, or a TOML file. `fleetctl suites` shows them
    #[arg(long, default_value = "quick")]
    pub suite: String,
    /// The time budget of each device, such as 90s or 2h, in place of the suite's
    #[arg(long, value_parser = duration)]
    pub duration: Option<Duration>,
    /// Only these tests, such as heat,march,tensor-bf16
    #[arg(long, value_delimiter = ',')]
    pub tests: Vec<Test>,
    /// Decides all test data [default: a random one, which the report gives]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Load at most this many nodes at once
    #[arg(long, value_name = "NODES", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_parallel: Option<u32>,
    /// The time between the starts of two nodes
    #[arg(long, default_value = "50ms", value_parser = duration, value_name = "DURATION")]
    pub stagger: Duration,
    /// Print the plan, and start nothing
    #[arg(long, conflicts_with_all = ["detach", "output"])]
    pub dry_run: bool,
    /// Test the idle cards of a node that has a busy one
    #[arg(long)]
    pub share_node: bool,
    /// Print the run's number and return. `fleetctl watch` follows it
    #[arg(long, conflicts_with = "output")]
    pub detach: bool,
    /// Do not ask before loading several nodes
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    pub client: Connection,
    #[command(flatten)]
    pub views: Views,
}

#[derive(Args)]
pub struct Triage {
    /// Logs, or folders of them, plain or compressed. With none, or `-`, standard input
    pub files: Vec<PathBuf>,
    /// Also read what these nodes' agents have seen: `all`, a hostlist or labels
    #[arg(long, value_parser = selection, value_name = "SELECTION")]
    pub nodes: Option<String>,
    /// How far back to look on the nodes
    #[arg(long, default_value = "2h", value_parser = duration, requires = "nodes")]
    pub since: Duration,
    /// A TOML file of your own signatures. Repeat it for more
    #[arg(long, value_name = "FILE")]
    pub rules: Vec<PathBuf>,
    #[command(flatten)]
    pub remote: Remote,
    /// Where this machine's kernel log is, when it is the one that is read
    #[arg(long, env = KERNEL_LOG_VARIABLE, default_value = DEFAULT_KERNEL_LOG, value_name = "FILE")]
    pub kernel_log: PathBuf,
    #[command(flatten)]
    pub views: Views,
}

#[derive(Args)]
pub struct Explain {
    /// Such as `xid 79`, `700`, `cudaErrorIllegalAddress` or `card-lost`. With none, every finding code
    pub what: Vec<String>,
    /// A TOML file of your own findings. Repeat it for more
    #[arg(long, value_name = "FILE")]
    pub rules: Vec<PathBuf>,
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: Format,
}

/// The agent inside a command has no flags, and reads these too.
pub const NODE_VARIABLE: &str = "FLEETCTL_NODE";
pub const SYSFS_VARIABLE: &str = "FLEETCTL_SYSFS";
pub const KERNEL_LOG_VARIABLE: &str = "FLEETCTL_KERNEL_LOG";
pub const STATE_VARIABLE: &str = "FLEETCTL_STATE_DIR";
pub const LOCK_VARIABLE: &str = "FLEETCTL_LOCK_DIR";
pub const TIMINGS_VARIABLE: &str = "FLEETCTL_TIMINGS";
pub const DEFAULT_LOCK_DIR: &str = "/run/lock/fleetctl";
pub const DEFAULT_SYSFS: &str = "/sys";
pub const DEFAULT_KERNEL_LOG: &str = "/dev/kmsg";

fn selection(text: &str) -> Result<String, String> {
    text.parse::<Selection>().map(|_| text.into())
}

fn node_names(text: &str) -> Result<String, String> {
    if text.trim().parse::<u32>().is_ok() {
        return Err(format!(
            "it takes names and not a count, such as gpu[1-{}]",
            text.trim()
        ));
    }
    Selection::parse_names(text).map(|_| text.into())
}

/// The API calls the newest run 0.
fn run_id(text: &str) -> Result<u64, String> {
    match text {
        "latest" => Ok(0),
        _ => text
            .parse()
            .ok()
            .filter(|&id| id > 0)
            .ok_or("give a number from `fleetctl runs`, or `latest`".into()),
    }
}

pub fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// In lower case, because humantime reads "10M" as ten months.
pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| "give a number with its unit, such as 90s, 15m or 2h".into())
}
