//! Rebuilds all that is known of a run from its stored tasks and events.

use std::collections::HashMap;

use fleet_diagnosis::Evidence;
use fleet_proto::observation::Fact;
use fleet_proto::{Inventory, Observation, Run, Task};
use prost::Message;
use sqlx::{AnyConnection, query_as, query_scalar};
use tokio_stream::StreamExt;

use super::{Issue, Result, Store};

const TASKS_OF_NODE: &str = "
    SELECT number, task, agent_start_id, issued_ms FROM tasks
    WHERE run_id = $1 AND node = $2 ORDER BY number";

/// The `||` keeps the database from going through all the node's events, by its index of nodes.
const EVENTS_OF_NODE: &str = "
    SELECT tasks.number, events.observation FROM tasks JOIN events ON events.task_id = tasks.id
    WHERE tasks.run_id = $1 AND tasks.node = $2 AND events.node || '' = $2
    ORDER BY tasks.number, events.id";

/// A run as the store has it.
#[derive(Default)]
pub struct StoredRun {
    /// The run itself.
    pub run: Run,
    /// Its tasks, with their observations folded in.
    pub evidence: Evidence,
    /// To whom each task that has not ended went, by the task's id.
    pub issues: HashMap<String, Issue>,
    /// How many tasks it has had.
    pub task_count: usize,
}

/// A row of `tasks`, not yet decoded.
struct TaskRow {
    number: i64,
    bytes: Vec<u8>,
    issue: Issue,
}

impl Store {
    /// Rebuilds a run. Events are folded as they are read, so memory does not grow with its length.
    pub async fn load(&self, run: Run) -> Result<StoredRun> {
        let nodes = query_scalar("SELECT inventory FROM run_nodes WHERE run_id = $1");
        let inventories: Vec<Inventory> = self.messages(nodes.bind(run.id as i64)).await?;
        let mut stored = StoredRun {
            run,
            evidence: Evidence::new(inventories),
            ..StoredRun::default()
        };
        let names: Vec<_> = stored.evidence.nodes.keys().cloned().collect();
        let mut connection = self.pool.acquire().await?;
        for name in names {
            stored.replay_node(&name, &mut connection).await?;
        }
        Ok(stored)
    }
}

impl StoredRun {
    /// Adds each task just before its events. The evidence shrinks finished tests of links as new
    /// tasks come, so to add all tasks first would take far more memory.
    async fn replay_node(&mut self, node: &str, connection: &mut AnyConnection) -> Result<()> {
        let run_id = self.run.id as i64;
        let mut tasks = tasks_of_node(run_id, node, connection)
            .await?
            .into_iter()
            .peekable();
        let events = query_as::<_, (i64, Vec<u8>)>(EVENTS_OF_NODE)
            .bind(run_id)
            .bind(node);
        let mut events = events.fetch(connection);
        while let Some((task_number, bytes)) = events.try_next().await? {
            while let Some(task) = tasks.next_if(|task| task.number <= task_number) {
                self.add_task(task)?;
            }
            self.observe(node, &Observation::decode(bytes.as_slice())?);
        }
        for task_without_events in tasks {
            self.add_task(task_without_events)?;
        }
        Ok(())
    }

    fn add_task(&mut self, row: TaskRow) -> Result<()> {
        let task = Task::decode(row.bytes.as_slice())?;
        self.issues.insert(task.id.clone(), row.issue);
        self.evidence.add_task(task);
        self.task_count += 1;
        Ok(())
    }

    fn observe(&mut self, node: &str, observation: &Observation) {
        let was_taken = self.evidence.observe(node, observation).is_some();
        // By the observation's task, since the tasks of one step may share an attempt.
        if was_taken && matches!(observation.fact, Some(Fact::Ending(_))) {
            self.issues.remove(&observation.task);
        }
    }
}

async fn tasks_of_node(
    run_id: i64,
    node: &str,
    connection: &mut AnyConnection,
) -> Result<Vec<TaskRow>> {
    let query = query_as::<_, (i64, Vec<u8>, String, i64)>(TASKS_OF_NODE)
        .bind(run_id)
        .bind(node);
    let mut tasks = Vec::new();
    for (number, bytes, agent_start_id, issued_ms) in query.fetch_all(connection).await? {
        let issue = Issue {
            agent_start_id,
            unix_ms: issued_ms as u64,
        };
        tasks.push(TaskRow {
            number,
            bytes,
            issue,
        });
    }
    Ok(tasks)
}
