//! Who is calling, and what they may do.

use std::pin::Pin;
use std::time::Duration;

use fleet_proto::{Credential, Grant, Role};
use futures_util::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub enum Caller {
    /// On a Unix socket, which only the coordinator's own account can open.
    Owner { uid: Option<u32> },
    /// On an address with no TLS.
    Anyone,
    /// The token is cancelled when the credential is revoked.
    Holder(Credential, CancellationToken),
}

pub fn revoked() -> Status {
    Status::unauthenticated("this certificate is revoked: ask an admin for a new token")
}

pub fn expired() -> Status {
    Status::unauthenticated("this certificate has expired: ask an admin for a new token")
}

pub fn grant(credential: &Credential) -> Grant {
    credential.grant.clone().unwrap_or_default()
}

impl Caller {
    /// The agent at the far end of a tunnel that was dug to its node.
    pub fn tunnelled(node: &str) -> Self {
        let grant = Some(Grant {
            role: Role::Agent.into(),
            name: node.into(),
            jobs: false,
        });
        let issued_unix_ms = fleet_platform::unix_ms();
        let expires_unix_ms = issued_unix_ms + 4 * crate::scope::MAX_DURATION_MS;
        Self::Holder(
            Credential {
                grant,
                issued_unix_ms,
                expires_unix_ms,
                ..Credential::default()
            },
            CancellationToken::new(),
        )
    }

    /// `claimed` is their own word, which counts only where there is no better.
    pub fn name(&self, claimed: &str) -> String {
        let claimed = fleet_proto::text::printable(&fleet_proto::text::shorten(claimed, 64));
        match self {
            Self::Holder(credential, _) => grant(credential).name,
            Self::Owner { uid: Some(uid) } if claimed.is_empty() => format!("uid {uid}"),
            Self::Owner { uid: Some(uid) } => format!("{claimed} (uid {uid})"),
            _ => format!("{claimed} (unverified)").trim_start().into(),
        }
    }

    fn unless(self, allowed: impl Fn(&Grant) -> bool, what: &str) -> Result<Self, Status> {
        match &self {
            Self::Holder(credential, _) if !allowed(&grant(credential)) => {
                Err(Status::permission_denied(format!(
                    "{what}, and this certificate is for the {}",
                    grant(credential)
                )))
            }
            _ => Ok(self),
        }
    }

    /// That role, or one that includes it.
    pub fn with_role(self, role: Role) -> Result<Self, Status> {
        self.unless(
            |grant| grant.role() >= role,
            &format!("that takes the role {}", role.name()),
        )
    }

    pub fn with_jobs(self) -> Result<Self, Status> {
        if matches!(self, Self::Anyone) {
            return Err(Status::permission_denied(
                "no job is run through an address without TLS",
            ));
        }
        self.unless(
            |grant| grant.jobs,
            "running a job takes a token made with --jobs",
        )
    }

    pub fn speaking_for(self, node: &str) -> Result<Self, Status> {
        let what = format!(
            "only its own agent speaks for {}",
            fleet_proto::text::shorten(node, 80)
        );
        self.unless(
            |grant| grant.role() == Role::Agent && grant.name == node,
            &what,
        )
    }

    /// Waits until their certificate is revoked or expires.
    pub async fn lapse(self) -> Status {
        let Self::Holder(credential, cancelled) = self else {
            return std::future::pending().await;
        };
        let left = Duration::from_millis(
            credential
                .expires_unix_ms
                .saturating_sub(fleet_platform::unix_ms()),
        );
        tokio::time::timeout(left, cancelled.cancelled())
            .await
            .map_or_else(|_| expired(), |()| revoked())
    }

    /// The stream, for as long as they may have it.
    pub fn guard<T: Send + 'static>(
        &self,
        stream: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Items<T> {
        let guarded = Some(Box::pin(stream).take_until(Box::pin(self.clone().lapse())));
        Box::pin(futures_util::stream::unfold(guarded, |guarded| async {
            let mut guarded = guarded?;
            match guarded.next().await {
                Some(item) => Some((item, Some(guarded))),
                None => guarded.take_result().map(|status| (Err(status), None)),
            }
        }))
    }
}
