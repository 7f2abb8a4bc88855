//! What one round of a test found.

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
}

/// A device that is set up for testing.
pub trait Rig {
    fn coverage(&self) -> Coverage;
    /// A round with the same seed and number has the same data.
    fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending>;
}

pub fn unproven(detail: impl Into<String>) -> Ending {
    Ending::new(ending::Kind::ToolFailed, detail)
}

pub fn wrong_everywhere(detail: impl Into<String>) -> Ending {
    Ending::new(ending::Kind::WrongEverywhere, detail)
}
