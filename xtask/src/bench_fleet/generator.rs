//! Many nodes in one process, each with the agent's own link and outbox, and its own key and
//! connection.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleet_agent::link::{self, Dial, LinkEvent};
use fleet_agent::outbox::Outbox;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::{AgentMessage, Inventory, Observation, Timings};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::fake_node::{self, FakeAgent, Response};

const SHORTEST_LOAD: Duration = Duration::from_secs(1);
/// A load's observations come in this many batches, as telemetry windows end.
const BATCHES: usize = 3;
/// Nodes are switched on one after the other, this far apart.
const BOOT_INTERVAL: Duration = Duration::from_millis(8);

struct Node {
    inventory: Inventory,
    bad_card: String,
    agent: FakeAgent,
    outbox: Outbox,
    stream: Option<mpsc::Sender<AgentMessage>>,
    /// Observations that are yet to be made, by their time and then their order.
    due: BTreeMap<(Instant, u64), Box<Observation>>,
    observations_planned: u64,
}

impl Node {
    fn new(number: usize) -> Self {
        Self {
            inventory: fake_node::inventory(number, super::CARDS),
            bad_card: super::bad_card(number).unwrap_or_default(),
            agent: FakeAgent::default(),
            outbox: Outbox::new(format!("{:032x}", fastrand::u128(..)), &[]),
            stream: None,
            due: BTreeMap::new(),
            observations_planned: 0,
        }
    }

    fn on_link(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Opened(stream) => {
                let hello = self.outbox.hello(self.inventory.clone(), Vec::new());
                stream.try_send(hello).ok();
                self.stream = Some(stream);
            }
            LinkEvent::Received(received) => match received.message {
                Some(Order::Acknowledged(sequence)) => self.outbox.acknowledge(sequence),
                Some(order) => {
                    let response = self.agent.obey(order, &self.inventory, &self.bad_card);
                    self.schedule(response);
                }
                None => {}
            },
        }
    }

    fn schedule(&mut self, response: Response) {
        let takes = match response.budget_ms {
            Some(budget_ms) => SHORTEST_LOAD.max(Duration::from_millis(budget_ms)),
            None => Duration::ZERO,
        };
        let now = Instant::now();
        let count = response.observations.len();
        for (index, observation) in response.observations.into_iter().enumerate() {
            let batch = (BATCHES * (index + 1)).div_ceil(count);
            let at = now + takes * batch as u32 / BATCHES as u32;
            self.observations_planned += 1;
            self.due
                .insert((at, self.observations_planned), Box::new(observation));
        }
    }

    fn observe_what_is_due(&mut self) {
        let now = Instant::now();
        for (_, observation) in self.due.extract_if(.., |&(at, _), _| at <= now) {
            self.outbox.push(&observation);
        }
    }

    fn send_events(&mut self) {
        if let Some(stream) = &self.stream {
            self.outbox
                .pump(|event| stream.try_reserve().map(|room| room.send(event())).is_ok());
        }
    }
}

/// Ends only when the coordinator turns the node away, and says why.
async fn serve(number: usize, dial: Dial, mut reconnect: watch::Receiver<()>) -> String {
    let mut node = Node::new(number);
    loop {
        let (events, mut heard) = mpsc::channel(16);
        let mut link = Box::pin(link::stay_connected(
            dial.clone(),
            Timings::default(),
            events,
        ));
        node.stream = None;
        loop {
            let next = node.due.keys().next().map(|&(at, _)| at);
            let next_is_due = sleep_until(next.unwrap_or_else(Instant::now));
            tokio::select! {
                refusal = &mut link => return refusal.to_string(),
                _ = reconnect.changed() => break,
                Some(event) = heard.recv() => node.on_link(event),
                () = next_is_due, if next.is_some() => node.observe_what_is_due(),
            }
            node.send_events();
        }
    }
}

/// At each line on stdin, every node drops its connection and dials again. It ends with stdin.
pub fn run(first: usize, count: usize, folder: &Path) -> Result<()> {
    let command = std::fs::read_to_string(folder.join("join-command"))?;
    let [token, _, _, _, address, _, pin] = command.split_whitespace().collect::<Vec<_>>()[..]
    else {
        bail!("an unknown join command")
    };
    let (_, token) = token.split_once('=').context("no token")?;
    let pin = pin.parse()?;
    let invitation = Some((token.to_owned(), pin));
    let addresses: fleet_rpc::Addresses = address.parse()?;

    let (order_reconnect, reconnect) = watch::channel(());
    std::thread::spawn(move || {
        for _line in std::io::stdin().lines() {
            order_reconnect.send_replace(());
        }
        std::process::exit(0)
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut nodes = JoinSet::new();
        for number in first..first + count {
            let dial = Dial {
                addresses: addresses.clone(),
                node: fake_node::inventory(number, 0).node,
                credentials: folder.join(format!("keys/{number}")),
                invitation: invitation.clone(),
            };
            nodes.spawn(serve(number, dial, reconnect.clone()));
            sleep(BOOT_INTERVAL).await;
        }
        bail!("a node stopped: {:?}", nodes.join_next().await)
    })
}
