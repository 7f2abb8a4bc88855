//! The agent's outbox against the coordinator's executor and store, on a simulated network, disk
//! and clock. It is here because neither of the two may depend on the other.

mod scenes;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use fleet_agent::outbox::{Outbox, SpoolWrite};
use fleet_coordinator::executor::{Executor, Incoming, Request};
use fleet_coordinator::{Database, Mode, Settings, Store};
use fleet_diagnosis::{Report, Verdict};
use fleet_proto::agent_message::Message as Said;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::*;
use prost::Message;
use sqlx::Connection;
use tokio::sync::{mpsc, oneshot};

use crate::fake_node::{self, FakeAgent};

const BAD: &str = "n00000/gpu0";
/// The README's test command runs so many schedules, and the slow tests the rest.
const QUICK_SCHEDULES: u64 = 50;
const ALL_SCHEDULES: u64 = 1000;

struct Wire {
    start_id: String,
    session: u64,
    up: VecDeque<Event>,
    down: mpsc::Receiver<Box<Order>>,
}

struct Node {
    inventory: Inventory,
    outbox: Outbox,
    spool: Vec<u8>,
    wire: Option<Wire>,
    /// Events of closed streams that are still on their way.
    strays: VecDeque<(String, Event)>,
    agent: FakeAgent,
    unsaid: VecDeque<Observation>,
    /// The marks of this start's events, by sequence, and how many of them are safe from a crash.
    marks: Vec<u64>,
    safe: usize,
    backlog: u64,
}

struct World {
    settings: Settings,
    store: Store,
    executor: Executor,
    nodes: Vec<Node>,
    now: Instant,
    /// Every observation has its own mark for a time, so no node's clock is anywhere near the
    /// coordinator's.
    last_mark: u64,
    /// Marks that a crash was allowed to take.
    excused: BTreeSet<u64>,
    started: BTreeSet<String>,
    stagger_ms: u64,
    /// Whether its runs count as large, and so are stored in bundles.
    has_bundles: bool,
    tests: Vec<Test>,
    _folder: tempfile::TempDir,
}

impl World {
    async fn new(nodes: usize, limits: Vec<Limit>) -> Self {
        let folder = tempfile::tempdir_in("/dev/shm")
            .or_else(|_| tempfile::tempdir())
            .unwrap();
        let settings = Settings {
            limits,
            ..Settings::plain(Database::in_folder(folder.path()), Mode::Daemon)
        };
        let now = Instant::now();
        let store = Store::open(&settings.database).await.unwrap();
        let node = |number| Node {
            inventory: fake_node::inventory(number, 1),
            outbox: Outbox::new("first".into(), &[]),
            spool: Vec::new(),
            wire: None,
            strays: VecDeque::new(),
            agent: FakeAgent::default(),
            unsaid: VecDeque::new(),
            marks: Vec::new(),
            safe: 0,
            backlog: 0,
        };
        let executor = Executor::restore(store.clone(), &settings, now)
            .await
            .unwrap();
        let nodes = (0..nodes).map(node).collect();
        let mut world = Self {
            settings,
            store,
            executor,
            nodes,
            now,
            last_mark: 0,
            excused: BTreeSet::new(),
            started: BTreeSet::new(),
            stagger_ms: 0,
            has_bundles: false,
            tests: vec![Test::March],
            _folder: folder,
        };
        for node in 0..world.nodes.len() {
            world.connect(node).await;
        }
        world
    }

    /// The second node has three cards, so that steps for their links meet the faults too.
    async fn with_links() -> Self {
        let mut world = Self::new(2, Vec::new()).await;
        world.nodes[1].inventory = fake_node::inventory(1, 3);
        world.tests.push(Test::Peer);
        world.start("all").await;
        world
    }

    async fn with_a_run(nodes: usize) -> Self {
        let mut world = Self::new(nodes, Vec::new()).await;
        world.start("all").await;
        world
    }

    async fn start(&mut self, nodes: &str) {
        let plan = |&test: &Test| TestPlan {
            test: test.into(),
            min_rounds: 1,
            first_round: 0,
        };
        let tests = self.tests.iter().map(plan).collect();
        let spec = BurnInSpec {
            nodes: nodes.into(),
            stagger_ms: self.stagger_ms,
            suite: "own".into(),
            gpus: true,
            tests,
            ..BurnInSpec::default()
        };
        self.step(vec![Request::Start(
            Box::new(StartRunRequest {
                spec: Some(spec.into()),
                ..Default::default()
            }),
            oneshot::channel().0,
        )])
        .await;
    }

    async fn step(&mut self, requests: Vec<Request>) {
        if self.has_bundles {
            self.executor.large_run_nodes = 0;
        }
        self.executor.turn(requests, self.now).await.unwrap();
    }

    async fn wait(&mut self, milliseconds: u64) {
        self.now += Duration::from_millis(milliseconds);
        self.step(Vec::new()).await;
    }

    async fn connect(&mut self, number: usize) {
        let node = &mut self.nodes[number];
        if node.wire.is_some() {
            return;
        }
        let Some(Said::Hello(hello)) = node
            .outbox
            .hello(node.inventory.clone(), Vec::new())
            .message
        else {
            panic!("no hello")
        };
        let start_id = hello.start_id.clone();
        let (orders, down) = mpsc::channel(4096);
        let (reply, session) = oneshot::channel();
        node.backlog = node.backlog.max(hello.backlog);
        self.step(vec![Request::Join(Box::new(hello), orders, reply)])
            .await;
        self.nodes[number].wire = Some(Wire {
            start_id,
            session: session.await.unwrap().unwrap(),
            up: VecDeque::new(),
            down,
        });
    }

    /// `kept` of the events on their way still arrive, some time.
    async fn cut(&mut self, number: usize, kept: usize, silent: bool) {
        let node = &mut self.nodes[number];
        let Some(wire) = node.wire.take() else { return };
        node.strays.extend(
            wire.up
                .into_iter()
                .take(kept)
                .map(|event| (wire.start_id.clone(), event)),
        );
        let node = node.inventory.node.as_str().into();
        self.step(vec![Request::Leave {
            node,
            session: wire.session,
            silent,
        }])
        .await;
    }

    fn work(&mut self, number: usize, most: usize) {
        let node = &mut self.nodes[number];
        for observation in node.unsaid.drain(..most.min(node.unsaid.len())) {
            self.last_mark += 1;
            node.marks.push(self.last_mark);
            node.outbox.push(&Observation {
                unix_ms: self.last_mark,
                ..observation
            });
        }
        if let Some(wire) = &mut node.wire {
            node.outbox.pump(|message| {
                if let Some(Said::Event(event)) = message().message {
                    wire.up.push_back(event);
                }
                true
            });
        }
    }

    /// With `torn`, only that many bytes of an append reach the disk.
    fn write_spool(&mut self, number: usize, torn: Option<usize>) {
        let node = &mut self.nodes[number];
        match (node.outbox.spool_write(), torn) {
            (Some(SpoolWrite::Append(bytes)), _) => node
                .spool
                .extend(bytes.into_iter().take(torn.unwrap_or(usize::MAX))),
            (Some(SpoolWrite::Replace(bytes)), None) => node.spool = bytes,
            _ => {}
        }
        node.safe = if torn.is_none() {
            node.marks.len()
        } else {
            node.safe
        };
    }

    async fn deliver(&mut self, number: usize, most: usize, strays: bool) {
        let node = &mut self.nodes[number];
        let events: Vec<_> = match &mut node.wire {
            Some(wire) if !strays => wire
                .up
                .drain(..most.min(wire.up.len()))
                .map(|event| (wire.start_id.clone(), event))
                .collect(),
            _ => node.strays.drain(..most.min(node.strays.len())).collect(),
        };
        let request = |(start_id, event): (String, _)| {
            Request::Event(Box::new(Incoming::new(
                &node.inventory.node,
                &start_id,
                event,
            )))
        };
        let requests = events.into_iter().map(request).collect();
        self.step(requests).await;
    }

    fn hear(&mut self, number: usize, most: usize) {
        let node = &mut self.nodes[number];
        for order in std::iter::from_fn(|| node.wire.as_mut()?.down.try_recv().ok()).take(most) {
            match *order {
                Order::Acknowledged(sequence) => {
                    node.outbox.acknowledge(sequence);
                    node.safe = node
                        .safe
                        .max(sequence.saturating_sub(node.backlog) as usize);
                }
                order => {
                    if let Order::Start(task) = &order
                        && !node.agent.seen.contains(&task.id)
                    {
                        assert!(
                            self.started.insert(task.id.clone()),
                            "a new agent was given its forerunner's task"
                        );
                    }
                    let response = node.agent.obey(order, &node.inventory, BAD);
                    node.unsaid.extend(response.observations);
                }
            }
        }
    }

    async fn crash_agent(&mut self, number: usize, random: &mut Rng) {
        self.write_spool(number, Some(random.usize(..300)));
        self.cut(number, random.usize(..4), false).await;
        let node = &mut self.nodes[number];
        self.excused.extend(node.marks.drain(..).skip(node.safe));
        node.outbox = Outbox::new(random.u64(..).to_string(), &node.spool);
        node.safe = 0;
        node.backlog = 0;
        node.agent = FakeAgent::default();
        node.unsaid.clear();
    }

    async fn crash_coordinator(&mut self) {
        for node in &mut self.nodes {
            node.wire = None;
            node.strays.clear();
        }
        self.executor = Executor::restore(self.store.clone(), &self.settings, self.now)
            .await
            .unwrap();
    }

    /// Lets one node hear and say all that it has to, with no fault.
    async fn serve(&mut self, node: usize) {
        self.connect(node).await;
        self.hear(node, usize::MAX);
        self.work(node, usize::MAX);
        self.deliver(node, usize::MAX, false).await;
        self.hear(node, usize::MAX);
    }

    async fn serve_until_a_step(&mut self, node: usize) {
        let is_ready = |observation: &Observation| {
            matches!(observation.fact, Some(observation::Fact::Ready(_)))
        };
        for _ in 0..20 {
            self.wait(1000).await;
            self.hear(node, usize::MAX);
            if self.nodes[node].unsaid.iter().any(is_ready) {
                return;
            }
            self.serve(node).await;
        }
        panic!("no step was sent");
    }

    /// With no more faults, for those nodes, until the run is over and they have nothing left to
    /// say.
    async fn calm(&mut self, nodes: std::ops::Range<usize>) -> Report {
        for _ in 0..200 {
            for node in nodes.clone() {
                self.serve(node).await;
            }
            self.wait(2000).await;
            let run = self.store.run(1).await.unwrap().unwrap();
            if run.is_over()
                && self.nodes[nodes.clone()]
                    .iter()
                    .all(|node| node.outbox.is_empty() && node.unsaid.is_empty())
            {
                let mut stored = self.store.load(run).await.unwrap();
                let report = fleet_diagnosis::judge(&stored.run, &stored.evidence);
                assert_eq!(
                    report.cause.to_string(),
                    stored.run.cause,
                    "the store tells another story than the executor's memory"
                );
                let thrifty =
                    fleet_diagnosis::judge_and_drop_attempts(&stored.run, &mut stored.evidence);
                assert_eq!(format!("{thrifty:?}"), format!("{report:?}"));
                return report;
            }
        }
        panic!("the run never ended");
    }

    async fn own_connection(&self) -> sqlx::SqliteConnection {
        let Database::Sqlite(path) = &self.settings.database else {
            panic!("it is SQLite")
        };
        let connection = sqlx::SqliteConnection::connect(path.to_str().unwrap());
        connection.await.unwrap()
    }

    async fn schema(&self) -> i64 {
        let mut connection = self.own_connection().await;
        let newest = sqlx::query_scalar("SELECT MAX(version) FROM schema_versions");
        newest.fetch_one(&mut connection).await.unwrap()
    }

    async fn stored_marks(&self) -> Vec<u64> {
        let mut connection = self.own_connection().await;
        let rows = sqlx::query_as::<_, (String, Vec<u8>)>(
            "SELECT kind, observation FROM events WHERE source NOT LIKE 'coordinator/%'",
        );
        let mut marks = Vec::new();
        for (kind, bytes) in rows.fetch_all(&mut connection).await.unwrap() {
            if kind != "bundle" {
                marks.push(Observation::decode(&*bytes).unwrap().unix_ms);
                continue;
            }
            let records = zstd::decode_all(&*bytes).unwrap();
            let mut rest = records.as_slice();
            while !rest.is_empty() {
                let observation = Observation::decode_length_delimited(&mut rest);
                marks.push(observation.unwrap().unix_ms);
            }
        }
        marks
    }
}

/// Gives the verdict on the bad card.
async fn schedule(seed: u64) -> Verdict {
    let mut random = Rng::with_seed(seed);
    let has_links = seed % 2 == 1;
    let mut world = if has_links {
        World::with_links().await
    } else {
        World::with_a_run(2).await
    };
    world.has_bundles = seed % 4 >= 2;
    if has_links {
        // Otherwise few schedules would get as far as the links.
        world.serve_until_a_step(1).await;
    }
    for _ in 0..random.usize(40..160) {
        let node = random.usize(..2);
        let most = random.usize(1..5);
        match random.u8(..100) {
            0..20 => world.hear(node, most),
            20..42 => world.work(node, most),
            42..57 => world.deliver(node, most, false).await,
            57..60 => world.deliver(node, most, true).await,
            60..70 => world.write_spool(node, None),
            70..83 => world.connect(node).await,
            83..91 => {
                world
                    .wait(if random.u8(..20) == 0 { 50_000 } else { 500 })
                    .await
            }
            91..96 => world.cut(node, most, random.bool()).await,
            96..98 => world.crash_agent(node, &mut random).await,
            _ => world.crash_coordinator().await,
        }
    }
    let report = world.calm(0..2).await;
    let marks = world.stored_marks().await;
    let distinct: BTreeSet<_> = marks.iter().copied().collect();
    assert_eq!(
        distinct.len(),
        marks.len(),
        "seed {seed} stored an event twice"
    );
    let lost = (1..=world.last_mark)
        .find(|mark| !distinct.contains(mark) && !world.excused.contains(mark));
    assert_eq!(lost, None, "seed {seed} lost an event");
    let verdicts: Vec<_> = report.devices.iter().map(|card| card.verdict).collect();
    let (&of_bad_card, of_sound_cards) = verdicts.split_first().unwrap();
    let is_unblamed = |verdict: &Verdict| matches!(verdict, Verdict::Pass | Verdict::Untested);
    assert!(
        of_bad_card != Verdict::Pass && of_sound_cards.iter().all(is_unblamed),
        "seed {seed}: {verdicts:?}"
    );
    if has_links
        && of_sound_cards
            .iter()
            .all(|&verdict| verdict == Verdict::Pass)
    {
        assert_eq!(
            report.links.len(),
            3,
            "seed {seed} passed cards with a link untested"
        );
    }
    world.store.close().await;
    of_bad_card
}

#[tokio::test]
async fn no_schedule_of_crashes_drops_and_resends_loses_or_repeats_an_event() {
    for seed in 0..QUICK_SCHEDULES {
        schedule(seed).await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn many_more_schedules_lose_no_event_and_come_to_every_verdict() {
    let mut verdicts = BTreeSet::new();
    for seed in QUICK_SCHEDULES..ALL_SCHEDULES {
        verdicts.insert(schedule(seed).await);
    }
    assert_eq!(
        verdicts,
        [Verdict::Fail, Verdict::Suspect, Verdict::Untested].into(),
        "the schedules are too mild or too harsh"
    );
}
