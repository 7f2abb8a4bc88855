//! Stores, now and then, that the connected nodes are still there. A coordinator that dies cannot
//! note when they left it, and the next one would date that at when they joined.

use std::time::Instant;

use fleet_platform::unix_ms;
use fleet_proto::ids::NodeName;

use super::Executor;
use crate::Error;

/// A round of all nodes starts after this many heartbeats, which is a minute by default.
const HEARTBEATS_A_ROUND: u32 = 12;
/// At this pace a round of 10,000 nodes takes 40 s.
const NODES_A_TICK: usize = 128;

/// How far the present round has come.
pub struct LastSeen {
    nodes_left: Vec<NodeName>,
    round_started: Instant,
}

impl LastSeen {
    pub fn starting(now: Instant) -> Self {
        Self {
            nodes_left: Vec::new(),
            round_started: now,
        }
    }
}

impl Executor {
    pub(super) async fn save_last_seen(&mut self, now: Instant) -> Result<(), Error> {
        let round = &mut self.last_seen;
        let next_round = round.round_started + HEARTBEATS_A_ROUND * self.settings.timings.heartbeat;
        if now >= next_round && round.nodes_left.is_empty() {
            round.round_started = now;
            round.nodes_left = self.registry.nodes.keys().cloned().collect();
        }
        let later = round.nodes_left.len().saturating_sub(NODES_A_TICK);
        let mut nodes = round.nodes_left.split_off(later);
        nodes.retain(|name| self.registry.online(name));
        if nodes.is_empty() {
            return Ok(());
        }
        self.store.mark_seen(&nodes, unix_ms()).await
    }
}
