//! The lists of tokens and certificates, and the audit log. Their JSON is a public contract, as the report's is.

use std::collections::BTreeMap;

use fleet_diagnosis::timestamp;
use fleet_proto::access_entry::Entry;
use fleet_proto::{AccessEntry, AuditEntry, Credential, Grant, Role, Token, hostlist, text};
use serde_json::{Value, json};

use crate::layout::Style;

fn parted(entries: &[AccessEntry]) -> (Vec<&Token>, Vec<&Credential>) {
    let mut tokens = Vec::new();
    let mut credentials = Vec::new();
    for entry in entries.iter().filter_map(|it| it.entry.as_ref()) {
        match entry {
            Entry::Token(token) => tokens.push(token),
            Entry::Credential(credential) => credentials.push(credential),
        }
    }
    credentials.sort_by_cached_key(|it| {
        (
            it.grant.clone().map(|grant| (-grant.role, grant.name)),
            it.issued_unix_ms,
        )
    });
    (tokens, credentials)
}

fn role(grant: &Grant) -> String {
    grant.role().name() + if grant.jobs { ", jobs" } else { "" }
}

pub fn token_json(token: &Token) -> Value {
    let grant = token.grant.clone().unwrap_or_default();
    json!({
        "id": token.id, "role": grant.role().name(), "name": Some(&grant.name).filter(|it| !it.is_empty()), "jobs": grant.jobs,
        "expires": timestamp(token.expires_unix_ms), "uses_left": token.uses_left,
    })
}

pub fn access_json(entries: &[AccessEntry]) -> Value {
    let certificate = |it: &Credential| {
        let grant = it.grant.clone().unwrap_or_default();
        json!({
            "key_id": it.key_id, "role": grant.role().name(), "name": grant.name, "jobs": grant.jobs, "token": it.token_id,
            "issued": timestamp(it.issued_unix_ms), "expires": timestamp(it.expires_unix_ms), "revoked": it.revoked,
        })
    };
    let (tokens, credentials) = parted(entries);
    json!({"tokens": tokens.into_iter().map(token_json).collect::<Value>(), "certificates": credentials.into_iter().map(certificate).collect::<Value>()})
}

/// Nodes that came in by one token share a row, with the first of their expiries.
pub fn access_text(entries: &[AccessEntry], now_ms: u64, style: Style) -> String {
    let (tokens, credentials) = parted(entries);
    let mut rows: Vec<_> = tokens
        .iter()
        .map(|token| {
            let grant = token.grant.clone().unwrap_or_default();
            let uses = token
                .uses_left
                .map(|left| text::count(left, "use") + " left");
            let name = if grant.name.is_empty() {
                "any new node"
            } else {
                &grant.name
            };
            [
                "token".into(),
                name.into(),
                role(&grant),
                token.id.clone(),
                timestamp(token.expires_unix_ms),
                uses.unwrap_or("valid".into()),
            ]
        })
        .collect();
    let mut groups = BTreeMap::<_, (Vec<_>, u64)>::new();
    for it in credentials {
        let grant = it.grant.clone().unwrap_or_default();
        let state = if it.revoked {
            "revoked"
        } else if it.expires_unix_ms <= now_ms {
            "expired"
        } else {
            "valid"
        };
        let group = groups
            .entry((
                grant.role() == Role::Agent,
                role(&grant),
                &it.token_id,
                state,
            ))
            .or_insert((Vec::new(), u64::MAX));
        group.0.push(grant.name);
        group.1 = group.1.min(it.expires_unix_ms);
    }
    rows.extend(
        groups
            .into_iter()
            .map(|((_, role, token, state), (names, expires_ms))| {
                [
                    "certificate".into(),
                    hostlist::fold(names),
                    role,
                    token.clone(),
                    timestamp(expires_ms),
                    state.into(),
                ]
            }),
    );
    style.table(
        ["WHAT", "FOR", "ROLE", "TOKEN", "EXPIRES", "STATE"],
        1,
        rows.into_iter().map(|row| (row, None)),
    )
}

pub fn audit_json(entries: &[AuditEntry]) -> Value {
    let describe = |it: &AuditEntry| json!({"number": it.number, "time": timestamp(it.unix_ms), "actor": it.actor, "action": it.action, "detail": it.detail});
    entries.iter().map(describe).collect()
}

pub fn audit_text(entries: &[AuditEntry], style: Style) -> String {
    let row = |it: &AuditEntry| {
        (
            [
                timestamp(it.unix_ms),
                it.actor.clone(),
                it.action.clone(),
                it.detail.clone(),
            ],
            None,
        )
    };
    style.table(["TIME", "WHO", "DID", "DETAIL"], 3, entries.iter().map(row))
}
