//! Where a node's tests wait for each other, so that their cards pulse at once.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use fleet_proto::{Task, Test};

/// The run and the id of each task that is to pulse and is not yet ready to.
#[derive(Clone, Default)]
pub struct Rendezvous(Arc<Mutex<BTreeSet<(u64, String)>>>);

/// One task's place. A task that ends is waited for no longer.
pub struct Ticket {
    rendezvous: Rendezvous,
    key: (u64, String),
}

impl Rendezvous {
    /// `None` for a task with no pulses.
    pub fn join(&self, task: &Task) -> Option<Ticket> {
        task.stress()?
            .tests
            .iter()
            .find(|plan| plan.test() == Test::Pulse)?;
        let key = (task.run, task.id.clone());
        self.awaited().insert(key.clone());
        Some(Ticket {
            rendezvous: self.clone(),
            key,
        })
    }

    fn awaited(&self) -> std::sync::MutexGuard<'_, BTreeSet<(u64, String)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ticket {
    pub fn ready(&self) {
        self.rendezvous.awaited().remove(&self.key);
    }

    /// Of its own run.
    pub fn all_are_ready(&self) -> bool {
        self.rendezvous
            .awaited()
            .iter()
            .all(|(run, _)| *run != self.key.0)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.ready();
    }
}

#[cfg(test)]
mod tests {
    use fleet_proto::{Stress, TestPlan, task};

    use super::*;

    #[test]
    fn a_card_waits_for_the_others_of_its_run_until_they_are_ready_or_gone() {
        let rendezvous = Rendezvous::default();
        let join = |run, id: &str, test: Test| {
            let stress = Stress {
                tests: vec![TestPlan {
                    test: test.into(),
                    ..TestPlan::default()
                }],
                ..Stress::default()
            };
            rendezvous.join(&Task {
                run,
                id: id.into(),
                work: Some(task::Work::Stress(stress)),
                ..Task::default()
            })
        };
        let [first, second, third] = ["a", "b", "c"].map(|id| join(1, id, Test::Pulse).unwrap());
        let _of_another_run = join(2, "d", Test::Pulse);
        assert!(join(1, "e", Test::March).is_none());
        first.ready();
        second.ready();
        assert!(!first.all_are_ready());
        drop(third);
        assert!(first.all_are_ready() && second.all_are_ready());
    }
}
