//! Trading a token for a certificate, and renewing one.

use fleet_platform::unix_ms;
use fleet_proto::{Credential, EnrolRequest, Enrolment, Grant, Role, Token, ids};
use tonic::Status;

use super::authority::Applicant;
use super::caller::{self, Caller, grant};
use super::{Access, DAY_MS, Known};

/// A user's certificate is not renewed.
const USER_LIFETIME_MS: u64 = 365 * DAY_MS;

impl Known {
    /// What the token gives to that key, with the token as it is afterwards and the credentials that this replaces.
    fn admit(
        &self,
        request: &EnrolRequest,
        key_id: &str,
        now_ms: u64,
    ) -> Result<(Grant, Token, Vec<Credential>), Status> {
        let token = self.token(&request.token);
        let refuse = |why: &str| {
            Status::unauthenticated(format!(
                "this token {why}: `fleetctl token` makes a new one"
            ))
        };
        let mut token = token.cloned().ok_or_else(|| refuse("is not known"))?;
        let earlier = self.credentials.get(key_id).map(|it| &it.0);
        // Its holder never got the answer.
        let is_retry = earlier.is_some_and(|it| it.token_id == token.id && !it.revoked);
        match () {
            () if token.revoked => return Err(refuse("is revoked")),
            () if token.expires_unix_ms <= now_ms => return Err(refuse("has expired")),
            () if is_retry => {}
            () if token.uses_left == Some(0) => return Err(refuse("is spent")),
            () => token.uses_left = token.uses_left.map(|left| left - 1),
        }

        let offered = token.grant.clone().unwrap_or_default();
        let is_node = offered.role() == Role::Agent;
        let is_open = offered.name.is_empty();
        let given = Grant {
            name: if is_open {
                request.node.clone()
            } else {
                offered.name.clone()
            },
            ..offered.clone()
        };
        if request.node != if is_node { &*given.name } else { "" } || given.name.is_empty() {
            return Err(Status::permission_denied(format!(
                "this token is for the {offered}"
            )));
        }
        ids::check_node_name(&given.name).map_err(Status::permission_denied)?;
        if earlier
            .is_some_and(|it| it.revoked || super::owner(grant(it)) != super::owner(given.clone()))
        {
            return Err(Status::permission_denied(
                "this key is revoked, or someone else's: delete its file and try again",
            ));
        }
        let others: Vec<_> = self
            .of(true, &given.name)
            .filter(|it| is_node && it.key_id != key_id)
            .collect();
        if is_open
            && earlier.is_none()
            && others
                .iter()
                .any(|it| it.revoked || it.expires_unix_ms > now_ms)
        {
            return Err(Status::permission_denied(format!(
                "another agent has joined as {0}. Give this one its own --name, or if it replaces that one, use `fleetctl token --name {0}` or `fleetctl forget {0}`",
                given.name
            )));
        }
        Ok((
            given,
            token,
            others
                .into_iter()
                .map(|it| Credential {
                    revoked: true,
                    ..it.clone()
                })
                .collect(),
        ))
    }
}

impl Access {
    fn certify(
        &self,
        applicant: &Applicant,
        grant: Grant,
        token_id: String,
    ) -> Result<(Credential, Enrolment), Status> {
        // A certificate counts in seconds.
        let issued_unix_ms = unix_ms() / 1000 * 1000;
        let expires_unix_ms = issued_unix_ms
            + if grant.role() == Role::Agent {
                self.node_lifetime_ms
            } else {
                USER_LIFETIME_MS
            };
        let certificates = self
            .authority()?
            .sign(applicant, &grant.name, expires_unix_ms)?;
        let credential = Credential {
            key_id: applicant.key_id(),
            grant: Some(grant),
            token_id,
            issued_unix_ms,
            expires_unix_ms,
            revoked: false,
        };
        Ok((
            credential.clone(),
            Enrolment {
                certificates,
                credential: Some(credential),
            },
        ))
    }

    pub async fn enrol(&self, request: &EnrolRequest, from: &str) -> Result<Enrolment, Status> {
        let applicant = Applicant::of(&request.signing_request)?;
        // A stranger is turned away before they can keep anyone waiting.
        self.known()
            .admit(request, &applicant.key_id(), unix_ms())?;
        let _changing = self.changing.lock().await;
        let (given, token, mut credentials) =
            self.known()
                .admit(request, &applicant.key_id(), unix_ms())?;
        let (credential, enrolment) = self.certify(&applicant, given.clone(), token.id.clone())?;
        let detail = format!(
            "the {given}, from {from}, with token {} and key {}",
            token.id,
            &credential.key_id[..16]
        );
        credentials.push(credential);
        self.change(vec![token], credentials, [&given.name, "enrol", &detail])
            .await?;
        Ok(enrolment)
    }

    /// The key stays, so that a store restored from before a renewal still knows the node.
    pub async fn renew(
        &self,
        caller: &Caller,
        signing_request: &[u8],
    ) -> Result<Enrolment, Status> {
        let applicant = Applicant::of(signing_request)?;
        let _changing = self.changing.lock().await;
        let old = match caller {
            Caller::Holder(_, streams) if streams.is_cancelled() => return Err(caller::revoked()),
            Caller::Holder(old, _)
                if grant(old).role() == Role::Agent && old.key_id == applicant.key_id() =>
            {
                old
            }
            _ => {
                return Err(Status::permission_denied(
                    "only an agent renews a certificate, and only its own",
                ));
            }
        };
        if unix_ms()
            < old.issued_unix_ms + old.expires_unix_ms.saturating_sub(old.issued_unix_ms) / 4
        {
            return Err(Status::failed_precondition("this certificate is still new"));
        }
        let (credential, enrolment) = self.certify(&applicant, grant(old), old.token_id.clone())?;
        self.change(
            Vec::new(),
            vec![credential],
            [
                &grant(old).name,
                "renew",
                &format!("key {}", &old.key_id[..16]),
            ],
        )
        .await?;
        Ok(enrolment)
    }
}
