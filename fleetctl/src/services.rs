//! `fleetctl coordinator` and `fleetctl agent`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use fleet_coordinator::{Coordinator, Listener, Mode};
use fleet_proto::ids;
use tokio_util::sync::CancellationToken;

use crate::cli;
use crate::data_dir::{self, DataDir, Holder};
use crate::follow::Interrupts;

fn log_to_stderr() {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

/// Cancelled by Ctrl-C and SIGTERM, and if asked by the end of standard input.
pub fn stop_signal(on_end_of_stdin: bool) -> Result<CancellationToken> {
    let (token, mut interrupts) = (CancellationToken::new(), Interrupts::catch()?);
    let (on_signal, on_end) = (token.clone(), token.clone());
    tokio::spawn(async move {
        interrupts.next().await;
        on_signal.cancel();
    });
    if on_end_of_stdin {
        std::thread::Builder::new().spawn(move || {
            std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).ok();
            on_end.cancel();
        })?;
    }
    Ok(token)
}

/// The short host name is what Slurm calls a node by default.
pub fn node_name(given: Option<String>) -> Result<String> {
    let host_name =
        || rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap_or("").to_owned();
    let name = given.or_else(|| std::env::var(cli::NODE_VARIABLE).ok()).unwrap_or_else(host_name);
    ids::check_node_name(&name)
        .map_err(|why| anyhow!("{why}. Set the name with {}, or an agent's --name", cli::NODE_VARIABLE))?;
    Ok(name)
}

pub async fn coordinator(arguments: cli::Coordinator) -> Result<u8> {
    log_to_stderr();
    let stopped = stop_signal(arguments.until_stdin_closes)?;
    let listener = Listener::bind(&arguments.listen, arguments.insecure).await?;
    let path = arguments.data_dir.map_or_else(|| data_dir::default_path("coordinator"), Ok)?;
    let Ok(data_dir) = DataDir::take(&path)? else {
        bail!("another fleetctl is using {}: stop it, or pass another --data-dir", path.display())
    };
    let coordinator =
        Coordinator::open(&path, Mode::Standing).await.with_context(|| format!("in {}", path.display()))?;
    data_dir.announce(&Holder::Standing(listener.address.clone()))?;
    tracing::info!("listening on {}, with the store in {}", listener.address, path.display());
    coordinator.serve(listener, stopped).await?;
    Ok(0)
}

pub async fn agent(arguments: cli::Agent) -> Result<u8> {
    log_to_stderr();
    let cli::Agent { coordinator, name, labels, sysfs, kernel_log, until_stdin_closes } = arguments;
    ensure!(labels.len() <= ids::MAX_LABELS, "a node has at most {} labels", ids::MAX_LABELS);
    let config = fleet_agent::Config {
        node: node_name(name)?,
        labels: labels.into_iter().collect(),
        sysfs,
        kernel_log,
    };
    fleet_agent::run(config, coordinator, fleet_agent::Lifetime::Standing, stop_signal(until_stdin_closes)?)
        .await;
    Ok(0)
}
