//! Runs work on the host's cores, each thread pinned to its own.

use std::thread;

use fleet_platform::host::{allowed_cores, pin_thread_to_core};
use fleet_proto::Ending;

use crate::round::tool_failure;

/// The cores that this process can test.
pub struct Cores {
    /// The numbers of the cores in this process's affinity mask.
    pub ids: Vec<usize>,
    /// How many of them its CPU quota lets it use at once. More would starve the agent, which
    /// shares the quota.
    pub at_once: usize,
}

impl Cores {
    /// Reads this process's affinity mask and CPU quota.
    pub fn find() -> Result<Self, Ending> {
        let ids = allowed_cores()
            .map_err(|error| tool_failure(format!("cannot list the cores: {error}")))?;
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
            let jobs = wave.iter().map(|&core| (core, ()));
            results.extend(together(jobs, |core, ()| work(core))?);
        }
        Ok(results)
    }
}

/// Runs all jobs at once, each on the core that it is paired with, and returns their results in
/// order.
pub fn together<J: Send, T: Send>(
    jobs: impl IntoIterator<Item = (usize, J)>,
    work: impl Fn(usize, J) -> T + Sync,
) -> Result<Vec<T>, Ending> {
    let pinned = |core: usize, job: J| {
        pin_thread_to_core(core)
            .map_err(|error| tool_failure(format!("cannot run on core {core}: {error}")))?;
        Ok(work(core, job))
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (core, job) in jobs {
            let thread = thread::Builder::new()
                .spawn_scoped(scope, move || pinned(core, job))
                .map_err(|error| tool_failure(format!("cannot start a thread: {error}")))?;
            threads.push(thread);
        }
        let mut results = Vec::new();
        for thread in threads {
            let outcome = thread
                .join()
                .map_err(|_| tool_failure("a test thread failed"))?;
            results.push(outcome?);
        }
        Ok(results)
    })
}
