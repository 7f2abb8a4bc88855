//! Events that the coordinator has not yet acknowledged, and their copy for the disk, which is
//! called the spool. This module does no I/O.

use std::collections::VecDeque;

use fleet_proto::agent_message::Message as Content;
use fleet_proto::observation::Fact;
use fleet_proto::{AgentMessage, Event, Hello, Inventory, Observation};
use prost::Message;

/// Past this many events, telemetry and what the watch sees are dropped. Results never are: leases
/// end the tasks that make them.
const TELEMETRY_BOUND: usize = 50_000;
/// Lines of the kernel's log get more room, so that old telemetry cannot push out an Xid.
const CLUE_BOUND: usize = 2 * TELEMETRY_BOUND;
/// A larger observation would be refused, and sent again for ever.
const MAX_OBSERVATION_BYTES: usize = fleet_proto::MAX_MESSAGE_BYTES - 1024;
/// The start of a spool. Each record after it is a length and a CRC-32, both little-endian 32-bit
/// numbers, and then an `Event`.
const SPOOL_HEADER: &[u8] = b"fleetctl spool 1\n";
/// The spool is written anew once this many of its records are acknowledged.
const MAX_STALE_RECORDS: usize = 4096;

/// A change to the spool's file.
pub enum SpoolWrite {
    /// These bytes go at its end.
    Append(Vec<u8>),
    /// These bytes take its place.
    Replace(Vec<u8>),
}

/// The events that one start of an agent has still to hand in, in order.
pub struct Outbox {
    start_id: String,
    events: VecDeque<Event>,
    last_sequence: u64,
    /// The sequence of the last event that earlier starts left.
    backlog: u64,
    /// How many events from the front have gone out on the current stream.
    sent: usize,
    /// How many events from the front are in the spool.
    spooled: usize,
    /// How many records in the spool are acknowledged. It is `None` if its content is not known.
    stale_records: Option<usize>,
}

impl Outbox {
    /// An outbox that begins with whatever earlier starts left in the spool.
    pub fn new(start_id: String, spool: &[u8]) -> Self {
        let events: VecDeque<_> = (1..)
            .zip(records(spool))
            .map(|(sequence, event)| Event { sequence, ..event })
            .collect();
        let backlog = events.len() as u64;
        Self {
            start_id,
            events,
            last_sequence: backlog,
            backlog,
            sent: 0,
            spooled: 0,
            stale_records: None,
        }
    }

    /// Queues an observation, unless it is too large, or can be spared and the outbox is full.
    pub fn push(&mut self, observation: &Observation) {
        if observation.encoded_len() > MAX_OBSERVATION_BYTES {
            tracing::warn!(
                "dropped an observation of {}, which was too large to send",
                observation.device
            );
            return;
        }
        let can_be_spared =
            observation.task.is_empty() || matches!(observation.fact, Some(Fact::Telemetry(_)));
        let is_clue = matches!(observation.fact, Some(Fact::Clue(_)));
        let bound = if is_clue { CLUE_BOUND } else { TELEMETRY_BOUND };
        if can_be_spared && self.events.len() >= bound {
            return;
        }
        self.last_sequence += 1;
        self.events.push_back(Event {
            sequence: self.last_sequence,
            observation: observation.encode_to_vec(),
            ..Event::default()
        });
    }

    /// The first message of a new stream. The stream starts again from the oldest event.
    pub fn hello(&mut self, inventory: Inventory, running_tasks: Vec<String>) -> AgentMessage {
        self.sent = 0;
        let oldest = self.events.front();
        let has_backlog = oldest.is_some_and(|event| event.sequence <= self.backlog);
        let hello = Hello {
            protocol: fleet_proto::PROTOCOL,
            start_id: self.start_id.clone(),
            capabilities: vec![fleet_proto::BURN_IN_CAPABILITY.into()],
            inventory: Some(inventory),
            running_tasks,
            backlog: if has_backlog { self.backlog } else { 0 },
            unix_ms: fleet_platform::unix_ms(),
        };
        AgentMessage {
            message: Some(Content::Hello(hello)),
        }
    }

    /// Offers the unsent events in order, until `send` returns false because it has no room. It
    /// is given a way to make each message, so that none is copied in vain.
    pub fn pump(&mut self, mut send: impl FnMut(&dyn Fn() -> AgentMessage) -> bool) {
        while let Some(event) = self.events.get(self.sent) {
            let message = || AgentMessage {
                message: Some(Content::Event(event.clone())),
            };
            if !send(&message) {
                return;
            }
            self.sent += 1;
        }
    }

    /// Forgets the events up to this sequence, which the coordinator has stored.
    pub fn acknowledge(&mut self, sequence: u64) {
        let is_stored = |event: &mut Event| event.sequence <= sequence;
        while self.events.pop_front_if(is_stored).is_some() {
            self.sent = self.sent.saturating_sub(1);
            if self.spooled > 0 {
                self.spooled -= 1;
                self.stale_records = self.stale_records.map(|stale| stale + 1);
            }
        }
    }

    /// The write that brings the spool up to date, if it is not. It counts as done until
    /// [`Self::spool_failed`] is called.
    pub fn spool_write(&mut self) -> Option<SpoolWrite> {
        let write = if self.spool_needs_replacing() {
            self.stale_records = Some(0);
            SpoolWrite::Replace(self.encode_from(0, SPOOL_HEADER))
        } else if self.spooled < self.events.len() {
            SpoolWrite::Append(self.encode_from(self.spooled, &[]))
        } else {
            return None;
        };
        self.spooled = self.events.len();
        Some(write)
    }

    /// Notes that a write failed, so that the next replaces the whole spool.
    pub fn spool_failed(&mut self) {
        self.stale_records = None;
    }

    /// Whether every event has been acknowledged.
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    fn spool_needs_replacing(&self) -> bool {
        match self.stale_records {
            None => true,
            Some(0) => false,
            Some(stale) => self.spooled == 0 || stale >= MAX_STALE_RECORDS,
        }
    }

    /// The records of the events from this position on, after `prefix`.
    fn encode_from(&self, first: usize, prefix: &[u8]) -> Vec<u8> {
        let mut bytes = prefix.to_vec();
        for event in self.events.range(first..) {
            // A later start sends it under this id, so that it is stored only once.
            let mut event = event.clone();
            if event.earlier_start_id.is_empty() {
                event.earlier_start_id = self.start_id.clone();
                event.earlier_sequence = event.sequence;
            }
            let record = event.encode_to_vec();
            bytes.extend((record.len() as u32).to_le_bytes());
            bytes.extend(crc32fast::hash(&record).to_le_bytes());
            bytes.extend(record);
        }
        bytes
    }
}

/// The events of a spool, up to the first that is torn or damaged. So no event is taken without
/// those before it.
fn records(spool: &[u8]) -> impl Iterator<Item = Event> {
    let mut rest = spool.strip_prefix(SPOOL_HEADER).unwrap_or_default();
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        let (checksum, after) = after.split_first_chunk()?;
        let (record, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        rest = after;
        if crc32fast::hash(record) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let event = Event::decode(record).ok()?;
        // A run of zeros reads as an empty record with the right checksum.
        (!event.earlier_start_id.is_empty()).then_some(event)
    })
}

/// How many bytes at the end of a spool cannot be read, because it was cut or damaged there.
pub(crate) fn unreadable_bytes(spool: &[u8]) -> usize {
    if !spool.starts_with(SPOOL_HEADER) {
        return spool.len();
    }
    let length_and_checksum = 2 * size_of::<u32>();
    let record_bytes = records(spool).map(|event| length_and_checksum + event.encoded_len());
    spool
        .len()
        .saturating_sub(SPOOL_HEADER.len() + record_bytes.sum::<usize>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outbox_that_is_full_of_telemetry_still_takes_a_clue() {
        let mut outbox = Outbox::new("first".into(), &[]);
        for _ in 0..=TELEMETRY_BOUND {
            outbox.push(&Observation::default());
        }
        outbox.push(&Observation {
            fact: Some(Fact::Clue(fleet_proto::Clue::default())),
            ..Observation::default()
        });
        assert_eq!(outbox.events.len(), TELEMETRY_BOUND + 1);
    }

    #[test]
    fn a_spool_that_is_cut_or_damaged_anywhere_gives_the_events_before_that() {
        let mut outbox = Outbox::new("first".into(), &[]);
        for unix_ms in 0..5 {
            outbox.push(&Observation {
                unix_ms,
                ..Observation::default()
            });
        }
        let Some(SpoolWrite::Replace(spool)) = outbox.spool_write() else {
            panic!("the first write is whole")
        };
        let whole: Vec<_> = records(&spool).collect();
        assert_eq!(
            whole
                .iter()
                .map(|event| event.earlier_sequence)
                .collect::<Vec<_>>(),
            [1, 2, 3, 4, 5]
        );
        assert_eq!(unreadable_bytes(&spool), 0);
        for at in 0..spool.len() {
            let mut flipped = spool.clone();
            let mut zeroed = spool.clone();
            flipped[at] ^= 4;
            zeroed[at..].fill(0);
            assert!(unreadable_bytes(&flipped) > 0, "at byte {at}");
            for damaged in [&spool[..at], &flipped, &zeroed] {
                let kept: Vec<_> = records(damaged).collect();
                assert!(kept.len() < 5 && whole.starts_with(&kept), "at byte {at}");
            }
        }
    }
}
