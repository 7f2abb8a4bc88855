//! One stress test, from its first reading to its ending. The agent's own recorder decides what is
//! sent of its readings, tallies and counters.

use std::time::Duration;

use fleet_agent::recorder::{self, Recorder};
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::{Ending, Heated, Inventory, Ports, Stress, Task, Test};

use super::hardware;

const READING_INTERVAL_MS: u64 = 100;
/// How long a worker takes to report what it covers.
const SET_UP_MS: u64 = 500;
/// How long an agent goes on reading a card after its worker has ended.
const GRACE_MS: u64 = 700;
/// A card has levelled off after this part of its budget.
const HEATING_DIVISOR: u64 = 3;
/// A worker describes this many failed rounds of a test.
const DESCRIBED_ROUNDS: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    WindowOver,
    SetUp,
    Heated,
    RoundFailed,
    WorkerEnded,
    TaskEnded,
}

pub struct Load {
    pub task: Task,
    /// What is yet to happen, and when. The last entry is the next.
    agenda: Vec<(u64, Moment)>,
    recorder: Recorder,
    next_reading_ms: u64,
    /// The rounds that each test has done. It is 0 until the worker is set up.
    rounds: u64,
    failed_rounds: u64,
}

/// What a task says of its device before the load.
pub fn first_fact(stress: &Stress) -> Fact {
    Fact::Health(match stress.gpu {
        Some(_) => hardware::health_at_rest(),
        None => hardware::health_of_host(),
    })
}

fn agenda(stress: &Stress, is_bad: bool, overrun_ms: u64) -> Vec<(u64, Moment)> {
    let heated_ms = SET_UP_MS + stress.budget_ms / HEATING_DIVISOR;
    let mut worker_ms = stress.budget_ms + overrun_ms;
    let mut agenda = vec![(SET_UP_MS, Moment::SetUp)];
    if stress.heating.is_some() {
        agenda.push((heated_ms, Moment::Heated));
    }
    if is_bad && stress.purpose() == Purpose::Retest {
        // A retest ends at its first error.
        agenda.push((heated_ms, Moment::RoundFailed));
        worker_ms = heated_ms;
    } else if is_bad {
        let apart_ms = worker_ms.saturating_sub(heated_ms) / DESCRIBED_ROUNDS;
        for round in 0..DESCRIBED_ROUNDS {
            agenda.push((heated_ms + round * apart_ms, Moment::RoundFailed));
        }
    }

    let window = recorder::window_length(Duration::from_millis(stress.budget_ms));
    for at_ms in (0..=worker_ms).step_by(window.as_millis() as usize) {
        agenda.push((at_ms, Moment::WindowOver));
    }
    let grace_ms = if stress.gpu.is_some() { GRACE_MS } else { 0 };
    agenda.push((worker_ms, Moment::WorkerEnded));
    agenda.push((worker_ms + grace_ms, Moment::TaskEnded));
    agenda
}

impl Load {
    /// A load that begins at `began_ms`, and whose worker runs for `overrun_ms` past its budget.
    pub fn new(task: Task, began_ms: u64, overrun_ms: u64, is_bad: bool) -> Option<Self> {
        let mut agenda = agenda(task.stress()?, is_bad, overrun_ms);
        for (at_ms, _) in &mut agenda {
            *at_ms += began_ms;
        }
        agenda.sort_by(|left, right| right.cmp(left));
        Some(Self {
            task,
            agenda,
            recorder: Recorder::default(),
            next_reading_ms: began_ms,
            rounds: 0,
            failed_rounds: 0,
        })
    }

    /// When it next has something to say. It is `None` once it has ended.
    pub fn due_ms(&self) -> Option<u64> {
        self.agenda.last().map(|&(at_ms, _)| at_ms)
    }

    /// All that it has to say up to now.
    pub fn advance(&mut self, now_ms: u64, node: &Inventory) -> Vec<Fact> {
        let mut facts = Vec::new();
        while let Some((at_ms, moment)) = self.agenda.pop_if(|(at_ms, _)| *at_ms <= now_ms) {
            if moment != Moment::TaskEnded {
                self.read_card_until(at_ms);
            }
            match moment {
                Moment::WindowOver => {
                    self.do_a_round_of_each_test();
                    facts.extend(self.recorder.next_window());
                    facts.extend(self.changed_counters());
                }
                Moment::SetUp => {
                    self.rounds = 1;
                    facts.extend(
                        self.task
                            .stress()
                            .map(hardware::coverage)
                            .map(Fact::Coverage),
                    );
                }
                Moment::Heated => facts.push(heated()),
                Moment::RoundFailed => {
                    self.failed_rounds += 1;
                    let errors = hardware::stuck_bit(self.rounds);
                    facts.extend(self.recorder.fact(Fact::Miscompares(errors)));
                }
                Moment::WorkerEnded => {
                    self.do_a_round_of_each_test();
                    facts.extend(self.changed_counters());
                }
                Moment::TaskEnded => facts.extend(self.last_facts(node)),
            }
        }
        facts
    }

    fn is_on_a_card(&self) -> bool {
        let stress = self.task.stress();
        stress.is_some_and(|stress| stress.gpu.is_some())
    }

    fn read_card_until(&mut self, unix_ms: u64) {
        while self.is_on_a_card() && self.next_reading_ms <= unix_ms {
            self.recorder
                .reading(hardware::reading(self.next_reading_ms));
            self.next_reading_ms += READING_INTERVAL_MS;
        }
    }

    fn do_a_round_of_each_test(&mut self) {
        let Some(stress) = self.task.stress().filter(|_| self.rounds > 0) else {
            return;
        };
        self.rounds += 1;
        for plan in &stress.tests {
            let rounds = self.rounds + u64::from(plan.min_rounds);
            let mut tally = hardware::tally(plan.test(), rounds);
            if plan.test() == Test::March {
                tally.failed_rounds = self.failed_rounds;
                tally.wrong = self.failed_rounds;
            }
            self.recorder.fact(Fact::Tally(tally));
        }
    }

    fn changed_counters(&mut self) -> Option<Fact> {
        if !self.is_on_a_card() {
            return None;
        }
        self.recorder.health(match self.rounds {
            0 => hardware::health_at_rest(),
            _ => hardware::health_under_load(),
        })
    }

    fn last_facts(&mut self, node: &Inventory) -> Vec<Fact> {
        let mut facts = Vec::from_iter(self.task.stress().map(first_fact));
        facts.extend(self.recorder.flush());
        facts.push(Fact::Ports(Ports {
            ports: node.ports.clone(),
            roce_ports: Vec::new(),
        }));
        facts.push(Fact::Ending(Ending::new(Kind::Completed, "")));
        facts
    }
}

fn heated() -> Fact {
    Fact::Heated(Heated {
        temperature_c: 70,
        after_ms: 20_000,
        levelled: true,
        heater: "cublas+memory".into(),
        power_w: Some(686),
    })
}
