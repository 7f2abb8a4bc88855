//! The nodes that the coordinator knows, and the stream to each. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fleet_diagnosis::{CardChange, Evidence};
use fleet_platform::unix_ms;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ids::{DeviceId, NodeName};
use fleet_proto::{CardEvent, Clue, Gpu, Hello, Inventory, NetworkPort, NodeVerdict};
use prost::Message;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;
use tonic::Status;

use super::card_claims::CardClaims;
use super::hello::{self, MAX_HELLO_BYTES};

/// The queue of orders to one agent. They are boxed, because a queue sets room aside for each.
pub type Stream = mpsc::Sender<Box<Order>>;

/// How long a second agent with a node's name is remembered. It tries again sooner than this.
const TWIN_MEMORY: Duration = Duration::from_secs(30);

/// One open stream of an agent.
struct Session {
    number: u64,
    stream: Stream,
    /// The highest sequence number that has been committed.
    acknowledged: u64,
    /// The last sequence number of the events that earlier agents left.
    backlog: u64,
    /// When another agent last asked for its name.
    twin_seen: Option<Instant>,
}

/// A node that has joined at some time.
pub struct Node {
    pub inventory: Inventory,
    /// That of the last agent that joined. Empty if none has since the coordinator started.
    pub start_id: String,
    last_seen_ms: u64,
    session: Option<Session>,
    /// When its last stream ended.
    left: Instant,
    /// That stream went quiet, and was not closed.
    left_silently: bool,
    /// When it last fell silent. This outlasts its return, since the nodes behind a mended switch
    /// come back one by one.
    pub last_silence: Option<Instant>,
    /// How far its clock is ahead of the coordinator's.
    skew_ms: i64,
}

impl Node {
    fn offline(inventory: Inventory, last_seen_ms: u64, now: Instant) -> Self {
        Self {
            inventory,
            start_id: String::new(),
            last_seen_ms,
            session: None,
            left: now,
            left_silently: false,
            last_silence: None,
            skew_ms: 0,
        }
    }

    pub fn online(&self) -> bool {
        self.session.is_some()
    }

    pub fn last_seen_ms(&self, now_ms: u64) -> u64 {
        if self.online() {
            now_ms
        } else {
            self.last_seen_ms
        }
    }

    /// How long it has been offline, if it is.
    pub fn away(&self, now: Instant) -> Option<Duration> {
        (!self.online()).then(|| now - self.left)
    }

    /// When it left, if it did so without closing its connection.
    pub fn fell_silent(&self) -> Option<Instant> {
        self.left_silently.then_some(self.left)
    }

    /// Whether it is still handing in what earlier agents left.
    pub fn has_backlog(&self) -> bool {
        self.session
            .as_ref()
            .is_some_and(|session| session.acknowledged < session.backlog)
    }

    /// Whether a second agent with its name has just been refused.
    pub fn has_twin(&self, now: Instant) -> bool {
        let seen = self.session.as_ref().and_then(|session| session.twin_seen);
        seen.is_some_and(|seen| now - seen < TWIN_MEMORY)
    }

    /// What a line of its kernel's log adds to a card's history. That is dated by the coordinator's
    /// clock, because a card's faults and passes are weighed in the order of their times.
    pub fn card_event(&self, clue: &Clue) -> Option<CardEvent> {
        let now_on_node_ms = unix_ms().saturating_add_signed(self.skew_ms);
        let mut event = fleet_diagnosis::event_of_clue(&self.inventory, clue, now_on_node_ms)?;
        event.unix_ms = event.unix_ms.saturating_sub_signed(self.skew_ms);
        Some(event)
    }

    fn end_session(&mut self, now: Instant) {
        self.session = None;
        self.left = now;
        self.last_seen_ms = unix_ms();
    }

    /// An agent that has let its queue fill loses its stream, and is sent everything again when it
    /// returns.
    fn send(&mut self, order: Order, now: Instant) {
        let Some(session) = &self.session else {
            return;
        };
        if let Err(TrySendError::Full(_)) = session.stream.try_send(Box::new(order)) {
            self.end_session(now);
        }
    }
}

fn has_same_ports(before: &Inventory, now: &Inventory) -> bool {
    fn identity(port: &NetworkPort) -> (&str, &str) {
        (&port.name, &port.hardware_address)
    }
    let ports_now = now.network_ports.iter().map(identity);
    before.network_ports.iter().map(identity).eq(ports_now)
}

/// All known nodes.
#[derive(Default)]
pub struct Registry {
    pub nodes: BTreeMap<NodeName, Node>,
    /// How many sessions there have been, which numbers them.
    sessions: u64,
    /// Nodes whose row in the store is out of date.
    changed: BTreeSet<NodeName>,
    /// Cards that were seen in a new place, which is still to be stored.
    pub sightings: Vec<CardEvent>,
    /// The nodes whose cards are not those of their last inventories, and those that had none.
    pub with_other_cards: BTreeSet<NodeName>,
    pub newcomers: BTreeSet<NodeName>,
    /// The disputes over UUIDs that have begun, and are still to be told.
    pub disputes: Vec<CardChange>,
    claims: CardClaims,
    /// A node or a card has appeared or gone, or a node has a new boot or driver, since this was
    /// last cleared.
    pub has_new_hardware: bool,
    /// What each node's agent was last told of its state.
    verdicts: BTreeMap<NodeName, NodeVerdict>,
}

impl Registry {
    /// Adds a node from the store, as offline.
    pub fn remember(&mut self, inventory: Inventory, last_seen_ms: u64, now: Instant) {
        self.claims.note(None, &inventory);
        let name = inventory.node.as_str().into();
        self.nodes
            .insert(name, Node::offline(inventory, last_seen_ms, now));
    }

    pub fn online(&self, name: &str) -> bool {
        self.nodes.get(name).is_some_and(Node::online)
    }

    /// Returns the session's number. An agent may replace its own stream, but not another agent's.
    pub fn join(&mut self, hello: &Hello, stream: Stream, now: Instant) -> Result<u64, Status> {
        let mut inventory = hello::check(hello)?.clone();
        let name = NodeName::from(inventory.node.as_str());
        if let Some(known) = self.nodes.get_mut(&name)
            && known.start_id != hello.start_id
            && let Some(session) = &mut known.session
        {
            if session.twin_seen.replace(now).is_none() {
                tracing::warn!(node = &*name, "a second agent has asked for this name");
            }
            return Err(Status::already_exists(format!(
                "another agent is connected as {name}: give each its own --name"
            )));
        }

        let has_card_back = self.settle_claims(&mut inventory);
        self.note_moved_cards(&inventory, has_card_back);
        self.sessions += 1;
        let mut node = Node::offline(inventory, 0, now);
        node.start_id = hello.start_id.clone();
        node.last_silence = self.nodes.get(&name).and_then(|known| known.last_silence);
        node.session = Some(Session {
            number: self.sessions,
            stream,
            acknowledged: 0,
            backlog: hello.backlog,
            twin_seen: None,
        });
        if hello.unix_ms != 0 {
            node.skew_ms = hello.unix_ms.wrapping_sub(unix_ms()) as i64;
        }
        if let Some(verdict) = self.verdicts.get(&name) {
            node.send(Order::Verdict(verdict.clone()), now);
        }
        self.nodes.insert(name.clone(), node);
        self.changed.insert(name);
        Ok(self.sessions)
    }

    /// Takes from an inventory the UUIDs that are another node's, and from other nodes those that
    /// are its own. It returns whether the node has a card back that was last seen elsewhere.
    fn settle_claims(&mut self, fresh: &mut Inventory) -> bool {
        let settled = self.claims.settle(&mut self.nodes, fresh);
        self.has_new_hardware |= !settled.demoted.is_empty();
        self.changed.extend(settled.demoted);
        self.disputes.extend(settled.disputes);
        settled.has_card_back
    }

    /// The cards of a run whose UUIDs belong to other nodes.
    pub fn impostors(&self, evidence: &Evidence) -> BTreeSet<DeviceId> {
        self.claims.impostors(&self.nodes, evidence)
    }

    /// Notes the cards that were not where they are now.
    fn note_moved_cards(&mut self, fresh: &Inventory, has_card_back: bool) {
        let name = NodeName::from(fresh.node.as_str());
        let node = self.nodes.get(&name);
        let before = node.map(|node| &node.inventory);
        self.claims.note(before, fresh);

        let was_there = |gpu: &Gpu| {
            let mut cards_before = before.iter().flat_map(|before| &before.gpus);
            cards_before.any(|old| {
                old.index == gpu.index && old.uuid == gpu.uuid && old.pci_address == gpu.pci_address
            })
        };
        // While a node was down, its card may have been to another and back. The store drops repeats.
        let has_rebooted = before.is_some_and(|before| before.boot_id != fresh.boot_id);
        for sighting in fleet_diagnosis::sightings(fresh, unix_ms()) {
            if has_card_back || has_rebooted || !sighting.gpu.as_ref().is_some_and(was_there) {
                self.sightings.push(sighting);
            }
        }

        let Some(before) = before else {
            self.has_new_hardware = true;
            self.newcomers.insert(name);
            return;
        };
        let has_same_cards = before.gpus.len() == fresh.gpus.len()
            && before.pci_cards.len() == fresh.pci_cards.len()
            && fresh.gpus.iter().all(was_there);
        // A rolling test follows a new driver, and the restart of a failed node.
        let has_same_software = !has_rebooted && before.driver_version() == fresh.driver_version();
        let is_first_join = node.is_some_and(|node| node.start_id.is_empty());
        self.has_new_hardware |= is_first_join
            || !has_same_cards
            || !has_same_software
            || !has_same_ports(before, fresh);
        if !has_same_cards {
            self.with_other_cards.insert(name);
        }
    }

    /// Ends the session with that number. One that has been replaced is left alone.
    pub fn leave(&mut self, name: &str, number: u64, silent: bool, now: Instant) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        if node
            .session
            .as_ref()
            .is_none_or(|session| session.number != number)
        {
            return;
        }
        node.end_session(now);
        node.left_silently = silent;
        if silent {
            tracing::info!(node = name, "went silent");
            node.last_silence = Some(now);
        } else {
            tracing::info!(node = name, "left");
        }
        self.changed.insert(name.into());
    }

    /// A survey renews what the hello said of the hardware. The name and labels stay as they were
    /// checked.
    pub fn refresh(&mut self, name: &str, start_id: &str, surveyed: &Inventory) {
        self.renew_inventory(name, start_id, surveyed);
        self.claims.note_survey(&self.nodes, name, surveyed);
    }

    fn renew_inventory(&mut self, name: &str, start_id: &str, surveyed: &Inventory) {
        let Some(node) = self.nodes.get(name) else {
            return;
        };
        if node.start_id != start_id || surveyed.host.is_none() {
            return;
        }
        let mut fresh = Inventory {
            node: name.into(),
            labels: node.inventory.labels.clone(),
            ..surveyed.clone()
        };
        if fresh.has_too_many_cards() || fresh.encoded_len() > MAX_HELLO_BYTES {
            return;
        }
        let has_card_back = self.settle_claims(&mut fresh);
        if self
            .nodes
            .get(name)
            .is_some_and(|node| node.inventory == fresh)
        {
            return;
        }
        self.note_moved_cards(&fresh, has_card_back);
        if let Some(node) = self.nodes.get_mut(name) {
            node.inventory = fresh;
        }
        self.changed.insert(name.into());
    }

    /// The nodes that need storing, each with the time when it was last seen.
    pub fn take_changed(&mut self, now_ms: u64) -> Vec<(Inventory, u64)> {
        let changed = std::mem::take(&mut self.changed);
        let nodes = changed.iter().filter_map(|name| self.nodes.get(name));
        nodes
            .map(|node| (node.inventory.clone(), node.last_seen_ms(now_ms)))
            .collect()
    }

    /// Does nothing if the node is offline.
    pub fn send(&mut self, name: &str, order: Order, now: Instant) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.send(order, now);
        }
    }

    /// Tells the agent with that start id that its events up to `sequence` are committed.
    pub fn acknowledge(&mut self, name: &str, start_id: &str, sequence: u64, now: Instant) {
        if let Some(node) = self.nodes.get_mut(name)
            && node.start_id == start_id
            && let Some(session) = &mut node.session
        {
            session.acknowledged = sequence.max(session.acknowledged);
            node.send(Order::Acknowledged(sequence), now);
        }
    }

    /// Sends a node its verdict, if that has changed.
    pub fn tell_verdict(&mut self, verdict: NodeVerdict, now: Instant) {
        let name = NodeName::from(verdict.node.as_str());
        if self.verdicts.get(&name) != Some(&verdict) {
            self.send(&name, Order::Verdict(verdict.clone()), now);
            self.verdicts.insert(name, verdict);
        }
    }

    /// Repeats each agent's last acknowledgement, which renews its leases.
    pub fn heartbeat(&mut self, now: Instant) {
        for node in self.nodes.values_mut() {
            if let Some(session) = &node.session {
                node.send(Order::Acknowledged(session.acknowledged), now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fleet_proto::ids;
    use tonic::Code;

    use super::*;

    fn hello(node: &str, start_id: &str) -> Hello {
        let inventory = Some(Inventory {
            node: node.into(),
            host: Some(Default::default()),
            ..Inventory::default()
        });
        let capabilities = vec![fleet_proto::BURN_IN_CAPABILITY.into()];
        Hello {
            protocol: fleet_proto::PROTOCOL,
            start_id: start_id.into(),
            capabilities,
            inventory,
            ..Hello::default()
        }
    }

    #[test]
    fn a_fault_is_dated_by_the_coordinators_clock() {
        let mut registry = Registry::default();
        let week_ms = 7 * 24 * 3_600_000;
        let mut hello = Hello {
            unix_ms: unix_ms() - week_ms,
            ..hello("n1", "a")
        };
        let gpu = fleet_proto::Gpu {
            uuid: "GPU-1".into(),
            ..Default::default()
        };
        hello.inventory.as_mut().unwrap().gpus.push(gpu);
        registry
            .join(&hello, mpsc::channel(1).0, Instant::now())
            .unwrap();
        let at = Some(fleet_proto::Moment {
            unix_ms: Some(hello.unix_ms as i64),
            ..Default::default()
        });
        let clue = Clue {
            code: "xid".into(),
            values: [("number".into(), "79".into())].into(),
            at,
            ..Clue::default()
        };
        assert!(
            registry.nodes["n1"]
                .card_event(&clue)
                .unwrap()
                .unix_ms
                .abs_diff(unix_ms())
                < 60_000
        );
    }

    #[test]
    fn a_name_belongs_to_one_agent_and_an_old_stream_cannot_end_a_new_one() {
        let mut registry = Registry::default();
        let now = Instant::now();
        let (stream, _orders) = mpsc::channel(1);
        let mut join = |hello| {
            registry
                .join(&hello, stream.clone(), now)
                .map_err(|status| status.code())
        };
        assert_eq!(
            (join(hello("n1", "a")), join(hello("n1", "a"))),
            (Ok(1), Ok(2))
        );
        assert_eq!(join(hello("n1", "b")), Err(Code::AlreadyExists));
        assert_eq!(join(hello("n 2", "b")), Err(Code::InvalidArgument));
        assert_eq!(
            join(Hello {
                protocol: 99,
                ..hello("n2", "b")
            }),
            Err(Code::FailedPrecondition)
        );
        let mut crowded = hello("n2", "b");
        crowded
            .inventory
            .as_mut()
            .unwrap()
            .gpus
            .resize(ids::MAX_CARDS + 1, Default::default());
        assert_eq!(join(crowded), Err(Code::InvalidArgument));
        assert!(registry.nodes["n1"].has_twin(now));
        registry.leave("n1", 1, false, now);
        registry.heartbeat(now);
        assert!(registry.online("n1"));
        registry.heartbeat(now);
        assert!(!registry.online("n1"), "its queue of one was full");
    }
}
