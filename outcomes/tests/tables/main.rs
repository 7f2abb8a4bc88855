//! Tables as people and schedulers save them.
#![allow(clippy::unwrap_used)]

mod cells;
mod damage;
mod ids;
mod importing;
mod odd_rows;
mod saving;
mod slurm;
mod times;

use std::sync::LazyLock;

use fleet_logs::Signatures;
use fleet_outcomes::{OutcomeReader, Reading};
use fleet_proto::Outcome;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::outcome_table::FailureSign;

static SIGNATURES: LazyLock<Signatures> = LazyLock::new(|| Signatures::new(Vec::new()).unwrap());

/// Every error message in these tables is about memory.
fn classify(sign: FailureSign) -> RunResult {
    match sign {
        FailureSign::Message(_) => RunResult::OutOfMemory,
        FailureSign::ExitStatus(_) => RunResult::Fail,
    }
}

fn reader() -> OutcomeReader<'static> {
    OutcomeReader::new(&SIGNATURES, &[], classify)
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Outcome>, String> {
    let mut outcomes = reader();
    outcomes
        .read(bytes.as_ref())
        .map_err(|error| format!("{error:#}"))?;
    Ok(outcomes.identified().collect())
}

/// The runs of a table that must be readable, and how it was read.
#[track_caller]
fn read_with_reading(text: &str) -> (Vec<Outcome>, Reading) {
    let mut outcomes = reader();
    let reading = outcomes.read(text.as_bytes()).unwrap();
    (outcomes.identified().collect(), reading)
}

/// A run's cards, or its nodes where it names no card.
fn places(run: &Outcome) -> String {
    let mut places = Vec::new();
    for card in &run.cards {
        let has_device = !card.device.is_empty();
        places.push(if has_device {
            &*card.device
        } else {
            &*card.node
        });
    }
    places.join(" ")
}

/// The value of a factor on a run's first card. It is empty if there is none.
fn factor<'a>(run: &'a Outcome, name: &str) -> &'a str {
    run.cards[0].factors.get(name).map_or("", String::as_str)
}

fn results(runs: &[Outcome]) -> Vec<RunResult> {
    runs.iter().map(Outcome::result).collect()
}
