//! One suite for both databases, and the tests that apply to only one.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use fleet_diagnosis::{CardHistories, history_of, sightings};
use fleet_platform::unix_ms;
use fleet_proto::card_event::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{
    CardEvent, Ending, Gpu, Inventory, Observation, Outcome, Run, Tally, Task, Test,
};
use prost::Message;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, query, query_scalar, raw_sql};
use test_postgres::Postgres;

use super::database::{Access, STANDBY_POLL};
use super::{Database, Event, Issue, Row, Store};
use crate::Error;

/// A task's id that would break a statement if it were not bound as a value.
const TASK: &str = "t'; --";
/// Field 99 with the value 1, which this version does not know.
const UNKNOWN_FIELD: [u8; 3] = [0x98, 0x06, 1];

fn event(node: &str, sequence: u64, task: &str, fact: Fact) -> Event {
    let observation = Observation {
        task: task.into(),
        fact: Some(fact),
        ..Observation::default()
    };
    let mut bytes = observation.encode_to_vec();
    bytes.extend(UNKNOWN_FIELD);
    Event {
        node: node.into(),
        source: "start".into(),
        sequence,
        bytes,
        observation,
    }
}

/// An event which says that [`TASK`] has done so many rounds.
fn tally(node: &str, sequence: u64, rounds: u64) -> Event {
    let tally = Tally {
        test: Test::March.into(),
        rounds,
        ..Tally::default()
    };
    event(node, sequence, TASK, Fact::Tally(tally))
}

/// Stores a run on the nodes n1 and n2.
async fn create_run(store: &Store, ended_unix_ms: Option<u64>) -> Run {
    let nodes = ["n1", "n2"].map(|name| Inventory {
        node: name.into(),
        ..Inventory::default()
    });
    let mut writer = store.write().await.unwrap();
    let mut run = writer.create_run(Run::default(), &nodes).await.unwrap();
    run.ended_unix_ms = ended_unix_ms;
    writer.update_run(&run).await.unwrap();
    writer.commit().await.unwrap();
    run
}

async fn add_first_task(store: &Store, run: &Run, node: &str, id: &str) {
    let task = Task {
        id: id.into(),
        run: run.id,
        node: node.into(),
        ..Task::default()
    };
    let issue = Issue {
        agent_start_id: "start".into(),
        unix_ms: 5,
    };
    store.add_tasks(0, &[(task, issue)]).await.unwrap();
}

fn row(event: Event) -> Row {
    Row::Single(Box::new(event))
}

async fn append<const N: usize>(store: &Store, events: [Event; N]) {
    store.append(events.map(row).into()).await.unwrap();
}

async fn count(store: &Store, table: &str) -> i64 {
    let count = query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
    count.fetch_one(&store.pool).await.unwrap()
}

async fn a_resend_is_stored_once(store: &Store) {
    let run = create_run(store, None).await;
    add_first_task(store, &run, "n1", TASK).await;
    append(store, [tally("n1", 1, 1), tally("n1", 2, 2)]).await;
    let again = [
        tally("n1", 1, 1),
        tally("n2", 1, 9),
        tally("n2", 1, 9),
        tally("n1", 2, 2),
    ];
    append(store, again).await;
    assert_eq!(count(store, "events").await, 3);
    assert_eq!(store.last_sequence("n1", "start").await.unwrap(), 2);
    assert_eq!(store.last_sequence("n1", "other").await.unwrap(), 0);
}

async fn that_run_is_rebuilt_after_reopening(store: &Store) {
    assert_eq!(store.epoch, 2);
    let run = store.unfinished_runs().await.unwrap().remove(0);
    let stored = store.load(run.clone()).await.unwrap();
    let rounds = stored.evidence.nodes["n1"].attempts[0].tallies[0].rounds;
    assert_eq!(rounds, 2, "n2 cannot speak for n1");
    assert_eq!(stored.issues.len(), 1);

    let first_event = query_scalar("SELECT observation FROM events WHERE id = 1");
    let kept: Vec<u8> = first_event.fetch_one(&store.pool).await.unwrap();
    assert_eq!(kept, tally("n1", 1, 1).bytes);

    let ending = event("n1", 4, TASK, Fact::Ending(Ending::default()));
    append(store, [ending]).await;
    assert!(store.load(run).await.unwrap().issues.is_empty());
}

async fn no_text_from_a_node_spoils_a_batch(store: &Store) {
    // Random, since PostgreSQL compresses what it indexes.
    let mut awkward = String::from('\0');
    awkward.extend(std::iter::repeat_with(fastrand::alphanumeric).take(100_000));
    let odd = event("odd", u64::MAX, &awkward, Fact::Tally(Tally::default()));
    append(store, [odd]).await;
    let card = CardEvent {
        uuid: awkward,
        unix_ms: u64::MAX,
        ..CardEvent::default()
    };
    store.add_card_events(&[card]).await.unwrap();
}

async fn pruning_the_watch_spares_boots_and_clues(store: &Store) {
    let watched = [
        event("n1", 10, "", Fact::Boot(Default::default())),
        event("n1", 11, "", Fact::Telemetry(Default::default())),
        event("n1", 12, "", Fact::Clue(Default::default())),
    ];
    append(store, watched).await;
    let later = unix_ms() + 1000;
    let events_since = async |since_ms| store.history("n1", since_ms).await.unwrap().len();

    store
        .prune_watch(&["n1".into()], later - 60_000)
        .await
        .unwrap();
    assert_eq!(events_since(0).await, 3);
    assert_eq!(events_since(later).await, 1, "the last boot still holds");
    store.prune_watch(&["n1".into()], later).await.unwrap();
    assert_eq!(events_since(0).await, 2);
}

async fn pruning_runs_spares_the_unfinished_and_the_newest(store: &Store) {
    let events_before = count(store, "events").await;
    let old = create_run(store, Some(5)).await;
    add_first_task(store, &old, "n2", "old").await;
    let of_old = event("n2", 20, "old", Fact::Tally(Tally::default()));
    append(store, [of_old]).await;
    create_run(store, Some(6)).await;

    while store.prune_run(unix_ms()).await.unwrap() {}
    let left: Vec<_> = store
        .runs(9)
        .await
        .unwrap()
        .iter()
        .map(|run| run.id)
        .collect();
    assert_eq!(left, [3, 1]);
    assert_eq!(count(store, "events").await, events_before);
}

async fn a_change_that_is_dropped_leaves_no_trace(store: &Store) {
    let entries_before = store.audit_log(99).await.unwrap().len();
    let mut writer = store.write().await.unwrap();
    writer.audit("someone", "nothing", "").await.unwrap();
    drop(writer);

    let outcomes = ["a", "b", "a"].map(|id| Outcome {
        id: id.into(),
        ..Outcome::default()
    });
    assert_eq!(
        store
            .add_outcomes(&outcomes, Some("someone"))
            .await
            .unwrap(),
        2
    );
    assert_eq!(store.audit_log(99).await.unwrap().len(), entries_before + 1);
    assert_eq!(store.audit_log(1).await.unwrap()[0].action, "add-outcomes");
}

async fn a_retired_outcome_keeps_its_id_and_its_place(store: &Store) {
    let outcomes = ["table/a", "table/a", "table/b", "run/c", "table/d"].map(|id| Outcome {
        id: id.into(),
        ..Outcome::default()
    });
    store.add_outcomes(&outcomes, None).await.unwrap();
    let ids = ["table/b", "table/b", "table/\0"].map(String::from);
    assert_eq!(store.retire_outcomes(&ids, "someone").await.unwrap(), 1);
    assert_eq!(store.add_outcomes(&outcomes, None).await.unwrap(), 0);

    let mut listed = Vec::new();
    for row in store.untimed_outcomes().await.unwrap() {
        listed.push((row.number - row.previous_number, row.retired));
    }
    assert_eq!(listed, [(1, false), (2, true), (1, false)]);
    let mut kept = Vec::new();
    store
        .each_outcome(|outcome| kept.push(outcome.id))
        .await
        .unwrap();
    assert!(kept.ends_with(&["table/a", "run/c", "table/d"].map(String::from)));
}

fn sighting(node: &str, uuid: &str, unix_ms: u64) -> CardEvent {
    let gpu = Gpu {
        uuid: uuid.into(),
        serial: format!("s{uuid}"),
        ..Gpu::default()
    };
    let inventory = Inventory {
        node: node.into(),
        gpus: vec![gpu],
        ..Inventory::default()
    };
    sightings(&inventory, unix_ms).next().unwrap()
}

async fn a_card_is_followed_across_slots_and_its_faults_count_once(store: &Store) {
    const WEEK_MS: u64 = 7 * 24 * 3_600_000;
    let fault = |unix_ms| CardEvent {
        kind: Kind::Fault.into(),
        gpu: None,
        ..sighting("a", "GPU-1", unix_ms)
    };
    let events = [
        sighting("a", "GPU-1", 1),
        sighting("a", "GPU-1", 2),
        fault(3),
        fault(4),
        sighting("a", "GPU-2", 5),
        sighting("b", "GPU-1", 6),
        fault(WEEK_MS),
    ];
    store.add_card_events(&events).await.unwrap();

    let mut events = store.card_events().await.unwrap();
    let histories = CardHistories::new(&events);
    assert_eq!(histories.find("a/gpu0"), ["GPU-2"]);
    assert_eq!(histories.find("sGPU-1"), ["GPU-1"]);
    assert_eq!(
        Vec::from_iter(histories.open_faults().into_keys()),
        ["b/gpu0"]
    );

    events.retain(|event| event.uuid == "GPU-1");
    let history = history_of(&events, &[]).unwrap();
    assert_eq!(history.events.len(), 4);
    assert_eq!(history.device, "b/gpu0");
    assert!(history.repeat_offender);
}

async fn a_restored_backup_has_everything(store: &Store, backup: &Database) {
    let restored = Store::open(backup).await.unwrap();
    for table in [
        "runs",
        "run_nodes",
        "tasks",
        "events",
        "outcomes",
        "card_events",
        "audit",
    ] {
        assert_eq!(
            count(&restored, table).await,
            count(store, table).await,
            "{table}"
        );
    }
    let old_and_new = [tally("n1", 1, 1), tally("n1", 3, 3)];
    append(&restored, old_and_new).await;
    assert_eq!(
        count(&restored, "events").await,
        count(store, "events").await + 1
    );
}

async fn a_newer_store_is_refused_untouched(store: Store, database: &Database) {
    query("INSERT INTO schema_versions VALUES (99)")
        .execute(&store.pool)
        .await
        .unwrap();
    store.close().await;
    assert!(matches!(
        Store::open(database).await,
        Err(Error::NewerStore(99))
    ));

    let url = database.url(Access::ReadOnly).unwrap();
    let mut connection = AnyConnection::connect(&url).await.unwrap();
    let epoch = query_scalar::<_, i64>("SELECT epoch FROM leader").fetch_one(&mut connection);
    assert_eq!(epoch.await.unwrap(), store.epoch);
}

/// The steps share one store, and some build on what earlier ones left in it.
async fn suite(database: Database, back_up: impl AsyncFnOnce(&Database) -> Database) {
    let store = Store::open(&database).await.unwrap();
    a_resend_is_stored_once(&store).await;
    store.close().await;

    let store = Store::open(&database).await.unwrap();
    that_run_is_rebuilt_after_reopening(&store).await;
    a_card_is_followed_across_slots_and_its_faults_count_once(&store).await;
    no_text_from_a_node_spoils_a_batch(&store).await;
    pruning_the_watch_spares_boots_and_clues(&store).await;
    pruning_runs_spares_the_unfinished_and_the_newest(&store).await;
    a_change_that_is_dropped_leaves_no_trace(&store).await;
    a_retired_outcome_keeps_its_id_and_its_place(&store).await;
    a_restored_backup_has_everything(&store, &back_up(&database).await).await;
    a_newer_store_is_refused_untouched(store, &database).await;
}

#[tokio::test]
async fn on_sqlite() {
    // The path has to survive being put in a URL.
    let folder = tempfile::Builder::new()
        .prefix("a b?c%41#é")
        .tempdir()
        .unwrap();
    let copy = folder.path().join("copy");
    let back_up = async |database: &Database| {
        database.back_up(copy.to_str().unwrap()).await.unwrap();
        Database::Sqlite(copy.clone())
    };
    suite(Database::in_folder(folder.path()), back_up).await;
}

#[tokio::test]
async fn on_postgresql() {
    let Some(server) = Postgres::start_for("the store's tests on PostgreSQL").unwrap() else {
        return;
    };
    let back_up = async |_: &Database| {
        server
            .run("pg_dump", &["--format=custom", "--file=dump", "postgres"])
            .unwrap();
        server.run("createdb", &["copy"]).unwrap();
        server
            .run("pg_restore", &["--dbname=copy", "dump"])
            .unwrap();
        Database::Postgres(server.url("copy"))
    };
    suite(Database::Postgres(server.url("postgres")), back_up).await;

    server.run("createdb", &["shared"]).unwrap();
    only_one_coordinator_writes(&Database::Postgres(server.url("shared"))).await;
}

async fn only_one_coordinator_writes(database: &Database) {
    let active = Store::open(database).await.unwrap();
    let standby = tokio::time::timeout(2 * STANDBY_POLL, Store::open(database)).await;
    assert!(standby.is_err(), "a second one waits");

    // As a successor does when it takes over.
    query("UPDATE leader SET epoch = epoch + 1")
        .execute(&active.pool)
        .await
        .unwrap();
    let refused = active.append(vec![row(tally("n1", 1, 1))]).await;
    assert!(matches!(refused, Err(Error::Superseded)));
    active.close().await;
    assert_eq!(Store::open(database).await.unwrap().epoch, 3);
}

#[tokio::test]
async fn a_full_disk_is_a_clear_error_and_spoils_nothing() {
    const BATCH_SIZE: u64 = 100;
    let batch = |number: u64| -> Vec<Row> {
        let sequences = BATCH_SIZE * number..BATCH_SIZE * (number + 1);
        sequences
            .map(|sequence| row(tally("n1", sequence, 1)))
            .collect()
    };
    let folder = tempfile::tempdir().unwrap();
    let database = Database::in_folder(folder.path());
    let store = Store::open(&database).await.unwrap();
    let mut writer = store.write().await.unwrap();
    raw_sql("PRAGMA max_page_count = 60")
        .execute(writer.connection().unwrap())
        .await
        .unwrap();
    writer.commit().await.unwrap();

    let mut stored_batches = 0;
    let error = loop {
        match store.append(batch(stored_batches)).await {
            Ok(()) => stored_batches += 1,
            Err(error) => break error.to_string(),
        }
    };
    assert!(stored_batches > 0);
    assert!(
        error.contains("disk is full") && error.contains("free space"),
        "{error}"
    );
    store.close().await;

    let store = Store::open(&database).await.unwrap();
    let integrity = query_scalar::<_, String>("PRAGMA integrity_check").fetch_one(&store.pool);
    assert_eq!(integrity.await.unwrap(), "ok");
    assert_eq!(
        count(&store, "events").await as u64,
        BATCH_SIZE * stored_batches
    );
    store.append(batch(stored_batches)).await.unwrap();
    assert_eq!(
        count(&store, "events").await as u64,
        BATCH_SIZE * (stored_batches + 1)
    );
}

#[tokio::test]
async fn only_its_owner_can_read_a_store_in_an_open_folder() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&Database::in_folder(folder.path()))
        .await
        .unwrap();
    create_run(&store, None).await;
    let mut modes = Vec::new();
    for file in fs::read_dir(&folder).unwrap() {
        modes.push(file.unwrap().metadata().unwrap().permissions().mode() & 0o777);
    }
    assert_eq!(modes, [0o600; 3], "the store, its log and the log's index");
}
