//! Many nodes in one process. Each is a model of an agent behind the agent's own link and outbox,
//! with its own key and connection.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleet_agent::link::{self, Dial, LinkEvent};
use fleet_agent::outbox::Outbox;
use fleet_platform::unix_ms;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::observation::Fact;
use fleet_proto::{AgentMessage, Timings};
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::model::{ModelAgent, hardware};

/// Nodes are switched on one after the other, this far apart.
const BOOT_INTERVAL: Duration = Duration::from_millis(20);

/// What one node has been through. Its times are Unix milliseconds, and 0 for never.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct NodeRecord {
    /// When the coordinator first spoke on the node's newest stream, which renews its leases.
    pub answered_ms: u64,
    /// When it was first acknowledged events that had waited for that stream, if any had.
    pub events_taken_ms: u64,
    /// When it was sent its first task.
    pub started_ms: u64,
    /// When its last task ended.
    pub ended_ms: u64,
    /// The longest that it went without a word from the coordinator.
    pub longest_silence_ms: u64,
    pub observations: u64,
    pub observed_bytes: u64,
}

type SharedRecord = Arc<Mutex<NodeRecord>>;

fn lock(record: &SharedRecord) -> MutexGuard<'_, NodeRecord> {
    record.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Node {
    agent: ModelAgent,
    outbox: Outbox,
    stream: Option<mpsc::Sender<AgentMessage>>,
    is_stream_answered: bool,
    /// Events were waiting when the stream opened, and none has been acknowledged yet.
    has_backlog: bool,
    last_heard_ms: Option<u64>,
    record: SharedRecord,
}

impl Node {
    fn new(number: usize, record: SharedRecord) -> Self {
        let mut agent = ModelAgent::new(hardware::inventory(number, super::CARDS), unix_ms());
        agent.bad_card = super::bad_card(number);
        Self {
            agent,
            outbox: Outbox::new(format!("{:032x}", fastrand::u128(..)), &[]),
            stream: None,
            is_stream_answered: false,
            has_backlog: false,
            last_heard_ms: None,
            record,
        }
    }

    fn on_link(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Opened(stream) => {
                let inventory = self.agent.inventory.clone();
                let hello = self.outbox.hello(inventory, self.agent.running_tasks());
                stream.try_send(hello).ok();
                self.stream = Some(stream);
                self.is_stream_answered = false;
                self.has_backlog = !self.outbox.is_empty();
            }
            LinkEvent::Received(received) => {
                let now_ms = unix_ms();
                self.note_word(received.message.as_ref(), now_ms);
                match received.message {
                    Some(Order::Acknowledged(sequence)) => self.outbox.acknowledge(sequence),
                    Some(order) => self.agent.obey(order, now_ms),
                    None => {}
                }
            }
        }
    }

    fn note_word(&mut self, order: Option<&Order>, now_ms: u64) {
        let mut record = lock(&self.record);
        if !std::mem::replace(&mut self.is_stream_answered, true) {
            record.answered_ms = now_ms;
        }
        if self.has_backlog && matches!(order, Some(Order::Acknowledged(1..))) {
            self.has_backlog = false;
            record.events_taken_ms = now_ms;
        }
        if record.started_ms == 0 && matches!(order, Some(Order::Start(_))) {
            record.started_ms = now_ms;
        }
        if let Some(before_ms) = self.last_heard_ms.replace(now_ms) {
            let silence_ms = now_ms.saturating_sub(before_ms);
            record.longest_silence_ms = record.longest_silence_ms.max(silence_ms);
        }
    }

    fn send_events(&mut self) {
        let mut record = lock(&self.record);
        for observation in std::mem::take(&mut self.agent.observed) {
            record.observations += 1;
            record.observed_bytes += observation.encoded_len() as u64;
            if matches!(observation.fact, Some(Fact::Ending(_))) {
                record.ended_ms = observation.unix_ms;
            }
            self.outbox.push(&observation);
        }
        if let Some(stream) = &self.stream {
            self.outbox
                .pump(|event| stream.try_reserve().map(|room| room.send(event())).is_ok());
        }
    }
}

/// Ends only when the coordinator turns the node away, and says why.
async fn serve(mut node: Node, dial: Dial) -> String {
    let (events, mut heard) = mpsc::channel(16);
    let link = tokio::spawn(link::stay_connected(dial, Timings::default(), events));
    let mut alarm = std::pin::pin!(sleep(Duration::ZERO));
    loop {
        tokio::select! {
            event = heard.recv() => match event {
                Some(event) => node.on_link(event),
                None => return link.await.unwrap_or_else(|error| error.to_string()),
            },
            () = &mut alarm => node.agent.advance(unix_ms()),
        }
        node.send_events();
        let wait = Duration::from_millis(node.agent.due_ms().saturating_sub(unix_ms()));
        alarm.as_mut().reset(Instant::now() + wait);
    }
}

/// Answers each line on stdin with a line of JSON, which has the record of every node. The process
/// ends with stdin.
fn answer_questions(records: &[SharedRecord]) -> ! {
    for _question in std::io::stdin().lines() {
        let records: Vec<_> = records.iter().map(|record| lock(record).clone()).collect();
        println!("{}", serde_json::json!(records));
    }
    std::process::exit(0)
}

/// Runs `count` nodes, numbered from `first`, for the coordinator whose data are in `folder`.
pub fn run(first: usize, count: usize, folder: &Path) -> Result<()> {
    let command = std::fs::read_to_string(folder.join("join-command"))?;
    let [token, _, _, _, address, _, pin] = command.split_whitespace().collect::<Vec<_>>()[..]
    else {
        bail!("an unknown join command")
    };
    let (_, token) = token.split_once('=').context("no token")?;
    let invitation = Some((token.to_owned(), pin.parse()?));
    let addresses: fleet_rpc::Addresses = address.parse()?;

    let records: Vec<_> = (0..count).map(|_| SharedRecord::default()).collect();
    let shared = records.clone();
    std::thread::spawn(move || answer_questions(&shared));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut nodes = JoinSet::new();
        for (number, record) in (first..).zip(records) {
            let dial = Dial {
                addresses: addresses.clone(),
                node: hardware::node_name(number),
                credentials: folder.join(format!("keys/{number}")),
                invitation: invitation.clone(),
            };
            nodes.spawn(serve(Node::new(number, record), dial));
            sleep(BOOT_INTERVAL).await;
        }
        bail!("a node stopped: {:?}", nodes.join_next().await)
    })
}
