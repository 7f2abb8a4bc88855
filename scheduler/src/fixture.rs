//! A scheduler in memory, for tests.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::{Error, Mark, NodeState, Scheduler, View};

/// The job that a busy node starts with.
pub(crate) const JOB: &str = "7";

pub(crate) struct FakeScheduler(Mutex<View>);

impl FakeScheduler {
    /// Takes names between spaces. The start of a name says how its node begins: `busy` with a job,
    /// `theirs` drained by someone else, `out` in quarantine, and any other idle.
    pub(crate) fn of(names: &str) -> Self {
        let mut view = View::new();
        for name in names.split(' ') {
            let mut node = NodeState::default();
            if name.starts_with("busy") {
                node.jobs.push(JOB.into());
            } else if name.starts_with("theirs") {
                node.drained_by_other = Some("new fans".into());
            } else if name.starts_with("out") {
                node.mark = Some(Mark::Quarantine);
            }
            view.insert(name.into(), node);
        }
        Self(Mutex::new(view))
    }

    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.0.lock().unwrap().keys().cloned().collect()
    }

    /// The names of the nodes with that mark.
    pub(crate) fn marked(&self, mark: Mark) -> Vec<String> {
        let mut view = self.0.lock().unwrap().clone();
        view.retain(|_, node| node.mark == Some(mark));
        view.into_keys().collect()
    }

    pub(crate) fn start_job(&self, node: &str, job: &str) {
        self.0
            .lock()
            .unwrap()
            .get_mut(node)
            .unwrap()
            .jobs
            .push(job.into());
    }
}

impl Scheduler for FakeScheduler {
    fn look(&self, _: &BTreeSet<String>) -> Result<View, Error> {
        Ok(self.0.lock().unwrap().clone())
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, _: &str) -> Result<(), Error> {
        for name in nodes {
            self.0.lock().unwrap().get_mut(name).unwrap().mark = mark;
        }
        Ok(())
    }
}
