//! The node's side of `burn-in --before-job`: which cards are the job's, running tasks on them with
//! no coordinator, and passing a fault on to the node's daemon. It writes no file of its own.

mod job_cards;
pub(crate) mod notes;
mod slurm_numbers;

use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::{Ending, Inventory, Observation, Task};
use tokio::sync::mpsc;

pub use self::job_cards::{NoCards, inventory_of_job};
pub use self::notes::leave_note;
pub use self::slurm_numbers::SlurmOrder;
use crate::run_task::{Update, observation};
use crate::tasks::Tasks;
use crate::watch::NodeWatch;
use crate::{Config, card_lock};

const QUEUE_LENGTH: usize = 64;

/// Waits until no other agent of this node holds one of these cards, for at most that long. A
/// rolling test that is giving the node up lets go within seconds.
pub async fn wait_for_other_agents(config: &Config, inventory: &Inventory, longest: Duration) {
    let freed = card_lock::wait_until_free(&config.lock_dir, &inventory.gpus);
    tokio::time::timeout(longest, freed).await.ok();
}

/// Tasks that run under the usual guard and locks, for a command that plans them itself.
pub struct LocalTasks {
    tasks: Tasks,
    updates: mpsc::UnboundedReceiver<Update>,
    kernel_clues: mpsc::Receiver<Observation>,
}

impl LocalTasks {
    /// Starts to follow the kernel's log, and no task yet.
    pub fn new(config: &Config) -> Self {
        let (update_sender, updates) = mpsc::unbounded_channel();
        let (clue_sender, kernel_clues) = mpsc::channel(QUEUE_LENGTH);
        NodeWatch::new(&config.timings, clue_sender).follow_kernel_log(&config.kernel_log);
        Self {
            tasks: Tasks::without_journal(config, update_sender),
            updates,
            kernel_clues,
        }
    }

    /// Starts a task. If it cannot start, the error is the observation of its ending.
    pub fn start(&mut self, task: &Task) -> Result<(), Box<Observation>> {
        let refused = |ending| Box::new(observation(task, Fact::Ending(ending)));
        self.tasks.start(task, None).map_err(refused)
    }

    /// Stops every task. Each ends once its worker has gone, and so has freed its card.
    pub fn stop_all(&mut self, ending: &Ending) {
        self.tasks.stop_all(ending);
    }

    /// Waits for what the tasks see next, which may be nothing. It is safe to cancel.
    pub async fn next(&mut self) -> Vec<Observation> {
        tokio::select! {
            Some(update) = self.updates.recv() => match update {
                Update::Observed(observation) => vec![*observation],
                Update::Released(id) => {
                    self.tasks.release(&id);
                    Vec::new()
                }
            },
            Some(watched) = self.kernel_clues.recv() => match watched.fact {
                Some(Fact::Clue(clue)) => {
                    let tasks = self.tasks.concerned_by(&clue);
                    tasks.map(|task| observation(task, Fact::Clue(clue.clone()))).collect()
                }
                _ => Vec::new(),
            },
            else => std::future::pending().await,
        }
    }
}
