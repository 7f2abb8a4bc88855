//! Invitations to a fleet: a token, and the pin by which its holder knows the coordinator.
//!
//! A person is handed one as a command to run. Agents can also read one from a folder, which the
//! coordinator's `--invite` keeps fresh, so that a node joins with no step of its own.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fleet_proto::text::printable;
use fleet_proto::{Invitation, Role};
use fleet_rpc::Addresses;
use fleet_rpc::tls::Pin;
use tokio::time::sleep;

use crate::cli::{Joining, TOKEN_VARIABLE};
use crate::config::text_file;

/// The file of an invitation's folder that holds the token.
pub const TOKEN_FILE: &str = "token";
/// The file of an invitation's folder that holds the pin.
pub const PIN_FILE: &str = "ca-pin";

const ARRIVAL_POLL_INTERVAL: Duration = Duration::from_millis(500);
const NEW_FLEET_POLL_INTERVAL: Duration = Duration::from_secs(10);
const BYTE_ORDER_MARK: char = '\u{feff}';

/// A token, and the pin of the only CA whose coordinator may be shown it.
pub struct PinnedToken {
    /// The secret that is traded for a certificate.
    pub token: String,
    /// The fingerprint of the coordinator's CA.
    pub pin: Pin,
}

impl From<PinnedToken> for (String, Pin) {
    fn from(PinnedToken { token, pin }: PinnedToken) -> Self {
        (token, pin)
    }
}

/// Reads the token from wherever the flags say that it is, if there is one.
pub fn read(joining: &Joining) -> Result<Option<PinnedToken>> {
    if let Some(folder) = &joining.invitation {
        return Ok(read_folder(folder));
    }
    let text = match &joining.token_file {
        Some(path) => text_file::read(path)
            .with_context(|| format!("cannot read the token in {}", path.display()))?,
        None => std::env::var(TOKEN_VARIABLE).unwrap_or_default(),
    };
    let token = text.trim_start_matches(BYTE_ORDER_MARK).trim().to_owned();
    if token.is_empty() {
        return Ok(None);
    }
    let pin = joining
        .ca_pin
        .clone()
        .context("a token needs --ca-pin, or it might be handed to an impostor")?;
    Ok(Some(PinnedToken { token, pin }))
}

fn read_folder(folder: &Path) -> Option<PinnedToken> {
    let token = std::fs::read_to_string(folder.join(TOKEN_FILE)).ok()?;
    let pin = std::fs::read_to_string(folder.join(PIN_FILE)).ok()?;
    Some(PinnedToken {
        token: token.trim().into(),
        pin: pin.parse().ok()?,
    })
}

/// Waits until the `--invitation` folder has been filled. Without that flag it returns at once.
pub async fn wait_for_arrival(joining: &Joining) {
    let Some(folder) = &joining.invitation else {
        return;
    };
    if read_folder(folder).is_some() {
        return;
    }
    tracing::info!(
        "waiting for the coordinator's invitation in {}",
        folder.display()
    );
    while read_folder(folder).is_none() {
        sleep(ARRIVAL_POLL_INTERVAL).await;
    }
}

/// Waits until the `--invitation` folder names a CA other than the `trusted` one, as it does when
/// the coordinator has been given a new store. With no folder or no trusted CA it never returns.
pub async fn wait_for_new_fleet(joining: &Joining, trusted: Option<Pin>) {
    let (Some(folder), Some(trusted)) = (&joining.invitation, trusted) else {
        return std::future::pending().await;
    };
    while read_folder(folder).is_none_or(|offered| offered.pin == trusted) {
        sleep(NEW_FLEET_POLL_INTERVAL).await;
    }
}

/// The shell command that joins a node, or logs a person in, with this invitation.
///
/// `reached_at` is where the invitation's maker reached the coordinator, if others can use the same
/// addresses. Otherwise the command has the address that the coordinator listens on.
pub fn join_command(invitation: &Invitation, reached_at: Option<&Addresses>) -> String {
    let mut address = match reached_at {
        Some(addresses) => addresses.to_string(),
        None => dialable(&invitation.address),
    };
    // A shell would take the brackets of an IPv6 address for a pattern.
    if address.contains('[') {
        address = format!("'{address}'");
    }
    let details = invitation.details.clone().unwrap_or_default();
    let grant = details.grant.unwrap_or_default();
    let verb = match grant.role() {
        Role::Agent if grant.name.is_empty() => "agent".into(),
        Role::Agent => format!("agent --name {}", grant.name),
        _ => "login".into(),
    };
    let Invitation { token, ca_pin, .. } = invitation;
    printable(&format!(
        "{TOKEN_VARIABLE}={token} fleetctl {verb} --coordinator {address} --ca-pin {ca_pin}"
    ))
}

/// Puts this machine's name in place of an address such as 0.0.0.0, which nobody can dial.
fn dialable(listen_address: &str) -> String {
    match listen_address.parse::<SocketAddr>() {
        Ok(address) if address.ip().is_unspecified() => {
            let host = fleet_platform::this_process::host_name();
            format!("{host}:{}", address.port())
        }
        _ => listen_address.into(),
    }
}
