//! The child that loads one device for one task.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fleet_proto::observation::Fact;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Observation, Task, WorkerAnswer, WorkerOrder};
use stress_kernels::Supervisor;

use super::{Pipe, die};
use crate::guard;

const AGENTS_HEAD_START: Duration = Duration::from_millis(500);
const ALIVE_INTERVAL: Duration = Duration::from_millis(250);
/// Longer than any window in which a temperature has to level off.
const HISTORY: Duration = Duration::from_secs(120);

/// What the agent has said so far.
#[derive(Default)]
struct Heard {
    temperatures: VecDeque<(Instant, i32)>,
    power_w: Option<u32>,
    pulse_now: bool,
}

struct Outgoing {
    pipe: Pipe,
    last_sent: Option<Instant>,
    stage: Stage,
}

struct Agent {
    began: Instant,
    outgoing: Mutex<Outgoing>,
    heard: Arc<Mutex<Heard>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Outgoing {
    fn send(&mut self, fact: Option<Fact>) {
        let observation = fact.map(|fact| Observation {
            fact: Some(fact),
            ..Observation::default()
        });
        self.pipe
            .send(&WorkerAnswer {
                observation,
                stage: self.stage.into(),
            })
            .unwrap_or_else(|_| die());
        self.last_sent = Some(Instant::now());
    }
}

impl Supervisor for Agent {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn alive(&self) {
        let mut outgoing = lock(&self.outgoing);
        if outgoing
            .last_sent
            .is_none_or(|sent| sent.elapsed() >= ALIVE_INTERVAL)
        {
            outgoing.send(None);
        }
    }

    fn observe(&self, fact: Fact) {
        lock(&self.outgoing).send(Some(fact));
    }

    fn enter(&self, stage: Stage) {
        let mut outgoing = lock(&self.outgoing);
        outgoing.stage = stage;
        outgoing.send(None);
    }

    fn power_w(&self) -> Option<u32> {
        lock(&self.heard).power_w
    }

    fn may_pulse(&self) -> bool {
        lock(&self.heard).pulse_now
    }

    fn temperature(&self, ago: Duration) -> Option<i32> {
        let history = &lock(&self.heard).temperatures;
        // Counted from the newest reading, or readings that stop would look like a temperature that is level.
        let (newest, _) = history.back()?;
        history
            .iter()
            .rev()
            .find(|(at, _)| *newest - *at >= ago)
            .map(|&(_, celsius)| celsius)
    }
}

/// The worker's own guard, for when the agent is frozen or gone. The agent's is the quicker.
fn listen(mut pipe: Pipe, heard: &Mutex<Heard>) -> ! {
    let mut patience = guard::LONGEST_BLIND;
    while let Ok(order) = pipe
        .0
        .set_read_timeout(Some(patience + AGENTS_HEAD_START))
        .and_then(|()| pipe.receive::<WorkerOrder>())
    {
        patience = Duration::from_millis(order.patience_ms);
        let reading = order.reading.unwrap_or_default();
        let mut heard = lock(heard);
        heard.temperatures.extend(
            reading
                .temperature_c
                .map(|celsius| (Instant::now(), celsius)),
        );
        heard
            .temperatures
            .pop_front_if(|(at, _)| at.elapsed() > HISTORY);
        heard.power_w = reading.power_w;
        heard.pulse_now = order.pulse_now;
    }
    die()
}

pub fn run(mut pipe: Pipe) -> io::Result<()> {
    let task: Task = pipe.receive()?;
    let stress = task
        .stress()
        .ok_or_else(|| io::Error::other("the task is not a test"))?;
    let heard = Arc::default();
    let incoming = pipe.try_clone()?;
    let shared = Arc::clone(&heard);
    std::thread::Builder::new().spawn(move || listen(incoming, &shared))?;

    let outgoing = Mutex::new(Outgoing {
        pipe,
        last_sent: None,
        stage: Stage::Testing,
    });
    let agent = Agent {
        began: Instant::now(),
        outgoing,
        heard,
    };
    agent.observe(Fact::Ending(stress_kernels::run(stress, task.seed, &agent)));
    Ok(())
}
