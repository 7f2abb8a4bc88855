//! Runs work on the host's cores, each thread pinned to its own.

use std::thread;

use fleet_proto::Ending;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::round::unproven;

pub struct Cores {
    /// The cores that this process may use.
    pub ids: Vec<usize>,
    /// How many its CPU quota lets it use at once. More would starve the agent, which shares the quota.
    pub at_once: usize,
}

impl Cores {
    pub fn find() -> Result<Self, Ending> {
        let allowed = sched_getaffinity(None)
            .map_err(|error| unproven(format!("cannot list the cores: {error}")))?;
        let ids: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|&core| allowed.is_set(core))
            .collect();
        let at_once = thread::available_parallelism()
            .map_or(1, usize::from)
            .min(ids.len())
            .max(1);
        Ok(Self { ids, at_once })
    }

    /// Runs `work` on every core, in waves if the quota asks for it.
    pub fn on_each<T: Send>(&self, work: impl Fn(usize) -> T + Sync) -> Result<Vec<T>, Ending> {
        let mut results = Vec::new();
        for wave in self.ids.chunks(self.at_once) {
            results.extend(together(
                wave.iter().map(|&core| (core, ())),
                |core, ()| work(core),
            )?);
        }
        Ok(results)
    }
}

/// Runs each job on its core, all at once.
pub fn together<J: Send, T: Send>(
    jobs: impl IntoIterator<Item = (usize, J)>,
    work: impl Fn(usize, J) -> T + Sync,
) -> Result<Vec<T>, Ending> {
    let pinned = |core: usize, job: J| {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only)
            .map_err(|error| unproven(format!("cannot run on core {core}: {error}")))?;
        Ok(work(core, job))
    };
    thread::scope(|scope| {
        let start =
            |(core, job)| thread::Builder::new().spawn_scoped(scope, move || pinned(core, job));
        let threads: Result<Vec<_>, _> = jobs.into_iter().map(start).collect();
        let threads =
            threads.map_err(|error| unproven(format!("cannot start a thread: {error}")))?;
        threads
            .into_iter()
            .map(|thread| {
                thread
                    .join()
                    .map_err(|_| unproven("a test thread failed"))?
            })
            .collect()
    })
}
