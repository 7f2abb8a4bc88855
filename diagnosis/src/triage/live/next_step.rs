//! Words the command that comes after a finding about a running job.

use std::collections::BTreeSet;
use std::path::Path;

use fleet_proto::{hostlist, ids, text};

use super::jobs::{Job, Member};
use crate::commands::{self, nodes_argument};
use crate::triage::ranks::is_address;
use crate::triage::suggested_experiment::{SuggestedExperiment, Width};
use crate::{Cause, Code, Finding};

/// Replaces the catalogue's next step, which knows neither the job nor that it still runs.
pub(super) fn fit(job: &Job<'_>, finding: &mut Finding) {
    if finding.cause == Cause::Code {
        return;
    }
    let suspects = &finding.nodes;
    let is_placed = !suspects.is_empty() && !suspects.iter().any(|node| is_address(node));
    finding.next_step = if finding.is(Code::NoRankLate) {
        test_network(job, suspects)
    } else if finding.is(Code::JobStandsStill) {
        look_further(job)
    } else if !is_placed {
        format!(
            "The suspect is on a node that was not seen. Run `{}` to take in all nodes.",
            look_again(job, "all")
        )
    } else if finding.is(Code::RanksFellSilent) {
        format!(
            "See whether {} is up. Once it is and the job has ended, run `{}`, and then `{}`.",
            hostlist::fold(suspects),
            commands::network_test_of_nodes(suspects),
            burn_in(suspects)
        )
    } else if finding.is(Code::RankEndedFirst) {
        format!(
            "Read that rank's output, and end the job, which cannot go on. If the output gives no \
             reason, run `{}`.",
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
    if job.parts.len() > 1 || job.unseen() > 0 {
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
    if job.parts.len() == 1 {
        let nodes: Vec<_> = job.node_names().map(String::from).collect();
        return format!(
            "End the job, and test the links between its GPUs with `{}`.",
            burn_in(&nodes)
        );
    }
    let command = if suspects.is_empty() {
        commands::network_test_among(&Vec::from_iter(job.node_names()))
    } else {
        commands::network_test_of_nodes(suspects)
    };
    format!("End the job, and test the network with `{command}`.")
}

/// `nodes` is quoted for a shell.
fn look_again(job: &Job<'_>, nodes: &str) -> String {
    let command = format!("fleetctl triage --nodes {nodes} --live");
    if !commands::is_quotable(&job.name) {
        return command;
    }
    let name = text::command_line(&[format!("--job={}", job.name)]);
    format!("{command} {name}")
}

fn look_further(job: &Job<'_>) -> String {
    if job.unseen() > 0 {
        return format!(
            "The rank that holds it up may be one that was not seen. Run `{}`.",
            look_again(job, "all")
        );
    }
    format!(
        "To see whether it only pauses, run `{} --watch 2m`. If it hangs, end it. {}",
        look_again(job, &nodes_argument(job.node_names())),
        experiment(job, &[])
    )
}

/// A sentence with the experiment that tells the hardware from the code.
fn experiment(job: &Job<'_>, suspects: &[String]) -> String {
    let cards_a_node = job.parts.iter().map(|part| {
        let members = part.members.iter();
        let cards = members.flat_map(|member| &member.process.gpus);
        cards.collect::<BTreeSet<_>>().len()
    });
    let nodes = (job.world_size() as usize).div_ceil(job.ranks_a_node().max(1));
    let width = Width {
        nodes: nodes.max(job.parts.len()),
        cards_a_node: cards_a_node.max().unwrap_or(0),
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
    let has_quotable_words = launch
        .command
        .iter()
        .all(|word| commands::is_quotable(word));
    if !has_quotable_words || !commands::is_quotable(&launch.directory) {
        return None;
    }
    if !job.first.is_under_torchrun {
        return (job.members.len() == 1 && job.world_size() <= 1).then_some(launch);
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
