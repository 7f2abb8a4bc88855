//! Runs one of Slurm's commands, with a deadline.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use fleet_proto::text::shorten;

use crate::{DEADLINE, Error};

/// A user's own settings in variables that start so would narrow or reshape the lists.
const SETTINGS_PREFIXES: [&str; 2] = ["SINFO_", "SQUEUE_"];
const POLL: Duration = Duration::from_millis(10);
/// How many characters of a command's complaint are passed on.
const LONGEST_COMPLAINT: usize = 300;

/// Runs a command from `PATH`, and returns what it printed.
pub fn command(program: &str, arguments: &[&str]) -> Result<String, Error> {
    run(program, arguments).map_err(|error| Error::Command {
        program: program.into(),
        problem: error.to_string(),
    })
}

fn run(program: &str, arguments: &[&str]) -> io::Result<String> {
    // Files, since a pipe that no one reads would fill up and stall the command.
    let stdout = tempfile::tempfile()?;
    let stderr = tempfile::tempfile()?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        // Unix seconds are the same in every time zone.
        .env("SLURM_TIME_FORMAT", "%s")
        .stdin(Stdio::null())
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?);
    for (name, _) in std::env::vars_os() {
        let is_setting = |prefix: &&str| name.to_string_lossy().starts_with(prefix);
        if SETTINGS_PREFIXES.iter().any(is_setting) {
            command.env_remove(name);
        }
    }

    if wait(command.spawn()?)?.success() {
        return text_of(stdout);
    }
    let complaint = text_of(stderr)?;
    Err(io::Error::other(shorten(
        complaint.trim(),
        LONGEST_COMPLAINT,
    )))
}

/// It polls, since Slurm starts its scripts, and so `fleetctl epilog`, with SIGCHLD blocked.
fn wait(mut child: Child) -> io::Result<ExitStatus> {
    let began = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if began.elapsed() >= DEADLINE {
            child.kill()?;
            child.wait()?;
            return Err(io::Error::other("it did not answer in time"));
        }
        std::thread::sleep(POLL);
    }
}

fn text_of(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
