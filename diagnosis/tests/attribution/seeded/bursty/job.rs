//! A job as it is submitted, and the run that it becomes.

use std::ops::Range;

use fastrand::Rng;

use super::chance::Draw;
use super::time::{MINUTE, Period, Seconds};

/// How long a job lasts that cannot get going.
pub const FALSE_START: Period = 1..MINUTE;
/// The exit codes of failed jobs, each as often as it is listed. Bugs and hardware share them, so
/// that the code gives nothing away.
const FAILURE_CODES: [&str; 8] = ["1:0", "1:0", "1:0", "1:0", "1:0", "2:0", "0:6", "0:11"];

/// What a job asks for.
#[derive(Clone, Copy)]
pub enum Size {
    /// This many cards of one node.
    Cards(usize),
    /// Up to this many whole nodes.
    Nodes(usize),
}

/// How a run ended, in Slurm's terms.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Completed,
    /// With its exit code.
    Failed(&'static str),
    NodeFail,
    Timeout,
    Cancelled,
    Preempted,
    OutOfMemory,
}

impl State {
    /// A failure with any exit code.
    pub fn failed(random: &mut Rng) -> Self {
        Self::Failed(random.one_of(&FAILURE_CODES))
    }

    /// Whether the user will want to try again.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed(_) | Self::NodeFail | Self::OutOfMemory)
    }
}

/// How a job ends, and how long after its start.
#[derive(Clone, Copy)]
pub struct Fate {
    pub state: State,
    pub after: Seconds,
}

impl Fate {
    pub fn completes(after: Seconds) -> Self {
        Self {
            state: State::Completed,
            after,
        }
    }

    pub fn times_out(after: Seconds) -> Self {
        Self {
            state: State::Timeout,
            after,
        }
    }

    pub fn fails(random: &mut Rng, after: Seconds) -> Self {
        Self {
            state: State::failed(random),
            after,
        }
    }

    /// A failure within seconds.
    pub fn false_start(random: &mut Rng) -> Self {
        let after = random.mostly_short(FALSE_START);
        Self::fails(random, after)
    }
}

/// One job, or one task of an array.
#[derive(Clone)]
pub struct Job {
    pub user: usize,
    /// The number of its name.
    pub name: usize,
    pub size: Size,
    pub time_limit: Seconds,
    /// How it would end on a perfect cluster.
    pub own_fate: Fate,
    /// The nodes that it may use, if it is not for the shared ones.
    pub only_on: Option<Range<usize>>,
    /// The node where the scheduler starts to look for room.
    pub first_choice: Option<usize>,
}

/// Where and when a job starts.
pub struct Allocation {
    pub start: Seconds,
    pub nodes: Vec<usize>,
    /// The cards that it has on each of the nodes.
    pub cards: Vec<usize>,
}

/// A job's number, as Slurm gives it.
#[derive(Clone, Copy)]
pub struct RunId {
    pub number: usize,
    /// Its index, if it is a task of an array.
    pub task: Option<usize>,
}

/// One row of the table.
pub struct Run {
    pub id: RunId,
    pub user: usize,
    pub name: usize,
    pub allocation: Allocation,
    pub end: Seconds,
    pub state: State,
    /// The number of the planted fault that ended it, unless it would have failed anyway.
    pub ended_by: Option<usize>,
}
