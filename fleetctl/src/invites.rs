//! Joining with no step for each node: the coordinator keeps a fresh token where its agents can read it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use fleet_proto::{CreateTokenRequest, Grant, Role};
use fleet_rpc::Address;
use fleet_rpc::access_client::AccessClient;
use fleet_rpc::tls::Pin;
use fleet_scheduler::Kubernetes;
use tokio::time::sleep;

use crate::cli::{self, Invite, Joining};

const FILES: [&str; 2] = ["token", "ca-pin"];
const RENEWAL: Duration = Duration::from_secs(12 * 3600);
const RETRY: Duration = Duration::from_secs(10);
/// A kubelet brings a secret's new content within about a minute.
pub const PATIENCE: Duration = Duration::from_secs(180);

pub fn read(folder: &Path) -> Option<(String, Pin)> {
    let [token, pin] = FILES.map(|name| std::fs::read_to_string(folder.join(name)).ok());
    Some((token?.trim().into(), pin?.parse().ok()?))
}

/// Returns at once if no folder was given.
pub async fn arrival(joining: &Joining) {
    let Some(folder) = joining
        .invitation
        .as_ref()
        .filter(|folder| read(folder).is_none())
    else {
        return;
    };
    tracing::info!(
        "waiting for the coordinator's invitation in {}",
        folder.display()
    );
    while read(folder).is_none() {
        sleep(Duration::from_millis(500)).await;
    }
}

/// Returns when the folder tells of another CA than the one that the agent trusts, as after a new store.
pub async fn new_fleet(joining: &Joining, trusted: Option<Pin>) {
    let Some((folder, trusted)) = joining.invitation.as_ref().zip(trusted) else {
        return std::future::pending().await;
    };
    while read(folder).is_none_or(|(_, pin)| pin == trusted) {
        sleep(RETRY).await;
    }
}

fn publish(place: &str, account: &Path, [token, pin]: [&str; 2]) -> Result<()> {
    let entries = [(FILES[1], pin), (FILES[0], token)];
    match place.strip_prefix("secret:") {
        Some(name) => Kubernetes::new(account)
            .and_then(|it| it.fill_secret(name, &entries))
            .map_err(anyhow::Error::msg),
        None => Ok(entries.iter().try_for_each(|(name, text)| {
            fleet_platform::write_private(&Path::new(place).join(name), text.as_bytes())
        })?),
    }
}

/// `own` is the coordinator's socket. It never returns.
pub async fn keep_fresh(invite: Invite, own: Address, account: PathBuf) {
    let name = if invite.role == Role::Agent {
        ""
    } else {
        "invited"
    }
    .into();
    let grant = Some(Grant {
        role: invite.role.into(),
        name,
        jobs: false,
    });
    let request = CreateTokenRequest {
        grant,
        lifetime_ms: cli::milliseconds(2 * RENEWAL),
        uses: Some(u32::MAX),
    };
    loop {
        let made = async {
            anyhow::Ok(
                AccessClient::new(own.connect(None).await.map_err(anyhow::Error::msg)?)
                    .create_token(request.clone())
                    .await?
                    .into_inner(),
            )
        };
        let Ok(invitation) = made
            .await
            .inspect_err(|error| tracing::warn!("cannot make a token for --invite: {error}"))
        else {
            sleep(RETRY).await;
            continue;
        };
        let keep = async {
            // Again and again, since a secret may be made anew and empty.
            for round in 0.. {
                let place = invite.place.clone();
                let account = account.clone();
                let it = invitation.clone();
                match tokio::task::spawn_blocking(move || {
                    publish(&place, &account, [&it.token, &it.ca_pin])
                })
                .await
                {
                    Ok(Err(error)) => {
                        tracing::warn!("cannot put the invitation in {}: {error}", invite.place);
                        sleep(RETRY).await;
                    }
                    _ => {
                        (round == 0).then(|| {
                            tracing::info!(
                                "the {}s' invitation is in {}",
                                invite.role.name(),
                                invite.place
                            )
                        });
                        sleep(30 * RETRY).await;
                    }
                }
            }
        };
        tokio::time::timeout(RENEWAL, keep).await.ok();
    }
}
