//! A scheduler in memory.

use std::sync::Mutex;

use crate::*;

pub struct Paper(pub Mutex<View>);

impl Paper {
    /// A node's name says how it starts: `busy`, `theirs`, `out` for one in quarantine, or anything else.
    pub fn of(names: &str) -> Self {
        let node = |name: &str| NodeState {
            mark: name.starts_with("out").then_some(Mark::Quarantine),
            drained_by_other: name.starts_with("theirs").then(|| "new fans".into()),
            jobs: name
                .starts_with("busy")
                .then(|| "7".into())
                .into_iter()
                .collect(),
        };
        Self(Mutex::new(
            names
                .split(' ')
                .map(|name| (name.into(), node(name)))
                .collect(),
        ))
    }

    pub fn with(&self, mark: Mark) -> String {
        let view = self.0.lock().unwrap();
        view.iter()
            .filter(|it| it.1.mark == Some(mark))
            .map(|it| &**it.0)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

impl Scheduler for Paper {
    fn look(&self, _: &BTreeSet<String>) -> Result<View, String> {
        Ok(self.0.lock().unwrap().clone())
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, _: &str) -> Result<(), String> {
        nodes
            .iter()
            .for_each(|name| self.0.lock().unwrap().get_mut(name).unwrap().mark = mark);
        Ok(())
    }
}
