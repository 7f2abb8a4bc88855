//! `fleetctl coordinator` and `fleetctl agent`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use fleet_agent::Jobs;
use fleet_coordinator::{Coordinator, Listener, Mode};
use fleet_proto::{Address, ids};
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

/// A service may have no home.
fn state_dir(given: Option<std::path::PathBuf>, node: &str) -> std::path::PathBuf {
    given
        .or_else(|| data_dir::default_path(&format!("agent/{node}")).ok())
        .unwrap_or("/var/lib/fleetctl/agent".into())
}

/// For a command that needs no standing agent. It runs the caller's job as the caller.
pub fn this_machine() -> Result<fleet_agent::Config> {
    let path = |variable, default: &str| std::env::var_os(variable).unwrap_or(default.into()).into();
    let node = node_name(None)?;
    Ok(fleet_agent::Config {
        state_dir: state_dir(std::env::var_os(cli::STATE_VARIABLE).map(Into::into), &node),
        node,
        labels: Default::default(),
        sysfs: path(cli::SYSFS_VARIABLE, cli::DEFAULT_SYSFS),
        kernel_log: path(cli::KERNEL_LOG_VARIABLE, cli::DEFAULT_KERNEL_LOG),
        jobs: Jobs::AsItself,
    })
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
    let cli::Agent {
        coordinator,
        name,
        labels,
        sysfs,
        kernel_log,
        allow_jobs,
        job_user,
        state_dir: given,
        until_stdin_closes,
    } = arguments;
    ensure!(
        !allow_jobs || matches!(coordinator, Address::Unix(_)),
        "--allow-jobs needs a coordinator on a Unix socket: over TCP, with no TLS, anyone could send commands. SSH can forward such a socket"
    );
    ensure!(labels.len() <= ids::MAX_LABELS, "a node has at most {} labels", ids::MAX_LABELS);
    let node = node_name(name)?;
    let config = fleet_agent::Config {
        state_dir: state_dir(given, &node),
        node,
        labels: labels.into_iter().collect(),
        sysfs,
        kernel_log,
        jobs: if allow_jobs {
            Jobs::allowed(job_user.as_deref()).map_err(anyhow::Error::msg)?
        } else {
            Jobs::Refused
        },
    };
    fleet_agent::run(config, coordinator, fleet_agent::Lifetime::Standing, stop_signal(until_stdin_closes)?)
        .await;
    Ok(0)
}
