//! One round of every test on a little memory: what a sanitizer can get through in seconds.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fleet_proto::observation::Fact;
use fleet_proto::{Gpu, Stress, Test, TestPlan, ending};
use stress_kernels::Supervisor;

/// Not a whole number of blocks, so that the kernels' bounds checks have work to do.
const MEMORY_BYTES: u64 = (3 << 20) + (12 << 10);

struct Counter {
    began: Instant,
    wrong: AtomicU64,
}

impl Supervisor for Counter {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn alive(&self) {}

    fn observe(&self, fact: Fact) {
        if let Fact::Miscompares(errors) = fact {
            self.wrong.fetch_add(errors.total, Ordering::Relaxed);
        }
    }

    fn temperature(&self, _: Duration) -> Option<i32> {
        None
    }
}

pub fn run_each_once(uuid: String) -> Result<()> {
    let gpu = Gpu {
        arch: format!(
            "sm_{}",
            stress_kernels::gpu::Card::open(&uuid, || {})
                .and_then(|card| card.target())
                .map_err(|it| anyhow::anyhow!(it.detail))?
        ),
        uuid,
        ..Gpu::default()
    };
    // The heater and the pulses run the other tests' kernels, and cuBLAS's are not ours to check.
    let has_own_kernels = |test: &Test| ![Test::Heat, Test::Pulse, Test::Cublas].contains(test);
    let tests = Test::all()
        .filter(has_own_kernels)
        .filter(|test| test.applies_to(&gpu));
    let tests = tests
        .map(|test| TestPlan {
            test: test.into(),
            min_rounds: 1,
            first_round: 0,
        })
        .collect();
    // A second try leaves cuBLAS out, which on some cards would also do the test of fp8.
    let stress = Stress {
        second_try: true,
        gpu: Some(gpu),
        tests,
        memory_bytes: MEMORY_BYTES,
        ..Stress::default()
    };
    let counter = Counter {
        began: Instant::now(),
        wrong: AtomicU64::new(0),
    };
    let ending = stress_kernels::run(&stress, 1, &counter);
    ensure!(
        ending.kind() == ending::Kind::Completed,
        "{}",
        ending.detail
    );
    ensure!(
        counter.wrong.into_inner() == 0,
        "the kernels gave wrong values"
    );
    Ok(())
}
