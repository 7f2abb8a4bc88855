//! Asks the coordinator for the burn-in that `--retest` means.

use anyhow::{Context, Result};
use fleet_proto::{BurnInSpec, PlanRetestRequest};
use tonic::Code;

use crate::client::Session;

/// The burn-in that repeats what did not pass in `run`. If `only` names devices or nodes, it
/// repeats those instead, whatever their verdicts were.
pub async fn spec(session: &mut Session, run: u64, only: &[String]) -> Result<BurnInSpec> {
    let request = PlanRetestRequest {
        run,
        only: only.to_vec(),
    };
    match session.client.plan_retest(request).await {
        Err(status) if status.code() == Code::Unimplemented => plan_here(session, run, only).await,
        reply => Ok(reply?.into_inner()),
    }
}

/// A coordinator of the first release cannot plan retests, so this calls the same planner with what
/// that coordinator can tell.
async fn plan_here(session: &mut Session, run: u64, only: &[String]) -> Result<BurnInSpec> {
    let report = session.report(run).await?.parsed;
    let id = report.run.as_ref().map_or(run, |summary| summary.id);
    let runs = session.runs(0).await?;
    let earlier = runs
        .iter()
        .find(|run| run.id == id)
        .with_context(|| format!("run {id} is no longer stored"))?;
    let mut open_findings = Vec::new();
    if !only.is_empty() {
        open_findings = session.fleet_state("all").await?.parsed.findings;
    }
    let spec = fleet_coordinator::rerun::spec(earlier, &report, &open_findings, only)?;
    Ok(spec)
}
