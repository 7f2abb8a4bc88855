//! The report and the outcome of one job that `record` watched, on one node or on many.
//!
//! `course` says how the job went, and `nodes` joins what its tasks saw of each node. Triage then
//! reads all that. `findings` corrects its answer by what only a recording knows, `next_steps`
//! fills in the job's own command, and `notes` tells the story.

mod condense;
mod course;
mod findings;
mod job;
mod next_steps;
mod nodes;
mod notes;
#[cfg(test)]
mod tests;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Log, Outcome};

pub use self::condense::condense_observations;
use self::course::{Course, Fate};
pub use self::job::{Recorded, RecordedJob, RecordedTask, TaskState};
use self::nodes::RecordedNode;
use crate::{Cause, Failure, LiveEvidence, Meanings, Report, Verb, triage, triage_live};

/// What a job's recordings come to.
pub struct RecordingVerdict {
    /// The report to show.
    pub report: Report,
    /// The outcome to store, once the job has ended. It has no id yet.
    pub outcome: Outcome,
    /// The job has stalled, and nothing shows it to be at work.
    pub stands_still: bool,
}

/// Judges a job by its recordings, and by any `other_logs` of the same job and its nodes.
pub fn judge_recording(
    meanings: &Meanings,
    job: &RecordedJob,
    other_logs: Vec<Log>,
) -> RecordingVerdict {
    let course = Course::of(job);
    let nodes = RecordedNode::all_of(job, course.stall);
    let mut logs = job.logs();
    logs.extend(other_logs);
    let mut report = triaged(meanings, job, &course, &nodes, logs);
    let stands_still = findings::correct(meanings, job, &course, &mut report);
    next_steps::make_exact(job, &course, &nodes, &mut report.findings);

    report.kind = Verb::Record;
    report.cause = report
        .findings
        .first()
        .map_or(Cause::None, |finding| finding.cause);
    report.job = job.start().map(|start| {
        let command = start.job.clone().unwrap_or_default();
        crate::Job {
            name: start.name.clone(),
            command: command.command,
            directory: command.directory,
        }
    });
    report.devices = nodes.iter().flat_map(RecordedNode::devices).collect();
    report.not_tested = vec!["the hardware itself: record only watches".into()];
    let notes = notes::of(job, &course, &nodes, &report);
    report.notes.splice(0..0, notes);
    // After a stall, triage's list stays: it has the suspects to keep the next attempt off.
    if !stands_still {
        report = report.excluding_culprits();
    }
    RecordingVerdict {
        outcome: outcome(job, &course, &nodes, &report),
        report,
        stands_still,
    }
}

fn triaged(
    meanings: &Meanings,
    job: &RecordedJob,
    course: &Course<'_>,
    nodes: &[RecordedNode],
    logs: Vec<Log>,
) -> Report {
    let histories: Vec<_> = nodes.iter().map(|node| node.history.clone()).collect();
    let since_ms = job.started_unix_ms();
    if course.stall.is_none() {
        return triage(meanings, logs, &histories, since_ms);
    }
    let snapshots = nodes.iter().filter_map(|node| node.snapshot.clone());
    let evidence = LiveEvidence {
        snapshots: snapshots.collect(),
        logs,
        histories,
        since_ms,
        has_stalled: true,
        is_over_ssh: false,
    };
    triage_live(meanings, evidence)
}

fn outcome(
    job: &RecordedJob,
    course: &Course<'_>,
    nodes: &[RecordedNode],
    report: &Report,
) -> Outcome {
    /// A job that `record` has ended has failed, whatever status its signal left.
    const STATUS_OF_A_FAILURE: i32 = 1;

    let status = match course.fate {
        Fate::Failed(task) => task.shell_status(),
        Fate::EndedByRecord => STATUS_OF_A_FAILURE,
        _ => 0,
    };
    let failure = Failure::shown_by(report.findings.first().cloned(), status);
    let result = match course.fate {
        Fate::Passed => RunResult::Pass,
        Fate::Failed(_) | Fate::EndedByRecord => failure.result,
        Fate::Stopped(_) | Fate::CutOff | Fate::Running => RunResult::NoEvidence,
    };
    Outcome {
        job: job
            .start()
            .map(|start| start.name.clone())
            .unwrap_or_default(),
        result: result.into(),
        error: failure.error().into(),
        cards: nodes.iter().flat_map(RecordedNode::outcome_cards).collect(),
        unix_ms: course.unix_ms,
        start_unix_ms: job.started_unix_ms(),
        ..Outcome::default()
    }
}
