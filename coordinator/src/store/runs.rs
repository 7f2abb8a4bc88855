//! The SQL of nodes, runs and tasks.

use std::collections::HashMap;

use fleet_diagnosis::Evidence;
use fleet_proto::{Inventory, Observation, Run, Task};
use prost::Message;
use sqlx::{query_as, query_scalar};
use tokio_stream::StreamExt;

use super::writer::{Value, text};
use super::{Result, Store, Writer, decoded};

/// To whom a task went, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Issue {
    pub agent_start_id: String,
    pub unix_ms: u64,
}

#[derive(Default)]
pub struct StoredRun {
    pub run: Run,
    pub evidence: Evidence,
    /// Of the tasks that have not ended.
    pub issues: HashMap<String, Issue>,
    pub task_count: usize,
}

impl Writer {
    pub async fn forget_node(&mut self, name: &str) -> Result<()> {
        self.execute("DELETE FROM nodes WHERE name = $1", [text(name)])
            .await?;
        let of_watch = "DELETE FROM events WHERE node = $1 AND task_id IS NULL";
        self.execute(of_watch, [text(name)]).await.map(drop)
    }

    pub async fn update_run(&mut self, run: &Run) -> Result<()> {
        let values = [
            run.id.into(),
            Value::Number(run.ended_unix_ms.map(|it| it as i64)),
            run.encode_to_vec().into(),
        ];
        self.execute(
            "UPDATE runs SET ended_ms = $2, run = $3 WHERE id = $1",
            values,
        )
        .await
        .map(drop)
    }

    /// Gives the run its id.
    pub async fn create_run(&mut self, mut run: Run, nodes: &[Inventory]) -> Result<Run> {
        run.id = self.next_number("runs", "id").await? as u64;
        self.execute(
            "INSERT INTO runs VALUES ($1, NULL, $2)",
            [run.id.into(), run.encode_to_vec().into()],
        )
        .await?;
        let row = |node: &Inventory| [run.id.into(), text(&node.node), node.encode_to_vec().into()];
        self.insert("run_nodes", nodes.iter().map(row).collect(), "")
            .await?;
        Ok(run)
    }
}

impl Store {
    pub async fn save_nodes(&self, nodes: &[(Inventory, u64)]) -> Result<()> {
        let row = |(node, seen_ms): &(Inventory, u64)| {
            [
                text(&node.node),
                (*seen_ms).into(),
                node.encode_to_vec().into(),
            ]
        };
        let clause = "ON CONFLICT (name) DO UPDATE SET last_seen_ms = excluded.last_seen_ms, inventory = excluded.inventory";
        let mut writer = self.write().await?;
        writer
            .insert("nodes", nodes.iter().map(row).collect(), clause)
            .await?;
        writer.commit().await
    }

    pub async fn nodes(&self) -> Result<Vec<(Inventory, u64)>> {
        let rows: Vec<(Vec<u8>, i64)> = query_as("SELECT inventory, last_seen_ms FROM nodes")
            .fetch_all(&self.pool)
            .await?;
        rows.into_iter()
            .map(|(bytes, seen)| Ok((Inventory::decode(&*bytes)?, seen as u64)))
            .collect()
    }

    pub async fn node(&self, name: &str) -> Result<Option<Inventory>> {
        let row = query_scalar("SELECT inventory FROM nodes WHERE name = $1")
            .bind(name.replace('\0', " "));
        Ok(decoded(row.fetch_all(&self.pool).await?)?.pop())
    }

    /// Newest first.
    pub async fn runs(&self, limit: u32) -> Result<Vec<Run>> {
        let newest =
            query_scalar("SELECT run FROM runs ORDER BY id DESC LIMIT $1").bind(i64::from(limit));
        decoded(newest.fetch_all(&self.pool).await?)
    }

    pub async fn run(&self, id: u64) -> Result<Option<Run>> {
        Ok(decoded(
            query_scalar("SELECT run FROM runs WHERE id = $1")
                .bind(id as i64)
                .fetch_all(&self.pool)
                .await?,
        )?
        .pop())
    }

    pub async fn unfinished_runs(&self) -> Result<Vec<Run>> {
        decoded(
            query_scalar("SELECT run FROM runs WHERE ended_ms IS NULL")
                .fetch_all(&self.pool)
                .await?,
        )
    }

    /// `first_number` is how many tasks the run had before these.
    pub async fn add_tasks(&self, first_number: usize, tasks: &[(Task, Issue)]) -> Result<()> {
        let row = |(number, (task, issue)): (i64, &(Task, Issue))| {
            let uuid = task
                .stress()
                .and_then(|it| it.gpu.as_ref())
                .map_or(Value::Text(None), |gpu| text(&gpu.uuid));
            let start_id = text(&issue.agent_start_id);
            let bytes = task.encode_to_vec().into();
            [
                text(&task.id),
                task.run.into(),
                number.into(),
                text(&task.node),
                uuid,
                start_id,
                issue.unix_ms.into(),
                bytes,
            ]
        };
        let mut writer = self.write().await?;
        writer
            .insert(
                "tasks",
                (first_number as i64..).zip(tasks).map(row).collect(),
                "",
            )
            .await?;
        writer.commit().await
    }

    /// Deletes one node's part of the oldest run that ended before then, or with none left, the run. It says whether
    /// there was any. The newest run stays, so that no number is given twice.
    pub async fn prune_run(&self, before_ms: u64) -> Result<bool> {
        let oldest = "SELECT id FROM runs WHERE ended_ms < $1 AND id < (SELECT MAX(id) FROM runs) ORDER BY id LIMIT 1";
        let Some(id) = query_scalar::<_, i64>(oldest)
            .bind(before_ms as i64)
            .fetch_optional(&self.pool)
            .await?
        else {
            return Ok(false);
        };
        let first =
            query_scalar::<_, String>("SELECT node FROM run_nodes WHERE run_id = $1 LIMIT 1")
                .bind(id);
        let node = first.fetch_optional(&self.pool).await?;
        let mut writer = self.write().await?;
        let Some(node) = node else {
            writer
                .execute("DELETE FROM runs WHERE id = $1", [id.into()])
                .await?;
            writer
                .audit(
                    "coordinator",
                    "delete-run",
                    &format!("run {id}, for its age"),
                )
                .await?;
            return writer.commit().await.map(|()| true);
        };
        for statement in [
            "DELETE FROM events WHERE task_id IN (SELECT id FROM tasks WHERE run_id = $1 AND node = $2)",
            "DELETE FROM tasks WHERE run_id = $1 AND node = $2",
            "DELETE FROM run_nodes WHERE run_id = $1 AND node = $2",
        ] {
            writer.execute(statement, [id.into(), text(&node)]).await?;
        }
        writer.commit().await.map(|()| true)
    }

    /// Rebuilds a run's state. Events are folded as they are read, so memory does not grow with its length.
    pub async fn load(&self, run: Run) -> Result<StoredRun> {
        let mut connection = self.pool.acquire().await?;
        let id = run.id as i64;
        let nodes = query_scalar("SELECT inventory FROM run_nodes WHERE run_id = $1").bind(id);
        let evidence = Evidence::new(decoded::<Inventory>(
            nodes.fetch_all(&mut *connection).await?,
        )?);
        let mut stored = StoredRun {
            run,
            evidence,
            ..StoredRun::default()
        };
        for node in stored.evidence.nodes.keys().cloned().collect::<Vec<_>>() {
            let tasks = "SELECT number, task, agent_start_id, issued_ms FROM tasks WHERE run_id = $1 AND node = $2 ORDER BY number";
            let tasks = query_as::<_, (i64, Vec<u8>, String, i64)>(tasks)
                .bind(id)
                .bind(&*node);
            let mut tasks = tasks
                .fetch_all(&mut *connection)
                .await?
                .into_iter()
                .peekable();
            // The `||` keeps the database from going through all the node's events, by its index of nodes.
            let events = query_as::<_, (i64, Vec<u8>)>(
                "SELECT tasks.number, events.observation FROM tasks JOIN events ON events.task_id = tasks.id
                 WHERE tasks.run_id = $1 AND tasks.node = $2 AND events.node || '' = $2 ORDER BY tasks.number, events.id",
            );
            let mut events = events.bind(id).bind(&*node).fetch(&mut *connection);
            loop {
                let event = events.try_next().await?;
                let reached = event.as_ref().map_or(i64::MAX, |event| event.0);
                while let Some((_, bytes, agent_start_id, issued_ms)) =
                    tasks.next_if(|task| task.0 <= reached)
                {
                    let task = Task::decode(&*bytes)?;
                    stored.issues.insert(
                        task.id.clone(),
                        Issue {
                            agent_start_id,
                            unix_ms: issued_ms as u64,
                        },
                    );
                    stored.evidence.add_task(task);
                    stored.task_count += 1;
                }
                let Some((_, bytes)) = event else { break };
                if let Some(ended) = stored
                    .evidence
                    .observe(&node, &Observation::decode(&*bytes)?)
                    .filter(|it| it.ending.is_some())
                {
                    stored.issues.remove(&ended.task.id);
                }
            }
        }
        Ok(stored)
    }
}
