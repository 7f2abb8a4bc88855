//! `fleetctl history`: shows what is on record of one card or port.

use std::process::ExitCode;

use anyhow::Result;
use fleet_report::Style;

use crate::cli::Query;
use crate::client::{Need, Session};
use crate::output;

/// What `fleetctl history` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// A GPU or a port: an id such as n01/gpu0 or n01/eth1, a serial number, a UUID or its start
    #[arg(value_name = "DEVICE")]
    card: String,
    #[command(flatten)]
    query: Query,
}

/// Prints the card's history, oldest event first.
pub async fn run(Arguments { card, query }: Arguments) -> Result<ExitCode> {
    let history = Session::with(&query.connection, Need::Store, async |session| {
        session.card_history(&card).await
    })
    .await?;
    let text = fleet_report::history_text(&history.parsed, Style::of_stdout());
    output::answer(query.format, &text, &history.json)?;
    Ok(ExitCode::SUCCESS)
}
