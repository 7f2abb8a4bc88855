//! All SQL, the same for SQLite and PostgreSQL.
//!
//! Facts are kept as the protobuf bytes that came in, and columns exist only to find them. Reads go
//! through a pool. Writes go through one connection, as the transactions of a [`Writer`].

mod access;
mod bundle;
mod card_events;
mod clock_spans;
mod database;
mod device_states;
mod events;
mod nodes;
mod outcomes;
mod replay;
mod runs;
mod sqlite_file;
#[cfg(test)]
mod tests;
mod transfer;
mod webhooks;
mod writer;

use std::sync::Arc;

use prost::Message;
use sqlx::any::{AnyArguments, AnyPoolOptions};
use sqlx::query::QueryScalar;
use sqlx::{Any, AnyPool};
use tokio::sync::Mutex;

pub use self::bundle::Bundle;
pub use self::clock_spans::ClockSpan;
use self::database::Access;
pub use self::database::Database;
pub use self::events::{Event, Row};
pub use self::replay::StoredRun;
pub use self::runs::Issue;
pub use self::transfer::CopiedTable;
use self::writer::WriteConnection;
pub use self::writer::Writer;
use crate::Error;

type Result<T> = std::result::Result<T, Error>;

const READ_CONNECTIONS: u32 = 8;

/// An open store. Its clones share its connections.
#[derive(Clone)]
pub struct Store {
    /// For reading alone.
    pool: AnyPool,
    write_connection: Arc<Mutex<WriteConnection>>,
    /// Rises each time that a coordinator becomes the active one.
    pub epoch: i64,
}

impl Store {
    /// Opens the store as its only writer, and makes or upgrades its tables.
    ///
    /// On PostgreSQL it waits until no other coordinator is active. On SQLite, the caller sees to
    /// that.
    pub async fn open(database: &Database) -> Result<Self> {
        let (connection, epoch) = database.take_over().await?;
        let epoch_to_check = matches!(database, Database::Postgres(_)).then_some(epoch);
        let write_connection = WriteConnection::new(connection, epoch_to_check);
        let pool = AnyPoolOptions::new()
            .max_connections(READ_CONNECTIONS)
            .connect_lazy(&database.url(Access::ReadWrite)?)?;
        Ok(Self {
            pool,
            write_connection: Arc::new(Mutex::new(write_connection)),
            epoch,
        })
    }

    /// Begins a transaction, once the last has ended. It fails if another coordinator has taken
    /// over.
    pub async fn write(&self) -> Result<Writer> {
        Writer::begin(self.write_connection.clone().lock_owned().await).await
    }

    /// Closes the connections, and so lets a standby take over, however many clones are left.
    pub async fn close(&self) {
        let close_writer = async { self.write_connection.lock().await.close().await };
        tokio::join!(close_writer, self.pool.close());
    }

    /// Runs a query that selects one column of protobuf messages, and decodes them.
    async fn messages<T: Message + Default>(
        &self,
        query: QueryScalar<'_, Any, Vec<u8>, AnyArguments>,
    ) -> Result<Vec<T>> {
        let rows = query.fetch_all(&self.pool).await?;
        rows.iter()
            .map(|bytes| Ok(T::decode(bytes.as_slice())?))
            .collect()
    }
}
