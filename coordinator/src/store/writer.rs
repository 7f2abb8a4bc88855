//! The one connection that writes, and its transactions.
//!
//! On PostgreSQL that connection also holds the active coordinator's lock, so whoever has lost the
//! lock cannot write.

use fleet_proto::text::shorten;
use prost::Message;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AssertSqlSafe, Connection, Row, query, query_scalar, raw_sql};
use tokio::sync::OwnedMutexGuard;

use super::Result;
use crate::Error;

/// Rows go in by powers of two up to this, so that there are few statements to prepare.
const MOST_ROWS_PER_STATEMENT: usize = 32;
/// In characters. PostgreSQL refuses an index entry of over 2,700 bytes.
const LONGEST_COLUMN: usize = 400;

/// The value of one column. `None` is NULL, which PostgreSQL needs to know the type of.
pub(super) enum Value {
    Number(Option<i64>),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

/// Text for a column to search by. It is cut and cleaned, so that no text from a node can make the
/// database refuse a batch.
pub(super) fn text(text: &str) -> Value {
    Value::Text(Some(searchable(text)))
}

/// Text as such a column holds it.
pub(super) fn searchable(text: &str) -> String {
    shorten(text, LONGEST_COLUMN).replace('\0', " ")
}

/// A protobuf message, for the column that holds the fact itself.
pub(super) fn encoded(message: &impl Message) -> Value {
    Value::Bytes(message.encode_to_vec())
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(Some(number))
    }
}

/// Neither database has unsigned numbers, so the upper half of the range is stored as negative.
impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Number(Some(number as i64))
    }
}

fn bind(query: Query<'_, Any, AnyArguments>, value: Value) -> Query<'_, Any, AnyArguments> {
    match value {
        Value::Number(number) => query.bind(number),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    }
}

/// The connection that all writes go through.
pub(super) struct WriteConnection {
    /// `None` once the store is closed.
    connection: Option<AnyConnection>,
    /// Where other coordinators can reach the database, each transaction checks that this is still
    /// the store's epoch.
    epoch: Option<i64>,
    /// Set from BEGIN until COMMIT, and so still set after a transaction that was dropped.
    in_transaction: bool,
}

impl WriteConnection {
    pub(super) fn new(connection: AnyConnection, epoch: Option<i64>) -> Self {
        Self {
            connection: Some(connection),
            epoch,
            in_transaction: false,
        }
    }

    pub(super) async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await.ok();
        }
    }
}

/// A transaction. One that is dropped before its commit is rolled back when the next begins.
pub struct Writer {
    guard: OwnedMutexGuard<WriteConnection>,
}

impl Writer {
    pub(super) async fn begin(guard: OwnedMutexGuard<WriteConnection>) -> Result<Self> {
        let mut writer = Self { guard };
        if writer.guard.in_transaction {
            // This fails if SQLite has rolled back by itself, as it does after some errors.
            raw_sql("ROLLBACK").execute(writer.connection()?).await.ok();
        }
        writer.guard.in_transaction = true;
        raw_sql("BEGIN").execute(writer.connection()?).await?;
        if let Some(epoch) = writer.guard.epoch {
            // The row's lock makes a successor wait for this transaction.
            let check = query("SELECT epoch FROM leader WHERE epoch = $1 FOR SHARE").bind(epoch);
            if check.fetch_optional(writer.connection()?).await?.is_none() {
                return Err(Error::Superseded);
            }
        }
        Ok(writer)
    }

    pub(super) fn connection(&mut self) -> Result<&mut AnyConnection> {
        self.guard.connection.as_mut().ok_or(Error::Superseded)
    }

    /// Ends the transaction. Once this has returned, its changes outlast a power cut.
    pub async fn commit(mut self) -> Result<()> {
        raw_sql("COMMIT").execute(self.connection()?).await?;
        self.guard.in_transaction = false;
        Ok(())
    }

    /// Runs a statement, with `values` for `$1`, `$2` and so on.
    pub(super) async fn execute<const N: usize>(
        &mut self,
        statement: &'static str,
        values: [Value; N],
    ) -> Result<()> {
        let statement = values.into_iter().fold(query(statement), bind);
        statement.execute(self.connection()?).await?;
        Ok(())
    }

    /// The number after the largest in a column. With one writer, no one else can take it.
    pub(super) async fn next_number(
        &mut self,
        table: &'static str,
        column: &'static str,
    ) -> Result<i64> {
        let statement = format!("SELECT COALESCE(MAX({column}), 0) + 1 FROM {table}");
        Ok(query_scalar(AssertSqlSafe(statement))
            .fetch_one(self.connection()?)
            .await?)
    }

    /// Inserts rows, many to a statement, with `clause` at the end of each statement.
    ///
    /// If `clause` has a RETURNING, this returns the numbers that it asks for.
    pub(super) async fn insert<const COLUMNS: usize>(
        &mut self,
        table: &'static str,
        rows: Vec<[Value; COLUMNS]>,
        clause: &'static str,
    ) -> Result<Vec<i64>> {
        let mut rows = rows.into_iter();
        let mut returned = Vec::new();
        while rows.len() > 0 {
            let count: usize = 1 << rows.len().min(MOST_ROWS_PER_STATEMENT).ilog2();
            let placeholders = placeholders(count, COLUMNS);
            let statement = format!("INSERT INTO {table} VALUES {placeholders} {clause}");
            let values = rows.by_ref().take(count).flatten();
            let statement = values.fold(query(AssertSqlSafe(statement)), bind);
            for row in statement.fetch_all(self.connection()?).await? {
                returned.push(row.try_get(0)?);
            }
        }
        Ok(returned)
    }
}

/// Gives `($1,$2),($3,$4)` for two rows of two columns.
fn placeholders(rows: usize, columns: usize) -> String {
    let all: Vec<_> = (1..=rows * columns)
        .map(|number| format!("${number}"))
        .collect();
    let by_row: Vec<_> = all
        .chunks(columns)
        .map(|row| format!("({})", row.join(",")))
        .collect();
    by_row.join(",")
}
