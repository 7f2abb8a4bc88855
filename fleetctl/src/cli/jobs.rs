//! The flags of the verbs that are about users' jobs.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use fleet_proto::reproduce_spec::Variable;

use super::{Connection, Reach, Views, duration, selection};

#[derive(Args)]
pub struct Reproduce {
    /// Where trials may run: `all`, a hostlist or labels
    #[arg(long, default_value = "all", value_parser = selection, value_name = "SELECTION")]
    pub nodes: Vec<String>,
    /// The card or node in doubt: an id such as n02/gpu1, a UUID or a node. With none, one is looked for
    #[arg(long, value_delimiter = ',', value_name = "DEVICE")]
    pub suspect: Vec<String>,
    /// How many cards of one node the job uses. Smaller groups are tried to narrow a failure down
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub gpus: u32,
    /// Run the job at most this often
    #[arg(long, default_value_t = 200)]
    pub max_trials: u32,
    /// Stop each trial after this long. It then counts as a pass
    #[arg(long, value_parser = duration)]
    pub timeout: Option<Duration>,
    /// The failure is a hang: a trial that reaches --timeout has failed
    #[arg(long, requires = "timeout")]
    pub hang: bool,
    /// Stop altogether after this long
    #[arg(long, value_parser = duration)]
    pub duration: Option<Duration>,
    /// Add trials on a card that is heated first
    #[arg(long)]
    pub heat: bool,
    /// Try the job with each value of an environment variable. Repeat it for more
    #[arg(long, value_parser = variable, value_name = "NAME=A,B")]
    pub vary: Vec<Variable>,
    /// Add one trial under compute-sanitizer, where that is installed
    #[arg(long)]
    pub sanitize: bool,
    /// Fail a trial whose standard output differs from that of other cards of its model
    #[arg(long)]
    pub compare_output: bool,
    /// Run up to this many trials at once, on different cards
    #[arg(long, num_args = 0..=1, default_value_t = 1, default_missing_value = "8", value_parser = clap::value_parser!(u32).range(1..=256), value_name = "TRIALS")]
    pub parallel: u32,
    /// Use the idle cards of a node that has a busy one
    #[arg(long)]
    pub share_node: bool,
    /// Print the run's number and return. `fleetctl watch` follows it
    #[arg(long, conflicts_with = "output")]
    pub detach: bool,
    /// Do not ask before running the job
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    pub client: Connection,
    #[command(flatten)]
    pub views: Views,
    /// The job. It gets this directory and environment, and no shell
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct Record {
    /// What `analyze` calls the job [default: its program and script]
    #[arg(long)]
    pub name: Option<String>,
    #[command(flatten)]
    pub client: Connection,
    #[command(flatten)]
    pub views: Views,
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct Analyze {
    /// CSV, TSV, JSON lines or `sacct --parsable2`; `-` is standard input. With none, the stored outcomes
    pub files: Vec<PathBuf>,
    /// Put the tables in the store, and judge nothing. A run that is there already counts once
    #[arg(long, requires = "files", conflicts_with = "output")]
    pub import: bool,
    /// Columns to leave out
    #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
    pub ignore: Vec<String>,
    #[command(flatten)]
    pub client: Connection,
    #[command(flatten)]
    pub views: Views,
}

fn variable(text: &str) -> Result<Variable, String> {
    let (name, values) = text.split_once('=').unwrap_or((text, ""));
    let values: Vec<String> = values.split(',').map(Into::into).collect();
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    match values.iter().any(|value| *value != values[0]) {
        true if is_name => Ok(Variable {
            name: name.into(),
            values,
        }),
        _ => Err("give a variable and two or more values, such as BATCH=2,4".into()),
    }
}
