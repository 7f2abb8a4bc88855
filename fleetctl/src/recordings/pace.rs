//! How much the tasks of one job may ask of a disk, which all of them may share.

use std::time::Duration;

/// With this much for each task, a job syncs about 100 times a second at most.
const INTERVAL_FOR_EACH_TASK: Duration = Duration::from_millis(10);
const SHORTEST_SAVE_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
const SAVES_IN_A_HEARTBEAT: u32 = 5;
const HEARTBEATS_IN_A_SILENCE: u32 = 12;

/// One process reads the observations of all tasks to write the report.
const OBSERVATION_BYTES_OF_A_JOB: usize = 256 << 20;
const FEWEST_OBSERVATION_BYTES: usize = 64 << 10;
const MOST_OBSERVATION_BYTES: usize = 4 << 20;

/// The limits for a job of a certain number of tasks.
#[derive(Clone, Copy)]
pub struct Pace {
    tasks: u32,
}

impl Pace {
    /// The limits for each of this many tasks.
    pub fn of(tasks: u32) -> Self {
        Self {
            tasks: tasks.max(1),
        }
    }

    /// The least time between a task's looks at the shared folder.
    pub fn look_interval(self) -> Duration {
        (INTERVAL_FOR_EACH_TASK * self.tasks).min(LONGEST_INTERVAL)
    }

    /// The time between a task's writes, while it has news.
    pub fn save_interval(self) -> Duration {
        self.look_interval().max(SHORTEST_SAVE_INTERVAL)
    }

    /// The time between a task's writes, while it has none.
    pub fn heartbeat(self) -> Duration {
        self.save_interval() * SAVES_IN_A_HEARTBEAT
    }

    /// A task that has written nothing for this long is taken to be gone.
    pub fn silence(self) -> Duration {
        self.heartbeat() * HEARTBEATS_IN_A_SILENCE
    }

    /// How much a task keeps of what its node's kernel and cards said.
    pub fn observation_bytes(self) -> usize {
        let share = OBSERVATION_BYTES_OF_A_JOB / self.tasks as usize;
        share.clamp(FEWEST_OBSERVATION_BYTES, MOST_OBSERVATION_BYTES)
    }
}
