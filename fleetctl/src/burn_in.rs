//! `fleetctl burn-in`.

use anyhow::Result;
use fleet_proto::text::{count, duration};
use fleet_proto::{BurnInSpec, PreviewRunRequest, RunPreview, RunSpec, StartRunRequest, hostlist};

use crate::cli::{self, BurnIn, Devices};
use crate::launch::Launch;
use crate::output::say;
use crate::retest;
use crate::session::{Need, Session};
use crate::suite::Suite;

pub async fn run(arguments: BurnIn) -> Result<u8> {
    let suite = Suite::find(&arguments.suite)
        .map_err(|error| tonic::Status::invalid_argument(format!("{error:#}")))?;
    let need = if arguments.detach { Need::DetachedRun } else { Need::Run };
    Session::with(&arguments.client, need, async |session| start(session, &arguments, &suite).await).await
}

async fn spec(session: &mut Session, arguments: &BurnIn, suite: &Suite) -> Result<BurnInSpec> {
    let base = match arguments.retest {
        Some(run) => retest::spec(session, run, &arguments.only).await?,
        None => BurnInSpec {
            nodes: if arguments.nodes.is_empty() {
                retest::nodes_of(&arguments.only).unwrap_or("all".into())
            } else {
                arguments.nodes.join(",")
            },
            expect_nodes: arguments.expect_nodes.join(","),
            only: arguments.only.clone(),
            gpus: arguments.devices.contains(&Devices::Gpu),
            host: arguments.devices.contains(&Devices::Host),
            // Small enough for every JSON reader to keep whole.
            seed: fastrand::u32(..).into(),
            ..suite.spec(&arguments.tests)
        },
    };
    Ok(BurnInSpec {
        duration_ms: arguments.duration.map_or(base.duration_ms, cli::milliseconds),
        seed: arguments.seed.unwrap_or(base.seed),
        max_parallel: arguments.max_parallel.unwrap_or(base.max_parallel),
        share_node: arguments.share_node,
        ..base
    })
}

async fn start(session: &mut Session, arguments: &BurnIn, suite: &Suite) -> Result<u8> {
    let burn_in = spec(session, arguments, suite).await?;
    let spec = Some(RunSpec::from(burn_in.clone()));
    let preview = session.client.preview_run(PreviewRunRequest { spec: spec.clone() }).await?.into_inner();
    plan(&burn_in, &preview).iter().for_each(|line| say(line));
    let launch = Launch {
        ask: preview.online_nodes.len() > 1 && !arguments.yes,
        detach: arguments.detach,
        format: arguments.client.format,
    };
    launch.start(session, StartRunRequest { spec, ..StartRunRequest::default() }, preview).await
}

fn plan(spec: &BurnInSpec, preview: &RunPreview) -> Vec<String> {
    let (nodes, mut lines) = (hostlist::fold(&preview.online_nodes), preview.warnings.clone());
    if !preview.unreachable_nodes.is_empty() {
        lines.push(format!(
            "Offline or absent, and so untested: {}.",
            hostlist::fold(&preview.unreachable_nodes)
        ));
    }
    if nodes.is_empty() {
        return lines;
    }
    let (node_count, hosts) =
        (count(preview.online_nodes.len(), "node"), count(preview.online_nodes.len(), "host"));
    let devices = match (
        preview.gpus,
        spec.host && preview.online_nodes.iter().any(|node| spec.takes(&fleet_proto::ids::host(node), "")),
    ) {
        (0, true) if spec.gpus => format!("no usable GPU was found, so {hosts} only"),
        (0, true) => hosts,
        (0, false) => "no usable GPU was found".into(),
        (gpus, true) => format!("{} and {hosts}", count(gpus, "GPU")),
        (gpus, false) => count(gpus, "GPU"),
    };
    lines.push(format!("Burn-in of {node_count} ({nodes}): {devices}."));
    if preview.gpus > 0 {
        let unknown = Some(preview.gpus_of_unknown_power)
            .filter(|&gpus| gpus > 0)
            .map(|gpus| format!(" and {} of unknown power", count(gpus, "GPU")));
        lines.push(format!(
            "GPUs will draw up to {:.2} kW, not counting hosts{}.",
            preview.peak_gpu_watts as f64 / 1000.0,
            unknown.unwrap_or_default()
        ));
    }
    let end = fleet_diagnosis::timestamp(fleet_proto::unix_ms() + preview.duration_ms);
    lines.push(format!(
        "It should take {}, and end at {end}. Retests add to that.",
        duration(preview.duration_ms)
    ));
    lines
}
