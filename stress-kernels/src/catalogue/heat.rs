//! The `heat` test: the load that draws the most power from the card, with every result checked.
//!
//! It tries each of its loads in turn and keeps the best. The loads are other tests' kernels, which
//! bring their own planted errors.

use std::time::{Duration, Instant};

use fleet_proto::{Ending, Gpu, Test};

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Bench, CardMemory, Compute, GpuTest, Needs, Setup};
use crate::pattern::derive;
use crate::round::{Round, RoundId};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Runs [the load that draws the most power](#the-heater), and checks every result",
    turn: Turn::Heater,
    on_gpu: OnGpu::Custom { needs, prepare },
    on_host: None,
};

/// NVML gives the mean power of the last second, so a load is tried for longer than that.
const TRIAL_TIME: Duration = Duration::from_millis(1500);
const ROUND_TIME: Duration = Duration::from_millis(400);
/// A load that draws this share of the power limit leaves nothing for another to gain.
const ENOUGH_PERCENT: u32 = 97;
/// A round that has lasted this share of its time is not worth another batch of launches.
const NEARLY_OVER: f32 = 0.8;
/// Sweeps stop this long after the work beside them should have. If they went on, their progress
/// would hide that the work has hung.
const SWEEPS_GRACE: Duration = Duration::from_secs(2);

/// What keeps the SMs busy.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Cublas,
    Tensor,
    Fp32,
}

/// One way to heat a card.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Load {
    /// Its name in the report.
    name: &'static str,
    work: Work,
    /// Whether a memory test runs beside the work, on another stream.
    sweeps: bool,
}

/// The loads, with the likeliest to win first. A product fills the SMs, so sweeps beside it may
/// lower the power, and it is tried both ways.
const LOADS: [Load; 5] = [
    Load {
        name: "cublas+memory",
        work: Work::Cublas,
        sweeps: true,
    },
    Load {
        name: "tensor+memory",
        work: Work::Tensor,
        sweeps: true,
    },
    Load {
        name: "cublas",
        work: Work::Cublas,
        sweeps: false,
    },
    Load {
        name: "fp32+memory",
        work: Work::Fp32,
        sweeps: true,
    },
    Load {
        name: "fp32",
        work: Work::Fp32,
        sweeps: false,
    },
];

fn needs(_: &Gpu) -> Needs {
    Needs {
        borrows: &[Test::Matmul, Test::Cublas],
        ..Needs::burner()
    }
}

fn prepare(setup: &Setup<'_, '_>) -> Result<Box<dyn GpuTest>, Ending> {
    Ok(Box::new(Heat {
        chooser: Chooser::new(setup.gpu.power_limit_w),
    }))
}

struct Heat {
    chooser: Chooser,
}

impl GpuTest for Heat {
    fn round(&mut self, bench: &mut Bench<'_>, id: RoundId) -> Result<Round, Ending> {
        let (load, time) = self.chooser.next(|work| work.can_run(&bench.compute));
        let sweeps_end = Instant::now() + time + SWEEPS_GRACE;
        let compute = &mut bench.compute;
        let mut work = |memory: &mut CardMemory<'_>| load.work.run(compute, memory, time, id.seed);
        let mut round = if load.sweeps {
            let may_sweep = || Instant::now() < sweeps_end;
            bench
                .memory
                .alongside(&mut bench.second, id.seed, may_sweep, work)?
        } else {
            work(&mut bench.memory)?
        };
        self.chooser.ran(load, bench.supervisor.power_w());
        bench.last_heater = load.name;

        // If cuBLAS was given up on the way, another load has to finish the round.
        if !load.work.can_run(&bench.compute) {
            round.follow_with(self.round(bench, id))?;
        }
        Ok(round)
    }
}

impl Work {
    fn can_run(self, compute: &Compute) -> bool {
        match self {
            Self::Cublas => compute.has_product(Test::Cublas),
            Self::Tensor => compute
                .burner()
                .is_ok_and(|burner| burner.test() == Test::TensorEntropy),
            Self::Fp32 => true,
        }
    }

    /// Keeps the SMs at this work for about `time`, or until cuBLAS is given up.
    fn run(
        self,
        compute: &mut Compute,
        memory: &mut CardMemory<'_>,
        time: Duration,
        seed: u64,
    ) -> Result<Round, Ending> {
        let began = Instant::now();
        let mut round = Round::default();
        for number in 0.. {
            let batch_seed = derive(seed, number);
            let time_left = time.saturating_sub(began.elapsed());
            let batch = match self {
                Self::Tensor => compute.burner_mut()?.burn(memory, time_left, batch_seed),
                Self::Cublas => compute.round(Test::Cublas, memory, batch_seed),
                Self::Fp32 => compute.round(Test::Matmul, memory, batch_seed),
            };
            round.follow_with(batch)?;
            if began.elapsed() >= time.mul_f32(NEARLY_OVER) || !self.can_run(compute) {
                break;
            }
        }
        Ok(round)
    }
}

/// A load that has been tried.
struct Trial {
    load: Load,
    /// What the card drew, if it has a power sensor.
    watts: Option<u32>,
}

/// Chooses the load of each round, from the power that each has drawn.
struct Chooser {
    power_limit_w: Option<u32>,
    trials: Vec<Trial>,
}

impl Chooser {
    fn new(power_limit_w: Option<u32>) -> Self {
        Self {
            power_limit_w,
            trials: Vec::new(),
        }
    }

    /// The load of the next round, and how long that round is to last.
    fn next(&self, can_run: impl Fn(Work) -> bool) -> (Load, Duration) {
        // Reversed, so that the earlier of two equal loads wins.
        let best = self
            .trials
            .iter()
            .rev()
            .filter(|trial| can_run(trial.load.work))
            .max_by_key(|trial| trial.watts);
        let untried = LOADS
            .into_iter()
            .find(|&load| can_run(load.work) && !self.has_tried(load));
        let [.., plain_fp32] = LOADS;
        match (best, untried) {
            (Some(best), _) if self.is_enough(best.watts) => (best.load, ROUND_TIME),
            (_, Some(untried)) => (untried, TRIAL_TIME),
            (Some(best), None) => (best.load, ROUND_TIME),
            (None, None) => (plain_fp32, ROUND_TIME),
        }
    }

    /// Notes what the card drew at the end of a round of that load.
    fn ran(&mut self, load: Load, watts: Option<u32>) {
        if !self.has_tried(load) {
            self.trials.push(Trial { load, watts });
        }
    }

    fn has_tried(&self, load: Load) -> bool {
        self.trials.iter().any(|trial| trial.load == load)
    }

    /// Whether the search can end. With no power sensor there is nothing to search by.
    fn is_enough(&self, watts: Option<u32>) -> bool {
        let Some(watts) = watts else {
            return true;
        };
        self.power_limit_w
            .is_some_and(|limit| watts >= limit.saturating_mul(ENOUGH_PERCENT) / 100)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The loads of six rounds on a 700 W card.
    fn rounds(
        watts: impl Fn(&str) -> Option<u32>,
        can_run: impl Fn(usize, Work) -> bool,
    ) -> String {
        let mut chooser = Chooser::new(Some(700));
        let names = (0..6).map(|round| {
            let (load, _) = chooser.next(|work| can_run(round, work));
            chooser.ran(load, watts(load.name));
            load.name
        });
        names.collect::<Vec<_>>().join(" ").replace("+memory", "+")
    }

    #[test]
    fn the_load_that_draws_the_most_is_kept() {
        let watts = |name: &str| Some(if name == "cublas" { 650 } else { 500 });
        assert_eq!(
            rounds(watts, |_, _| true),
            "cublas+ tensor+ cublas fp32+ fp32 cublas"
        );
        assert_eq!(
            rounds(watts, |_, work| work == Work::Fp32),
            "fp32+ fp32 fp32+ fp32+ fp32+ fp32+"
        );
    }

    #[test]
    fn the_search_ends_at_the_power_limit_or_with_no_sensor_and_goes_on_when_cublas_drops_out() {
        assert_eq!(
            rounds(|_| None, |_, work| work != Work::Cublas),
            ["tensor+"; 6].join(" ")
        );
        let until_round_two = |round, work| work != Work::Cublas || round < 2;
        assert_eq!(
            rounds(|_| Some(690), until_round_two),
            "cublas+ cublas+ tensor+ tensor+ tensor+ tensor+"
        );
    }
}
