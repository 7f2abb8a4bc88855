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
/// Slurm's commands exit with 1 whatever went wrong. Only these phrases, from its table of errors,
/// tell a controller that is restarting, failing over or overloaded from one that refuses.
const TRANSIENT_COMPLAINTS: [&str; 7] = [
    "Unable to contact slurm controller",
    "Socket timed out",
    "Zero Bytes were transmitted",
    "Communication connection failure",
    "standby mode",
    "Rate limit exceeded",
    "Resource temporarily unavailable",
];

/// Runs a command from `PATH`, and returns what it printed.
pub fn command(program: &str, arguments: &[&str]) -> Result<String, Error> {
    run(program, arguments).map_err(|error| {
        let program = program.into();
        let problem = error.to_string();
        if error.kind() == io::ErrorKind::TimedOut {
            Error::Unavailable { program, problem }
        } else {
            Error::Command { program, problem }
        }
    })
}

/// An error of the kind `TimedOut` means that the controller gave no answer.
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
    let is_said = |phrase: &&str| complaint.contains(phrase);
    let kind = if TRANSIENT_COMPLAINTS.iter().any(is_said) {
        io::ErrorKind::TimedOut
    } else {
        io::ErrorKind::Other
    };
    let complaint = shorten(complaint.trim(), LONGEST_COMPLAINT);
    Err(io::Error::new(kind, complaint))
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
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "it did not answer in time",
            ));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_that_is_away_is_told_from_one_that_refuses() {
        let is_transient = |complaint| {
            let failure = command("sh", &["-c", "echo \"$0\" >&2; exit 1", complaint]);
            failure.unwrap_err().is_transient()
        };
        assert!(is_transient(
            "slurm_load_partitions: Unable to contact slurm controller (connect failure)"
        ));
        assert!(!is_transient("slurm_update error: Invalid user id"));
        assert!(!command("/no/sinfo", &[]).unwrap_err().is_transient());
    }
}
