//! `fleetctl completions`: prints a shell's completion script.

use std::process::ExitCode;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

use crate::output;

/// What `fleetctl completions` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The shell that the script is for
    shell: Shell,
}

/// Prints the script that completes `command_line`.
pub fn run(Arguments { shell }: Arguments, mut command_line: Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command_line, "fleetctl", &mut script);
    output::print(script)?;
    Ok(ExitCode::SUCCESS)
}
