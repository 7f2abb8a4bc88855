//! Checks the GPU path on a real card, in under eight minutes, on a machine with no Rust.
//!
//! The long load is an ordinary `fleetctl burn-in`, under its guard. Every other step is brief,
//! runs in a child with a deadline, and only on a card that has just passed.

mod answers;
mod kernels;
mod steps;
mod yardsticks;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(version, about = "Checks fleetctl's GPU path on this machine's cards")]
struct Arguments {
    /// The folder for the summary, the report and the driver's answers
    #[arg(long, default_value = "gpu-check-results")]
    out: PathBuf,
    /// The burn-in's time budget, in seconds
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=150))]
    seconds: u64,
    #[command(subcommand)]
    step: Option<Step>,
}

#[derive(Subcommand)]
enum Step {
    #[command(hide = true)]
    Answers,
    #[command(hide = true)]
    Yardsticks { uuid: String },
    #[command(hide = true)]
    Kernels { uuid: String },
}

fn run(arguments: Arguments) -> Result<bool> {
    match arguments.step {
        None => return steps::check(&arguments.out, arguments.seconds),
        Some(Step::Answers) => println!("{:#}", answers::collect()),
        Some(Step::Yardsticks { uuid }) => println!("{:#}", yardsticks::measure(&uuid)?),
        Some(Step::Kernels { uuid }) => kernels::run_each_once(uuid)?,
    }
    Ok(true)
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            eprintln!("gpu-check: {error:#}");
            ExitCode::FAILURE
        }
    }
}
