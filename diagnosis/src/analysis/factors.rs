//! The findings for what the search explains: jobs, inputs, drivers, racks and other labels.

use std::collections::BTreeMap;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::text;

use super::impact;
use super::runs::Runs;
use crate::attribution::{self, Count, Explanation, Kind, counted, factor};
use crate::{Code, Confidence, Finding, WatchedNode, standard_burn_in};

/// More jobs than this with the same code make one finding.
const MOST_JOBS_APART: usize = 3;
/// That finding names them all, and gives the figures of this many.
const JOBS_QUOTED: usize = 5;

/// An explanation, with the failures of the whole table that it is about.
pub(super) struct Explained {
    pub(super) explanation: Explanation,
    pub(super) failed: Vec<u32>,
}

/// Counts each explanation's runs again, and all the others.
///
/// The search leaves out what other causes explain. A reader's "elsewhere" is all that ran
/// elsewhere, and can be checked against the table.
pub(super) fn recount(runs: &Runs<'_>, explanations: Vec<Explanation>) -> Vec<Explained> {
    let table = runs.table;
    let mut by_result = BTreeMap::<RunResult, u32>::new();
    for run in runs.iter() {
        *by_result.entry(run.result).or_default() += 1;
    }
    let runs_with = |result| by_result.get(&result).copied().unwrap_or(0);
    let recount_one = |mut explanation: Explanation| {
        let failure = explanation.failure;
        let mut failed = explanation
            .rule
            .runs(table, |run| table.bears_on(run, failure));
        let inside_runs = failed.len() as u32;
        failed.retain(|&run| table.result(run) == failure);
        explanation.inside = Count {
            runs: inside_runs,
            failed: failed.len() as u32,
        };
        let all = Count {
            runs: runs_with(RunResult::Pass) + runs_with(failure),
            failed: runs_with(failure),
        };
        explanation.elsewhere = all - explanation.inside;
        Explained {
            explanation,
            failed,
        }
    };
    explanations.into_iter().map(recount_one).collect()
}

/// A finding for each explanation, but one for many jobs that are alike.
pub(super) fn findings(runs: &Runs<'_>, explained: &[Explained]) -> Vec<Finding> {
    let table = runs.table;
    let mut findings = Vec::new();
    let mut jobs_by_code = BTreeMap::<Code, Vec<&Explained>>::new();
    for one in explained {
        if one.explanation.rule.first().kind(table) == Kind::Job {
            let code = attribution::code(table, &one.explanation);
            jobs_by_code.entry(code).or_default().push(one);
        } else {
            findings.push(finding(runs, one));
        }
    }
    for (code, jobs) in jobs_by_code {
        if jobs.len() > MOST_JOBS_APART {
            findings.push(folded(runs, code, jobs));
        } else {
            findings.extend(jobs.into_iter().map(|one| finding(runs, one)));
        }
    }
    findings
}

/// The nodes that would explain some failures as well as a job or a label does.
pub(super) fn rival_nodes(runs: &Runs<'_>, explained: &[Explained]) -> Vec<WatchedNode> {
    let table = runs.table;
    let mut lines = Vec::new();
    for Explained { explanation, .. } in explained {
        if explanation.failure != RunResult::Fail {
            continue;
        }
        let alone = explanation
            .confounded
            .iter()
            .filter_map(|rival| rival.only_term()?.only_mark());
        let places = alone.filter(|mark| table.hardware().contains(mark));
        for node in places.filter_map(|place| runs.node_of(place)) {
            let name = table.label(node);
            lines.push(WatchedNode {
                node: name.into(),
                devices: Vec::new(),
                reason: format!(
                    "With {}, {} of {} runs failed. Too few of those ran on other nodes to clear this one.",
                    explanation.rule.describe(table),
                    explanation.inside.failed,
                    explanation.inside.runs
                ),
                burn_in: standard_burn_in(name),
            });
        }
    }
    lines
}

fn finding(runs: &Runs<'_>, explained: &Explained) -> Finding {
    Finding {
        impact: Some(impact::of(runs, &explained.failed)),
        ..attribution::finding(runs.table, &explained.explanation)
    }
}

/// One finding that names all these jobs, the costliest first.
fn folded(runs: &Runs<'_>, code: Code, jobs: Vec<&Explained>) -> Finding {
    let table = runs.table;
    let with_cost =
        |one: &'_ Explained| impact::of(runs, &one.failed).gpu_hours_lost.unwrap_or(0.0);
    let mut ranked: Vec<(f64, &Explained)> =
        jobs.into_iter().map(|one| (with_cost(one), one)).collect();
    // The sort is stable, and the jobs with the most failures come first already.
    ranked.sort_by(|(left, _), (right, _)| right.total_cmp(left));
    let jobs = || ranked.iter().map(|(_, one)| *one);

    let mut is_named = foldhash::HashSet::default();
    let marks = jobs().map(|one| one.explanation.rule.first().marks[0]);
    let names: Vec<String> = marks
        .filter(|&mark| is_named.insert(mark))
        .map(|mark| table.label(mark).into())
        .collect();
    let failed: Vec<u32> = jobs().flat_map(|one| one.failed.iter().copied()).collect();
    let what = match code {
        Code::JobOutOfMemory => "run out of memory far more often than the rest",
        Code::JobCannotRun => "fail for their set-up far more often than the rest",
        Code::FactorsConfounded => {
            "fail often, but ran on too few nodes to tell the job from the node"
        }
        Code::FailuresFollowSetup => "fail far more often on some nodes, or with some label",
        _ => "fail far more often than the rest",
    };
    let summary = format!(
        "{} {what}, in {}.",
        text::count(names.len(), "job"),
        text::count(failed.len(), "failed run")
    );
    let next_step = match code {
        Code::JobOutOfMemory => {
            "Give these jobs more memory, or make them use less. No card is at fault."
        }
        Code::FactorsConfounded => {
            "Do not return a card on this. Run the first of them on other nodes."
        }
        _ => "Return no card. Tell the owners of these jobs, starting with the first.",
    };
    let confidence = match code {
        Code::FactorsConfounded => Confidence::Possible,
        _ => Confidence::Likely,
    };
    let lines = jobs().take(JOBS_QUOTED).map(|one| {
        let Explanation { rule, inside, .. } = &one.explanation;
        format!("{}: {}", rule.describe(table), counted(*inside))
    });
    let more = ranked.len().saturating_sub(JOBS_QUOTED);
    let lines = lines.chain((more > 0).then(|| format!("and {more} more")));
    Finding {
        follows: vec![factor::JOB.into()],
        jobs: names,
        impact: Some(impact::of(runs, &failed)),
        ..code.finding(confidence, summary, next_step).citing(lines)
    }
}
