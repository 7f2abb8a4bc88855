//! Asks the coordinator for the burn-in that `--retest` means.

use anyhow::{Context, Result};
use fleet_proto::{BurnInSpec, PlanRetestRequest};
use tonic::Code;

use crate::session::Session;

/// With `only`, those devices or nodes whatever their verdict was.
pub async fn spec(session: &mut Session, run: u64, only: &[String]) -> Result<BurnInSpec> {
    let request = PlanRetestRequest {
        run,
        only: only.to_vec(),
    };
    match session.client.plan_retest(request).await {
        Err(status) if status.code() == Code::Unimplemented => plan_here(session, run, only).await,
        answer => Ok(answer?.into_inner()),
    }
}

/// A coordinator of the first release plans no retests, so the same planner runs on what it can tell.
async fn plan_here(session: &mut Session, run: u64, only: &[String]) -> Result<BurnInSpec> {
    let (report, _) = session.report(run).await?;
    let id = report.run.as_ref().map_or(run, |run| run.id);
    let runs = session.runs(0).await?;
    let earlier = runs.iter().find(|run| run.id == id);
    let earlier = earlier.with_context(|| format!("run {id} is no longer stored"))?;
    let (state, _) = session.fleet("all".into()).await?;
    Ok(fleet_coordinator::rerun::spec(
        earlier,
        &report,
        &state.findings,
        only,
    )?)
}
