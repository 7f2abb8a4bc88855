//! `fleetctl schema`, `completions` and `man`.

use std::path::Path;

use anyhow::{Context, Result};

use crate::config::command;
use crate::output::print;

pub fn schema() -> Result<u8> {
    print(&fleet_report::json(&fleet_report::schema())?).map(|()| 0)
}

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "fleetctl", &mut script);
    print(&script).map(|()| 0)
}

pub fn man(folder: &Path) -> Result<u8> {
    let written =
        std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command(), folder));
    written
        .map(|()| 0)
        .with_context(|| format!("cannot write in {}", folder.display()))
}
