//! The arguments of the verbs that say who may do what.

use std::time::Duration;

use clap::{Args, ValueEnum};

use super::{Client, duration, node_names};

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    /// Serves one node
    Agent,
    /// Reads nodes, runs and reports
    Viewer,
    /// Also starts and cancels runs
    Operator,
    /// Also gives and revokes access
    Admin,
}

#[derive(Args)]
pub struct Token {
    #[arg(long, value_enum, default_value = "agent", ignore_case = true)]
    pub role: Role,
    /// The user, or the one node, that it is for. With none, any new node may join
    #[arg(long)]
    pub name: Option<String>,
    /// Give an operator the right to run commands on nodes, with `fleetctl reproduce`
    #[arg(long)]
    pub jobs: bool,
    /// How long it can be used
    #[arg(long, default_value = "24h", value_parser = duration, value_name = "DURATION")]
    pub ttl: Duration,
    /// How often it can be used [default: once with --name, and otherwise no limit]
    #[arg(long)]
    pub uses: Option<u32>,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Revoked {
    /// A token, by the id that `fleetctl access` shows
    #[arg(long, value_name = "ID")]
    pub token: Option<String>,
    /// These nodes' certificates. Their load stops
    #[arg(long, value_parser = node_names, value_name = "HOSTLIST")]
    pub nodes: Option<String>,
    /// This user's certificates
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
}

#[derive(Args)]
pub struct Revoke {
    #[command(flatten)]
    pub what: Revoked,
    /// With the token, every certificate that it was traded for
    #[arg(long, requires = "token")]
    pub with_certificates: bool,
    #[command(flatten)]
    pub client: Client,
}
