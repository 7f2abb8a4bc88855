//! The nodes that have dropped out of an experiment, and the findings about them.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, hostlist};

use super::Wide;
use super::pool::FactorId;
use crate::experiment::trials::EndedTrial;
use crate::experiment::write_up::quote_errors;
use crate::rules::short_hostlist;
use crate::{Code, Confidence, Finding, commands};

/// A node that has kept this many trials from running, as by being busy, is not used again.
const MOST_HINDRANCES: usize = 2;

/// The members of a trial that did not do their part for a reason of their own, with that reason.
fn hindrances<'a>(trial: &EndedTrial<'a>) -> impl Iterator<Item = (&'a str, &'a Ending)> {
    trial.members.iter().filter_map(|member| {
        let ending = member.ending.as_ref()?;
        let is_own = !matches!(
            ending.kind(),
            Kind::Completed | Kind::PartnerEnded | Kind::Cancelled
        );
        is_own.then_some((member.task.node.as_str(), ending))
    })
}

/// The nodes of a trial on which its command could not start.
fn not_started_on<'a>(trial: &EndedTrial<'a>) -> Vec<&'a str> {
    // A sanitizer that is missing says nothing of the job.
    let has_not_started = trial
        .job_end()
        .is_some_and(|end| !end.not_started.is_empty());
    if trial.placement.sanitize || !has_not_started {
        return Vec::new();
    }
    match trial.joint {
        Some(joint) => joint.not_started_on.iter().map(String::as_str).collect(),
        None => trial.placement.nodes().collect(),
    }
}

/// Whether some of a trial's nodes kept it from running, and will be left out for that. A command
/// that starts on none of them is wrong itself.
pub(super) fn was_kept_back(trial: &EndedTrial<'_>) -> bool {
    let not_started = not_started_on(trial).len();
    (1..trial.members.len()).contains(&not_started) || hindrances(trial).next().is_some()
}

impl Wide<'_> {
    /// The nodes that have not dropped out. The job may be what took a lost node away, so that one
    /// is not used again even if it returns.
    pub(super) fn remaining_nodes(&self) -> Vec<FactorId> {
        let mut dropped = BTreeSet::new();
        let mut hindrances_by_node = BTreeMap::<&str, usize>::new();
        for trial in &self.trials {
            dropped.extend(not_started_on(trial));
            for (node, ending) in hindrances(trial) {
                let count = hindrances_by_node.entry(node).or_default();
                *count += 1;
                if ending.is_of_lost_node() || *count >= MOST_HINDRANCES {
                    dropped.insert(node);
                }
            }
        }
        let nodes = 0..self.pool.nodes.len();
        nodes
            .filter(|&node| !dropped.contains(self.pool.nodes[node].name()))
            .collect()
    }

    pub(super) fn lost_nodes(&self) -> Option<Finding> {
        let mut nodes = BTreeSet::new();
        let mut lines = Vec::new();
        for trial in &self.trials {
            for (node, ending) in hindrances(trial).filter(|(_, ending)| ending.is_of_lost_node()) {
                nodes.insert(node);
                lines.push(format!("trial {}, {node}: {}", trial.number, ending.detail));
            }
        }
        if nodes.is_empty() {
            return None;
        }
        let summary = format!(
            "{} dropped out, and was not used again. The job was stopped on the other nodes of \
             that trial, which counts for nothing.",
            short_hostlist(&nodes)
        );
        let next_step = format!(
            "Once it is back, run `fleetctl triage --nodes {}` for what it logged, and then `{}`.",
            commands::nodes_argument(&nodes),
            commands::standard_burn_in(&hostlist::fold(&nodes))
        );
        let mut finding = Code::NodeLostInTrial.finding(Confidence::Possible, summary, next_step);
        finding.nodes = nodes.into_iter().map(String::from).collect();
        Some(finding.citing(lines))
    }

    pub(super) fn nodes_that_cannot_start(&self) -> Option<Finding> {
        let nodes: BTreeSet<_> = self.trials.iter().flat_map(not_started_on).collect();
        if nodes.is_empty() {
            return None;
        }
        let summary = format!(
            "The job could not start on {}, so later trials did without.",
            short_hostlist(&nodes)
        );
        let next_step = "Make the program and its directory available there, to the account that \
                         runs jobs. This is no evidence about any card.";
        let mut finding = Code::JobCannotRun.finding(Confidence::Likely, summary, next_step);
        finding.nodes = nodes.into_iter().map(String::from).collect();
        let trials = self
            .trials
            .iter()
            .filter(|trial| !not_started_on(trial).is_empty());
        Some(finding.citing(quote_errors(trials)))
    }

    pub(super) fn too_few_nodes(&self) -> Option<Finding> {
        let remaining = self.remaining_nodes();
        if remaining.len() >= self.full.nodes {
            return None;
        }
        let mut summary = format!(
            "A trial needs {} nodes, and {} could run the job",
            self.full.nodes,
            remaining.len()
        );
        if !remaining.is_empty() {
            summary += &format!(" ({})", short_hostlist(self.names(&remaining)));
        }
        summary += ".";
        let next_step = "See with `fleetctl nodes` which nodes are online and idle. Select more \
                         with --nodes, or lower --trial-nodes.";
        Some(Code::TooFewNodes.finding(Confidence::Possible, summary, next_step))
    }
}
