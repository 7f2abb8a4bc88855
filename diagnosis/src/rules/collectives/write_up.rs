//! The words of a finding about all-reduces.

use std::collections::BTreeMap;

use fleet_proto::{hostlist, text};

use super::problem::{Problem, Symptom, TIMEOUT};
use crate::collectives::{AllReduceRun, Member};
use crate::commands::nodes_argument;
use crate::rules::wording::short_hostlist;
use crate::{Cause, Code, CollectiveOutcome, Confidence, Finding};

/// An agent's words are cut to this length.
const LONGEST_DETAIL: usize = 400;
/// A smaller group has a half with only one node.
const FEWEST_TO_HALVE: usize = 4;

const WITH_LOG: &str = "To have NCCL say more, start the agent with NCCL_DEBUG=INFO and \
                        NCCL_DEBUG_FILE=/tmp/nccl.%p.log.";
const SETUP_WITHIN: &str = "Check that the agent has enough room in /dev/shm, that `ulimit -l` is \
                            unlimited, and that its NCCL_* variables are right.";
const SETUP_ACROSS: &str = "Check that NCCL_SOCKET_IFNAME and NCCL_IB_HCA are set for the agents \
                            as for jobs, that no firewall lies between the nodes, and that \
                            `ulimit -l` is unlimited.";
const SHARED_CAUSES: &str = "Check that NCCL's version suits the driver and the cards, and that \
                             neither ACS nor an IOMMU blocks copies between them.";

/// One finding for problems that have the same code and symptom.
pub(super) fn finding(code: Code, problems: &[Problem<'_, '_>]) -> Option<Finding> {
    let first = problems.first()?;
    let mut suspects: Vec<_> = problems.iter().flat_map(Problem::suspects).collect();
    suspects.sort_by(|left, right| hostlist::compare(left, right));
    let all_nodes: Vec<_> = problems.iter().flat_map(Problem::nodes).collect();

    let confidence = match code.cause() {
        Cause::Hardware => Confidence::Confirmed,
        _ if code == Code::AllReduceNotRun => Confidence::Confirmed,
        _ if first.has_recurred => Confidence::Likely,
        _ => Confidence::Possible,
    };
    let summary = summary(code, first, &short_hostlist(&all_nodes));
    let next_step = next_step(code, first, &all_nodes);
    let runs = problems.iter().flat_map(|problem| problem.test.runs());
    let mut finding = code
        .finding(confidence, summary, next_step)
        .citing(runs.flat_map(account));
    finding.nodes = suspects;
    if code.cause() == Cause::Hardware {
        finding.follows = vec!["node".into()];
    }
    Some(finding)
}

fn summary(code: Code, problem: &Problem<'_, '_>, nodes: &str) -> String {
    let place = if problem.run.is_across() {
        "across"
    } else {
        "within"
    };
    let what = match problem.symptom {
        Symptom::WrongSums => "gave wrong sums",
        Symptom::Crash => "ended in a CUDA error",
        Symptom::Error(TIMEOUT) => "hung",
        Symptom::Error(_) => "ended in an error of NCCL",
        Symptom::Setup => "ended in an error that points at the set-up",
        Symptom::NotRun => "did not run to its end",
        Symptom::Slow => "was slower than like ones",
    };
    let how_often = if problem.has_recurred {
        ", and again in a retest"
    } else if problem.test.last().outcome == CollectiveOutcome::Clean {
        ", but its retest was clean"
    } else {
        ""
    };
    let meaning = match code {
        Code::AllReduceWrongSums => " A node with the same cards and software gave none.",
        Code::AllReduceFailsEverywhere => " None with the same cards and software did better.",
        Code::AllReduceSetup | Code::AllReduceNotRun => "",
        _ => " That does not show which part is at fault.",
    };
    format!("The all-reduce {place} {nodes} {what}{how_often}.{meaning}")
}

fn nccl_burn_in(nodes: &[&String]) -> String {
    let nodes = nodes_argument(nodes);
    format!("`fleetctl burn-in --nodes {nodes} --devices network --transports nccl`")
}

fn next_step(code: Code, problem: &Problem<'_, '_>, nodes: &[&String]) -> String {
    let is_across = problem.run.is_across();
    let again = nccl_burn_in(nodes);
    let test_cards = format!(
        "`fleetctl burn-in --nodes {} --devices gpu --suite standard`",
        nodes_argument(nodes)
    );
    match code {
        Code::AllReduceNotRun => format!("Run {again} once the nodes are up and idle."),
        Code::AllReduceSetup => {
            let usual = if is_across {
                SETUP_ACROSS
            } else {
                SETUP_WITHIN
            };
            let endings = problem.run.members.iter().filter_map(Member::ending);
            let mut remedies = endings.map(|ending| ending.remedy.as_str());
            let remedy = remedies.find(|remedy| !remedy.is_empty()).unwrap_or(usual);
            format!("{remedy} Then run {again}.")
        }
        Code::AllReduceFailsEverywhere if is_across => {
            format!("{SETUP_ACROSS} {WITH_LOG} Then run {again}.")
        }
        Code::AllReduceFailsEverywhere => format!("{SHARED_CAUSES} {WITH_LOG} Then run {again}."),
        Code::AllReduceWrongSums => format!(
            "Drain the node, and find the card or the link with {test_cards}. Compare its ACS and \
             IOMMU settings with a sound node's before anything is replaced."
        ),
        _ if is_across => narrow_down(problem, nodes),
        Code::AllReduceFailed => {
            format!("Test the cards and their links with {test_cards}. {WITH_LOG}")
        }
        _ => format!("Test the cards and their links with {test_cards}."),
    }
}

/// How to find the node, in a group whose all-reduce went wrong.
fn narrow_down(problem: &Problem<'_, '_>, nodes: &[&String]) -> String {
    let mut step = if nodes.len() >= FEWEST_TO_HALVE {
        let (front, back) = nodes.split_at(nodes.len() / 2);
        format!(
            "Test each half of the group, and halve the worse one again: {} and {}.",
            nccl_burn_in(front),
            nccl_burn_in(back)
        )
    } else {
        format!(
            "Test their ports with `fleetctl burn-in --nodes {} --devices network`, and then each \
             node with a partner that has passed.",
            nodes_argument(nodes)
        )
    };
    if matches!(problem.symptom, Symptom::Error(_)) {
        step += &format!(" {SETUP_ACROSS}");
    }
    step
}

/// The lines of evidence on one run: its figures, and what its nodes said.
fn account(run: &AllReduceRun<'_>) -> Vec<String> {
    let which = if run.work.is_retest {
        "retest"
    } else {
        "first test"
    };
    let mut figures = format!(
        "{}, {which}: {} of {} sums were wrong",
        short_hostlist(&run.work.nodes),
        run.total(|result| result.wrong),
        run.total(|result| result.checked)
    );
    if let Some(speed) = run.bus_gb_per_s() {
        figures += &format!(", at {speed:.1} GB/s");
    }
    if let Some(usual) = run.usual_gb_per_s {
        figures += &format!(" against a usual {usual:.1}");
    }

    let mut nodes_by_remark = BTreeMap::<_, Vec<_>>::new();
    for member in &run.members {
        if let Some(remark) = remark(member, run.is_across()) {
            let nodes = nodes_by_remark.entry(remark).or_default();
            nodes.push(member.node.name());
        }
    }
    let mut lines = Vec::new();
    if run.total(|result| result.checked) > 0 {
        lines.push(figures);
    }
    for (remark, nodes) in nodes_by_remark {
        lines.push(format!("{}, {which}: {remark}", short_hostlist(nodes)));
    }
    lines
}

/// What one node has to add to the figures of its run.
fn remark(member: &Member<'_>, is_across: bool) -> Option<String> {
    let own_ending = member.interruption().or(member.crash());
    let words = match (own_ending, member.result()) {
        (Some(ending), _) => &ending.detail,
        (None, Some(result)) if result.error.is_some() => &result.detail,
        (None, Some(result)) if !result.unavailable.is_empty() => &result.unavailable,
        (None, Some(result)) if result.wrong > 0 => {
            return is_across.then(|| text::count(result.wrong, "wrong sum"));
        }
        (None, Some(result)) if result.planted_caught != result.planted => {
            "the check missed an error that was planted to prove it"
        }
        _ => return None,
    };
    Some(text::shorten(words, LONGEST_DETAIL))
}
