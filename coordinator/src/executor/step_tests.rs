//! A step on two nodes, led through its rendezvous by the real executor on the real store.

use fleet_diagnosis::Evidence;
use fleet_proto::Ending;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::run::State;
use fleet_proto::task::Work;
use fleet_proto::{BurnInSpec, Hello, Host, Inventory, Observation, Ready, Run, Stress, Task};
use fleet_scheduler::holding::Answer;
use prost::Message;
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::Database;
use crate::planner::Step;
use crate::store::StoredRun;

const NODES: [&str; 2] = ["a", "b"];

struct Cluster {
    executor: Executor,
    streams: BTreeMap<&'static str, mpsc::Receiver<Box<Order>>>,
    task_ids: BTreeMap<String, String>,
    sequence: u64,
    _folder: tempfile::TempDir,
}

fn inventory(name: &str) -> Inventory {
    Inventory {
        node: name.into(),
        host: Some(Host::default()),
        ..Inventory::default()
    }
}

impl Cluster {
    /// Node a has the active member of one step, and node b the passive one.
    async fn with_a_step(needs_holds: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let settings = Settings::plain(Database::in_folder(folder.path()), Mode::Daemon);
        let store = Store::open(&settings.database).await.unwrap();
        let mut cluster = Self {
            executor: Executor::restore(store.clone(), &settings, Instant::now())
                .await
                .unwrap(),
            streams: BTreeMap::new(),
            task_ids: BTreeMap::new(),
            sequence: 0,
            _folder: folder,
        };
        cluster.executor.holds = Holds::new(needs_holds);
        for node in NODES {
            cluster.join(node).await;
        }

        let run = Run {
            spec: Some(BurnInSpec::default().into()),
            state: State::Running.into(),
            ..Run::default()
        };
        let nodes = NODES.map(inventory);
        let mut writer = store.write().await.unwrap();
        let run = writer.create_run(run, &nodes).await.unwrap();
        writer.commit().await.unwrap();
        let stored = StoredRun {
            run,
            evidence: Evidence::new(nodes),
            ..StoredRun::default()
        };
        let mut active = ActiveRun::new(stored, Instant::now());

        let [client, server] = NODES.map(|node| Task {
            node: node.into(),
            devices: vec![format!("{node}/host")],
            deadline_ms: 3_600_000,
            work: Some(Work::Stress(Stress::default())),
            ..Task::default()
        });
        let steps = vec![Step::together(vec![client], vec![server])];
        cluster
            .executor
            .issue(&mut active, steps, Instant::now())
            .await
            .unwrap();
        for (id, task) in &active.open {
            cluster
                .task_ids
                .insert(task.node.to_string(), id.to_string());
        }
        cluster.executor.runs.insert(active.id(), active);
        cluster
    }

    async fn restart_coordinator(&mut self, needs_holds: bool) {
        let store = self.executor.store.clone();
        let settings = self.executor.settings.clone();
        self.executor = Executor::restore(store, &settings, Instant::now())
            .await
            .unwrap();
        self.executor.holds = Holds::new(needs_holds);
        for active in self.executor.runs.values() {
            self.executor.holds.resume(active);
        }
        // A tick would close the tasks of a cancelled run while their nodes are away.
        self.executor.next_tick += Duration::from_secs(3600);
    }

    async fn ask(&mut self, request: Request) {
        self.executor
            .turn(vec![request], Instant::now())
            .await
            .unwrap();
    }

    async fn join(&mut self, node: &'static str) {
        let hello = Hello {
            protocol: fleet_proto::PROTOCOL,
            start_id: "first".into(),
            capabilities: vec![fleet_proto::BURN_IN_CAPABILITY.into()],
            inventory: Some(inventory(node)),
            ..Hello::default()
        };
        let (stream, orders) = mpsc::channel(64);
        self.streams.insert(node, orders);
        self.ask(Request::Join(Box::new(hello), stream, oneshot::channel().0))
            .await;
    }

    async fn say(&mut self, node: &str, fact: Fact) {
        self.sequence += 1;
        let observation = Observation {
            task: self.task_ids[node].clone(),
            fact: Some(fact),
            ..Observation::default()
        };
        let event = fleet_proto::Event {
            sequence: self.sequence,
            observation: observation.encode_to_vec(),
            ..Default::default()
        };
        self.ask(Request::Event(Box::new(Incoming::new(
            node, "first", event,
        ))))
        .await;
    }

    async fn ready(&mut self, node: &str) {
        self.say(
            node,
            Fact::Ready(Ready {
                address: format!("{node}:1"),
            }),
        )
        .await;
    }

    async fn end(&mut self, node: &str, kind: Kind) {
        self.say(node, Fact::Ending(Ending::new(kind, ""))).await;
    }

    async fn answer_hold(&mut self, node: &str, held: Result<(), Ending>) {
        let number = self.executor.holds.requests.borrow()[node].number;
        self.ask(Request::Holds(vec![Answer {
            node: node.into(),
            number,
            held,
        }]))
        .await;
    }

    /// What each node has been told since the last call, as text.
    fn orders(&mut self) -> Vec<String> {
        let mut orders = Vec::new();
        for (node, stream) in &mut self.streams {
            while let Ok(order) = stream.try_recv() {
                let words = match *order {
                    Order::Start(_) => "start".into(),
                    Order::Go(go) => format!("go {}", go.addresses.join(" ")),
                    Order::EndMember(end) if end.completed => "finish".into(),
                    Order::EndMember(_) => "break off".into(),
                    Order::StopTask(_) => "stop".into(),
                    _ => continue,
                };
                orders.push(format!("{node}: {words}"));
            }
        }
        orders
    }

    fn open_tasks(&self) -> usize {
        self.executor
            .runs
            .values()
            .map(|active| active.open.len())
            .sum()
    }
}

#[tokio::test]
async fn members_go_when_all_are_ready_and_a_passive_one_finishes_last() {
    let mut cluster = Cluster::with_a_step(false).await;
    assert_eq!(cluster.orders(), ["a: start", "b: start"]);
    cluster.ready("b").await;
    assert_eq!(cluster.orders(), [""; 0]);
    cluster.ready("a").await;
    assert_eq!(cluster.orders(), ["a: go a:1 b:1", "b: go a:1 b:1"]);
    cluster.end("a", Kind::Completed).await;
    assert_eq!(cluster.orders(), ["b: finish"]);
    cluster.end("b", Kind::Completed).await;
    assert_eq!(cluster.open_tasks(), 0);
}

#[tokio::test]
async fn a_member_that_ends_early_stops_its_partner_even_one_that_was_away() {
    let mut cluster = Cluster::with_a_step(false).await;
    cluster.ready("a").await;
    cluster.orders();
    cluster.end("b", Kind::Busy).await;
    assert_eq!(cluster.orders(), ["a: break off"]);
    cluster.join("a").await;
    assert_eq!(cluster.orders(), ["a: start", "a: break off"]);
}

#[tokio::test]
async fn a_new_coordinator_finishes_the_rendezvous_from_the_store() {
    let mut cluster = Cluster::with_a_step(false).await;
    cluster.ready("a").await;
    cluster.restart_coordinator(false).await;

    cluster.orders();
    cluster.join("b").await;
    cluster.ready("b").await;
    assert_eq!(cluster.orders(), ["b: start", "b: go a:1 b:1"]);
    cluster.join("a").await;
    assert_eq!(cluster.orders(), ["a: start", "a: go a:1 b:1"]);
}

#[tokio::test]
async fn no_member_is_sent_until_every_node_is_held() {
    let mut cluster = Cluster::with_a_step(true).await;
    cluster.answer_hold("a", Ok(())).await;
    assert_eq!(cluster.orders(), [""; 0]);
    cluster.answer_hold("b", Ok(())).await;
    assert_eq!(cluster.orders(), ["a: start", "b: start"]);
}

#[tokio::test]
async fn a_refused_hold_ends_the_whole_step() {
    let mut cluster = Cluster::with_a_step(true).await;
    cluster.answer_hold("a", Ok(())).await;
    cluster
        .answer_hold("b", Err(Ending::new(Kind::Busy, "a job has it")))
        .await;
    assert_eq!(cluster.orders(), ["b: stop"]);
    assert_eq!(cluster.open_tasks(), 0);
}

#[tokio::test]
async fn a_cancelled_step_is_never_told_to_go() {
    let mut cluster = Cluster::with_a_step(false).await;
    cluster.ready("a").await;
    cluster.orders();
    cluster
        .ask(Request::Cancel {
            run: RunId(1),
            actor: String::new(),
            reply: oneshot::channel().0,
        })
        .await;
    cluster.ready("b").await;
    assert_eq!(cluster.orders(), ["a: stop", "b: stop"]);
}

#[tokio::test]
async fn a_hold_that_comes_just_after_a_cancel_leaves_no_task_open() {
    let mut cluster = Cluster::with_a_step(true).await;
    cluster.answer_hold("a", Ok(())).await;
    // No tick comes in between, which would close the tasks of the node that is not held.
    cluster.executor.next_tick += Duration::from_secs(3600);
    cluster
        .ask(Request::Cancel {
            run: RunId(1),
            actor: String::new(),
            reply: oneshot::channel().0,
        })
        .await;
    cluster.answer_hold("b", Ok(())).await;
    assert_eq!(cluster.open_tasks(), 0);
}

#[tokio::test]
async fn after_a_restart_a_hold_does_not_close_a_cancelled_task_that_may_be_running() {
    let mut cluster = Cluster::with_a_step(false).await;
    cluster
        .ask(Request::Cancel {
            run: RunId(1),
            actor: String::new(),
            reply: oneshot::channel().0,
        })
        .await;
    cluster.restart_coordinator(true).await;
    cluster.answer_hold("a", Ok(())).await;
    cluster.answer_hold("b", Ok(())).await;
    assert_eq!(cluster.open_tasks(), 2);
}

#[tokio::test]
async fn after_a_restart_a_member_keeps_its_own_ending_though_its_node_is_not_held_yet() {
    let mut cluster = Cluster::with_a_step(false).await;
    cluster.restart_coordinator(true).await;
    cluster.join("a").await;
    cluster.join("b").await;
    cluster.end("a", Kind::PartnerEnded).await;
    assert_eq!(cluster.open_tasks(), 1, "b has yet to say why");
}
