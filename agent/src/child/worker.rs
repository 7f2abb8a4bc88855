//! The child that loads one device for one task.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use fleet_proto::observation::Fact;
use fleet_proto::{Observation, Reading, Task};
use stress_kernels::Supervisor;

use super::{Pipe, die};
use crate::guard;

const AGENTS_HEAD_START: Duration = Duration::from_millis(500);
const ALIVE_INTERVAL: Duration = Duration::from_millis(250);
/// Longer than any window in which a temperature has to level off.
const HISTORY: Duration = Duration::from_secs(120);

type Temperatures = Arc<Mutex<VecDeque<(Instant, i32)>>>;

struct Agent {
    began: Instant,
    /// With the time of the last message.
    pipe: Mutex<(Pipe, Option<Instant>)>,
    temperatures: Temperatures,
}

impl Agent {
    fn send(&self, fact: Option<Fact>) {
        let (pipe, last_sent) = &mut *self.pipe.lock().unwrap_or_else(PoisonError::into_inner);
        if fact.is_some() || last_sent.is_none_or(|sent| sent.elapsed() >= ALIVE_INTERVAL) {
            pipe.send(&Observation { fact, ..Observation::default() }).unwrap_or_else(|_| die());
            *last_sent = Some(Instant::now());
        }
    }
}

impl Supervisor for Agent {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn alive(&self) {
        self.send(None);
    }

    fn observe(&self, fact: Fact) {
        self.send(Some(fact));
    }

    fn temperature(&self, ago: Duration) -> Option<i32> {
        let history = self.temperatures.lock().unwrap_or_else(PoisonError::into_inner);
        // Counted from the newest reading, or readings that stop would look like a temperature that is level.
        let (newest, _) = history.back()?;
        history.iter().rev().find(|(at, _)| *newest - *at >= ago).map(|&(_, celsius)| celsius)
    }
}

pub fn run(mut pipe: Pipe) -> io::Result<()> {
    let task: Task = pipe.receive()?;
    let stress = task.stress().ok_or_else(|| io::Error::other("the task is not a test"))?;
    let (temperatures, mut incoming) = (Temperatures::default(), pipe.try_clone()?);
    let (history, gpu) = (temperatures.clone(), stress.gpu.clone());
    // The worker's own guard, for when the agent is frozen or gone. The agent's is the quicker.
    std::thread::Builder::new().spawn(move || {
        let mut patience = guard::LONGEST_BLIND;
        while let Ok(reading) = incoming
            .0
            .set_read_timeout(Some(patience + AGENTS_HEAD_START))
            .and_then(|()| incoming.receive::<Reading>())
        {
            patience = gpu.as_ref().map_or(patience, |gpu| guard::shelf_life(gpu, &reading));
            let mut history = history.lock().unwrap_or_else(PoisonError::into_inner);
            history.extend(reading.temperature_c.map(|celsius| (Instant::now(), celsius)));
            history.pop_front_if(|(at, _)| at.elapsed() > HISTORY);
        }
        die()
    })?;

    let agent = Agent { began: Instant::now(), pipe: Mutex::new((pipe, None)), temperatures };
    agent.observe(Fact::Ending(stress_kernels::run(stress, task.seed, &agent)));
    Ok(())
}
