//! Events that the coordinator has not yet acknowledged, and their copy for the disk. No I/O.

use std::collections::VecDeque;

use fleet_proto::agent_message::Message as Said;
use fleet_proto::observation::Fact;
use fleet_proto::{AgentMessage, Event, Hello, Inventory, Observation};
use prost::Message;

/// Past this many, telemetry and the watch's news are dropped. Results never are: leases end the tasks that make them.
const TELEMETRY_BOUND: usize = 50_000;
/// A larger one would be refused, and sent again for ever.
const MAX_OBSERVATION_BYTES: usize = fleet_proto::MAX_MESSAGE_BYTES - 1024;
/// After it, each record is its length and its CRC-32, as little-endian 32-bit numbers, and an `Event`.
const SPOOL_HEADER: &[u8] = b"fleetctl spool 1\n";
/// The spool is written anew once this many of its records are acknowledged.
const STALE_RECORDS: usize = 4096;

pub enum SpoolWrite {
    Append(Vec<u8>),
    Replace(Vec<u8>),
}

pub struct Outbox {
    start_id: String,
    events: VecDeque<Event>,
    last_sequence: u64,
    /// The last sequence of what earlier starts left.
    backlog: u64,
    /// How many from the front have gone out on the current stream, and how many are in the spool.
    sent: usize,
    spooled: usize,
    /// Acknowledged records in the spool. `None` when what it holds is not known.
    stale: Option<usize>,
}

/// Up to the first that is torn or damaged, so that no event is taken without those before it.
fn records(spool: &[u8]) -> impl Iterator<Item = Event> {
    let mut rest = spool.strip_prefix(SPOOL_HEADER).unwrap_or_default();
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        let (checksum, after) = after.split_first_chunk()?;
        let (record, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        rest = after;
        let intact = crc32fast::hash(record) == u32::from_le_bytes(*checksum);
        Event::decode(record)
            .ok()
            .filter(|event| intact && !event.earlier_start_id.is_empty())
    })
}

impl Outbox {
    /// It begins with whatever earlier starts left in the spool.
    pub fn new(start_id: String, spool: &[u8]) -> Self {
        let events: VecDeque<_> = (1..)
            .zip(records(spool))
            .map(|(sequence, it)| Event { sequence, ..it })
            .collect();
        let backlog = events.len() as u64;
        Self {
            start_id,
            events,
            last_sequence: backlog,
            backlog,
            sent: 0,
            spooled: 0,
            stale: None,
        }
    }

    pub fn push(&mut self, observation: &Observation) {
        let dispensable =
            observation.task.is_empty() || matches!(observation.fact, Some(Fact::Telemetry(_)));
        if observation.encoded_len() > MAX_OBSERVATION_BYTES {
            tracing::warn!(
                "dropped an observation of {}, which was too large to send",
                observation.device
            );
        } else if self.events.len() < TELEMETRY_BOUND || !dispensable {
            self.last_sequence += 1;
            let sequence = self.last_sequence;
            let observation = observation.encode_to_vec();
            self.events.push_back(Event {
                sequence,
                observation,
                ..Event::default()
            });
        }
    }

    /// Opens a new stream, which starts again from the oldest event.
    pub fn hello(&mut self, inventory: Inventory, running_tasks: Vec<String>) -> AgentMessage {
        self.sent = 0;
        let hello = Hello {
            protocol: fleet_proto::PROTOCOL,
            start_id: self.start_id.clone(),
            capabilities: vec![fleet_proto::BURN_IN_CAPABILITY.into()],
            inventory: Some(inventory),
            running_tasks,
            backlog: if self
                .events
                .front()
                .is_some_and(|it| it.sequence <= self.backlog)
            {
                self.backlog
            } else {
                0
            },
            unix_ms: fleet_platform::unix_ms(),
        };
        AgentMessage {
            message: Some(Said::Hello(hello)),
        }
    }

    /// Offers the unsent events in order, until `send` says that it has no room.
    pub fn pump(&mut self, mut send: impl FnMut(&dyn Fn() -> AgentMessage) -> bool) {
        let offer = |event: &&Event| {
            send(&|| AgentMessage {
                message: Some(Said::Event((*event).clone())),
            })
        };
        self.sent += self.events.range(self.sent..).take_while(offer).count();
    }

    pub fn acknowledge(&mut self, sequence: u64) {
        while self
            .events
            .pop_front_if(|event| event.sequence <= sequence)
            .is_some()
        {
            self.stale = self.stale.map(|stale| stale + self.spooled.min(1));
            self.sent = self.sent.saturating_sub(1);
            self.spooled = self.spooled.saturating_sub(1);
        }
    }

    /// What brings the spool up to date, if it is not.
    pub fn spool_write(&mut self) -> Option<SpoolWrite> {
        let anew = self
            .stale
            .is_none_or(|stale| stale > 0 && (self.spooled == 0 || stale >= STALE_RECORDS));
        let (first, mut bytes) = if anew {
            (0, SPOOL_HEADER.to_vec())
        } else {
            (self.spooled, Vec::new())
        };
        for event in self.events.range(first..) {
            let mut event = event.clone();
            if event.earlier_start_id.is_empty() {
                event.earlier_start_id = self.start_id.clone();
                event.earlier_sequence = event.sequence;
            }
            let record = event.encode_to_vec();
            bytes.extend(
                [record.len() as u32, crc32fast::hash(&record)]
                    .map(u32::to_le_bytes)
                    .concat(),
            );
            bytes.extend(record);
        }
        self.spooled = self.events.len();
        if anew {
            self.stale = Some(0);
            return Some(SpoolWrite::Replace(bytes));
        }
        (!bytes.is_empty()).then_some(SpoolWrite::Append(bytes))
    }

    pub fn spool_failed(&mut self) {
        self.stale = None;
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spool_that_is_cut_or_damaged_anywhere_gives_the_events_before_that() {
        let mut outbox = Outbox::new("first".into(), &[]);
        (0..5).for_each(|unix_ms| {
            outbox.push(&Observation {
                unix_ms,
                ..Observation::default()
            })
        });
        let Some(SpoolWrite::Replace(spool)) = outbox.spool_write() else {
            panic!("the first write is whole")
        };
        let whole: Vec<_> = records(&spool).collect();
        assert_eq!(
            whole
                .iter()
                .map(|it| it.earlier_sequence)
                .collect::<Vec<_>>(),
            [1, 2, 3, 4, 5]
        );
        for at in 0..spool.len() {
            let mut flipped = spool.clone();
            let mut zeroed = spool.clone();
            flipped[at] ^= 4;
            zeroed[at..].fill(0);
            for damaged in [&spool[..at], &flipped, &zeroed] {
                let kept: Vec<_> = records(damaged).collect();
                assert!(kept.len() < 5 && whole.starts_with(&kept), "at byte {at}");
            }
        }
    }
}
