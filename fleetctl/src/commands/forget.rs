//! `fleetctl forget`: removes retired nodes from the fleet.

use std::process::ExitCode;

use anyhow::Result;
use fleet_proto::ForgetNodesRequest;
use fleet_proto::text::count;
use fleet_rpc::control_client::ControlClient;
use serde_json::json;

use crate::cli::{Query, parse};
use crate::client::admin;
use crate::output;

/// What `fleetctl forget` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The nodes to remove, such as gpu[01-04]
    #[arg(value_parser = parse::node_names, value_name = "HOSTLIST")]
    nodes: String,
    #[command(flatten)]
    query: Query,
}

/// Removes the nodes, and says how many there were.
pub async fn run(Arguments { nodes, query }: Arguments) -> Result<ExitCode> {
    let mut client = ControlClient::new(admin::connect(&query.connection).await?);
    let reply = client.forget_nodes(ForgetNodesRequest { nodes }).await?;
    let forgotten = reply.into_inner().nodes;
    let text = format!(
        "Forgot {}. Their runs and their cards' histories stay.\n",
        count(forgotten, "node")
    );
    output::answer(query.format, &text, &json!({"nodes": forgotten}))?;
    Ok(ExitCode::SUCCESS)
}
