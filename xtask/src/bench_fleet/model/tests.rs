//! A real agent goes through `quick` on simulated cards, and the model is then given its tasks.

use std::collections::BTreeMap;

use fleet_proto::Go;
use gpu_sim::{Cluster, Fleet, World};
use prost::Message;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, query_scalar};

use super::*;

const CARDS: u32 = 2;
const FLEET: &str = "
    [[node]]
    names = 'n00000'
    gpus = ['NVIDIA H100 80GB HBM3', 'NVIDIA H100 80GB HBM3']
    cublas = '12.4'
    infiniband = [400, 400]";
/// The model may fall short of the real agent by this many observations of a kind in each task.
/// A simulated card looks idle now and then, which changes its counters.
const SPARE_PER_TASK: usize = 2;
/// Its observations of a kind have at least this share of the real ones' mean size.
const LEAST_SIZE_SHARE: f64 = 0.9;

#[derive(Clone, Copy, Debug, Default)]
struct Volume {
    count: usize,
    bytes: usize,
}

impl Volume {
    fn mean_bytes(self) -> f64 {
        self.bytes as f64 / self.count as f64
    }
}

fn sort_of(task: &Task) -> &'static str {
    match task.stress() {
        Some(stress) if stress.peer.is_some() => "link",
        Some(stress) if stress.gpu.is_some() => "card",
        Some(_) => "host",
        None if task.is_survey() => "survey",
        None => "far end",
    }
}

/// What was sent, by the sort of task and the kind of fact.
fn volumes(tasks: &[Task], sent: &[Observation]) -> BTreeMap<(&'static str, String), Volume> {
    let mut volumes = BTreeMap::<_, Volume>::new();
    for observation in sent {
        let task = tasks.iter().find(|task| task.id == observation.task);
        let fact = format!("{:?}", observation.fact.as_ref().unwrap());
        let (kind, _) = fact.split_once('(').unwrap();
        let sort = task.map_or("watch", sort_of);
        let volume = volumes.entry((sort, kind.to_owned())).or_default();
        volume.count += 1;
        volume.bytes += observation.encoded_len();
    }
    volumes
}

async fn stored<T: Message + Default>(cluster: &Cluster, select: &'static str) -> Vec<T> {
    let file = cluster.world.folder().join("store/fleet.db");
    let options = SqliteConnectOptions::new().filename(file).read_only(true);
    let mut store = options.connect().await.unwrap();
    let rows = query_scalar::<_, Vec<u8>>(select).fetch_all(&mut store);
    let rows = rows.await.unwrap();
    rows.iter().map(|row| T::decode(&**row).unwrap()).collect()
}

/// The tasks of a real burn-in, and all that its agent sent.
async fn real_burn_in() -> (Vec<Task>, Vec<Observation>) {
    let mut world = World::create(Fleet::parse(FLEET).unwrap()).unwrap();
    world.set_variable("FLEETCTL_TIMINGS", "stall=3m");
    let cluster = Cluster::start(world).unwrap();
    let mut burn_in = cluster.fleetctl();
    burn_in.args(["burn-in", "--nodes", "all", "--duration", "2s"]);
    crate::output_of(&mut burn_in).unwrap();
    let tasks = stored(&cluster, "SELECT task FROM tasks ORDER BY number").await;
    let sent = stored(&cluster, "SELECT observation FROM events ORDER BY id").await;
    (tasks, sent)
}

/// What the model sends for these tasks, if each takes as long as it really did.
fn modelled(tasks: &[Task], real: &[Observation]) -> Vec<Observation> {
    let began_ms = real[0].unix_ms;
    let mut agent = ModelAgent::new(hardware::inventory(0, CARDS), began_ms);
    for task in tasks {
        let mut its_own = real.iter().filter(|sent| sent.task == task.id);
        let first_ms = its_own.next().unwrap().unix_ms;
        let lasted_ms = its_own.next_back().unwrap().unix_ms - first_ms;
        let budget_ms = task.stress().map_or(0, |stress| stress.budget_ms);
        agent.overrun_ms = lasted_ms.saturating_sub(budget_ms).max(USUAL_OVERRUN_MS);
        agent.obey(Order::Start(task.clone()), began_ms);
        let go = Go {
            task: task.id.clone(),
            addresses: Vec::new(),
        };
        agent.obey(Order::Go(go), began_ms);
    }
    while !agent.running_tasks().is_empty() {
        agent.advance(agent.due_ms());
    }
    agent.advance(agent.due_ms() + WATCH_WINDOW.as_millis() as u64);
    agent.observed
}

#[tokio::test]
async fn the_model_sends_all_that_a_real_agent_does() {
    let (tasks, sent) = real_burn_in().await;
    let real = volumes(&tasks, &sent);
    let model = volumes(&tasks, &modelled(&tasks, &sent));
    for sort in ["survey", "card", "host", "link", "far end"] {
        assert!(real.contains_key(&(sort, "Ending".into())), "no {sort}");
    }

    for (key @ (sort, _), &of_agent) in &real {
        let of_model = model.get(key).copied().unwrap_or_default();
        let message = format!("{key:?}: the agent sent {of_agent:?}, and the model {of_model:?}");
        assert!(of_model.count > 0, "{message}");
        // What the watch sends depends on what it happens to see.
        if *sort == "watch" {
            continue;
        }
        let task_count = tasks.iter().filter(|task| sort_of(task) == *sort).count();
        let spare = SPARE_PER_TASK * task_count;
        assert!(of_model.count + spare >= of_agent.count, "{message}");
        let least_bytes = LEAST_SIZE_SHARE * of_agent.mean_bytes();
        assert!(of_model.mean_bytes() >= least_bytes, "{message}");
    }
}
