//! `fleetctl man`: writes a man page for each verb.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;

/// What `fleetctl man` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to write them in. It is made if it is missing
    folder: PathBuf,
}

/// Writes the pages that describe `command_line`.
pub fn run(Arguments { folder }: Arguments, command_line: Command) -> Result<ExitCode> {
    let cannot_write = || format!("cannot write in {}", folder.display());
    std::fs::create_dir_all(&folder).with_context(cannot_write)?;
    clap_mangen::generate_to(command_line, &folder).with_context(cannot_write)?;
    Ok(ExitCode::SUCCESS)
}
