//! What one round of a test found.

use std::time::{Duration, Instant};

use fleet_proto::{Coverage, Ending, Miscompare, Tally, Test, ending};

pub const MAX_SAMPLES: usize = 32;

#[derive(Debug, Default)]
pub struct Round {
    pub tally: Tally,
    pub samples: Vec<Miscompare>,
}

impl Round {
    pub fn wrong(&mut self, sample: Miscompare) {
        self.tally.wrong += 1;
        if self.samples.len() < MAX_SAMPLES {
            self.samples.push(sample);
        }
    }

    pub fn planted(&mut self, caught: bool) {
        self.tally.planted += 1;
        self.tally.planted_caught += u64::from(caught);
    }

    pub fn merge(&mut self, other: Self) {
        self.tally.add(&other.tally);
        self.samples.extend(other.samples);
        self.samples.truncate(MAX_SAMPLES);
    }

    /// Merges a further step. Once something is wrong, a failure of our own in that step must not hide it: the task
    /// would be tried again, and might pass.
    pub fn follow_with(&mut self, step: Result<Self, Ending>) -> Result<(), Ending> {
        match step {
            Err(ending) if ending.kind() == ending::Kind::ToolFailed && self.tally.wrong > 0 => {
                Ok(())
            }
            step => step.map(|round| self.merge(round)),
        }
    }
}

/// A device that is set up for testing.
pub trait Rig {
    fn coverage(&self) -> Coverage;
    /// A round with the same seed and number has the same data.
    fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending>;
    /// Why this node's software cannot run the test. A round may find that out, and then counts for nothing.
    fn why_skipped(&self, _test: Test) -> Option<&str> {
        None
    }
    /// The load of the last round of heating.
    fn heater(&self) -> &str {
        ""
    }
}

/// Runs `aside` on another thread while `here` runs on this one.
pub fn beside<A: Send, B>(
    aside: impl FnOnce() -> A + Send,
    here: impl FnOnce() -> B,
) -> Result<(A, B), Ending> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, aside);
        let thread = thread.map_err(|error| unproven(format!("cannot start a thread: {error}")))?;
        let from_here = here();
        let from_aside = thread
            .join()
            .map_err(|_| unproven("a test thread failed"))?;
        Ok((from_aside, from_here))
    })
}

/// With the time that it took, by the wall clock.
pub fn clocked<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

pub fn unproven(detail: impl Into<String>) -> Ending {
    Ending::new(ending::Kind::ToolFailed, detail)
}

pub fn wrong_everywhere(detail: impl Into<String>) -> Ending {
    Ending::new(ending::Kind::WrongEverywhere, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_failure_hides_no_wrong_value_and_a_crash_is_never_hidden() {
        let mut round = Round::default();
        assert!(round.follow_with(Err(unproven(""))).is_err());
        round.wrong(Miscompare::default());
        assert!(round.follow_with(Err(unproven(""))).is_ok() && round.samples.len() == 1);
        assert!(
            round
                .follow_with(Err(Ending::new(ending::Kind::Crashed, "")))
                .is_err()
        );
    }
}
