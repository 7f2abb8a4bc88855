//! `fleetctl agent`: the daemon on each node.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use fleet_agent::{Config, Jobs, Lifetime};
use fleet_proto::{ListenRange, ids};
use fleet_rpc::tls::Tls;
use fleet_rpc::{Address, Addresses};
use tokio_util::sync::CancellationToken;

use crate::cli::node::{LocalAgent, SystemPaths};
use crate::cli::{DaemonOptions, Joining};
use crate::client::invitation;
use crate::config::this_node;
use crate::output;

/// What `fleetctl agent` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The coordinator's address: HOST:PORT or unix:PATH. Separate several with commas
    #[arg(long, env = "FLEETCTL_COORDINATOR", value_name = "ADDR")]
    coordinator: Addresses,
    #[command(flatten)]
    joining: Joining,
    #[command(flatten)]
    agent: LocalAgent,
    /// A label for this node as KEY=VALUE, which --nodes can select by. Can be repeated
    #[arg(
        long = "label",
        env = "FLEETCTL_LABELS",
        value_delimiter = ',',
        value_parser = ids::parse_label,
        value_name = "LABEL"
    )]
    labels: Vec<(String, String)>,
    #[command(flatten)]
    paths: SystemPaths,
    /// Run the commands that `fleetctl reproduce` sends
    #[arg(long, env = "FLEETCTL_ALLOW_JOBS")]
    allow_jobs: bool,
    /// The account that runs those commands. Required if the agent is root or has a certificate
    #[arg(long, env = "FLEETCTL_JOB_USER", value_name = "NAME")]
    job_user: Option<String>,
    /// The only TCP ports that a test of the network may listen on [default: 7420-7483, unless a
    /// burn-in asks for others]
    #[arg(long, env = "FLEETCTL_LISTEN_PORTS", value_name = "FIRST-LAST")]
    listen_ports: Option<ListenRange>,
    #[command(flatten)]
    daemon: DaemonOptions,
}

/// Serves the coordinator until the daemon is stopped.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    output::log::start(&arguments.daemon);
    let jobs = job_policy(&arguments)?;
    ensure!(
        arguments.labels.len() <= ids::MAX_LABELS,
        "a node has at most {} labels",
        ids::MAX_LABELS
    );
    let timings = arguments.daemon.timings.unwrap_or_default();
    let config = Config {
        labels: arguments.labels.into_iter().collect(),
        jobs,
        listen_ports: arguments.listen_ports,
        ..this_node::agent_config(&arguments.agent, arguments.paths, timings)?
    };
    let stop = arguments.daemon.stop_token()?;
    while !stop.is_cancelled() {
        serve_one_fleet(&config, &arguments.coordinator, &arguments.joining, &stop).await?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Decides whether other people's commands may run here, and under which account.
fn job_policy(arguments: &Arguments) -> Result<Jobs> {
    let user = arguments.job_user.as_deref();
    if !arguments.allow_jobs {
        ensure!(user.is_none(), "--job-user needs --allow-jobs");
        return Ok(Jobs::Refused);
    }
    let address = arguments.coordinator.0.first();
    ensure!(
        !matches!(address, Some(Address::Plain(_))),
        "--allow-jobs needs TLS or a Unix socket: with neither, anyone could send commands"
    );
    let jobs = Jobs::allowed(user)?;
    let has_key = matches!(address, Some(Address::Tls(_)));
    if has_key && matches!(jobs, Jobs::AsItself) {
        ensure!(
            user.is_some(),
            "a job under the agent's own account could read the node's key. Name another account \
             with --job-user, or name the agent's own to accept that risk"
        );
        tracing::warn!("jobs run under the agent's own account, and can read this node's key");
    }
    Ok(jobs)
}

/// Runs the agent until it is stopped, or until its `--invitation` is to a different fleet.
async fn serve_one_fleet(
    config: &Config,
    coordinator: &Addresses,
    joining: &Joining,
    stop: &CancellationToken,
) -> Result<()> {
    let mut dial = this_node::dial(config, coordinator.clone());
    let saved_pin = match Tls::read(&dial.credentials) {
        Ok(Some(credentials)) => Some(credentials.pin),
        Ok(None) | Err(_) => None,
    };
    if saved_pin.is_none() {
        let arrival = invitation::wait_for_arrival(joining);
        if stop.run_until_cancelled(arrival).await.is_none() {
            return Ok(());
        }
    }
    let invitation = invitation::read(joining)?;
    let offered_pin = invitation.as_ref().map(|offered| offered.pin.clone());
    dial.invitation = invitation.map(Into::into);

    let leave_fleet = stop.child_token();
    let serving = fleet_agent::serve(config.clone(), dial, Lifetime::Daemon, leave_fleet.clone());
    tokio::pin!(serving);
    let outcome = tokio::select! {
        outcome = &mut serving => outcome,
        () = invitation::wait_for_new_fleet(joining, offered_pin.or(saved_pin)) => {
            tracing::warn!("the invitation is to a new fleet, which this node now joins");
            leave_fleet.cancel();
            serving.await
        }
    };
    Ok(outcome?)
}
