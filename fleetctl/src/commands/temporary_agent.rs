//! `fleetctl temporary-agent`, which is hidden: the far end of `--ssh` and `--srun`. It runs the
//! caller's job under the caller's account, and ends when its standard input closes.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use fleet_agent::link::Dial;
use fleet_agent::{Config, Lifetime};
use fleet_proto::Timings;
use fleet_rpc::Address;
use tokio_util::sync::CancellationToken;

use crate::cli::Joining;
use crate::client::invitation;
use crate::config::this_node;
use crate::launcher::GREETING;
use crate::shutdown;

/// What `fleetctl temporary-agent` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// This node's name
    #[arg(long)]
    name: Option<String>,
    /// The coordinator's port, on the machine where srun was started
    /// [default: talk to it through standard input and output]
    #[arg(long)]
    port: Option<u16>,
    /// The deadlines of the command that started it, since ssh passes no variables on
    #[arg(long)]
    timings: Option<Timings>,
    #[command(flatten)]
    joining: Joining,
}

/// Serves the command that started it, until that command ends.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    // All that the agent writes goes in here, and is removed at its end.
    let folder =
        fleet_platform::folders::private_temporary().context("cannot make a folder in TMPDIR")?;
    let mut config = this_node::agent_config_from_environment(arguments.name)?;
    config.state_dir = folder.path().into();
    if let Some(timings) = arguments.timings {
        config.timings = timings;
    }
    fleet_agent::KERNEL_CACHE.get_or_init(|| folder.path().join("kernels"));

    let stop = shutdown::on_interrupt()?;
    let dial = match arguments.port {
        Some(port) => dial_under_srun(&config, port, &arguments.joining, &stop)?,
        None => dial_under_ssh(&config, folder.path(), &stop)?,
    };
    fleet_agent::serve(config, dial, Lifetime::OneCommand, stop).await?;
    Ok(ExitCode::SUCCESS)
}

fn dial_under_srun(
    config: &Config,
    port: u16,
    joining: &Joining,
    stop: &CancellationToken,
) -> Result<Dial> {
    shutdown::also_when_stdin_closes(stop)?;
    let host = std::env::var("SLURM_LAUNCH_NODE_IPADDR").context("this is for srun to start")?;
    let is_ipv6 = host.contains(':');
    let address = if is_ipv6 {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    Ok(Dial {
        invitation: invitation::read(joining)?.map(Into::into),
        ..this_node::dial(config, Address::Tls(address).into())
    })
}

/// The agent dials a socket of this process, which leads to ssh's standard input and output.
fn dial_under_ssh(config: &Config, folder: &Path, stop: &CancellationToken) -> Result<Dial> {
    let socket = folder.join("socket");
    let stop = stop.clone();
    let on_close = move || stop.cancel();
    fleet_platform::local_socket::bridge_to_stdio(&socket, GREETING.as_bytes(), on_close)?;
    Ok(this_node::dial(config, Address::Unix(socket).into()))
}
