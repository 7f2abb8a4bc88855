//! The `retention` test: data is left alone in a hot card, which finds cells that leak their
//! charge.
//!
//! `sweep.rs` says why its planted error cannot be lost.

use std::time::Duration;

use fleet_proto::{Ending, Tally};

use super::{Descriptor, OnGpu, Turn, random};
use crate::gpu::{Bench, GpuTest, Needs, Setup};
use crate::round::{Round, RoundId};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Like `random`, but waits before each check while the SMs keep the card hot. The \
              wait is a fifteenth of the duration, from 1 s to 2 minutes",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Custom {
        needs: |_| Needs::burner(),
        prepare,
    },
    on_host: None,
};

struct Retention {
    /// How long the data is left alone before each check.
    hold: Duration,
    /// Where the burner puts its results. It lies outside the memory under test.
    results_address: u64,
}

fn prepare(setup: &Setup<'_, '_>) -> Result<Box<dyn GpuTest>, Ending> {
    let results_bytes = setup.compute.burner()?.launch_bytes();
    Ok(Box::new(Retention {
        hold: Duration::from_millis(setup.stress.hold_ms),
        results_address: setup.card.must_allocate(results_bytes)?,
    }))
}

impl GpuTest for Retention {
    fn round(&mut self, bench: &mut Bench<'_>, id: RoundId) -> Result<Round, Ending> {
        let burner = bench.compute.burner_mut()?;
        // The burner runs on the second stream, so that its timers do not mix with the sweeps'.
        let stream = &mut bench.second.card;
        let mut while_holding = Round::default();
        let mut hold = || {
            let found = burner.burn_in_place(stream, self.results_address, self.hold, id.seed)?;
            while_holding.merge(found);
            Ok(())
        };
        let words = bench.memory.arena.all_words();
        let mut round = bench
            .memory
            .round_with_holds(random::plan, words, id, Some(&mut hold))?;

        // The burner's errors count, but its work is not this test's.
        while_holding.tally = Tally {
            flops: 0,
            busy_ns: 0,
            launches: 0,
            checked: 0,
            ..while_holding.tally
        };
        round.merge(while_holding);
        Ok(round)
    }
}
