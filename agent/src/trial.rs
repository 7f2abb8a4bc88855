//! Supervises one trial of a user's job: its cards, their heat, and the child that runs the job.

use std::net::TcpListener;
use std::time::Duration;

use fleet_platform::os_text;
use fleet_proto::ending::Kind;
use fleet_proto::keeper_answer::Answer;
use fleet_proto::observation::Fact;
use fleet_proto::{
    Ending, Gpu, Heating, JobEnd, KeeperAnswer, KeeperOrder, Reading, Stress, Task, Test, TestPlan,
    Trial, ids,
};
use futures_util::future::{select_all, try_join_all};
use tokio::time::{Instant, interval, timeout};

use crate::child::JOB_RUNNER;
use crate::monitor::{GRACE_PERIOD, Monitor};
use crate::process::Process;
use crate::run_task::TaskContext;
use crate::supervise::{Supervision, run_stress};
use crate::{Jobs, guard};

const HEATING: Heating = Heating {
    window_ms: 5000,
    limit_ms: 180_000,
    until_c: None,
};
/// A card is cool once it falls by less than a degree in this long.
const COOLING_WINDOW: Duration = Duration::from_secs(5);
const LONGEST_COOLING: Duration = Duration::from_secs(180);
const TELEMETRY_WINDOW: Duration = Duration::from_secs(30);

/// Runs a trial. It succeeds once the job's end is known, whether or not the job failed.
pub(crate) async fn run(
    supervision: &mut Supervision,
    context: &TaskContext<'_>,
    trial: &Trial,
) -> Result<(), Ending> {
    if trial.gpus.is_empty() {
        return Err(Ending::new(Kind::ToolFailed, "the trial names no card"));
    }
    let user = job_user(&context.config.jobs)?;
    let mut cards = prepare_cards(context, trial).await?;
    let master_port = cards.meet_other_nodes(context).await?;
    let order = KeeperOrder {
        task: Some(context.task.clone()),
        user,
        kernel_log: os_text::to_bytes(context.config.kernel_log.as_os_str()),
        master_port,
    };
    let end = run_job(supervision, context, &order, &mut cards).await?;

    // A card that was lost under the job may take a moment to show it.
    let grace = if end.exit_status == Some(0) {
        Duration::ZERO
    } else {
        GRACE_PERIOD / 2
    };
    context.emit(Fact::JobEnd(end));
    match timeout(grace, cards.guard()).await {
        Ok(ending) if ending.kind() == Kind::CardLost => Err(ending),
        _ => Ok(()),
    }
}

/// Ends a job that is still running. A member of a step reports what its job had printed, which may
/// show why another member failed.
pub(crate) async fn stop_job(context: &TaskContext<'_>, runner: &mut Process) {
    runner.ask_to_end().await;
    while let Some(message) = runner.receive::<KeeperAnswer>().await {
        if let Some(Answer::JobEnd(end)) = message.answer
            && context.membership.is_some()
        {
            context.emit(Fact::JobEnd(end));
        }
    }
}

/// The account that the job is to run as, which is empty for the agent's own.
fn job_user(jobs: &Jobs) -> Result<String, Ending> {
    match jobs {
        Jobs::Refused => Err(Ending::new(Kind::Setup, "this agent runs no jobs")
            .with_remedy("Start it with --allow-jobs.")),
        Jobs::AsItself => Ok(String::new()),
        Jobs::As(name) => Ok(name.clone()),
    }
}

/// Checks the cards, and heats or cools them.
///
/// A member of a step heats its cards before it is ready, so that all jobs start together. Its task
/// was sent only once every node of the step was held, and the heating ends if the step does.
async fn prepare_cards<'a>(context: &TaskContext<'a>, trial: &Trial) -> Result<Cards<'a>, Ending> {
    if trial.heat_first {
        try_join_all(trial.gpus.iter().map(|gpu| heat(context, gpu))).await?;
    }
    // A card that is lost or in use before the job starts says nothing of the job.
    let mut cards = Cards::start(context, &trial.gpus).await?;
    if trial.cool_first {
        cards.cool().await?;
    }
    Ok(cards)
}

fn free_port() -> Result<u32, Ending> {
    let address = TcpListener::bind("0.0.0.0:0").and_then(|listener| listener.local_addr());
    let address = address
        .map_err(|error| Ending::new(Kind::Setup, format!("no TCP port is free: {error}")))?;
    Ok(address.port().into())
}

/// Heats a card with the burn-in's own heater, under its guard.
async fn heat(context: &TaskContext<'_>, gpu: &Gpu) -> Result<(), Ending> {
    let stress = Stress {
        gpu: Some(gpu.clone()),
        tests: vec![TestPlan {
            test: Test::Heat.into(),
            min_rounds: 1,
            first_round: 0,
        }],
        heating: Some(HEATING),
        ..Stress::default()
    };
    let node = &context.task.node;
    let task = Task {
        devices: vec![ids::gpu(node, gpu.index)],
        ..context.task.clone()
    };
    let unreported = TaskContext {
        task: &task,
        config: context.config,
        membership: None,
        updates: None,
    };
    let mut supervision = Supervision::default();
    let ending = run_stress(&mut supervision, &unreported, &stress).await;
    if let Some(mut worker) = supervision.child {
        worker.kill().await;
    }
    match ending.kind() {
        Kind::Completed => Ok(()),
        _ => Err(about(node, gpu, ending)),
    }
}

/// Starts the job runner, and records the cards until it says how the job ended.
async fn run_job(
    supervision: &mut Supervision,
    context: &TaskContext<'_>,
    order: &KeeperOrder,
    cards: &mut Cards<'_>,
) -> Result<JobEnd, Ending> {
    let runner = Process::start(&[JOB_RUNNER], "")?.ending_by_itself();
    let runner = supervision.child.insert(runner);
    let recorder = &mut supervision.recorder;
    runner.send_large(order).await;

    let mut job_group = None;
    let mut windows = interval(TELEMETRY_WINDOW);
    loop {
        let message = tokio::select! {
            reading = cards.next() => {
                recorder.reading(reading?);
                continue;
            }
            _ = windows.tick() => {
                context.emit_all(recorder.flush());
                continue;
            }
            message = runner.receive::<KeeperAnswer>() => message,
        };
        match message.and_then(|message| message.answer) {
            Some(Answer::ProcessGroup(leader)) => job_group = Some(leader),
            Some(Answer::JobEnd(end)) => return Ok(end),
            None => {
                // The runner has died, so no one else will end the job.
                if let Some(leader) = job_group {
                    fleet_platform::process::kill_group(leader);
                }
                return Err(runner.post_mortem("job runner").await);
            }
        }
    }
}

/// Makes an ending name the card that it is about.
fn about(node: &str, gpu: &Gpu, ending: Ending) -> Ending {
    Ending {
        device: ids::gpu(node, gpu.index),
        ..ending
    }
}

/// The monitors of a trial's cards, of which there is at least one.
struct Cards<'a> {
    node: &'a str,
    monitors: Vec<Monitor>,
}

impl<'a> Cards<'a> {
    async fn start(context: &TaskContext<'a>, gpus: &[Gpu]) -> Result<Self, Ending> {
        let node = &context.task.node;
        let start = async |gpu| {
            let started = Monitor::start(gpu, &context.config.timings).await;
            started.map_err(|ending| about(node, gpu, ending))
        };
        let monitors = try_join_all(gpus.iter().map(start)).await?;
        Ok(Self { node, monitors })
    }

    /// The next reading of any card, unless its load has to stop. Safe to cancel.
    async fn next(&mut self) -> Result<Reading, Ending> {
        // The first that has a reading wins, so the cards take turns at being first.
        self.monitors.rotate_left(1);
        let monitors = self.monitors.iter_mut();
        let (reading, index, _) =
            select_all(monitors.map(|monitor| Box::pin(monitor.next()))).await;
        let gpu = &self.monitors[index].gpu;
        let reading = reading.map_err(|ending| about(self.node, gpu, ending))?;
        match guard::too_hot(gpu, &reading) {
            Some(ending) => Err(about(self.node, gpu, ending)),
            None => Ok(reading),
        }
    }

    /// Reads the cards until one of them must not be loaded, and says why. Safe to cancel.
    async fn guard(&mut self) -> Ending {
        loop {
            if let Err(ending) = self.next().await {
                return ending;
            }
        }
    }

    /// Waits for the rest of the task's step, and gives a port that is free on its first node.
    async fn meet_other_nodes(&mut self, context: &TaskContext<'_>) -> Result<u32, Ending> {
        let own_port = free_port()?;
        let ports = tokio::select! {
            biased;
            ports = context.wait_for_go_at(own_port.to_string()) => ports,
            ending = self.guard() => return Err(ending),
        };
        let Some(first) = ports.first() else {
            return Ok(own_port);
        };
        let no_port = |_| Ending::new(Kind::ToolFailed, "the trial's first node gave no port");
        first.parse().map_err(no_port)
    }

    async fn hottest_over(&mut self, window: Duration) -> Result<Option<i32>, Ending> {
        let began = Instant::now();
        let mut hottest = None;
        while began.elapsed() < window {
            hottest = hottest.max(self.next().await?.temperature_c);
        }
        Ok(hottest)
    }

    /// Waits until the hottest card has stopped cooling down.
    async fn cool(&mut self) -> Result<(), Ending> {
        let began = Instant::now();
        let mut before = self.hottest_over(COOLING_WINDOW).await?;
        while began.elapsed() <= LONGEST_COOLING {
            let now = self.hottest_over(COOLING_WINDOW).await?;
            if now >= before {
                break;
            }
            before = now;
        }
        Ok(())
    }
}
