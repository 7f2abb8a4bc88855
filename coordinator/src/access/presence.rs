//! Which nodes have an agent connected, and for how long the others have had none.
//!
//! With `--rejoin-after`, that decides whether a new key may take a node's name. The executor knows
//! it too, but could let the old agent in between its answer and the new key's commit.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fleet_proto::ids::NodeName;
use fleet_proto::text;
use tonic::Status;

struct NodePresence {
    streams: usize,
    /// When its last stream ended or it last enrolled, or else when this coordinator started.
    last_seen: Instant,
    is_being_replaced: bool,
}

/// Its clones share their state.
#[derive(Clone)]
pub(super) struct Presence {
    rejoin_after: Duration,
    started: Instant,
    nodes: Arc<Mutex<HashMap<NodeName, NodePresence>>>,
}

/// A node counts as connected until this is dropped.
pub struct Connected {
    presence: Presence,
    node: NodeName,
}

/// No agent connects as this node until this is dropped.
pub(super) struct Replacing {
    presence: Presence,
    node: NodeName,
    /// How long the node had been offline.
    pub offline: Duration,
}

impl Presence {
    pub(super) fn new(rejoin_after: Duration, started: Instant) -> Self {
        Self {
            rejoin_after,
            started,
            nodes: Arc::default(),
        }
    }

    /// Notes an agent's stream, unless its node is getting a new key at this moment.
    pub(super) fn connect(&self, node: &str) -> Result<Connected, Status> {
        self.with_node(node, |known| {
            if known.is_being_replaced {
                return Err(Status::unavailable("this node is getting a new key"));
            }
            known.streams += 1;
            Ok(())
        })?;
        Ok(Connected {
            presence: self.clone(),
            node: node.into(),
        })
    }

    /// Reserves the name of a node that has been offline for long enough.
    ///
    /// A refusal is one after which agents try again, and its text stays the same so that they log
    /// it once.
    pub(super) fn replace(&self, node: &str, now: Instant) -> Result<Replacing, Status> {
        let offline = self.with_node(node, |known| {
            let offline = now.saturating_duration_since(known.last_seen);
            if known.streams > 0 {
                return Err(Status::unavailable(format!(
                    "another agent is connected as {node}. If this is another machine, give it \
                     its own --name"
                )));
            }
            if offline < self.rejoin_after || known.is_being_replaced {
                return Err(Status::unavailable(format!(
                    "another agent has joined as {node}, and this one may take its place once it \
                     has been offline for {}",
                    text::duration(self.rejoin_after.as_millis() as u64)
                )));
            }
            known.is_being_replaced = true;
            Ok(offline)
        })?;
        Ok(Replacing {
            presence: self.clone(),
            node: node.into(),
            offline,
        })
    }

    /// Gives a node that has just enrolled the time to connect.
    pub(super) fn note_enrolled(&self, node: &str, now: Instant) {
        self.with_node(node, |known| known.last_seen = now);
    }

    fn with_node<T>(&self, node: &str, act: impl FnOnce(&mut NodePresence) -> T) -> T {
        let unseen = NodePresence {
            streams: 0,
            last_seen: self.started,
            is_being_replaced: false,
        };
        act(self.lock().entry(node.into()).or_insert(unseen))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<NodeName, NodePresence>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.presence.with_node(&self.node, |known| {
            known.streams -= 1;
            known.last_seen = Instant::now();
        });
    }
}

impl Drop for Replacing {
    fn drop(&mut self) {
        self.presence
            .with_node(&self.node, |known| known.is_being_replaced = false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAIT: Duration = Duration::from_secs(300);

    #[test]
    fn a_name_is_free_only_after_a_whole_wait_with_no_agent() {
        let started = Instant::now();
        let presence = Presence::new(WAIT, started);
        let is_free = |at: Instant| presence.replace("n1", at).is_ok();
        assert!(!is_free(started + WAIT / 2), "after a restart");
        assert!(is_free(started + WAIT));

        // An agent's new stream may open before its old one is seen to end.
        let old_stream = presence.connect("n1").unwrap();
        let new_stream = presence.connect("n1").unwrap();
        drop(old_stream);
        assert!(!is_free(started + 100 * WAIT));
        let before_leaving = Instant::now();
        drop(new_stream);
        assert!(!is_free(before_leaving + WAIT - Duration::from_nanos(1)));
        assert!(is_free(Instant::now() + WAIT));

        presence.note_enrolled("n1", started + 10 * WAIT);
        assert!(!is_free(started + 10 * WAIT));
    }

    #[test]
    fn the_old_agent_cannot_connect_while_it_is_replaced() {
        let started = Instant::now();
        let presence = Presence::new(WAIT, started);
        let replacing = presence.replace("n1", started + WAIT).unwrap();
        assert!(presence.connect("n1").is_err());
        assert!(presence.connect("n2").is_ok());
        // As when the commit fails.
        drop(replacing);
        assert!(presence.connect("n1").is_ok());
    }
}
