//! Where the tests of a node's cards wait for each other, so that all the cards pulse at once.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fleet_proto::ids::TaskId;
use fleet_proto::{Task, Test};

/// The tasks that are to pulse and are not yet ready to.
#[derive(Clone, Default)]
pub(crate) struct PulseBarrier(Arc<Mutex<BTreeSet<Awaited>>>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Awaited {
    run: u64,
    task: TaskId,
}

/// One task's place at the barrier. Once it is dropped, the task is waited for no longer.
pub(crate) struct PulseTicket {
    barrier: PulseBarrier,
    place: Awaited,
}

impl PulseBarrier {
    /// Makes the others wait for this task. A task with no pulse test gets `None`.
    pub(crate) fn join(&self, task: &Task) -> Option<PulseTicket> {
        let tests = &task.stress()?.tests;
        if !tests.iter().any(|plan| plan.test() == Test::Pulse) {
            return None;
        }
        let place = Awaited {
            run: task.run,
            task: task.id.as_str().into(),
        };
        self.awaited().insert(place.clone());
        Some(PulseTicket {
            barrier: self.clone(),
            place,
        })
    }

    fn awaited(&self) -> MutexGuard<'_, BTreeSet<Awaited>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PulseTicket {
    /// Says that this task's card is ready to pulse.
    pub(crate) fn ready(&self) {
        self.barrier.awaited().remove(&self.place);
    }

    /// Whether every task of the same run is ready or has ended.
    pub(crate) fn all_are_ready(&self) -> bool {
        let awaited = self.barrier.awaited();
        awaited.iter().all(|other| other.run != self.place.run)
    }
}

impl Drop for PulseTicket {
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
        let barrier = PulseBarrier::default();
        let join = |run, id: &str, test: Test| {
            let stress = Stress {
                tests: vec![TestPlan {
                    test: test.into(),
                    ..TestPlan::default()
                }],
                ..Stress::default()
            };
            barrier.join(&Task {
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
