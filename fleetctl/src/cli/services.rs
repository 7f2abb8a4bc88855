//! The arguments of the two services.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use fleet_proto::{Limit, Timings, ids};
use fleet_rpc::tls::Pin;
use fleet_rpc::{Address, Addresses};

use super::*;

#[derive(Args)]
#[command(next_help_heading = "Limits on the nodes under load at once")]
pub struct Limits {
    /// At most this many for each value of a label, such as rack=4. Repeat it for more
    #[arg(long, env = "FLEETCTL_MAX_PARALLEL_PER", value_delimiter = ',', value_parser = nodes_per, value_name = "LABEL=NODES")]
    max_parallel_per: Vec<Limit>,
    /// Their cards' power limits add up to at most this
    #[arg(long, env = "FLEETCTL_MAX_KW", value_parser = watts, value_name = "KW")]
    max_kw: Option<u64>,
    /// The same for each value of a label, such as rack=30. Repeat it for more
    #[arg(long, env = "FLEETCTL_MAX_KW_PER", value_delimiter = ',', value_parser = watts_per, value_name = "LABEL=KW")]
    max_kw_per: Vec<Limit>,
}

fn watts(kilowatts: &str) -> Result<u64, String> {
    let kilowatts = kilowatts
        .to_lowercase()
        .trim_end_matches("kw")
        .trim()
        .parse::<f64>()
        .ok();
    kilowatts
        .filter(|it| (0.001..1e9).contains(it))
        .map(|it| (1000.0 * it).round() as u64)
        .ok_or("give kilowatts, such as 30 or 7.5".into())
}

fn watts_per(text: &str) -> Result<Limit, String> {
    let (label, kilowatts) = ids::parse_label(text)?;
    Ok(Limit {
        label,
        watts: watts(&kilowatts)?,
        ..Limit::default()
    })
}

fn nodes_per(text: &str) -> Result<Limit, String> {
    let (label, nodes) = ids::parse_label(text)?;
    let nodes = nodes
        .parse()
        .ok()
        .filter(|&nodes| nodes > 0)
        .ok_or("give a label and a number of nodes, such as rack=4")?;
    Ok(Limit {
        label,
        nodes,
        ..Limit::default()
    })
}

impl Limits {
    pub fn all(&self) -> Vec<Limit> {
        let whole = self.max_kw.map(|watts| Limit {
            watts,
            ..Limit::default()
        });
        [&self.max_parallel_per, whole.as_slice(), &self.max_kw_per].concat()
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Level {
    Error,
    Warn,
    Info,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Service {
    /// With `json`, each line on stderr is one object
    #[arg(
        long,
        env = "FLEETCTL_LOG_FORMAT",
        value_enum,
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: Format,
    #[arg(
        long,
        env = "FLEETCTL_LOG_LEVEL",
        value_enum,
        default_value = "info",
        ignore_case = true
    )]
    pub log_level: Level,
    /// Stop when standard input closes, so as not to outlive the program that started it
    #[arg(long)]
    pub until_stdin_closes: bool,
    /// Advanced: change deadlines, as in stall=1m,lease=45s. Give the coordinator and its agents
    /// the same heartbeat, silence and lease
    /// [default: heartbeat=5s,silence=20s,lease=30s,stall=30s,nvml=45s]
    #[arg(long, env = TIMINGS_VARIABLE, value_name = "NAME=DURATION,...")]
    pub timings: Option<Timings>,
}

#[derive(Args)]
pub struct Coordinator {
    /// HOST:PORT or unix:PATH
    #[arg(
        long,
        env = "FLEETCTL_LISTEN",
        default_value = "0.0.0.0:7411",
        value_name = "ADDR"
    )]
    pub listen: Address,
    /// For the store and the admin's socket [default: ~/.local/state/fleetctl/coordinator]
    #[arg(long, env = "FLEETCTL_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// postgres://USER@HOST/NAME, in place of SQLite. A second coordinator on it stands by
    #[arg(
        long,
        env = "FLEETCTL_DATABASE",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub database: Option<String>,
    /// The certificate of your own CA, as PEM [default: a CA that the coordinator makes]
    #[arg(long, env = "FLEETCTL_CA_CERT", value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// Its key, as PEM
    #[arg(long, env = "FLEETCTL_CA_KEY", value_name = "FILE")]
    pub ca_key: Option<PathBuf>,
    /// Of an agent's certificate, which it renews half way
    #[arg(long, env = "FLEETCTL_CERTIFICATE_LIFETIME", default_value = "90d", value_parser = duration, value_name = "DURATION")]
    pub certificate_lifetime: Duration,
    /// No TLS and no login: whoever reaches the address can load every node. Clients then write http://HOST:PORT
    #[arg(long, env = "FLEETCTL_INSECURE")]
    pub insecure: bool,
    /// How long to keep what agents see outside runs: temperatures, and who held each card
    #[arg(long, env = "FLEETCTL_KEEP_TELEMETRY", default_value = "7d", value_parser = duration, value_name = "DURATION")]
    pub keep_telemetry: Duration,
    /// Delete runs that ended longer ago than this [default: never]
    #[arg(long, env = "FLEETCTL_KEEP_RUNS", value_parser = duration, value_name = "DURATION")]
    pub keep_runs: Option<Duration>,
    /// Serve the read-only pages and /metrics on HOST:PORT. Off loopback they have TLS, and need a viewer's token
    #[arg(long, env = "FLEETCTL_WEB", value_name = "ADDR")]
    pub web: Option<String>,
    /// Their certificate, as PEM [default: one that the fleet's CA signs]
    #[arg(long, env = "FLEETCTL_WEB_CERT", value_name = "FILE")]
    pub web_cert: Option<PathBuf>,
    /// Its key, as PEM
    #[arg(long, env = "FLEETCTL_WEB_KEY", value_name = "FILE")]
    pub web_key: Option<PathBuf>,
    /// Post new findings here. A chat tool's URL is a secret, so prefer the variable or the config file
    #[arg(
        long,
        env = "FLEETCTL_WEBHOOK",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub webhook: Option<String>,
    /// Keep a fresh token for agents or for an operator in a folder, or in a Kubernetes secret:NAME
    #[arg(long, env = "FLEETCTL_INVITE", value_delimiter = ',', value_parser = invite, value_name = "ROLE=PLACE")]
    pub invite: Vec<Invite>,
    /// With --scheduler: take out nodes with a confirmed failure, and return them after a passing retest
    #[arg(long, env = "FLEETCTL_QUARANTINE", value_enum, default_value = "off", num_args = 0..=1, default_missing_value = "on", ignore_case = true, value_name = "MODE")]
    pub quarantine: QuarantineMode,
    #[command(flatten)]
    pub scheduling: Scheduling,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub service: Service,
}

#[derive(Args)]
pub struct Joining {
    /// The pin of the coordinator's CA, from `fleetctl token`
    #[arg(long, env = "FLEETCTL_CA_PIN", value_name = "PIN")]
    pub ca_pin: Option<Pin>,
    /// A file with the token [default: the variable FLEETCTL_TOKEN]
    #[arg(long, env = "FLEETCTL_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// A folder with both, which the coordinator's --invite fills. It is waited for
    #[arg(long, env = "FLEETCTL_INVITATION", value_name = "DIR")]
    pub invitation: Option<PathBuf>,
}

#[derive(Args)]
pub struct Agent {
    /// HOST:PORT, several between commas, or unix:PATH
    #[arg(long, env = "FLEETCTL_COORDINATOR", value_name = "ADDR")]
    pub coordinator: Addresses,
    #[command(flatten)]
    pub joining: Joining,
    #[command(flatten)]
    pub own: OwnAgent,
    /// KEY=VALUE, for --nodes to select by. Repeat it for more
    #[arg(long = "label", env = "FLEETCTL_LABELS", value_delimiter = ',', value_parser = ids::parse_label, value_name = "LABEL")]
    pub labels: Vec<(String, String)>,
    #[command(flatten)]
    pub paths: NodePaths,
    /// Run the commands that `fleetctl reproduce` sends
    #[arg(long, env = "FLEETCTL_ALLOW_JOBS")]
    pub allow_jobs: bool,
    /// The account that runs them. An agent that is root, or has a certificate, needs this
    #[arg(long, env = "FLEETCTL_JOB_USER", value_name = "NAME")]
    pub job_user: Option<String>,
    #[command(flatten)]
    pub service: Service,
}
