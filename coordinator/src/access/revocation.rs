//! Taking access away: `fleetctl revoke` and `fleetctl forget`.

use std::collections::BTreeSet;
use std::fmt;

use fleet_proto::{Credential, Grant, Token, hostlist, text};
use tonic::Status;

use super::registry::{Holder, Registry};
use super::{Access, Change};
use crate::Error;

/// What is to be revoked.
pub enum Revocation {
    /// One token.
    Token {
        /// The part of the token before its dot.
        id: String,
        /// Whether the certificates that it was traded for go too.
        with_certificates: bool,
    },
    /// The certificates of these nodes, and the tokens made for their names.
    Nodes(BTreeSet<String>),
    /// The certificates of this user, and the tokens made for that name.
    User(String),
}

impl Revocation {
    fn covers_token(&self, token: &Token) -> bool {
        match self {
            Self::Token { id, .. } => token.id == *id,
            Self::Nodes(_) | Self::User(_) => self.names(token.grant.as_ref()),
        }
    }

    fn covers_credential(&self, credential: &Credential) -> bool {
        match self {
            Self::Token {
                id,
                with_certificates,
            } => *with_certificates && credential.token_id == *id,
            Self::Nodes(_) | Self::User(_) => self.names(credential.grant.as_ref()),
        }
    }

    fn names(&self, grant: Option<&Grant>) -> bool {
        match (self, grant.map(Holder::of)) {
            (Self::Nodes(nodes), Some(Holder::Node(name))) => nodes.contains(&*name),
            (Self::User(user), Some(Holder::User(name))) => *user == name,
            _ => false,
        }
    }

    /// All that it covers, marked as revoked.
    fn apply_to(&self, registry: &Registry) -> (Vec<Token>, Vec<Credential>) {
        let mut tokens = Vec::new();
        for token in registry.tokens().filter(|token| self.covers_token(token)) {
            tokens.push(Token {
                revoked: true,
                ..token.clone()
            });
        }
        let mut credentials = Vec::new();
        for credential in registry
            .credentials()
            .filter(|known| self.covers_credential(known))
        {
            credentials.push(Credential {
                revoked: true,
                ..credential.clone()
            });
        }
        (tokens, credentials)
    }
}

impl fmt::Display for Revocation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Token { id, .. } => write!(out, "token {id}"),
            Self::Nodes(nodes) => write!(out, "nodes {}", hostlist::fold(nodes)),
            Self::User(user) => write!(out, "user {user}"),
        }
    }
}

impl Access {
    /// Revokes at once, and returns how many tokens and how many certificates that was.
    pub async fn revoke(&self, actor: &str, what: &Revocation) -> Result<(usize, usize), Status> {
        let _changing = self.changing.lock().await;
        let (tokens, credentials) = what.apply_to(&self.registry());
        if tokens.is_empty() && credentials.is_empty() {
            return Err(Status::not_found(format!(
                "nothing was found for {what}; `fleetctl access` lists all"
            )));
        }
        let token_count = tokens.len();
        let certificate_count = credentials.len();
        let change = Change {
            tokens,
            credentials,
            actor,
            action: "revoke",
            detail: format!("{what}: {}", text::count(certificate_count, "certificate")),
        };
        self.commit(change).await?;
        Ok((token_count, certificate_count))
    }

    /// Deletes nodes with their credentials, so that their names can be given again.
    pub async fn forget(&self, actor: &str, nodes: &BTreeSet<String>) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let holders: Vec<_> = nodes
            .iter()
            .map(|name| Holder::Node(name.as_str().into()))
            .collect();
        let key_ids = self.key_ids_of(&holders);

        let mut writer = self.store.write().await?;
        for key_id in &key_ids {
            writer.delete_credential(key_id).await?;
        }
        for node in nodes {
            writer.forget_node(node).await?;
        }
        writer
            .audit(actor, "forget-nodes", &hostlist::fold(nodes))
            .await?;
        writer.commit().await?;

        let mut registry = self.registry();
        for holder in &holders {
            registry.remove(holder);
        }
        Ok(())
    }

    fn key_ids_of(&self, holders: &[Holder]) -> Vec<String> {
        let registry = self.registry();
        let credentials = holders
            .iter()
            .flat_map(|holder| registry.credentials_of(holder));
        credentials
            .map(|credential| credential.key_id.clone())
            .collect()
    }
}
