//! The copy, into a real PostgreSQL.

use std::path::Path;

use test_postgres::Postgres;

use super::rows::Cell;
use super::tables::Type;
use super::*;
use crate::Store;

/// More than one statement carries, and no multiple of that.
const ROWS: i64 = 300;
/// These have their rows from the migrations, and a store with more would not open.
const FILLED_ALREADY: [&str; 2] = ["leader", "schema_versions"];

async fn connect(database: &Database) -> AnyConnection {
    let url = database.url(Access::ReadWrite).unwrap();
    AnyConnection::connect(&url).await.unwrap()
}

async fn run(database: &Database, statements: &str) {
    let mut connection = connect(database).await;
    execute(&mut connection, statements.into()).await.unwrap();
    connection.close().await.unwrap();
}

/// A store of today's schema with rows in every table, whichever those are. Row N has the same
/// values in each, which satisfies their foreign keys.
async fn full_store(folder: &Path) -> Database {
    let database = Database::in_folder(folder);
    Store::open(&database).await.unwrap().close().await;
    let mut connection = connect(&database).await;
    for table in tables::in_order_of_filling(&mut connection).await.unwrap() {
        if FILLED_ALREADY.contains(&table.name.as_str()) {
            continue;
        }
        let mut batch = Batch::new(&table);
        for number in 0..ROWS {
            let cells = table.columns.iter().map(|column| match column.kind {
                Type::Integer => Cell::Integer(Some(i64::MIN + number)),
                Type::Float => Cell::Float(Some(number as f64 / 7.0)),
                Type::Text => Cell::Text(Some(format!("é'\"\\ $1; --{number}"))),
                Type::Bytes => Cell::Bytes(Some((0..number).map(|byte| byte as u8).collect())),
            });
            batch.add(cells.collect());
        }
        batch.send(&mut connection).await.unwrap();
    }
    connection.close().await.unwrap();
    let with_nulls = "UPDATE runs SET ended_ms = NULL WHERE id % 2 = 0;
        UPDATE tasks SET device_uuid = NULL WHERE number % 3 != 0";
    run(&database, with_nulls).await;
    database
}

async fn assert_refused(source: &Database, target: &Database, words: &str) {
    let error = source.copy_to(target, |_| {}).await.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

/// Waits until the server has seen the end of a copy that failed, and checks that nothing is left.
async fn assert_left_empty(target: &Database) {
    let mut connection = connect(target).await;
    while !try_lock(&mut connection).await.unwrap() {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    let tables = tables::names_in_postgres(&mut connection).await.unwrap();
    assert_eq!(tables, BTreeSet::new());
    let unlock = "SELECT pg_advisory_unlock_all()";
    execute(&mut connection, unlock.into()).await.unwrap();
}

async fn every_table_arrives(source: &Database, target: &Database) {
    let mut copied = BTreeSet::new();
    let note = |table: CopiedTable| copied.extend([table.name]);
    source.copy_to(target, note).await.unwrap();

    let mut connection = connect(target).await;
    let in_target = tables::names_in_postgres(&mut connection).await.unwrap();
    assert_eq!(copied, in_target);
    for table in in_target {
        let count = query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
        let rows: i64 = count.fetch_one(&mut connection).await.unwrap();
        assert!(rows == ROWS || FILLED_ALREADY.contains(&&*table), "{table}");
    }
    let nulls = query_scalar("SELECT COUNT(*) FROM runs WHERE ended_ms IS NULL");
    let nulls: i64 = nulls.fetch_one(&mut connection).await.unwrap();
    assert_eq!(nulls, ROWS / 2);
}

/// Has the server change one byte of one row as it arrives.
const SPOIL_A_TOKEN: &str = "
    CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF length(NEW.token) = 9 THEN NEW.token := set_byte(NEW.token, 8, 0); END IF;
        RETURN NEW;
    END $$;
    CREATE FUNCTION plant() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
        IF to_regclass('tokens') IS NOT NULL THEN
            CREATE OR REPLACE TRIGGER spoil BEFORE INSERT ON tokens
                FOR EACH ROW EXECUTE FUNCTION spoil();
        END IF;
    END $$;
    CREATE EVENT TRIGGER plant ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
        EXECUTE FUNCTION plant()";

#[tokio::test]
async fn a_store_is_copied_whole_or_not_at_all() {
    let Some(server) = Postgres::start_for("the copy to PostgreSQL").unwrap() else {
        return;
    };
    let target = Database::Postgres(server.url("postgres"));
    let folder = tempfile::tempdir().unwrap();
    let source = full_store(folder.path()).await;

    run(&target, SPOIL_A_TOKEN).await;
    assert_refused(&source, &target, "\"tokens\" reads back differently").await;
    assert_left_empty(&target).await;
    run(&target, "DROP EVENT TRIGGER plant").await;

    // PostgreSQL takes no NUL in a text, and this table is among the last.
    run(&source, "INSERT INTO tokens VALUES (char(97, 0), x'00')").await;
    assert_refused(&source, &target, "0x00").await;
    assert_left_empty(&target).await;
    run(&source, "DELETE FROM tokens WHERE id = char(97, 0)").await;

    run(&source, "CREATE TABLE notes (note TEXT)").await;
    assert_refused(
        &source,
        &target,
        "\"notes\" that this fleetctl does not know",
    )
    .await;
    assert_left_empty(&target).await;
    run(&source, "DROP TABLE notes").await;

    run(&source, "INSERT INTO schema_versions VALUES (99)").await;
    assert_refused(&source, &target, "a newer fleetctl wrote").await;
    run(&source, "DELETE FROM schema_versions WHERE version = 99").await;

    let file = folder.path().join("fleet.db");
    let before = std::fs::read(&file).unwrap();
    every_table_arrives(&source, &target).await;
    assert!(std::fs::read(&file).unwrap() == before);

    let active = Store::open(&target).await.unwrap();
    assert_eq!(active.epoch, 2);
    assert_refused(&source, &target, "a coordinator or another copy").await;
    server.run("createdb", &["other"]).unwrap();
    let other = Database::Postgres(server.url("other"));
    run(&other, "CREATE TABLE accounts (name TEXT)").await;
    assert_refused(&source, &other, "not empty: it has the table \"accounts\"").await;
}

#[test]
fn a_checksum_ignores_the_order_of_rows_and_nothing_else() {
    let checksum = |rows: &[[Option<&str>; 2]]| {
        let mut checksum = Checksum::default();
        for row in rows {
            checksum.add(&row.map(|text| Cell::Text(text.map(String::from))));
        }
        checksum
    };
    let first = [Some("ab"), Some("")];
    let second = [Some("c"), Some("d")];
    let both = checksum(&[first, second]);
    assert_eq!(both, checksum(&[second, first]));
    assert_ne!(both, checksum(&[[Some("a"), Some("b")], second]));
    assert_ne!(both, checksum(&[[Some("ab"), None], second]));
    assert_ne!(checksum(&[first, first]), checksum(&[second, second]));
}
