//! Copies an SQLite store into an empty PostgreSQL database.
//!
//! The target gets the source's own version of the schema, and the next coordinator upgrades it as
//! it would any store. All of it is one transaction, which commits only after every table has been
//! read back and compared.

mod rows;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use futures_util::TryStreamExt;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, query, query_scalar, raw_sql};

use self::rows::{Batch, Checksum};
use self::tables::Table;
use super::database::{Access, NEWEST_SCHEMA, add_tables, migrate_to, schema_version, try_lock};
use super::{Database, Result, sqlite_file};
use crate::Error;

/// What was copied of one table.
pub struct CopiedTable {
    /// The table's name.
    pub name: String,
    /// How many rows it has.
    pub rows: u64,
}

impl Database {
    /// Copies this SQLite store into `target`, and calls `show` as each table is done. The caller
    /// makes sure that no coordinator uses the source.
    pub async fn copy_to(&self, target: &Self, mut show: impl FnMut(CopiedTable)) -> Result<()> {
        let (Self::Sqlite(path), Self::Postgres(_)) = (self, target) else {
            return Err(refusal(
                "only an SQLite store is copied, and only to PostgreSQL",
            ));
        };
        let mut source = sqlite_file::open(path, Access::ReadOnly).await?;
        // One transaction reads all tables as they were at one moment.
        raw_sql("BEGIN").execute(&mut source).await?;
        let version = schema_version(&mut source).await?;
        if !(1..=NEWEST_SCHEMA).contains(&version) {
            return Err(Error::NewerStore(version));
        }

        // If anything fails, the connection is dropped and the server rolls back.
        let mut target = AnyConnection::connect(&target.url(Access::ReadWrite)?).await?;
        raw_sql("SET synchronous_commit = on")
            .execute(&mut target)
            .await?;
        raw_sql("BEGIN").execute(&mut target).await?;
        claim_empty(&mut target).await?;
        check_integrity(&mut source).await?;
        migrate_to(&mut target, "BYTEA", version as usize).await?;

        let tables = tables::in_order_of_filling(&mut source).await?;
        complete_schema(&tables, &mut target).await?;
        // Migrations put rows in some tables, which the source has too.
        for table in tables.iter().rev() {
            execute(&mut target, format!("DELETE FROM {}", table.quoted_name())).await?;
        }
        for table in tables {
            let sent = copy_rows(&table, &mut source, &mut target).await?;
            check_rows(&table, &sent, &mut target).await?;
            // Without statistics, the first queries of a large store would scan it.
            execute(&mut target, format!("ANALYZE {}", table.quoted_name())).await?;
            show(CopiedTable {
                name: table.name,
                rows: sent.rows,
            });
        }
        raw_sql("COMMIT").execute(&mut target).await?;
        target.close().await.ok();
        source.close().await.ok();
        Ok(())
    }
}

fn refusal(why: impl Into<String>) -> Error {
    Error::Transfer(why.into())
}

async fn execute(connection: &mut AnyConnection, statement: String) -> Result<()> {
    raw_sql(AssertSqlSafe(statement))
        .execute(connection)
        .await?;
    Ok(())
}

/// Takes the coordinators' lock, so that one which starts meanwhile waits for the whole store.
async fn claim_empty(target: &mut AnyConnection) -> Result<()> {
    if !try_lock(target).await? {
        return Err(refusal(
            "a coordinator or another copy is using the PostgreSQL database. Give a new, empty one",
        ));
    }
    match tables::names_in_postgres(target).await?.first() {
        Some(table) => Err(refusal(format!(
            "the PostgreSQL database is not empty: it has the table {table:?}. Give a new one"
        ))),
        None => Ok(()),
    }
}

/// A damaged page can hide rows with no error, and they would be missing from the checksum too.
async fn check_integrity(source: &mut AnyConnection) -> Result<()> {
    let verdict: String = query_scalar("PRAGMA quick_check(1)")
        .fetch_one(source)
        .await?;
    if verdict == "ok" {
        return Ok(());
    }
    Err(refusal(format!(
        "the SQLite store is damaged ({verdict:?}). Restore it from a backup"
    )))
}

/// Checks that the source has every table of its schema, and none that the target cannot get.
async fn complete_schema(tables: &[Table], target: &mut AnyConnection) -> Result<()> {
    let in_source: BTreeSet<String> = tables.iter().map(|table| table.name.clone()).collect();
    let required = tables::names_in_postgres(target).await?;
    if let Some(missing) = required.difference(&in_source).next() {
        return Err(refusal(format!(
            "the SQLite store has lost its table {missing:?}. Restore it from a backup"
        )));
    }
    add_tables(target, "BYTEA").await?;
    let known = tables::names_in_postgres(target).await?;
    if let Some(foreign) = in_source.difference(&known).next() {
        return Err(refusal(format!(
            "the SQLite store has a table {foreign:?} that this fleetctl does not know. Use the \
             version that last ran on it, or drop the table from a backup and copy that"
        )));
    }
    Ok(())
}

async fn copy_rows(
    table: &Table,
    source: &mut AnyConnection,
    target: &mut AnyConnection,
) -> Result<Checksum> {
    let mut checksum = Checksum::default();
    let mut batch = Batch::new(table);
    let mut stream = query(AssertSqlSafe(table.select_all())).fetch(source);
    while let Some(row) = stream.try_next().await? {
        let cells = rows::cells_of(&row, table)?;
        checksum.add(&cells);
        batch.add(cells);
        if batch.is_full() {
            batch.send(target).await?;
        }
    }
    batch.send(target).await?;
    Ok(checksum)
}

async fn check_rows(table: &Table, sent: &Checksum, target: &mut AnyConnection) -> Result<()> {
    let mut arrived = Checksum::default();
    let mut stream = query(AssertSqlSafe(table.select_all())).fetch(target);
    while let Some(row) = stream.try_next().await? {
        arrived.add(&rows::cells_of(&row, table)?);
    }
    if arrived == *sent {
        return Ok(());
    }
    Err(refusal(format!(
        "the table {:?} reads back differently from PostgreSQL, with {} rows of {}. Check that \
         the database's encoding is UTF8, and that no trigger changes rows",
        table.name, arrived.rows, sent.rows
    )))
}
