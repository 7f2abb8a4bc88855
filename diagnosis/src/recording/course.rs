//! How a job went as a whole, from how each of its tasks did.

use fleet_proto::Stall;
use fleet_proto::recording_end::Stopper;

use super::job::{RecordedJob, RecordedTask, TaskState};
use crate::{Code, Property};

/// A hung job prints as it dies of a time-out. Output this shortly before such a death does not show
/// that it had got over its stall.
const DYING_MS: u64 = 60_000;
/// The same for a task that says it has timed out. PyTorch waits for its dumps before it aborts.
const DYING_WITH_DUMPS_MS: u64 = 10 * 60_000;

/// What became of a job. Where its tasks differ, the first of these that fits one of them counts.
#[derive(Clone, Copy)]
pub(super) enum Fate<'a> {
    /// It had stalled, and `record` was told to end it then.
    EndedByRecord,
    /// This task was the first to fail.
    Failed(&'a RecordedTask),
    /// This task was the first that someone stopped.
    Stopped(&'a RecordedTask),
    CutOff,
    Running,
    Passed,
}

/// How a job went.
pub(super) struct Course<'a> {
    pub(super) fate: Fate<'a>,
    /// When it met that fate, or was last heard of.
    pub(super) unix_ms: u64,
    /// The stall that it has not got over.
    pub(super) stall: Option<&'a Stall>,
    /// The tasks that stopped writing before anything else had ended the job.
    pub(super) lost_tasks: Vec<&'a RecordedTask>,
}

impl<'a> Course<'a> {
    pub(super) fn of(job: &'a RecordedJob) -> Self {
        let fate = fate_of(job);
        let last_heard = job.tasks.iter().map(RecordedTask::last_unix_ms).max();
        let unix_ms = match fate {
            Fate::Failed(task) | Fate::Stopped(task) => task.last_unix_ms(),
            _ => last_heard.unwrap_or(0),
        };
        let stall = latest_stall(job).filter(|stall| match (fate, stall.woke_unix_ms) {
            (Fate::Passed, _) => false,
            (Fate::EndedByRecord, _) | (_, None) => true,
            (Fate::Failed(task), Some(woke_ms)) => {
                let awake_ms = unix_ms.saturating_sub(woke_ms);
                (awake_ms <= DYING_MS && gave_up_waiting(job))
                    || (awake_ms <= DYING_WITH_DUMPS_MS && has_timed_out(task))
            }
            (_, Some(_)) => false,
        });

        let is_lost = |task: &&RecordedTask| match task.state {
            _ if job.has_disk_failed => false,
            TaskState::Ended => false,
            // A scheduler kills the other tasks once one has failed.
            TaskState::CutOff => task.last_unix_ms() <= unix_ms,
            TaskState::Running => stall.is_some_and(|stall| has_missed(task, stall)),
        };
        Self {
            fate,
            unix_ms,
            stall,
            lost_tasks: job.tasks.iter().filter(is_lost).collect(),
        }
    }
}

fn fate_of(job: &RecordedJob) -> Fate<'_> {
    let any_in = |state| job.tasks.iter().any(|task| task.state == state);
    let first_ended_by = |stopper| {
        let unsuccessful = job.tasks.iter().filter(|task| is_unsuccessful(task));
        let of_stopper = unsuccessful.filter(|task| task.stopper() == stopper);
        of_stopper.min_by_key(|task| task.last_unix_ms())
    };
    let mut stoppers = job.tasks.iter().map(RecordedTask::stopper);
    if stoppers.any(|stopper| stopper == Stopper::Record) {
        Fate::EndedByRecord
    } else if let Some(task) = first_ended_by(Stopper::Nobody) {
        Fate::Failed(task)
    } else if let Some(task) = first_ended_by(Stopper::User) {
        Fate::Stopped(task)
    } else if any_in(TaskState::CutOff) {
        Fate::CutOff
    } else if any_in(TaskState::Running) {
        Fate::Running
    } else {
        Fate::Passed
    }
}

/// A task that is stopped while it stalls may tidy up and give status 0. It has not passed.
fn is_unsuccessful(task: &RecordedTask) -> bool {
    let stall = task.recorded.stall.as_ref();
    let is_stalled = stall.is_some_and(|stall| stall.woke_unix_ms.is_none());
    task.shell_status() != 0 || (is_stalled && task.stopper() == Stopper::User)
}

/// Whether any task says that it waited for another in vain.
fn gave_up_waiting(job: &RecordedJob) -> bool {
    let mut codes = job.tasks.iter().flat_map(codes_of);
    codes.any(|code| code.has(Property::OnlyWaited) || code == Code::EngineStalled)
}

fn has_timed_out(task: &RecordedTask) -> bool {
    codes_of(task).any(|code| code == Code::CollectiveTimeout)
}

fn codes_of(task: &RecordedTask) -> impl Iterator<Item = Code> {
    let clues = task.logs.iter().flat_map(|log| &log.clues);
    clues.filter_map(|clue| Code::from_id(&clue.code))
}

/// The latest time that the whole job stalled.
pub(super) fn latest_stall(job: &RecordedJob) -> Option<&Stall> {
    let stalls = job.tasks.iter().flat_map(|task| &task.recorded.stall);
    let confirmed = stalls.filter(|stall| !stall.is_unconfirmed);
    confirmed.max_by_key(|stall| stall.unix_ms)
}

/// What a task gathered in the job's `stall`, if it took part in that one.
pub(super) fn share_in<'a>(task: &'a RecordedTask, stall: &Stall) -> Option<&'a Stall> {
    let went_quiet_ms = stall.unix_ms.saturating_sub(stall.quiet_ms);
    let own = task.recorded.stall.as_ref()?;
    let is_earlier = own.woke_unix_ms.is_some() && own.unix_ms < went_quiet_ms;
    (!is_earlier).then_some(own)
}

/// Whether the job still stands in a stall that this task has not answered to.
fn has_missed(task: &RecordedTask, stall: &Stall) -> bool {
    stall.woke_unix_ms.is_none() && share_in(task, stall).is_none()
}
