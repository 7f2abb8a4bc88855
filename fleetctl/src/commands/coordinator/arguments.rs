//! The flags of `fleetctl coordinator`, and the settings that they come to.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fleet_coordinator::{Database, Mode, Policy, Quarantine, Settings, WebSettings};
use fleet_rpc::Address;

use super::invite::Invite;
use super::rolling::RollingFlags;
use crate::cli::{DaemonOptions, Limits, Scheduling, database, parse};
use crate::config::text_file;
use crate::exit::WrongUsage;

const SHORTEST_CERTIFICATE_LIFETIME: Duration = Duration::from_secs(5);

/// What `fleetctl coordinator` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The address to listen on for agents and users: HOST:PORT or unix:PATH
    #[arg(
        long,
        env = "FLEETCTL_LISTEN",
        default_value = "0.0.0.0:7411",
        value_name = "ADDR"
    )]
    listen: Address,
    /// The folder for the store and the admin's socket
    /// [default: ~/.local/state/fleetctl/coordinator]
    #[arg(long, env = "FLEETCTL_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Use PostgreSQL in place of SQLite: postgres://USER@HOST/NAME. A second coordinator on the
    /// same database becomes a standby
    #[arg(
        long,
        env = "FLEETCTL_DATABASE",
        hide_env_values = true,
        value_name = "URL"
    )]
    database: Option<String>,
    /// The certificate of your own CA, as PEM [default: the coordinator makes a CA]
    #[arg(long, env = "FLEETCTL_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// The key of --ca-cert, as PEM
    #[arg(long, env = "FLEETCTL_CA_KEY", value_name = "FILE")]
    ca_key: Option<PathBuf>,
    /// How long an agent's certificate is valid. The agent renews it after half that time
    #[arg(
        long,
        env = "FLEETCTL_CERTIFICATE_LIFETIME",
        default_value = "90d",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    certificate_lifetime: Duration,
    /// Let a reinstalled node rejoin with the agents' shared token, once its name has been offline
    /// for this long. Anyone with that token can then take an offline node's place [default: never]
    #[arg(
        long,
        env = "FLEETCTL_REJOIN_AFTER",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    rejoin_after: Option<Duration>,
    /// Use no TLS and no login, so that anyone who reaches the address can load every node. Clients
    /// then give the address as http://HOST:PORT
    #[arg(long, env = "FLEETCTL_INSECURE")]
    insecure: bool,
    /// How long to keep what agents see outside runs: temperatures, and who was using each GPU
    #[arg(
        long,
        env = "FLEETCTL_KEEP_TELEMETRY",
        default_value = "7d",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    keep_telemetry: Duration,
    /// Delete runs that ended longer ago than this [default: keep them all]
    #[arg(
        long,
        env = "FLEETCTL_KEEP_RUNS",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    keep_runs: Option<Duration>,
    /// Serve read-only web pages and /metrics on HOST:PORT. On any address but loopback they use
    /// TLS, and need a viewer's token
    #[arg(long, env = "FLEETCTL_WEB", value_name = "ADDR")]
    web: Option<String>,
    /// The certificate for the web pages, as PEM [default: one that the fleet's CA signs]
    #[arg(long, env = "FLEETCTL_WEB_CERT", value_name = "FILE")]
    web_cert: Option<PathBuf>,
    /// The key of --web-cert, as PEM
    #[arg(long, env = "FLEETCTL_WEB_KEY", value_name = "FILE")]
    web_key: Option<PathBuf>,
    /// Post new findings to this URL. A chat tool's URL is a secret, so give it in the variable or
    /// the config file
    #[arg(
        long,
        env = "FLEETCTL_WEBHOOK",
        hide_env_values = true,
        value_name = "URL"
    )]
    webhook: Option<String>,
    /// Keep a valid token where agents or an operator can read it. ROLE is agent or operator, and
    /// PLACE is a folder, or secret:NAME for a Kubernetes secret
    #[arg(
        long,
        env = "FLEETCTL_INVITE",
        value_delimiter = ',',
        value_parser = Invite::parse,
        value_name = "ROLE=PLACE"
    )]
    pub invite: Vec<Invite>,
    /// Take nodes with a confirmed failure out of service, and return them after they pass a
    /// retest. Needs --scheduler
    #[arg(
        long,
        env = "FLEETCTL_QUARANTINE",
        value_enum,
        default_value = "off",
        num_args = 0..=1,
        default_missing_value = "on",
        ignore_case = true,
        value_name = "MODE"
    )]
    quarantine: QuarantineMode,
    /// Show which nodes the --rolling flags would make due, and start nothing. It asks the
    /// coordinator that is running on this machine
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub rolling: RollingFlags,
    #[command(flatten)]
    pub scheduling: Scheduling,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    pub daemon: DaemonOptions,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum QuarantineMode {
    Off,
    DryRun,
    On,
}

impl Arguments {
    /// The address for the fleet. It has TLS unless it is a Unix socket or `--insecure` is given.
    pub fn listen_address(&self) -> Result<Address> {
        match self.listen.clone() {
            Address::Tls(host_and_port) if self.insecure => Ok(Address::Plain(host_and_port)),
            Address::Plain(_) if !self.insecure => bail!(
                "an address with no TLS lets anyone load every node: leave http:// out, or pass \
                 --insecure"
            ),
            address => Ok(address),
        }
    }

    /// Checks the flags against each other, and reads the files that they name.
    pub fn settings(&self, data_dir: &Path) -> Result<Settings> {
        let database = self.database(data_dir)?;
        let tls = matches!(self.listen_address()?, Address::Tls(_));
        ensure!(
            self.certificate_lifetime >= SHORTEST_CERTIFICATE_LIFETIME,
            "--certificate-lifetime is at least {SHORTEST_CERTIFICATE_LIFETIME:?}"
        );
        ensure!(
            self.invite.is_empty() || tls,
            "--invite needs a --listen with TLS"
        );
        // After a restart every node is offline, until its agent has had the time to come back.
        let time_to_return = self.daemon.timings.unwrap_or_default().give_up();
        ensure!(
            self.rejoin_after.is_none_or(|wait| wait >= time_to_return),
            "--rejoin-after is at least {time_to_return:?}, which a node may need to reconnect"
        );
        let scheduler = self.scheduling.scheduler()?;
        let quarantine = self.quarantine();
        ensure!(
            quarantine.is_none() || scheduler.is_some(),
            "--quarantine needs --scheduler"
        );
        let site_authority = read_key_pair("ca", &self.ca_cert, &self.ca_key)?;
        let webhook = match self.webhook.as_deref() {
            None | Some("") => None,
            Some(url) => Some(url.parse().map_err(WrongUsage::new)?),
        };
        let rolling = self.rolling.policy()?.map(Policy::try_from);
        Ok(Settings {
            rolling: rolling.transpose().map_err(WrongUsage)?,
            scheduler,
            quarantine,
            tls,
            site_authority,
            webhook,
            certificate_lifetime_ms: parse::milliseconds(self.certificate_lifetime),
            rejoin_after: self.rejoin_after,
            limits: self.limits.all(),
            keep_telemetry_ms: parse::milliseconds(self.keep_telemetry),
            keep_runs_ms: self.keep_runs.map(parse::milliseconds),
            timings: self.daemon.timings.unwrap_or_default(),
            ..Settings::plain(database, Mode::Daemon)
        })
    }

    /// The settings of the web pages, if they are to be served.
    pub fn web_settings(&self) -> Result<Option<WebSettings>> {
        let identity = read_key_pair("web", &self.web_cert, &self.web_key)?;
        Ok(self.web.clone().map(|listen| WebSettings {
            listen,
            host_name: fleet_platform::this_process::host_name(),
            identity,
        }))
    }

    fn quarantine(&self) -> Option<Quarantine> {
        if self.quarantine == QuarantineMode::Off {
            return None;
        }
        Some(Quarantine {
            most_percent: self.scheduling.max_quarantined,
            dry_run: self.quarantine == QuarantineMode::DryRun,
        })
    }

    fn database(&self, data_dir: &Path) -> Result<Database> {
        match &self.database {
            Some(url) => database::postgres(url, "--database", "FLEETCTL_DATABASE"),
            None => Ok(Database::in_folder(data_dir)),
        }
    }
}

/// Reads `--NAME-cert` and `--NAME-key` into one PEM text.
fn read_key_pair(
    name: &str,
    certificate: &Option<PathBuf>,
    key: &Option<PathBuf>,
) -> Result<Option<String>> {
    let read = |path: &Path| {
        text_file::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    match (certificate, key) {
        (Some(certificate), Some(key)) => Ok(Some(read(certificate)? + "\n" + &read(key)?)),
        (None, None) => Ok(None),
        _ => bail!("--{name}-cert and --{name}-key go together"),
    }
}
