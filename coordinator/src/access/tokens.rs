//! Making tokens. A token is `ID.SECRET`, and only a digest of its secret is kept.

use fleet_platform::unix_ms;
use fleet_proto::digest::{hex, sha256};
use fleet_proto::{Grant, Invitation, Role, Token, ids};
use tonic::Status;

use super::registry::Registry;
use super::{Access, Change, DAY_MS, LONGEST_LIFETIME_MS, random};

/// How long the temporary agents of one command have to join.
const GUEST_LIFETIME_MS: u64 = 10 * 60 * 1000;
const ID_BYTES: usize = 4;
const SECRET_BYTES: usize = 16;

pub(super) fn is_usable(token: &Token) -> bool {
    !token.revoked && token.uses_left != Some(0) && token.expires_unix_ms > unix_ms()
}

/// A copy that may be shown.
pub(super) fn without_digest(token: &Token) -> Token {
    Token {
        secret_sha256: Vec::new(),
        ..token.clone()
    }
}

/// The grant that lets a node join under any name that is free.
fn for_any_node() -> Grant {
    Grant {
        role: Role::Agent.into(),
        ..Grant::default()
    }
}

fn is_for_any_node(grant: &Grant) -> bool {
    grant.role() == Role::Agent && grant.name.is_empty()
}

fn check_request(grant: &Grant, lifetime_ms: u64, uses: Option<u32>) -> Result<(), Status> {
    let refuse = |why: &str| Err(Status::invalid_argument(why));
    if grant.role() == Role::Unspecified {
        return refuse("this coordinator does not know that role");
    }
    if !is_for_any_node(grant) && ids::check_node_name(&grant.name).is_err() {
        return refuse("say with --name whom the token is for, in one plain word");
    }
    if grant.jobs && grant.role() < Role::Operator {
        return refuse("--jobs is for an operator or an admin");
    }
    if !(1..=LONGEST_LIFETIME_MS).contains(&lifetime_ms) || uses == Some(0) {
        return refuse(
            "a token needs --uses of at least 1, and a --ttl above 0 of up to ten years",
        );
    }
    Ok(())
}

impl Access {
    /// Whether this is a viewer's token that could still be traded for a certificate. Browsers and
    /// Prometheus give one as their password.
    pub fn is_viewers_token(&self, presented: &str) -> bool {
        let registry = self.registry();
        let Some(token) = registry.token(presented) else {
            return false;
        };
        let role = token.grant.as_ref().map(Grant::role);
        is_usable(token) && role == Some(Role::Viewer)
    }

    /// Makes a day's token for any node, if this coordinator has TLS and has never made a token.
    pub async fn first_invitation(&self) -> Result<Option<Invitation>, Status> {
        let has_made_one = self.registry().tokens().next().is_some();
        if self.authority.is_none() || has_made_one {
            return Ok(None);
        }
        let invitation = self
            .invite("coordinator", for_any_node(), DAY_MS, None)
            .await?;
        Ok(Some(invitation))
    }

    /// Makes a token for the temporary agents of one command, and shuts everyone else out.
    pub async fn invite_guests(&self, count: u32) -> Result<Invitation, Status> {
        // Only from memory, so that a daemon's store loses nothing if it is used for this.
        *self.registry() = Registry::default();
        self.invite(
            "coordinator",
            for_any_node(),
            GUEST_LIFETIME_MS,
            Some(count),
        )
        .await
    }

    /// Makes a token. With no `uses`, one for a name is good once, and one for any node without
    /// limit.
    pub async fn invite(
        &self,
        actor: &str,
        grant: Grant,
        lifetime_ms: u64,
        uses: Option<u32>,
    ) -> Result<Invitation, Status> {
        let ca_pin = self.authority()?.pin.to_string();
        check_request(&grant, lifetime_ms, uses)?;
        let id = hex(&random::<ID_BYTES>()?);
        let secret = hex(&random::<SECRET_BYTES>()?);
        let default_uses = if is_for_any_node(&grant) {
            None
        } else {
            Some(1)
        };
        let token = Token {
            id: id.clone(),
            uses_left: uses.or(default_uses),
            expires_unix_ms: unix_ms() + lifetime_ms,
            secret_sha256: sha256(secret.as_bytes()),
            grant: Some(grant.clone()),
            revoked: false,
        };
        let invitation = Invitation {
            token: format!("{id}.{secret}"),
            ca_pin,
            details: Some(without_digest(&token)),
            ..Invitation::default()
        };

        let _changing = self.changing.lock().await;
        let change = Change {
            tokens: vec![token],
            credentials: Vec::new(),
            actor,
            action: "create-token",
            detail: format!("{id}, for the {grant}"),
        };
        self.commit(change).await?;
        Ok(invitation)
    }
}
