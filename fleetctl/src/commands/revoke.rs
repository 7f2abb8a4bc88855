//! `fleetctl revoke`: ends a token, or some certificates.

use std::process::ExitCode;

use anyhow::Result;
use fleet_proto::RevokeRequest;
use fleet_proto::revoke_request::What;
use fleet_proto::text::count;
use fleet_rpc::access_client::AccessClient;
use serde_json::json;

use crate::cli::{Query, parse};
use crate::client::admin;
use crate::output;

/// What `fleetctl revoke` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// With --token, also revoke every certificate that was obtained with it
    #[arg(long, requires = "token")]
    with_certificates: bool,
    #[command(flatten)]
    query: Query,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Target {
    /// Revoke this token, by the id that `fleetctl access` shows
    #[arg(long, value_name = "ID")]
    token: Option<String>,
    /// Revoke these nodes' certificates. Any test that is running on them stops
    #[arg(long, value_parser = parse::node_names, value_name = "HOSTLIST")]
    nodes: Option<String>,
    /// Revoke this user's certificates
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

/// Revokes what the flags name, and says how much that was.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Target { token, nodes, user } = arguments.target;
    let request = RevokeRequest {
        what: token
            .map(What::TokenId)
            .or(nodes.map(What::Nodes))
            .or(user.map(What::User)),
        with_certificates: arguments.with_certificates,
    };
    let mut client = AccessClient::new(admin::connect(&arguments.query.connection).await?);
    let revoked = client.revoke(request).await?.into_inner();
    let text = format!(
        "Revoked {} and {}.\n",
        count(revoked.tokens, "token"),
        count(revoked.certificates, "certificate")
    );
    let json = json!({"tokens": revoked.tokens, "certificates": revoked.certificates});
    output::answer(arguments.query.format, &text, &json)?;
    Ok(ExitCode::SUCCESS)
}
