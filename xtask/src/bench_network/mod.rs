//! Measures the test of the network.

mod fleet;
mod planner;
mod tcp;
mod wire;

use anyhow::{Result, ensure};

/// What can be run alone.
#[derive(clap::Subcommand)]
pub enum Part {
    /// The speed of checked TCP beside iperf3, which must be installed
    Tcp,
    /// Faults found and sound ports blamed, on model fleets
    Planner {
        /// The seed of the first fleet
        #[arg(long, default_value_t = 0)]
        first_seed: u64,
    },
}

/// Runs one part or all of them, and then fails if any measurement missed its bound.
pub fn run(part: Option<Part>) -> Result<()> {
    let parts = match part {
        Some(part) => vec![part],
        None => vec![Part::Tcp, Part::Planner { first_seed: 0 }],
    };
    let misses: Vec<_> = parts
        .iter()
        .filter_map(|part| part.run().err())
        .map(|miss| format!("{miss:#}"))
        .collect();
    ensure!(misses.is_empty(), "{}", misses.join("\n"));
    Ok(())
}

impl Part {
    fn run(&self) -> Result<()> {
        match self {
            Self::Tcp => tcp::run(),
            Self::Planner { first_seed } => planner::run(*first_seed),
        }
    }
}
