//! `fleetctl reproduce`.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result};
use fleet_proto::text::{command_line, count, duration};
use fleet_proto::{
    Job, PreviewRunRequest, ReproduceSpec, RunPreview, StartRunRequest, hostlist, run_spec,
};

use crate::cli::Reproduce;
use crate::launch::Launch;
use crate::output::say;
use crate::outputs::Outputs;
use crate::session::{Need, Session};

pub fn job_here(command: &[String]) -> Result<Job> {
    let directory = std::env::current_dir().context("cannot find the current directory")?;
    Ok(Job {
        command: command.into(),
        directory: directory.to_string_lossy().into(),
    })
}

pub async fn run(arguments: Reproduce) -> Result<u8> {
    let ms =
        |limit: Option<Duration>| limit.map_or(0, |limit| crate::cli::milliseconds(limit).max(1));
    let reproduce = ReproduceSpec {
        nodes: arguments.nodes.join(","),
        job: Some(job_here(&arguments.command)?),
        suspects: arguments.suspect,
        gpus: arguments.gpus,
        max_trials: arguments.max_trials,
        timeout_ms: ms(arguments.timeout),
        duration_ms: ms(arguments.duration),
        heat: arguments.heat,
        vary: arguments.vary,
        sanitize: arguments.sanitize,
        compare_output: arguments.compare_output,
        hang: arguments.hang,
        parallel: arguments.parallel,
        share_node: arguments.share_node,
    };
    let spec = Some(arguments.reach.spec(
        run_spec::Kind::Reproduce(reproduce.clone()),
        &arguments.client,
    )?);
    // fleetctl's own settings are not the job's.
    let variables =
        std::env::vars_os().filter(|(name, _)| !name.as_bytes().starts_with(b"FLEETCTL_"));
    let environment = variables
        .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat())
        .collect();
    let launch = Launch {
        ask: !arguments.yes,
        detach: arguments.detach,
        format: arguments.views.plain(),
        outputs: Outputs::open(&arguments.views)?,
    };
    Session::reaching(
        &arguments.client,
        &arguments.reach,
        if arguments.detach {
            Need::DetachedRun
        } else {
            Need::Run
        },
        async |session| {
            let preview = session
                .client
                .preview_run(PreviewRunRequest { spec: spec.clone() })
                .await?
                .into_inner();
            plan(&reproduce, &preview).iter().for_each(|line| say(line));
            launch
                .start(
                    session,
                    StartRunRequest {
                        spec,
                        environment,
                        ..StartRunRequest::default()
                    },
                    preview,
                )
                .await
        },
    )
    .await
}

fn plan(spec: &ReproduceSpec, preview: &RunPreview) -> [String; 3] {
    let job = spec.job.clone().unwrap_or_default();
    let pace = if spec.parallel > 1 {
        format!("{} at once", spec.parallel)
    } else {
        "one at a time".into()
    };
    let limit = if spec.duration_ms > 0 {
        format!(" or for {}", duration(spec.duration_ms))
    } else {
        String::new()
    };
    [
        format!("The job: {}", command_line(&job.command)),
        format!(
            "It will run up to {}{limit}, {pace}, on the {} of {}.",
            count(spec.max_trials, "time"),
            count(preview.gpus, "GPU"),
            hostlist::fold(&preview.online_nodes)
        ),
        format!(
            "Each trial runs in {}, and may overwrite its checkpoints there. $FLEETCTL_TRIAL_DIR is a fresh folder to write in.",
            job.directory
        ),
    ]
}
