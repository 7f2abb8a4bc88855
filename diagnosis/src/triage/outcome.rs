//! What kind of failure a job's logs show, which decides what it is evidence of.

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{JobEnd, Log};

use super::{Meanings, triage};
use crate::{Cause, Finding};

/// A shell's statuses for a command that it could not run or find.
const NOT_RUN: [i32; 2] = [126, 127];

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
        Some((_, "program-error" | "shape-or-type-error" | "bad-launch")) => RunResult::ProgramError,
        Some((Cause::Capacity | Cause::Environment, _)) => RunResult::Setup,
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
            telling.then(|| triage(Meanings::built_in(), logs, &[], 0).findings.into_iter().next()).flatten(),
            None,
        )
    }

    pub fn shown_by(finding: Option<Finding>, exit_status: Option<i32>) -> Self {
        let not_run = exit_status.is_some_and(|status| NOT_RUN.contains(&status));
        Self { result: if not_run { RunResult::Setup } else { kind_of(finding.as_ref()) }, finding }
    }

    pub fn of(end: &JobEnd) -> Self {
        let exit_status = if end.not_started.is_empty() { end.exit_status } else { Some(NOT_RUN[1]) };
        Self::shown_by(Self::in_logs(end.logs.clone()).finding, exit_status)
    }

    /// The line that shows it.
    pub fn error(&self) -> &str {
        self.finding.iter().flat_map(|finding| &finding.evidence).next().map_or("", |exhibit| &exhibit.text)
    }
}
