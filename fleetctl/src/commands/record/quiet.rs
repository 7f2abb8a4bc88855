//! Measures how long a job has shown no sign of life, on this node or on any other.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::job::JobHandle;
use super::recorder::Recorder;
use crate::recordings::Pace;

/// The job is looked at this many times within the limit, between these bounds.
const LOOKS_IN_A_LIMIT: u32 = 10;
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

/// The signs of life that had been seen at one look.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Signs {
    printed_bytes: u64,
    /// The number that the step's tasks share.
    pub activity: Option<u64>,
}

/// The clock of a job's silence.
pub struct QuietClock<'a> {
    recorder: &'a Recorder,
    job: &'a JobHandle,
    limit: Duration,
    interval: Duration,
    signs: Signs,
    quiet: Duration,
}

impl<'a> QuietClock<'a> {
    /// Starts the clock. The start of any task is a sign of life.
    pub async fn start(recorder: &'a Recorder, job: &'a JobHandle, limit: Duration) -> Self {
        let interval = (limit / LOOKS_IN_A_LIMIT).min(LONGEST_INTERVAL);
        let interval = interval.max(Pace::of(recorder.place.tasks).look_interval());
        // Another task's output is heard of one of its looks later.
        let delay = if recorder.peers.exist() {
            interval
        } else {
            Duration::ZERO
        };
        recorder.peers.show_activity().await;
        Self {
            recorder,
            job,
            limit: limit.saturating_add(delay),
            interval,
            signs: Signs::default(),
            quiet: Duration::ZERO,
        }
    }

    /// How long the job has been quiet.
    pub fn quiet(&self) -> Duration {
        self.quiet
    }

    /// The signs at the last look.
    pub fn signs(&self) -> Signs {
        self.signs
    }

    /// Waits until the job has been quiet for the limit.
    pub async fn run_out(&mut self) {
        while self.quiet < self.limit {
            self.tick().await;
        }
    }

    /// Counts the job as alive now, on every node.
    pub async fn restart(&mut self) {
        self.recorder.peers.show_activity().await;
        self.quiet = Duration::ZERO;
    }

    /// Waits for the next look, and says whether the job is still quiet.
    pub async fn tick(&mut self) -> bool {
        let began = Instant::now();
        sleep(self.interval).await;
        let is_quiet = self.look().await;
        if is_quiet {
            // Time in which this process did not run, because all of the job was suspended or
            // frozen, must not count.
            self.quiet += began.elapsed().min(2 * self.interval);
        }
        is_quiet
    }

    /// Whether the job has been quiet since the last look.
    pub async fn look(&mut self) -> bool {
        let peers = &self.recorder.peers;
        let printed_bytes = self.recorder.journal.printed_bytes();
        let is_active_here = printed_bytes != self.signs.printed_bytes || self.job.is_held();
        if is_active_here {
            peers.show_activity().await;
        }
        let signs = Signs {
            printed_bytes,
            // A look that fails says nothing new.
            activity: peers.activity().await.or(self.signs.activity),
        };
        let is_quiet = !is_active_here && signs == self.signs;
        self.signs = signs;
        if !is_quiet {
            self.quiet = Duration::ZERO;
        }
        is_quiet
    }
}
