//! Supervises one stress test: its worker, its card's temperature, and its progress.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::task::Work;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Ending, Health, Reading, Stress, Task, WorkerAnswer, WorkerOrder};
use tokio::task::JoinHandle;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};

use crate::child::WORKER;
use crate::journal::Journal;
use crate::monitor::{GRACE_PERIOD, Monitor};
use crate::process::Process;
use crate::pulse_barrier::PulseTicket;
use crate::recorder::{self, Recorder};
use crate::run_task::TaskContext;
use crate::{far_end, guard};

/// Until its first sign of life, a worker starts CUDA and compiles its kernels while its
/// neighbours do the same. Loading cuBLAS may take as long.
pub(crate) const STARTUP_STALL: Duration = Duration::from_secs(120);
/// How long the start of a load waits for the journal to reach the disk.
const JOURNAL_DEADLINE: Duration = Duration::from_millis(1875);
/// A host has no readings, and its worker still has to know that it is watched.
pub(crate) const HOST_HEARTBEAT: Duration = Duration::from_secs(1);

/// What a task leaves to be cleared up. It lives outside the future that does the work, because
/// that future may be dropped at any moment.
#[derive(Default)]
pub(crate) struct Supervision {
    /// The child that runs the load: a worker, or a trial's job runner.
    pub child: Option<Process>,
    /// The readings and tallies that have not been sent yet.
    pub recorder: Recorder,
    /// Where the load is noted, in case it takes the node down.
    pub journal: Option<Arc<Journal>>,
    /// The task's place among those whose cards pulse together.
    pub pulse_ticket: Option<PulseTicket>,
}

/// Runs a stress test to its end, and says how it ended. The caller kills the worker.
pub(crate) async fn run_stress(
    supervision: &mut Supervision,
    context: &TaskContext<'_>,
    stress: &Stress,
) -> Ending {
    let mut test = StressTest {
        context,
        stress,
        recorder: &mut supervision.recorder,
        journal: supervision.journal.as_ref(),
        pulse_ticket: supervision.pulse_ticket.as_ref(),
        card: None,
        far_card: None,
    };
    let worker = match test.start().await {
        Ok(worker) => supervision.child.insert(worker),
        Err(refusal) => return refusal,
    };
    worker.send(&test.task_for_worker()).await;
    match test.follow(worker).await {
        // The load is still on, so nothing may delay the worker's death.
        LoadEnd::Guard(ending) => ending,
        LoadEnd::Worker(ending) => {
            context.load_ended(&ending);
            test.collect_aftermath(ending).await
        }
    }
}

struct StressTest<'a> {
    context: &'a TaskContext<'a>,
    stress: &'a Stress,
    recorder: &'a mut Recorder,
    journal: Option<&'a Arc<Journal>>,
    pulse_ticket: Option<&'a PulseTicket>,
    /// Absent in a test of the host.
    card: Option<Monitor>,
    /// The second card of a link, unless a partner in the task's step guards that.
    far_card: Option<Monitor>,
}

/// What brought a load to its end.
enum LoadEnd {
    /// A card must not be loaded any longer.
    Guard(Ending),
    /// The worker finished, failed, died or stalled.
    Worker(Ending),
}

/// Something that needs attention while the worker runs.
enum Event {
    Reading(Result<Reading, Ending>),
    FarCardMustStop(Ending),
    HostHeartbeatDue,
    WindowOver,
    Answer(Option<Box<WorkerAnswer>>),
    Stalled,
}

impl StressTest<'_> {
    /// Checks the cards, waits for the rest of the task's step, and starts the worker.
    async fn start(&mut self) -> Result<Process, Ending> {
        let task = self.context.task;
        sleep(Duration::from_millis(self.stress.start_after_ms)).await;
        if let Some(peer) = far_end::held_with_the_worker(task) {
            self.far_card = Some(Monitor::start(peer, &self.context.config.timings).await?);
        }
        let first_reading = self.check_card().await?;

        tokio::select! {
            biased;
            _addresses = self.context.wait_for_go() => {}
            ending = guard_card(&mut self.card) => return Err(ending),
            ending = guard_far_card(&mut self.far_card, task) => return Err(ending),
        }

        if let Some(reading) = first_reading
            && let Some(written) = self.note_load(&reading)
        {
            timeout(JOURNAL_DEADLINE, written).await.ok();
        }
        let uuids: Vec<_> = self.stress.gpus().map(|gpu| gpu.uuid.as_str()).collect();
        Process::start(&[WORKER, task.device()], &uuids.join(","))
    }

    /// Starts the monitor of the card, if the test has one, and gives its reading before the load.
    async fn check_card(&mut self) -> Result<Option<Reading>, Ending> {
        let Some(gpu) = &self.stress.gpu else {
            return Ok(None);
        };
        let mut monitor = Monitor::start(gpu, &self.context.config.timings).await?;
        let reading = monitor.next().await?;
        self.recorder.reading(reading);
        if let Some(ending) = guard::must_stop(&monitor.gpu, &reading) {
            return Err(ending);
        }
        self.context.emit_all(monitor.gpu.health.map(Fact::Health));
        self.card = Some(monitor);
        Ok(Some(reading))
    }

    /// The task with its card as it is now, since a desktop may have started after the survey.
    fn task_for_worker(&self) -> Task {
        let mut task = self.context.task.clone();
        if let Some(monitor) = &self.card {
            task.work = Some(Work::Stress(Stress {
                gpu: Some(monitor.gpu.clone()),
                ..self.stress.clone()
            }));
        }
        task
    }

    /// Writes the card's draw to the journal in the background, so that a slow disk never holds up
    /// the guard.
    fn note_load(&self, reading: &Reading) -> Option<JoinHandle<()>> {
        let journal = Arc::clone(self.journal?);
        let run = self.context.task.run;
        let device = self.context.task.device().to_owned();
        let watts = reading.power_w.unwrap_or(0);
        Some(tokio::spawn(async move {
            journal.note(run, &device, Some(watts)).await;
        }))
    }

    /// Passes readings to the worker and its results to the coordinator, until the load ends.
    async fn follow(&mut self, worker: &mut Process) -> LoadEnd {
        let is_on_a_card = self.stress.gpus().next().is_some();
        let budget = Duration::from_millis(self.stress.budget_ms);
        let mut windows = interval(recorder::window_length(budget));
        let mut heartbeats = interval(HOST_HEARTBEAT);
        let mut last_answer_at = Instant::now();
        let mut stage = None;
        loop {
            let stall_limit = self.stall_limit(stage);
            let event = tokio::select! {
                // If the agent itself was held up, what has arrived counts before any deadline.
                biased;
                reading = next_reading(&mut self.card) => Event::Reading(reading),
                ending = guard_far_card(&mut self.far_card, self.context.task) => {
                    Event::FarCardMustStop(ending)
                }
                _ = heartbeats.tick(), if !is_on_a_card => Event::HostHeartbeatDue,
                _ = windows.tick() => Event::WindowOver,
                answer = worker.receive() => Event::Answer(answer),
                () = sleep_until(last_answer_at + stall_limit) => Event::Stalled,
            };
            match event {
                Event::Reading(Ok(reading)) => match self.on_reading(reading) {
                    Ok(order) => worker.send(&order).await,
                    Err(ending) => return LoadEnd::Guard(ending),
                },
                Event::Reading(Err(ending)) | Event::FarCardMustStop(ending) => {
                    return LoadEnd::Guard(ending);
                }
                Event::HostHeartbeatDue => worker.send(&host_heartbeat()).await,
                Event::WindowOver => self.close_window(),
                Event::Answer(Some(answer)) => {
                    last_answer_at = Instant::now();
                    stage = Some(answer.stage());
                    if let Some(ending) = self.on_answer(*answer) {
                        return LoadEnd::Worker(ending);
                    }
                }
                Event::Answer(None) => return LoadEnd::Worker(worker.post_mortem("worker").await),
                Event::Stalled => {
                    return LoadEnd::Worker(stalled(stage, is_on_a_card, stall_limit));
                }
            }
        }
    }

    /// How long the worker may be silent in this stage, which is `None` before its first answer.
    fn stall_limit(&self, stage: Option<Stage>) -> Duration {
        let stall = self.context.config.timings.stall;
        match stage {
            None | Some(Stage::TryingCublas) => stall.max(STARTUP_STALL),
            Some(Stage::Testing | Stage::ReadyToPulse) => stall,
        }
    }

    /// Records a reading, and gives the order that lets the worker go on, unless it must not.
    fn on_reading(&mut self, reading: Reading) -> Result<WorkerOrder, Ending> {
        self.recorder.reading(reading);
        let mut patience = Duration::ZERO;
        if let Some(monitor) = &self.card {
            if let Some(ending) = guard::must_stop(&monitor.gpu, &reading) {
                return Err(ending);
            }
            patience = monitor.time_until_stale();
        }
        // Only every few readings have the usage, which is often enough for the journal.
        if reading.usage.is_some() {
            self.note_load(&reading);
        }
        Ok(WorkerOrder {
            reading: Some(reading),
            patience_ms: patience.as_millis() as u64,
            pulse_now: self.pulse_ticket.is_none_or(PulseTicket::all_are_ready),
            ..WorkerOrder::default()
        })
    }

    fn close_window(&mut self) {
        self.context.emit_all(self.recorder.next_window());
        if let Some(health) = self.card.as_mut().and_then(|card| card.health.take()) {
            self.context.emit_all(self.recorder.health(health));
        }
    }

    /// Passes on what the worker says. It gives the worker's ending, once that has come.
    fn on_answer(&mut self, answer: WorkerAnswer) -> Option<Ending> {
        if answer.stage() == Stage::ReadyToPulse
            && let Some(ticket) = self.pulse_ticket
        {
            ticket.ready();
        }
        match answer.observation?.fact? {
            Fact::Ending(ending) => Some(ending),
            fact => {
                self.context.emit_all(self.recorder.fact(fact));
                None
            }
        }
    }

    /// Reads the cards for a moment longer, and reports their counters. A card that turns out to
    /// be lost explains the worker's ending, and replaces it.
    async fn collect_aftermath(self, ending: Ending) -> Ending {
        let Some(mut monitor) = self.card else {
            return ending;
        };
        let context = self.context;
        if let Some(health) = monitor.health.take() {
            context.emit_all(self.recorder.health(health));
        }

        let readings_end = async {
            loop {
                match monitor.next().await {
                    // The readings after a crash belong to it. Those of a card that is merely idle
                    // would blur the test's.
                    Ok(reading) if ending.kind() == Kind::Crashed => self.recorder.reading(reading),
                    Ok(_) => {}
                    Err(why) => return why,
                }
            }
        };
        let far_errors = async {
            let mut far_card = self.far_card?;
            far_end::await_last_counters(&mut far_card).await;
            far_end::errors_counted(&far_card)
        };
        let (readings_end, far_errors) =
            tokio::join!(timeout(GRACE_PERIOD, readings_end), far_errors);

        context.emit_all(far_errors.map(Fact::FarEnd));
        if let Some(health) = monitor.health {
            // The PCIe link has gone idle by now, so its width and speed mean nothing.
            context.emit(Fact::Health(Health {
                pcie_width: None,
                pcie_generation: None,
                ..health
            }));
        }
        match readings_end {
            Ok(lost) if lost.kind() == Kind::CardLost => lost,
            _ => ending,
        }
    }
}

/// The card's next reading. With no card, it never returns. Safe to cancel.
async fn next_reading(card: &mut Option<Monitor>) -> Result<Reading, Ending> {
    match card {
        Some(monitor) => monitor.next().await,
        None => pending().await,
    }
}

/// Waits until the card must not be loaded. With no card, it never returns. Safe to cancel.
async fn guard_card(card: &mut Option<Monitor>) -> Ending {
    match card {
        Some(monitor) => monitor.guard().await,
        None => pending().await,
    }
}

/// As [`guard_card`], with an ending that names the task's second card.
async fn guard_far_card(far_card: &mut Option<Monitor>, task: &Task) -> Ending {
    let ending = guard_card(far_card).await;
    Ending {
        device: task.devices.last().cloned().unwrap_or_default(),
        ..ending
    }
}

/// Tells a worker that gets no readings that it is still watched.
pub(crate) fn host_heartbeat() -> WorkerOrder {
    WorkerOrder {
        patience_ms: guard::LONGEST_BLIND.as_millis() as u64,
        ..WorkerOrder::default()
    }
}

/// What it means that a worker has given no sign of life for that long.
fn stalled(stage: Option<Stage>, is_on_a_card: bool, silence: Duration) -> Ending {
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
        Some(_) if is_on_a_card => {
            Ending::new(Kind::Hung, format!("no kernel finished for {seconds} s"))
        }
        // The host's test runs at a low priority, so a stall there says nothing of the hardware.
        Some(_) => Ending::new(
            Kind::Busy,
            format!("the host test got nowhere for {seconds} s"),
        ),
    }
}
