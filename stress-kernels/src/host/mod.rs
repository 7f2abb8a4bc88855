//! The tests on the host's memory and cores.

mod code;
mod compute;
mod cores;
mod limits;
mod memory;

use std::time::Instant;

use fleet_proto::{Coverage, Ending, Stress, Test};

pub(crate) use self::code::Code;
pub use self::cores::{Cores, together};
pub use self::limits::MemoryLimits;
use self::memory::HostMemory;
use crate::Supervisor;
use crate::round::{Rig, Round, unproven};

/// Below all ordinary work, and below the workers that keep the GPUs' queues full.
const NICENESS: i32 = 10;

pub(crate) struct HostRig<'a> {
    cores: Cores,
    code: Code,
    /// Absent when only the cores are tested.
    memory: Option<HostMemory<'a>>,
}

impl<'a> HostRig<'a> {
    pub fn open(stress: &Stress, supervisor: &'a dyn Supervisor) -> Result<Self, Ending> {
        // Both are courtesies that a sandbox may refuse. Should memory run out after all, this process dies first.
        rustix::process::nice(NICENESS).ok();
        std::fs::write("/proc/self/oom_score_adj", "1000").ok();

        let cores = Cores::find()?;
        let code = Code::best();
        compute::self_check(&cores, code)?;
        let sweeps = stress.tests.iter().any(|plan| plan.test().sweeps_memory());
        let memory = sweeps
            .then(|| HostMemory::take(stress, &cores, code, supervisor))
            .transpose()?;
        Ok(Self {
            cores,
            code,
            memory,
        })
    }
}

impl Rig for HostRig<'_> {
    fn coverage(&self) -> Coverage {
        let cores_only = || Coverage {
            units: self.cores.ids.len() as u32,
            code_path: self.code.name().into(),
            ..Coverage::default()
        };
        self.memory
            .as_ref()
            .map_or_else(cores_only, |memory| memory.coverage.clone())
    }

    fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending> {
        self.memory
            .iter()
            .try_for_each(|memory| memory.pressure.check())?;
        let began = Instant::now();
        let parts = match (test, &mut self.memory) {
            (_, Some(memory)) if test.sweeps_memory() => memory.round(test, seed, number),
            (Test::Matmul, _) => compute::matmul(&self.cores, self.code, seed),
            (Test::Vote, _) => compute::vote(&self.cores, self.code, seed),
            _ => Err(unproven(
                "this agent does not know one of the tests; upgrade it",
            )),
        }?;
        let mut round = Round::default();
        parts.into_iter().for_each(|part| round.merge(part));
        round.tally.busy_ns = began.elapsed().as_nanos() as u64;
        Ok(round)
    }
}
