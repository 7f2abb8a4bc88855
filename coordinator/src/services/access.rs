//! The service for joining, and for admins.

use fleet_platform::unix_ms;
use fleet_proto::access_entry::Entry;
use fleet_proto::revoke_request::What;
use fleet_proto::*;
use fleet_rpc::access_server::Access;
use tonic::{Code, Request as Call, Status};

use super::{Answer, Services, items, row_limit, to_the_end};
use crate::access::{Caller, Items, Revocation};
use crate::error::invalid_argument;

#[tonic::async_trait]
impl Access for Services {
    type ListAccessStream = Items<AccessEntry>;
    type ListAuditStream = Items<AuditEntry>;

    async fn enrol(&self, call: Call<EnrolRequest>) -> Answer<Enrolment> {
        let from = call
            .remote_addr()
            .map_or("this machine".into(), |address| address.ip().to_string());
        let access = self.access.clone();
        to_the_end(async move {
            let outcome = access.enrol(call.get_ref(), &from).await;
            outcome.inspect_err(|refusal| match refusal.code() {
                // A node that waits for its name asks every few seconds, and logs that itself.
                Code::Unavailable => tracing::debug!(from, "not yet: {}", refusal.message()),
                _ => tracing::warn!(from, "refused to enrol: {}", refusal.message()),
            })
        })
        .await
    }

    async fn renew(&self, call: Call<RenewRequest>) -> Answer<Enrolment> {
        let caller = self.caller(&call)?;
        let access = self.access.clone();
        to_the_end(async move { access.renew(&caller, &call.get_ref().signing_request).await })
            .await
    }

    async fn greet(&self, call: Call<GreetRequest>) -> Answer<Greeting> {
        let credential = match self.caller(&call)? {
            Caller::Holder(credential, _) => Some(credential),
            _ => None,
        };
        Ok(tonic::Response::new(Greeting {
            credential,
            unix_ms: unix_ms(),
            version: env!("CARGO_PKG_VERSION").into(),
        }))
    }

    async fn create_token(&self, call: Call<CreateTokenRequest>) -> Answer<Invitation> {
        let caller = self.caller(&call)?.with_role(Role::Admin)?;
        let services = self.clone();
        let CreateTokenRequest {
            grant,
            lifetime_ms,
            uses,
        } = call.into_inner();
        to_the_end(async move {
            let actor = caller.name("");
            let grant = grant.unwrap_or_default();
            let invitation = services
                .access
                .invite(&actor, grant, lifetime_ms, uses)
                .await?;
            Ok(Invitation {
                address: services.public_address.to_string(),
                ..invitation
            })
        })
        .await
    }

    async fn list_access(&self, call: Call<ListAccessRequest>) -> Answer<Items<AccessEntry>> {
        let caller = self.caller(&call)?.with_role(Role::Admin)?;
        let (tokens, credentials) = self.access.list();
        let tokens = tokens.into_iter().map(Entry::Token);
        let credentials = credentials.into_iter().map(Entry::Credential);
        let entries = tokens
            .chain(credentials)
            .map(|entry| AccessEntry { entry: Some(entry) });
        Ok(items(&caller, entries.collect()))
    }

    async fn revoke(&self, call: Call<RevokeRequest>) -> Answer<Revoked> {
        let caller = self.caller(&call)?.with_role(Role::Admin)?;
        let access = self.access.clone();
        let RevokeRequest {
            what,
            with_certificates,
        } = call.into_inner();
        let what = what.ok_or_else(|| Status::invalid_argument("name a token, nodes or a user"))?;
        let what = match what {
            // Someone may paste the whole token, whose secret is not for the audit log.
            What::TokenId(id) => Revocation::Token {
                id: id.split('.').next().unwrap_or("").into(),
                with_certificates,
            },
            What::Nodes(nodes) => {
                Revocation::Nodes(Selection::parse_names(&nodes).map_err(invalid_argument)?)
            }
            What::User(user) => Revocation::User(user),
        };
        to_the_end(async move {
            let (tokens, certificates) = access.revoke(&caller.name(""), &what).await?;
            Ok(Revoked {
                tokens: tokens as u32,
                certificates: certificates as u32,
            })
        })
        .await
    }

    async fn list_audit(&self, call: Call<ListAuditRequest>) -> Answer<Items<AuditEntry>> {
        let caller = self.caller(&call)?.with_role(Role::Admin)?;
        let entries = self
            .store
            .audit_log(row_limit(call.into_inner().limit))
            .await?;
        Ok(items(&caller, entries))
    }
}
