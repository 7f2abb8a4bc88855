//! Watches over one test: its worker, its card's temperature, and its progress.

use std::sync::Arc;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{Ending, Gpu, Health, Observation, ProbeAnswer, Reading, Stress, Task};
use tokio::time::{Instant, interval, sleep_until, timeout};

use crate::child::WORKER;
use crate::journal::Journal;
use crate::process::Process;
use crate::recorder::{self, Recorder};
use crate::{guard, inventory};

const STALL: Duration = Duration::from_secs(30);
/// Until its first sign of life a worker starts CUDA and compiles, while its neighbours do the same.
const FIRST_STALL: Duration = Duration::from_secs(120);
/// After a test, NVML and the kernel get this long to say what they have seen.
pub const LAST_WORD: Duration = Duration::from_millis(700);

pub struct Monitor {
    pub gpu: Gpu,
    probe: Process,
    stale_at: Instant,
    /// The newest that has not been passed on.
    health: Option<Health>,
}

impl Monitor {
    pub async fn start(wanted: &Gpu) -> Result<Self, Ending> {
        let (gpu, probe) = inventory::watch_card(wanted.index).await?;
        if gpu.uuid != wanted.uuid {
            return Err(Ending::new(
                Kind::ToolFailed,
                "the driver has renumbered the cards since the run began",
            ));
        }
        gpu.obstacle.clone().map_or(
            Ok(Self { gpu, probe, health: None, stale_at: Instant::now() + guard::LONGEST_BLIND }),
            Err,
        )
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
                self.stale_at = Instant::now() + guard::shelf_life(&self.gpu, &reading);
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
}

impl Supervision {
    /// Always ends with `Err`, which holds the ending, "completed" included.
    pub async fn watch(
        &mut self,
        task: &Task,
        stress: &Stress,
        emit: &impl Fn(Fact),
    ) -> Result<std::convert::Infallible, Ending> {
        let uuids =
            stress.gpu.iter().chain(&stress.peer).map(|gpu| gpu.uuid.as_str()).collect::<Vec<_>>().join(",");
        let uuid = Some(&*uuids).filter(|uuids| !uuids.is_empty());
        let (journal, run, device) = (self.journal.clone(), task.run, task.device().to_owned());
        // Not waited for, so that a slow disk never holds up the guard.
        let note = |reading: &Reading| {
            let (journal, device, watts) = (journal.clone(), device.clone(), reading.power_w.unwrap_or(0));
            journal.map(|journal| tokio::spawn(async move { journal.note(run, &device, Some(watts)).await }))
        };
        let (mut monitor, mut task) = (None, task.clone());
        tokio::time::sleep(Duration::from_millis(stress.start_after_ms)).await;
        if let Some(peer) = &stress.peer {
            Monitor::start(peer).await?;
        }
        if let Some(gpu) = &stress.gpu {
            let monitor = monitor.insert(Monitor::start(gpu).await?);
            let reading = monitor.next().await?;
            self.recorder.reading(reading);
            guard::must_stop(&monitor.gpu, &reading).map_or(Ok(()), Err)?;
            monitor.gpu.health.map(Fact::Health).into_iter().for_each(emit);
            if let Some(on_disk) = note(&reading) {
                timeout(guard::LONGEST_BLIND / 8, on_disk).await.ok();
            }
            // A desktop may have started since the survey.
            task.work = Some(fleet_proto::task::Work::Stress(Stress {
                gpu: Some(monitor.gpu.clone()),
                ..stress.clone()
            }));
        }
        let worker = self.worker.insert(Process::start(&[WORKER, task.device()], uuid.unwrap_or(""))?);
        worker.send(&task).await;

        let mut windows = interval(recorder::window_length(Duration::from_millis(stress.budget_ms)));
        let mut heartbeats = interval(Duration::from_secs(1));
        let (mut last_sign, mut patience) = (Instant::now(), FIRST_STALL);
        let ending = loop {
            let reading = async {
                match &mut monitor {
                    Some(monitor) => monitor
                        .next()
                        .await
                        .map(|reading| (guard::must_stop(&monitor.gpu, &reading), reading)),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                // If the agent itself was held up, what has arrived meanwhile counts before any deadline does.
                biased;
                reading = reading => {
                    let (stop, reading) = reading?;
                    self.recorder.reading(reading);
                    stop.map_or(Ok(()), Err)?;
                    // Only some readings have the usage.
                    reading.usage.map(|_| note(&reading));
                    worker.send(&reading).await;
                }
                // A host has no readings, and its worker still has to know that it is watched.
                _ = heartbeats.tick(), if uuid.is_none() => worker.send(&Reading::default()).await,
                _ = windows.tick() => {
                    let health = monitor.as_mut().and_then(|monitor| monitor.health.take());
                    self.recorder.next_window().into_iter().chain(health.map(Fact::Health)).for_each(emit)
                }
                message = worker.receive::<Observation>() => {
                    (last_sign, patience) = (Instant::now(), STALL);
                    match message.map(|message| message.fact) {
                        Some(Some(Fact::Ending(ending))) => break ending,
                        Some(Some(fact)) => self.recorder.fact(fact).into_iter().for_each(emit),
                        Some(None) => {}
                        None => break worker.post_mortem("worker").await,
                    }
                }
                () = sleep_until(last_sign + patience) => break match uuid {
                    _ if patience == FIRST_STALL => Ending::new(Kind::ToolFailed, format!("the worker did not get started in {} s", patience.as_secs())),
                    Some(_) => Ending::new(Kind::Hung, format!("no kernel finished for {} s", patience.as_secs())),
                    // It runs below all other work, so on the host a stall says nothing of the hardware.
                    None => Ending::new(Kind::Busy, format!("the host test got nowhere for {} s", patience.as_secs())),
                },
            }
        };

        if let Some(monitor) = &mut monitor {
            monitor.health.take().map(Fact::Health).into_iter().for_each(emit);
            let last_word = async {
                loop {
                    match monitor.next().await {
                        // An idle card's readings would blur those of the test, and a crash's belong to it.
                        Ok(reading) if ending.kind() == Kind::Crashed => self.recorder.reading(reading),
                        Ok(_) => {}
                        Err(ending) => break ending,
                    }
                }
            };
            let lost =
                timeout(LAST_WORD, last_word).await.ok().filter(|ending| ending.kind() == Kind::CardLost);
            // Its link has gone idle by now.
            let counters =
                monitor.health.map(|health| Health { pcie_width: None, pcie_generation: None, ..health });
            counters.map(Fact::Health).into_iter().for_each(emit);
            lost.map_or(Ok(()), Err)?;
        }
        Err(ending)
    }
}
