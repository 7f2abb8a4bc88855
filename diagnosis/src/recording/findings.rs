//! Corrects triage's findings by what it cannot know: whether the job failed, stalled or was lost.

use std::collections::BTreeSet;

use fleet_proto::{Stall, hostlist, text};

use super::course::{Course, Fate};
use super::job::{RecordedJob, RecordedTask};
use super::notes::how_it_ended;
use crate::commands::{nodes_argument, standard_burn_in};
use crate::{
    Cause, Code, Confidence, Finding, LiveJob, LiveState, Meanings, Property, Report, timestamp,
};

/// Corrects the findings, and says whether the job stands still.
pub(super) fn correct(
    meanings: &Meanings,
    job: &RecordedJob,
    course: &Course<'_>,
    report: &mut Report,
) -> bool {
    let stall = course.stall.filter(|_| !is_at_work(report));
    let findings = &mut report.findings;
    // A log that could not be read is listed among the sources. It does not make a failure.
    findings.retain(|finding| !finding.is(Code::LogUnreadable));
    let went_wrong = matches!(course.fate, Fate::Failed(_) | Fate::CutOff) || stall.is_some();
    if !went_wrong {
        findings.retain(|finding| finding.cause == Cause::Hardware);
    }

    if let Some(stall) = stall
        && findings.is_empty()
    {
        findings.push(went_quiet(stall));
    }
    // This holds for a job that was stopped too: Slurm stops the other tasks when a node fails.
    if let Some(lost) = lost_tasks(job, course) {
        let says_more = |finding: &&Finding| !says_little(finding);
        let place = findings.iter().take_while(says_more).count();
        findings.insert(place, lost);
    }
    if let Fate::Failed(task) = course.fate
        && findings.is_empty()
        && let Some(unknown) = meanings.of_code(Code::UnknownFailure)
    {
        let finding = unknown.finding(Confidence::Possible);
        let how = how_it_ended(job, task);
        findings.push(finding.citing([format!("the job {how}")]));
    }
    stall.is_some()
}

/// Whether the look at the job's processes showed them to be getting on.
fn is_at_work(report: &Report) -> bool {
    let jobs = report.live.as_ref().map_or(&[][..], |live| &live.jobs);
    let has_started_collectives = jobs.iter().any(|job| job.has_started_collectives);
    let gets_on = |job: &LiveJob| {
        // Processes with no rank are listed apart, and are that job's other parts or its sidecars.
        let is_vouched_for = has_started_collectives && job.world_size.is_none();
        job.state == LiveState::Moving || is_vouched_for
    };
    !jobs.is_empty() && jobs.iter().all(gets_on)
}

/// Whether a node that was lost would explain this finding too.
fn says_little(finding: &Finding) -> bool {
    let is_consequence = finding.has(Property::OnlyWaited)
        || finding.has(Property::GivesNoReason)
        || finding.is(Code::ConnectionsFollowNode)
        || finding.is(Code::RanksFellSilent);
    let blames_nobody = finding.places().next().is_none() && finding.ranks.is_empty();
    finding.cause == Cause::Undetermined && (is_consequence || blames_nobody)
}

/// Its next step is filled in with the others'.
fn went_quiet(stall: &Stall) -> Finding {
    let quiet_for = text::duration(stall.quiet_ms);
    let noticed = timestamp(stall.unix_ms);
    let line = format!("at {noticed}, the job had printed nothing for {quiet_for}");
    let code = Code::JobWentQuiet;
    let finding = code.finding(Confidence::Possible, code.meaning(), "");
    finding.citing([line])
}

/// The finding for the tasks that stopped writing, if it says anything.
fn lost_tasks(job: &RecordedJob, course: &Course<'_>) -> Option<Finding> {
    let lost = &course.lost_tasks;
    let nodes: BTreeSet<_> = lost.iter().map(|task| task.node()).collect();
    // What takes most of a job's nodes at once is the scheduler or the shared disk.
    let singles_out = nodes.len() <= job.nodes().len().div_ceil(2);
    if lost.is_empty() || (!singles_out && !matches!(course.fate, Fate::CutOff)) {
        return None;
    }

    let code = Code::RecordingCutOff;
    let hostlist = hostlist::fold(&nodes);
    let summary = format!(
        "The recording stops on {hostlist} before the job's end. A crash of the node, the loss of \
         the disk and a SIGKILL for record all do that."
    );
    let read_logs = format!("fleetctl triage --nodes {}", nodes_argument(&nodes));
    let next_step = if singles_out {
        format!(
            "Run `{read_logs}` for a reboot or a fault in the kernel's log. If the node went \
             down, run `{}`.",
            standard_burn_in(&hostlist)
        )
    } else {
        format!("Ask the scheduler whether it killed the job. If not, run `{read_logs}`.")
    };
    let mut finding = code.finding(Confidence::Possible, summary, next_step);
    if singles_out {
        finding.nodes = nodes.into_iter().map(String::from).collect();
    }
    let last_entry = |task: &&RecordedTask| {
        let time = timestamp(task.last_unix_ms());
        format!(
            "task {} on {} last wrote at {time}",
            task.number(),
            task.node()
        )
    };
    Some(finding.citing(lost.iter().map(last_entry)))
}
