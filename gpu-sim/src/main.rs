//! Runs fleetctl, or any program, on a simulated fleet.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use gpu_sim::{Cluster, Fleet, World};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use wait_timeout::ChildExt;

#[derive(Parser)]
#[command(version, about = "A fleet of sound and broken GPUs, on any machine")]
enum Verb {
    /// Start a coordinator and an agent for each node, and run fleetctl against them
    Run {
        fleet: PathBuf,
        /// The arguments of fleetctl
        #[arg(last = true, required = true)]
        arguments: Vec<OsString>,
    },
    /// Run any program as if on one node of the fleet
    Exec {
        fleet: PathBuf,
        node: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    run(Verb::parse()).unwrap_or_else(|error| {
        eprintln!("gpu-sim: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(verb: Verb) -> Result<ExitCode> {
    // Caught from the start, so that the folder and the processes are always cleared away.
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    match verb {
        Verb::Run { fleet, arguments } => {
            let cluster = Cluster::start(World::create(Fleet::read(&fleet)?)?)?;
            pass_on(cluster.fleetctl().args(arguments), signals)
        }
        Verb::Exec {
            fleet,
            node,
            command,
        } => {
            let world = World::create(Fleet::read(&fleet)?)?;
            let (program, arguments) = command.split_first().context("no command")?;
            pass_on(world.command_on(&node, program)?.args(arguments), signals)
        }
    }
}

/// Runs the command, passing signals in and its exit status out.
fn pass_on(command: &mut Command, mut signals: Signals) -> Result<ExitCode> {
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot start {:?}", command.get_program()))?;
    loop {
        for signal in signals.pending().filter_map(Signal::from_named_raw) {
            kill_process(Pid::from_child(&child), signal)?;
        }
        if let Some(status) = child.wait_timeout(Duration::from_millis(50))? {
            return Ok(ExitCode::from(
                status
                    .code()
                    .or(status.signal().map(|signal| 128 + signal))
                    .unwrap_or(1) as u8,
            ));
        }
    }
}
