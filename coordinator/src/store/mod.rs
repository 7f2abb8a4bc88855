//! All SQL, the same for SQLite and PostgreSQL. Facts are kept as the protobuf bytes that came in, and columns exist
//! only to find them.

mod access;
mod events;
mod record;
mod runs;
mod standings;
#[cfg(test)]
mod tests;
mod writer;

use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use prost::Message;
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Connection, query, query_scalar, raw_sql};
use tokio::sync::Mutex;

pub use self::events::Event;
pub use self::runs::{Issue, StoredRun};
use self::writer::Line;
pub use self::writer::Writer;
use crate::Error;

type Result<T> = std::result::Result<T, Error>;

/// Entry N takes a store from schema N to N + 1. A released entry never changes. PostgreSQL gets BYTEA for BLOB.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];
/// PostgreSQL's advisory lock that the active coordinator holds: "fleetctl" in ASCII.
const LOCK: i64 = 0x666C_6565_7463_746C;
const STANDBY_POLL: Duration = Duration::from_secs(1);
/// PostgreSQL ends the session, and frees the lock, of a coordinator that is frozen or cut off.
const DEAD_SESSIONS: &str =
    "SET idle_session_timeout = '15s'; SET idle_in_transaction_session_timeout = '15s';
    SET tcp_user_timeout = '15s'; SET synchronous_commit = on";
/// An event is acknowledged after its commit, so a commit has to outlast a power cut. With a log, readers do not hold
/// up the writer.
const SQLITE_SETTINGS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -32000;
    PRAGMA wal_autocheckpoint = 10000";

#[derive(Clone)]
pub enum Database {
    Sqlite(PathBuf),
    /// A URL, which may hold a password.
    Postgres(String),
}

impl Database {
    pub fn in_folder(data_dir: &Path) -> Self {
        Self::Sqlite(data_dir.join("fleet.db"))
    }

    fn url(&self, mode: &str) -> Result<String> {
        sqlx::any::install_default_drivers();
        let path = match self {
            Self::Postgres(url) => return Ok(url.clone()),
            Self::Sqlite(path) => std::path::absolute(path).map_err(sqlx::Error::Io)?,
        };
        let escape = |&byte: &u8| {
            if byte == b'/' {
                "/".into()
            } else {
                format!("%{byte:02x}")
            }
        };
        Ok(format!(
            "sqlite://{}?mode={mode}",
            path.as_os_str()
                .as_encoded_bytes()
                .iter()
                .map(escape)
                .collect::<String>()
        ))
    }

    /// A whole, consistent copy of an SQLite store, which may be in use.
    pub async fn back_up(&self, to: &str) -> Result<()> {
        let mut connection = AnyConnection::connect(&self.url("ro")?).await?;
        Ok(query("VACUUM INTO $1")
            .bind(to)
            .execute(&mut connection)
            .await
            .map(drop)?)
    }
}

#[derive(Clone)]
pub struct Store {
    /// For reading alone.
    pool: AnyPool,
    line: Arc<Mutex<Line>>,
    /// Rises each time that a coordinator becomes the active one.
    pub epoch: i64,
}

fn decoded<T: Message + Default>(rows: Vec<Vec<u8>>) -> Result<Vec<T>> {
    rows.iter().map(|bytes| Ok(T::decode(&**bytes)?)).collect()
}

/// It holds the CA's key. SQLite gives its log files the mode of the main one.
fn make_private(path: &Path) -> io::Result<()> {
    match fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
    {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // A volume may belong to another account, and be shared by its group.
            fs::set_permissions(path, fs::Permissions::from_mode(0o600)).ok();
            Ok(())
        }
        created => created.map(drop),
    }
}

async fn take_lock(connection: &mut AnyConnection) -> Result<()> {
    raw_sql(DEAD_SESSIONS).execute(&mut *connection).await?;
    let mut told = false;
    while !query_scalar::<_, bool>("SELECT pg_try_advisory_lock($1)")
        .bind(LOCK)
        .fetch_one(&mut *connection)
        .await?
    {
        if !std::mem::replace(&mut told, true) {
            tracing::info!("another coordinator is active on this database, so this one stands by");
        }
        tokio::time::sleep(STANDBY_POLL).await;
    }
    Ok(())
}

/// Brings the schema up to date, and begins a new epoch. A newer store is left as it is.
async fn prepare(connection: &mut AnyConnection, blob: &str) -> Result<i64> {
    let mut transaction = connection.begin().await?;
    query("CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY)")
        .execute(&mut *transaction)
        .await?;
    let version: i64 = query_scalar("SELECT COALESCE(MAX(version), 0) FROM schema_versions")
        .fetch_one(&mut *transaction)
        .await?;
    for (next, migration) in (version.saturating_add(1)..).zip(
        MIGRATIONS
            .get(version as usize..)
            .ok_or(Error::NewerStore(version))?,
    ) {
        raw_sql(AssertSqlSafe(migration.replace("BLOB", blob)))
            .execute(&mut *transaction)
            .await?;
        query("INSERT INTO schema_versions VALUES ($1)")
            .bind(next)
            .execute(&mut *transaction)
            .await?;
    }
    query("UPDATE leader SET epoch = epoch + 1")
        .execute(&mut *transaction)
        .await?;
    let epoch = query_scalar("SELECT epoch FROM leader")
        .fetch_one(&mut *transaction)
        .await?;
    Ok(transaction.commit().await.map(|()| epoch)?)
}

impl Store {
    /// On PostgreSQL it waits until no other coordinator is active. On SQLite, the caller sees to that.
    pub async fn open(database: &Database) -> Result<Self> {
        let url = database.url("rwc")?;
        let is_shared = matches!(database, Database::Postgres(_));
        if let Database::Sqlite(path) = database {
            make_private(path).map_err(sqlx::Error::Io)?;
        }
        let mut connection = AnyConnection::connect(&url).await?;
        if is_shared {
            take_lock(&mut connection).await?;
        }
        let epoch = prepare(&mut connection, if is_shared { "BYTEA" } else { "BLOB" }).await?;
        if !is_shared {
            raw_sql(SQLITE_SETTINGS).execute(&mut connection).await?;
        }
        let pool = AnyPoolOptions::new()
            .max_connections(8)
            .connect_lazy(&url)?;
        Ok(Self {
            pool,
            line: Arc::new(Mutex::new(Line::new(
                connection,
                is_shared.then_some(epoch),
            ))),
            epoch,
        })
    }

    /// Begins a transaction. It fails if another coordinator has taken over.
    pub async fn write(&self) -> Result<Writer> {
        Writer::begin(self.line.clone().lock_owned().await).await
    }

    /// Lets go of the lock, however many copies of this are left.
    pub async fn close(&self) {
        tokio::join!(
            async { self.line.lock().await.close().await },
            self.pool.close()
        );
    }
}
