//! All SQL. Facts are kept as the protobuf bytes that came in; columns exist only to find them.
//! Apart from the word BLOB, it is SQL that PostgreSQL takes too.

mod record;

use std::collections::HashMap;
use std::path::Path;

use fleet_diagnosis::Evidence;
use fleet_proto::observation::Fact;
use fleet_proto::{Inventory, Observation, Run, Task};
use prost::Message;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{SqlitePool, query, query_as, query_scalar};
use tokio_stream::StreamExt;

use crate::Error;

type Result<T> = std::result::Result<T, Error>;

/// Entry N takes a store from schema N to N + 1. A released entry never changes.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE nodes (name TEXT PRIMARY KEY, last_seen_ms BIGINT NOT NULL, inventory BLOB NOT NULL);
    CREATE TABLE runs (id BIGINT PRIMARY KEY, ended_ms BIGINT, run BLOB NOT NULL);
    CREATE TABLE run_nodes (
        run_id BIGINT NOT NULL REFERENCES runs (id), node TEXT NOT NULL, inventory BLOB NOT NULL,
        PRIMARY KEY (run_id, node));
    CREATE TABLE tasks (
        id TEXT PRIMARY KEY, run_id BIGINT NOT NULL REFERENCES runs (id), number BIGINT NOT NULL,
        node TEXT NOT NULL, device_uuid TEXT, agent_start_id TEXT NOT NULL, issued_ms BIGINT NOT NULL,
        task BLOB NOT NULL, UNIQUE (run_id, number));
    CREATE TABLE events (
        id BIGINT PRIMARY KEY, source TEXT NOT NULL, sequence BIGINT NOT NULL, node TEXT NOT NULL,
        task_id TEXT, kind TEXT NOT NULL, received_ms BIGINT NOT NULL, observation BLOB NOT NULL,
        UNIQUE (node, source, sequence));
    CREATE INDEX events_of_task ON events (task_id, id);
    CREATE INDEX events_of_watch ON events (node, kind, received_ms) WHERE task_id IS NULL;
    CREATE TABLE outcomes (id TEXT PRIMARY KEY, number BIGINT NOT NULL UNIQUE, outcome BLOB NOT NULL);
    CREATE TABLE card_events (
        number BIGINT PRIMARY KEY, uuid TEXT NOT NULL, kind BIGINT NOT NULL, device TEXT NOT NULL,
        at_ms BIGINT NOT NULL, run_id BIGINT NOT NULL, said TEXT NOT NULL, event BLOB NOT NULL);
    CREATE INDEX card_events_of_card ON card_events (uuid, kind, at_ms);
    CREATE INDEX card_events_of_slot ON card_events (device, kind, at_ms);
"];

/// For one node: more than a week of a box of 16 cards.
const MAX_HISTORY: i64 = 50_000;

#[derive(Clone)]
pub struct Store {
    pool: SqlitePool,
}

/// To whom a task went, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Issue {
    pub agent_start_id: String,
    pub unix_ms: u64,
}

pub struct Event {
    pub node: String,
    /// The agent's start id, or a name that the coordinator gives to its own word on a task.
    pub source: String,
    pub sequence: u64,
    pub bytes: Vec<u8>,
    pub observation: Observation,
}

pub struct StoredRun {
    pub run: Run,
    pub evidence: Evidence,
    pub issues: HashMap<String, Issue>,
}

/// Lets old telemetry be found and pruned without decoding every event.
fn kind(observation: &Observation) -> &'static str {
    match observation.fact {
        Some(Fact::Telemetry(_)) => "telemetry",
        Some(Fact::Holders(_)) => "holders",
        Some(Fact::Boot(_)) => "boot",
        _ => "result",
    }
}

impl Store {
    pub async fn open(path: &Path) -> Result<Self> {
        // An event is acknowledged after its commit, so a commit has to outlast a power cut.
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .synchronous(SqliteSynchronous::Full);
        let pool = SqlitePoolOptions::new().max_connections(8).connect_with(options).await?;
        let mut transaction = pool.begin().await?;
        query("CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY)")
            .execute(&mut *transaction)
            .await?;
        let version: i64 = query_scalar("SELECT COALESCE(MAX(version), 0) FROM schema_versions")
            .fetch_one(&mut *transaction)
            .await?;
        for (next, &migration) in
            (version + 1..).zip(MIGRATIONS.get(version as usize..).ok_or(Error::NewerStore(version))?)
        {
            sqlx::raw_sql(migration).execute(&mut *transaction).await?;
            query("INSERT INTO schema_versions VALUES ($1)").bind(next).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        // So that reading a report does not hold up the writer.
        query("PRAGMA journal_mode = WAL").execute(&pool).await?;
        Ok(Self { pool })
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }

    pub async fn save_nodes(&self, nodes: &[(Inventory, u64)]) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        for (inventory, last_seen_ms) in nodes {
            query("INSERT INTO nodes VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET last_seen_ms = $2, inventory = $3")
                .bind(&inventory.node)
                .bind(*last_seen_ms as i64)
                .bind(inventory.encode_to_vec())
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn nodes(&self) -> Result<Vec<(Inventory, u64)>> {
        let rows: Vec<(Vec<u8>, i64)> =
            query_as("SELECT inventory, last_seen_ms FROM nodes").fetch_all(&self.pool).await?;
        rows.into_iter().map(|(bytes, seen)| Ok((Inventory::decode(&*bytes)?, seen as u64))).collect()
    }

    /// Gives the run its id.
    pub async fn create_run(&self, mut run: Run, nodes: &[Inventory]) -> Result<Run> {
        let mut transaction = self.pool.begin().await?;
        let id: i64 =
            query_scalar("SELECT COALESCE(MAX(id), 0) + 1 FROM runs").fetch_one(&mut *transaction).await?;
        run.id = id as u64;
        query("INSERT INTO runs VALUES ($1, NULL, $2)")
            .bind(id)
            .bind(run.encode_to_vec())
            .execute(&mut *transaction)
            .await?;
        for node in nodes {
            query("INSERT INTO run_nodes VALUES ($1, $2, $3)")
                .bind(id)
                .bind(&node.node)
                .bind(node.encode_to_vec())
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;
        Ok(run)
    }

    pub async fn update_run(&self, run: &Run) -> Result<()> {
        let update = query("UPDATE runs SET ended_ms = $2, run = $3 WHERE id = $1").bind(run.id as i64);
        update
            .bind(run.ended_unix_ms.map(|ended| ended as i64))
            .bind(run.encode_to_vec())
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// Newest first.
    pub async fn runs(&self, limit: u32) -> Result<Vec<Run>> {
        let rows: Vec<Vec<u8>> = query_scalar("SELECT run FROM runs ORDER BY id DESC LIMIT $1")
            .bind(i64::from(limit))
            .fetch_all(&self.pool)
            .await?;
        rows.iter().map(|bytes| Ok(Run::decode(&**bytes)?)).collect()
    }

    pub async fn run(&self, id: u64) -> Result<Option<Run>> {
        let row: Option<Vec<u8>> = query_scalar("SELECT run FROM runs WHERE id = $1")
            .bind(id as i64)
            .fetch_optional(&self.pool)
            .await?;
        Ok(row.map(|bytes| Run::decode(&*bytes)).transpose()?)
    }

    pub async fn unfinished_runs(&self) -> Result<Vec<Run>> {
        let rows: Vec<Vec<u8>> =
            query_scalar("SELECT run FROM runs WHERE ended_ms IS NULL").fetch_all(&self.pool).await?;
        rows.iter().map(|bytes| Ok(Run::decode(&**bytes)?)).collect()
    }

    /// `first_number` is how many tasks the run had before these.
    pub async fn add_tasks(&self, first_number: usize, tasks: &[(Task, Issue)]) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        for (number, (task, issue)) in (first_number as i64..).zip(tasks) {
            query("INSERT INTO tasks VALUES ($1, $2, $3, $4, $5, $6, $7, $8)")
                .bind(&task.id)
                .bind(task.run as i64)
                .bind(number)
                .bind(&task.node)
                .bind(task.stress().and_then(|stress| stress.gpu.as_ref()).map(|gpu| &gpu.uuid))
                .bind(&issue.agent_start_id)
                .bind(issue.unix_ms as i64)
                .bind(task.encode_to_vec())
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Commits the batch as one, and says of each event whether it is new.
    pub async fn append(&self, events: &[Event]) -> Result<Vec<bool>> {
        let (mut transaction, mut fresh) = (self.pool.begin().await?, Vec::new());
        let last: i64 =
            query_scalar("SELECT COALESCE(MAX(id), 0) FROM events").fetch_one(&mut *transaction).await?;
        for (id, event) in (last + 1..).zip(events) {
            let inserted = query("INSERT INTO events VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (node, source, sequence) DO NOTHING")
                .bind(id)
                .bind(&event.source)
                .bind(event.sequence as i64)
                .bind(&event.node)
                .bind(Some(&event.observation.task).filter(|task| !task.is_empty()))
                .bind(kind(&event.observation))
                .bind(fleet_proto::unix_ms() as i64)
                .bind(&event.bytes)
                .execute(&mut *transaction)
                .await?;
            fresh.push(inserted.rows_affected() == 1);
        }
        transaction.commit().await?;
        Ok(fresh)
    }

    /// The newest of what a node's watch has seen since then, oldest first, after the boots and holders from before.
    pub async fn history(&self, node: &str, since_ms: u64) -> Result<Vec<Observation>> {
        let rows: Vec<Vec<u8>> = query_scalar(
            "SELECT observation FROM events WHERE node = $1 AND task_id IS NULL AND (received_ms >= $2
                 OR id IN (SELECT id FROM events WHERE node = $1 AND task_id IS NULL AND kind = 'boot' AND received_ms < $2 ORDER BY id DESC LIMIT 1)
                 OR id IN (SELECT id FROM events WHERE node = $1 AND task_id IS NULL AND kind = 'holders' AND received_ms < $2 ORDER BY id DESC LIMIT 64))
             ORDER BY id DESC LIMIT $3",
        )
        .bind(node)
        .bind(since_ms as i64)
        .bind(MAX_HISTORY)
        .fetch_all(&self.pool)
        .await?;
        Ok(rows.iter().rev().filter_map(|bytes| Observation::decode(&**bytes).ok()).collect())
    }

    /// Drops the watch's temperatures and holders from before then. Its clues and boots stay.
    pub async fn prune_watch(&self, before_ms: u64) -> Result<()> {
        let prune = query(
            "DELETE FROM events WHERE task_id IS NULL AND kind IN ('telemetry', 'holders') AND received_ms < $1",
        );
        prune.bind(before_ms as i64).execute(&self.pool).await?;
        Ok(())
    }

    /// Rebuilds a run's state. Events are folded as they are read, so memory does not grow with its length.
    pub async fn load(&self, run: Run) -> Result<StoredRun> {
        let (mut transaction, id) = (self.pool.begin().await?, run.id as i64);
        let nodes: Vec<Vec<u8>> = query_scalar("SELECT inventory FROM run_nodes WHERE run_id = $1")
            .bind(id)
            .fetch_all(&mut *transaction)
            .await?;
        let mut evidence = Evidence::new(
            nodes
                .iter()
                .map(|bytes| Inventory::decode(&**bytes))
                .collect::<std::result::Result<Vec<_>, _>>()?,
        );

        let tasks =
            query_as("SELECT task, agent_start_id, issued_ms FROM tasks WHERE run_id = $1 ORDER BY number")
                .bind(id);
        let (tasks, mut issues): (Vec<(Vec<u8>, String, i64)>, _) =
            (tasks.fetch_all(&mut *transaction).await?, HashMap::new());
        for (bytes, agent_start_id, issued_ms) in tasks {
            let task = Task::decode(&*bytes)?;
            issues.insert(task.id.clone(), Issue { agent_start_id, unix_ms: issued_ms as u64 });
            evidence.add_task(task);
        }

        let events = query_as::<_, (String, Vec<u8>)>(
            "SELECT events.node, events.observation FROM tasks JOIN events ON events.task_id = tasks.id
             WHERE tasks.run_id = $1 ORDER BY tasks.number, events.id",
        );
        let mut events = events.bind(id).fetch(&mut *transaction);
        while let Some((node, bytes)) = events.try_next().await? {
            evidence.observe(&node, &Observation::decode(&*bytes)?);
        }
        Ok(StoredRun { run, evidence, issues })
    }
}

#[cfg(test)]
mod tests {
    use fleet_proto::{Tally, Test};

    use super::*;

    fn event(node: &str, sequence: u64, rounds: u64) -> Event {
        let tally = Tally { test: Test::March.into(), rounds, ..Tally::default() };
        let observation =
            Observation { task: "t'; --".into(), fact: Some(Fact::Tally(tally)), ..Observation::default() };
        // Field 99, which this version does not know.
        let bytes = [&observation.encode_to_vec()[..], &[0x98, 0x06, 1]].concat();
        Event { node: node.into(), source: "start".into(), sequence, bytes, observation }
    }

    #[tokio::test]
    async fn a_resend_is_stored_once_and_a_run_is_rebuilt_after_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let nodes = ["n1", "n2"].map(|name| Inventory { node: name.into(), ..Inventory::default() });
        let run = store.create_run(Run::default(), &nodes).await.unwrap();
        let task = Task { id: "t'; --".into(), run: run.id, node: "n1".into(), ..Task::default() };
        store.add_tasks(0, &[(task, Issue { agent_start_id: "start".into(), unix_ms: 5 })]).await.unwrap();
        assert_eq!(store.append(&[event("n1", 1, 1), event("n1", 2, 2)]).await.unwrap(), [true, true]);
        assert_eq!(store.append(&[event("n1", 1, 1), event("n2", 1, 9)]).await.unwrap(), [false, true]);
        store.close().await;

        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let stored = store.load(store.unfinished_runs().await.unwrap().remove(0)).await.unwrap();
        assert_eq!(
            stored.evidence.nodes["n1"].attempts[0].tallies[&Test::March].rounds,
            2,
            "n2 cannot speak for n1"
        );
        let kept: Vec<u8> =
            query_scalar("SELECT observation FROM events WHERE id = 1").fetch_one(&store.pool).await.unwrap();
        assert_eq!(kept, event("n1", 1, 1).bytes);
    }

    #[tokio::test]
    async fn history_reaches_back_for_the_last_boot_and_pruning_spares_it() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let facts = [
            Fact::Boot(Default::default()),
            Fact::Telemetry(Default::default()),
            Fact::Clue(Default::default()),
        ];
        let watched = |(sequence, fact): (u64, Fact)| {
            let observation = Observation { fact: Some(fact), ..Observation::default() };
            Event { bytes: observation.encode_to_vec(), observation, ..event("n1", sequence, 0) }
        };
        store
            .append(&(1..).zip(facts).map(watched).chain([event("n1", 9, 1)]).collect::<Vec<_>>())
            .await
            .unwrap();
        let (later, count) =
            (fleet_proto::unix_ms() + 1000, async |since| store.history("n1", since).await.unwrap().len());
        assert_eq!((count(0).await, count(later).await), (3, 1));
        store.prune_watch(later).await.unwrap();
        assert_eq!(count(0).await, 2);
    }

    #[tokio::test]
    async fn a_newer_store_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        query("INSERT INTO schema_versions VALUES (99)").execute(&store.pool).await.unwrap();
        store.close().await;
        assert!(matches!(Store::open(&folder.path().join("db")).await, Err(Error::NewerStore(99))));
    }
}
