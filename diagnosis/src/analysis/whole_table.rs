//! The findings that are about the table as a whole, and about no job or node in it.

use std::collections::BTreeSet;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::text;

use super::impact;
use super::runs::{Runs, in_words};
use super::witnesses::Witnesses;
use crate::attribution::{self, Count, Mark, counted, factor};
use crate::{Cause, Code, Confidence, Finding, WatchedNode, commands};

/// Any fleet has some failures. A rate that is surely above this one needs a finding.
const MOST_BACKGROUND_RATE: f64 = 0.2;
/// A job that fails on this many nodes is to blame itself.
const NODES_THAT_CLEAR_EACH_OTHER: usize = 3;
/// More outages than this make one finding.
const MOST_OUTAGES_APART: usize = 3;
/// In a list of faults, a node is worth watching if it has this many times the median node's.
const OFTEN_LISTED: usize = 3;

/// The finding for a table that has no other, if its runs call for one.
///
/// `left_out` tells for each run whether a fault that has ended explains it.
pub(super) fn for_want_of_others(runs: &Runs<'_>, left_out: &[bool]) -> Option<Finding> {
    if !runs.iter().any(|run| run.is_finished()) {
        return Some(Code::TooFewRuns.finding(
            Confidence::Possible,
            "No run passed or failed.",
            "Give a table of finished jobs, or store some with `analyze --import` or \
             `fleetctl record`.",
        ));
    }
    let is_unexplained = |&run: &u32| !left_out[run as usize] && runs.get(run).is_finished();
    let listed: Vec<u32> = runs
        .in_order
        .iter()
        .copied()
        .filter(is_unexplained)
        .collect();
    let all: Count = listed
        .iter()
        .map(|&run| Count::of_one(runs.get(run).failed()))
        .sum();
    let needs_finding = !runs.has_passes() || all.interval().low > MOST_BACKGROUND_RATE;
    needs_finding.then(|| fails_everywhere(runs, &listed, all))
}

/// The finding for when too many runs fail to be background, and no factor sets them apart.
fn fails_everywhere(runs: &Runs<'_>, listed: &[u32], all: Count) -> Finding {
    let table = runs.table;
    let runs_with = |failure| {
        listed
            .iter()
            .filter(move |&&run| runs.get(run).result == failure)
    };
    let commonest = attribution::FAILURES
        .into_iter()
        .max_by_key(|&failure| runs_with(failure).count())
        .unwrap_or(RunResult::Fail);
    let nodes: BTreeSet<_> = runs_with(commonest)
        .flat_map(|&run| runs.nodes_of(run))
        .collect();
    let mut summary = format!(
        "Of all runs, {}, and no factor sets those apart.",
        counted(all)
    );
    let (code, next_step) = match commonest {
        RunResult::OutOfMemory => (
            Code::JobOutOfMemory,
            "Give the jobs more memory, or make them use less.",
        ),
        RunResult::Setup => (Code::JobCannotRun, "Mend what the errors name."),
        RunResult::Fail if all.passed() == 0 => {
            summary = format!(
                "The table has {} on {}, and no run that passed. It shows where faults were seen, \
                 and not whether any node or job has more than its share.",
                text::count(all.failed, "failure"),
                text::count(nodes.len(), "node")
            );
            (
                Code::NoPasses,
                "Add the runs that passed. If the job never passes, `fleetctl triage` reads its log.",
            )
        }
        _ if table.has_one_job() && nodes.len() >= NODES_THAT_CLEAR_EACH_OTHER => (
            Code::FailuresFollowJob,
            "Return no card. Look for the bug with `fleetctl reproduce --sanitize`.",
        ),
        _ => (
            Code::TooFewRuns,
            "Add runs from other nodes and other times, or try `fleetctl reproduce`.",
        ),
    };
    let mut finding = code.finding(Confidence::Possible, summary, next_step);
    let failed: Vec<u32> = listed
        .iter()
        .copied()
        .filter(|&run| runs.get(run).failed())
        .collect();
    finding.impact = Some(impact::of(runs, &failed));
    if let Some(job) = table.only_job()
        && finding.cause != Cause::Undetermined
    {
        finding.follows = vec![factor::JOB.into()];
        finding.jobs = vec![job.into()];
    }
    finding
}

/// The nodes that a list of faults names far more often than others, the most often first.
pub(super) fn often_listed(runs: &Runs<'_>) -> Vec<WatchedNode> {
    let times_listed = |node: Mark| {
        let of_node = runs.on(node).iter().copied();
        let failed: Vec<u32> = of_node.filter(|&run| runs.get(run).failed()).collect();
        (Witnesses::among(runs, &failed).sizes.len(), node)
    };
    let mut nodes: Vec<(usize, Mark)> = runs.table.nodes().map(times_listed).collect();
    nodes.sort_by_key(|&(times, _)| std::cmp::Reverse(times));
    let median = nodes
        .get(nodes.len() / 2)
        .map_or(0, |&(times, _)| times)
        .max(1);
    nodes.retain(|&(times, _)| times >= OFTEN_LISTED * median);
    let line = |(times, node): (usize, Mark)| {
        let name = runs.table.label(node);
        WatchedNode {
            node: name.into(),
            devices: Vec::new(),
            reason: format!(
                "Listed on {times} occasions, where the median node is on {median}. The table does \
                 not say how much each node ran."
            ),
            burn_in: commands::standard_burn_in(name),
        }
    };
    nodes.into_iter().map(line).collect()
}

/// A finding for each outage, or one for them all if they are many. Each is its failed runs.
pub(super) fn outages(runs: &Runs<'_>, outages: &[Vec<u32>]) -> Vec<Finding> {
    let finding = |summary: String, failed: &[u32]| {
        let next_step = "Return no card. Read the logs of the file systems, the network, the power \
                         and the scheduler for that time.";
        // Without users, one user's many jobs would look the same.
        let confidence = if runs.has_users {
            Confidence::Likely
        } else {
            Confidence::Possible
        };
        Finding {
            follows: vec![factor::TIME.into()],
            impact: Some(impact::of(runs, failed)),
            ..Code::FleetOutage.finding(confidence, summary, next_step)
        }
    };
    if outages.len() <= MOST_OUTAGES_APART {
        let of_one = |failed: &Vec<u32>| finding(describe_outage(runs, failed), failed);
        return outages.iter().map(of_one).collect();
    }
    let summary = format!(
        "The runs of many nodes failed together at {} times.",
        outages.len()
    );
    let lines = outages
        .iter()
        .rev()
        .map(|failed| describe_outage(runs, failed));
    vec![finding(summary, &outages.concat()).citing(lines)]
}

fn describe_outage(runs: &Runs<'_>, failed: &[u32]) -> String {
    let time_of = |run: Option<&u32>| runs.time_of(run).unwrap_or(0);
    let nodes: BTreeSet<_> = failed.iter().flat_map(|&run| runs.nodes_of(run)).collect();
    let users: BTreeSet<_> = failed
        .iter()
        .filter_map(|&run| runs.get(run).user)
        .collect();
    let of_users = match users.len() {
        0 => String::new(),
        count => format!(" of {}", text::count(count, "user")),
    };
    let began = in_words(time_of(failed.first()));
    let ended = in_words(time_of(failed.last()));
    let when = if began == ended {
        format!("At {began}")
    } else {
        format!("From {began} to {ended}")
    };
    format!(
        "{when}, {}{of_users} failed on {}.",
        text::count(failed.len(), "run"),
        text::count(nodes.len(), "node")
    )
}
