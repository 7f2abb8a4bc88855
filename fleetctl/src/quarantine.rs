//! `fleetctl quarantine`: one round of what a coordinator's `--quarantine` does all the time.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use fleet_proto::ListVerdictsRequest;
use fleet_proto::text::printable;
use fleet_scheduler::quarantine::{self, Plan, Step};
use fleet_scheduler::slurm::Slurm;
use fleet_scheduler::{Kubernetes, Scheduler};
use serde_json::json;

use crate::cli::{Quarantine, SchedulerKind, Scheduling};
use crate::queries::print;
use crate::session::{self, Need, Session};

pub fn scheduler(given: &Scheduling) -> Result<Option<Arc<dyn Scheduler>>> {
    Ok(match given.scheduler {
        None => None,
        Some(SchedulerKind::Slurm) => Some(Arc::new(Slurm)),
        Some(SchedulerKind::Kubernetes) => Some(Arc::new(
            Kubernetes::new(&given.kubernetes_account).map_err(anyhow::Error::msg)?,
        )),
    })
}

fn told(plan: &Plan, dry_run: bool) -> String {
    let [out, back] = if dry_run {
        ["Would take out", "Would give back"]
    } else {
        ["Took out", "Gave back"]
    };
    let lists = [
        (out, &plan.take_out),
        (back, &plan.give_back),
        ("Left alone", &plan.left),
    ];
    let line = |what: &str, step: &Step| {
        printable(&format!("{what} {}: {}", step.node, step.reason)) + "\n"
    };
    let mut text: String = lists
        .iter()
        .flat_map(|(what, steps)| steps.iter().map(|step| line(what, step)))
        .collect();
    text.extend(plan.stopped.iter().map(|why| format!("Stopped: {why}.\n")));
    if text.is_empty() {
        "No node is to be taken out or given back.\n".into()
    } else {
        text
    }
}

pub async fn run(
    Quarantine {
        dry_run,
        scheduling,
        client,
    }: Quarantine,
) -> Result<u8> {
    let scheduler = scheduler(&scheduling)?.ok_or_else(|| {
        tonic::Status::invalid_argument("say with --scheduler whether to drain or to taint")
    })?;
    Session::with(&client, Need::Store, async |session| {
        let verdicts =
            session::all(session.client.list_verdicts(ListVerdictsRequest {}).await).await?;
        let nodes = if verdicts.is_empty() {
            Vec::new()
        } else {
            session.nodes("all".into()).await?
        };
        let in_runs: Vec<_> = nodes
            .iter()
            .filter(|node| !node.runs.is_empty())
            .filter_map(|node| Some(&*node.inventory.as_ref()?.node))
            .collect();
        let plan = quarantine::plan(&*scheduler, &verdicts, scheduling.max_quarantined, |node| {
            in_runs.contains(&node)
        })
        .map_err(anyhow::Error::msg)?;
        for (step, mark) in plan.steps().filter(|_| !dry_run) {
            step.take(&*scheduler, mark)
                .map_err(|why| anyhow!("stopped at {}: {why}", step.node))?;
        }
        let mut value = json!(plan);
        value["dry_run"] = json!(dry_run);
        value["simulated"] = json!(verdicts.iter().any(|it| it.simulated));
        print(&client, told(&plan, dry_run), &value)
            .map(|_| if plan.stopped.is_some() { 14 } else { 0 })
    })
    .await
}
