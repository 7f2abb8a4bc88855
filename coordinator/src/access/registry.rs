//! The tokens and credentials in memory, so that no call waits for the store to be identified.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleet_proto::digest::sha256;
use fleet_proto::ids::NodeName;
use fleet_proto::{Credential, Grant, Role, Token};
use tokio_util::sync::CancellationToken;

use super::caller::grant;

/// Whom a key belongs to. A node and a user may have the same name, and are still two holders.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Holder {
    Node(NodeName),
    User(String),
}

impl Holder {
    pub(super) fn of(grant: &Grant) -> Self {
        match grant.role() {
            Role::Agent => Self::Node(grant.name.as_str().into()),
            _ => Self::User(grant.name.clone()),
        }
    }
}

/// A key that has been given a certificate.
#[derive(Clone, Default)]
pub(super) struct KnownKey {
    pub credential: Credential,
    /// Cancelled when the credential is revoked or deleted, which ends the key's open streams.
    pub on_revocation: CancellationToken,
}

#[derive(Default)]
pub(super) struct Registry {
    /// By id.
    tokens: BTreeMap<String, Token>,
    /// By key id.
    keys: HashMap<String, KnownKey>,
    key_ids_by_holder: HashMap<Holder, BTreeSet<String>>,
}

impl Registry {
    /// Adds tokens and credentials, or replaces those with the same ids.
    pub(super) fn put(&mut self, tokens: Vec<Token>, credentials: Vec<Credential>) {
        for token in tokens {
            self.tokens.insert(token.id.clone(), token);
        }
        for credential in credentials {
            let holder = Holder::of(&grant(&credential));
            self.key_ids_by_holder
                .entry(holder)
                .or_default()
                .insert(credential.key_id.clone());
            // A renewed key keeps its entry, so that a later revocation ends its older streams too.
            let known = self.keys.entry(credential.key_id.clone()).or_default();
            if credential.revoked {
                known.on_revocation.cancel();
            }
            known.credential = credential;
        }
    }

    /// Drops a holder's credentials, and ends their streams.
    pub(super) fn remove(&mut self, holder: &Holder) {
        for key_id in self.key_ids_by_holder.remove(holder).unwrap_or_default() {
            if let Some(known) = self.keys.remove(&key_id) {
                known.on_revocation.cancel();
            }
        }
    }

    /// The token that someone has presented as `ID.SECRET`, usable or not.
    pub(super) fn token(&self, presented: &str) -> Option<&Token> {
        let (id, secret) = presented.trim().split_once('.')?;
        let token = self.tokens.get(id)?;
        // Digests are compared, so the time that this takes says nothing of the secret.
        (token.secret_sha256 == sha256(secret.as_bytes())).then_some(token)
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.tokens.values()
    }

    pub(super) fn key(&self, key_id: &str) -> Option<&KnownKey> {
        self.keys.get(key_id)
    }

    pub(super) fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.keys.values().map(|known| &known.credential)
    }

    pub(super) fn credentials_of(&self, holder: &Holder) -> impl Iterator<Item = &Credential> {
        let key_ids = self.key_ids_by_holder.get(holder).into_iter().flatten();
        key_ids.filter_map(|key_id| Some(&self.keys.get(key_id)?.credential))
    }
}
