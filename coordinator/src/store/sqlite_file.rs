//! Makes the file of an SQLite store, and checks one that is there.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use sqlx::{AnyConnection, Connection, query_scalar, raw_sql};

use super::database::{Access, MIGRATIONS, migrate_to};
use super::{Database, Result};
use crate::Error;

/// The endings of the files that SQLite keeps beside a database.
const SIDE_FILES: [&str; 3] = ["-journal", "-wal", "-shm"];

/// Connects to the store at `path`. SQLite would take an empty file for a new database, and a
/// coordinator would then start a new fleet in place of the one that was lost.
pub(super) async fn open(path: &Path, access: Access) -> Result<AnyConnection> {
    // This comes first, because SQLite deletes the log of an empty file.
    if std::fs::metadata(path).map_err(sqlx::Error::Io)?.len() == 0 {
        return Err(Error::NoStore(path.into()));
    }
    let mut connection = connect(path, access).await?;
    let has_schema = "SELECT COUNT(*) FROM sqlite_master WHERE name = 'schema_versions'";
    let found: i64 = query_scalar(has_schema).fetch_one(&mut connection).await?;
    if found == 0 {
        return Err(Error::NoStore(path.into()));
    }
    Ok(connection)
}

/// Makes a new store, unless there is a file at `path`. It gets its name only once it has its
/// tables, so that no crash leaves an empty file.
pub(super) async fn create_if_missing(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok() {
        // A restored file may be open to others.
        return Ok(fleet_platform::create_private_file(path).map_err(sqlx::Error::Io)?);
    }
    let draft = with_ending(path, ".new");
    start_draft(&draft).map_err(sqlx::Error::Io)?;
    let mut connection = connect(&draft, Access::ReadWrite).await?;
    raw_sql("BEGIN").execute(&mut connection).await?;
    migrate_to(&mut connection, "BLOB", MIGRATIONS.len()).await?;
    raw_sql("COMMIT").execute(&mut connection).await?;
    connection.close().await?;
    Ok(put_in_place(&draft, path).map_err(sqlx::Error::Io)?)
}

/// SQLite's log is indexed in shared memory, which a second machine does not see. With one machine
/// it works, and many sites have only such homes, so this is no refusal.
pub(super) fn warn_if_on_network(path: &Path) {
    if let Some(kind) = fleet_platform::folders::network_file_system(path) {
        tracing::warn!(
            "{} is on {kind}. SQLite does not support that, and the store can be corrupted if \
             another machine opens it: move --data-dir to a local disk, or use PostgreSQL",
            path.display()
        );
    }
}

async fn connect(path: &Path, access: Access) -> Result<AnyConnection> {
    let url = Database::Sqlite(path.into()).url(access)?;
    Ok(AnyConnection::connect(&url).await?)
}

fn start_draft(draft: &Path) -> io::Result<()> {
    remove_if_present(draft)?;
    remove_side_files(draft)?;
    // The store holds the CA's key. SQLite gives its log files the mode of the main one.
    fleet_platform::create_private_file(draft)
}

fn put_in_place(draft: &Path, path: &Path) -> io::Result<()> {
    // SQLite would apply the log of a store that was deleted to the new one.
    remove_side_files(path)?;
    std::fs::rename(draft, path)?;
    fleet_platform::sync_folder(&std::path::absolute(path)?.with_file_name(""))
}

fn remove_side_files(path: &Path) -> io::Result<()> {
    for ending in SIDE_FILES {
        remove_if_present(&with_ending(path, ending))?;
    }
    Ok(())
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn with_ending(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::Store;

    async fn refusal(database: &Database) -> String {
        Store::open(database).await.err().unwrap().to_string()
    }

    #[tokio::test]
    async fn a_lost_store_is_left_as_it_is_and_a_restore_is_advised() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::in_folder(folder.path());
        let path = folder.path().join("fleet.db");
        Store::open(&database).await.unwrap().close().await;
        let whole = fs::read(&path).unwrap();

        let mut overwritten = whole.clone();
        overwritten[4096..].fill(0xA5);
        let cut_short = whole[..whole.len() / 2].to_vec();
        let text = b"not a database\n".repeat(100);
        for damaged in [Vec::new(), vec![0], text, cut_short, overwritten] {
            fs::write(&path, &damaged).unwrap();
            let said = refusal(&database).await;
            assert!(said.contains("Restore it from a backup"), "{said}");
            assert!(!said.contains("free space"), "{said}");
            assert!(fs::read(&path).unwrap() == damaged, "{said}");

            let copy = folder.path().join("copy");
            assert!(database.back_up(copy.to_str().unwrap()).await.is_err());
            remove_if_present(&copy).unwrap();
        }
    }

    #[tokio::test]
    async fn a_new_store_takes_nothing_from_what_a_crash_left() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::in_folder(folder.path());
        let log = folder.path().join("fleet.db-wal");
        let store = Store::open(&database).await.unwrap();
        let mut writer = store.write().await.unwrap();
        writer.audit("ann", "test", "").await.unwrap();
        writer.commit().await.unwrap();
        let old_log = fs::read(&log).unwrap();
        store.close().await;

        fs::remove_file(folder.path().join("fleet.db")).unwrap();
        fs::write(&log, old_log).unwrap();
        fs::write(folder.path().join("fleet.db.new"), "half written").unwrap();
        let store = Store::open(&database).await.unwrap();
        assert_eq!(store.audit_log(10).await.unwrap(), []);
        assert_eq!(store.epoch, 1);
    }
}
