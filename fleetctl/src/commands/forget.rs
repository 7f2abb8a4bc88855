//! `fleetctl forget`: removes retired nodes or ports from the fleet.

use std::process::ExitCode;

use anyhow::Result;
use fleet_proto::text::count;
use fleet_proto::{ForgetNodesRequest, ForgottenNodes};
use fleet_rpc::control_client::ControlClient;
use serde_json::json;

use crate::cli::{Query, parse};
use crate::client::admin;
use crate::output;

/// What `fleetctl forget` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The nodes to remove, such as gpu[01-04], or the ports, such as n02/eth1,n03/eth1
    #[arg(value_parser = nodes_or_ports, value_name = "HOSTLIST")]
    nodes: String,
    #[command(flatten)]
    query: Query,
}

fn nodes_or_ports(text: &str) -> Result<String> {
    if text.contains('/') {
        return Ok(text.into());
    }
    parse::node_names(text)
}

/// Removes the nodes or the ports, and says how many there were.
pub async fn run(Arguments { nodes, query }: Arguments) -> Result<ExitCode> {
    let mut client = ControlClient::new(admin::connect(&query.connection).await?);
    let reply = client.forget_nodes(ForgetNodesRequest { nodes }).await?;
    let ForgottenNodes { nodes, ports } = reply.into_inner();
    let text = if ports > 0 {
        format!("Forgot {}. Their histories stay.\n", count(ports, "port"))
    } else {
        let nodes = count(nodes, "node");
        format!("Forgot {nodes}. Their runs and their cards' histories stay.\n")
    };
    output::answer(
        query.format,
        &text,
        &json!({"nodes": nodes, "ports": ports}),
    )?;
    Ok(ExitCode::SUCCESS)
}
