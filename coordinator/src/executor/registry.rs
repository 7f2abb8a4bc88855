//! The nodes that the coordinator knows, and the stream to each. No I/O, and the time is an argument.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fleet_platform::unix_ms;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::{CardEvent, Clue, Hello, Inventory, NodeVerdict, ids};
use tokio::sync::mpsc;
use tonic::Status;

/// Boxed, because a queue sets room aside, and there is one for every node.
pub type Stream = mpsc::Sender<Box<Order>>;

const MAX_START_ID_BYTES: usize = 128;
const MAX_HELLO_BYTES: usize = 256 << 10;
/// A refused agent tries again sooner than this.
const TWIN_MEMORY: Duration = Duration::from_secs(30);

struct Session {
    number: u64,
    stream: Stream,
    acknowledged: u64,
    /// The last sequence of what earlier agents left.
    backlog: u64,
    /// When another agent last asked for its name.
    twin_seen: Option<Instant>,
}

pub struct Node {
    pub inventory: Inventory,
    /// Of the last agent that joined. Empty if none has since the coordinator started.
    pub start_id: String,
    last_seen_ms: u64,
    session: Option<Session>,
    left: Instant,
    left_silently: bool,
    /// It outlasts a return, since the nodes behind a mended switch come back one by one.
    pub last_silence: Option<Instant>,
    /// How far its clock is ahead.
    skew_ms: i64,
}

impl Node {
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

    pub fn away(&self, now: Instant) -> Option<Duration> {
        (!self.online()).then(|| now - self.left)
    }

    pub fn fell_silent(&self) -> Option<Instant> {
        self.left_silently.then_some(self.left)
    }

    pub fn has_backlog(&self) -> bool {
        self.session
            .as_ref()
            .is_some_and(|session| session.acknowledged < session.backlog)
    }

    pub fn has_twin(&self, now: Instant) -> bool {
        self.session
            .as_ref()
            .and_then(|session| session.twin_seen)
            .is_some_and(|seen| now - seen < TWIN_MEMORY)
    }

    /// By the coordinator's clock, since a card's faults and passes are weighed in the order of their times.
    pub fn card_event(&self, clue: &Clue) -> Option<CardEvent> {
        let event = fleet_diagnosis::event_of_clue(
            &self.inventory,
            clue,
            unix_ms().saturating_add_signed(self.skew_ms),
        )?;
        Some(CardEvent {
            unix_ms: event.unix_ms.saturating_sub_signed(self.skew_ms),
            ..event
        })
    }
}

#[derive(Default)]
pub struct Registry {
    pub nodes: BTreeMap<String, Node>,
    sessions: u64,
    /// Nodes whose row in the store is out of date.
    changed: BTreeSet<String>,
    /// Of cards, still to be stored.
    pub sightings: Vec<CardEvent>,
    pub has_new_hardware: bool,
    verdicts: BTreeMap<String, NodeVerdict>,
}

pub fn is_start_id(text: &str) -> bool {
    (1..=MAX_START_ID_BYTES).contains(&text.len())
        && text.bytes().all(|it| it.is_ascii_alphanumeric())
}

pub fn check(hello: &Hello) -> Result<&Inventory, Status> {
    let inventory = hello
        .inventory
        .as_ref()
        .filter(|inventory| inventory.host.is_some());
    let inventory =
        inventory.ok_or_else(|| Status::invalid_argument("the hello has no inventory"))?;
    if hello.protocol != fleet_proto::PROTOCOL
        || !hello
            .capabilities
            .iter()
            .any(|it| it == fleet_proto::BURN_IN_CAPABILITY)
    {
        let ours = env!("CARGO_PKG_VERSION");
        let theirs = fleet_proto::text::shorten(&inventory.agent_version, 40);
        let older = if hello.protocol > fleet_proto::PROTOCOL {
            "coordinator"
        } else {
            "agent"
        };
        return Err(Status::failed_precondition(format!(
            "agent {theirs} speaks protocol {}, and coordinator {ours} protocol {}: upgrade the {older}",
            hello.protocol,
            fleet_proto::PROTOCOL
        )));
    }
    if inventory.has_too_many_cards() || inventory.labels.len() > ids::MAX_LABELS {
        return Err(Status::invalid_argument(format!(
            "a node may have {} cards and {} labels",
            ids::MAX_CARDS,
            ids::MAX_LABELS
        )));
    }
    if prost::Message::encoded_len(hello) > MAX_HELLO_BYTES || !is_start_id(&hello.start_id) {
        return Err(Status::invalid_argument(
            "a hello has up to 256 KiB, and a start id of up to 128 letters and digits",
        ));
    }
    let labels = inventory
        .labels
        .iter()
        .try_for_each(|(key, value)| ids::check_label(key, value));
    labels
        .and(ids::check_node_name(&inventory.node))
        .map(|()| inventory)
        .map_err(Status::invalid_argument)
}

impl Registry {
    pub fn remember(&mut self, inventory: Inventory, last_seen_ms: u64, now: Instant) {
        self.nodes.insert(
            inventory.node.clone(),
            Node {
                inventory,
                start_id: String::new(),
                last_seen_ms,
                session: None,
                left: now,
                left_silently: false,
                last_silence: None,
                skew_ms: 0,
            },
        );
    }

    pub fn online(&self, name: &str) -> bool {
        self.nodes.get(name).is_some_and(Node::online)
    }

    /// Returns the session's number. An agent may replace its own stream, but not another agent's.
    pub fn join(&mut self, hello: &Hello, stream: Stream, now: Instant) -> Result<u64, Status> {
        let inventory = check(hello)?.clone();
        let name = inventory.node.clone();
        if let Some(other) = self
            .nodes
            .get_mut(&name)
            .filter(|it| it.start_id != hello.start_id)
            .and_then(|it| it.session.as_mut())
        {
            if other.twin_seen.replace(now).is_none() {
                tracing::warn!(node = name, "a second agent has asked for this name");
            }
            return Err(Status::already_exists(format!(
                "another agent is connected as {name}: give each its own --name"
            )));
        }
        self.sessions += 1;
        let session = Some(Session {
            number: self.sessions,
            stream,
            acknowledged: 0,
            backlog: hello.backlog,
            twin_seen: None,
        });
        let skew_ms = if hello.unix_ms == 0 {
            0
        } else {
            hello.unix_ms.wrapping_sub(unix_ms()) as i64
        };
        self.sight(&inventory);
        let last_silence = self.nodes.get(&name).and_then(|node| node.last_silence);
        self.nodes.insert(
            name.clone(),
            Node {
                inventory,
                start_id: hello.start_id.clone(),
                last_seen_ms: 0,
                session,
                left: now,
                left_silently: false,
                last_silence,
                skew_ms,
            },
        );
        if let Some(verdict) = self.verdicts.get(&name) {
            self.send(&name, Order::Verdict(verdict.clone()), now);
        }
        self.changed.insert(name);
        Ok(self.sessions)
    }

    /// Notes the cards that were not where they are now.
    fn sight(&mut self, fresh: &Inventory) {
        let before = self
            .nodes
            .get(&fresh.node)
            .filter(|node| !node.start_id.is_empty())
            .map_or(&[][..], |node| &node.inventory.gpus);
        let is_known = |gpu: &fleet_proto::Gpu| {
            before.iter().any(|it| {
                (it.index, &it.uuid, &it.pci_address) == (gpu.index, &gpu.uuid, &gpu.pci_address)
            })
        };
        self.has_new_hardware |= !self.nodes.contains_key(&fresh.node)
            || before.len() != fresh.gpus.len()
            || !fresh.gpus.iter().all(is_known);
        self.sightings.extend(
            fleet_diagnosis::sightings(fresh, unix_ms())
                .filter(|it| !it.gpu.as_ref().is_some_and(is_known)),
        );
    }

    pub fn leave(&mut self, name: &str, number: u64, silent: bool, now: Instant) {
        if let Some(node) = self.nodes.get_mut(name).filter(|node| {
            node.session
                .as_ref()
                .is_some_and(|session| session.number == number)
        }) {
            tracing::info!(
                node = name,
                "{}",
                if silent { "went silent" } else { "left" }
            );
            node.session = None;
            node.left = now;
            node.last_seen_ms = unix_ms();
            node.left_silently = silent;
            node.last_silence = node.fell_silent().or(node.last_silence);
            self.changed.insert(name.into());
        }
    }

    /// A survey renews what the hello said of the hardware. The name and labels stay as they were checked.
    pub fn refresh(&mut self, name: &str, start_id: &str, fresh: &Inventory) {
        let Some(node) = self
            .nodes
            .get(name)
            .filter(|node| node.start_id == start_id && fresh.host.is_some())
        else {
            return;
        };
        let fresh = Inventory {
            node: name.into(),
            labels: node.inventory.labels.clone(),
            ..fresh.clone()
        };
        if fresh != node.inventory
            && !fresh.has_too_many_cards()
            && prost::Message::encoded_len(&fresh) <= MAX_HELLO_BYTES
        {
            self.sight(&fresh);
            self.nodes
                .entry(name.into())
                .and_modify(|node| node.inventory = fresh);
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
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };

        if node.session.as_ref().is_some_and(|session| {
            matches!(
                session.stream.try_send(Box::new(order)),
                Err(mpsc::error::TrySendError::Full(_))
            )
        }) {
            node.session = None;
            node.left = now;
            node.last_seen_ms = unix_ms();
        }
    }

    pub fn acknowledge(&mut self, name: &str, start_id: &str, sequence: u64, now: Instant) {
        if let Some(session) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.start_id == start_id)
            .and_then(|node| node.session.as_mut())
        {
            session.acknowledged = sequence.max(session.acknowledged);
            self.send(name, Order::Acknowledged(sequence), now);
        }
    }

    pub fn tell_verdict(&mut self, verdict: NodeVerdict, now: Instant) {
        if self
            .verdicts
            .insert(verdict.node.clone(), verdict.clone())
            .as_ref()
            != Some(&verdict)
        {
            self.send(&verdict.node.clone(), Order::Verdict(verdict), now);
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
