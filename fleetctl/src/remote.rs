//! Reaching a configured coordinator, with the user's certificate where it has TLS.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use fleet_rpc::tls::Tls;
use fleet_rpc::{Address, Addresses};
use tonic::transport::Channel;

use crate::cli::Remote;
use crate::data_dir;

impl From<Address> for Remote {
    fn from(address: Address) -> Self {
        Self {
            coordinator: Some(address.into()),
            credentials: None,
        }
    }
}

/// The file of any of the addresses, or else the place for the first one's.
pub fn credentials_path(remote: &Remote) -> Result<PathBuf> {
    if let Some(path) = &remote.credentials {
        return Ok(path.clone());
    }
    let addresses = remote.coordinator.iter().flat_map(|all| &all.0);
    let paths =
        addresses.map(|address| data_dir::default_path(&format!("credentials/{address}.pem")));
    let paths = paths.collect::<Result<Vec<_>>>().ok().unwrap_or_default();
    paths
        .iter()
        .find(|path| path.exists())
        .or(paths.first())
        .cloned()
        .context("HOME is not set: pass --credentials")
}

pub async fn first_to_answer(addresses: &Addresses, tls: Option<&Tls>) -> Result<Channel> {
    let mut problems = Vec::new();
    for address in &addresses.0 {
        match address.connect(tls).await {
            Ok(channel) => return Ok(channel),
            Err(problem) => problems.push(format!("{address}: {problem}")),
        }
    }
    bail!(
        "cannot reach the coordinator at {}. Check that it runs, and --coordinator or FLEETCTL_COORDINATOR",
        problems.join(", or at ")
    )
}

pub async fn connect(remote: &Remote) -> Result<Channel> {
    let addresses = remote
        .coordinator
        .as_ref()
        .context("no coordinator is configured")?;
    if !matches!(addresses.0[..], [Address::Tls(_), ..]) {
        return first_to_answer(addresses, None).await;
    }
    let path = credentials_path(remote)?;
    let way_out =
        "An admin's `fleetctl token --role operator --name YOU` gives the command that logs you in";
    let tls = Tls::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let tls = tls.with_context(|| {
        format!(
            "there is no certificate for {addresses} in {}. {way_out}",
            path.display()
        )
    })?;
    ensure!(
        !tls.has_expired(),
        "the certificate in {} has expired. {way_out}",
        path.display()
    );
    first_to_answer(addresses, Some(&tls)).await
}
