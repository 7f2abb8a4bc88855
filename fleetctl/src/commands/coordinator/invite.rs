//! Hands out the tokens that a coordinator makes without being asked: the first one of a new
//! fleet, and those of `--invite`, with which nodes join by themselves.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleet_proto::{CreateTokenRequest, Grant, Invitation, Role};
use fleet_rpc::Address;
use fleet_rpc::access_client::AccessClient;
use fleet_scheduler::Kubernetes;
use tokio::time::{sleep, timeout};

use crate::cli::parse;
use crate::client::invitation::{PIN_FILE, TOKEN_FILE, join_command};
use crate::output;

/// A new token is made this often. Each is valid for twice as long.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(12 * 3600);
/// The same token is written again this often, since a secret may be replaced by an empty one.
const REWRITE_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// The user's name in the certificates that an invited operator gets.
const INVITED_OPERATOR: &str = "invited";

/// Shows the command that joins a new fleet's first nodes.
pub fn show_first(invitation: &Invitation, data_dir: &Path) -> Result<()> {
    let command = join_command(invitation, None);
    if std::io::stdout().is_terminal() {
        return output::print(format!(
            "\nFor the next 24 hours, this joins a node:\n\n    {command}\n\n\
             `fleetctl token` makes more, for nodes and for people.\n\n"
        ));
    }
    // A daemon's output ends up in a log, which is no place for a token.
    let path = data_dir.join("join-command");
    fleet_platform::write_private(&path, format!("{command}\n").as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))?;
    tracing::info!(
        "the command that joins a node, for the next 24 hours, is in {}",
        path.display()
    );
    Ok(())
}

/// One value of `--invite`.
#[derive(Clone)]
pub struct Invite {
    role: Role,
    /// A folder, or `secret:NAME` for a Kubernetes secret.
    place: String,
}

impl Invite {
    /// Reads `ROLE=PLACE`.
    pub fn parse(text: &str) -> Result<Self> {
        let (role, place) = text.split_once('=').unwrap_or((text, ""));
        let role = match role {
            "agent" if !place.is_empty() => Role::Agent,
            "operator" if !place.is_empty() => Role::Operator,
            _ => bail!("give agent= or operator=, and then a folder or secret:NAME"),
        };
        let place = place.into();
        Ok(Self { role, place })
    }

    /// Keeps a valid token in its place, and never returns. It asks for each token through the
    /// coordinator's `admin_socket`.
    pub async fn keep_fresh(self, admin_socket: Address, kubernetes_account: PathBuf) {
        loop {
            match self.create_token(&admin_socket).await {
                Ok(invitation) => {
                    let publishing = self.keep_published(&invitation, &kubernetes_account);
                    timeout(RENEWAL_INTERVAL, publishing).await.ok();
                }
                Err(error) => {
                    tracing::warn!("cannot make a token for --invite: {error}");
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    async fn create_token(&self, admin_socket: &Address) -> Result<Invitation> {
        // An agent's token has no name, so that any node may use it.
        let name = match self.role {
            Role::Agent => "",
            _ => INVITED_OPERATOR,
        };
        let grant = Grant {
            role: self.role.into(),
            name: name.into(),
            jobs: false,
        };
        let request = CreateTokenRequest {
            grant: Some(grant),
            lifetime_ms: parse::milliseconds(2 * RENEWAL_INTERVAL),
            uses: Some(u32::MAX),
        };
        let connecting = admin_socket.connect(None);
        let mut client = AccessClient::new(connecting.await?);
        Ok(client.create_token(request).await?.into_inner())
    }

    /// Writes one invitation again and again, and never returns.
    async fn keep_published(&self, invitation: &Invitation, kubernetes_account: &Path) {
        let place = &self.place;
        let mut is_announced = false;
        loop {
            if let Err(error) = self.publish(invitation, kubernetes_account).await {
                tracing::warn!("cannot put the invitation in {place}: {error}");
                sleep(RETRY_INTERVAL).await;
                continue;
            }
            if !is_announced {
                tracing::info!("the {}s' invitation is in {place}", self.role.name());
                is_announced = true;
            }
            sleep(REWRITE_INTERVAL).await;
        }
    }

    async fn publish(&self, invitation: &Invitation, kubernetes_account: &Path) -> Result<()> {
        let place = self.place.clone();
        let invitation = invitation.clone();
        let account = kubernetes_account.to_owned();
        tokio::task::spawn_blocking(move || write(&place, &invitation, &account)).await?
    }
}

fn write(place: &str, invitation: &Invitation, kubernetes_account: &Path) -> Result<()> {
    // The pin is written first, so that a new token is never read together with an old pin.
    let files = [
        (PIN_FILE, invitation.ca_pin.as_str()),
        (TOKEN_FILE, invitation.token.as_str()),
    ];
    if let Some(secret) = place.strip_prefix("secret:") {
        let kubernetes = Kubernetes::new(kubernetes_account)?;
        return Ok(kubernetes.fill_secret(secret, &files)?);
    }
    for (name, text) in files {
        fleet_platform::write_private(&Path::new(place).join(name), text.as_bytes())?;
    }
    Ok(())
}
