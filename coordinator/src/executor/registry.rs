//! The nodes that the coordinator knows, and the stream to each. No I/O, and the time is an argument.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::{CoordinatorMessage, Hello, Inventory, ids};
use tokio::sync::mpsc;
use tonic::Status;

pub type Stream = mpsc::Sender<Result<CoordinatorMessage, Status>>;

const MAX_START_ID_BYTES: usize = 128;

struct Session {
    number: u64,
    stream: Stream,
    acknowledged: u64,
}

pub struct Node {
    pub inventory: Inventory,
    /// Of the last agent that joined. Empty if none has since the coordinator started.
    pub start_id: String,
    last_seen_ms: u64,
    session: Option<Session>,
    left: Instant,
}

impl Node {
    pub fn online(&self) -> bool {
        self.session.is_some()
    }

    pub fn last_seen_ms(&self, now_ms: u64) -> u64 {
        if self.online() { now_ms } else { self.last_seen_ms }
    }

    pub fn away(&self, now: Instant) -> Duration {
        if self.online() { Duration::ZERO } else { now - self.left }
    }
}

#[derive(Default)]
pub struct Registry {
    pub nodes: BTreeMap<String, Node>,
    sessions: u64,
    /// Nodes whose row in the store is out of date.
    changed: BTreeSet<String>,
}

pub fn check(hello: &Hello) -> Result<&Inventory, Status> {
    let inventory = hello.inventory.as_ref().filter(|inventory| inventory.host.is_some());
    let inventory = inventory.ok_or_else(|| Status::invalid_argument("the hello has no inventory"))?;
    if hello.protocol != fleet_proto::PROTOCOL
        || !hello.capabilities.iter().any(|it| it == fleet_proto::BURN_IN_CAPABILITY)
    {
        let ours = env!("CARGO_PKG_VERSION");
        return Err(Status::failed_precondition(format!(
            "this agent cannot work with coordinator {ours}: run one version on both"
        )));
    }
    if !(1..=MAX_START_ID_BYTES).contains(&hello.start_id.len()) || inventory.labels.len() > ids::MAX_LABELS {
        return Err(Status::invalid_argument(format!(
            "a hello needs a start id, and may have {} labels",
            ids::MAX_LABELS
        )));
    }
    let labels = inventory.labels.iter().try_for_each(|(key, value)| ids::check_label(key, value));
    labels.and(ids::check_node_name(&inventory.node)).map(|()| inventory).map_err(Status::invalid_argument)
}

impl Registry {
    pub fn remember(&mut self, inventory: Inventory, last_seen_ms: u64, now: Instant) {
        self.nodes.insert(
            inventory.node.clone(),
            Node { inventory, start_id: String::new(), last_seen_ms, session: None, left: now },
        );
    }

    pub fn online(&self, name: &str) -> bool {
        self.nodes.get(name).is_some_and(Node::online)
    }

    /// Returns the session's number. An agent may replace its own stream, but not another agent's.
    pub fn join(&mut self, hello: &Hello, stream: Stream, now: Instant) -> Result<u64, Status> {
        let inventory = check(hello)?.clone();
        let name = inventory.node.clone();
        if self.nodes.get(&name).is_some_and(|node| node.online() && node.start_id != hello.start_id) {
            return Err(Status::already_exists(format!(
                "another agent is connected as {name}: give each its own --name"
            )));
        }
        self.sessions += 1;
        let session = Some(Session { number: self.sessions, stream, acknowledged: 0 });
        self.nodes.insert(
            name.clone(),
            Node { inventory, start_id: hello.start_id.clone(), last_seen_ms: 0, session, left: now },
        );
        self.changed.insert(name);
        Ok(self.sessions)
    }

    pub fn leave(&mut self, name: &str, number: u64, now: Instant, now_ms: u64) {
        if let Some(node) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.session.as_ref().is_some_and(|session| session.number == number))
        {
            tracing::info!("{name} left");
            (node.session, node.left, node.last_seen_ms) = (None, now, now_ms);
            self.changed.insert(name.into());
        }
    }

    /// A survey renews what the hello said of the hardware. The name and labels stay as they were checked.
    pub fn refresh(&mut self, name: &str, fresh: &Inventory) {
        if let Some(Node { inventory, .. }) = self.nodes.get_mut(name).filter(|_| fresh.host.is_some()) {
            *inventory = Inventory { node: name.into(), labels: inventory.labels.clone(), ..fresh.clone() };
            self.changed.insert(name.into());
        }
    }

    pub fn take_changed(&mut self, now_ms: u64) -> Vec<(Inventory, u64)> {
        let changed = std::mem::take(&mut self.changed);
        changed
            .iter()
            .filter_map(|name| self.nodes.get(name))
            .map(|node| (node.inventory.clone(), node.last_seen_ms(now_ms)))
            .collect()
    }

    /// An agent that has let its queue fill loses its stream, and is sent everything again when it returns.
    pub fn send(&mut self, name: &str, order: Order, now: Instant) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let message = Ok(CoordinatorMessage { message: Some(order) });
        if node.session.as_ref().is_some_and(|session| {
            matches!(session.stream.try_send(message), Err(mpsc::error::TrySendError::Full(_)))
        }) {
            (node.session, node.left) = (None, now);
        }
    }

    pub fn acknowledge(&mut self, name: &str, start_id: &str, sequence: u64, now: Instant) {
        if let Some(session) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.start_id == start_id)
            .and_then(|node| node.session.as_mut())
        {
            session.acknowledged = sequence;
            self.send(name, Order::Acknowledged(sequence), now);
        }
    }

    /// Renews every lease.
    pub fn heartbeat(&mut self, now: Instant) {
        let due = self
            .nodes
            .iter()
            .filter_map(|(name, node)| Some((name.clone(), node.session.as_ref()?.acknowledged)));
        for (name, sequence) in due.collect::<Vec<_>>() {
            self.send(&name, Order::Acknowledged(sequence), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    fn hello(node: &str, start_id: &str) -> Hello {
        let inventory =
            Some(Inventory { node: node.into(), host: Some(Default::default()), ..Inventory::default() });
        let capabilities = vec![fleet_proto::BURN_IN_CAPABILITY.into()];
        Hello {
            protocol: fleet_proto::PROTOCOL,
            start_id: start_id.into(),
            capabilities,
            inventory,
            running_tasks: Vec::new(),
        }
    }

    #[test]
    fn a_name_belongs_to_one_agent_and_an_old_stream_cannot_end_a_new_one() {
        let (mut registry, now, (stream, _orders)) = (Registry::default(), Instant::now(), mpsc::channel(1));
        let mut join = |hello| registry.join(&hello, stream.clone(), now).map_err(|status| status.code());
        assert_eq!((join(hello("n1", "a")), join(hello("n1", "a"))), (Ok(1), Ok(2)));
        assert_eq!(join(hello("n1", "b")), Err(Code::AlreadyExists));
        assert_eq!(join(hello("n 2", "b")), Err(Code::InvalidArgument));
        assert_eq!(join(Hello { protocol: 99, ..hello("n2", "b") }), Err(Code::FailedPrecondition));
        registry.leave("n1", 1, now, 0);
        registry.heartbeat(now);
        assert!(registry.online("n1"));
        registry.heartbeat(now);
        assert!(!registry.online("n1"), "its queue of one was full");
    }
}
