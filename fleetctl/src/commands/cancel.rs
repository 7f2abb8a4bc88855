//! `fleetctl cancel`: stops a run, and returns once its load has stopped.

use std::process::ExitCode;

use anyhow::Result;
use fleet_proto::run::State;
use fleet_report::lists::run_json;

use crate::cli::{Query, parse};
use crate::client::{Need, Session, follow};
use crate::output;

/// What `fleetctl cancel` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// A run's number, or `latest` for the newest run
    #[arg(value_parser = parse::run_id)]
    run: u64,
    #[command(flatten)]
    query: Query,
}

/// Cancels the run. It is not an error if the run has already ended.
pub async fn run(Arguments { run, query }: Arguments) -> Result<ExitCode> {
    let run = Session::with(&query.connection, Need::Store, async |session| {
        follow::cancel(session, run).await
    })
    .await?;
    let id = run.id;
    let outcome = match run.state() {
        State::Cancelled => "is cancelled",
        _ => "had already finished",
    };
    let text = format!("Run {id} {outcome}. `fleetctl report {id}` gives its results.\n");
    output::answer(query.format, &text, &run_json(&run))?;
    Ok(ExitCode::SUCCESS)
}
