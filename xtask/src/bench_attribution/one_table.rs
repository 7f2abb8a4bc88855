//! Writes one bursty table to a file, so that a miss can be looked into.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::seeded::bursty::{Columns, Culprit, History, Scenario, iso_time};

#[derive(clap::Args)]
pub struct Arguments {
    /// The scenario, as the other parts print it
    scenario: Scenario,
    /// Its seed
    seed: u64,
    /// The CSV file to write
    file: PathBuf,
    /// all, no-user, no-gpu, only-start or no-user-or-times
    #[arg(long, default_value_t = Columns::All)]
    columns: Columns,
    /// Put the rows in a random order
    #[arg(long)]
    shuffle: bool,
}

pub fn write(arguments: &Arguments) -> Result<()> {
    let mut history = History::new(arguments.scenario, arguments.seed);
    if arguments.shuffle {
        history.shuffle(arguments.seed);
    }
    std::fs::write(&arguments.file, history.csv(arguments.columns))
        .with_context(|| format!("cannot write {}", arguments.file.display()))?;

    let truth = &history.truth;
    if truth.bad.is_empty() {
        println!("All hardware is sound when the table ends.");
    }
    for culprit in &truth.bad {
        println!("Bad: {}.", describe(culprit));
    }
    for culprit in &truth.repaired {
        println!("Repaired: {}.", describe(culprit));
    }
    if let Some(outage) = &truth.outage {
        println!("Outage: {}.", from_to(outage));
    }
    Ok(())
}

fn describe(culprit: &Culprit) -> String {
    format!(
        "{}, which ended {} runs {}",
        culprit.name(),
        culprit.runs_ended,
        from_to(&culprit.during)
    )
}

fn from_to(period: &Range<u64>) -> String {
    format!(
        "from {} to {}",
        iso_time(period.start),
        iso_time(period.end)
    )
}
