//! Deletes old telemetry and old runs, a little in each tick, so that the loop is never held up.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fleet_platform::unix_ms;

use super::Executor;
use crate::Error;

/// A round of all nodes starts this often.
const ROUND_INTERVAL: Duration = Duration::from_secs(600);
const NODES_A_TICK: usize = 32;

/// How far the present round has come.
pub struct Pruning {
    nodes_left: VecDeque<String>,
    next_round: Instant,
}

impl Pruning {
    pub fn starting(now: Instant) -> Self {
        Self {
            nodes_left: VecDeque::new(),
            next_round: now,
        }
    }
}

impl Executor {
    pub(super) async fn prune(&mut self, now: Instant) -> Result<(), Error> {
        let pruning = &mut self.pruning;
        if now >= pruning.next_round && pruning.nodes_left.is_empty() {
            pruning.next_round = now + ROUND_INTERVAL;
            pruning.nodes_left = self
                .registry
                .nodes
                .keys()
                .map(ToString::to_string)
                .collect();
        }
        let batch_size = NODES_A_TICK.min(pruning.nodes_left.len());
        let nodes: Vec<_> = pruning.nodes_left.drain(..batch_size).collect();
        if !nodes.is_empty() {
            let before_ms = unix_ms().saturating_sub(self.settings.keep_telemetry_ms);
            self.store.prune_watch(&nodes, before_ms).await?;
        }

        let Some(kept_ms) = self.settings.keep_runs_ms else {
            return Ok(());
        };
        for _ in 0..NODES_A_TICK {
            let found_any = self
                .store
                .prune_run(unix_ms().saturating_sub(kept_ms))
                .await?;
            if !found_any {
                break;
            }
        }
        Ok(())
    }
}
