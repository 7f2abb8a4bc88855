//! Events that the coordinator has not yet acknowledged. No I/O and no clock.

use std::collections::VecDeque;

use fleet_proto::observation::Fact;
use fleet_proto::{Event, Observation};
use prost::Message;

/// Past this many, telemetry and the watch's news are dropped. Results never are: leases end the tasks that make them.
const TELEMETRY_BOUND: usize = 50_000;

#[derive(Default)]
pub struct Outbox {
    events: VecDeque<Event>,
    last_sequence: u64,
    /// How many from the front have gone out on the current stream.
    sent: usize,
}

impl Outbox {
    pub fn push(&mut self, observation: &Observation) {
        if self.events.len() < TELEMETRY_BOUND
            || !(observation.task.is_empty() || matches!(observation.fact, Some(Fact::Telemetry(_))))
        {
            self.last_sequence += 1;
            self.events
                .push_back(Event { sequence: self.last_sequence, observation: observation.encode_to_vec() });
        }
    }

    /// Offers the unsent events in order, until `send` says that it has no room.
    pub fn pump(&mut self, mut send: impl FnMut(&Event) -> bool) {
        self.sent += self.events.range(self.sent..).take_while(|event| send(event)).count();
    }

    pub fn acknowledge(&mut self, sequence: u64) {
        while self.events.pop_front_if(|event| event.sequence <= sequence).is_some() {
            self.sent = self.sent.saturating_sub(1);
        }
    }

    /// A new stream starts again from the oldest.
    pub fn rewind(&mut self) {
        self.sent = 0;
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_the_stream_drops_every_event_arrives_in_order() {
        for seed in 0..200 {
            let (mut random, mut outbox) = (fastrand::Rng::with_seed(seed), Outbox::default());
            let (mut wire, mut stored, mut pushed) = (VecDeque::new(), 0, 0);
            while pushed < 100 || !outbox.is_empty() {
                match random.u8(..10) {
                    0..3 if pushed < 100 => {
                        outbox.push(&Observation::default());
                        pushed += 1;
                    }
                    3..5 => outbox
                        .pump(|event| (wire.len() < 4).then(|| wire.push_back(event.sequence)).is_some()),
                    5..8 => {
                        let sequence = wire.pop_front().unwrap_or(0);
                        assert!(sequence <= stored + 1, "seed {seed} skipped an event");
                        stored = stored.max(sequence);
                    }
                    8 => outbox.acknowledge(stored),
                    _ => {
                        wire.clear();
                        outbox.rewind();
                    }
                }
            }
            assert_eq!(stored, 100);
        }
    }
}
