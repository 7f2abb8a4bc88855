//! `fleetctl nodes`: lists the nodes and their GPUs.

use std::process::ExitCode;

use anyhow::Result;
use fleet_report::Style;
use fleet_report::lists::{nodes_json, nodes_text};

use crate::cli::{Query, parse};
use crate::client::{Need, Session, due};
use crate::output;

/// What `fleetctl nodes` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The nodes to list: `all`, a hostlist such as gpu[01-16], or labels such as rack=r1
    #[arg(long, default_value = "all", value_parser = parse::selection, value_name = "SELECTION")]
    nodes: String,
    /// Show which nodes are due for a rolling test, in the order of their turns
    #[arg(long, conflicts_with = "nodes")]
    due: bool,
    #[command(flatten)]
    query: Query,
}

/// Prints the selected nodes.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { nodes, query, .. } = arguments;
    if arguments.due {
        let queue = due::list(&query.connection, None).await?;
        due::print(&queue, query.format)?;
        return Ok(ExitCode::SUCCESS);
    }
    let (nodes, version) = Session::with(&query.connection, Need::Agent, async |session| {
        let nodes = session.nodes(&nodes).await?;
        Ok((nodes, session.coordinator_version().await?))
    })
    .await?;
    let text = nodes_text(&nodes, &version, Style::of_stdout());
    output::answer(query.format, &text, &nodes_json(&nodes, &version))?;
    Ok(ExitCode::SUCCESS)
}
