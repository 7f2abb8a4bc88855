//! The SQL of the CA, tokens, credentials and the audit log.

use fleet_proto::text::shorten;
use fleet_proto::{AuditEntry, Credential, Token};
use sqlx::query_scalar;

use super::writer::{Value, encoded, text};
use super::{Result, Store, Writer};

/// The most characters that are kept of each part of an audit entry.
const LONGEST_AUDIT_TEXT: usize = 4000;

impl Writer {
    /// Adds to the audit log. Call it in the transaction of the change itself, so that there is
    /// never one without the other.
    pub async fn audit(&mut self, actor: &str, action: &str, detail: &str) -> Result<()> {
        let number = self.next_number("audit", "number").await?;
        let entry = AuditEntry {
            number: number as u64,
            unix_ms: fleet_platform::unix_ms(),
            actor: shorten(actor, LONGEST_AUDIT_TEXT),
            action: shorten(action, LONGEST_AUDIT_TEXT),
            detail: shorten(detail, LONGEST_AUDIT_TEXT),
        };
        self.execute(
            "INSERT INTO audit VALUES ($1, $2)",
            [number.into(), encoded(&entry)],
        )
        .await
    }

    /// Stores the key and the certificate of a CA that the coordinator has made, as PEM.
    pub(crate) async fn save_authority(&mut self, pem: &str) -> Result<()> {
        // Not `text`, which would cut it short.
        let whole = Value::Text(Some(pem.into()));
        self.execute("INSERT INTO authority VALUES ($1)", [whole])
            .await
    }

    /// Adds a token, or replaces the one with its id.
    pub(crate) async fn save_token(&mut self, token: &Token) -> Result<()> {
        let statement = "INSERT INTO tokens VALUES ($1, $2)
            ON CONFLICT (id) DO UPDATE SET token = $2";
        self.execute(statement, [text(&token.id), encoded(token)])
            .await
    }

    /// Adds a credential, or replaces the one for its key.
    pub(crate) async fn save_credential(&mut self, credential: &Credential) -> Result<()> {
        let statement = "INSERT INTO credentials VALUES ($1, $2)
            ON CONFLICT (key_id) DO UPDATE SET credential = $2";
        self.execute(statement, [text(&credential.key_id), encoded(credential)])
            .await
    }

    /// Deletes a key's credential, after which that key is a stranger's.
    pub(crate) async fn delete_credential(&mut self, key_id: &str) -> Result<()> {
        self.execute("DELETE FROM credentials WHERE key_id = $1", [text(key_id)])
            .await
    }
}

impl Store {
    /// The key and the certificate of the CA that the coordinator made, if it has made one.
    pub(crate) async fn authority(&self) -> Result<Option<String>> {
        Ok(query_scalar("SELECT pem FROM authority")
            .fetch_optional(&self.pool)
            .await?)
    }

    /// Every token that was ever made, usable or not.
    pub(crate) async fn tokens(&self) -> Result<Vec<Token>> {
        self.messages(query_scalar("SELECT token FROM tokens"))
            .await
    }

    /// Every credential, with those that are revoked or have expired.
    pub(crate) async fn credentials(&self) -> Result<Vec<Credential>> {
        self.messages(query_scalar("SELECT credential FROM credentials"))
            .await
    }

    /// The newest `limit` entries of the audit log, oldest first.
    pub async fn audit_log(&self, limit: u32) -> Result<Vec<AuditEntry>> {
        let newest = "SELECT entry FROM audit
            WHERE number > (SELECT MAX(number) FROM audit) - $1 ORDER BY number";
        self.messages(query_scalar(newest).bind(i64::from(limit)))
            .await
    }
}
