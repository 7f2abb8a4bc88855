//! All that the agent of a node says, and when, with no cards behind it. It has no I/O and no clock.
//!
//! `tests` holds it to what a real agent sends.

pub mod hardware;
mod load;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use fleet_agent::recorder::{Recorder, WATCH_WINDOW};
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Boot, Ending, Holders, Inventory, Observation, Ready, Task};

use self::load::Load;

/// How long a worker takes to start CUDA and to finish its last round.
const USUAL_OVERRUN_MS: u64 = 1000;
/// How often the watch looks at who holds each card.
const WATCH_INTERVAL_MS: u64 = 5000;
/// Tasks that are started together are up to this far apart when their first readings come.
const JITTER_MS: u64 = 100;

pub struct ModelAgent {
    pub inventory: Inventory,
    /// The id of a card with a stuck bit.
    pub bad_card: Option<String>,
    /// How long the workers that start from now on run past their budgets.
    pub overrun_ms: u64,
    /// What it has observed, for its caller to take.
    pub observed: Vec<Observation>,
    /// The ids of all the tasks that it has been sent.
    seen: HashSet<String>,
    /// The tests of links that wait for the order to go, by their ids.
    waiting: HashMap<String, Task>,
    /// The members that watch the far ends of links, by their steps.
    far_ends: HashMap<String, Task>,
    loads: Vec<Load>,
    /// For each card, the task whose worker the watch last saw on it.
    holders: Vec<Option<String>>,
    next_look_ms: u64,
    next_window_ms: u64,
}

fn completed() -> Fact {
    Fact::Ending(Ending::new(Kind::Completed, ""))
}

fn of_task(task: &Task, fact: Fact, unix_ms: u64) -> Observation {
    Observation {
        task: task.id.clone(),
        device: task.device().into(),
        unix_ms,
        fact: Some(fact),
    }
}

impl ModelAgent {
    pub fn new(inventory: Inventory, now_ms: u64) -> Self {
        let mut agent = Self {
            bad_card: None,
            overrun_ms: USUAL_OVERRUN_MS,
            observed: Vec::new(),
            seen: HashSet::new(),
            waiting: HashMap::new(),
            far_ends: HashMap::new(),
            loads: Vec::new(),
            holders: vec![None; inventory.gpus.len()],
            next_look_ms: now_ms + WATCH_INTERVAL_MS,
            // The agents of a fleet have started at all times, so their windows are out of step.
            next_window_ms: now_ms + fastrand::u64(..WATCH_WINDOW.as_millis() as u64),
            inventory,
        };
        let boot = Boot {
            id: agent.inventory.boot_id.clone(),
            unix_ms: now_ms,
        };
        agent.watched(None, Fact::Boot(boot), now_ms);
        for card in 0..agent.holders.len() {
            agent.watched(Some(card), Fact::Holders(Holders::default()), now_ms);
        }
        agent
    }

    /// The ids of its tasks that have not ended.
    pub fn running_tasks(&self) -> Vec<String> {
        let members = self.waiting.values().chain(self.far_ends.values());
        let tasks = self.loads.iter().map(|load| &load.task).chain(members);
        tasks.map(|task| task.id.clone()).collect()
    }

    pub fn obey(&mut self, order: Order, now_ms: u64) {
        match order {
            Order::Start(task) if self.seen.insert(task.id.clone()) => self.start(task, now_ms),
            Order::Go(go) => {
                if let Some(task) = self.waiting.remove(&go.task) {
                    self.begin_load(task, now_ms);
                }
            }
            _ => {}
        }
    }

    fn start(&mut self, task: Task, now_ms: u64) {
        let mut say = |fact| self.observed.push(of_task(&task, fact, now_ms));
        if task.is_survey() {
            say(Fact::Inventory(self.inventory.clone()));
            return say(completed());
        }
        if let Some(stress) = task.stress() {
            say(load::first_fact(stress));
        }
        let Some(step) = task.step() else {
            return self.begin_load(task, now_ms);
        };
        say(Fact::Ready(Ready::default()));
        if task.watches_far_end() {
            self.far_ends.insert(step.into(), task);
        } else {
            self.waiting.insert(task.id.clone(), task);
        }
    }

    fn begin_load(&mut self, task: Task, now_ms: u64) {
        let delay_ms = task.stress().map_or(0, |stress| stress.start_after_ms);
        let began_ms = now_ms + delay_ms + fastrand::u64(..JITTER_MS);
        let is_bad = task.member.is_none() && self.bad_card.as_deref() == Some(task.device());
        self.loads
            .extend(Load::new(task, began_ms, self.overrun_ms, is_bad));
    }

    /// When it next has to be advanced.
    pub fn due_ms(&self) -> u64 {
        let of_loads = self.loads.iter().filter_map(Load::due_ms);
        of_loads.fold(self.next_look_ms, u64::min)
    }

    /// Observes all that is due by now.
    pub fn advance(&mut self, now_ms: u64) {
        for load in &mut self.loads {
            for fact in load.advance(now_ms, &self.inventory) {
                self.observed.push(of_task(&load.task, fact, now_ms));
            }
        }
        for ended in self.loads.extract_if(.., |load| load.due_ms().is_none()) {
            // The two members of a link are on one node, so the far end needs no order to finish.
            let step = ended.task.step();
            if let Some(far_end) = step.and_then(|step| self.far_ends.remove(step)) {
                self.observed.push(of_task(&far_end, completed(), now_ms));
            }
        }
        if now_ms >= self.next_look_ms {
            self.next_look_ms = now_ms + WATCH_INTERVAL_MS;
            self.look_at_holders(now_ms);
        }
        if now_ms >= self.next_window_ms {
            self.next_window_ms += WATCH_WINDOW.as_millis() as u64;
            self.close_windows_of_watch(now_ms);
        }
    }

    fn look_at_holders(&mut self, now_ms: u64) {
        for card in 0..self.holders.len() {
            let is_on_the_card = |task: &&Task| {
                let mut gpus = task.stress().into_iter().flat_map(|stress| stress.gpus());
                gpus.any(|gpu| gpu.index as usize == card)
            };
            let mut tasks = self.loads.iter().map(|load| &load.task);
            let holder = tasks.find(is_on_the_card).map(|task| &task.id);
            if holder == self.holders[card].as_ref() {
                continue;
            }
            let worker = holder.map(|_| (fastrand::u32(..1 << 22), "fleetctl".into()));
            self.holders[card] = holder.cloned();
            let processes = worker.into_iter().collect();
            self.watched(Some(card), Fact::Holders(Holders { processes }), now_ms);
        }
    }

    fn close_windows_of_watch(&mut self, now_ms: u64) {
        let began_ms = now_ms - WATCH_WINDOW.as_millis() as u64;
        for card in 0..self.holders.len() {
            let mut recorder = Recorder::default();
            for unix_ms in (began_ms..now_ms).step_by(WATCH_INTERVAL_MS as usize) {
                recorder.reading(hardware::reading(unix_ms));
            }
            for fact in recorder.flush() {
                self.watched(Some(card), fact, now_ms);
            }
        }
    }

    /// Observes something outside any task.
    fn watched(&mut self, card: Option<usize>, fact: Fact, unix_ms: u64) {
        let device = card.map(|card| self.inventory.gpu_id(card as u32));
        self.observed.push(Observation {
            task: String::new(),
            device: device.unwrap_or_default(),
            unix_ms,
            fact: Some(fact),
        });
    }
}
