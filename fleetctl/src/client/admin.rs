//! Connects the verbs that manage access, such as `token` and `revoke`.
//!
//! These make sense only with a coordinator daemon, so they never start an embedded coordinator.
//! With none configured, they use the daemon on this machine through its socket.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use tonic::transport::Channel;

use super::data_dir::{self, Holder};
use super::{nearby, remote};
use crate::cli::Connection;
use crate::config::folders;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What came of looking for the daemon on this machine.
enum LocalDaemon {
    Connected(Channel),
    NotRunning,
    /// It left an address which does not answer. This says which, and why.
    Unreachable(String),
}

/// Connects to the coordinator daemon.
pub async fn connect(connection: &Connection) -> Result<Channel> {
    connect_within(connection, Duration::ZERO).await
}

/// Connects to the coordinator daemon, and gives one on this machine up to `timeout` to start.
pub async fn connect_within(connection: &Connection, timeout: Duration) -> Result<Channel> {
    if connection.has_coordinator() {
        let connected = remote::connect(&connection.remote).await;
        return connected.map_err(with_way_in_on_this_machine);
    }
    let path = folders::coordinator_data_dir(connection.data_dir.as_deref())?;
    let began = Instant::now();
    loop {
        let detail = match find_local_daemon(&path).await? {
            LocalDaemon::Connected(channel) => return Ok(channel),
            LocalDaemon::NotRunning => String::new(),
            LocalDaemon::Unreachable(problem) => format!(" ({problem})"),
        };
        if !path.exists() || began.elapsed() >= timeout {
            bail!(
                "no active coordinator is using {}{detail}: start it, or pass its --data-dir or \
                 --coordinator",
                path.display()
            );
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// The configured coordinator may be the one on this machine, whose admin needs no login. It may
/// also be another fleet's, so the command does not switch by itself.
fn with_way_in_on_this_machine(error: anyhow::Error) -> anyhow::Error {
    match nearby::local_daemon() {
        Some(socket) => anyhow!(
            "{error:#}. To be the admin of the coordinator on this machine, pass --coordinator \
             {socket}"
        ),
        None => error,
    }
}

async fn find_local_daemon(data_dir: &Path) -> Result<LocalDaemon> {
    let Holder::Daemon(address) = data_dir::last_holder(data_dir)? else {
        return Ok(LocalDaemon::NotRunning);
    };
    Ok(match address.connect(None).await {
        Ok(channel) if data_dir::is_locked(data_dir) => LocalDaemon::Connected(channel),
        // The daemon has gone, and something else listens at its old address.
        Ok(_) => LocalDaemon::NotRunning,
        Err(problem) => LocalDaemon::Unreachable(format!("{address}: {problem}")),
    })
}
