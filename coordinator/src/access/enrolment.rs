//! Trading a token for a certificate, and renewing one.

use std::time::Instant;

use fleet_platform::unix_ms;
use fleet_proto::{Credential, EnrolRequest, Enrolment, Grant, Role, Token, ids, text};
use tonic::Status;

use super::authority::Applicant;
use super::caller::{self, Caller, grant};
use super::presence::Replacing;
use super::registry::{Holder, Registry};
use super::{Access, Change, DAY_MS};

/// A user's certificate lasts this long, and is not renewed.
const USER_LIFETIME_MS: u64 = 365 * DAY_MS;
/// How many characters of a key's id the audit log gives.
const KEY_ID_SHOWN: usize = 16;

/// What follows from accepting a token.
struct Admission {
    /// What the new certificate allows.
    grant: Grant,
    /// The token, with this use counted.
    token: Token,
    /// The node's credential so far, marked as revoked: a node has one key at a time.
    replaced: Vec<Credential>,
    /// The token is for any node, and another key has the name.
    name_is_taken: bool,
}

/// Decides whether a request gets a certificate for the key with that id. It changes nothing.
fn admit(registry: &Registry, request: &EnrolRequest, key_id: &str) -> Result<Admission, Status> {
    let now_ms = unix_ms();
    let earlier = registry.key(key_id).map(|known| &known.credential);
    let token = use_token(registry.token(&request.token), earlier, now_ms)?;
    let offered = token.grant.clone().unwrap_or_default();
    let given = grant_for(&offered, &request.node)?;
    let holder = Holder::of(&given);
    if earlier.is_some_and(|earlier| earlier.revoked || Holder::of(&grant(earlier)) != holder) {
        return Err(Status::permission_denied(
            "this key is revoked, or someone else's: delete its file and try again",
        ));
    }

    let mut others = Vec::new();
    if let Holder::Node(_) = holder {
        let of_node = registry.credentials_of(&holder);
        others.extend(of_node.filter(|other| other.key_id != key_id));
    }
    let holds_name = |other: &&Credential| other.revoked || other.expires_unix_ms > now_ms;
    let name_is_taken =
        offered.name.is_empty() && earlier.is_none() && others.iter().any(holds_name);
    let in_force = others.into_iter().filter(|other| !other.revoked);
    let replaced = in_force.map(|other| Credential {
        revoked: true,
        ..other.clone()
    });
    Ok(Admission {
        grant: given,
        token,
        replaced: replaced.collect(),
        name_is_taken,
    })
}

/// Checks a token, and returns it with one use fewer. `earlier` is the key's credential, if any.
fn use_token(
    token: Option<&Token>,
    earlier: Option<&Credential>,
    now_ms: u64,
) -> Result<Token, Status> {
    let refuse = |why: &str| {
        let message = format!("this token {why}: `fleetctl token` makes a new one");
        Err(Status::unauthenticated(message))
    };
    let Some(token) = token else {
        return refuse("is not known");
    };
    if token.revoked {
        return refuse("is revoked");
    }
    if token.expires_unix_ms <= now_ms {
        return refuse("has expired");
    }
    // The key's holder never got the first answer, so to ask again costs no second use.
    if earlier.is_some_and(|earlier| earlier.token_id == token.id && !earlier.revoked) {
        return Ok(token.clone());
    }
    if token.uses_left == Some(0) {
        return refuse("is spent");
    }
    Ok(Token {
        uses_left: token.uses_left.map(|left| left - 1),
        ..token.clone()
    })
}

/// What a token gives to a request that names that node. A user's request names none.
fn grant_for(offered: &Grant, node: &str) -> Result<Grant, Status> {
    let mut given = offered.clone();
    if given.name.is_empty() {
        given.name = node.into();
    }
    let expected_node = if given.role() == Role::Agent {
        given.name.as_str()
    } else {
        ""
    };
    if node != expected_node || given.name.is_empty() {
        return Err(Status::permission_denied(format!(
            "this token is for the {offered}"
        )));
    }
    ids::check_node_name(&given.name).map_err(|why| Status::permission_denied(why.to_string()))?;
    Ok(given)
}

impl Access {
    /// Trades a token for a certificate. `from` is the caller's address, for the audit log.
    pub async fn enrol(&self, request: &EnrolRequest, from: &str) -> Result<Enrolment, Status> {
        let applicant = Applicant::of(&request.signing_request)?;
        let key_id = applicant.key_id();
        // A stranger is turned away before they can keep anyone waiting for the lock.
        admit(&self.registry(), request, &key_id)?;
        let _changing = self.changing.lock().await;
        let admission = admit(&self.registry(), request, &key_id)?;
        let replacing = self.reserve_name(&admission)?;
        let Admission {
            grant,
            token,
            replaced,
            ..
        } = admission;

        let credential = self.new_credential(&applicant, grant.clone(), token.id.clone());
        let enrolment = self.certify(&applicant, &credential)?;
        let mut action = "enrol";
        let mut detail = format!(
            "the {grant}, from {from}, with token {} and key {key_id:.KEY_ID_SHOWN$}",
            token.id
        );
        for old in &replaced {
            detail += &format!("; key {:.KEY_ID_SHOWN$} is revoked", old.key_id);
        }
        if let Some(replacing) = &replacing {
            let offline = text::duration(replacing.offline.as_millis() as u64);
            action = "rejoin";
            detail += &format!("; the node was offline for at least {offline}");
        }
        let mut credentials = replaced;
        credentials.push(credential);
        let change = Change {
            tokens: vec![token],
            credentials,
            actor: &grant.name,
            action,
            detail,
        };
        self.commit(change).await?;

        if replacing.is_some() {
            tracing::info!(node = grant.name, from, "a new key has taken over its name");
        }
        if let Some(presence) = &self.presence
            && grant.role() == Role::Agent
        {
            presence.note_enrolled(&grant.name, Instant::now());
        }
        Ok(enrolment)
    }

    /// A token for any node takes over a name that is in use only with `--rejoin-after`, and never
    /// one that is revoked. The result keeps the old agent out until its key is revoked.
    fn reserve_name(&self, admission: &Admission) -> Result<Option<Replacing>, Status> {
        if !admission.name_is_taken {
            return Ok(None);
        }
        let name = &admission.grant.name;
        // Each enrolment leaves one key in force, so a node with none was revoked by an admin.
        if admission.replaced.is_empty() {
            return Err(Status::permission_denied(format!(
                "another agent has joined as {name}, and was revoked. To let the node back in, use \
                 `fleetctl token --name {name}` or `fleetctl forget {name}`"
            )));
        }
        let Some(presence) = &self.presence else {
            return Err(Status::permission_denied(format!(
                "another agent has joined as {name}. Give this one its own --name, or if it \
                 replaces that one, use `fleetctl token --name {name}` or `fleetctl forget \
                 {name}`. The coordinator's --rejoin-after allows that for every node"
            )));
        };
        presence.replace(name, Instant::now()).map(Some)
    }

    /// Gives an agent a new certificate for the key that it has.
    ///
    /// The key stays, so that a store restored from before a renewal still knows the node.
    pub async fn renew(
        &self,
        caller: &Caller,
        signing_request: &[u8],
    ) -> Result<Enrolment, Status> {
        let applicant = Applicant::of(signing_request)?;
        let _changing = self.changing.lock().await;
        let old = renewable_credential(caller, &applicant)?;
        let grant = grant(old);

        let credential = self.new_credential(&applicant, grant.clone(), old.token_id.clone());
        let enrolment = self.certify(&applicant, &credential)?;
        let change = Change {
            tokens: Vec::new(),
            credentials: vec![credential],
            actor: &grant.name,
            action: "renew",
            detail: format!("key {:.KEY_ID_SHOWN$}", old.key_id),
        };
        self.commit(change).await?;
        Ok(enrolment)
    }

    fn new_credential(&self, applicant: &Applicant, grant: Grant, token_id: String) -> Credential {
        let lifetime_ms = match grant.role() {
            Role::Agent => self.node_lifetime_ms,
            _ => USER_LIFETIME_MS,
        };
        // A certificate counts in whole seconds, and its credential has to end when it does.
        let issued_unix_ms = unix_ms() / 1000 * 1000;
        Credential {
            key_id: applicant.key_id(),
            grant: Some(grant),
            token_id,
            issued_unix_ms,
            expires_unix_ms: issued_unix_ms + lifetime_ms,
            revoked: false,
        }
    }

    /// Signs the certificate that goes with a credential.
    fn certify(&self, applicant: &Applicant, credential: &Credential) -> Result<Enrolment, Status> {
        let name = grant(credential).name;
        Ok(Enrolment {
            certificates: self
                .authority()?
                .sign(applicant, &name, credential.expires_unix_ms)?,
            credential: Some(credential.clone()),
        })
    }
}

/// The caller's credential, if they may renew it for that key now.
fn renewable_credential<'a>(
    caller: &'a Caller,
    applicant: &Applicant,
) -> Result<&'a Credential, Status> {
    let not_allowed =
        || Status::permission_denied("only an agent renews a certificate, and only its own");
    let Caller::Holder(credential, on_revocation) = caller else {
        return Err(not_allowed());
    };
    if on_revocation.is_cancelled() {
        return Err(caller::revoked());
    }
    if grant(credential).role() != Role::Agent || credential.key_id != applicant.key_id() {
        return Err(not_allowed());
    }
    // Each renewal is a write and an entry in the audit log, so an agent may not ask all the time.
    let lifetime_ms = credential
        .expires_unix_ms
        .saturating_sub(credential.issued_unix_ms);
    if unix_ms() < credential.issued_unix_ms + lifetime_ms / 4 {
        return Err(Status::failed_precondition("this certificate is still new"));
    }
    Ok(credential)
}
