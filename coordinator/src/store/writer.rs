//! The one connection that writes. On PostgreSQL it also holds the lock, so whoever has lost that cannot write.

use fleet_proto::text::shorten;
use sqlx::any::AnyArguments;
use sqlx::{Any, AnyConnection, AssertSqlSafe, Connection, Row, query, query_scalar, raw_sql};
use tokio::sync::OwnedMutexGuard;

use super::Result;
use crate::Error;

/// Rows go in by powers of two up to this, so that there are few statements to prepare.
const ROWS_A_STATEMENT: usize = 32;
/// In characters. PostgreSQL refuses an index entry of over 2,700 bytes.
const LONGEST_COLUMN: usize = 400;

pub enum Value {
    Number(Option<i64>),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

/// For a column to search by. No text from a node may make the database refuse a batch.
pub fn text(text: &str) -> Value {
    Value::Text(Some(shorten(text, LONGEST_COLUMN).replace('\0', " ")))
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(Some(number))
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        (number as i64).into()
    }
}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

type Query<'a> = sqlx::query::Query<'a, Any, AnyArguments>;

pub fn bind(query: Query<'_>, value: Value) -> Query<'_> {
    match value {
        Value::Number(number) => query.bind(number),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    }
}

pub struct Line {
    connection: Option<AnyConnection>,
    /// To be checked in every transaction, where other coordinators can reach the database.
    epoch: Option<i64>,
    in_transaction: bool,
}

impl Line {
    pub fn new(connection: AnyConnection, epoch: Option<i64>) -> Self {
        Self {
            connection: Some(connection),
            epoch,
            in_transaction: false,
        }
    }

    pub async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await.ok();
        }
    }
}

/// A transaction. One that is dropped is rolled back when the next begins.
pub struct Writer(OwnedMutexGuard<Line>);

impl Writer {
    pub(super) async fn begin(line: OwnedMutexGuard<Line>) -> Result<Self> {
        let mut writer = Self(line);
        if std::mem::replace(&mut writer.0.in_transaction, true) {
            // SQLite has already done so after some errors.
            raw_sql("ROLLBACK").execute(writer.connection()?).await.ok();
        }
        raw_sql("BEGIN").execute(writer.connection()?).await?;
        if let Some(epoch) = writer.0.epoch {
            // The row's lock makes a successor wait for this transaction.
            let check = query("SELECT epoch FROM leader WHERE epoch = $1 FOR SHARE").bind(epoch);
            check
                .fetch_optional(writer.connection()?)
                .await?
                .ok_or(Error::Superseded)?;
        }
        Ok(writer)
    }

    pub(super) fn connection(&mut self) -> Result<&mut AnyConnection> {
        self.0.connection.as_mut().ok_or(Error::Superseded)
    }

    pub async fn commit(mut self) -> Result<()> {
        raw_sql("COMMIT").execute(self.connection()?).await?;
        self.0.in_transaction = false;
        Ok(())
    }

    pub(super) async fn execute<const N: usize>(
        &mut self,
        statement: &'static str,
        values: [Value; N],
    ) -> Result<u64> {
        Ok(values
            .into_iter()
            .fold(query(statement), bind)
            .execute(self.connection()?)
            .await?
            .rows_affected())
    }

    pub(super) async fn next_number(
        &mut self,
        table: &'static str,
        column: &'static str,
    ) -> Result<i64> {
        let statement = AssertSqlSafe(format!(
            "SELECT COALESCE(MAX({column}), 0) + 1 FROM {table}"
        ));
        Ok(query_scalar(statement)
            .fetch_one(self.connection()?)
            .await?)
    }

    /// Returns the numbers that `clause` asks for, if it has a RETURNING.
    pub(super) async fn insert<const N: usize>(
        &mut self,
        table: &'static str,
        rows: Vec<[Value; N]>,
        clause: &'static str,
    ) -> Result<Vec<i64>> {
        let mut rows = rows.into_iter();
        let mut returned = Vec::new();
        while let Some(power) = rows.len().min(ROWS_A_STATEMENT).checked_ilog2() {
            let places = |row: usize| {
                (1..=N)
                    .map(|column| format!("${}", row * N + column))
                    .collect::<Vec<_>>()
                    .join(",")
            };
            let places = (0..1 << power).map(places).collect::<Vec<_>>().join("),(");
            let statement = query(AssertSqlSafe(format!(
                "INSERT INTO {table} VALUES ({places}) {clause}"
            )));
            let statement = rows
                .by_ref()
                .take(1 << power)
                .flatten()
                .fold(statement, bind);
            for row in statement.fetch_all(self.connection()?).await? {
                returned.push(row.try_get(0)?);
            }
        }
        Ok(returned)
    }
}
