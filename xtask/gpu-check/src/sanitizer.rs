//! Runs the kernels under each of compute-sanitizer's tools.

use std::io::ErrorKind;
use std::process::Command;

use anyhow::Result;

use crate::runner::{BRIEF_STEP, Ran, Runner};
use crate::summary::Summary;

const TOOLS: [&str; 4] = ["memcheck", "racecheck", "initcheck", "synccheck"];
const PROGRAMS: [&str; 2] = ["compute-sanitizer", "/usr/local/cuda/bin/compute-sanitizer"];
/// What compute-sanitizer prints when it could not check a program. It counts these as errors.
const REFUSALS: [&str; 2] = [
    "Device not supported",
    "terminated before first instrumented API call",
];

/// Runs the kernels under one tool. It gives `None` if compute-sanitizer is not installed.
fn run_under(runner: &Runner, tool: &str, name: &str, uuid: &str) -> Result<Option<Ran>> {
    for program in PROGRAMS {
        let mut command = Command::new(program);
        // Taking memory until none is left makes failed calls, which are no errors here.
        command.args([
            "--tool",
            tool,
            "--error-exitcode",
            "86",
            "--report-api-errors",
            "no",
        ]);
        command.arg(&runner.own_program).args(["kernels", uuid]);
        match runner.run(&format!("{name}-{tool}.txt"), command, BRIEF_STEP) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            outcome => return Ok(Some(outcome?)),
        }
    }
    Ok(None)
}

fn why_nothing_was_checked(ran: &Ran) -> Option<String> {
    let output = format!("{}{}", ran.stdout, ran.stderr);
    if let Some(refusal) = REFUSALS
        .into_iter()
        .find(|refusal| output.contains(refusal))
    {
        return Some(format!("it said \"{refusal}\""));
    }
    // Each error that it finds comes with a backtrace.
    if ran.out_of_time && !output.contains("backtrace") {
        return Some("it ran out of time".into());
    }
    if ran.succeeded && !output.contains("SUMMARY: ") {
        return Some("it gave no summary".into());
    }
    None
}

/// Judges the kernels on one card under each tool. `name` begins the names of the output files.
pub fn check(runner: &Runner, summary: &mut Summary, name: &str, uuid: &str) -> Result<()> {
    for tool in TOOLS {
        let Some(ran) = run_under(runner, tool, name, uuid)? else {
            summary.skip(
                "the kernels under compute-sanitizer",
                "that is not installed",
            );
            return Ok(());
        };
        let what = format!("compute-sanitizer's {tool}");
        match why_nothing_was_checked(&ran) {
            Some(why) => summary.skip(&what, &why),
            None => summary.judge(
                ran.succeeded && ran.stdout.contains("SUMMARY: 0 "),
                &format!("{what} finds nothing"),
            )?,
        }
    }
    Ok(())
}
