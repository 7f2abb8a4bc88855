//! Makes each next step a command that can be pasted, with this job's own command and nodes.

use fleet_proto::{Job, ReproduceSpec, Stall, text};

use super::course::Course;
use super::job::RecordedJob;
use super::nodes::RecordedNode;
use crate::triage::SuggestedExperiment;
use crate::{Cause, Code, Component, Finding, commands};

/// A bug and bad hardware both cause these, and trials of the job itself tell which it is.
const SETTLED_BY_TRIALS: [Code; 16] = [
    Code::CollectiveGaveWrongValues,
    Code::CollectiveTimeout,
    Code::EngineStalled,
    Code::GpuFault,
    Code::JobStandsStill,
    Code::JobWentQuiet,
    Code::LibraryCallFailed,
    Code::LossNotFinite,
    Code::PeerWentAway,
    Code::ProcessCrashed,
    Code::RankEndedFirst,
    Code::RankLate,
    Code::RankStandsApart,
    Code::RanksFellSilent,
    Code::RuntimeTrouble,
    Code::UnknownFailure,
];

/// A trial that hunts a hang gets this many times as long as the job took to stall.
const TIMEOUT_FACTOR: u64 = 2;
const MINUTE_MS: u64 = 60_000;

/// Rewrites the next steps that the recording knows better.
pub(super) fn make_exact(
    job: &RecordedJob,
    course: &Course<'_>,
    nodes: &[RecordedNode],
    findings: &mut [Finding],
) {
    for finding in findings {
        let Some(code) = finding.known_code() else {
            continue;
        };
        if SETTLED_BY_TRIALS.contains(&code) {
            finding.next_step = if runs_elsewhere(job) {
                step_for_client(course, finding)
            } else {
                let spec = experiment(job, course, nodes, finding);
                trials_step(job, code, &spec)
            };
        } else if course.stall.is_none()
            && is_about_the_jobs_nodes(job, finding)
            && let Some(meaning) = code.in_logs()
        {
            finding.next_step = meaning.next_step.for_nodes(job.nodes());
        }
    }
}

/// Whether `record` ran only a client such as `srun`, and so knows nothing of where the job was.
fn runs_elsewhere(job: &RecordedJob) -> bool {
    let command = job.start().and_then(|start| start.job.as_ref());
    command.is_some_and(Job::runs_elsewhere)
}

fn step_for_client(course: &Course<'_>, finding: &Finding) -> String {
    let experiment = SuggestedExperiment {
        suspects: &[&finding.devices[..], &finding.nodes[..]].concat(),
        width: None,
        launch: None,
        is_hang: course.stall.is_some(),
    };
    experiment.advice()
}

/// Whether a finding asks for a test of some nodes, and the logs did not say which.
fn is_about_the_jobs_nodes(job: &RecordedJob, finding: &Finding) -> bool {
    let is_placed = finding.places().next().is_some() || !finding.ranks.is_empty();
    // A lone task that uses the network has started others, on nodes that are not known.
    let has_unknown_nodes = finding.component == Some(Component::Network) && job.task_count() == 1;
    let may_be_hardware = matches!(finding.cause, Cause::Hardware | Cause::Undetermined);
    may_be_hardware && !is_placed && !has_unknown_nodes && !runs_elsewhere(job)
}

fn experiment(
    job: &RecordedJob,
    course: &Course<'_>,
    nodes: &[RecordedNode],
    finding: &Finding,
) -> ReproduceSpec {
    let trial_nodes = job.nodes().len();
    let mut suspects = [&finding.devices[..], &finding.nodes[..]].concat();
    if suspects.is_empty() && trial_nodes == 1 {
        suspects = nodes.iter().flat_map(RecordedNode::used_card_ids).collect();
        if suspects.is_empty() {
            suspects.extend(job.nodes());
        }
    }
    let cards = nodes.iter().map(|node| node.used_card_ids().len());
    ReproduceSpec {
        job: job.start().and_then(|start| start.job.clone()),
        suspects,
        trial_nodes: trial_nodes as u32,
        gpus: cards.max().unwrap_or(0) as u32,
        hang: course.stall.is_some(),
        timeout_ms: course.stall.map_or(0, |stall| timeout_ms(job, stall)),
        ..ReproduceSpec::default()
    }
}

/// A limit for a trial, in whole minutes.
fn timeout_ms(job: &RecordedJob, stall: &Stall) -> u64 {
    let until_noticed_ms = stall.unix_ms.saturating_sub(job.started_unix_ms());
    let generous_ms = until_noticed_ms.saturating_mul(TIMEOUT_FACTOR);
    let minutes = generous_ms.div_ceil(MINUTE_MS).max(1);
    minutes.saturating_mul(MINUTE_MS)
}

fn trials_step(job: &RecordedJob, code: Code, spec: &ReproduceSpec) -> String {
    let command = commands::reproduce(spec);
    let mut step = format!("To tell the hardware from the code, run `{command}`.");
    if code == Code::GpuFault {
        step += " With --sanitize, it also looks for the bad access itself.";
    }
    if spec.hang {
        let limit = text::duration(spec.timeout_ms);
        step += &format!(
            " A trial that takes over {limit} counts as hung, so keep a sound run shorter."
        );
    }
    if job.task_count() > job.nodes().len() {
        step += " A trial starts the command once on each node, so put a launcher such as torchrun \
                 before it.";
    }
    step
}
