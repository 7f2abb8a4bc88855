//! The far end of `--ssh` and `--srun`. It runs the caller's job as the caller, and ends with its standard input.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result};
use fleet_agent::link::Dial;
use fleet_agent::{Config, Lifetime};
use fleet_rpc::Address;
use tokio_util::sync::CancellationToken;

use crate::access;
use crate::cli::TemporaryAgent;
use crate::services::{dial, stop_signal, this_machine_as};

/// What follows it on standard output is gRPC.
pub const GREETING: &str = "fleetctl tunnel 1\n";

/// Plain reads and writes. `io::copy` may splice, which holds a pipe's lock while it waits.
fn pour(mut from: impl io::Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            read => to.write_all(&buffer[..read?])?,
        }
    }
}

/// Joins the one connection to that socket with standard input and output. The end of either is the agent's.
fn bridge(socket: &Path, stop: CancellationToken) -> Result<()> {
    let listener = UnixListener::bind(socket)?;
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    stdout.write_all(GREETING.as_bytes())?;
    let carry = move || -> io::Result<()> {
        let _until_the_end = stop.clone().drop_guard();
        let stream = listener.accept()?.0;
        let inward = stream.try_clone()?;
        std::thread::Builder::new().spawn(move || (pour(io::stdin(), inward), stop.cancel()))?;
        pour(stream, stdout)
    };
    Ok(std::thread::Builder::new().spawn(carry).map(drop)?)
}

pub async fn run(
    TemporaryAgent {
        name,
        port,
        timings,
        joining,
    }: TemporaryAgent,
) -> Result<u8> {
    let folder = crate::data_dir::private_folder()?;
    let mut config = Config {
        state_dir: folder.path().into(),
        ..this_machine_as(name)?
    };
    if let Some(timings) = timings {
        config.timings = timings;
    }
    let stopped = stop_signal(port.is_some())?;
    fleet_agent::KERNEL_CACHE.get_or_init(|| folder.path().join("kernels"));
    let dial = match port {
        Some(port) => {
            let host =
                std::env::var("SLURM_LAUNCH_NODE_IPADDR").context("this is for srun to start")?;
            let address = if host.contains(':') {
                format!("[{host}]:{port}")
            } else {
                format!("{host}:{port}")
            };
            Dial {
                invitation: access::invitation(&joining)?,
                ..dial(&config, Address::Tls(address).into())
            }
        }
        None => {
            let socket = folder.path().join("socket");
            bridge(&socket, stopped.clone())?;
            dial(&config, Address::Unix(socket).into())
        }
    };
    fleet_agent::run(config, dial, Lifetime::OneCommand, stopped)
        .await
        .map(|()| 0)
        .map_err(anyhow::Error::msg)
}
