//! `fleetctl burn-in`.

use anyhow::Result;
use fleet_proto::text::{count, duration, printable};
use fleet_proto::{
    BurnInSpec, PreviewRunRequest, RunPreview, RunSpec, StartRunRequest, hostlist, run_spec,
};

use serde_json::json;

use crate::cli::{self, BurnIn, Devices};
use crate::launch::Launch;
use crate::output::say;
use crate::outputs::Outputs;
use crate::retest;
use crate::session::{Need, Session};
use crate::suite::Suite;

pub async fn run(arguments: BurnIn) -> Result<u8> {
    let suite = Suite::find(&arguments.suite)
        .map_err(|error| tonic::Status::invalid_argument(format!("{error:#}")))?;
    let outputs = Outputs::open(&arguments.views)?;
    let need = match (arguments.detach, arguments.dry_run) {
        (true, _) => Need::DetachedRun,
        (_, true) => Need::Agent,
        _ => Need::Run,
    };
    Session::reaching(&arguments.client, &arguments.reach, need, async |session| {
        start(session, &arguments, &suite, outputs).await
    })
    .await
}

async fn spec(session: &mut Session, arguments: &BurnIn, suite: &Suite) -> Result<BurnInSpec> {
    let base = match arguments.retest {
        Some(run) => retest::spec(session, run, &arguments.only).await?,
        None => BurnInSpec {
            nodes: if arguments.nodes.is_empty() {
                fleet_proto::ids::nodes_of(&arguments.only)
                    .filter(|nodes| !nodes.is_empty())
                    .unwrap_or("all".into())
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
        duration_ms: arguments
            .duration
            .map_or(base.duration_ms, cli::milliseconds),
        seed: arguments.seed.unwrap_or(base.seed),
        max_parallel: arguments.max_parallel.unwrap_or(base.max_parallel),
        share_node: arguments.share_node,
        stagger_ms: cli::milliseconds(arguments.stagger),
        limits: Some(arguments.limits.all())
            .filter(|given| !given.is_empty())
            .unwrap_or(base.limits.clone()),
        ..base
    })
}

/// A coordinator of the first release refuses a suite with tests that it does not know, so it is offered the rest.
async fn previewed(
    session: &mut Session,
    arguments: &BurnIn,
    wanted: BurnInSpec,
) -> Result<(RunSpec, RunPreview)> {
    let mut ask = async |burn_in: BurnInSpec| -> Result<_> {
        let mut spec = arguments
            .reach
            .spec(run_spec::Kind::BurnIn(burn_in), &arguments.client)?;
        spec.sort();
        let answer = session
            .client
            .preview_run(PreviewRunRequest {
                spec: Some(spec.clone()),
            })
            .await;
        Ok(answer.map(|preview| (spec, preview.into_inner())))
    };
    let (tests, newer): (Vec<_>, Vec<_>) =
        wanted.tests.iter().partition(|plan| plan.test().is_basic());
    let refusal = match ask(wanted.clone()).await? {
        Err(refusal)
            if refusal.code() == tonic::Code::InvalidArgument && arguments.tests.is_empty() =>
        {
            refusal
        }
        answer => return Ok(answer?),
    };
    if newer.is_empty() {
        return Err(refusal.into());
    }
    let (spec, mut preview) = ask(BurnInSpec { tests, ..wanted }).await??;
    let names: Vec<_> = newer.iter().map(|plan| plan.test().name()).collect();
    preview.warnings.push(format!(
        "The coordinator is too old for {}, which are left out. Upgrade it.",
        names.join(", ")
    ));
    Ok((spec, preview))
}

async fn start(
    session: &mut Session,
    arguments: &BurnIn,
    suite: &Suite,
    outputs: Outputs,
) -> Result<u8> {
    let wanted = spec(session, arguments, suite).await?;
    let (spec, preview) = previewed(session, arguments, wanted).await?;
    let burn_in = spec.burn_in().cloned().unwrap_or_default();
    let spec = Some(spec);
    if arguments.dry_run {
        return dry_run(&burn_in, &preview, arguments.views.plain());
    }
    plan(&burn_in, &preview).iter().for_each(|line| say(line));
    let launch = Launch {
        ask: preview.online_nodes.len() > 1 && !arguments.yes,
        detach: arguments.detach,
        format: arguments.views.plain(),
        outputs,
    };
    launch
        .start(
            session,
            StartRunRequest {
                spec,
                ..StartRunRequest::default()
            },
            preview,
        )
        .await
}

fn dry_run(spec: &BurnInSpec, preview: &RunPreview, format: cli::Format) -> Result<u8> {
    let tests: Vec<_> = spec.tests.iter().map(|plan| plan.test().name()).collect();
    let suite = format!(
        "Suite {}, {} a device: {}.",
        spec.suite,
        duration(spec.duration_ms),
        tests.join(", ")
    );
    let lines = plan(spec, preview)
        .into_iter()
        .chain([suite, "Nothing was started.".into()]);
    let limit = |it: &fleet_proto::Limit| {
        json!({
            "label": Some(&it.label).filter(|label| !label.is_empty()),
            "nodes": Some(it.nodes).filter(|&nodes| nodes > 0),
            "kw": Some(it.watts as f64 / 1000.0).filter(|&kw| kw > 0.0),
        })
    };
    let value = json!({
        "hostlist": hostlist::fold(&preview.online_nodes), "unreachable": hostlist::fold(&preview.unreachable_nodes),
        "gpus": preview.gpus, "suite": spec.suite, "tests": tests, "peak_gpu_kw": preview.peak_gpu_watts as f64 / 1000.0,
        "seconds": preview.duration_ms as f64 / 1000.0, "stagger_seconds": spec.stagger_ms as f64 / 1000.0,
        "limits": preview.limits.iter().map(limit).collect::<Vec<_>>(), "warnings": preview.warnings,
    });
    crate::queries::print_as(
        format,
        lines.map(|line| printable(&line) + "\n").collect(),
        &value,
    )
}

fn plan(spec: &BurnInSpec, preview: &RunPreview) -> Vec<String> {
    let nodes = hostlist::fold(&preview.online_nodes);
    let mut lines = preview.warnings.clone();
    if !preview.unreachable_nodes.is_empty() {
        lines.push(format!(
            "Offline or absent, and so untested: {}.",
            hostlist::fold(&preview.unreachable_nodes)
        ));
    }
    if nodes.is_empty() {
        return lines;
    }
    let node_count = count(preview.online_nodes.len(), "node");
    let hosts = count(preview.online_nodes.len(), "host");
    let devices = match (
        preview.gpus,
        spec.host
            && preview
                .online_nodes
                .iter()
                .any(|node| spec.takes(&fleet_proto::ids::host(node), "")),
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
            .map(|gpus| format!(", and guessing at {} of unknown power", count(gpus, "GPU")));
        lines.push(format!(
            "GPUs will draw up to {:.2} kW, not counting hosts{}.",
            preview.peak_gpu_watts as f64 / 1000.0,
            unknown.unwrap_or_default()
        ));
    }
    if preview.gpus > 0
        && spec
            .tests
            .iter()
            .any(|plan| plan.test() == fleet_proto::Test::Pulse)
    {
        lines.push(
            "It ends with power pulses on all cards of a node at once, which can trip a weak supply.".into(),
        );
    }
    if preview.online_nodes.len() > 1 {
        let limits: Vec<_> = preview.limits.iter().map(ToString::to_string).collect();
        let limits = if limits.is_empty() {
            "no limit on how many run at once".into()
        } else {
            format!("at most {}", limits.join(", and "))
        };
        lines.push(format!(
            "Nodes start {} ms apart, with {limits}.",
            spec.stagger_ms
        ));
    }
    let end = fleet_diagnosis::timestamp(fleet_platform::unix_ms() + preview.duration_ms);
    lines.push(format!(
        "It should take {}, and end at {end}. Retests add to that.",
        duration(preview.duration_ms)
    ));
    lines
}
