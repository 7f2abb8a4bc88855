//! The suites that ship.

use std::time::Duration;

use clap::ValueEnum;
use fleet_proto::{Test, TestPlan};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// Every test, in about a minute
    Quick,
    /// 15 minutes, with at least six rounds of the march
    Standard,
    /// 4 hours, for faults that are rare or need a long heat
    Soak,
}

impl Suite {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Standard => "standard",
            Self::Soak => "soak",
        }
    }

    pub fn budget(self) -> Duration {
        match self {
            Self::Quick => Duration::from_mins(1),
            Self::Standard => Duration::from_mins(15),
            Self::Soak => Duration::from_hours(4),
        }
    }

    /// All its tests, or `only` those if any are named.
    pub fn tests(self, only: &[Test]) -> Vec<TestPlan> {
        // Two cells in one launch are met in any order, and six rounds make up for that.
        let min_rounds = |test| if test == Test::March && self != Self::Quick { 6 } else { 1 };
        let chosen = Test::ALL.into_iter().filter(|test| only.is_empty() || only.contains(test));
        chosen
            .map(|test| TestPlan { test: test.into(), min_rounds: min_rounds(test), first_round: 0 })
            .collect()
    }
}
