//! Tells how a recorded job went, and what its recordings lack.

use fleet_proto::{hostlist, text};

use super::course::{Course, Fate, latest_stall};
use super::job::{RecordedJob, RecordedTask, TaskState};
use super::nodes::RecordedNode;
use crate::{Report, timestamp};

/// The notes that come before triage's own.
pub(super) fn of(
    job: &RecordedJob,
    course: &Course<'_>,
    nodes: &[RecordedNode],
    report: &Report,
) -> Vec<String> {
    let mut notes = vec![fate(job, course)];
    notes.extend(stall(job, course));
    notes.extend(unfinished_tasks(job, course));
    notes.extend(missing_tasks(job));
    notes.extend(lost_output(job));
    if job.has_disk_failed && job.task_count() > 1 {
        let note = "The recordings' folder could not be written, so the other tasks' recordings \
                    may stop early.";
        notes.push(note.into());
    }
    if nodes.iter().any(RecordedNode::has_unplaced_work) {
        let note = "It is not known which cards it used, so its outcome counts for the node alone.";
        notes.push(note.into());
    }
    notes.extend(job.problems.iter().cloned());
    if let Some(folder) = &job.folder
        && !report.findings.is_empty()
        && !job.has_disk_failed
    {
        let words = ["fleetctl", "triage", folder].map(String::from);
        let command = text::suggested_command(&words);
        notes.push(format!("`{command}` judges the recording again."));
    }
    notes
}

/// How a task ended. It follows "the job".
pub(super) fn how_it_ended(job: &RecordedJob, task: &RecordedTask) -> String {
    let how = match task.job_end().and_then(|end| end.signal) {
        Some(signal) => format!("was killed by signal {signal}"),
        None => format!("ended with status {}", task.shell_status()),
    };
    if job.task_count() == 1 {
        return how;
    }
    format!("{how} in task {}, on {},", task.number(), task.node())
}

fn fate(job: &RecordedJob, course: &Course<'_>) -> String {
    let duration = text::duration(course.unix_ms.saturating_sub(job.started_unix_ms()));
    let sentence = match course.fate {
        Fate::Failed(task) | Fate::Stopped(task) => {
            format!("The job {} after {duration}.", how_it_ended(job, task))
        }
        Fate::Passed => format!("The job ended with status 0 after {duration}."),
        Fate::EndedByRecord => format!("The job had stalled, so record ended it after {duration}."),
        Fate::Running => format!("The job is still running after {duration}."),
        Fate::CutOff => format!("The job's end is not known. It ran for at least {duration}."),
    };
    if job.task_count() == 1 {
        return sentence;
    }
    let nodes = hostlist::fold(job.nodes());
    format!("{sentence} Its {} tasks were on {nodes}.", job.task_count())
}

fn stall(job: &RecordedJob, course: &Course<'_>) -> Option<String> {
    let stall = latest_stall(job)?;
    let noticed = timestamp(stall.unix_ms);
    let quiet_for = text::duration(stall.quiet_ms);
    let mut note = format!("At {noticed} it had printed nothing for {quiet_for}.");
    if course.stall.is_none() {
        note += " It went on after that.";
    }
    if stall.number > 1 {
        let earlier = text::count(stall.number - 1, "time");
        note += &format!(" It had gone quiet {earlier} before.");
    }
    Some(note)
}

/// The tasks whose end is not known, when that of the job is.
fn unfinished_tasks(job: &RecordedJob, course: &Course<'_>) -> Option<String> {
    if matches!(course.fate, Fate::Running | Fate::CutOff) {
        return None;
    }
    let tasks = job.tasks.iter();
    let unfinished = tasks.filter(|task| task.state != TaskState::Ended);
    let nodes: Vec<_> = unfinished.map(RecordedTask::node).collect();
    let count = text::count(nodes.len(), "task");
    let hostlist = hostlist::fold(&nodes);
    (!nodes.is_empty()).then(|| format!("No end was recorded for {count}, on {hostlist}."))
}

fn missing_tasks(job: &RecordedJob) -> Option<String> {
    let missing = job.task_count() - job.tasks.len();
    if missing == 0 {
        return None;
    }
    let mut unseen_nodes = job.nodes();
    for task in &job.tasks {
        unseen_nodes.remove(task.node());
    }
    let count = text::count(missing, "task");
    let mut note = format!("This report lacks the recording of {count}");
    if unseen_nodes.is_empty() {
        note += ", which did not start record or could not write.";
    } else {
        note += &format!(
            ", and has none from {}. Either record did not start there, or the nodes do not share \
             --record-dir. In that case, copy each node's folder here and give triage all of them.",
            hostlist::fold(unseen_nodes)
        );
    }
    Some(note)
}

fn lost_output(job: &RecordedJob) -> Option<String> {
    let ends = job.tasks.iter().flat_map(|task| &task.recorded.end);
    let lost = ends.map(|end| end.lost_output_bytes);
    let lost = lost.fold(0, u64::saturating_add);
    let amount = text::count(lost, "byte");
    (lost > 0).then(|| format!("{amount} of its output could not be written. Is the disk full?"))
}
