//! The child that loads one device for one task, called a worker.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use fleet_proto::observation::Fact;
use fleet_proto::task::Work;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Observation, Ready, Task, WorkerAnswer, WorkerOrder};
use fleet_traffic::Rendezvous;
use stress_kernels::Supervisor;

use super::{Pipe, die};
use crate::guard;

/// The worker waits this much longer for a reading than the agent does, so that an agent which is
/// alive stops the load first, and can say why.
const AGENTS_HEAD_START: Duration = Duration::from_millis(500);
/// The least time between two messages that say only that the worker is alive.
const ALIVE_INTERVAL: Duration = Duration::from_millis(250);
/// How long temperatures are kept. It is longer than any window in which one has to level off.
const HISTORY: Duration = Duration::from_secs(120);

/// Takes a task from the agent, runs its tests, and sends what they find.
pub(super) fn run(mut pipe: Pipe) -> io::Result<()> {
    let task: Task = pipe.receive()?;
    let heard = Arc::default();
    let incoming = pipe.try_clone()?;
    let heard_by_listener = Arc::clone(&heard);
    let (go_sender, go) = mpsc::channel();
    std::thread::Builder::new().spawn(move || listen(incoming, &heard_by_listener, &go_sender))?;

    let outgoing = Mutex::new(Outgoing {
        pipe,
        last_sent: None,
        stage: Stage::Testing,
    });
    let agent = Agent {
        began: Instant::now(),
        outgoing,
        heard,
        go: Mutex::new(go),
    };
    let ending = match &task.work {
        Some(Work::Stress(stress)) => stress_kernels::run(stress, task.seed, &agent),
        Some(Work::Traffic(_)) => fleet_traffic::run(&task, &agent),
        _ => return Err(io::Error::other("the task is not a test")),
    };
    agent.observe(Fact::Ending(ending));
    Ok(())
}

/// Takes in the agent's orders. This is also the worker's own guard: if the agent is frozen or
/// gone, no one watches the temperature, so the worker dies.
fn listen(mut pipe: Pipe, heard: &Mutex<Heard>, go: &mpsc::Sender<Vec<String>>) -> ! {
    let mut patience = guard::LONGEST_BLIND;
    while let Ok(order) = pipe.receive_within::<WorkerOrder>(patience + AGENTS_HEAD_START) {
        patience = Duration::from_millis(order.patience_ms);
        lock(heard).update(&order);
        if !order.addresses.is_empty() {
            go.send(order.addresses).ok();
        }
    }
    die()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the agent has said so far.
#[derive(Default)]
struct Heard {
    /// The oldest first.
    temperatures: VecDeque<Temperature>,
    power_w: Option<u32>,
    pulse_now: bool,
}

struct Temperature {
    at: Instant,
    celsius: i32,
}

impl Heard {
    fn update(&mut self, order: &WorkerOrder) {
        let reading = order.reading.unwrap_or_default();
        if let Some(celsius) = reading.temperature_c {
            let at = Instant::now();
            self.temperatures.push_back(Temperature { at, celsius });
        }
        self.temperatures
            .pop_front_if(|oldest| oldest.at.elapsed() > HISTORY);
        self.power_w = reading.power_w;
        self.pulse_now = order.pulse_now;
    }
}

struct Outgoing {
    pipe: Pipe,
    last_sent: Option<Instant>,
    stage: Stage,
}

impl Outgoing {
    /// Sends the present stage, with a fact or as a mere sign of life.
    fn send(&mut self, fact: Option<Fact>) {
        let observation = fact.map(|fact| Observation {
            fact: Some(fact),
            ..Observation::default()
        });
        let answer = WorkerAnswer {
            observation,
            stage: self.stage.into(),
        };
        if self.pipe.send(&answer).is_err() {
            die();
        }
        self.last_sent = Some(Instant::now());
    }
}

/// The agent, as the tests see it.
struct Agent {
    began: Instant,
    outgoing: Mutex<Outgoing>,
    heard: Arc<Mutex<Heard>>,
    /// Brings the addresses of the step's members, once all are ready.
    go: Mutex<mpsc::Receiver<Vec<String>>>,
}

impl Rendezvous for Agent {
    fn meet(&self, address: String) -> Vec<String> {
        self.observe(Fact::Ready(Ready { address }));
        lock(&self.go).recv().unwrap_or_else(|_| die())
    }
}

impl Supervisor for Agent {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn alive(&self) {
        let mut outgoing = lock(&self.outgoing);
        let is_due = outgoing
            .last_sent
            .is_none_or(|sent| sent.elapsed() >= ALIVE_INTERVAL);
        if is_due {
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
        // It counts back from the newest reading and not from now. Otherwise readings that have
        // stopped would look like a temperature that is level.
        let newest = history.back()?;
        let then = history.iter().rfind(|older| newest.at - older.at >= ago)?;
        Some(then.celsius)
    }
}
