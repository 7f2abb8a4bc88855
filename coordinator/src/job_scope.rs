//! Checks a request to run a user's job, and works out where it can run. It does no I/O.

use fleet_proto::{Capability, Inventory, ReproduceSpec, RunPreview, Slowness, hostlist, text};
use tonic::Status;

use crate::network_scope;
use crate::scope::{MAX_DURATION_MS, require};

const MAX_TRIALS: u32 = 2000;
const MAX_TRIAL_NODES: u32 = 256;
/// The most tasks in one experiment: the default number of trials, at the greatest width.
const MAX_TASKS: u32 = 200 * MAX_TRIAL_NODES;
const MAX_SLOWER_PERCENT: u32 = 1000;
const MAX_METRIC_BYTES: usize = 1000;
const MAX_VARIANTS: usize = 32;
/// The most that a command and its environment may take together.
const MAX_JOB_BYTES: usize = 1 << 20;

/// Refuses an experiment that makes no sense, or is past a limit.
pub fn check(spec: &ReproduceSpec, environment: &[Vec<u8>]) -> Result<(), Status> {
    let command = spec.job.as_ref().map_or(&[][..], |job| &job.command);
    require(!command.is_empty(), "give the job's command after `--`")?;
    let command_bytes: usize = command.iter().map(String::len).sum();
    let environment_bytes: usize = environment.iter().map(Vec::len).sum();
    require(
        command_bytes + environment_bytes <= MAX_JOB_BYTES,
        "the command and its environment are over 1 MiB",
    )?;

    require(
        (1..=MAX_TRIALS).contains(&spec.max_trials),
        format!("--max-trials goes from 1 to {MAX_TRIALS}"),
    )?;
    check_width(spec)?;
    if let Some(slow) = &spec.slow {
        check_slowness(slow)?;
    }
    require(spec.gpus > 0, "a trial needs at least one GPU")?;
    let value_counts = spec.vary.iter().map(|variable| variable.values.len());
    let variants = value_counts.fold(1, usize::saturating_mul);
    require(
        (1..=MAX_VARIANTS).contains(&variants),
        format!("--vary may make up to {MAX_VARIANTS} combinations"),
    )?;

    require(
        spec.timeout_ms.max(spec.duration_ms) <= MAX_DURATION_MS,
        "trials last at most 30 days",
    )?;
    require(
        !spec.hang || spec.timeout_ms > 0,
        "--hang needs a --timeout, which says when a trial has hung",
    )
}

fn check_width(spec: &ReproduceSpec) -> Result<(), Status> {
    require(
        spec.trial_nodes <= MAX_TRIAL_NODES,
        format!("--trial-nodes goes from 1 to {MAX_TRIAL_NODES}"),
    )?;
    let width = spec.trial_nodes.max(1);
    require(
        spec.min_trial_nodes <= width,
        "--min-trial-nodes cannot be more than --trial-nodes",
    )?;
    let most_trials = MAX_TASKS / width;
    require(
        spec.max_trials <= most_trials,
        format!("with trials of {width} nodes, --max-trials goes up to {most_trials}"),
    )?;
    network_scope::check_leaves(&spec.leaves)
}

fn check_slowness(slow: &Slowness) -> Result<(), Status> {
    require(
        (1..=MAX_SLOWER_PERCENT).contains(&slow.percent),
        format!("--slow takes a percentage from 1 to {MAX_SLOWER_PERCENT}"),
    )?;
    if slow.metric.is_empty() {
        return Ok(());
    }
    require(
        slow.metric.len() <= MAX_METRIC_BYTES,
        format!("--metric takes up to {MAX_METRIC_BYTES} bytes"),
    )?;
    let pattern = regex::bytes::Regex::new(&slow.metric).map_err(|error| {
        // The lines before the last only draw the pattern.
        let error = error.to_string();
        let why = error.lines().last().unwrap_or_default();
        Status::invalid_argument(format!("--metric is no regular expression ({why})"))
    })?;
    require(
        pattern.captures_len() > 1,
        "--metric needs brackets around the figure, as in 'step time: ([0-9.]+)'",
    )
}

/// The nodes that can run the job. It is an error if they are too few, or a suspect is on none of
/// them.
pub fn preview(
    spec: &ReproduceSpec,
    nodes: &[Inventory],
    is_online: impl Fn(&str) -> bool,
) -> Result<RunPreview, Status> {
    let names = hostlist::fold(nodes.iter().map(|node| &node.node));
    let (mut able, unreachable): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| is_online(&node.node));
    if able.is_empty() {
        return Err(Status::failed_precondition(format!(
            "no agent of {names} is online"
        )));
    }
    able.retain(|node| !node.job_user.is_empty());
    if able.is_empty() {
        return Err(Status::failed_precondition(format!(
            "no agent of {names} runs jobs: start them with --allow-jobs"
        )));
    }
    if spec.needs_wide_trials() {
        able.retain(|node| node.can(Capability::WideTrials));
        if able.is_empty() {
            return Err(Status::failed_precondition(format!(
                "the agents of {names} are too old for --trial-nodes and --metric: upgrade them"
            )));
        }
    }
    able.retain(|node| node.gpus.len() >= spec.gpus as usize);
    let Some(first) = able.first() else {
        return Err(Status::failed_precondition(format!(
            "no node of {names} has {} for a job; `fleetctl nodes` lists them",
            text::count(spec.gpus, "GPU")
        )));
    };

    if able.len() < spec.trial_nodes as usize {
        return Err(too_few_nodes(spec, nodes, &able));
    }

    for suspect in &spec.suspects {
        let has_it = |node: &&Inventory| node.gpus.iter().any(|gpu| node.is_called(gpu, suspect));
        if !able.iter().any(has_it) {
            return Err(Status::failed_precondition(format!(
                "the suspect {} is none of the cards that can run the job. Give an id such as {}, \
                 a UUID or a node, within --nodes",
                text::shorten(suspect, 80),
                first.gpu_id(0)
            )));
        }
    }
    Ok(RunPreview {
        online_nodes: able.iter().map(|node| node.node.clone()).collect(),
        unreachable_nodes: unreachable.iter().map(|node| node.node.clone()).collect(),
        gpus: able.iter().map(|node| node.gpus.len() as u32).sum(),
        duration_ms: spec.duration_ms,
        trial_nodes: spec.trial_nodes.max(1),
        ..RunPreview::default()
    })
}

fn too_few_nodes(spec: &ReproduceSpec, selected: &[Inventory], able: &[&Inventory]) -> Status {
    let able_names = hostlist::fold(able.iter().map(|node| &node.node));
    let mut message = format!(
        "a trial needs {} nodes, and only {} can run the job ({able_names}).",
        spec.trial_nodes,
        able.len()
    );
    if able.len() < selected.len() {
        message += &format!(
            " The others are offline, lack --allow-jobs, have an older agent or have fewer than {}.",
            text::count(spec.gpus, "GPU")
        );
    }
    message += " Select more with --nodes, or lower --trial-nodes";
    Status::failed_precondition(message)
}
