//! Small conveniences on the generated types.

use std::fmt;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::{BurnInSpec, Ending, Inventory, Run, RunSpec, Stress, Tally, Task, Test};
use crate::{ending, ids, run, run_spec, task};

/// NVML's throttle reason for a slowdown that the hardware forces because of heat.
pub const THERMAL_SLOWDOWN: u64 = 0x40;
/// The driver holds the clocks down, to keep the core or the memory at its operating maximum.
pub const THERMAL_CAP: u64 = 0x20;
pub const IDLE: u64 = 0x1;

/// The wall clock, in the unit of every `unix_ms` field.
pub fn unix_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

impl Test {
    pub const ALL: [Self; 5] = [Self::Heat, Self::March, Self::Patterns, Self::Matmul, Self::Vote];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Heat => "heat",
            Self::March => "march",
            Self::Patterns => "patterns",
            Self::Matmul => "matmul",
            Self::Vote => "vote",
        }
    }

    pub fn sweeps_memory(self) -> bool {
        matches!(self, Self::March | Self::Patterns)
    }

    pub fn applies_to_host(self) -> bool {
        self != Self::Heat
    }
}

impl fmt::Display for Test {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl FromStr for Test {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|test| test.name().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| format!("the tests are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        for (total, more) in [
            (&mut self.rounds, other.rounds),
            (&mut self.failed_rounds, other.failed_rounds),
            (&mut self.checked, other.checked),
            (&mut self.wrong, other.wrong),
            (&mut self.planted, other.planted),
            (&mut self.planted_caught, other.planted_caught),
            (&mut self.bytes_moved, other.bytes_moved),
            (&mut self.flops, other.flops),
            (&mut self.busy_ns, other.busy_ns),
        ] {
            *total = total.saturating_add(more);
        }
    }
}

impl Ending {
    pub fn new(kind: ending::Kind, detail: impl Into<String>) -> Self {
        Self { kind: kind.into(), detail: detail.into(), ..Self::default() }
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: remedy.into(), ..self }
    }
}

impl Task {
    pub fn stress(&self) -> Option<&Stress> {
        match &self.work {
            Some(task::Work::Stress(stress)) => Some(stress),
            _ => None,
        }
    }

    /// The first device that it holds, or nothing for a survey.
    pub fn device(&self) -> &str {
        self.devices.first().map_or("", String::as_str)
    }
}

impl RunSpec {
    pub fn burn_in(&self) -> Option<&BurnInSpec> {
        self.kind.as_ref().map(|run_spec::Kind::BurnIn(spec)| spec)
    }
}

impl From<BurnInSpec> for RunSpec {
    fn from(spec: BurnInSpec) -> Self {
        Self { kind: Some(run_spec::Kind::BurnIn(spec)) }
    }
}

impl Run {
    pub fn burn_in(&self) -> Option<&BurnInSpec> {
        self.spec.as_ref().and_then(RunSpec::burn_in)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state(), run::State::Finished | run::State::Cancelled)
    }
}

impl run::State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Running => "running",
            Self::Cancelling => "cancelling",
            Self::Finished => "finished",
            Self::Cancelled => "cancelled",
        }
    }
}

impl Inventory {
    pub fn gpu_id(&self, index: u32) -> String {
        ids::gpu(&self.node, index)
    }

    pub fn driver_version(&self) -> &str {
        self.driver.as_ref().map_or("", |driver| &driver.version)
    }

    pub fn driver_problem(&self) -> Option<&crate::Driver> {
        self.driver.as_ref().filter(|driver| !driver.problem.is_empty())
    }

    pub fn simulated(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| driver.simulated)
    }

    /// The first card that someone else is using.
    pub fn busy_card(&self) -> Option<&crate::Gpu> {
        self.gpus.iter().find(|gpu| gpu.obstacle.as_ref().is_some_and(|why| why.kind() == ending::Kind::Busy))
    }
}
