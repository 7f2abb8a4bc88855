//! What the formats for people say of running jobs.

use fleet_diagnosis::{Live, LiveGap, LiveJob, LiveState, StackGroup};
use fleet_proto::text::{command_line, count, printable, shorten};

/// How much of the jobs a format for people shows. The JSON has it all.
const MOST_JOBS: usize = 12;
const MOST_GROUPS: usize = 6;
const MOST_FRAMES: usize = 10;
const MOST_COMMAND_CHARS: usize = 300;

/// One job, as text that is still to be escaped.
pub(crate) struct JobView {
    pub title: String,
    /// Empty if it is not known.
    pub command: String,
    pub summary: String,
    pub stacks: Vec<StackView>,
}

/// One group of a job's processes.
pub(crate) struct StackView {
    pub title: String,
    /// A printable line for each frame, the innermost first.
    pub lines: Vec<String>,
}

/// The report's title.
pub(crate) fn title(live: &Live) -> String {
    let jobs = count(live.jobs.len(), "running job");
    format!("Triage of {jobs} on {}", count(live.nodes.len(), "node"))
}

/// The result of a look that has no finding.
pub(crate) fn without_findings(live: &Live) -> &'static str {
    if live.jobs.is_empty() {
        "No running job was seen."
    } else if live.jobs.iter().all(|job| job.state == LiveState::Moving) {
        "No hang found: every job is moving."
    } else {
        "No hang found, but not every job was seen to move."
    }
}

pub(crate) fn jobs(live: &Live) -> Vec<JobView> {
    live.jobs.iter().take(MOST_JOBS).map(job).collect()
}

/// A line for the jobs that are not shown, and one for each gap.
pub(crate) fn remarks(live: &Live) -> Vec<String> {
    let mut lines = Vec::new();
    if let more @ 1.. = live.jobs.len().saturating_sub(MOST_JOBS) {
        let jobs = count(more, "more job");
        lines.push(format!("And {jobs}, which `--format json` lists."));
    }
    let line = |gap: &LiveGap| format!("On {}: {} {}", gap.nodes, gap.summary, gap.remedy);
    lines.extend(live.gaps.iter().map(line));
    lines
}

fn job(job: &LiveJob) -> JobView {
    let extent = match (job.world_size, job.processes) {
        (Some(all), seen) if seen < all as usize => format!("{seen} of its {all} ranks"),
        (Some(all), _) => count(all, "rank"),
        (None, 1) => "1 process".into(),
        (None, processes) => format!("{processes} processes"),
    };
    // Where a job that is moving happened to be is of no interest.
    let groups = match job.state {
        LiveState::Moving => &[][..],
        LiveState::Still | LiveState::Unclear => &job.groups,
    };
    let mut stacks: Vec<_> = groups.iter().take(MOST_GROUPS).map(stack).collect();
    if let more @ 1.. = groups.len().saturating_sub(MOST_GROUPS) {
        let groups = count(more, "smaller group");
        stacks.push(StackView {
            title: format!("And {groups}, which `--format json` lists"),
            lines: Vec::new(),
        });
    }
    let LiveJob {
        name, user, nodes, ..
    } = job;
    JobView {
        title: format!("Job {name} of {user}: {extent} on {nodes}"),
        command: printable(&shorten(&command_line(&job.command), MOST_COMMAND_CHARS)),
        summary: job.summary.clone(),
        stacks,
    }
}

fn stack(group: &StackGroup) -> StackView {
    let mut lines = Vec::new();
    for frame in group.frames.iter().take(MOST_FRAMES) {
        let line = format!("{} ({}:{})", frame.function, frame.file, frame.line);
        lines.push(printable(&line));
    }
    if let more @ 1.. = group.frames.len().saturating_sub(MOST_FRAMES) {
        lines.push(format!("and {}", count(more, "outer frame")));
    }
    let mark = if group.suspect { " (suspect)" } else { "" };
    StackView {
        title: format!("{}{mark}", group.summary),
        lines,
    }
}
