//! A scheduler in memory, for tests.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::{Error, Mark, NodeState, Scheduler, View};

/// The job that a busy node starts with.
pub(crate) const JOB: &str = "7";

pub(crate) struct FakeScheduler {
    view: Mutex<View>,
    /// What every change of a mark fails with, if it does.
    marking_failure: Mutex<Option<fn() -> Error>>,
}

impl FakeScheduler {
    /// Takes names between spaces. The start of a name says how its node begins: `busy` with a job,
    /// `theirs` drained by someone else, `cordoned`, `out` in quarantine, and any other idle.
    pub(crate) fn of(names: &str) -> Self {
        let mut view = View::new();
        for name in names.split(' ') {
            let mut node = NodeState::default();
            if name.starts_with("busy") {
                node.jobs.push(JOB.into());
            } else if name.starts_with("theirs") {
                node.drained_by_other = Some("new fans".into());
            } else if name.starts_with("cordoned") {
                cordon(&mut node);
            } else if name.starts_with("out") {
                node.mark = Some(Mark::Quarantine);
            }
            view.insert(name.into(), node);
        }
        Self {
            view: Mutex::new(view),
            marking_failure: Mutex::new(None),
        }
    }

    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.view.lock().unwrap().keys().cloned().collect()
    }

    /// The names of the nodes with that mark.
    pub(crate) fn marked(&self, mark: Mark) -> Vec<String> {
        let mut view = self.view.lock().unwrap().clone();
        view.retain(|_, node| node.mark == Some(mark));
        view.into_keys().collect()
    }

    pub(crate) fn change(&self, node: &str, change: impl FnOnce(&mut NodeState)) {
        change(self.view.lock().unwrap().get_mut(node).unwrap());
    }

    pub(crate) fn start_job(&self, node: &str, job: &str) {
        self.change(node, |state| state.jobs.push(job.into()));
    }

    pub(crate) fn fail_marking_with(&self, failure: Option<fn() -> Error>) {
        *self.marking_failure.lock().unwrap() = failure;
    }
}

pub(crate) fn cordon(node: &mut NodeState) {
    node.drained_by_other = Some("it is cordoned".into());
    node.is_cordoned = true;
}

impl Scheduler for FakeScheduler {
    fn look(&self, _: &BTreeSet<String>) -> Result<View, Error> {
        Ok(self.view.lock().unwrap().clone())
    }

    fn wanted(&self, _: &BTreeSet<String>) -> Result<BTreeSet<String>, Error> {
        Ok(BTreeSet::new())
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, _: &str) -> Result<(), Error> {
        for name in nodes {
            if let Some(failure) = *self.marking_failure.lock().unwrap() {
                return Err(failure());
            }
            self.change(name, |node| node.mark = mark);
        }
        Ok(())
    }
}
