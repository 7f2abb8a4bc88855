//! What a user's job inherits from the command that starts it: a directory and an environment.

use anyhow::{Context, Result};
use fleet_platform::os_text;
use fleet_proto::Job;

/// The job that runs `command` in the current directory.
pub fn in_current_dir(command: &[String]) -> Result<Job> {
    let directory = std::env::current_dir().context("cannot find the current directory")?;
    Ok(Job {
        command: command.into(),
        directory: directory.to_string_lossy().into(),
    })
}

/// This process's variables, each as `NAME=VALUE`, but for fleetctl's own settings.
pub fn environment() -> Vec<Vec<u8>> {
    let mut variables = Vec::new();
    for (name, value) in std::env::vars_os() {
        let name = os_text::to_bytes(&name);
        if !name.starts_with(b"FLEETCTL_") {
            variables.push([name, b"=".into(), os_text::to_bytes(&value)].concat());
        }
    }
    variables
}
