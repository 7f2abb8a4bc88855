//! Runs one round of every test on a little memory, which is what a sanitizer can get through in
//! seconds.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fleet_proto::observation::Fact;
use fleet_proto::{Gpu, Stress, Test, TestPlan, ending};
use stress_kernels::gpu::Card;
use stress_kernels::{Supervisor, has_own_kernels};

/// Not a whole number of blocks, so that the kernels' bounds checks have work to do.
const MEMORY_BYTES: u64 = (3 << 20) + (12 << 10);

/// A supervisor that only counts wrong values.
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

/// Runs the kernels on this card, and fails if one does not finish or gives a wrong value.
pub fn run_each_once(uuid: String) -> Result<()> {
    let target = Card::open(&uuid, || {})
        .and_then(|card| card.target())
        .map_err(|failure| anyhow!(failure.detail))?;
    let gpu = Gpu {
        arch: format!("sm_{target}"),
        uuid,
        ..Gpu::default()
    };
    let one_round = |test: Test| TestPlan {
        test: test.into(),
        min_rounds: 1,
        first_round: 0,
    };
    let tests = Test::all()
        .filter(|&test| test.applies_to(&gpu) && has_own_kernels(test, &gpu))
        .map(one_round)
        .collect();
    let stress = Stress {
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
