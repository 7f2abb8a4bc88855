//! `fleetctl ack`: silences an open finding until some date, or ends that silence. It also accepts
//! a card's drift as its new normal.

use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use anyhow::{Result, bail};
use fleet_diagnosis::{FEWEST_BASELINE_RUNS, timestamp};
use fleet_proto::AcknowledgeRequest;
use fleet_proto::text::printable;
use serde_json::json;

use crate::cli::{Query, parse};
use crate::client::{Need, Session, replies};
use crate::output;

/// What `fleetctl ack` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// A finding's id, or where the findings are: a device such as n02/gpu1, a UUID, a node or
    /// a leaf switch
    what: String,
    /// Silence only the finding with this code
    code: Option<String>,
    /// Why it is silenced. Reports show this
    #[arg(long, required_unless_present = "undo")]
    reason: Option<String>,
    /// When the silence ends: after a day in UTC, such as 2030-01-31, or after a time, such as 14d
    #[arg(long, required_unless_present_any = ["undo", "new_baseline"], value_parser = end_unix_ms, value_name = "DATE")]
    until: Option<u64>,
    /// End the silence now
    #[arg(long, conflicts_with_all = ["reason", "until"])]
    undo: bool,
    /// Take what these GPUs do from now on as normal: close their findings of drift, and learn their
    /// baselines anew
    #[arg(long, conflicts_with_all = ["code", "until", "undo"])]
    new_baseline: bool,
    #[command(flatten)]
    query: Query,
}

/// Changes the findings, and prints each one that it changed.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    // A request with no end, which is what `--undo` leaves, ends the silence.
    let request = AcknowledgeRequest {
        name: arguments.what.clone(),
        code: arguments.code.unwrap_or_default(),
        reason: arguments.reason.unwrap_or_default(),
        // A coordinator that knows no baselines refuses an end in the past, and so undoes nothing.
        until_unix_ms: arguments.until.or(arguments.new_baseline.then_some(0)),
        user: fleet_platform::users::current_name(),
        new_baseline: arguments.new_baseline,
    };
    let findings = Session::with(&arguments.query.connection, Need::Store, async |session| {
        replies::collect(session.client.acknowledge(request).await?).await
    })
    .await?;

    let until = arguments.until.map(timestamp);
    let state = match &until {
        Some(until) => format!("Silenced until {until}"),
        None if arguments.new_baseline => "Closed".into(),
        None => "Open again".into(),
    };
    let mut lines = Vec::new();
    let mut json = Vec::new();
    for finding in findings {
        lines.push(format!("{state}: {}", finding.title));
        json.push(json!({"id": finding.id, "code": finding.code, "until": until}));
    }
    if arguments.new_baseline {
        lines.push(format!(
            "{} will have new baselines after {FEWEST_BASELINE_RUNS} like tests.",
            printable(&arguments.what)
        ));
    }
    output::answer(arguments.query.format, &output::lines(lines), &json)?;
    Ok(ExitCode::SUCCESS)
}

/// Reads a time, a date or a duration from now.
fn end_unix_ms(text: &str) -> Result<u64> {
    let end_of_day = format!("{text}T23:59:59Z");
    let time =
        humantime::parse_rfc3339_weak(text).or_else(|_| humantime::parse_rfc3339(&end_of_day));
    if let Ok(time) = time
        && let Ok(since_epoch) = time.duration_since(UNIX_EPOCH)
    {
        return Ok(parse::milliseconds(since_epoch));
    }
    let Ok(from_now) = parse::duration(text) else {
        bail!("give a date as YYYY-MM-DD, or a time from now, such as 14d");
    };
    Ok(fleet_platform::unix_ms().saturating_add(parse::milliseconds(from_now)))
}
