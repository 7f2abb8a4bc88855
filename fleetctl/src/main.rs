//! The `fleetctl` binary: the client, the coordinator, the agent and the agent's children.
//!
//! Its modules are layers. Each imports only from those listed after it, which
//! `tests/layers.rs` checks.
//!
//! - `commands`: one file for each verb, with its arguments. No verb imports another.
//! - `client`: sessions with a coordinator, the embedded coordinator, and following a run.
//! - `launcher`: temporary agents, started through SSH or Slurm.
//! - `recordings`: what `record` keeps on disk, and how the tasks of one step meet there.
//! - `output`: messages, progress, logs and report files.
//! - `config`: the config file, suites, rules files, and this node's settings.
//! - `cli`: the flags and value parsers that several verbs share.
//! - `exit` and `shutdown`: how the process ends, and what asks it to.

mod cli;
mod client;
mod commands;
mod config;
mod exit;
mod launcher;
mod output;
mod recordings;
mod shutdown;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::FromArgMatches;

use crate::commands::Verb;

/// glibc's allocator keeps what a thread has freed for that thread alone. That costs a
/// coordinator of 10,000 nodes hundreds of MiB.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The runtime's threads for every verb but `coordinator`. The default is one for each core, and
/// a GPU node may have hundreds.
const WORKER_THREADS: usize = 2;

/// How long to wait for the runtime's threads at exit. One that reads stdin never ends.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(100);

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let words: Vec<String> = arguments
        .iter()
        .skip(1)
        .map(|argument| argument.to_string_lossy().into())
        .collect();
    if let Some(status) = fleet_agent::child::run_if_asked(&words) {
        return status;
    }
    if let Some(status) = fleet_platform::tee::stand_by_if_asked(&words) {
        return status;
    }
    let verb = match parse(&arguments) {
        Ok(verb) => verb,
        Err(error) => return refuse(&words, &error),
    };
    run(verb).unwrap_or_else(|error| {
        output::error(&error);
        exit::status_of(&error)
    })
}

/// Parses the command line, with the config file's values as its defaults.
fn parse(arguments: &[OsString]) -> Result<Verb> {
    let command_line = match config::file::apply(commands::command_line(), arguments) {
        // A mistake in the site's file must not keep every user's job from starting.
        Err(error) if arguments.get(1).is_some_and(|verb| verb == "record") => {
            output::error(&error.context("the config file is left out"));
            commands::command_line()
        }
        applied => applied?,
    };
    let matches = command_line.try_get_matches_from(arguments)?;
    Ok(Verb::from_arg_matches(&matches)?)
}

/// Says why the command line did not parse. clap gives `--help` and `--version` as errors too.
fn refuse(words: &[String], error: &anyhow::Error) -> ExitCode {
    match error.downcast_ref::<clap::Error>() {
        Some(clap_error) => {
            clap_error.print().ok();
            if !clap_error.use_stderr() {
                return ExitCode::SUCCESS;
            }
        }
        None => output::error(error),
    }
    commands::wrong_usage_status(words)
}

fn run(verb: Verb) -> Result<ExitCode> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if !matches!(verb, Verb::Coordinator(_)) {
        builder.worker_threads(WORKER_THREADS);
    }
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(verb.run());
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    outcome
}
