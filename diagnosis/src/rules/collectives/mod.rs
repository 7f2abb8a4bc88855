//! All-reduces through NCCL.
//!
//! A collective gives one result for all of its ranks, so it never names a card. It names a node
//! as hardware only when that node alone gives wrong sums twice, and a like node gives none.

mod problem;
#[cfg(test)]
mod tests;
mod write_up;

use std::collections::{BTreeMap, HashMap, HashSet};

use fleet_proto::run;

use self::problem::{Problem, Symptom};
use super::cards_in_traffic::is_cards_own_fault;
use super::{Case, Judgement, Outcome};
use crate::collectives::{self, Build, Collectives, GroupTest};
use crate::{Cause, Code, Confidence, Verdict};

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    if !collectives::are_wanted(case.spec) {
        return;
    }
    let collectives = Collectives::of(case.evidence);
    let findings = outcome.judgements.iter().map(|earlier| &earlier.finding);
    let of_hardware = findings.filter(|finding| finding.cause == Cause::Hardware);
    let faulty_nodes: HashSet<_> = of_hardware.flat_map(|finding| finding.places()).collect();

    let mut judgements = judge(&collectives.within, &faulty_nodes);
    judgements.extend(judge(&collectives.across, &faulty_nodes));
    outcome.judgements.extend(judgements);
}

/// How the tests of one build went.
#[derive(Default)]
struct Peers {
    passed: usize,
    /// What went wrong twice in each of the others that has a result, if anything did.
    symptoms: Vec<Option<Symptom>>,
}

impl Peers {
    /// Whether there are several, and the same thing went wrong twice in all of them.
    fn all_fail_alike(&self) -> bool {
        let [first @ Some(_), others @ ..] = &self.symptoms[..] else {
            return false;
        };
        self.passed == 0 && !others.is_empty() && others.iter().all(|other| other == first)
    }
}

/// Judges the tests within nodes, or those across them.
fn judge(tests: &[GroupTest<'_>], faulty_nodes: &HashSet<&str>) -> Vec<Judgement> {
    let mut peers_by_build = HashMap::<Build<'_>, Peers>::new();
    let mut problems = Vec::new();
    for test in tests {
        let peers = peers_by_build.entry(test.last().build()).or_default();
        peers.passed += usize::from(test.has_passed());
        let Some(problem) = Problem::of(test) else {
            continue;
        };
        if problem.symptom != Symptom::NotRun {
            let lasting = problem.has_recurred.then_some(problem.symptom);
            peers.symptoms.push(lasting);
        }
        problems.push(problem);
    }

    let mut problems_by_finding = BTreeMap::<_, Vec<_>>::new();
    for problem in problems {
        let mut nodes = problem.nodes().iter();
        let is_explained = nodes.any(|node| faulty_nodes.contains(node.as_str()));
        if problem.symptom == Symptom::Slow && is_explained {
            continue;
        }
        let peers = &peers_by_build[&problem.test.last().build()];
        let code = code_of(&problem, peers);
        // A faulty node, and a group that has to be halved, each need a next step of their own.
        let needs_halving = problem.run.is_across() && code.cause() == Cause::Undetermined;
        let stands_alone = code.cause() == Cause::Hardware || needs_halving;
        let alone = stands_alone.then(|| problem.run.first_node());
        let key = (code, problem.symptom, problem.has_recurred, alone);
        problems_by_finding.entry(key).or_default().push(problem);
    }

    let mut judgements = Vec::new();
    for ((code, ..), problems) in problems_by_finding {
        let verdict = match code.cause() {
            Cause::Hardware => Verdict::Fail,
            _ => Verdict::Untested,
        };
        judgements.extend(write_up::finding(code, &problems).map(|finding| Judgement {
            finding,
            verdict,
            devices: Vec::new(),
        }));
    }
    judgements
}

fn code_of(problem: &Problem<'_, '_>, peers: &Peers) -> Code {
    let is_nodes_own = problem.has_recurred && !problem.run.is_across() && peers.passed > 0;
    match problem.symptom {
        Symptom::NotRun => Code::AllReduceNotRun,
        Symptom::Slow => Code::AllReduceSlow,
        Symptom::Setup => Code::AllReduceSetup,
        _ if peers.all_fail_alike() => Code::AllReduceFailsEverywhere,
        Symptom::WrongSums if is_nodes_own => Code::AllReduceWrongSums,
        Symptom::WrongSums => Code::AllReduceWrongUnexplained,
        Symptom::Error(_) | Symptom::Crash => Code::AllReduceFailed,
    }
}

/// Says that a run stopped short of its all-reduces, unless another finding says that it did.
pub(super) fn apply_to_unfinished_run(case: &Case<'_>, outcome: &mut Outcome) {
    let (code, summary, next_step) = match case.run.state() {
        run::State::Finished => return,
        run::State::Cancelled => (
            Code::Cancelled,
            "The run was cancelled before its all-reduces were done.",
            "Test these nodes again.",
        ),
        _ => (
            Code::NotFinished,
            "The run is still going, and its all-reduces are not done.",
            "Wait for the run with `fleetctl watch`.",
        ),
    };
    let mut earlier = outcome.judgements.iter();
    if collectives::are_wanted(case.spec) && !earlier.any(|other| other.finding.is(code)) {
        outcome.judgements.push(Judgement {
            finding: code.finding(Confidence::Confirmed, summary, next_step),
            verdict: Verdict::Untested,
            devices: Vec::new(),
        });
    }
}
