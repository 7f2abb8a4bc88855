//! `fleetctl agent`, and what it shares with the coordinator.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use fleet_agent::Jobs;
use fleet_agent::link::Dial;
use fleet_proto::{Timings, ids};
use fleet_rpc::{Address, Addresses};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::follow::Interrupts;
use crate::{access, cli, data_dir, invites};

pub fn log_to_stderr(service: &cli::Service) {
    let level = match service.log_level {
        cli::Level::Error => Level::ERROR,
        cli::Level::Warn => Level::WARN,
        cli::Level::Info => Level::INFO,
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = if service.log_format == cli::Format::Json {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.boxed()
    };
    // Only our own: libraries may log statements and addresses, and with them secrets.
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("fleet", level))
        .init();
}

/// Cancelled by Ctrl-C and SIGTERM, and if asked by the end of standard input.
pub fn stop_signal(on_end_of_stdin: bool) -> Result<CancellationToken> {
    let token = CancellationToken::new();
    let mut interrupts = Interrupts::catch()?;
    let on_signal = token.clone();
    let on_end = token.clone();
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

/// Where a container may be given its host's /etc/hostname.
const HOSTS_NAME: &str = "/etc/host-hostname";

/// The short host name is what Slurm calls a node by default.
pub fn node_name(given: Option<String>) -> Result<String> {
    let host_name = || {
        let whole = std::fs::read_to_string(HOSTS_NAME)
            .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into());
        whole.trim().split('.').next().unwrap_or("").to_owned()
    };
    let set = || {
        [cli::NODE_VARIABLE, "SLURMD_NODENAME"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok())
    };
    let name = given.or_else(set).unwrap_or_else(host_name);
    ids::check_node_name(&name).map_err(|why| {
        anyhow!(
            "{why}. Set the name with {}, or an agent's --name",
            cli::NODE_VARIABLE
        )
    })?;
    Ok(name)
}

/// A service may have no home.
fn state_dir(given: Option<PathBuf>, node: &str) -> PathBuf {
    given
        .or_else(|| data_dir::default_path(&format!("agent/{node}")).ok())
        .unwrap_or("/var/lib/fleetctl/agent".into())
}

/// The node's name, the agent's state folder, and its status file.
pub fn places(own: &cli::OwnAgent) -> Result<(String, PathBuf, PathBuf)> {
    let node = node_name(own.name.clone())?;
    let state_dir = state_dir(own.state_dir.clone(), &node);
    let status_file = own.status_file.clone().unwrap_or(state_dir.join("status"));
    Ok((node, state_dir, status_file))
}

/// The deadlines of an agent or a coordinator that runs inside a command, and so has no flags.
pub fn timings_from_environment() -> Result<Timings> {
    let text = std::env::var_os(cli::TIMINGS_VARIABLE).unwrap_or_default();
    text.to_string_lossy().parse().map_err(|error| {
        tonic::Status::invalid_argument(format!("{}: {error}", cli::TIMINGS_VARIABLE)).into()
    })
}

/// It runs the caller's job as the caller.
pub fn agent_config(own: &cli::OwnAgent, paths: cli::NodePaths) -> Result<fleet_agent::Config> {
    let (node, state_dir, status_file) = places(own)?;
    let cli::NodePaths {
        sysfs,
        kernel_log,
        lock_dir,
    } = paths;
    Ok(fleet_agent::Config {
        node,
        labels: Default::default(),
        sysfs,
        kernel_log,
        jobs: Jobs::AsItself,
        state_dir,
        status_file,
        lock_dir,
        timings: timings_from_environment()?,
    })
}

/// For a command that needs no standing agent.
pub fn this_machine() -> Result<fleet_agent::Config> {
    this_machine_as(None)
}

pub fn this_machine_as(name: Option<String>) -> Result<fleet_agent::Config> {
    let path =
        |variable, default: &str| std::env::var_os(variable).unwrap_or(default.into()).into();
    let paths = cli::NodePaths {
        sysfs: path(cli::SYSFS_VARIABLE, cli::DEFAULT_SYSFS),
        kernel_log: path(cli::KERNEL_LOG_VARIABLE, cli::DEFAULT_KERNEL_LOG),
        lock_dir: path(cli::LOCK_VARIABLE, cli::DEFAULT_LOCK_DIR),
    };
    let state_dir = std::env::var_os(cli::STATE_VARIABLE).map(Into::into);
    agent_config(
        &cli::OwnAgent {
            name,
            state_dir,
            status_file: None,
        },
        paths,
    )
}

pub fn dial(config: &fleet_agent::Config, addresses: Addresses) -> Dial {
    Dial {
        addresses,
        node: config.node.clone(),
        credentials: config.state_dir.join("credentials.pem"),
        invitation: None,
    }
}

fn jobs(arguments: &cli::Agent) -> Result<Jobs> {
    let kind = arguments.coordinator.0.first();
    let user = arguments.job_user.as_deref();
    if !arguments.allow_jobs {
        return user.map_or(Ok(Jobs::Refused), |_| {
            bail!("--job-user needs --allow-jobs")
        });
    }
    ensure!(
        !matches!(kind, Some(Address::Plain(_))),
        "--allow-jobs needs TLS or a Unix socket: with neither, anyone could send commands"
    );
    let jobs = Jobs::allowed(user).map_err(anyhow::Error::msg)?;
    if let (Jobs::AsItself, Some(Address::Tls(_))) = (&jobs, kind) {
        ensure!(
            user.is_some(),
            "a job under the agent's own account could read the node's key. Name another with --job-user, or this one to accept that"
        );
        tracing::warn!("jobs run under the agent's own account, and can read this node's key");
    }
    Ok(jobs)
}

pub async fn agent(arguments: cli::Agent) -> Result<u8> {
    log_to_stderr(&arguments.service);
    let jobs = jobs(&arguments)?;
    ensure!(
        arguments.labels.len() <= ids::MAX_LABELS,
        "a node has at most {} labels",
        ids::MAX_LABELS
    );
    let labels = arguments.labels.into_iter().collect();
    let config = fleet_agent::Config {
        labels,
        jobs,
        timings: arguments.service.timings.unwrap_or_default(),
        ..agent_config(&arguments.own, arguments.paths)?
    };
    let mut dial = dial(&config, arguments.coordinator);
    let stopped = stop_signal(arguments.service.until_stdin_closes)?;
    while !stopped.is_cancelled() {
        let own_pin = fleet_rpc::tls::Tls::read(&dial.credentials)
            .ok()
            .flatten()
            .map(|tls| tls.pin);
        if own_pin.is_none()
            && stopped
                .run_until_cancelled(invites::arrival(&arguments.joining))
                .await
                .is_none()
        {
            break;
        }
        dial.invitation = access::invitation(&arguments.joining)?;
        let trusted = dial.invitation.clone().map(|it| it.1).or(own_pin);
        let this_fleet = stopped.child_token();
        let serving = fleet_agent::run(
            config.clone(),
            dial.clone(),
            fleet_agent::Lifetime::Daemon,
            this_fleet.clone(),
        );
        let watching = async {
            invites::new_fleet(&arguments.joining, trusted).await;
            tracing::warn!("the invitation is to a new fleet, which this node now joins");
            this_fleet.cancel();
            std::future::pending().await
        };
        tokio::select! { outcome = serving => outcome, never = watching => never }
            .map_err(anyhow::Error::msg)?;
    }
    Ok(0)
}
