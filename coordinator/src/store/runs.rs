//! The SQL of runs and their tasks.

use fleet_proto::{Inventory, Run, Task};
use sqlx::query_scalar;

use super::writer::{Value, encoded, text};
use super::{Result, Store, Writer};

/// To whom a task went, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Issue {
    /// The start of the agent that the task belongs to. A later start is not sent it again.
    pub agent_start_id: String,
    /// When the task was stored, from which its deadline counts.
    pub unix_ms: u64,
}

impl Writer {
    /// Stores a new run with its nodes as they are now, and returns it with its id.
    pub async fn create_run(&mut self, mut run: Run, nodes: &[Inventory]) -> Result<Run> {
        run.id = self.next_number("runs", "id").await? as u64;
        let statement = "INSERT INTO runs VALUES ($1, NULL, $2)";
        self.execute(statement, [run.id.into(), encoded(&run)])
            .await?;
        let row = |node: &Inventory| [run.id.into(), text(&node.node), encoded(node)];
        self.insert("run_nodes", nodes.iter().map(row).collect(), "")
            .await?;
        Ok(run)
    }

    /// Stores a run again, after its state has changed.
    pub async fn update_run(&mut self, run: &Run) -> Result<()> {
        let ended_ms = Value::Number(run.ended_unix_ms.map(|unix_ms| unix_ms as i64));
        let statement = "UPDATE runs SET ended_ms = $2, run = $3 WHERE id = $1";
        self.execute(statement, [run.id.into(), ended_ms, encoded(run)])
            .await
    }

    /// Deletes one node's part of a run: its inventory, its tasks and their events.
    async fn delete_node_of_run(&mut self, run_id: i64, node: &str) -> Result<()> {
        for statement in [
            "DELETE FROM events
                WHERE task_id IN (SELECT id FROM tasks WHERE run_id = $1 AND node = $2)",
            "DELETE FROM tasks WHERE run_id = $1 AND node = $2",
            "DELETE FROM run_nodes WHERE run_id = $1 AND node = $2",
        ] {
            self.execute(statement, [run_id.into(), text(node)]).await?;
        }
        Ok(())
    }

    /// Deletes a run that has no node left.
    async fn delete_run(&mut self, run_id: i64) -> Result<()> {
        self.execute("DELETE FROM runs WHERE id = $1", [run_id.into()])
            .await?;
        self.audit(
            "coordinator",
            "delete-run",
            &format!("run {run_id}, for its age"),
        )
        .await
    }
}

impl Store {
    /// The newest `limit` runs, newest first.
    pub async fn runs(&self, limit: u32) -> Result<Vec<Run>> {
        let newest = query_scalar("SELECT run FROM runs ORDER BY id DESC LIMIT $1");
        self.messages(newest.bind(i64::from(limit))).await
    }

    /// The run with that id, if it is still kept.
    pub async fn run(&self, id: u64) -> Result<Option<Run>> {
        let with_id = query_scalar("SELECT run FROM runs WHERE id = $1").bind(id as i64);
        Ok(self.messages(with_id).await?.pop())
    }

    /// The runs that have not ended.
    pub async fn unfinished_runs(&self) -> Result<Vec<Run>> {
        self.messages(query_scalar("SELECT run FROM runs WHERE ended_ms IS NULL"))
            .await
    }

    /// Stores tasks of one run. `first_number` is how many tasks the run had before these.
    pub async fn add_tasks(&self, first_number: usize, tasks: &[(Task, Issue)]) -> Result<()> {
        let mut writer = self.write().await?;
        let mut rows = Vec::new();
        for (number, (task, issue)) in (first_number as i64..).zip(tasks) {
            let card = task.stress().and_then(|stress| stress.gpu.as_ref());
            rows.push([
                text(&task.id),
                task.run.into(),
                number.into(),
                text(&task.node),
                card.map_or(Value::Text(None), |gpu| text(&gpu.uuid)),
                text(&issue.agent_start_id),
                issue.unix_ms.into(),
                encoded(task),
            ]);
        }
        writer.insert("tasks", rows, "").await?;
        writer.commit().await
    }

    /// Deletes a little of the oldest run that ended before a time, and says whether there was one.
    ///
    /// Each call takes one node's part, so that no transaction is long, and the last takes the run
    /// itself. The newest run stays, so that no id is given twice.
    pub async fn prune_run(&self, before_ms: u64) -> Result<bool> {
        let oldest = "SELECT id FROM runs
            WHERE ended_ms < $1 AND id < (SELECT MAX(id) FROM runs) ORDER BY id LIMIT 1";
        let oldest = query_scalar::<_, i64>(oldest).bind(before_ms as i64);
        let Some(run_id) = oldest.fetch_optional(&self.pool).await? else {
            return Ok(false);
        };
        let any_node = query_scalar("SELECT node FROM run_nodes WHERE run_id = $1 LIMIT 1");
        let node: Option<String> = any_node.bind(run_id).fetch_optional(&self.pool).await?;

        let mut writer = self.write().await?;
        match node {
            Some(node) => writer.delete_node_of_run(run_id, &node).await?,
            None => writer.delete_run(run_id).await?,
        }
        writer.commit().await?;
        Ok(true)
    }
}
