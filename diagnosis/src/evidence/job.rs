//! How a trial's job ended, on one node or on several.

use fleet_proto::{JobEnd, Task};

use crate::Code;
use crate::triage::Failure;

/// A trial on several nodes keeps the output of this many, and that of its first node.
const OUTPUTS_KEPT: usize = 3;

/// How a trial's job ended.
#[derive(Clone, Debug)]
pub struct FinishedJob {
    /// Its status and its output, without the logs.
    pub end: JobEnd,
    /// What the logs showed. They are triaged once, as they come, since an experiment looks at
    /// every trial again before each wave.
    pub failure: Failure,
}

impl FinishedJob {
    pub(crate) fn new(mut end: JobEnd) -> Self {
        let failure = Failure::of(&end);
        end.logs = Vec::new();
        Self { end, failure }
    }

    /// How the trial with that number ended, in a few words.
    pub fn news(&self, number: u32) -> String {
        let end = &self.end;
        if !end.not_started.is_empty() {
            return format!("trial {number} {}", end.not_started);
        }
        let how = if end.timed_out {
            "reached its time limit".into()
        } else if end.stopped {
            "was stopped".into()
        } else if end.exit_status == Some(0) {
            match end.figure {
                Some(figure) => format!("passed, with a metric of {figure}"),
                None => format!("passed in {:.1} s", end.ms as f64 / 1000.0),
            }
        } else {
            format!("failed ({})", self.failure_code())
        };
        format!("trial {number} {how}")
    }

    /// The code of what its output shows.
    pub(crate) fn failure_code(&self) -> &str {
        let finding = self.failure.finding.as_ref();
        finding.map_or(Code::UnknownFailure.id(), |finding| &finding.code)
    }
}

/// How one node's job ended. The order is that in which they speak for the whole trial.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    NotStarted,
    /// When one node's job is killed for its time, the others may fail for the loss of it.
    TimedOut,
    Failed,
    Stopped,
    Succeeded,
}

impl Fate {
    fn of(end: &JobEnd) -> Self {
        if !end.not_started.is_empty() {
            Self::NotStarted
        } else if end.timed_out {
            Self::TimedOut
        } else if end.stopped {
            Self::Stopped
        } else if end.exit_status == Some(0) {
            Self::Succeeded
        } else {
            Self::Failed
        }
    }
}

/// The jobs of one trial's nodes, taken as one.
#[derive(Clone, Debug)]
pub struct JointJob {
    /// The trial's nodes, in the order of their ranks.
    pub nodes: Vec<String>,
    /// The end of the job that went wrong first, with what all their output shows together.
    pub job: FinishedJob,
    /// The nodes whose job failed before it was stopped.
    pub failed_on: Vec<String>,
    /// The nodes on which the command could not start.
    pub not_started_on: Vec<String>,
}

impl JointJob {
    /// `members` are in the order of their ranks, and have an end if their job got as far as one.
    pub(super) fn new(members: &[(&Task, Option<&JobEnd>)]) -> Option<Self> {
        let (first_task, _) = members.first()?;
        let ends: Vec<_> = members
            .iter()
            .filter_map(|&(task, end)| Some((task.node.as_str(), end?)))
            .collect();
        let mut by_weight = ends.clone();
        by_weight.sort_by_key(|(_, end)| (Fate::of(end), end.ms));
        let (_, deciding) = by_weight.first()?;

        let mut end = (*deciding).clone();
        let is_incomplete = ends.len() < members.len();
        if is_incomplete && Fate::of(&end) == Fate::Succeeded {
            end.stopped = true;
            end.exit_status = None;
        }
        end.ms = ends.iter().map(|(_, end)| end.ms).max().unwrap_or(0);
        end.figure = slowest_figure(first_task, &ends);
        end.stdout_sha256 = ends
            .iter()
            .flat_map(|(_, end)| end.stdout_sha256.clone())
            .collect();
        end.output = joint_output(&first_task.node, &by_weight);
        end.logs.clear();
        for (node, own) in &ends {
            for mut log in own.logs.clone() {
                // Triage takes a log's node from the name of its folder.
                log.name = format!("{node}/{}", log.name);
                end.logs.push(log);
            }
        }

        let nodes_with = |fate: Fate| {
            let own = ends.iter().filter(|(_, end)| Fate::of(end) == fate);
            own.map(|(node, _)| (*node).to_owned()).collect()
        };
        Some(Self {
            nodes: members.iter().map(|(task, _)| task.node.clone()).collect(),
            job: FinishedJob::new(end),
            failed_on: nodes_with(Fate::Failed),
            not_started_on: nodes_with(Fate::NotStarted),
        })
    }
}

/// A job goes at the pace of its slowest node.
fn slowest_figure(task: &Task, ends: &[(&str, &JobEnd)]) -> Option<f64> {
    let figures = ends.iter().filter_map(|(_, end)| end.figure);
    if task.trial()?.slow.as_ref()?.higher_is_faster {
        figures.min_by(f64::total_cmp)
    } else {
        figures.max_by(f64::total_cmp)
    }
}

/// What the nodes that matter most printed, each under its name. `ends` has those first.
fn joint_output(first_node: &str, ends: &[(&str, &JobEnd)]) -> String {
    let mut output = String::new();
    let mut left_out = 0;
    let with_output = ends.iter().filter(|(_, end)| !end.output.is_empty());
    for (position, &(node, end)) in with_output.enumerate() {
        if position < OUTPUTS_KEPT || node == first_node {
            output += &format!("==> {node} <==\n{}", end.output);
        } else {
            left_out += 1;
        }
    }
    if left_out > 0 {
        output += &format!("[the output of {left_out} more left out]\n");
    }
    output
}
