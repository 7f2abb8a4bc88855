//! Measures the engine behind `analyze` and `reproduce`: its false alarms, its power and its speed.

mod bursty_power;
mod bursty_sound;
mod engine;
mod experiments;
mod independent;
mod large_tables;
mod one_table;
mod real_traffic;
// The engine's own tests use the same fleets.
#[path = "../../../diagnosis/tests/attribution/seeded/mod.rs"]
mod seeded;
mod speed;
mod sweep;
mod three_strikes;
mod verdict;
mod wide;

use anyhow::{Result, ensure};
use fleet_logs::Signatures;

/// Of this many sound fleets, ...
const SOUND_FLEETS: u64 = 1000;
/// ... hardware may be blamed in at most this many.
const MOST_FALSE_ALARMS: usize = 5;
/// How many fleets are tried for each planted cause and each size of table.
const FLEETS_A_CAUSE: u64 = 100;
/// The chance that a card fails an independent run for no reason.
const BACKGROUND_RATE: f64 = 0.02;

/// What can be run alone.
#[derive(clap::Subcommand)]
pub enum Part {
    /// False alarms and power of `analyze`, where runs are independent
    Independent,
    /// False alarms of `reproduce`, and the trials that it needs
    Experiments,
    /// The same for `reproduce --trial-nodes` and `--slow`
    Wide,
    /// False alarms and outages on bursty fleets with sound hardware
    Bursty {
        /// The seed of the first fleet. `analyze` was tuned on those from 0 to 999
        #[arg(long, default_value_t = 0)]
        first_seed: u32,
    },
    /// What is found on bursty fleets with bad hardware
    Faults,
    /// What is found of a bad node planted in ../shared/outcomes-real
    Real,
    /// CPU time on large tables
    Speed,
    /// Growth of CPU time on tables of awkward shapes
    Shapes,
    /// Measure nothing, but write one bursty table to a file and print its truth
    Table(one_table::Arguments),
}

/// Runs one part or all of them, and then fails if any measurement missed its bound.
pub fn run(part: Option<Part>) -> Result<()> {
    let times_nothing = matches!(part, Some(Part::Table(_)));
    if cfg!(debug_assertions) && !times_nothing {
        return crate::again_in_release();
    }
    let parts = match part {
        Some(part) => vec![part],
        None => vec![
            Part::Independent,
            Part::Experiments,
            Part::Wide,
            Part::Bursty { first_seed: 0 },
            Part::Faults,
            Part::Real,
            Part::Speed,
            Part::Shapes,
        ],
    };
    let signatures = Signatures::new(Vec::new())?;
    let misses: Vec<_> = parts
        .iter()
        .flat_map(|part| part.run(&signatures))
        .filter_map(Result::err)
        .map(|miss| format!("{miss:#}"))
        .collect();
    ensure!(misses.is_empty(), "{}", misses.join("\n"));
    Ok(())
}

impl Part {
    /// Gives the result of each of its measurements.
    fn run(&self, signatures: &Signatures) -> Vec<Result<()>> {
        match self {
            Self::Independent => vec![
                independent::false_alarms(signatures),
                independent::power(signatures),
            ],
            Self::Experiments => vec![experiments::false_alarms(), experiments::trials_needed()],
            Self::Wide => vec![wide::false_alarms(), wide::trials_needed()],
            Self::Bursty { first_seed } => vec![bursty_sound::run(signatures, *first_seed)],
            Self::Faults => vec![bursty_power::run(signatures)],
            Self::Real => vec![real_traffic::run(signatures)],
            Self::Speed => vec![
                speed::many_bad_cards(signatures),
                speed::many_buggy_jobs(signatures, large_tables::Layout::BuggyJobs),
                speed::many_buggy_jobs(signatures, large_tables::Layout::BuggyJobsAlone),
            ],
            Self::Shapes => large_tables::Layout::AWKWARD
                .map(|layout| speed::growth(signatures, layout))
                .into(),
            Self::Table(arguments) => vec![one_table::write(arguments)],
        }
    }
}
