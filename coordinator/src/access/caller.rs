//! Who is calling, and what they may do.

use std::pin::Pin;
use std::time::Duration;

use fleet_platform::unix_ms;
use fleet_proto::text::{printable, shorten};
use fleet_proto::{Credential, Grant, Role};
use futures_util::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::Status;

/// A tunnel's rights last well beyond the longest run.
const TUNNEL_LIFETIME_MS: u64 = 4 * crate::scope::MAX_DURATION_MS;
/// How many characters are repeated of a name that a caller gives for themselves, or for a node.
const LONGEST_CLAIMED_NAME: usize = 64;
const LONGEST_NODE_NAME: usize = 80;

/// The items of a streaming gRPC answer.
pub type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// The maker of a call. Only a `Holder` has a role: the others may do all that their address
/// offers.
#[derive(Clone)]
pub enum Caller {
    /// Someone on a Unix socket, which only the coordinator's own account can open.
    Owner {
        /// Their user id, where the system tells it.
        uid: Option<u32>,
    },
    /// Someone on an address with no TLS.
    Anyone,
    /// The holder of a credential. The token is cancelled when that is revoked.
    Holder(Credential, CancellationToken),
}

pub(super) fn revoked() -> Status {
    Status::unauthenticated("this certificate is revoked: ask an admin for a new token")
}

pub(super) fn expired() -> Status {
    Status::unauthenticated("this certificate has expired: ask an admin for a new token")
}

/// What a credential allows. One with no grant has no role, and so allows nothing.
pub(super) fn grant(credential: &Credential) -> Grant {
    credential.grant.clone().unwrap_or_default()
}

impl Caller {
    /// The agent at the far end of a tunnel that the coordinator's own command opened to its node.
    pub fn tunnelled(node: &str) -> Self {
        let grant = Grant {
            role: Role::Agent.into(),
            name: node.into(),
            jobs: false,
        };
        let issued_unix_ms = unix_ms();
        let credential = Credential {
            grant: Some(grant),
            issued_unix_ms,
            expires_unix_ms: issued_unix_ms + TUNNEL_LIFETIME_MS,
            ..Credential::default()
        };
        Self::Holder(credential, CancellationToken::new())
    }

    /// Their name for the audit log. The name that they claim counts only without a certificate.
    pub fn name(&self, claimed: &str) -> String {
        let claimed = printable(&shorten(claimed, LONGEST_CLAIMED_NAME));
        match self {
            Self::Holder(credential, _) => grant(credential).name,
            Self::Owner { uid: Some(uid) } if claimed.is_empty() => format!("uid {uid}"),
            Self::Owner { uid: Some(uid) } => format!("{claimed} (uid {uid})"),
            Self::Owner { uid: None } | Self::Anyone => {
                format!("{claimed} (unverified)").trim_start().into()
            }
        }
    }

    /// Lets them through if they have that role, or one that includes it.
    pub fn with_role(self, role: Role) -> Result<Self, Status> {
        let rule = format!("that takes the role {}", role.name());
        let allowed = self.require(&rule, |grant| grant.role() >= role);
        allowed.map_err(|refusal| match role {
            Role::Admin => Status::permission_denied(format!(
                "{}. On the coordinator's machine, its own account and root are admins with \
                 --coordinator unix:DATA_DIR/socket",
                refusal.message()
            )),
            _ => refusal,
        })
    }

    /// Lets them through if they may run commands on nodes.
    pub fn with_jobs(self) -> Result<Self, Status> {
        if matches!(self, Self::Anyone) {
            return Err(Status::permission_denied(
                "no job is run through an address without TLS",
            ));
        }
        self.require("running a job takes a token made with --jobs", |grant| {
            grant.jobs
        })
    }

    /// Lets them through if they may see running jobs' stacks, which takes the same right.
    pub fn with_sight_of_jobs(self) -> Result<Self, Status> {
        if matches!(self, Self::Anyone) {
            return Err(Status::permission_denied(
                "no running job is shown through an address without TLS",
            ));
        }
        let rule = "stacks show other people's code, so --live takes a token made with --jobs";
        self.require(rule, |grant| grant.jobs)
    }

    /// Lets them through if they may be that node's agent.
    pub fn speaking_for(self, node: &str) -> Result<Self, Status> {
        let rule = format!(
            "only its own agent speaks for {}",
            shorten(node, LONGEST_NODE_NAME)
        );
        self.require(&rule, |grant| {
            grant.role() == Role::Agent && grant.name == node
        })
    }

    /// Refuses a holder whose grant does not meet a rule, and says which.
    fn require(self, rule: &str, is_met: impl Fn(&Grant) -> bool) -> Result<Self, Status> {
        if let Self::Holder(credential, _) = &self {
            let grant = grant(credential);
            if !is_met(&grant) {
                let message = format!("{rule}, and this certificate is for the {grant}");
                return Err(Status::permission_denied(message));
            }
        }
        Ok(self)
    }

    /// Waits until their certificate is revoked or expires, and says which. With none, for ever.
    pub async fn lapse(self) -> Status {
        let Self::Holder(credential, on_revocation) = self else {
            return std::future::pending().await;
        };
        let left = Duration::from_millis(credential.expires_unix_ms.saturating_sub(unix_ms()));
        match tokio::time::timeout(left, on_revocation.cancelled()).await {
            Ok(()) => revoked(),
            Err(_elapsed) => expired(),
        }
    }

    /// Passes a stream on until their certificate lapses, and then ends it with the reason.
    pub fn guard<T: Send + 'static>(
        &self,
        stream: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Items<T> {
        let until_lapse = Box::pin(stream).take_until(Box::pin(self.clone().lapse()));
        // The state is `None` once the reason has been sent.
        Box::pin(futures_util::stream::unfold(
            Some(until_lapse),
            |state| async {
                let mut until_lapse = state?;
                if let Some(item) = until_lapse.next().await {
                    return Some((item, Some(until_lapse)));
                }
                let reason = until_lapse.take_result()?;
                Some((Err(reason), None))
            },
        ))
    }
}
