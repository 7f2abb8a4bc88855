//! The SQL of the CA, tokens, credentials and the audit log.

use fleet_proto::{AuditEntry, Credential, Token};
use prost::Message;
use sqlx::query_scalar;

use super::writer::{Value, text};
use super::{Result, Store, Writer, decoded};

impl Writer {
    /// In the transaction of the change itself, so that there is never one without the other.
    pub async fn audit(&mut self, actor: &str, action: &str, detail: &str) -> Result<()> {
        let number = self.next_number("audit", "number").await? as u64;
        let [actor, action, detail] =
            [actor, action, detail].map(|it| fleet_proto::text::shorten(it, 4000));
        let entry = AuditEntry {
            number,
            unix_ms: fleet_platform::unix_ms(),
            actor,
            action,
            detail,
        };
        self.execute(
            "INSERT INTO audit VALUES ($1, $2)",
            [number.into(), entry.encode_to_vec().into()],
        )
        .await
        .map(drop)
    }

    pub async fn save_authority(&mut self, pem: &str) -> Result<()> {
        self.execute(
            "INSERT INTO authority VALUES ($1)",
            [Value::Text(Some(pem.into()))],
        )
        .await
        .map(drop)
    }

    pub async fn save_token(&mut self, token: &Token) -> Result<()> {
        let statement =
            "INSERT INTO tokens VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET token = $2";
        self.execute(statement, [text(&token.id), token.encode_to_vec().into()])
            .await
            .map(drop)
    }

    pub async fn save_credential(&mut self, credential: &Credential) -> Result<()> {
        let statement = "INSERT INTO credentials VALUES ($1, $2) ON CONFLICT (key_id) DO UPDATE SET credential = $2";
        self.execute(
            statement,
            [text(&credential.key_id), credential.encode_to_vec().into()],
        )
        .await
        .map(drop)
    }

    pub async fn delete_credential(&mut self, key_id: &str) -> Result<()> {
        self.execute("DELETE FROM credentials WHERE key_id = $1", [text(key_id)])
            .await
            .map(drop)
    }
}

impl Store {
    /// The key and the certificate of the CA that the coordinator made, if it has.
    pub async fn authority(&self) -> Result<Option<String>> {
        Ok(query_scalar("SELECT pem FROM authority")
            .fetch_optional(&self.pool)
            .await?)
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        decoded(
            query_scalar("SELECT token FROM tokens")
                .fetch_all(&self.pool)
                .await?,
        )
    }

    pub async fn credentials(&self) -> Result<Vec<Credential>> {
        decoded(
            query_scalar("SELECT credential FROM credentials")
                .fetch_all(&self.pool)
                .await?,
        )
    }

    /// The newest so many, oldest first.
    pub async fn audit_log(&self, limit: u32) -> Result<Vec<AuditEntry>> {
        let newest = "SELECT entry FROM audit WHERE number > (SELECT MAX(number) FROM audit) - $1 ORDER BY number";
        decoded(
            query_scalar(newest)
                .bind(i64::from(limit))
                .fetch_all(&self.pool)
                .await?,
        )
    }
}
