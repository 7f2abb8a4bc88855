//! Reads a run from a cluster's store: its tasks, with their observations and their times.

use std::ops::Range;

use fleet_diagnosis::{Evidence, Report};
use fleet_proto::{Inventory, Observation, Run, Task};
use gpu_sim::Cluster;
use prost::Message;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, SqliteConnection, query_as, query_scalar};

/// All that a report is worked out from.
#[derive(Message)]
pub struct StoredRun {
    #[prost(message, required, tag = "1")]
    run: Run,
    /// The nodes as they were when the run began.
    #[prost(message, repeated, tag = "2")]
    nodes: Vec<Inventory>,
    /// The tasks, in the order in which they were planned.
    #[prost(message, repeated, tag = "3")]
    tasks: Vec<StoredTask>,
}

#[derive(Message)]
struct StoredTask {
    #[prost(message, required, tag = "1")]
    task: Task,
    #[prost(message, repeated, tag = "2")]
    observations: Vec<Observation>,
    /// When it was sent, by the coordinator's clock.
    #[prost(int64, tag = "3")]
    issued_ms: i64,
    /// When its last observation arrived, by the same clock.
    #[prost(int64, tag = "4")]
    ended_ms: i64,
}

impl StoredRun {
    /// Reads the cluster's newest run, which must have ended.
    pub fn newest(cluster: &Cluster) -> Self {
        let file = cluster.world.folder().join("store/fleet.db");
        let options = SqliteConnectOptions::new().filename(file).read_only(true);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(async {
            let mut store = options.connect().await.unwrap();
            Self::read(&mut store).await.unwrap()
        })
    }

    async fn read(store: &mut SqliteConnection) -> anyhow::Result<Self> {
        let newest = query_as("SELECT id, run FROM runs ORDER BY id DESC LIMIT 1");
        let (id, run): (i64, Vec<u8>) = newest.fetch_one(&mut *store).await?;

        let mut nodes = Vec::new();
        let of_run =
            query_scalar::<_, Vec<u8>>("SELECT inventory FROM run_nodes WHERE run_id = $1");
        for inventory in of_run.bind(id).fetch_all(&mut *store).await? {
            nodes.push(Inventory::decode(&*inventory)?);
        }

        let mut tasks = Vec::new();
        let of_run = query_as::<_, (Vec<u8>, i64)>(
            "SELECT task, issued_ms FROM tasks WHERE run_id = $1 ORDER BY number",
        );
        for (task, issued_ms) in of_run.bind(id).fetch_all(&mut *store).await? {
            tasks.push(StoredTask::read(store, Task::decode(&*task)?, issued_ms).await?);
        }

        let run = Run::decode(&*run)?;
        Ok(Self { run, nodes, tasks })
    }

    /// Folds the observations and judges them, as a coordinator does for a report.
    pub fn judge(&self) -> Report {
        let mut evidence = Evidence::new(self.nodes.clone());
        for stored in &self.tasks {
            evidence.add_task(stored.task.clone());
            for observation in &stored.observations {
                evidence.observe(&stored.task.node, observation);
            }
        }
        fleet_diagnosis::judge(&self.run, &evidence)
    }

    /// Whether two nodes were under test at the same time. Each must have been tested.
    #[track_caller]
    pub fn tested_at_once(&self, one: &str, other: &str) -> bool {
        let one = self.time_under_test(one);
        let other = self.time_under_test(other);
        one.start < other.end && other.start < one.end
    }

    /// From when the node was sent its first load until its last one ended, in Unix milliseconds.
    #[track_caller]
    fn time_under_test(&self, node: &str) -> Range<i64> {
        let is_load =
            |stored: &&StoredTask| stored.task.node == node && stored.task.stress().is_some();
        let loads = self.tasks.iter().filter(is_load);
        let start = loads.clone().map(|load| load.issued_ms).min();
        let end = loads.map(|load| load.ended_ms).max();
        start.unwrap()..end.unwrap()
    }
}

impl StoredTask {
    async fn read(
        store: &mut SqliteConnection,
        task: Task,
        issued_ms: i64,
    ) -> anyhow::Result<Self> {
        let of_task = query_as::<_, (Vec<u8>, i64)>(
            "SELECT observation, received_ms FROM events WHERE task_id = $1 ORDER BY id",
        );
        let mut observations = Vec::new();
        let mut ended_ms = issued_ms;
        for (observation, received_ms) in of_task.bind(&task.id).fetch_all(store).await? {
            observations.push(Observation::decode(&*observation)?);
            ended_ms = received_ms;
        }
        Ok(Self {
            task,
            observations,
            issued_ms,
            ended_ms,
        })
    }
}
