//! `fleetctl history`: shows what is on record of one card, port, slot or node.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use fleet_diagnosis::History;
use fleet_proto::CardLifeRequest;
use fleet_report::Style;

use crate::cli::Query;
use crate::client::{Need, Session, replies};
use crate::output;

/// What `fleetctl history` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// A node, a GPU or a port: a name or an id such as n01, n01/gpu0 or n01/eth1, a serial number,
    /// a UUID or its start
    #[arg(value_name = "DEVICE")]
    card: String,
    /// Show every GPU that has been in this slot, which is given as n01/gpu0 or n01/0000:3b:00.0
    #[arg(long)]
    slot: bool,
    #[command(flatten)]
    query: Query,
}

/// Prints the history, oldest first.
pub async fn run(Arguments { card, slot, query }: Arguments) -> Result<ExitCode> {
    let request = CardLifeRequest {
        card,
        slot,
        or_node: true,
    };
    let history = Session::with(&query.connection, Need::Store, async |session| {
        replies::document::<History>(session.client.get_card_life(request).await?).await
    })
    .await?;
    ensure!(
        !slot || matches!(history.parsed, History::Node(_)),
        "this coordinator keeps no history of slots: upgrade it, or leave out --slot"
    );
    let text = fleet_report::any_history_text(&history.parsed, Style::of_stdout());
    output::answer(query.format, &text, &history.json)?;
    Ok(ExitCode::SUCCESS)
}
