//! Tokens and credentials. The store has the last word on who a key belongs to: a certificate says only that it is held.

mod authority;
mod caller;
mod enrolment;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fleet_platform::unix_ms;
use fleet_proto::digest::{hex, sha256};
use fleet_proto::{Credential, Grant, Invitation, Role, Token, ids};
use ring::rand::SecureRandom;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::transport::server::UdsConnectInfo;

pub use self::authority::Authority;
use self::caller::grant;
pub use self::caller::{Caller, Items};
use crate::store::Store;
use crate::{Error, Settings};

const DAY_MS: u64 = 24 * 3600 * 1000;
const GUESTS_MS: u64 = 10 * 60 * 1000;
const LONGEST_LIFE_MS: u64 = 3650 * DAY_MS;

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    ring::rand::SystemRandom::new()
        .fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|_| Error::Authority("the system gave no random numbers".into()))
}

#[derive(Default)]
struct Known {
    tokens: BTreeMap<String, Token>,
    credentials: HashMap<String, (Credential, CancellationToken)>,
    /// The keys of each node, and of each user.
    keys: HashMap<(bool, String), BTreeSet<String>>,
}

fn owner(grant: Grant) -> (bool, String) {
    (grant.role() == Role::Agent, grant.name)
}

fn is_usable(token: &Token) -> bool {
    !token.revoked && token.uses_left != Some(0) && token.expires_unix_ms > unix_ms()
}

impl Known {
    /// Digests are compared, so the time that this takes says nothing of the secret.
    fn token(&self, whole: &str) -> Option<&Token> {
        let (id, secret) = whole.trim().split_once('.')?;
        self.tokens
            .get(id)
            .filter(|token| token.secret_sha256 == sha256(secret.as_bytes()))
    }

    fn put(&mut self, credential: Credential) {
        self.keys
            .entry(owner(grant(&credential)))
            .or_default()
            .insert(credential.key_id.clone());
        let (known, streams) = self
            .credentials
            .entry(credential.key_id.clone())
            .or_default();
        if credential.revoked {
            streams.cancel();
        }
        *known = credential;
    }

    fn of(&self, is_node: bool, name: &str) -> impl Iterator<Item = &Credential> {
        let keys = self.keys.get(&(is_node, name.into())).into_iter().flatten();
        keys.filter_map(|key| Some(&self.credentials.get(key)?.0))
    }
}

pub enum Revocation {
    Token { id: String, with_certificates: bool },
    Nodes(BTreeSet<String>),
    User(String),
}

pub struct Access {
    store: Store,
    /// `None` where nothing listens with TLS.
    pub authority: Option<Authority>,
    node_lifetime_ms: u64,
    known: Mutex<Known>,
    /// Held from the checks of a change until it is both committed and known.
    changing: tokio::sync::Mutex<()>,
}

impl Access {
    pub async fn restore(store: Store, settings: &Settings) -> Result<Self, Error> {
        let pem = match settings.site_authority.clone().or(store.authority().await?) {
            _ if !settings.tls => None,
            Some(pem) => Some(pem),
            None => {
                let pem = Authority::generate()?;
                let mut writer = store.write().await?;
                writer.save_authority(&pem).await?;
                writer
                    .audit(
                        "coordinator",
                        "create-ca",
                        &Authority::of(&pem)?.pin.to_string(),
                    )
                    .await?;
                writer.commit().await.map(|()| Some(pem))?
            }
        };
        let tokens = store
            .tokens()
            .await?
            .into_iter()
            .map(|token| (token.id.clone(), token))
            .collect();
        let mut known = Known {
            tokens,
            ..Known::default()
        };
        store
            .credentials()
            .await?
            .into_iter()
            .for_each(|credential| known.put(credential));
        let authority = pem.as_deref().map(Authority::of).transpose()?;
        let node_lifetime_ms = settings
            .certificate_lifetime_ms
            .min(LONGEST_LIFE_MS)
            .next_multiple_of(1000);
        Ok(Self {
            store,
            authority,
            node_lifetime_ms,
            known: Mutex::new(known),
            changing: Default::default(),
        })
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn authority(&self) -> Result<&Authority, Status> {
        self.authority.as_ref().ok_or_else(|| {
            Status::failed_precondition(
                "this coordinator does not listen with TLS, so it has no tokens or certificates",
            )
        })
    }

    /// By its certificate, for a call that came over TLS.
    pub fn holder<T>(&self, call: &tonic::Request<T>) -> Result<Caller, Status> {
        self.holder_of(call.peer_certs().as_ref().and_then(|chain| chain.first()))
    }

    /// A viewer's token that could still be traded for a certificate. Browsers and Prometheus give it as a password.
    pub fn is_viewers_token(&self, secret: &str) -> bool {
        let is_viewers = |token: &Token| {
            token
                .grant
                .as_ref()
                .is_some_and(|grant| grant.role() == Role::Viewer)
        };
        self.known()
            .token(secret)
            .is_some_and(|token| is_usable(token) && is_viewers(token))
    }

    pub fn holder_of(
        &self,
        certificate: Option<&rustls::pki_types::CertificateDer<'_>>,
    ) -> Result<Caller, Status> {
        let key_id = certificate.and_then(authority::key_id).ok_or_else(|| {
            Status::unauthenticated("that takes a certificate: ask an admin for a token")
        })?;
        match self.known().credentials.get(&key_id).cloned() {
            None => Err(Status::unauthenticated(
                "the coordinator does not know this certificate: ask an admin for a token",
            )),
            Some((credential, _)) if credential.revoked => Err(caller::revoked()),
            Some((credential, _)) if credential.expires_unix_ms <= unix_ms() => {
                Err(caller::expired())
            }
            Some((credential, streams)) => Ok(Caller::Holder(credential, streams)),
        }
    }

    pub fn owner<T>(call: &tonic::Request<T>) -> Caller {
        Caller::Owner {
            uid: call
                .extensions()
                .get::<UdsConnectInfo>()
                .and_then(|peer| Some(peer.peer_cred?.uid())),
        }
    }

    /// For a coordinator that has never given a token out.
    pub async fn first_invitation(&self) -> Result<Option<Invitation>, Status> {
        if self.authority.is_none() || !self.known().tokens.is_empty() {
            return Ok(None);
        }
        self.invite(
            "coordinator",
            Grant {
                role: Role::Agent.into(),
                ..Grant::default()
            },
            DAY_MS,
            None,
        )
        .await
        .map(Some)
    }

    pub async fn invite_guests(&self, count: u32) -> Result<Invitation, Status> {
        // Only from memory, so that a standing coordinator's store loses nothing if it is used for this.
        *self.known() = Known::default();
        self.invite(
            "coordinator",
            Grant {
                role: Role::Agent.into(),
                ..Grant::default()
            },
            GUESTS_MS,
            Some(count),
        )
        .await
    }

    pub async fn invite(
        &self,
        actor: &str,
        grant: Grant,
        lifetime_ms: u64,
        uses: Option<u32>,
    ) -> Result<Invitation, Status> {
        let ca_pin = self.authority()?.pin.to_string();
        let is_open = grant.role() == Role::Agent && grant.name.is_empty();
        let problem = match () {
            () if grant.role() == Role::Unspecified => "this coordinator does not know that role",
            () if !is_open && ids::check_node_name(&grant.name).is_err() => {
                "give --name one plain word, for whom the token is"
            }
            () if grant.jobs && grant.role() < Role::Operator => {
                "--jobs is for an operator or an admin"
            }
            () if !(1..=LONGEST_LIFE_MS).contains(&lifetime_ms) || uses == Some(0) => {
                "a token is good at least once, and for up to ten years"
            }
            () => "",
        };
        if !problem.is_empty() {
            return Err(Status::invalid_argument(problem));
        }
        let id = hex(&random::<4>()?);
        let secret = hex(&random::<16>()?);
        let token = Token {
            id: id.clone(),
            uses_left: uses.or((!is_open).then_some(1)),
            expires_unix_ms: unix_ms() + lifetime_ms,
            secret_sha256: sha256(secret.as_bytes()),
            grant: Some(grant.clone()),
            revoked: false,
        };
        let _changing = self.changing.lock().await;
        self.change(
            vec![token.clone()],
            Vec::new(),
            [actor, "create-token", &format!("{id}, for the {grant}")],
        )
        .await?;
        let details = Some(Token {
            secret_sha256: Vec::new(),
            ..token
        });
        Ok(Invitation {
            token: format!("{id}.{secret}"),
            ca_pin,
            details,
            ..Invitation::default()
        })
    }

    async fn change(
        &self,
        tokens: Vec<Token>,
        credentials: Vec<Credential>,
        [actor, action, detail]: [&str; 3],
    ) -> Result<(), Error> {
        let mut writer = self.store.write().await?;
        for token in &tokens {
            writer.save_token(token).await?;
        }
        for credential in &credentials {
            writer.save_credential(credential).await?;
        }
        writer.audit(actor, action, detail).await?;
        writer.commit().await?;
        let mut known = self.known();
        known
            .tokens
            .extend(tokens.into_iter().map(|token| (token.id.clone(), token)));
        credentials
            .into_iter()
            .for_each(|credential| known.put(credential));
        Ok(())
    }

    /// The tokens that can still be used, without their digests, and all credentials.
    pub fn list(&self) -> (Vec<Token>, Vec<Credential>) {
        let known = self.known();
        let usable = known.tokens.values().filter(|it| is_usable(it));
        let tokens = usable
            .map(|token| Token {
                secret_sha256: Vec::new(),
                ..token.clone()
            })
            .collect();
        (
            tokens,
            known.credentials.values().map(|it| it.0.clone()).collect(),
        )
    }

    /// Returns how many tokens and certificates that was. A name's own tokens go with its certificates.
    pub async fn revoke(&self, actor: &str, what: &Revocation) -> Result<(usize, usize), Status> {
        let _changing = self.changing.lock().await;
        let names = |grant: Option<&Grant>| match (what, grant.cloned().map(owner)) {
            (Revocation::Nodes(nodes), Some((true, name))) => nodes.contains(&name),
            (Revocation::User(user), Some((false, name))) => *user == name,
            _ => false,
        };
        let (token_id, traded, detail) = match what {
            Revocation::Token {
                id,
                with_certificates,
            } => (Some(id), *with_certificates, format!("token {id}")),
            Revocation::Nodes(nodes) => (
                None,
                false,
                format!("nodes {}", fleet_proto::hostlist::fold(nodes)),
            ),
            Revocation::User(user) => (None, false, format!("user {user}")),
        };
        let (tokens, credentials): (Vec<_>, Vec<_>) = {
            let known = self.known();
            let tokens = known
                .tokens
                .values()
                .filter(|it| Some(&it.id) == token_id || names(it.grant.as_ref()));
            let credentials = known.credentials.values().map(|it| &it.0);
            let credentials = credentials.filter(|it| {
                (traded && Some(&it.token_id) == token_id) || names(it.grant.as_ref())
            });
            (
                tokens
                    .map(|it| Token {
                        revoked: true,
                        ..it.clone()
                    })
                    .collect(),
                credentials
                    .map(|it| Credential {
                        revoked: true,
                        ..it.clone()
                    })
                    .collect(),
            )
        };
        let counts = (tokens.len(), credentials.len());
        if counts == (0, 0) {
            return Err(Status::not_found(format!(
                "nothing was found for {detail}; `fleetctl access` lists all"
            )));
        }
        self.change(
            tokens,
            credentials,
            [
                actor,
                "revoke",
                &format!(
                    "{detail}: {}",
                    fleet_proto::text::count(counts.1, "certificate")
                ),
            ],
        )
        .await?;
        Ok(counts)
    }

    pub fn knows_node(&self, name: &str) -> bool {
        self.known().of(true, name).next().is_some()
    }

    /// Deletes the nodes with their credentials, so that their names can be given again.
    pub async fn forget(&self, actor: &str, nodes: &BTreeSet<String>) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let keys: Vec<_> = {
            let known = self.known();
            nodes
                .iter()
                .flat_map(|node| known.of(true, node))
                .map(|it| it.key_id.clone())
                .collect()
        };
        let mut writer = self.store.write().await?;
        for key_id in &keys {
            writer.delete_credential(key_id).await?;
        }
        for node in nodes {
            writer.forget_node(node).await?;
        }
        writer
            .audit(actor, "forget-nodes", &fleet_proto::hostlist::fold(nodes))
            .await?;
        writer.commit().await?;
        let mut known = self.known();
        keys.iter()
            .filter_map(|key_id| known.credentials.remove(key_id))
            .for_each(|(_, streams)| streams.cancel());
        known
            .keys
            .retain(|(is_node, name), _| !is_node || !nodes.contains(name));
        Ok(())
    }
}
