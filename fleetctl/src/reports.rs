//! `fleetctl report`, `diff` and `ack`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::{Report, Verb, timestamp};
use fleet_proto::AcknowledgeRequest;
use fleet_proto::text::printable;
use fleet_report::Style;
use serde_json::json;

use crate::outputs::Outputs;
use crate::queries::print;
use crate::session::{self, Json, Need, Session};
use crate::{cli, follow};

/// Above the report of 80,000 cards.
const MOST_SAVED_BYTES: u64 = 2 << 30;

fn saved(path: &Path) -> Result<(Report, Json)> {
    let file = std::fs::File::open(path)?;
    let mut json = Vec::new();
    ensure!(
        file.metadata()?.len() <= MOST_SAVED_BYTES,
        "it is larger than 2 GiB"
    );
    fleet_logs::text_of(Box::new(file))?
        .context("it is not text")?
        .take(MOST_SAVED_BYTES)
        .read_to_end(&mut json)?;
    let report: Report =
        serde_json::from_slice(&json).context("it is no report from --format json")?;
    ensure!(
        report.schema <= fleet_diagnosis::SCHEMA,
        "a newer fleetctl wrote it: upgrade"
    );
    Ok((report, Json(json)))
}

pub async fn report(
    cli::Report {
        run,
        latest,
        nodes,
        from,
        client,
        views,
    }: cli::Report,
) -> Result<u8> {
    let outputs = Outputs::open(&views)?;
    if let Some(path) = from {
        let (report, json) =
            saved(&path).with_context(|| format!("cannot use {}", path.display()))?;
        return outputs.report(&report, &json);
    }
    Session::with(&client, Need::Store, async |session| {
        if !latest {
            return follow::print_report(session, run, outputs).await;
        }
        let (report, json) = session.fleet(nodes.unwrap_or("all".into())).await?;
        outputs.report(&report, &json)
    })
    .await
}

pub async fn diff(
    cli::Diff {
        before,
        after,
        slower_by,
        client,
    }: cli::Diff,
) -> Result<u8> {
    Session::with(&client, Need::Store, async |session| {
        let reports = [
            session.report(before).await?.0,
            session.report(after).await?.0,
        ];
        for run in reports.iter().filter_map(|report| report.run.as_ref()) {
            ensure!(
                run.kind == Verb::BurnIn,
                "run {} is no burn-in; `fleetctl runs` lists them",
                run.id
            );
        }
        let diff = fleet_diagnosis::diff(&reports[0], &reports[1], slower_by.into());
        print(
            &client,
            fleet_report::diff_text(&diff, Style::of_stdout()),
            &diff,
        )
        .map(|_| diff.cause().exit_status())
    })
    .await
}

pub async fn acknowledge(
    cli::Ack {
        what,
        code,
        reason,
        until,
        client,
        ..
    }: cli::Ack,
) -> Result<u8> {
    let request = AcknowledgeRequest {
        name: what,
        code: code.unwrap_or_default(),
        reason: reason.unwrap_or_default(),
        until_unix_ms: until,
        user: fleet_agent::own_user_name(),
    };
    Session::with(&client, Need::Store, async |session| {
        let findings = session::all(session.client.acknowledge(request).await).await?;
        let until = until.map(timestamp);
        let state = until.as_ref().map_or("Open again".into(), |until| {
            format!("Silenced until {until}")
        });
        let text = findings
            .iter()
            .map(|it| format!("{state}: {}\n", printable(&it.title)))
            .collect();
        let value: Vec<_> = findings
            .iter()
            .map(|it| json!({"id": it.id, "code": it.code, "until": until}))
            .collect();
        print(&client, text, &value)
    })
    .await
}
