//! Words the command that comes after a finding about a running job.

use std::collections::BTreeSet;
use std::path::Path;

use fleet_proto::{hostlist, ids, text};

use super::Circumstances;
use super::jobs::{Job, Member, Part};
use crate::commands::{self, nodes_argument};
use crate::triage::ranks::is_address;
use crate::triage::suggested_experiment::{SuggestedExperiment, Width};
use crate::{Cause, Code, Finding};

/// Replaces the catalogue's next step, which knows neither the job nor that it still runs.
pub(super) fn fit(job: &Job<'_>, circumstances: &Circumstances, finding: &mut Finding) {
    if finding.cause == Cause::Code {
        return;
    }
    let suspects = &finding.nodes;
    let is_placed = !suspects.is_empty() && !suspects.iter().any(|node| is_address(node));
    finding.next_step = if finding.is(Code::NoRankLate) {
        test_network(job, suspects)
    } else if finding.is(Code::JobStandsStill) {
        look_further(job, circumstances)
    } else if !is_placed {
        let advice = look_wider(job, circumstances);
        format!("The suspect is on a node that was not seen. {advice}")
    } else if finding.is(Code::RanksFellSilent) {
        format!(
            "See whether {} is up. Once it is and the job has ended, run `{}`, and then `{}`.",
            hostlist::fold(suspects),
            commands::network_test_of_nodes(suspects),
            burn_in(suspects)
        )
    } else if finding.is(Code::RankEndedFirst) {
        format!(
            "Read that rank's output. If it had done its work, let the others finish. Otherwise \
             end the job, and if the output gives no reason, run `{}`.",
            burn_in(suspects)
        )
    } else {
        format!(
            "If its stack does not explain the wait, end the job. {} To test the node by itself, \
             run `{}`.",
            experiment(job, &suspects_to_try(job, finding)),
            burn_in(suspects)
        )
    };
}

/// The nodes that a finding names. A job on one node singles out none, so there it is the cards.
fn suspects_to_try(job: &Job<'_>, finding: &Finding) -> Vec<String> {
    if !job.is_on_one_node() {
        return finding.nodes.clone();
    }
    let mut cards = BTreeSet::new();
    for Member { node, process } in &job.members {
        if process
            .rank
            .is_none_or(|rank| finding.ranks.contains(&rank))
        {
            cards.extend(process.gpus.iter().map(|&gpu| ids::gpu(&node.node, gpu)));
        }
    }
    cards.into_iter().collect()
}

fn burn_in(nodes: &[String]) -> String {
    commands::standard_burn_in(&hostlist::fold(nodes))
}

fn test_network(job: &Job<'_>, suspects: &[String]) -> String {
    if job.is_on_one_node() {
        let nodes: Vec<_> = job.node_names().map(String::from).collect();
        return format!(
            "End the job, and test the links between its GPUs with `{}`.",
            burn_in(&nodes)
        );
    }
    let command = if suspects.is_empty() && job.unseen() == 0 {
        commands::network_test_among(&Vec::from_iter(job.node_names()))
    } else {
        commands::network_test_of_nodes(suspects)
    };
    format!("End the job, and test the network with `{command}`.")
}

/// The command for another look. `nodes` is quoted for a shell.
fn look_again(job: &Job<'_>, circumstances: &Circumstances, nodes: &str) -> String {
    let flag = if circumstances.is_over_ssh {
        "--ssh"
    } else {
        "--nodes"
    };
    let command = format!("fleetctl triage {flag} {nodes} --live");
    // Without ranks, a job has another name on each node.
    if !job.has_ranks() && !job.is_on_one_node() {
        return command;
    }
    let job_flag = text::suggested_word(&format!("--job={}", job.name));
    format!("{command} {job_flag}")
}

/// A sentence with the look that takes in the nodes which this one lacked.
fn look_wider(job: &Job<'_>, circumstances: &Circumstances) -> String {
    if circumstances.is_over_ssh {
        let command = look_again(job, circumstances, "HOSTLIST");
        return format!("Run `{command}` with all of the job's nodes.");
    }
    let command = look_again(job, circumstances, "all");
    format!("Run `{command}` to take in all nodes.")
}

fn look_further(job: &Job<'_>, circumstances: &Circumstances) -> String {
    // Without ranks, a wider look would join no more parts: most nodes do not ask RAS.
    if job.has_ranks() && job.unseen() > 0 {
        let advice = look_wider(job, circumstances);
        return format!("The rank that holds it up may be one that was not seen. {advice}");
    }
    format!(
        "To see whether it only pauses, run `{} --watch 2m`. If it hangs, end it. {}",
        look_again(job, circumstances, &nodes_argument(job.node_names())),
        experiment(job, &[])
    )
}

/// A sentence with the experiment that tells the hardware from the code.
fn experiment(job: &Job<'_>, suspects: &[String]) -> String {
    let nodes = job.size().div_ceil(job.ranks_a_node().max(1));
    let width = Width {
        nodes: nodes.max(job.parts.len()),
        cards_a_node: job.parts.iter().map(Part::cards).max().unwrap_or(0),
    };
    let experiment = SuggestedExperiment {
        suspects,
        width: Some(width),
        launch: launch_command(job),
        is_hang: true,
    };
    experiment.advice()
}

/// What starts one node's part of the job, if that can be told from the command of a rank.
fn launch_command(job: &Job<'_>) -> Option<fleet_proto::Job> {
    let mut launch = job.first.job.clone()?;
    let program = Path::new(launch.command.first()?);
    if !job.first.is_under_torchrun {
        return (job.members.len() == 1 && job.is_on_one_node()).then_some(launch);
    }
    // torchrun starts a script as `python -u SCRIPT`, and is installed beside that Python.
    if launch.command.get(1)? != "-u" {
        return None;
    }
    let torchrun = program.with_file_name("torchrun").to_string_lossy().into();
    let ranks = format!("--nproc-per-node={}", job.ranks_a_node());
    launch.command.splice(..2, [torchrun, ranks]);
    Some(launch)
}
