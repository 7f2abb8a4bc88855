//! Watches over one trial of a user's job: its cards, their heat, and its keeper.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::keeper_answer::Answer;
use fleet_proto::observation::Fact;
use fleet_proto::{
    Ending, Gpu, Heating, KeeperAnswer, KeeperOrder, Reading, Stress, Task, Test, TestPlan, Trial,
    ids,
};
use futures_util::future::{select_all, try_join_all};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::time::{Instant, interval, timeout};

use crate::child::KEEPER;
use crate::process::Process;
use crate::supervise::{LAST_WORD, Monitor, Supervision};
use crate::{Config, Jobs, guard};

const HEATING: Heating = Heating {
    window_ms: 5000,
    limit_ms: 180_000,
    until_c: None,
};
/// A card is cool once it falls by less than a degree in this long.
const COOLING_WINDOW: Duration = Duration::from_secs(5);
const LONGEST_COOLING: Duration = Duration::from_secs(180);
const TELEMETRY_WINDOW: Duration = Duration::from_secs(30);

struct Cards<'a> {
    node: &'a str,
    monitors: Vec<Monitor>,
}

fn about(node: &str, gpu: &Gpu, ending: Ending) -> Ending {
    Ending {
        device: ids::gpu(node, gpu.index),
        ..ending
    }
}

impl Cards<'_> {
    /// The next reading of any card, unless its load has to stop. Safe to cancel.
    async fn next(&mut self) -> Result<Reading, Ending> {
        self.monitors.rotate_left(1);
        let (reading, index, _) = select_all(
            self.monitors
                .iter_mut()
                .map(|monitor| Box::pin(monitor.next())),
        )
        .await;
        let gpu = &self.monitors[index].gpu;
        reading
            .and_then(|reading| guard::too_hot(gpu, &reading).map_or(Ok(reading), Err))
            .map_err(|ending| about(self.node, gpu, ending))
    }

    async fn hottest_over(&mut self, window: Duration) -> Result<Option<i32>, Ending> {
        let began = Instant::now();
        let mut hottest = None;
        while began.elapsed() < window {
            hottest = hottest.max(self.next().await?.temperature_c);
        }
        Ok(hottest)
    }

    async fn cool(&mut self) -> Result<(), Ending> {
        let began = Instant::now();
        let mut before = None;
        loop {
            let now = self.hottest_over(COOLING_WINDOW).await?;
            if before.replace(now).is_some_and(|before| now >= before)
                || began.elapsed() > LONGEST_COOLING
            {
                return Ok(());
            }
        }
    }
}

/// With the burn-in's own heater, under its guard.
async fn heat(task: &Task, gpu: &Gpu, config: &Config) -> Result<(), Ending> {
    let tests = vec![TestPlan {
        test: Test::Heat.into(),
        min_rounds: 1,
        first_round: 0,
    }];
    let stress = Stress {
        gpu: Some(gpu.clone()),
        tests,
        heating: Some(HEATING),
        ..Stress::default()
    };
    let task = Task {
        devices: vec![ids::gpu(&task.node, gpu.index)],
        ..task.clone()
    };
    let mut supervision = Supervision::default();
    let Err(ending) = supervision
        .watch(&task, &stress, &config.timings, &|_| {})
        .await;
    if let Some(mut worker) = supervision.worker {
        worker.kill().await;
    }
    if ending.kind() == Kind::Completed {
        Ok(())
    } else {
        Err(about(&task.node, gpu, ending))
    }
}

pub async fn run(
    supervision: &mut Supervision,
    task: &Task,
    trial: &Trial,
    config: &Config,
    emit: &impl Fn(Fact),
) -> Result<(), Ending> {
    let user = match &config.jobs {
        _ if trial.gpus.is_empty() => {
            return Err(Ending::new(Kind::ToolFailed, "the trial names no card"));
        }
        Jobs::Refused => {
            return Err(Ending::new(Kind::Setup, "this agent runs no jobs")
                .with_remedy("Start it with --allow-jobs."));
        }
        Jobs::AsItself => String::new(),
        Jobs::As(name) => name.clone(),
    };
    try_join_all(
        trial
            .gpus
            .iter()
            .filter(|_| trial.heat_first)
            .map(|gpu| heat(task, gpu, config)),
    )
    .await?;
    // A card that is lost or in use before the job starts says nothing of the job.
    let start = async |gpu| {
        Monitor::start(gpu, &config.timings)
            .await
            .map_err(|ending| about(&task.node, gpu, ending))
    };
    let mut cards = Cards {
        node: &task.node,
        monitors: try_join_all(trial.gpus.iter().map(start)).await?,
    };
    if trial.cool_first {
        cards.cool().await?;
    }

    let keeper = supervision
        .worker
        .insert(Process::start(&[KEEPER], "")?.ending_by_itself());
    let kernel_log = config.kernel_log.as_os_str().as_bytes().into();
    keeper
        .send_large(&KeeperOrder {
            task: Some(task.clone()),
            user,
            kernel_log,
        })
        .await;
    let mut group = None;
    let mut windows = interval(TELEMETRY_WINDOW);
    let end = loop {
        tokio::select! {
            reading = cards.next() => supervision.recorder.reading(reading?),
            _ = windows.tick() => supervision.recorder.flush().into_iter().for_each(emit),
            answer = keeper.receive::<KeeperAnswer>() => match answer.and_then(|it| it.answer) {
                Some(Answer::ProcessGroup(pid)) => group = Pid::from_raw(pid as i32),
                Some(Answer::JobEnd(end)) => break end,
                None => {
                    group.map(|group| kill_process_group(group, Signal::KILL));
                    return Err(keeper.post_mortem("job's keeper").await);
                }
            },
        }
    };
    let failed = end.exit_status != Some(0);
    emit(Fact::JobEnd(end));
    match timeout(
        if failed {
            LAST_WORD / 2
        } else {
            Duration::ZERO
        },
        cards.hottest_over(LAST_WORD),
    )
    .await
    {
        Ok(Err(ending)) if ending.kind() == Kind::CardLost => Err(ending),
        _ => Ok(()),
    }
}
