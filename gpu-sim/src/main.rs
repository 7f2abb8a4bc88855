//! Runs fleetctl, or any program, on a simulated fleet.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use gpu_sim::{Cluster, Fleet, World};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use wait_timeout::ChildExt;

/// A signal is passed on within this long.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Parser)]
#[command(version, about = "A fleet of sound and broken GPUs, on any machine")]
enum Verb {
    /// Start a coordinator and an agent for each node, and run fleetctl against them
    Run {
        /// The fleet file
        fleet: PathBuf,
        /// The arguments of fleetctl
        #[arg(last = true, required = true)]
        arguments: Vec<OsString>,
    },
    /// Run any program as if on one node of the fleet
    Exec {
        /// The fleet file
        fleet: PathBuf,
        /// The name of the node
        node: String,
        /// The program and its arguments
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
            let mut command = world.command_on(&node, program)?;
            // A scheduler's choice of cards holds, as it would on a real node.
            if let Some(list) = std::env::var_os(VISIBLE_DEVICES) {
                command.env(VISIBLE_DEVICES, list);
            }
            pass_on(command.args(arguments), signals)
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
        if let Some(status) = child.wait_timeout(POLL_INTERVAL)? {
            return Ok(exit_code(status));
        }
    }
}

/// The exit status that a shell would give for a command that ended so.
fn exit_code(status: ExitStatus) -> ExitCode {
    const KILLED_BY_SIGNAL: i32 = 128;
    let code = match (status.code(), status.signal()) {
        (Some(code), _) => code,
        (None, Some(signal)) => KILLED_BY_SIGNAL + signal,
        (None, None) => 1,
    };
    ExitCode::from(code as u8)
}
