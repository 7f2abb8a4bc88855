//! `fleetctl access`: lists the tokens and certificates.

use std::process::ExitCode;

use anyhow::Result;
use fleet_proto::ListAccessRequest;
use fleet_report::Style;
use fleet_report::access::{access_json, access_text};
use fleet_rpc::access_client::AccessClient;

use crate::cli::Query;
use crate::client::{admin, replies};
use crate::output;

/// What `fleetctl access` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    query: Query,
}

/// Prints every token and certificate that the coordinator knows.
pub async fn run(Arguments { query }: Arguments) -> Result<ExitCode> {
    let mut client = AccessClient::new(admin::connect(&query.connection).await?);
    let entries = replies::collect(client.list_access(ListAccessRequest {}).await?).await?;
    let text = access_text(&entries, fleet_platform::unix_ms(), Style::of_stdout());
    output::answer(query.format, &text, &access_json(&entries))?;
    Ok(ExitCode::SUCCESS)
}
