//! Checks a request to run a user's job. Pure.

use fleet_proto::{Inventory, ReproduceSpec, RunPreview, hostlist, text};
use tonic::Status;

use crate::scope::MAX_DURATION_MS;

const MAX_TRIALS: u32 = 2000;
const MAX_VARIANTS: usize = 32;
/// Of the command with its environment.
const MAX_JOB_BYTES: usize = 1 << 20;

pub fn check(spec: &ReproduceSpec, environment: &[Vec<u8>]) -> Result<(), Status> {
    let command = spec.job.as_ref().map_or(&[][..], |job| &job.command);
    let bytes = command
        .iter()
        .map(String::len)
        .chain(environment.iter().map(Vec::len))
        .sum::<usize>();
    let variants = spec.vary.iter().fold(1usize, |all, variable| {
        all.saturating_mul(variable.values.len())
    });
    let problem = match () {
        () if command.is_empty() => "give the job's command after `--`".into(),
        () if bytes > MAX_JOB_BYTES => "the command and its environment are over 1 MiB".into(),
        () if !(1..=MAX_TRIALS).contains(&spec.max_trials) => {
            format!("--max-trials goes from 1 to {MAX_TRIALS}")
        }
        () if spec.gpus == 0 => "a trial needs at least one GPU".into(),
        () if !(1..=MAX_VARIANTS).contains(&variants) => {
            format!("--vary may make up to {MAX_VARIANTS} combinations")
        }
        () if spec.timeout_ms.max(spec.duration_ms) > MAX_DURATION_MS => {
            "trials last at most 30 days".into()
        }
        () if spec.hang && spec.timeout_ms == 0 => {
            "--hang needs a --timeout, which says when a trial has hung".into()
        }
        () => return Ok(()),
    };
    Err(Status::invalid_argument(problem))
}

pub fn preview(
    spec: &ReproduceSpec,
    nodes: &[Inventory],
    online: impl Fn(&str) -> bool,
) -> Result<RunPreview, Status> {
    let (reachable, unreachable): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| online(&node.node));
    let willing: Vec<_> = reachable
        .iter()
        .filter(|node| !node.job_user.is_empty())
        .collect();
    let able: Vec<_> = willing
        .iter()
        .filter(|node| node.gpus.len() >= spec.gpus as usize)
        .collect();
    let absent = spec.suspects.iter().find(|name| {
        !able
            .iter()
            .any(|node| node.gpus.iter().any(|gpu| node.is_called(gpu, name)))
    });
    let names = hostlist::fold(nodes.iter().map(|node| &node.node));
    let problem = match absent {
        _ if reachable.is_empty() => format!("no agent of {names} is online"),
        _ if willing.is_empty() => {
            format!("no agent of {names} runs jobs: start them with --allow-jobs")
        }
        _ if able.is_empty() => format!(
            "no node of {names} has {} for a job; `fleetctl nodes` lists them",
            text::count(spec.gpus, "GPU")
        ),
        Some(name) => format!(
            "the suspect {} is none of the cards that can run the job. Give an id such as {}, a UUID or a node, within --nodes",
            text::shorten(name, 80),
            able[0].gpu_id(0)
        ),
        None => {
            return Ok(RunPreview {
                online_nodes: able.iter().map(|node| node.node.clone()).collect(),
                unreachable_nodes: unreachable.iter().map(|node| node.node.clone()).collect(),
                gpus: able.iter().map(|node| node.gpus.len() as u32).sum(),
                duration_ms: spec.duration_ms,
                ..RunPreview::default()
            });
        }
    };
    Err(Status::failed_precondition(problem))
}
