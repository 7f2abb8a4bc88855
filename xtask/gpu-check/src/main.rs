//! Checks the GPU path on a real card, in under eight minutes, on a machine with no Rust.
//!
//! The long loads are ordinary runs of `fleetctl burn-in`, under its guard. Every other step is
//! brief, runs in a child with a deadline, and only on a card that has just passed.

mod all_reduce;
mod answers;
mod goals;
mod kernels;
mod runner;
mod sanitizer;
mod steps;
mod summary;
mod wheels;
mod yardsticks;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(version, about = "Checks fleetctl's GPU path on this machine's cards")]
struct Arguments {
    /// The folder for the summary, and for an archive of the reports and the driver's answers
    #[arg(long, default_value = "gpu-check-results")]
    out: PathBuf,
    /// The burn-in's time budget, in seconds. The `special` test then runs alone for up to three
    /// times as long
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=150))]
    seconds: u64,
    /// The burn-in's suite. `acceptance` adds power pulses, so use it only on a machine that is
    /// yours to strain
    #[arg(long, default_value = "standard")]
    suite: String,
    #[command(subcommand)]
    step: Option<Step>,
}

/// The steps that the check runs in children of its own.
#[derive(Subcommand)]
enum Step {
    #[command(hide = true)]
    Answers,
    #[command(hide = true)]
    Watch,
    #[command(hide = true)]
    Yardsticks { uuid: String },
    #[command(hide = true)]
    Kernels { uuid: String },
    #[command(hide = true)]
    AllReduce { uuid: String },
    #[command(hide = true)]
    Rank {
        uuid: String,
        rank: u32,
        folder: PathBuf,
    },
}

/// Returns whether the check, or the step, passed.
fn run(arguments: Arguments) -> Result<bool> {
    match arguments.step {
        None => return steps::check(&arguments.out, &arguments.suite, arguments.seconds),
        Some(Step::Answers) => println!("{:#}", answers::collect()),
        Some(Step::Watch) => answers::watch(runner::TOTAL)?,
        Some(Step::Yardsticks { uuid }) => println!("{:#}", yardsticks::measure(&uuid)?),
        Some(Step::Kernels { uuid }) => kernels::run_each_once(uuid)?,
        Some(Step::AllReduce { uuid }) => println!("{:#}", all_reduce::run_ranks(&uuid)?),
        Some(Step::Rank { uuid, rank, folder }) => all_reduce::run_rank(uuid, rank, &folder)?,
    }
    Ok(true)
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("gpu-check: {error:#}");
            ExitCode::FAILURE
        }
    }
}
