//! The machinery for tests on the host's memory and cores.

mod code;
mod cores;
mod memory;

use std::hint::black_box;
use std::time::Instant;

use fleet_proto::{Coverage, Ending, Miscompare, Stress, Test, miscompare};

pub(crate) use self::code::Code;
pub use self::cores::{Cores, together};
use self::memory::HostMemory;
use crate::Supervisor;
use crate::catalogue::{self, OnHost};
use crate::chain::KNOWN_ANSWER;
use crate::round::{Rig, Round, RoundId, unknown_test, wrong_everywhere};

/// The tests run below all ordinary work, and below the workers that keep the GPUs' queues full.
const NICENESS: i32 = 10;

/// A host that is set up for the tests of one task.
pub(crate) struct HostRig<'a> {
    cores: Cores,
    code: Code,
    /// The memory under test, unless the task tests only the cores.
    memory: Option<HostMemory<'a>>,
}

/// A wrong result of a computation on this core.
pub(crate) fn wrong_on_core(core: usize, expected: u64, got: u64) -> Miscompare {
    Miscompare {
        site: miscompare::Site::Compute.into(),
        expected,
        got,
        unit: Some(core as u32),
        ..Miscompare::default()
    }
}

/// Fails if every core gives the same wrong answer to a known sum, which points to our own code.
fn self_check(cores: &Cores, code: Code) -> Result<(), Ending> {
    let known = KNOWN_ANSWER;
    let digests = cores.on_each(|_| code.digest(black_box(known.seed), known.steps, false))?;
    let is_wrong_alike = |&digest: &u32| digest != known.digest && digest == digests[0];
    if digests.iter().all(is_wrong_alike) {
        return Err(wrong_everywhere(
            "every core gave the same wrong answer to the fp32 check",
        ));
    }
    Ok(())
}

impl<'a> HostRig<'a> {
    /// Finds the cores, and takes memory if one of the task's tests needs it.
    pub fn open(stress: &Stress, supervisor: &'a dyn Supervisor) -> Result<Self, Ending> {
        fleet_platform::host::yield_to_other_work(NICENESS);
        let cores = Cores::find()?;
        let code = Code::best();
        self_check(&cores, code)?;
        let memory = if stress.tests.iter().any(|plan| plan.test().sweeps_memory()) {
            Some(HostMemory::take(stress, &cores, code, supervisor)?)
        } else {
            None
        };
        Ok(Self {
            cores,
            code,
            memory,
        })
    }
}

impl Rig for HostRig<'_> {
    fn coverage(&self) -> Coverage {
        let of_memory = self.memory.as_ref().map(HostMemory::coverage);
        Coverage {
            units: self.cores.ids.len() as u32,
            code_path: self.code.name().into(),
            ..of_memory.unwrap_or_default()
        }
    }

    fn round(&mut self, test: Test, id: RoundId) -> Result<Round, Ending> {
        if let Some(memory) = &self.memory {
            memory.pressure.check()?;
        }
        let on_host = catalogue::descriptor(test).and_then(|descriptor| descriptor.on_host);
        let began = Instant::now();
        let parts = match on_host.ok_or_else(unknown_test)? {
            OnHost::Sweeps(planner) => {
                let memory = self.memory.as_mut().ok_or_else(unknown_test)?;
                memory.round(planner, id)?
            }
            OnHost::Cores(run) => run(&self.cores, self.code, id.seed)?,
        };
        let mut round = Round::default();
        for part in parts {
            round.merge(part);
        }
        round.tally.busy_ns = began.elapsed().as_nanos() as u64;
        Ok(round)
    }
}
