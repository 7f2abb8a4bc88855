//! Who may do what: tokens, the certificates that they are traded for, and the CA that signs those.
//!
//! A certificate shows only that its holder has a key. Whose key that is, and what they may do, is
//! in its credential in the store, so a revocation takes effect at once.

mod authority;
mod caller;
mod enrolment;
mod presence;
mod registry;
mod revocation;
mod tokens;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use fleet_platform::unix_ms;
use fleet_proto::{Credential, Token};
use ring::rand::SecureRandom;
use rustls::pki_types::CertificateDer;
use tonic::Status;
use tonic::transport::server::UdsConnectInfo;

pub use self::authority::Authority;
pub use self::caller::{Caller, Items};
use self::presence::{Connected, Presence};
use self::registry::{Holder, Registry};
pub use self::revocation::Revocation;
use crate::store::Store;
use crate::{Error, Settings};

const DAY_MS: u64 = 24 * 3600 * 1000;
/// No token or certificate is good for longer.
const LONGEST_LIFETIME_MS: u64 = 3650 * DAY_MS;

/// The fleet's tokens and credentials, in memory and in the store alike.
pub struct Access {
    store: Store,
    /// The CA, or `None` where nothing listens with TLS.
    pub authority: Option<Authority>,
    /// How long an agent's certificate lasts, in whole seconds as a certificate counts.
    node_lifetime_ms: u64,
    registry: Mutex<Registry>,
    /// `None` unless a reinstalled node may rejoin with a token for any node.
    presence: Option<Presence>,
    /// Held from the checks of a change until it is both committed and in the registry.
    changing: tokio::sync::Mutex<()>,
}

/// Tokens and credentials to add or replace, with the entry for the audit log.
struct Change<'a> {
    tokens: Vec<Token>,
    credentials: Vec<Credential>,
    actor: &'a str,
    action: &'a str,
    detail: String,
}

impl Access {
    /// Reads the tokens and credentials from the store. With TLS, it also finds or makes the CA.
    pub async fn restore(store: Store, settings: &Settings) -> Result<Self, Error> {
        let authority = if settings.tls {
            Some(find_or_make_authority(&store, settings).await?)
        } else {
            None
        };
        let mut registry = Registry::default();
        registry.put(store.tokens().await?, store.credentials().await?);
        let node_lifetime_ms = settings.certificate_lifetime_ms.min(LONGEST_LIFETIME_MS);
        Ok(Self {
            store,
            authority,
            node_lifetime_ms: node_lifetime_ms.next_multiple_of(1000),
            registry: Mutex::new(registry),
            presence: settings
                .rejoin_after
                .map(|wait| Presence::new(wait, Instant::now())),
            changing: tokio::sync::Mutex::new(()),
        })
    }

    /// Identifies a call that came over TLS, by its certificate.
    pub fn holder<T>(&self, call: &tonic::Request<T>) -> Result<Caller, Status> {
        let chain = call.peer_certs();
        self.holder_of(chain.as_ref().and_then(|chain| chain.first()))
    }

    /// Identifies the holder of a certificate that TLS has checked.
    pub fn holder_of(&self, certificate: Option<&CertificateDer<'_>>) -> Result<Caller, Status> {
        let Some(key_id) = certificate.and_then(authority::key_id) else {
            return Err(Status::unauthenticated(
                "that takes a certificate: ask an admin for a token",
            ));
        };
        let Some(known) = self.registry().key(&key_id).cloned() else {
            return Err(Status::unauthenticated(
                "the coordinator does not know this certificate: ask an admin for a token",
            ));
        };
        if known.credential.revoked {
            return Err(caller::revoked());
        }
        if known.credential.expires_unix_ms <= unix_ms() {
            return Err(caller::expired());
        }
        Ok(Caller::Holder(known.credential, known.on_revocation))
    }

    /// Identifies a call that came over the coordinator's Unix socket.
    pub fn owner<T>(call: &tonic::Request<T>) -> Caller {
        let connection = call.extensions().get::<UdsConnectInfo>();
        let peer = connection.and_then(|connection| connection.peer_cred);
        Caller::Owner {
            uid: peer.map(|peer| peer.uid()),
        }
    }

    /// The tokens that can still be used, without their digests, and all credentials.
    pub fn list(&self) -> (Vec<Token>, Vec<Credential>) {
        let registry = self.registry();
        let usable = registry.tokens().filter(|token| tokens::is_usable(token));
        let tokens = usable.map(tokens::without_digest).collect();
        (tokens, registry.credentials().cloned().collect())
    }

    /// Whether a node has a credential, even a revoked or an expired one.
    pub fn knows_node(&self, name: &str) -> bool {
        let node = Holder::Node(name.into());
        self.registry().credentials_of(&node).next().is_some()
    }

    /// Keeps any new key from taking this node's name, for as long as the result is kept.
    pub fn note_connected(&self, node: &str) -> Result<Option<Connected>, Status> {
        let connected = self.presence.as_ref().map(|known| known.connect(node));
        connected.transpose()
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn authority(&self) -> Result<&Authority, Status> {
        self.authority.as_ref().ok_or_else(|| {
            Status::failed_precondition(
                "this coordinator does not listen with TLS, so it has no tokens or certificates",
            )
        })
    }

    /// Stores a change, and only then lets it take effect. The caller holds `changing`.
    async fn commit(&self, change: Change<'_>) -> Result<(), Error> {
        let mut writer = self.store.write().await?;
        for token in &change.tokens {
            writer.save_token(token).await?;
        }
        for credential in &change.credentials {
            writer.save_credential(credential).await?;
        }
        writer
            .audit(change.actor, change.action, &change.detail)
            .await?;
        writer.commit().await?;
        self.registry().put(change.tokens, change.credentials);
        Ok(())
    }
}

/// The site's CA if one is given, or else the one in the store, or else a new one.
async fn find_or_make_authority(store: &Store, settings: &Settings) -> Result<Authority, Error> {
    if let Some(pem) = &settings.site_authority {
        return Authority::of(pem);
    }
    if let Some(pem) = store.authority().await? {
        return Authority::of(&pem);
    }
    let pem = Authority::generate()?;
    let authority = Authority::of(&pem)?;
    let mut writer = store.write().await?;
    writer.save_authority(&pem).await?;
    writer
        .audit("coordinator", "create-ca", &authority.pin.to_string())
        .await?;
    writer.commit().await?;
    Ok(authority)
}

/// Bytes from the system's generator for secrets.
fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    ring::rand::SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| Error::Authority("the system gave no random numbers".into()))?;
    Ok(bytes)
}
