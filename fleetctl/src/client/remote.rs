//! Connects to a configured coordinator, with the user's certificate where it has TLS.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fleet_rpc::tls::Tls;
use fleet_rpc::{Address, Addresses};
use tonic::transport::Channel;

use crate::cli::Remote;
use crate::config::folders;
use crate::output::say;

const HOW_TO_LOG_IN: &str = "Ask an admin to run `fleetctl token --role operator --name YOU`, \
                             which prints the command that logs you in";

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// No coordinator answered. It holds each address with its problem.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot reach the coordinator at {0}. Check that it is running, and that --coordinator or \
     FLEETCTL_COORDINATOR has its address"
)]
pub struct Unreachable(String);

/// Whether the coordinator at these addresses is reached over TLS, and so needs a certificate.
pub fn uses_tls(addresses: &Addresses) -> bool {
    matches!(addresses.0.first(), Some(Address::Tls(_)))
}

/// The user's credentials file: the one given, else one that exists for any of the coordinator's
/// addresses, else the place where the first address's belongs.
pub fn credentials_path(remote: &Remote) -> Result<PathBuf> {
    if let Some(path) = &remote.credentials {
        return Ok(path.clone());
    }
    let addresses = remote.coordinator.iter().flat_map(|addresses| &addresses.0);
    let candidates: Vec<PathBuf> = addresses
        .filter_map(|address| folders::in_user_state(&format!("credentials/{address}.pem")).ok())
        .collect();
    let existing = candidates.iter().find(|path| path.exists());
    existing
        .or(candidates.first())
        .cloned()
        .context("HOME is not set: pass --credentials")
}

/// Tries each address in turn. Of an active coordinator and its standby, only one answers.
pub async fn first_to_answer(addresses: &Addresses, tls: Option<&Tls>) -> Result<Channel> {
    let mut problems = Vec::new();
    for address in &addresses.0 {
        match address.connect(tls).await {
            Ok(channel) => return Ok(channel),
            Err(problem) => problems.push(format!("{address}: {problem}")),
        }
    }
    Err(Unreachable(problems.join(", or at ")).into())
}

/// Gives a coordinator that is restarting, or a standby that is taking over, the time to answer.
pub async fn wait_for(remote: &Remote, timeout: Duration) -> Result<()> {
    let began = Instant::now();
    let mut has_said_so = false;
    loop {
        let Err(error) = connect(remote).await else {
            return Ok(());
        };
        match error.downcast_ref() {
            Some(Unreachable(problems)) if began.elapsed() < timeout => {
                if !std::mem::replace(&mut has_said_so, true) {
                    say(&format!(
                        "No answer at {problems}. Trying again for {timeout:?}."
                    ));
                }
            }
            _ => return Err(error),
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Connects as the user.
pub async fn connect(remote: &Remote) -> Result<Channel> {
    let addresses = remote
        .coordinator
        .as_ref()
        .context("no coordinator is configured")?;
    if !uses_tls(addresses) {
        return first_to_answer(addresses, None).await;
    }
    let path = credentials_path(remote)?;
    let file = path.display();
    let Some(tls) = Tls::read(&path).with_context(|| format!("cannot read {file}"))? else {
        bail!("there is no certificate for {addresses} in {file}. {HOW_TO_LOG_IN}");
    };
    ensure!(
        !tls.has_expired(),
        "the certificate in {file} has expired. {HOW_TO_LOG_IN}"
    );
    first_to_answer(addresses, Some(&tls)).await
}
