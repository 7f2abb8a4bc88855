//! `fleetctl token`: makes a token, and prints the command that uses it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use fleet_diagnosis::timestamp;
use fleet_proto::{CreateTokenRequest, Grant, Role};
use fleet_rpc::access_client::AccessClient;
use serde_json::json;

use crate::cli::{Query, parse};
use crate::client::{admin, invitation, remote};
use crate::output;

/// How long a coordinator on this machine may take to start. A script asks for a token as soon as
/// it has started the daemon.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// What `fleetctl token` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// What the token's holder may do
    #[arg(long, value_enum, default_value = "agent", ignore_case = true)]
    role: RoleName,
    /// The user, or the one node, that it is for [default: any node that is new to the fleet]
    #[arg(long)]
    name: Option<String>,
    /// Also let an operator run commands on nodes, with `fleetctl reproduce`
    #[arg(long)]
    jobs: bool,
    /// How long the token can be used
    #[arg(long, default_value = "24h", value_parser = parse::duration, value_name = "DURATION")]
    ttl: Duration,
    /// How many times it can be used [default: once with --name, and otherwise no limit]
    #[arg(long)]
    uses: Option<u32>,
    #[command(flatten)]
    query: Query,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RoleName {
    /// Runs as one node's agent
    Agent,
    /// Reads nodes, runs and reports
    Viewer,
    /// Also starts and cancels runs
    Operator,
    /// Also gives and revokes access
    Admin,
}

impl From<RoleName> for Role {
    fn from(name: RoleName) -> Self {
        match name {
            RoleName::Agent => Self::Agent,
            RoleName::Viewer => Self::Viewer,
            RoleName::Operator => Self::Operator,
            RoleName::Admin => Self::Admin,
        }
    }
}

/// Prints the new token, which cannot be looked up again.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let grant = Grant {
        role: Role::from(arguments.role).into(),
        name: arguments.name.unwrap_or_default(),
        jobs: arguments.jobs,
    };
    let request = CreateTokenRequest {
        grant: Some(grant.clone()),
        lifetime_ms: parse::milliseconds(arguments.ttl),
        uses: arguments.uses,
    };
    let connection = &arguments.query.connection;
    let mut client = AccessClient::new(admin::connect_within(connection, START_TIMEOUT).await?);
    let invitation = client.create_token(request).await?.into_inner();

    // A Unix socket is of no use to anyone on another machine.
    let addresses = connection.remote.coordinator.as_ref();
    let reached_at = addresses.filter(|addresses| remote::uses_tls(addresses));
    let command = invitation::join_command(&invitation, reached_at);
    let details = invitation.details.unwrap_or_default();
    output::say(&format!(
        "Token {} is for the {grant}, until {}. It will not be shown again:",
        details.id,
        timestamp(details.expires_unix_ms)
    ));
    let mut json = fleet_report::access::token_json(&details);
    json["token"] = json!(invitation.token);
    json["ca_pin"] = json!(invitation.ca_pin);
    json["command"] = json!(command);
    output::answer(arguments.query.format, &format!("{command}\n"), &json)?;
    Ok(ExitCode::SUCCESS)
}
