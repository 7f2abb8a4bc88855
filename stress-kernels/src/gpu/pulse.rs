//! Power pulses: the hottest vote is switched on and off, on all of a node's cards in step.
//!
//! Workers never talk to each other. Each reads the period and the phase off the node's monotonic clock, so any that
//! pulse at the same time pulse together. Every launch is a vote, with its own planted error.

use std::time::Duration;

use fleet_proto::Ending;
use rustix::time::{ClockId, clock_gettime};

use super::ballots::Count;
use super::memory::CardMemory;
use super::vote::{MOST_IN_A_BATCH, Vote};
use crate::pattern::derive;
use crate::round::Round;

/// Each has one second in turn, and divides it. The load is on for the first half of a period.
const PERIODS_MS: [u64; 7] = [1, 4, 10, 40, 100, 250, 1000];
pub const ROUND_TIME: Duration = Duration::from_secs(PERIODS_MS.len() as u64);
/// A sweep of memory takes some milliseconds, so it joins a pulse only while this much of that is left.
const SHORTEST_SWEEP: Duration = Duration::from_millis(10);

/// The same for every process of the node.
fn now() -> Duration {
    clock_gettime(ClockId::Monotonic)
        .try_into()
        .unwrap_or_default()
}

fn period_at(time: Duration) -> Duration {
    Duration::from_millis(PERIODS_MS[time.as_secs() as usize % PERIODS_MS.len()])
}

/// How far into its period that time lies.
fn phase_at(time: Duration) -> Duration {
    Duration::from_nanos(u64::from(time.subsec_nanos()) % period_at(time).as_nanos() as u64)
}

fn next_pulse(after: Duration) -> Duration {
    after - phase_at(after) + period_at(after)
}

pub fn round<'a>(
    vote: &Vote,
    memory: &mut CardMemory<'a>,
    sweeper: &mut CardMemory<'a>,
    seed: u64,
) -> Result<Round, Ending> {
    let first_second = now().as_secs() + 1;
    let end = Duration::from_secs(first_second) + ROUND_TIME;
    let may_sweep = || {
        let time = now();
        time < end && phase_at(time) + SHORTEST_SWEEP <= period_at(time) / 2
    };
    memory.alongside(sweeper, seed, may_sweep, |memory| {
        let mut round = Round::default();
        for second in (first_second..).take(PERIODS_MS.len()) {
            let salt = second % PERIODS_MS.len() as u64;
            round.follow_with(one_second(
                vote,
                memory,
                Duration::from_secs(second),
                derive(seed, salt),
            ))?;
        }
        Ok(round)
    })
}

/// A pulse that this card is too late for is left out, so that the next is in step again. One always runs.
fn one_second(
    vote: &Vote,
    memory: &mut CardMemory<'_>,
    start: Duration,
    seed: u64,
) -> Result<Round, Ending> {
    let (steps, launches) = vote.lasting(period_at(start) / 2);
    let (slice, room) = vote.borrow(memory, MOST_IN_A_BATCH, seed)?;
    let launches = launches.clamp(1, room);
    let end = start + Duration::from_secs(1);
    let card = &mut memory.card;
    let mut count = Count::new(vote.test());
    let mut pulse = start;
    while pulse < end {
        let mut batch = vote.open(card, slice.address, room, seed, steps)?;
        if pulse > start {
            pulse = next_pulse(now()).min(end - period_at(start));
        }
        while pulse < end && batch.launches() + launches <= room {
            std::thread::sleep(pulse.saturating_sub(now()));
            vote.launch(card, &mut batch, launches)?;
            card.finish()?;
            pulse = next_pulse(now());
        }
        vote.close(card, batch, None, &mut count)?;
    }
    vote.conclude(count, memory, slice, seed)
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
