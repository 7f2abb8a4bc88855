//! `fleetctl runs`: lists the runs, newest first.

use std::process::ExitCode;

use anyhow::Result;
use fleet_report::Style;
use fleet_report::lists::{run_json, runs_text};

use crate::cli::Query;
use crate::client::{Need, Session};
use crate::output;

/// What `fleetctl runs` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// Show at most this many runs. 0 shows them all
    #[arg(long, default_value_t = 20)]
    limit: u32,
    #[command(flatten)]
    query: Query,
}

/// Prints the newest runs.
pub async fn run(Arguments { limit, query }: Arguments) -> Result<ExitCode> {
    let runs = Session::with(&query.connection, Need::Store, async |session| {
        session.runs(limit).await
    })
    .await?;
    let json: Vec<_> = runs.iter().map(run_json).collect();
    output::answer(query.format, &runs_text(&runs, Style::of_stdout()), &json)?;
    Ok(ExitCode::SUCCESS)
}
