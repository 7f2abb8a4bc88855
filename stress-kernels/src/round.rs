//! One round of a test: what identifies it, what it found, and the device that it runs on.

use std::time::{Duration, Instant};

use fleet_proto::{Coverage, Ending, Miscompare, Tally, Test, ending};

/// A round describes at most this many wrong values. The rest are only counted.
pub(crate) const MAX_SAMPLES: usize = 32;

/// Which round of a test to run. The same id always gives the same data, so a retest can replay it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundId {
    /// The seed of its data, which is different for each test and each round.
    pub seed: u64,
    /// How many rounds of the test came before it.
    pub number: u64,
}

impl RoundId {
    /// Round 0, with this seed.
    pub fn first(seed: u64) -> Self {
        Self { seed, number: 0 }
    }
}

/// What one round of a test found.
#[derive(Debug, Default)]
pub(crate) struct Round {
    /// The counts of its work and of its errors.
    pub tally: Tally,
    /// The first of its wrong values.
    pub samples: Vec<Miscompare>,
}

impl Round {
    /// Records a wrong value.
    pub fn wrong(&mut self, sample: Miscompare) {
        self.tally.wrong += 1;
        if self.samples.len() < MAX_SAMPLES {
            self.samples.push(sample);
        }
    }

    /// Records that an error was planted, and whether the test's check caught it.
    pub fn planted(&mut self, caught: bool) {
        self.tally.planted += 1;
        self.tally.planted_caught += u64::from(caught);
    }

    /// Adds what another part of the round found.
    pub fn merge(&mut self, other: Self) {
        self.tally.add(&other.tally);
        self.samples.extend(other.samples);
        self.samples.truncate(MAX_SAMPLES);
    }

    /// Adds what a further step found, or passes its failure on.
    ///
    /// Once a value has been wrong, a failure of fleetctl's own is dropped. It would have the task
    /// run again, and the device might then pass.
    pub fn follow_with(&mut self, step: Result<Self, Ending>) -> Result<(), Ending> {
        match step {
            Ok(found) => self.merge(found),
            Err(failure) if failure.kind() == ending::Kind::ToolFailed && self.tally.wrong > 0 => {}
            Err(failure) => return Err(failure),
        }
        Ok(())
    }
}

/// A device that is set up for testing: a card, a pair of cards, or a host.
pub(crate) trait Rig {
    /// How much of the device the tests reach.
    fn coverage(&self) -> Coverage;

    /// Runs one round of a test.
    fn round(&mut self, test: Test, id: RoundId) -> Result<Round, Ending>;

    /// Why the node's software cannot run the test, if it cannot. A round that finds this out
    /// counts for nothing.
    fn why_skipped(&self, _test: Test) -> Option<&str> {
        None
    }

    /// The name of the load that the heater ran last.
    fn heater(&self) -> &str {
        ""
    }
}

/// Runs `aside` on another thread while `here` runs on this one, and returns both results.
pub(crate) fn beside<A: Send, B>(
    aside: impl FnOnce() -> A + Send,
    here: impl FnOnce() -> B,
) -> Result<(A, B), Ending> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .spawn_scoped(scope, aside)
            .map_err(|error| tool_failure(format!("cannot start a thread: {error}")))?;
        let from_here = here();
        let from_aside = thread
            .join()
            .map_err(|_| tool_failure("a test thread failed"))?;
        Ok((from_aside, from_here))
    })
}

/// Runs `work`, and returns its result with the time that it took by the wall clock.
pub(crate) fn clocked<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    let result = work();
    (result, began.elapsed())
}

/// A failure of fleetctl's own, which says nothing about the device.
pub(crate) fn tool_failure(detail: impl Into<String>) -> Ending {
    Ending::new(ending::Kind::ToolFailed, detail)
}

/// How a task ends when it has a test that this agent cannot run on its device.
pub(crate) fn unknown_test() -> Ending {
    tool_failure("this agent does not know one of the tests; upgrade it")
}

/// How a task ends when every SM or core gives the same wrong answer, which points to software.
pub(crate) fn wrong_everywhere(detail: impl Into<String>) -> Ending {
    Ending::new(ending::Kind::WrongEverywhere, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_failure_hides_no_wrong_value_and_a_crash_is_never_hidden() {
        let mut round = Round::default();
        assert!(round.follow_with(Err(tool_failure(""))).is_err());
        round.wrong(Miscompare::default());
        assert!(round.follow_with(Err(tool_failure(""))).is_ok() && round.samples.len() == 1);
        assert!(
            round
                .follow_with(Err(Ending::new(ending::Kind::Crashed, "")))
                .is_err()
        );
    }
}
