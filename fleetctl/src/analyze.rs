//! `fleetctl analyze`.

use std::fs::File;

use anyhow::{Context, Result};
use fleet_logs::Signatures;
use fleet_outcomes::Outcomes;
use fleet_proto::text::count;
use fleet_proto::{AddOutcomesRequest, AnalyzeRequest};
use prost::Message;

use crate::cli::{Analyze, Format};
use crate::output;
use crate::outputs::Outputs;
use crate::session::{self, Need, Session};

/// Small enough that a batch holds up no agent for long.
const BATCH_BYTES: usize = 256 << 10;

pub async fn run(
    Analyze {
        files,
        import,
        ignore,
        client,
        views,
    }: Analyze,
) -> Result<u8> {
    let outputs = Outputs::open(&views)?;
    let ignore: Vec<_> = ignore
        .iter()
        .map(|name| fleet_outcomes::column_name(name))
        .collect();
    if files.is_empty() {
        return Session::with(&client, Need::Store, async |session| {
            let (report, json) =
                session::joined(session.client.analyze(AnalyzeRequest { ignore }).await).await?;
            outputs.report(&report, &json)
        })
        .await;
    }
    let signatures = Signatures::new(Vec::new()).map_err(anyhow::Error::msg)?;
    let mut outcomes = Outcomes::new(&signatures, &ignore);
    for path in &files {
        let mut read = || {
            if path.as_os_str() == "-" {
                outcomes.read(std::io::stdin().lock())
            } else {
                outcomes.read(File::open(path)?)
            }
        };
        read().with_context(|| format!("cannot use {}", path.display()))?;
    }
    if import {
        return Session::with(&client, Need::Store, async |session| {
            store(session, &mut outcomes, views.plain()).await
        })
        .await;
    }
    let names: Vec<_> = files
        .iter()
        .map(|path| {
            if path.as_os_str() == "-" {
                "standard input".into()
            } else {
                path.display().to_string()
            }
        })
        .collect();
    let report = fleet_diagnosis::analyze(&names.join(", "), outcomes.into_sheet(), &[]);
    outputs.report(&report, &report)
}

async fn store(session: &mut Session, outcomes: &mut Outcomes<'_>, format: Format) -> Result<u8> {
    let mut rest = outcomes.identified().peekable();
    let mut runs = 0;
    let mut added = 0;
    while rest.peek().is_some() {
        let mut bytes = 0;
        let mut has_room = |next: &fleet_proto::Outcome| {
            let was_empty = bytes == 0;
            bytes += next.encoded_len();
            was_empty || bytes <= BATCH_BYTES
        };
        let outcomes: Vec<_> = std::iter::from_fn(|| rest.next_if(&mut has_room)).collect();
        runs += outcomes.len() as u64;
        added += session
            .client
            .add_outcomes(AddOutcomesRequest { outcomes })
            .await?
            .into_inner()
            .added;
    }
    output::print(&match format {
        Format::Text => format!(
            "Stored {}; {} had been stored before. `fleetctl analyze` weighs them all.\n",
            count(added, "run"),
            runs - added
        ),
        Format::Json => fleet_report::json(&serde_json::json!({"runs": runs, "added": added}))?,
    })?;
    Ok(0)
}
