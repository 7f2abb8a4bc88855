//! Decides which test runs next, and when a device is done.
//!
//! A card is heated first. Then the tests take turns while it is hot, and the pulses come last.

use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Ending, Heated, Heating, Miscompares, Skipped, Stress, Tally, TestPlan, ending};

use crate::Supervisor;
use crate::catalogue::{self, Turn};
use crate::pattern::derive;
use crate::round::{Rig, Round, RoundId, tool_failure};

/// This many failed rounds of a test are described. Later ones are only counted.
const DESCRIBED_ROUNDS: u64 = 8;
/// A temperature that has risen by no more than this within a window is level.
const LEVEL_WITHIN_C: i32 = 1;
/// Past its time limit, heating goes on only while the temperature still rises within this long.
const STEEP_WINDOW: Duration = Duration::from_secs(5);
/// A card that takes less than this for each degree is heating fast, and is watched past its
/// budget.
const FAST_SECONDS_PER_DEGREE: u64 = 5;
/// A test that runs last gets the budget divided by this.
const LAST_TURN_DIVISOR: u32 = 10;
/// How often a card asks whether the node's other cards are ready to pulse.
const WAITING_INTERVAL: Duration = Duration::from_millis(20);

/// One test of the task, with what it has done so far.
struct Slot {
    plan: TestPlan,
    turn: Turn,
    tally: Tally,
    spent: Duration,
}

impl Slot {
    fn new(plan: &TestPlan) -> Self {
        Self {
            plan: *plan,
            turn: catalogue::turn(plan.test()),
            tally: Tally {
                test: plan.test,
                ..Tally::default()
            },
            spent: Duration::ZERO,
        }
    }

    fn has_done_its_minimum(&self) -> bool {
        self.tally.rounds >= u64::from(self.plan.min_rounds)
    }

    /// For a test that runs last, how many rounds it gets and how long each takes.
    fn last_turn(&self, budget: Duration) -> Option<(u32, Duration)> {
        let Turn::Last { round_time } = self.turn else {
            return None;
        };
        let rounds_that_fit = (budget / LAST_TURN_DIVISOR).div_duration_f64(round_time) as u32;
        Some((rounds_that_fit.max(self.plan.min_rounds), round_time))
    }
}

/// The power that a card drew after one round of heating.
struct PowerSample {
    /// The name of that round's load.
    heater: String,
    watts: u32,
}

struct Schedule<'a, R> {
    rig: &'a mut R,
    supervisor: &'a dyn Supervisor,
    seed: u64,
    slots: Vec<Slot>,
    /// When the set-up ended, counted from the start of the task.
    load_began: Duration,
    /// Whether the first error ends the task. A retest has its answer then.
    ends_at_error: bool,
}

/// Runs the task's tests on a device that has been set up.
pub(crate) fn run(
    rig: &mut impl Rig,
    stress: &Stress,
    seed: u64,
    supervisor: &dyn Supervisor,
) -> Result<(), Ending> {
    supervisor.observe(Fact::Coverage(rig.coverage()));
    let mut schedule = Schedule {
        rig,
        supervisor,
        seed,
        slots: stress.tests.iter().map(Slot::new).collect(),
        load_began: supervisor.elapsed(),
        ends_at_error: stress.purpose() == Purpose::Retest,
    };
    schedule.drop_skipped()?;

    let mut budget = Duration::from_millis(stress.budget_ms);
    // The test of a link is brief, so the start of CUDA is not taken out of it.
    if stress.peer.is_some() {
        budget += schedule.load_began;
    }
    let mut budget_for_turns = budget;
    for (rounds, round_time) in schedule
        .slots
        .iter()
        .filter_map(|slot| slot.last_turn(budget))
    {
        budget_for_turns = budget_for_turns.saturating_sub(round_time.saturating_mul(rounds));
    }

    let heating = stress.heating.unwrap_or_default();
    schedule.heat(heating)?;
    schedule.take_turns(budget_for_turns, Duration::from_millis(heating.window_ms))?;
    schedule.run_last_turns(budget)
}

/// The mean power of the rounds that used this heater.
fn mean_power_w(samples: &[PowerSample], heater: &str) -> Option<u32> {
    let mut total_w = 0;
    let mut rounds = 0;
    for sample in samples.iter().filter(|sample| sample.heater == heater) {
        total_w += u64::from(sample.watts);
        rounds += 1;
    }
    total_w.checked_div(rounds).map(|mean| mean as u32)
}

impl<R: Rig> Schedule<'_, R> {
    /// Runs the heater alone, until the temperature is level or the time for heating is up.
    fn heat(&mut self, heating: Heating) -> Result<(), Ending> {
        let window = Duration::from_millis(heating.window_ms);
        let mut power_samples = Vec::new();
        while !self.has_its_answer()
            && let Some(index) = self.slots.iter().position(|slot| slot.turn == Turn::Heater)
        {
            self.round(index)?;
            let heater = self.rig.heater().to_owned();
            if let Some(watts) = self.supervisor.power_w() {
                power_samples.push(PowerSample {
                    heater: heater.clone(),
                    watts,
                });
            }
            let Some(temperature_c) = self.supervisor.temperature(Duration::ZERO) else {
                break;
            };
            let levelled = !self.is_rising(window, LEVEL_WITHIN_C);
            let after_ms = self.supervisor.elapsed().as_millis() as u64;
            let is_out_of_time = after_ms >= heating.limit_ms
                && !self.is_rising(window.min(STEEP_WINDOW), LEVEL_WITHIN_C);
            let is_hot_enough = heating
                .until_c
                .is_some_and(|wanted| temperature_c >= wanted);
            if levelled || is_out_of_time || is_hot_enough {
                self.supervisor.observe(Fact::Heated(Heated {
                    temperature_c,
                    after_ms,
                    levelled,
                    power_w: mean_power_w(&power_samples, &heater),
                    heater,
                }));
                break;
            }
        }
        // From here on the heater shares the time with the tests.
        for slot in &mut self.slots {
            slot.spent = Duration::ZERO;
        }
        Ok(())
    }

    /// Runs the tests and the heater in turn until the budget is spent, the card has stopped
    /// heating fast, and each test has done its minimum of rounds.
    fn take_turns(&mut self, budget: Duration, window: Duration) -> Result<(), Ending> {
        let fast_rise_c = (window.as_secs() / FAST_SECONDS_PER_DEGREE).max(1) as i32;
        while !self.has_its_answer() {
            let has_time =
                self.supervisor.elapsed() < budget || self.is_rising(window, fast_rise_c);
            let Some(index) = self.next_turn(has_time) else {
                break;
            };
            self.round(index)?;
        }
        Ok(())
    }

    /// The slot that is furthest behind its share of the time. Of two equals it is the earlier.
    fn next_turn(&self, has_time: bool) -> Option<usize> {
        let mut all_shares = 0;
        for slot in &self.slots {
            if let Turn::Share(share) = slot.turn {
                all_shares += share;
            }
        }
        let mut due = Vec::new();
        for (index, slot) in self.slots.iter().enumerate() {
            let share = match slot.turn {
                // As much as all the tests together keeps the card hot through the light ones.
                Turn::Heater => all_shares,
                Turn::Share(share) => share,
                Turn::Last { .. } => continue,
            };
            if has_time || !slot.has_done_its_minimum() {
                due.push((slot.spent / share.max(1), index));
            }
        }
        let (_, index) = due.into_iter().min()?;
        Some(index)
    }

    /// Runs the tests that come last, once every card of the node has done its other tests.
    fn run_last_turns(&mut self, budget: Duration) -> Result<(), Ending> {
        let mut rounds_due = Vec::new();
        for slot in &self.slots {
            if let Some((rounds, _)) = slot.last_turn(budget) {
                rounds_due.push((slot.plan.test, rounds));
            }
        }
        if rounds_due.is_empty() || self.has_its_answer() {
            return Ok(());
        }
        self.supervisor.enter(Stage::ReadyToPulse);
        while !self.supervisor.may_pulse() {
            std::thread::sleep(WAITING_INTERVAL);
            self.supervisor.alive();
        }
        for (test, rounds) in rounds_due {
            for _ in 0..rounds {
                // A slot moves when an earlier one is skipped, so it is looked up each time.
                let index = self.slots.iter().position(|slot| slot.plan.test == test);
                match index {
                    Some(index) if !self.has_its_answer() => self.round(index)?,
                    _ => break,
                }
            }
        }
        Ok(())
    }

    /// Gives up the tests that the node's software cannot run. If that leaves none, the task fails,
    /// because nothing could pass the device.
    fn drop_skipped(&mut self) -> Result<(), Ending> {
        let mut last_complaint = None;
        self.slots.retain(|slot| {
            let test = slot.plan.test();
            let Some(reason) = self.rig.why_skipped(test) else {
                return true;
            };
            self.supervisor.observe(Fact::Skipped(Skipped {
                test: slot.plan.test,
                reason: reason.into(),
            }));
            last_complaint = Some(format!("the {test} test cannot run: {reason}"));
            false
        });
        if self.slots.is_empty()
            && let Some(complaint) = last_complaint
        {
            let failure = Ending::new(ending::Kind::Setup, complaint);
            return Err(failure.with_remedy("Mend that, or choose other tests."));
        }
        Ok(())
    }

    /// Whether this is a retest that has found an error.
    fn has_its_answer(&self) -> bool {
        self.ends_at_error && self.slots.iter().any(|slot| slot.tally.wrong > 0)
    }

    /// Whether the temperature rose by more than that within the last `window`.
    ///
    /// A card counts as rising until it has been under load for a whole window.
    fn is_rising(&self, window: Duration, by_more_than_c: i32) -> bool {
        let Some(now_c) = self.supervisor.temperature(Duration::ZERO) else {
            return false;
        };
        if self.supervisor.elapsed() < self.load_began + window {
            return true;
        }
        let before_c = self.supervisor.temperature(window);
        before_c.is_none_or(|before_c| now_c > before_c + by_more_than_c)
    }

    /// Runs the next round of one slot's test, and reports what it found.
    fn round(&mut self, index: usize) -> Result<(), Ending> {
        let slot = &mut self.slots[index];
        let test = slot.plan.test();
        let number = slot.plan.first_round.wrapping_add(slot.tally.rounds);
        let seed = derive(derive(self.seed, test as u64), number);

        let began = self.supervisor.elapsed();
        let Round { mut tally, samples } = self.rig.round(test, RoundId { seed, number })?;
        slot.spent += self.supervisor.elapsed().saturating_sub(began);

        let has_failed = tally.wrong > 0;
        if !has_failed && self.rig.why_skipped(test).is_some() {
            return self.drop_skipped();
        }
        let is_proven = tally.planted > 0 && tally.planted_caught >= tally.planted;
        if !has_failed && !is_proven {
            return Err(tool_failure(format!(
                "the {test} test missed the error that was planted to prove it"
            )));
        }

        tally.rounds = 1;
        tally.failed_rounds = u64::from(has_failed);
        slot.tally.add(&tally);
        if has_failed && slot.tally.failed_rounds <= DESCRIBED_ROUNDS {
            self.supervisor.observe(Fact::Miscompares(Miscompares {
                test: test.into(),
                round: number,
                temperature_c: self.supervisor.temperature(Duration::ZERO),
                total: tally.wrong,
                samples,
            }));
        }
        self.supervisor.observe(Fact::Tally(slot.tally));
        // A round of one test may have given up another: the heater borrows cuBLAS.
        self.drop_skipped()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use fleet_proto::{Coverage, Test};

    use super::*;

    /// A device whose rounds take a second each, and whose temperature is a function of the seconds
    /// gone.
    struct FakeDevice {
        temperature: fn(i32) -> i32,
        wrong_in_round: Option<u64>,
        blind: bool,
        rounds: Mutex<Vec<(Test, u64)>>,
        facts: Mutex<Vec<Fact>>,
    }

    impl Supervisor for FakeDevice {
        fn elapsed(&self) -> Duration {
            Duration::from_secs(self.rounds.lock().unwrap().len() as u64)
        }
        fn alive(&self) {}
        fn observe(&self, fact: Fact) {
            self.facts.lock().unwrap().push(fact);
        }
        fn temperature(&self, ago: Duration) -> Option<i32> {
            self.elapsed()
                .checked_sub(ago)
                .map(|then| (self.temperature)(then.as_secs() as i32))
        }
    }

    impl Rig for &FakeDevice {
        fn coverage(&self) -> Coverage {
            Coverage::default()
        }
        fn round(&mut self, test: Test, id: RoundId) -> Result<Round, Ending> {
            self.rounds.lock().unwrap().push((test, id.seed));
            let mut round = Round::default();
            round.planted(!self.blind);
            round.tally.wrong =
                u64::from(test == Test::March && self.wrong_in_round == Some(id.number));
            Ok(round)
        }
    }

    impl FakeDevice {
        fn new(temperature: fn(i32) -> i32) -> Self {
            Self {
                temperature,
                wrong_in_round: None,
                blind: false,
                rounds: Mutex::default(),
                facts: Mutex::default(),
            }
        }

        fn run(&self, stress: &Stress) -> Result<Vec<(Test, u64)>, Ending> {
            run(&mut &*self, stress, 7, self).map(|()| self.rounds.lock().unwrap().clone())
        }
    }

    fn stress(budget_s: u64, tests: &[(Test, u32)]) -> Stress {
        Stress {
            tests: tests
                .iter()
                .map(|&(test, min_rounds)| TestPlan {
                    test: test.into(),
                    min_rounds,
                    first_round: 0,
                })
                .collect(),
            budget_ms: budget_s * 1000,
            heating: Some(Heating {
                window_ms: 2000,
                limit_ms: budget_s * 500,
                until_c: None,
            }),
            ..Stress::default()
        }
    }

    fn count(rounds: &[(Test, u64)], test: Test) -> usize {
        rounds.iter().filter(|&&(ran, _)| ran == test).count()
    }

    #[test]
    fn every_test_gets_its_rounds_whatever_the_budget() {
        let rounds = FakeDevice::new(|_| 60)
            .run(&stress(
                0,
                &[(Test::Heat, 1), (Test::March, 6), (Test::Vote, 1)],
            ))
            .unwrap();
        assert_eq!(
            (count(&rounds, Test::March), count(&rounds, Test::Vote)),
            (6, 1)
        );
    }

    #[test]
    fn testing_starts_once_the_temperature_is_level() {
        let device = FakeDevice::new(|second| (40 + 3 * second).min(70));
        let rounds = device
            .run(&stress(60, &[(Test::Heat, 1), (Test::March, 1)]))
            .unwrap();
        assert_eq!((count(&rounds[..12], Test::March), rounds.len()), (0, 60));
        let heated = Fact::Heated(Heated {
            temperature_c: 70,
            after_ms: 12_000,
            levelled: true,
            ..Heated::default()
        });
        assert!(device.facts.lock().unwrap().contains(&heated));
    }

    #[test]
    fn the_heater_has_half_the_time_and_the_pulses_come_last() {
        let tests =
            [Test::Heat, Test::Pulse, Test::March, Test::Vote, Test::Int].map(|test| (test, 1));
        let rounds = FakeDevice::new(|_| 60).run(&stress(700, &tests)).unwrap();
        let (steady, pulses) = rounds.split_at(630);
        assert!(
            (310..=320).contains(&count(steady, Test::Heat)) && count(steady, Test::Pulse) == 0
        );
        assert_eq!((pulses.len(), count(pulses, Test::Pulse)), (10, 10));
    }

    #[test]
    fn the_march_has_three_times_the_time_of_another_test() {
        let tests = [Test::March, Test::Vote, Test::Int].map(|test| (test, 1));
        let rounds = FakeDevice::new(|_| 60).run(&stress(100, &tests)).unwrap();
        assert_eq!(count(&rounds, Test::March), 60);
        assert_eq!(count(&rounds, Test::Vote), 20);
    }

    #[test]
    fn a_card_that_is_still_heating_is_watched_past_its_budget() {
        let rounds = FakeDevice::new(|second| (40 + 2 * second).min(80))
            .run(&stress(3, &[(Test::March, 1)]))
            .unwrap();
        assert_eq!(rounds.len(), 22);
    }

    #[test]
    fn a_heavy_heat_sink_that_creeps_upward_is_neither_level_nor_let_go() {
        let device = FakeDevice::new(|second| (50 + second / 3).min(85));
        let mut stress = stress(60, &[(Test::Heat, 1), (Test::March, 1)]);
        stress.heating = Some(Heating {
            window_ms: 15_000,
            limit_ms: 30_000,
            until_c: None,
        });
        assert!(device.run(&stress).unwrap().len() > 105);
        assert!(
            device
                .facts
                .lock()
                .unwrap()
                .iter()
                .any(|fact| matches!(fact, Fact::Heated(heated) if !heated.levelled))
        );
    }

    #[test]
    fn a_retest_replays_the_failed_seed_and_ends_at_its_answer() {
        let faulty = || FakeDevice {
            wrong_in_round: Some(4),
            ..FakeDevice::new(|_| 60)
        };
        let mut stress = stress(9, &[(Test::March, 1)]);
        let first = faulty().run(&stress).unwrap();
        stress.set_purpose(Purpose::Retest);
        stress.tests[0].first_round = 4;
        assert_eq!(
            (first.len(), faulty().run(&stress).unwrap()),
            (9, vec![first[4]])
        );
    }

    #[test]
    fn a_missed_planted_error_is_our_failure() {
        let ending = FakeDevice {
            blind: true,
            ..FakeDevice::new(|_| 60)
        }
        .run(&stress(9, &[(Test::Vote, 1)]))
        .unwrap_err();
        assert_eq!(ending.kind(), ending::Kind::ToolFailed);
    }
}
