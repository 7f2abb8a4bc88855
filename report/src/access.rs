//! The lists of tokens and certificates, and the audit log. Their JSON is a public contract.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fleet_diagnosis::timestamp;
use fleet_proto::access_entry::Entry;
use fleet_proto::text::count;
use fleet_proto::{AccessEntry, AuditEntry, Credential, Grant, Role, Token, hostlist};
use serde_json::{Value, json};

use crate::layout::{Style, Table};
use crate::lists::non_empty;

fn tokens(entries: &[AccessEntry]) -> impl Iterator<Item = &Token> {
    entries.iter().filter_map(|listed| match &listed.entry {
        Some(Entry::Token(token)) => Some(token),
        _ => None,
    })
}

/// The certificates, sorted by role, then by name, then by age.
fn certificates(entries: &[AccessEntry]) -> Vec<&Credential> {
    let mut certificates = Vec::new();
    for listed in entries {
        if let Some(Entry::Credential(certificate)) = &listed.entry {
            certificates.push(certificate);
        }
    }
    certificates.sort_by_key(|certificate| {
        let grant = certificate.grant.as_ref();
        let holder = grant.map(|grant| (Reverse(grant.role), &grant.name));
        (holder, certificate.issued_unix_ms)
    });
    certificates
}

fn role_text(grant: &Grant) -> String {
    let role = grant.role().name();
    if grant.jobs {
        format!("{role}, jobs")
    } else {
        role
    }
}

/// Describes a token as JSON. Its secret is no part of it.
pub fn token_json(token: &Token) -> Value {
    let grant = token.grant.clone().unwrap_or_default();
    json!({
        "id": token.id,
        "role": grant.role().name(),
        "name": non_empty(&grant.name),
        "jobs": grant.jobs,
        "expires": timestamp(token.expires_unix_ms),
        "uses_left": token.uses_left,
    })
}

fn certificate_json(certificate: &Credential) -> Value {
    let grant = certificate.grant.clone().unwrap_or_default();
    json!({
        "key_id": certificate.key_id,
        "role": grant.role().name(),
        "name": grant.name,
        "jobs": grant.jobs,
        "token": certificate.token_id,
        "issued": timestamp(certificate.issued_unix_ms),
        "expires": timestamp(certificate.expires_unix_ms),
        "revoked": certificate.revoked,
    })
}

/// Lists the tokens and the certificates as JSON.
pub fn access_json(entries: &[AccessEntry]) -> Value {
    let tokens: Value = tokens(entries).map(token_json).collect();
    let certificates: Value = certificates(entries)
        .into_iter()
        .map(certificate_json)
        .collect();
    json!({"tokens": tokens, "certificates": certificates})
}

fn token_row(token: &Token) -> [String; 6] {
    let grant = token.grant.clone().unwrap_or_default();
    let state = match token.uses_left {
        Some(uses) => format!("{} left", count(uses, "use")),
        None => "valid".into(),
    };
    [
        "token".into(),
        non_empty(&grant.name).unwrap_or("any new node").into(),
        role_text(&grant),
        token.id.clone(),
        timestamp(token.expires_unix_ms),
        state,
    ]
}

/// Certificates with the same key share a row. Rows sort in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CertificateKey<'a> {
    /// Puts users before nodes.
    is_agent: bool,
    role: String,
    token_id: &'a str,
    state: &'static str,
}

impl<'a> CertificateKey<'a> {
    fn of(certificate: &'a Credential, now_ms: u64) -> Self {
        let grant = certificate.grant.clone().unwrap_or_default();
        let state = if certificate.revoked {
            "revoked"
        } else if certificate.expires_unix_ms <= now_ms {
            "expired"
        } else {
            "valid"
        };
        Self {
            is_agent: grant.role() == Role::Agent,
            role: role_text(&grant),
            token_id: &certificate.token_id,
            state,
        }
    }

    fn row(self, certificates: &[&Credential]) -> [String; 6] {
        let grants = certificates
            .iter()
            .filter_map(|certificate| certificate.grant.as_ref());
        let expiries = certificates
            .iter()
            .map(|certificate| certificate.expires_unix_ms);
        [
            "certificate".into(),
            hostlist::fold(grants.map(|grant| &grant.name)),
            self.role,
            self.token_id.into(),
            timestamp(expiries.min().unwrap_or_default()),
            self.state.into(),
        ]
    }
}

/// Lists the tokens and the certificates as a table. Nodes that joined with the same token share
/// a row, which gives the earliest of their expiry times.
pub fn access_text(entries: &[AccessEntry], now_ms: u64, style: Style) -> String {
    let mut table = Table::new(["Kind", "For", "Role", "Token", "Expires", "State"]);
    for token in tokens(entries) {
        table.add_row(token_row(token));
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for certificate in certificates(entries) {
        let key = CertificateKey::of(certificate, now_ms);
        groups.entry(key).or_default().push(certificate);
    }
    for (key, certificates) in groups {
        table.add_row(key.row(&certificates));
    }
    table.render(style)
}

/// Lists the audit log as JSON.
pub fn audit_json(entries: &[AuditEntry]) -> Value {
    let entry_json = |entry: &AuditEntry| {
        json!({
            "number": entry.number,
            "time": timestamp(entry.unix_ms),
            "actor": entry.actor,
            "action": entry.action,
            "detail": entry.detail,
        })
    };
    entries.iter().map(entry_json).collect()
}

/// Lists the audit log as a table.
pub fn audit_text(entries: &[AuditEntry], style: Style) -> String {
    let mut table = Table::new(["Time", "Who", "Action", "Detail"]);
    for entry in entries {
        table.add_row([
            timestamp(entry.unix_ms),
            entry.actor.clone(),
            entry.action.clone(),
            entry.detail.clone(),
        ]);
    }
    table.render(style)
}
