//! Watches over one test: its worker, its card's temperature, and its progress.

use std::sync::Arc;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::probe_answer::Answer;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{
    Ending, FarEnd, Gpu, Health, ProbeAnswer, Reading, Stress, Task, Timings, WorkerAnswer,
    WorkerOrder,
};
use tokio::time::{Instant, interval, sleep_until, timeout};

use crate::child::WORKER;
use crate::journal::Journal;
use crate::process::Process;
use crate::recorder::{self, Recorder};
use crate::rendezvous::Ticket;
use crate::{guard, inventory};

/// Until its first sign of life a worker starts CUDA and compiles, while its neighbours do the same. Loading cuBLAS
/// may take as long.
const FIRST_STALL: Duration = Duration::from_secs(120);
/// After a test, NVML and the kernel get this long to say what they have seen.
pub const LAST_WORD: Duration = Duration::from_millis(700);

pub struct Monitor {
    pub gpu: Gpu,
    probe: Process,
    patience: guard::Patience,
    stale_at: Instant,
    /// The newest that has not been passed on.
    health: Option<Health>,
}

impl Monitor {
    pub async fn start(wanted: &Gpu, timings: &Timings) -> Result<Self, Ending> {
        let (gpu, probe) = inventory::watch_card(wanted.index, timings.nvml).await?;
        if gpu.uuid != wanted.uuid {
            return Err(Ending::new(
                Kind::ToolFailed,
                "the driver has renumbered the cards since the run began",
            ));
        }
        if let Some(obstacle) = gpu.obstacle {
            return Err(obstacle);
        }
        let stale_at = Instant::now() + guard::LONGEST_BLIND;
        Ok(Self {
            gpu,
            probe,
            patience: guard::Patience::default(),
            stale_at,
            health: None,
        })
    }

    /// The next reading, with why the test has to stop if it has. With no card, it never returns. Safe to cancel.
    async fn judged(monitor: &mut Option<Self>) -> Result<(Reading, Option<Ending>), Ending> {
        let Some(monitor) = monitor else {
            return std::future::pending().await;
        };
        let reading = monitor.next().await?;
        Ok((reading, guard::must_stop(&monitor.gpu, &reading)))
    }

    /// Behind a switch, each card counts the errors of its own links. `None` if it counted none.
    async fn far_end(monitor: Option<Self>) -> Option<FarEnd> {
        let mut monitor = monitor?;
        timeout(LAST_WORD, async { while monitor.next().await.is_ok() {} })
            .await
            .ok();
        let (before, after) = monitor.gpu.health.zip(monitor.health)?;
        let rise =
            |counter: fn(Health) -> Option<u64>| counter(after)?.checked_sub(counter(before)?);
        let rises = FarEnd {
            nvlink_errors: rise(|health| health.nvlink_errors).unwrap_or(0),
            nvlink_crc_errors: rise(|health| health.nvlink_crc_errors).unwrap_or(0),
        };
        (rises != FarEnd::default()).then_some(rises)
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Reading, Ending> {
        let answer = loop {
            match tokio::time::timeout_at(self.stale_at, self.probe.receive::<ProbeAnswer>())
                .await
                .map(|answer| answer?.answer)
            {
                Ok(Some(Answer::Health(health))) => self.health = Some(health),
                other => break other,
            }
        };
        match answer {
            Ok(Some(Answer::Reading(reading))) => {
                self.stale_at = Instant::now() + self.patience.after(&self.gpu, &reading);
                Ok(reading)
            }
            Ok(Some(Answer::Ending(ending))) => Err(ending),
            Ok(_) => Err(Ending::new(
                Kind::NoTelemetry,
                "the process that reads the temperature died, so the load was stopped",
            )),
            Err(_) => Err(Ending::new(
                Kind::NoTelemetry,
                "NVML stopped giving the temperature, so the load was stopped",
            )),
        }
    }
}

/// Lives outside the future that does the watching, so that a stop at any moment leaves it to be cleared up.
#[derive(Default)]
pub struct Supervision {
    pub worker: Option<Process>,
    pub recorder: Recorder,
    /// Where the load is to be noted.
    pub journal: Option<Arc<Journal>>,
    pub ticket: Option<Ticket>,
}

/// What it means that a worker has given no sign of life for that long.
fn stalled(stage: Option<Stage>, on_a_card: bool, silence: Duration) -> Ending {
    let seconds = silence.as_secs();
    match stage {
        None => Ending::new(
            Kind::ToolFailed,
            format!("the worker did not get started in {seconds} s"),
        ),
        Some(Stage::TryingCublas) => Ending::new(
            Kind::ToolFailed,
            format!("cuBLAS did not answer for {seconds} s"),
        ),
        Some(_) if on_a_card => {
            Ending::new(Kind::Hung, format!("no kernel finished for {seconds} s"))
        }
        // It runs below all other work, so on the host a stall says nothing of the hardware.
        Some(_) => Ending::new(
            Kind::Busy,
            format!("the host test got nowhere for {seconds} s"),
        ),
    }
}

impl Supervision {
    /// Always ends with `Err`, which holds the ending, "completed" included.
    pub async fn watch(
        &mut self,
        task: &Task,
        stress: &Stress,
        timings: &Timings,
        emit: &impl Fn(Fact),
    ) -> Result<std::convert::Infallible, Ending> {
        let uuids = stress
            .gpus()
            .map(|gpu| gpu.uuid.as_str())
            .collect::<Vec<_>>()
            .join(",");
        let uuid = Some(&*uuids).filter(|uuids| !uuids.is_empty());
        let journal = self.journal.clone();
        let run = task.run;
        let device = task.device().to_owned();
        // Not waited for, so that a slow disk never holds up the guard.
        let note = |reading: &Reading| {
            let journal = journal.clone();
            let device = device.clone();
            let watts = reading.power_w.unwrap_or(0);
            journal.map(|journal| {
                tokio::spawn(async move { journal.note(run, &device, Some(watts)).await })
            })
        };
        let mut monitor = None;
        let mut task = task.clone();
        tokio::time::sleep(Duration::from_millis(stress.start_after_ms)).await;
        let mut peers_monitor = None;
        if let Some(peer) = &stress.peer {
            peers_monitor = Some(Monitor::start(peer, timings).await?);
        }
        if let Some(gpu) = &stress.gpu {
            let monitor = monitor.insert(Monitor::start(gpu, timings).await?);
            let reading = monitor.next().await?;
            self.recorder.reading(reading);
            guard::must_stop(&monitor.gpu, &reading).map_or(Ok(()), Err)?;
            monitor
                .gpu
                .health
                .map(Fact::Health)
                .into_iter()
                .for_each(emit);
            if let Some(on_disk) = note(&reading) {
                timeout(guard::LONGEST_BLIND / 8, on_disk).await.ok();
            }
            // A desktop may have started since the survey.
            task.work = Some(fleet_proto::task::Work::Stress(Stress {
                gpu: Some(monitor.gpu.clone()),
                ..stress.clone()
            }));
        }
        let worker = self.worker.insert(Process::start(
            &[WORKER, task.device()],
            uuid.unwrap_or(""),
        )?);
        worker.send(&task).await;

        let mut windows = interval(recorder::window_length(Duration::from_millis(
            stress.budget_ms,
        )));
        let mut heartbeats = interval(Duration::from_secs(1));
        let mut last_sign = Instant::now();
        let mut stage = None;
        let ending = loop {
            let patience = if matches!(stage, None | Some(Stage::TryingCublas)) {
                FIRST_STALL.max(timings.stall)
            } else {
                timings.stall
            };
            tokio::select! {
                // If the agent itself was held up, what has arrived meanwhile counts before any deadline does.
                biased;
                judged = Monitor::judged(&mut monitor) => {
                    let (reading, stop) = judged?;
                    self.recorder.reading(reading);
                    stop.map_or(Ok(()), Err)?;
                    // Only some readings have the usage.
                    reading.usage.map(|_| note(&reading));
                    let shelf_life = monitor.as_ref().map(|monitor| monitor.stale_at - Instant::now());
                    worker.send(&WorkerOrder {
                        reading: Some(reading),
                        patience_ms: shelf_life.unwrap_or_default().as_millis() as u64,
                        pulse_now: self.ticket.as_ref().is_none_or(Ticket::all_are_ready),
                    }).await;
                }
                // The far end of a link works too, and is under the same guard.
                judged = Monitor::judged(&mut peers_monitor) => {
                    let stop = judged.map_or_else(Some, |(_, stop)| stop);
                    let device = task.devices.last().cloned().unwrap_or_default();
                    stop.map_or(Ok(()), |ending| Err(Ending { device, ..ending }))?;
                }
                // A host has no readings, and its worker still has to know that it is watched.
                _ = heartbeats.tick(), if uuid.is_none() => {
                    let patience_ms = guard::LONGEST_BLIND.as_millis() as u64;
                    worker.send(&WorkerOrder { patience_ms, ..WorkerOrder::default() }).await
                }
                _ = windows.tick() => {
                    let health = monitor.as_mut().and_then(|monitor| monitor.health.take());
                    self.recorder.next_window().into_iter().chain(health.map(Fact::Health)).for_each(emit)
                }
                answer = worker.receive::<WorkerAnswer>() => {
                    let Some(answer) = answer else { break worker.post_mortem("worker").await };
                    last_sign = Instant::now();
                    stage = Some(answer.stage());
                    if let (Stage::ReadyToPulse, Some(ticket)) = (answer.stage(), &self.ticket) {
                        ticket.ready();
                    }
                    match answer.observation.and_then(|observation| observation.fact) {
                        Some(Fact::Ending(ending)) => break ending,
                        Some(fact) => self.recorder.fact(fact).into_iter().for_each(emit),
                        None => {}
                    }
                }
                () = sleep_until(last_sign + patience) => break stalled(stage, uuid.is_some(), patience),
            }
        };

        if let Some(monitor) = &mut monitor {
            monitor
                .health
                .take()
                .map(Fact::Health)
                .into_iter()
                .for_each(emit);
            let last_word = async {
                loop {
                    match monitor.next().await {
                        // An idle card's readings would blur those of the test, and a crash's belong to it.
                        Ok(reading) if ending.kind() == Kind::Crashed => {
                            self.recorder.reading(reading)
                        }
                        Ok(_) => {}
                        Err(ending) => break ending,
                    }
                }
            };
            let (last_word, far_end) = tokio::join!(
                timeout(LAST_WORD, last_word),
                Monitor::far_end(peers_monitor)
            );
            let lost = last_word
                .ok()
                .filter(|ending| ending.kind() == Kind::CardLost);
            far_end.map(Fact::FarEnd).into_iter().for_each(emit);
            // Its link has gone idle by now.
            let counters = monitor.health.map(|health| Health {
                pcie_width: None,
                pcie_generation: None,
                ..health
            });
            counters.map(Fact::Health).into_iter().for_each(emit);
            lost.map_or(Ok(()), Err)?;
        }
        Err(ending)
    }
}
