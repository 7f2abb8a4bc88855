//! The report of an experiment, and the findings that do not depend on how wide its trials are.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind as EndingKind;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{ReproduceSpec, Run, hostlist, text};

use super::trials::{self, EndedTrial, Reason};
use super::{nodes, slowness};
use crate::attribution::{Count, counted};
use crate::{Cause, Code, Confidence, Evidence, Finding, Job, Rate, Report, Verb, commands};

/// How many different errors a finding quotes.
const ERRORS_QUOTED: usize = 3;
/// More cards than this are counted, and not named.
const MOST_CARDS_NAMED: usize = 8;

/// What an experiment's method makes of its trials.
pub(super) struct Conclusions {
    /// What the failures have been shown to follow.
    pub(super) explained: Vec<Finding>,
    /// What else there is to say, unless one trial has settled the matter.
    pub(super) otherwise: Vec<Finding>,
    /// The kinds of failure that those findings are about.
    pub(super) failures: Vec<RunResult>,
    pub(super) rates: Vec<Rate>,
    pub(super) notes: Vec<String>,
}

pub(super) fn report(
    spec: &ReproduceSpec,
    evidence: &Evidence,
    run: &Run,
    trials: &[EndedTrial<'_>],
    conclusions: Conclusions,
) -> Report {
    let mut findings = certainties(spec, trials);
    let is_settled = !findings.is_empty();
    findings.extend(conclusions.explained);
    if !is_settled {
        findings.extend(conclusions.otherwise);
    }
    findings.sort_by_key(|finding| (finding.confidence != Confidence::Confirmed, finding.cause));

    let mut notes = conclusions.notes;
    notes.extend(notes_on_trials(spec, trials, &conclusions.failures));
    notes.extend(crate::device::known(&run.ending_note));
    let job = spec.job.clone().unwrap_or_default();
    let report = Report {
        job: Some(Job {
            name: job.name(),
            command: job.command,
            directory: job.directory,
        }),
        trials: trials.iter().map(EndedTrial::describe).collect(),
        rates: conclusions.rates,
        not_tested: not_tested(spec, evidence, trials),
        notes,
        ..Report::new(Verb::Reproduce, findings)
    };
    report.excluding_culprits()
}

/// The job's name, as a finding lists it.
pub(super) fn jobs(spec: &ReproduceSpec) -> Vec<String> {
    spec.job.iter().map(fleet_proto::Job::name).collect()
}

/// The findings that one trial alone settles. Any of them ends the experiment.
pub(super) fn certainties(spec: &ReproduceSpec, trials: &[EndedTrial<'_>]) -> Vec<Finding> {
    let settled = trials.iter().filter_map(|trial| settled_by(spec, trial));
    settled.collect()
}

fn settled_by(spec: &ReproduceSpec, trial: &EndedTrial<'_>) -> Option<Finding> {
    let ending = trial.attempt.ending.as_ref()?;
    let (code, repair) = match ending.kind() {
        EndingKind::CardLost => (
            Code::DeviceLost,
            "Power the node off, and reseat the card and its power cables.",
        ),
        EndingKind::TooHot => (
            Code::Overheats,
            "Check the card's fans, airflow and heat sink.",
        ),
        _ => {
            let mut traced = trial.traced_access()?.clone();
            traced.jobs = jobs(spec);
            return Some(traced);
        }
    };
    let summary = format!("In trial {}, {}.", trial.number, ending.detail);
    let burn_in = commands::standard_burn_in(&trial.attempt.task.node);
    let next_step = format!("{repair} Then run `{burn_in}`.");
    let finding = code.finding(Confidence::Confirmed, summary, next_step);
    Some(finding.on_device(&ending.device))
}

/// Sets the confidence of a finding by how clear its `failures` are, and the trials `elsewhere`.
pub(super) fn grade<'t, 'a: 't>(
    finding: &mut Finding,
    mut failures: impl Iterator<Item = &'t EndedTrial<'a>> + Clone,
    elsewhere: Count,
) {
    let faults_of_card = failures
        .clone()
        .filter(|trial| trial.may_be_fault_of_card());
    let is_mostly_faults = 2 * faults_of_card.count() > failures.clone().count();
    let shows_no_fault = failures.all(|trial| trial.reason.is_unknown_failure());
    let is_clear_cut = elsewhere.failed == 0 && finding.confounded_with.is_empty();
    let names_cards = !finding.devices.is_empty();
    match finding.cause {
        Cause::Undetermined => finding.confidence = Confidence::Possible,
        Cause::Hardware if names_cards && is_clear_cut && is_mostly_faults => {
            finding.confidence = Confidence::Confirmed;
        }
        Cause::Hardware if !names_cards && shows_no_fault => {
            finding.confidence = Confidence::Possible;
            finding.summary +=
                " Its output shows no fault of a GPU, so the node's set-up is as likely.";
        }
        _ => {}
    }
}

/// Adds to a finding the errors of the trials that it explains, and how slow the slow ones were.
pub(super) fn with_failures<'t, 'a: 't>(
    mut finding: Finding,
    failures: impl Iterator<Item = &'t EndedTrial<'a>> + Clone,
) -> Finding {
    if let Some(slowdown) = slowness::median_slowdown(failures.clone()) {
        finding.summary += &format!(
            " A slow trial counts as failed, and the median one took {slowdown:.2} times as long \
             as the baseline."
        );
    }
    finding.citing(quote_errors(failures))
}

/// The finding for failures that follow nothing, if their kind alone says whose fault they are.
/// `spread` is the start of a summary, such as "9 of 20 trials failed, on 4 cards of n[1-2]".
pub(super) fn of_kind(
    trials: &[EndedTrial<'_>],
    failure: RunResult,
    spread: &str,
) -> Option<Finding> {
    let mut in_output = trials::with_result(trials, failure).filter_map(EndedTrial::finding);
    match failure {
        RunResult::OutOfMemory => Some(Code::JobOutOfMemory.finding(
            Confidence::Likely,
            format!("{spread}, for want of memory."),
            in_output.next().map_or("", |first| &first.next_step),
        )),
        RunResult::Setup => Some(Code::JobCannotRun.finding(
            Confidence::Likely,
            format!("{spread}, for how the job or the node is set up."),
            "Mend what the error names. This is no evidence about any card.",
        )),
        _ => None,
    }
}

/// What to do about a job that is itself at fault.
pub(super) fn next_step_for_job(spec: &ReproduceSpec, trials: &[EndedTrial<'_>]) -> String {
    let mut failures = trials::with_result(trials, RunResult::Fail).peekable();
    if failures.peek().is_some() && failures.all(|trial| trial.reason == Reason::Slow) {
        return "Return no card. The job's time varies wherever it runs, so look at its input and \
                its storage. A higher percentage after --slow lets that much pass."
            .into();
    }
    if spec.sanitize {
        return "Return no card. Narrow the bug down with --vary.".into();
    }
    let command = commands::reproduce(&ReproduceSpec {
        sanitize: true,
        ..spec.clone()
    });
    format!("Return no card. Look for the bug with `{command}`, or narrow it down with --vary.")
}

/// The finding for trials that ran out before they showed anything. `suspect` failed most.
pub(super) fn too_few_trials(spec: &ReproduceSpec, spread: &str, suspect: Option<&str>) -> Finding {
    let command = commands::reproduce(&ReproduceSpec {
        suspects: suspect.into_iter().map(String::from).collect(),
        ..spec.clone()
    });
    Code::TooFewRuns.finding(
        Confidence::Possible,
        format!("{spread}. That is too little to say what the failures follow."),
        format!("Run `{command}`, with more --max-trials or --duration if those ended this run."),
    )
}

/// The finding for an experiment in which no trial failed.
pub(super) fn nothing_failed(
    spec: &ReproduceSpec,
    trials: &[EndedTrial<'_>],
    on_suspects: Count,
) -> Finding {
    if trials.iter().any(|trial| trial.unmatched) {
        return Code::OutputsDiffer.finding(
            Confidence::Possible,
            "The job's output differs between trials, and no two cards of one model agree on it.",
            "Make it deterministic, with no times in its standard output, or add a third card of \
             that model.",
        );
    }
    let passes = trials::with_result(trials, RunResult::Pass).count();
    if passes == 0 {
        return no_evidence(trials);
    }
    let job = spec.job.clone().unwrap_or_default();
    let verb = if spec.slow.is_some() && !slowness::ran_until_timeout(spec, trials) {
        "failed or was slow"
    } else {
        "failed"
    };
    let finding = Code::NotReproduced.finding(
        Confidence::Possible,
        format!(
            "None of {} {verb}. That clears no card: the failure may be rare, or need heat or time.",
            text::count(passes, "trial")
        ),
        format!(
            "Try --heat, --vary, or the whole job with no --timeout. `fleetctl record -- {}` \
             catches the next real crash.",
            text::suggested_command(&job.command)
        ),
    );
    if on_suspects.runs == 0 {
        return finding;
    }
    finding.citing([format!("on the suspect: {}", counted(on_suspects))])
}

fn no_evidence(trials: &[EndedTrial<'_>]) -> Finding {
    let has_any = |reason| trials.iter().any(|trial| trial.reason == reason);
    let next_step = if has_any(Reason::NoFigure) {
        "Give a --metric whose brackets take a number from one line of the job's output. With \
         --timeout, the job must flush its output, as PYTHONUNBUFFERED=1 makes Python do."
    } else if has_any(Reason::WarmUp) {
        "Allow more --max-trials or --duration, or select fewer nodes."
    } else {
        "Unless it was stopped, mend what kept the trials from running. --share-node uses the \
         idle cards of a busy node."
    };
    let summary = "No trial gave any evidence.";
    let finding = Code::TooFewRuns.finding(Confidence::Possible, summary, next_step);
    finding.citing(quote_errors(trials.iter()))
}

/// The first finding in the output of these failures that blames the hardware or the code.
pub(super) fn shown_in_output<'a>(
    trials: &[EndedTrial<'a>],
    failure: RunResult,
) -> Option<&'a Finding> {
    trials::with_result(trials, failure)
        .filter(|trial| trial.reason != Reason::Slow)
        .filter_map(EndedTrial::finding)
        .find(|finding| matches!(finding.cause, Cause::Hardware | Cause::Code))
}

fn not_tested(spec: &ReproduceSpec, evidence: &Evidence, trials: &[EndedTrial<'_>]) -> Vec<String> {
    let tried: BTreeSet<_> = trials
        .iter()
        .filter(|trial| trial.result != RunResult::NoEvidence)
        .flat_map(|trial| trial.placement.devices())
        .collect();
    let mut unusable_nodes = BTreeMap::<_, Vec<_>>::new();
    let mut untried_cards = Vec::new();
    for node in evidence.nodes.values() {
        match nodes::usable_cards(spec, node) {
            Ok(cards) => {
                let ids = cards.iter().map(|gpu| node.inventory.gpu_id(gpu.index));
                untried_cards.extend(ids.filter(|id| !tried.contains(id)));
            }
            Err(why) => unusable_nodes.entry(why).or_default().push(node.name()),
        }
    }
    let mut lines = Vec::new();
    for (why, nodes) in unusable_nodes {
        lines.push(format!("{}, which {why}", hostlist::fold(nodes)));
    }
    if !untried_cards.is_empty() {
        let cards = named_or_counted(&untried_cards);
        lines.push(format!("{cards}, on which no trial gave evidence"));
    }
    if spec.slow.is_some() {
        lines.extend(slowness::not_compared(spec, trials));
    }
    lines.push("the cards themselves: a few trials that pass clear none, and a burn-in can".into());
    lines
}

/// `failures` are the kinds that the findings are about.
fn notes_on_trials(
    spec: &ReproduceSpec,
    trials: &[EndedTrial<'_>],
    failures: &[RunResult],
) -> Vec<String> {
    let mut notes = Vec::new();
    notes.extend(note_on_sanitizer(trials));

    let set_aside = trials.iter().filter(|trial| {
        !trial.placement.sanitize
            && trial.result != RunResult::Pass
            && !failures.contains(&trial.result)
    });
    for error in quote_errors(set_aside) {
        notes.push(format!("Set aside, as no evidence: {error}"));
    }

    let cut_off = trials.iter().filter(|trial| trial.reason == Reason::CutOff);
    let cut_off = cut_off.count();
    if cut_off > 0 {
        notes.push(format!(
            "--timeout stopped {}, which count as passes. With --hang they are failures.",
            text::count(cut_off, "trial")
        ));
    }
    if spec.slow.is_none() {
        notes.extend(slowness::note(spec, trials));
    }
    notes
}

/// What became of the sanitizer's trial, if that gave no finding.
fn note_on_sanitizer(trials: &[EndedTrial<'_>]) -> Option<String> {
    let mut sanitized = trials.iter().filter(|trial| trial.placement.sanitize);
    let trial = sanitized.find(|trial| trial.traced_access().is_none())?;
    let outcome = if trial.reason == Reason::Sanitized {
        "traced no bad access"
    } else {
        trial.reason.text()
    };
    let number = trial.number;
    Some(format!("The sanitizer, in trial {number}: {outcome}."))
}

fn named_or_counted(cards: &[String]) -> String {
    if cards.len() > MOST_CARDS_NAMED {
        text::count(cards.len(), "card")
    } else {
        cards.join(", ")
    }
}

/// The commonest errors of these trials, each with its count and its first trial.
pub(super) fn quote_errors<'t, 'a: 't>(
    trials: impl Iterator<Item = &'t EndedTrial<'a>>,
) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for trial in trials {
        by_reason
            .entry(trial.reason.text())
            .or_default()
            .push(trial);
    }
    let mut groups: Vec<_> = by_reason.into_values().collect();
    groups.sort_by_key(|alike| Reverse(alike.len()));
    groups.truncate(ERRORS_QUOTED);
    let quote = |alike: &Vec<&EndedTrial<'_>>| {
        let times = text::count(alike.len(), "time");
        let first = alike[0];
        format!(
            "{times}, first in trial {}: {}",
            first.number,
            first.error()
        )
    };
    groups.iter().map(quote).collect()
}
