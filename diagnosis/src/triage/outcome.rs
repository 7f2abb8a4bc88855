//! What kind of failure a job's logs show, which decides what it is evidence of.

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{JobEnd, Log};

use super::{Meanings, triage};
use crate::{Cause, Finding};

#[derive(Clone, Debug)]
pub struct Failure {
    /// If the job failed.
    pub result: RunResult,
    pub finding: Option<Finding>,
}

fn kind_of(finding: Option<&Finding>) -> RunResult {
    match finding.map(|finding| (finding.cause, &*finding.code)) {
        Some((_, "time-limit" | "preempted" | "no-gpu-free")) => RunResult::NoEvidence,
        Some((_, "gpu-out-of-memory" | "host-out-of-memory" | "shared-memory-full")) => {
            RunResult::OutOfMemory
        }
        Some((_, "program-error" | "shape-or-type-error" | "bad-launch")) => {
            RunResult::ProgramError
        }
        Some((Cause::Capacity | Cause::Environment, _)) => RunResult::Setup,
        _ => RunResult::Fail,
    }
}

/// Of a job that ended with this status and no message.
pub fn result_of_status(status: i32) -> RunResult {
    match status {
        0 => RunResult::Pass,
        // A shell could not run the command, or not find it.
        126 | 127 => RunResult::Setup,
        // Someone sent SIGHUP, INT, KILL or TERM, or closed its pipe.
        129 | 130 | 137 | 141 | 143 => RunResult::NoEvidence,
        _ => RunResult::Fail,
    }
}

/// Of a job that failed with this log.
pub fn result_of(log: Log) -> RunResult {
    Failure::in_logs(vec![log]).result
}

impl Failure {
    fn in_logs(logs: Vec<Log>) -> Self {
        let telling = logs.iter().any(|log| !log.clues.is_empty());
        Self::shown_by(
            telling
                .then(|| {
                    triage(Meanings::built_in(), logs, &[], 0)
                        .findings
                        .into_iter()
                        .next()
                })
                .flatten(),
            None,
        )
    }

    /// `status` is as a shell gives it.
    pub fn shown_by(finding: Option<Finding>, status: Option<i32>) -> Self {
        let said_nothing = finding.as_ref().is_none_or(|it| {
            ["unknown-failure", "process-killed", "peer-went-away"].contains(&&*it.code)
        });
        let by_status = status
            .filter(|&status| said_nothing && status != 0)
            .map(result_of_status);
        Self {
            result: by_status.unwrap_or(kind_of(finding.as_ref())),
            finding,
        }
    }

    pub fn of(end: &JobEnd) -> Self {
        Self::shown_by(
            Self::in_logs(end.logs.clone()).finding,
            Some(end.shell_status()),
        )
    }

    /// The line that shows it.
    pub fn error(&self) -> &str {
        self.finding
            .iter()
            .flat_map(|finding| &finding.evidence)
            .next()
            .map_or("", |exhibit| &exhibit.text)
    }
}
