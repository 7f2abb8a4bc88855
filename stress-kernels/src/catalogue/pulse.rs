//! The `pulse` test: the burner is switched on and off, on all of a node's cards in step, which
//! finds a power supply that fails on a sudden load.
//!
//! Workers never talk to each other. Each reads the period and the phase from the node's monotonic
//! clock, so any that pulse at the same time pulse together. Every launch is a vote, with its own
//! planted error.

use std::time::Duration;

use fleet_platform::monotonic;
use fleet_proto::Ending;

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Bench, CardMemory, GpuTest, MOST_IN_A_BATCH, Needs, Vote, VoteCount};
use crate::pattern::derive;
use crate::round::{Round, RoundId};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "[Switches the load on and off](#pulses) for 7 s. It runs only in `soak`, in \
              `acceptance`, and where you ask for it",
    turn: Turn::Last {
        round_time: ROUND_TIME,
    },
    on_gpu: OnGpu::Custom {
        needs: |_| Needs::burner(),
        prepare: |_| Ok(Box::new(Pulses)),
    },
    on_host: None,
};

/// Each period is used for one second, which it must divide. The load is on for its first half.
const PERIODS_MS: [u64; 7] = [1, 4, 10, 40, 100, 250, 1000];
const ROUND_TIME: Duration = Duration::from_secs(PERIODS_MS.len() as u64);
/// A sweep of memory takes some milliseconds, so one starts only while this much of a pulse is
/// left.
const SHORTEST_SWEEP: Duration = Duration::from_millis(10);

fn period_at(time: Duration) -> Duration {
    Duration::from_millis(PERIODS_MS[time.as_secs() as usize % PERIODS_MS.len()])
}

/// How far into its period that time lies.
fn phase_at(time: Duration) -> Duration {
    Duration::from_nanos(u64::from(time.subsec_nanos()) % period_at(time).as_nanos() as u64)
}

/// When the next pulse starts.
fn next_pulse(after: Duration) -> Duration {
    after - phase_at(after) + period_at(after)
}

struct Pulses;

impl GpuTest for Pulses {
    fn round(&mut self, bench: &mut Bench<'_>, id: RoundId) -> Result<Round, Ending> {
        let burner = bench.compute.burner()?;
        let first_second = monotonic().as_secs() + 1;
        let end = Duration::from_secs(first_second) + ROUND_TIME;
        let may_sweep = || {
            let time = monotonic();
            time < end && phase_at(time) + SHORTEST_SWEEP <= period_at(time) / 2
        };
        let pulse = |memory: &mut CardMemory<'_>| {
            let mut round = Round::default();
            for second in (first_second..).take(PERIODS_MS.len()) {
                // A period gets the same data whichever second the round began in.
                let seed = derive(id.seed, second % PERIODS_MS.len() as u64);
                let start = Duration::from_secs(second);
                round.follow_with(one_second(burner, memory, start, seed))?;
            }
            Ok(round)
        };
        bench
            .memory
            .alongside(&mut bench.second, id.seed, may_sweep, pulse)
    }
}

/// Pulses for the second that begins at `start`.
///
/// A pulse that this card is too late for is left out, so that the next is in step again. At least
/// one always runs.
fn one_second(
    burner: &Vote,
    memory: &mut CardMemory<'_>,
    start: Duration,
    seed: u64,
) -> Result<Round, Ending> {
    let length = burner.lasting(period_at(start) / 2);
    let room = burner.borrow(memory, MOST_IN_A_BATCH, seed)?;
    let launches_per_pulse = length.launches.clamp(1, room.launches);
    let end = start + Duration::from_secs(1);
    let last_pulse = end - period_at(start);

    let card = &mut memory.card;
    let mut count = VoteCount::new(burner.test());
    let mut pulse = start;
    while pulse < end {
        let mut batch = burner.open(card, room.span.address, room.launches, seed, length.steps)?;
        // Counting the last batch took time.
        if pulse > start {
            pulse = next_pulse(monotonic()).min(last_pulse);
        }
        while pulse < end && batch.launches() + launches_per_pulse <= room.launches {
            std::thread::sleep(pulse.saturating_sub(monotonic()));
            burner.launch(card, &mut batch, launches_per_pulse)?;
            card.finish()?;
            pulse = next_pulse(monotonic());
        }
        burner.close(card, batch, None, &mut count)?;
    }
    burner.conclude(count, memory, room.span, seed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_that_ask_at_different_times_of_one_period_get_the_same_pulse() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let time = Duration::from_nanos(random.u64(..1 << 50));
            let pulse = next_pulse(time);
            assert!(pulse > time && pulse - time <= period_at(time) && phase_at(pulse).is_zero());
            assert_eq!(
                next_pulse(time + (pulse - time).mul_f64(random.f64() * 0.99)),
                pulse
            );
        }
    }

    #[test]
    fn any_round_has_every_period() {
        let mut periods: Vec<_> = (1234..)
            .take(7)
            .map(|second| period_at(Duration::from_secs(second)))
            .collect();
        periods.sort();
        assert_eq!(periods, PERIODS_MS.map(Duration::from_millis));
    }
}
