//! Rebuilds all that is known of a run from its stored tasks and events.

use std::collections::{HashMap, HashSet, VecDeque};

use fleet_diagnosis::Evidence;
use fleet_proto::observation::Fact;
use fleet_proto::{Inventory, Observation, Run, Task};
use prost::Message;
use sqlx::{AnyConnection, query_as, query_scalar};
use tokio_stream::StreamExt;

use super::bundle::{self, Unpacker};
use super::{Issue, Result, Store};

const TASKS_OF_NODE: &str = "
    SELECT task, agent_start_id, issued_ms FROM tasks
    WHERE run_id = $1 AND node = $2 ORDER BY number";

/// The `||` keeps the database from going through all the node's events, by its index of nodes.
const EVENTS_OF_NODE: &str = "
    SELECT events.kind, events.observation FROM tasks JOIN events ON events.task_id = tasks.id
    WHERE tasks.run_id = $1 AND tasks.node = $2 AND events.node || '' = $2
    ORDER BY events.id";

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

/// Those tasks of a node that the evidence does not have yet.
#[derive(Default)]
struct LaterTasks {
    in_order: VecDeque<(Task, Issue)>,
    ids: HashSet<String>,
}

impl LaterTasks {
    /// Takes out the next task, unless the task with this id is out already.
    fn next_up_to(&mut self, id: &str) -> Option<(Task, Issue)> {
        if !self.ids.contains(id) {
            return None;
        }
        let (task, issue) = self.in_order.pop_front()?;
        self.ids.remove(&task.id);
        Some((task, issue))
    }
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
        let mut unpacker = Unpacker::default();
        for name in names {
            stored
                .replay_node(&name, &mut connection, &mut unpacker)
                .await?;
        }
        Ok(stored)
    }
}

impl StoredRun {
    /// Adds each task just before its first event. The evidence shrinks finished tests of links as
    /// new tasks come, so to add all tasks first would take far more memory.
    async fn replay_node(
        &mut self,
        node: &str,
        connection: &mut AnyConnection,
        unpacker: &mut Unpacker,
    ) -> Result<()> {
        let run_id = self.run.id as i64;
        let mut later_tasks = tasks_of_node(run_id, node, connection).await?;
        let mut take = |observation: Observation| {
            while let Some((task, issue)) = later_tasks.next_up_to(&observation.task) {
                self.add_task(task, issue);
            }
            self.observe(node, &observation);
        };
        let rows = query_as::<_, (String, Vec<u8>)>(EVENTS_OF_NODE)
            .bind(run_id)
            .bind(node);
        let mut rows = rows.fetch(connection);
        while let Some((kind, bytes)) = rows.try_next().await? {
            if kind == bundle::KIND {
                unpacker.unpack(&bytes, &mut take)?;
            } else {
                take(Observation::decode(bytes.as_slice())?);
            }
        }
        for (task_without_events, issue) in later_tasks.in_order {
            self.add_task(task_without_events, issue);
        }
        if let Some(node) = self.evidence.nodes.get_mut(node) {
            node.compact();
        }
        Ok(())
    }

    fn add_task(&mut self, task: Task, issue: Issue) {
        self.issues.insert(task.id.clone(), issue);
        self.evidence.add_task(task);
        self.task_count += 1;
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
) -> Result<LaterTasks> {
    let query = query_as::<_, (Vec<u8>, String, i64)>(TASKS_OF_NODE)
        .bind(run_id)
        .bind(node);
    let mut tasks = LaterTasks::default();
    for (bytes, agent_start_id, issued_ms) in query.fetch_all(connection).await? {
        let task = Task::decode(bytes.as_slice())?;
        let issue = Issue {
            agent_start_id,
            unix_ms: issued_ms as u64,
        };
        tasks.ids.insert(task.id.clone());
        tasks.in_order.push_back((task, issue));
    }
    Ok(tasks)
}
