//! The other tasks of this one's step, as the job's folder shows them.
//!
//! A job of one task has no peers, and then nothing here touches the disk. Otherwise each look is
//! made on another thread and is given up after a while, since a file server may hang.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::place::Place;
use crate::recordings::{Claim, JobFolder, Pace, Standing, Topic, Word, is_being_written};

const LOOK_TIMEOUT: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

/// One task's way to the others.
pub struct Peers {
    task: u32,
    tasks: u32,
    /// It is `None` if there are no peers, or no way to reach them.
    folder: Option<JobFolder>,
    /// One look at a time, so that a hung disk takes only one thread.
    turn: Arc<Semaphore>,
}

/// The other tasks that have not reached some standing.
#[derive(Default)]
pub struct Outstanding {
    /// How many have no recording in this folder.
    pub absent: usize,
    /// Whether one of the rest is still writing its recording.
    pub any_is_alive: bool,
    /// Whether one of the rest has stopped writing. It is only known if none is alive.
    pub any_is_lost: bool,
}

impl Outstanding {
    /// Whether every task has reached the standing.
    pub fn is_nobody(&self) -> bool {
        self.absent == 0 && !self.any_is_alive && !self.any_is_lost
    }
}

impl Peers {
    /// The peers of the task at `place`, whose recording is in `folder`.
    pub fn new(place: &Place, folder: Option<JobFolder>) -> Self {
        Self {
            task: place.task,
            tasks: place.tasks,
            folder: folder.filter(|_| place.tasks > 1),
            turn: Arc::new(Semaphore::new(1)),
        }
    }

    /// Whether the job has other tasks.
    pub fn exist(&self) -> bool {
        self.tasks > 1
    }

    /// Whether this is the job's first task or its last.
    pub fn is_outermost(&self) -> bool {
        self.task == 0 || self.task + 1 == self.tasks
    }

    /// Waits for as long as must pass between two looks.
    pub async fn pause(&self) {
        sleep(Pace::of(self.tasks).look_interval().max(SHORTEST_PAUSE)).await;
    }

    /// Tells them that the job is not quiet.
    pub async fn show_activity(&self) {
        self.look(JobFolder::show_activity).await;
    }

    /// A number that changes when any task shows activity.
    pub async fn activity(&self) -> Option<u64> {
        self.look(JobFolder::activity).await.flatten()
    }

    /// Tells them how this task stands.
    pub async fn set_standing(&self, standing: Standing) {
        let task = self.task;
        self.look(move |folder| folder.set_standing(task, standing))
            .await;
    }

    /// Whether this task's folder is that of task 0, which speaks for a job whose nodes share none.
    pub async fn include_first_task(&self) -> bool {
        let has_its_file = self.look(|folder| folder.recording(0).exists());
        self.task == 0 || has_its_file.await == Some(true)
    }

    /// The other tasks that have neither this standing nor ended.
    pub async fn outstanding(&self, awaited: Standing) -> Outstanding {
        let own = self.task;
        let tasks = self.tasks;
        let seen = self.look(move |folder| {
            let others = (0..tasks).filter(|&task| task != own);
            outstanding_in(folder, others.collect(), awaited)
        });
        seen.await.unwrap_or(Outstanding {
            absent: tasks as usize - 1,
            ..Outstanding::default()
        })
    }

    /// Tries to be the one that reports. It is `None` if the folder cannot settle that.
    pub async fn claim(&self, topic: Topic) -> Option<Claim> {
        if !self.exist() {
            return Some(Claim::Won);
        }
        self.look(move |folder| folder.claim(topic)).await?.ok()
    }

    /// Tells them that this task has reported.
    pub async fn give_word(&self, topic: Topic, word: Word) {
        self.look(move |folder| folder.give_word(topic, word)).await;
    }

    /// What the task that reports has said, if anything yet.
    pub async fn word(&self, topic: Topic) -> Option<Word> {
        self.look(move |folder| folder.word(topic)).await.flatten()
    }

    /// Waits until another task has reported, or for `longest`.
    pub async fn wait_for_word(&self, topic: Topic, longest: Duration) {
        let began = Instant::now();
        while self.word(topic).await.is_none() && began.elapsed() < longest {
            self.pause().await;
        }
    }

    /// Removes what is left of a topic that is over.
    pub async fn forget(&self, topic: Topic) {
        self.look(move |folder| folder.forget(topic)).await;
    }

    async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&JobFolder) -> T + Send + 'static,
    ) -> Option<T> {
        let folder = self.folder.clone()?;
        let looking = async {
            let turn = self.turn.clone().acquire_owned().await.ok()?;
            let seen = spawn_blocking(move || {
                let _turn = turn;
                look(&folder)
            });
            seen.await.ok()
        };
        timeout(LOOK_TIMEOUT, looking).await.ok()?
    }
}

fn outstanding_in(folder: &JobFolder, others: BTreeSet<u32>, awaited: Standing) -> Outstanding {
    let mut recordings = folder.recordings().unwrap_or_default();
    recordings.retain(|task, _path| others.contains(task));
    let mut outstanding = Outstanding {
        absent: others.len() - recordings.len(),
        ..Outstanding::default()
    };
    let has_reached = |task| [awaited, Standing::Ended].contains(&folder.standing(task));
    for (task, path) in recordings {
        if has_reached(task) {
            continue;
        }
        // Most looks end at their first task, so that a wide step does not read all for each.
        if is_being_written(&path) {
            outstanding.any_is_alive = true;
            break;
        }
        // It may have ended since the first look.
        outstanding.any_is_lost |= !has_reached(task);
    }
    outstanding
}
