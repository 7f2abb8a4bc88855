//! `fleetctl audit`: lists who changed what.

use std::process::ExitCode;

use anyhow::Result;
use fleet_proto::ListAuditRequest;
use fleet_report::Style;
use fleet_report::access::{audit_json, audit_text};
use fleet_rpc::access_client::AccessClient;

use crate::cli::Query;
use crate::client::{admin, replies};
use crate::output;

/// What `fleetctl audit` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// Show this many of the newest entries. 0 shows them all
    #[arg(long, default_value_t = 50)]
    limit: u32,
    #[command(flatten)]
    query: Query,
}

/// Prints the newest entries of the audit log.
pub async fn run(Arguments { limit, query }: Arguments) -> Result<ExitCode> {
    let mut client = AccessClient::new(admin::connect(&query.connection).await?);
    let entries = replies::collect(client.list_audit(ListAuditRequest { limit }).await?).await?;
    let text = audit_text(&entries, Style::of_stdout());
    output::answer(query.format, &text, &audit_json(&entries))?;
    Ok(ExitCode::SUCCESS)
}
