//! `fleetctl diff`: compares two burn-ins.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use fleet_diagnosis::{Report, Verb};
use fleet_report::Style;

use crate::cli::{Query, parse};
use crate::client::{Need, Session};
use crate::output;

/// What `fleetctl diff` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The number of the earlier run
    #[arg(value_parser = parse::run_id)]
    before: u64,
    /// The number of the later run, or `latest` for the newest
    #[arg(default_value = "latest", value_parser = parse::run_id)]
    after: u64,
    /// Report a device as slower if it has lost more than this percentage of its speed
    #[arg(
        long,
        default_value_t = 10,
        value_parser = clap::value_parser!(u8).range(1..100),
        value_name = "PERCENT"
    )]
    slower_by: u8,
    #[command(flatten)]
    query: Query,
}

/// Prints what has changed. It exits with 0 only if nothing got worse or went untested.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let diff = Session::with(&arguments.query.connection, Need::Store, async |session| {
        let before = burn_in_report(session, arguments.before).await?;
        let after = burn_in_report(session, arguments.after).await?;
        let slower_by = arguments.slower_by.into();
        Ok(fleet_diagnosis::diff(&before, &after, slower_by))
    })
    .await?;
    let text = fleet_report::diff_text(&diff, Style::of_stdout());
    output::answer(arguments.query.format, &text, &diff)?;
    Ok(diff.cause().exit_status().into())
}

async fn burn_in_report(session: &mut Session, id: u64) -> Result<Report> {
    let report = session.report(id).await?.parsed;
    if let Some(run) = &report.run {
        ensure!(
            run.kind == Verb::BurnIn,
            "run {} is not a burn-in; `fleetctl runs` shows which are",
            run.id
        );
    }
    Ok(report)
}
