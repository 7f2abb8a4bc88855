//! `fleetctl quarantine`: does once what a coordinator's `--quarantine` does all the time.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail};
use fleet_diagnosis::Cause;
use fleet_proto::ListVerdictsRequest;
use fleet_scheduler::Scheduler;
use fleet_scheduler::quarantine::{self, Plan};
use serde_json::json;

use crate::cli::{Query, Scheduling};
use crate::client::{Need, Session, replies};
use crate::exit::WrongUsage;
use crate::output;

/// What `fleetctl quarantine` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// Say what would be done, and do nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    scheduling: Scheduling,
    #[command(flatten)]
    query: Query,
}

/// Takes nodes out and gives them back. Hitting `--max-quarantined` exits as `undetermined`.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Some(scheduler) = arguments.scheduling.scheduler()? else {
        bail!(WrongUsage::new(
            "say with --scheduler whether to drain (slurm) or to taint (kubernetes)"
        ));
    };
    Session::with(&arguments.query.connection, Need::Store, async |session| {
        plan_and_apply(session, &*scheduler, &arguments).await
    })
    .await
}

async fn plan_and_apply(
    session: &mut Session,
    scheduler: &dyn Scheduler,
    arguments: &Arguments,
) -> Result<ExitCode> {
    let reply = session.client.list_verdicts(ListVerdictsRequest {}).await?;
    let verdicts = replies::collect(reply).await?;
    let in_runs = if verdicts.is_empty() {
        Vec::new()
    } else {
        nodes_in_runs(session).await?
    };
    let is_in_run = |node: &str| in_runs.iter().any(|name| name == node);
    let most_percent = arguments.scheduling.max_quarantined;
    let view = scheduler.look(&BTreeSet::new())?;
    let plan = quarantine::plan(&view, &verdicts, most_percent, is_in_run);
    if !arguments.dry_run {
        for (step, mark) in plan.steps() {
            step.take(scheduler, mark)
                .map_err(|why| anyhow!("stopped at {}: {why}", step.node))?;
        }
    }

    let mut json = json!(plan);
    json["dry_run"] = json!(arguments.dry_run);
    json["simulated"] = json!(verdicts.iter().any(|verdict| verdict.simulated));
    let text = describe(&plan, arguments.dry_run);
    output::answer(arguments.query.format, &text, &json)?;
    if plan.stopped.is_some() {
        return Ok(Cause::Undetermined.exit_status().into());
    }
    Ok(ExitCode::SUCCESS)
}

async fn nodes_in_runs(session: &mut Session) -> Result<Vec<String>> {
    let mut nodes = session.nodes("all").await?;
    nodes.retain(|node| !node.runs.is_empty());
    let inventories = nodes.into_iter().filter_map(|node| node.inventory);
    Ok(inventories.map(|inventory| inventory.node).collect())
}

fn describe(plan: &Plan, dry_run: bool) -> String {
    let take_out = if dry_run {
        "Would take out"
    } else {
        "Took out"
    };
    let give_back = if dry_run {
        "Would give back"
    } else {
        "Gave back"
    };
    let mut lines = Vec::new();
    for (action, steps) in [
        (take_out, &plan.take_out),
        (give_back, &plan.give_back),
        ("Left alone", &plan.left),
    ] {
        for step in steps {
            lines.push(format!("{action} {}: {}", step.node, step.reason));
        }
    }
    if let Some(why) = &plan.stopped {
        lines.push(format!("Stopped: {why}."));
    }
    if lines.is_empty() {
        lines.push("No node is to be taken out or given back.".into());
    }
    output::lines(lines)
}
