//! Follows one card through its NVML probe while a task holds it.

use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{Ending, Gpu, Health, Reading, Timings};
use tokio::time::{Instant, timeout_at};

use crate::process::Process;
use crate::{guard, inventory};

/// After a load, NVML and the kernel get this long to report what they have seen.
pub(crate) const GRACE_PERIOD: Duration = Duration::from_millis(700);

/// A card's probe, and the time by which its next reading is due.
pub(crate) struct Monitor {
    /// The card as it was when the monitor started.
    pub gpu: Gpu,
    /// The newest health counters, unless they have been taken and passed on.
    pub health: Option<Health>,
    probe: Process,
    shelf_life: guard::ShelfLife,
    stale_at: Instant,
}

impl Monitor {
    /// Starts a probe for a card. The error says why the card must not be loaded.
    pub(crate) async fn start(wanted: &Gpu, timings: &Timings) -> Result<Self, Ending> {
        let (gpu, probe) = inventory::probe_card(wanted, timings.nvml).await?;
        if gpu.uuid != wanted.uuid {
            return Err(Ending::new(
                Kind::ToolFailed,
                "the driver has renumbered the cards since the run began",
            ));
        }
        if let Some(obstacle) = gpu.obstacle {
            return Err(obstacle);
        }
        Ok(Self {
            gpu,
            health: None,
            probe,
            shelf_life: guard::ShelfLife::default(),
            stale_at: Instant::now() + guard::LONGEST_BLIND,
        })
    }

    /// How much longer a load may go on if no further reading comes.
    pub(crate) fn time_until_stale(&self) -> Duration {
        self.stale_at.saturating_duration_since(Instant::now())
    }

    /// Waits for the next reading. The error says why none came in time. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<Reading, Ending> {
        loop {
            let Ok(answer) = timeout_at(self.stale_at, self.probe.probe_answer()).await else {
                return Err(Ending::new(
                    Kind::NoTelemetry,
                    "NVML stopped giving the temperature, so the load was stopped",
                ));
            };
            match answer {
                Some(Answer::Health(health)) => self.health = Some(health),
                Some(Answer::Reading(reading)) => {
                    self.stale_at = Instant::now() + self.shelf_life.after(&self.gpu, &reading);
                    return Ok(reading);
                }
                Some(Answer::Ending(ending)) => return Err(ending),
                _ => {
                    return Err(Ending::new(
                        Kind::NoTelemetry,
                        "the process that reads the temperature died, so the load was stopped",
                    ));
                }
            }
        }
    }

    /// Waits for the next reading, and fails if by that a test has to stop. Safe to cancel.
    pub(crate) async fn next_if_safe(&mut self) -> Result<Reading, Ending> {
        let reading = self.next().await?;
        match guard::must_stop(&self.gpu, &reading) {
            Some(ending) => Err(ending),
            None => Ok(reading),
        }
    }

    /// Reads the card until a test of it has to stop, and says why. Safe to cancel.
    pub(crate) async fn guard(&mut self) -> Ending {
        loop {
            if let Err(ending) = self.next_if_safe().await {
                return ending;
            }
        }
    }
}
