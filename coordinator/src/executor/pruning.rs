//! Deletes old telemetry and old runs, a little in each tick, so that the loop is never held up.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fleet_platform::unix_ms;
use fleet_proto::text;

use super::Executor;
use super::retention_clock::RetentionClock;
use crate::store::Store;
use crate::{Error, Mode};

/// A round of all nodes starts this often.
const ROUND_INTERVAL: Duration = Duration::from_secs(600);
const NODES_A_TICK: usize = 32;

/// How far the present round has come.
pub struct Pruning {
    nodes_left: VecDeque<String>,
    next_round: Instant,
    clock: RetentionClock,
}

impl Pruning {
    pub async fn restore(store: &Store, now: Instant) -> Result<Self, Error> {
        Ok(Self {
            nodes_left: VecDeque::new(),
            next_round: now,
            clock: RetentionClock::new(store.clock_spans().await?),
        })
    }
}

impl Executor {
    pub(super) async fn prune(&mut self, now: Instant) -> Result<(), Error> {
        let pruning = &mut self.pruning;
        let starts_round = now >= pruning.next_round && pruning.nodes_left.is_empty();
        if starts_round {
            pruning.next_round = now + ROUND_INTERVAL;
            pruning.nodes_left = self
                .registry
                .nodes
                .keys()
                .map(ToString::to_string)
                .collect();
        }
        self.read_clock(starts_round).await?;

        let pruning = &mut self.pruning;
        let batch_size = NODES_A_TICK.min(pruning.nodes_left.len());
        let nodes: Vec<_> = pruning.nodes_left.drain(..batch_size).collect();
        if !nodes.is_empty() {
            let before_ms = pruning.clock.horizon_ms(self.settings.keep_telemetry_ms);
            self.store.prune_watch(&nodes, before_ms).await?;
        }

        let Some(kept_ms) = self.settings.keep_runs_ms else {
            return Ok(());
        };
        let before_ms = pruning.clock.horizon_ms(kept_ms);
        for _ in 0..NODES_A_TICK {
            let found_any = self.store.prune_run(before_ms).await?;
            if !found_any {
                break;
            }
        }
        Ok(())
    }

    /// Advances the clock, and stores it so that the next coordinator can tell a leap too.
    async fn read_clock(&mut self, starts_round: bool) -> Result<(), Error> {
        let clock = &mut self.pruning.clock;
        let leap_ms = clock.advance(unix_ms());
        // A command's own coordinator deletes nothing, and each of its starts would be a leap.
        if self.settings.mode == Mode::Embedded {
            return Ok(());
        }
        if let Some(leap_ms) = leap_ms {
            tracing::warn!(
                "the clock is {} ahead of when a coordinator last read it. That time does not \
                 count towards --keep-runs or --keep-telemetry",
                text::duration(leap_ms)
            );
        }
        if starts_round || leap_ms.is_some() {
            self.store.save_clock_spans(clock.spans()).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use fleet_proto::Run;

    use super::*;
    use crate::store::ClockSpan;
    use crate::{Database, Settings};

    const DAY_MS: u64 = 24 * 3600 * 1000;

    #[tokio::test]
    async fn a_coordinator_that_starts_with_a_clock_far_ahead_deletes_only_what_was_old() {
        let folder = tempfile::tempdir().unwrap();
        let settings = Settings {
            keep_runs_ms: Some(30 * DAY_MS),
            ..Settings::plain(Database::in_folder(folder.path()), Mode::Daemon)
        };
        let store = Store::open(&settings.database).await.unwrap();
        let stopped_ms = unix_ms() - 400 * DAY_MS;
        let seen = ClockSpan {
            first_ms: 0,
            last_ms: stopped_ms,
        };
        store.save_clock_spans(&[seen]).await.unwrap();
        let mut writer = store.write().await.unwrap();
        for days_before in [31, 29, 1] {
            let mut run = writer.create_run(Run::default(), &[]).await.unwrap();
            run.ended_unix_ms = Some(stopped_ms - days_before * DAY_MS);
            writer.update_run(&run).await.unwrap();
        }
        writer.commit().await.unwrap();

        for _restart in 0..2 {
            let now = Instant::now();
            let restoring = Executor::restore(store.clone(), &settings, now);
            restoring.await.unwrap().prune(now).await.unwrap();
            let runs = store.runs(10).await.unwrap();
            assert_eq!(runs.iter().map(|run| run.id).collect::<Vec<_>>(), [3, 2]);
        }
    }
}
