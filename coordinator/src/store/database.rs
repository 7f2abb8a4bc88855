//! Where the store is, and how a coordinator becomes its only writer.

use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sqlx::{AnyConnection, AssertSqlSafe, Connection, query, query_scalar, raw_sql};

use super::{Result, sqlite_file};
use crate::Error;

/// Entry N takes a store from schema N to N + 1. A released entry never changes. PostgreSQL gets
/// BYTEA where an entry says BLOB.
pub(super) const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];
/// This schema has the same tables as the first, and may have bundles in `events`. A store takes
/// its number only with its first bundle, so that until then the first release can open it.
pub(super) const SCHEMA_WITH_BUNDLES: i64 = 2;
/// A store with a higher number than this is refused.
pub(super) const NEWEST_SCHEMA: i64 = SCHEMA_WITH_BUNDLES;
/// Tables that earlier releases can ignore. They raise no schema's number, so that a site can go
/// back to such a release with its store.
const ADDED_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS clock_spans (first_ms BIGINT PRIMARY KEY, last_ms BIGINT NOT NULL)";
/// PostgreSQL's advisory lock that the active coordinator holds: "fleetctl" in ASCII.
const LOCK: i64 = 0x666C_6565_7463_746C;
/// How often a standby tries to take that lock.
pub(super) const STANDBY_POLL: Duration = Duration::from_secs(1);
/// PostgreSQL is to end the session, and free the lock, of a coordinator that is frozen or cut off.
const POSTGRES_SETTINGS: &str = "
    SET idle_session_timeout = '15s';
    SET idle_in_transaction_session_timeout = '15s';
    SET tcp_user_timeout = '15s';
    SET synchronous_commit = on";
/// An event is acknowledged after its commit, so a commit has to outlast a power cut. With a
/// write-ahead log, readers do not hold up the writer.
const SQLITE_SETTINGS: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA cache_size = -32000;
    PRAGMA wal_autocheckpoint = 10000";
/// The bytes of a path that are escaped in SQLite's URL.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');

/// Where a store is.
#[derive(Clone)]
pub enum Database {
    /// The path of an SQLite file.
    Sqlite(PathBuf),
    /// The URL of a PostgreSQL database, which may hold a password.
    Postgres(String),
}

/// How an SQLite file is opened.
#[derive(Clone, Copy)]
pub(super) enum Access {
    ReadOnly,
    ReadWrite,
}

impl Database {
    /// The SQLite store in a coordinator's data directory.
    pub fn in_folder(data_dir: &Path) -> Self {
        Self::Sqlite(data_dir.join("fleet.db"))
    }

    /// Writes a whole, consistent copy of an SQLite store, which may be in use.
    pub async fn back_up(&self, to: &str) -> Result<()> {
        let Self::Sqlite(path) = self else {
            return Err(Error::Transfer("for PostgreSQL, use pg_dump".into()));
        };
        let mut connection = sqlite_file::open(path, Access::ReadOnly).await?;
        query("VACUUM INTO $1")
            .bind(to)
            .execute(&mut connection)
            .await?;
        Ok(())
    }

    pub(super) fn url(&self, access: Access) -> Result<String> {
        sqlx::any::install_default_drivers();
        let path = match self {
            Self::Postgres(url) => return Ok(url.clone()),
            Self::Sqlite(path) => std::path::absolute(path).map_err(sqlx::Error::Io)?,
        };
        let path = percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED);
        let mode = match access {
            Access::ReadOnly => "ro",
            Access::ReadWrite => "rw",
        };
        Ok(format!("sqlite://{path}?mode={mode}"))
    }

    /// Becomes the active coordinator. Returns the connection to write through, and the new epoch.
    pub(super) async fn take_over(&self) -> Result<(AnyConnection, i64)> {
        match self {
            Self::Sqlite(path) => {
                sqlite_file::create_if_missing(path).await?;
                sqlite_file::warn_if_on_network(path);
                let mut connection = sqlite_file::open(path, Access::ReadWrite).await?;
                let epoch = begin_epoch(&mut connection, "BLOB").await?;
                // Only now, since these change the file, and a newer store must be left as it is.
                raw_sql(SQLITE_SETTINGS).execute(&mut connection).await?;
                Ok((connection, epoch))
            }
            Self::Postgres(_) => {
                let url = self.url(Access::ReadWrite)?;
                let mut connection = AnyConnection::connect(&url).await?;
                raw_sql(POSTGRES_SETTINGS).execute(&mut connection).await?;
                wait_for_lock(&mut connection).await?;
                let epoch = begin_epoch(&mut connection, "BYTEA").await?;
                Ok((connection, epoch))
            }
        }
    }
}

async fn wait_for_lock(connection: &mut AnyConnection) -> Result<()> {
    if try_lock(connection).await? {
        return Ok(());
    }
    tracing::info!("another coordinator is active on this database, so this one stands by");
    loop {
        tokio::time::sleep(STANDBY_POLL).await;
        if try_lock(connection).await? {
            return Ok(());
        }
    }
}

/// Takes the active coordinator's lock for this session, if it is free.
pub(super) async fn try_lock(connection: &mut AnyConnection) -> Result<bool> {
    let attempt = query_scalar("SELECT pg_try_advisory_lock($1)").bind(LOCK);
    Ok(attempt.fetch_one(connection).await?)
}

/// Brings the schema up to date and raises the epoch, in one transaction.
async fn begin_epoch(connection: &mut AnyConnection, bytes_type: &str) -> Result<i64> {
    let mut transaction = connection.begin().await?;
    migrate_to(&mut transaction, bytes_type, MIGRATIONS.len()).await?;
    add_tables(&mut transaction, bytes_type).await?;
    query("UPDATE leader SET epoch = epoch + 1")
        .execute(&mut *transaction)
        .await?;
    let epoch = query_scalar("SELECT epoch FROM leader")
        .fetch_one(&mut *transaction)
        .await?;
    transaction.commit().await?;
    Ok(epoch)
}

/// How many migrations a store has had.
pub(super) async fn schema_version(connection: &mut AnyConnection) -> Result<i64> {
    let newest = query_scalar("SELECT COALESCE(MAX(version), 0) FROM schema_versions");
    Ok(newest.fetch_one(connection).await?)
}

/// Applies the migrations that the store lacks of schema `wanted`. A newer store is refused.
pub(super) async fn migrate_to(
    connection: &mut AnyConnection,
    bytes_type: &str,
    wanted: usize,
) -> Result<()> {
    query("CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY)")
        .execute(&mut *connection)
        .await?;
    let mut version = schema_version(connection).await?;
    if !(0..=NEWEST_SCHEMA).contains(&version) {
        return Err(Error::NewerStore(version));
    }
    for migration in MIGRATIONS.iter().take(wanted).skip(version as usize) {
        let statements = migration.replace("BLOB", bytes_type);
        raw_sql(AssertSqlSafe(statements))
            .execute(&mut *connection)
            .await?;
        version += 1;
        query("INSERT INTO schema_versions VALUES ($1)")
            .bind(version)
            .execute(&mut *connection)
            .await?;
    }
    Ok(())
}

/// Makes those of [`ADDED_TABLES`] that the store lacks.
pub(super) async fn add_tables(connection: &mut AnyConnection, bytes_type: &str) -> Result<()> {
    let statements = ADDED_TABLES.replace("BLOB", bytes_type);
    raw_sql(AssertSqlSafe(statements))
        .execute(connection)
        .await?;
    Ok(())
}
