//! One suite for both databases.

use fleet_diagnosis::{CardHistories, history_of, sightings};
use fleet_platform::unix_ms;
use fleet_proto::card_event::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::*;
use test_postgres::Postgres;

use super::{Event, *};

fn event(node: &str, sequence: u64, rounds: u64) -> Event {
    let tally = Tally {
        test: Test::March.into(),
        rounds,
        ..Tally::default()
    };
    let observation = Observation {
        task: "t'; --".into(),
        fact: Some(Fact::Tally(tally)),
        ..Observation::default()
    };
    // Field 99, which this version does not know.
    let bytes = [&observation.encode_to_vec()[..], &[0x98, 0x06, 1]].concat();
    Event {
        node: node.into(),
        source: "start".into(),
        sequence,
        bytes,
        observation,
    }
}

async fn create_run(store: &Store, ended_unix_ms: Option<u64>) -> Run {
    let nodes = ["n1", "n2"].map(|name| Inventory {
        node: name.into(),
        ..Inventory::default()
    });
    let mut writer = store.write().await.unwrap();
    let run = Run {
        ended_unix_ms,
        ..writer.create_run(Run::default(), &nodes).await.unwrap()
    };
    writer.update_run(&run).await.unwrap();
    writer.commit().await.map(|()| run).unwrap()
}

async fn count(store: &Store, table: &str) -> i64 {
    query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")))
        .fetch_one(&store.pool)
        .await
        .unwrap()
}

async fn a_resend_is_stored_once_and_a_run_is_rebuilt_after_reopening(
    store: Store,
    database: &Database,
) -> Store {
    let task = Task {
        id: "t'; --".into(),
        run: create_run(&store, None).await.id,
        node: "n1".into(),
        ..Task::default()
    };
    store
        .add_tasks(
            0,
            &[(
                task,
                Issue {
                    agent_start_id: "start".into(),
                    unix_ms: 5,
                },
            )],
        )
        .await
        .unwrap();
    assert_eq!(
        store
            .append(&[event("n1", 1, 1), event("n1", 2, 2)])
            .await
            .unwrap(),
        [true, true]
    );
    let again = [
        event("n1", 1, 1),
        event("n2", 1, 9),
        event("n2", 1, 9),
        event("n1", 2, 2),
    ];
    assert_eq!(
        store.append(&again).await.unwrap(),
        [false, true, false, false]
    );
    store.close().await;

    let store = Store::open(database).await.unwrap();
    let stored = store
        .load(store.unfinished_runs().await.unwrap().remove(0))
        .await
        .unwrap();
    assert_eq!(
        stored.evidence.nodes["n1"].attempts[0].tallies[0].rounds, 2,
        "n2 cannot speak for n1"
    );
    let kept: Vec<u8> = query_scalar("SELECT observation FROM events WHERE id = 1")
        .fetch_one(&store.pool)
        .await
        .unwrap();
    assert_eq!(
        (kept, stored.issues.len(), store.epoch),
        (event("n1", 1, 1).bytes, 1, 2)
    );
    store
}

async fn no_text_from_a_node_spoils_a_batch(store: &Store) {
    let mut odd = event("odd", u64::MAX, 1);
    odd.observation.task = std::iter::once('\0')
        .chain(std::iter::repeat_with(fastrand::alphanumeric).take(100_000))
        .collect();
    let card = CardEvent {
        uuid: odd.observation.task.clone(),
        unix_ms: u64::MAX,
        ..CardEvent::default()
    };
    assert_eq!(store.append(&[odd]).await.unwrap(), [true]);
    store.add_card_events(&[card]).await.unwrap();
}

async fn pruning_spares_boots_clues_and_the_newest_run(store: &Store) {
    let facts = [
        Fact::Boot(Default::default()),
        Fact::Telemetry(Default::default()),
        Fact::Clue(Default::default()),
    ];
    let watched = |(sequence, fact): (u64, Fact)| {
        let observation = Observation {
            fact: Some(fact),
            ..Observation::default()
        };
        Event {
            bytes: observation.encode_to_vec(),
            observation,
            ..event("n1", sequence, 0)
        }
    };
    store
        .append(&(10..).zip(facts).map(watched).collect::<Vec<_>>())
        .await
        .unwrap();
    let later = unix_ms() + 1000;
    let history = async |since| store.history("n1", since).await.unwrap().len();
    store
        .prune_watch(&["n1".into()], later - 60_000)
        .await
        .unwrap();
    assert_eq!((history(0).await, history(later).await), (3, 1));
    store.prune_watch(&["n1".into()], later).await.unwrap();
    assert_eq!(history(0).await, 2);

    let old = create_run(store, Some(5)).await;
    let events = count(store, "events").await;
    let task = Task {
        id: "old".into(),
        run: old.id,
        node: "n2".into(),
        ..Task::default()
    };
    store
        .add_tasks(
            0,
            &[(
                task,
                Issue {
                    agent_start_id: String::new(),
                    unix_ms: 0,
                },
            )],
        )
        .await
        .unwrap();
    let observation = Observation {
        task: "old".into(),
        ..Observation::default()
    };
    store
        .append(&[Event {
            observation,
            ..event("n2", 20, 0)
        }])
        .await
        .unwrap();
    create_run(store, Some(6)).await;
    while store.prune_run(later).await.unwrap() {}
    let left: Vec<_> = store
        .runs(9)
        .await
        .unwrap()
        .iter()
        .map(|run| run.id)
        .collect();
    assert_eq!((left, count(store, "events").await), (vec![3, 1], events));
}

async fn a_change_that_is_dropped_leaves_no_trace(store: &Store) {
    let before = store.audit_log(99).await.unwrap();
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
    let after = store.audit_log(99).await.unwrap();
    assert_eq!(
        (after.len(), &*store.audit_log(1).await.unwrap()[0].action),
        (before.len() + 1, "add-outcomes")
    );
}

async fn a_card_is_followed_across_slots_and_its_faults_count_once(store: &Store) {
    let seen = |node: &str, uuid: &str, unix_ms| {
        let gpus = vec![Gpu {
            uuid: uuid.into(),
            serial: format!("s{uuid}"),
            ..Gpu::default()
        }];
        sightings(
            &Inventory {
                node: node.into(),
                gpus,
                ..Inventory::default()
            },
            unix_ms,
        )
        .next()
        .unwrap()
    };
    let fault = |unix_ms| CardEvent {
        kind: Kind::Fault.into(),
        gpu: None,
        ..seen("a", "GPU-1", unix_ms)
    };
    let week = 7 * 24 * 3_600_000;
    let events = [
        seen("a", "GPU-1", 1),
        seen("a", "GPU-1", 2),
        fault(3),
        fault(4),
        seen("a", "GPU-2", 5),
        seen("b", "GPU-1", 6),
        fault(week),
    ];
    store.add_card_events(&events).await.unwrap();

    let mut events = store.card_events().await.unwrap();
    let lives = CardHistories::new(&events);
    assert_eq!(
        [lives.find("a/gpu0"), lives.find("sGPU-1")],
        [["GPU-2"], ["GPU-1"]]
    );
    assert_eq!(
        lives.open_faults().into_keys().collect::<Vec<_>>(),
        ["b/gpu0"]
    );
    events.retain(|event| event.uuid == "GPU-1");
    let life = history_of(&events, &[]).unwrap();
    assert_eq!(
        (life.events.len(), &*life.device, life.repeat_offender),
        (4, "b/gpu0", true)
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
    let mut connection = AnyConnection::connect(&database.url("ro").unwrap())
        .await
        .unwrap();
    assert_eq!(
        query_scalar::<_, i64>("SELECT epoch FROM leader")
            .fetch_one(&mut connection)
            .await
            .unwrap(),
        store.epoch
    );
}

async fn suite(database: Database, copy: impl AsyncFnOnce(&Database) -> Database) {
    let store = Store::open(&database).await.unwrap();
    let store =
        a_resend_is_stored_once_and_a_run_is_rebuilt_after_reopening(store, &database).await;
    a_card_is_followed_across_slots_and_its_faults_count_once(&store).await;
    no_text_from_a_node_spoils_a_batch(&store).await;
    pruning_spares_boots_clues_and_the_newest_run(&store).await;
    a_change_that_is_dropped_leaves_no_trace(&store).await;

    let restored = Store::open(&copy(&database).await).await.unwrap();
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
            count(&store, table).await,
            "{table}"
        );
    }
    assert_eq!(
        restored
            .append(&[event("n1", 1, 1), event("n1", 3, 3)])
            .await
            .unwrap(),
        [false, true]
    );
    a_newer_store_is_refused_untouched(store, &database).await;
}

#[tokio::test]
async fn on_sqlite() {
    let folder = tempfile::Builder::new()
        .prefix("a b?c%41#é")
        .tempdir()
        .unwrap();
    let copy = folder.path().join("copy");
    let back_up = async |database: &Database| {
        database
            .back_up(copy.to_str().unwrap())
            .await
            .map(|()| Database::Sqlite(copy.clone()))
            .unwrap()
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
        server
            .run("createdb", &["copy"])
            .and_then(|()| server.run("pg_restore", &["--dbname=copy", "dump"]))
            .unwrap();
        Database::Postgres(server.url("copy"))
    };
    suite(Database::Postgres(server.url("postgres")), back_up).await;

    server.run("createdb", &["shared"]).unwrap();
    let database = Database::Postgres(server.url("shared"));
    let active = Store::open(&database).await.unwrap();
    assert!(
        tokio::time::timeout(2 * STANDBY_POLL, Store::open(&database))
            .await
            .is_err(),
        "a second one waits"
    );
    query("UPDATE leader SET epoch = epoch + 1")
        .execute(&active.pool)
        .await
        .unwrap();
    assert!(matches!(
        active.append(&[event("n1", 1, 1)]).await,
        Err(Error::Superseded)
    ));
    active.close().await;
    assert_eq!(Store::open(&database).await.unwrap().epoch, 3);
}

#[tokio::test]
async fn a_full_disk_is_a_clear_error_and_spoils_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&Database::in_folder(folder.path()))
        .await
        .unwrap();
    let mut writer = store.write().await.unwrap();
    raw_sql("PRAGMA max_page_count = 60")
        .execute(writer.connection().unwrap())
        .await
        .unwrap();
    writer.commit().await.unwrap();
    let batch = |number: u64| {
        (100 * number..100 * number + 100)
            .map(|it| event("n1", it, 1))
            .collect::<Vec<_>>()
    };
    let mut batches = 0;
    let error = loop {
        match store.append(&batch(batches)).await {
            Ok(_) => batches += 1,
            Err(error) => break error.to_string(),
        }
    };
    assert!(
        batches > 0 && error.contains("disk is full") && error.contains("free space"),
        "{error}"
    );
    store.close().await;

    let store = Store::open(&Database::in_folder(folder.path()))
        .await
        .unwrap();
    assert_eq!(
        query_scalar::<_, String>("PRAGMA integrity_check")
            .fetch_one(&store.pool)
            .await
            .unwrap(),
        "ok"
    );
    assert_eq!(count(&store, "events").await, 100 * batches as i64);
    assert_eq!(store.append(&batch(batches)).await.unwrap(), [true; 100]);
}

#[tokio::test]
async fn only_its_owner_can_read_a_store_in_an_open_folder() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&Database::in_folder(folder.path()))
        .await
        .unwrap();
    create_run(&store, None).await;
    let modes = fs::read_dir(&folder)
        .unwrap()
        .map(|it| it.unwrap().metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes.collect::<Vec<_>>(), [0o600; 3]);
}
