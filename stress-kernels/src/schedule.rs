//! Which test runs next, and when a device is done: heat first, then every test in turn while hot, and last
//! the pulses.

use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{
    Ending, Heated, Heating, Miscompares, Skipped, Stress, Tally, Test, TestPlan, ending,
};

use crate::Supervisor;
use crate::gpu::PULSE_ROUND_TIME;
use crate::pattern::derive;
use crate::round::{Rig, Round, unproven};

/// Later failed rounds of a test are counted, and not described.
const DESCRIBED_ROUNDS: u64 = 8;
/// Past its time limit, heating goes on only while the temperature still rises within this long.
const STEEP_WINDOW: Duration = Duration::from_secs(5);
/// A card that takes less than this for each degree is heating fast, and is watched past its budget.
const FAST_SECONDS_A_DEGREE: u64 = 5;
/// Pulses get this part of the budget.
const BUDGET_SHARE_FOR_PULSES: u32 = 10;
const WAITING_INTERVAL: Duration = Duration::from_millis(20);

struct Slot {
    plan: TestPlan,
    tally: Tally,
    spent: Duration,
}

struct Schedule<'a, R> {
    rig: &'a mut R,
    supervisor: &'a dyn Supervisor,
    seed: u64,
    slots: Vec<Slot>,
    load_began: Duration,
    /// A retest has its answer at the first error.
    ends_at_error: bool,
}

pub fn run(
    rig: &mut impl Rig,
    stress: &Stress,
    seed: u64,
    supervisor: &dyn Supervisor,
) -> Result<(), Ending> {
    supervisor.observe(Fact::Coverage(rig.coverage()));
    let slot = |plan: &TestPlan| Slot {
        plan: *plan,
        tally: Tally {
            test: plan.test,
            ..Tally::default()
        },
        spent: Duration::ZERO,
    };
    let mut schedule = Schedule {
        rig,
        supervisor,
        seed,
        slots: stress.tests.iter().map(slot).collect(),
        load_began: supervisor.elapsed(),
        ends_at_error: stress.purpose() == Purpose::Retest,
    };
    schedule.drop_skipped()?;
    let heating = stress.heating.unwrap_or_default();
    let mut budget = Duration::from_millis(stress.budget_ms);
    // The test of a link is brief, so the start of CUDA is not taken out of it.
    if stress.peer.is_some() {
        budget += schedule.load_began;
    }
    let pulse_rounds = schedule.slot_of(Test::Pulse).map_or(0, |index| {
        let in_budget =
            (budget / BUDGET_SHARE_FOR_PULSES).div_duration_f64(PULSE_ROUND_TIME) as u32;
        in_budget.max(schedule.slots[index].plan.min_rounds)
    });
    schedule.heat(heating)?;
    let budget = budget.saturating_sub(PULSE_ROUND_TIME.saturating_mul(pulse_rounds));
    schedule.test(budget, Duration::from_millis(heating.window_ms))?;
    schedule.pulse(pulse_rounds)
}

/// Of the time. The march finds the most.
fn share(test: Test) -> u32 {
    if test == Test::March { 3 } else { 1 }
}

fn mean(values: impl Iterator<Item = u32> + Clone) -> Option<u32> {
    let sum: u64 = values.clone().map(u64::from).sum();
    sum.checked_div(values.count() as u64)
        .map(|mean| mean as u32)
}

impl<R: Rig> Schedule<'_, R> {
    fn slot_of(&self, test: Test) -> Option<usize> {
        self.slots.iter().position(|slot| slot.plan.test() == test)
    }

    fn heat(&mut self, heating: Heating) -> Result<(), Ending> {
        let window = Duration::from_millis(heating.window_ms);
        // After each round: which heater it was, and what the card drew.
        let mut draws = Vec::new();
        while let Some(index) = self.slot_of(Test::Heat).filter(|_| !self.answered()) {
            self.round(index)?;
            let heater = self.rig.heater().to_owned();
            draws.extend(
                self.supervisor
                    .power_w()
                    .map(|watts| (heater.clone(), watts)),
            );
            let Some(temperature_c) = self.supervisor.temperature(Duration::ZERO) else {
                break;
            };
            let levelled = !self.rising(window, 1);
            let after = self.supervisor.elapsed();
            let out_of_time = after.as_millis() >= heating.limit_ms.into()
                && !self.rising(window.min(STEEP_WINDOW), 1);
            if levelled
                || out_of_time
                || heating.until_c.is_some_and(|until| temperature_c >= until)
            {
                let power_w = mean(
                    draws
                        .iter()
                        .filter(|(name, _)| *name == heater)
                        .map(|(_, watts)| *watts),
                );
                let after_ms = after.as_millis() as u64;
                self.supervisor.observe(Fact::Heated(Heated {
                    temperature_c,
                    after_ms,
                    levelled,
                    heater,
                    power_w,
                }));
                break;
            }
        }
        // From here on the heater shares the time with the tests.
        self.slots
            .iter_mut()
            .for_each(|slot| slot.spent = Duration::ZERO);
        Ok(())
    }

    fn test(&mut self, budget: Duration, window: Duration) -> Result<(), Ending> {
        while !self.answered() {
            let go_on = self.supervisor.elapsed() < budget
                || self.rising(
                    window,
                    (window.as_secs() / FAST_SECONDS_A_DEGREE).max(1) as i32,
                );
            let steady = || {
                self.slots
                    .iter()
                    .enumerate()
                    .filter(|(_, slot)| slot.plan.test() != Test::Pulse)
            };
            // The heater gets as long as all the tests together, which keeps the card hot through the light ones.
            let others = steady()
                .map(|(_, slot)| slot.plan.test())
                .filter(|&test| test != Test::Heat);
            let heaters_share = others.map(share).sum::<u32>().max(1);
            let lead = |slot: &Slot| match slot.plan.test() {
                Test::Heat => slot.spent / heaters_share,
                test => slot.spent / share(test),
            };
            let due = steady()
                .filter(|(_, slot)| go_on || slot.tally.rounds < slot.plan.min_rounds.into());
            let Some((next, _)) = due.min_by_key(|(_, slot)| lead(slot)) else {
                break;
            };
            self.round(next)?;
        }
        Ok(())
    }

    /// Waits until every card of the node has done its other tests, so that all pulse at once.
    fn pulse(&mut self, rounds: u32) -> Result<(), Ending> {
        let Some(index) = self.slot_of(Test::Pulse).filter(|_| !self.answered()) else {
            return Ok(());
        };
        self.supervisor.enter(Stage::ReadyToPulse);
        while !self.supervisor.may_pulse() {
            std::thread::sleep(WAITING_INTERVAL);
            self.supervisor.alive();
        }
        for _ in 0..rounds {
            if !self.answered() {
                self.round(index)?;
            }
        }
        Ok(())
    }

    /// Gives up the tests that the node's software cannot run. With none left, nothing could pass the device.
    fn drop_skipped(&mut self) -> Result<(), Ending> {
        let mut last_reason = None;
        self.slots.retain(|slot| {
            let Some(reason) = self.rig.why_skipped(slot.plan.test()) else {
                return true;
            };
            self.supervisor.observe(Fact::Skipped(Skipped {
                test: slot.plan.test,
                reason: reason.into(),
            }));
            last_reason = Some(format!(
                "the {} test cannot run: {reason}",
                slot.plan.test()
            ));
            false
        });
        match last_reason.filter(|_| self.slots.is_empty()) {
            Some(reason) => Err(Ending::new(ending::Kind::Setup, reason)
                .with_remedy("Mend that, or choose other tests.")),
            None => Ok(()),
        }
    }

    fn answered(&self) -> bool {
        self.ends_at_error && self.slots.iter().any(|slot| slot.tally.wrong > 0)
    }

    /// A card counts as rising until it has been under load for a whole window.
    fn rising(&self, window: Duration, by_more_than_c: i32) -> bool {
        let Some(now) = self.supervisor.temperature(Duration::ZERO) else {
            return false;
        };
        self.supervisor.elapsed() < self.load_began + window
            || self
                .supervisor
                .temperature(window)
                .is_none_or(|before| now > before + by_more_than_c)
    }

    fn round(&mut self, index: usize) -> Result<(), Ending> {
        let slot = &mut self.slots[index];
        let test = slot.plan.test();
        let number = slot.plan.first_round.wrapping_add(slot.tally.rounds);
        let began = self.supervisor.elapsed();
        let Round { mut tally, samples } =
            self.rig
                .round(test, derive(derive(self.seed, test as u64), number), number)?;
        slot.spent += self.supervisor.elapsed().saturating_sub(began);

        if tally.wrong == 0 && self.rig.why_skipped(test).is_some() {
            return self.drop_skipped();
        }
        if tally.wrong == 0 && (tally.planted == 0 || tally.planted_caught < tally.planted) {
            return Err(unproven(format!(
                "the {test} test missed the error that was planted to prove it"
            )));
        }
        tally.rounds = 1;
        tally.failed_rounds = u64::from(tally.wrong > 0);
        slot.tally.add(&tally);
        if tally.wrong > 0 && slot.tally.failed_rounds <= DESCRIBED_ROUNDS {
            let temperature_c = self.supervisor.temperature(Duration::ZERO);
            let found = Miscompares {
                test: test.into(),
                round: number,
                temperature_c,
                total: tally.wrong,
                samples,
            };
            self.supervisor.observe(Fact::Miscompares(found));
        }
        self.supervisor.observe(Fact::Tally(slot.tally));
        // The heater may have given cuBLAS up, too.
        self.drop_skipped()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use fleet_proto::Coverage;

    use super::*;

    /// A device whose rounds take a second each, and whose temperature is a function of the seconds gone.
    struct Bench {
        temperature: fn(i32) -> i32,
        wrong_in_round: Option<u64>,
        blind: bool,
        rounds: Mutex<Vec<(Test, u64)>>,
        facts: Mutex<Vec<Fact>>,
    }

    impl Supervisor for Bench {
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

    impl Rig for &Bench {
        fn coverage(&self) -> Coverage {
            Coverage::default()
        }
        fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending> {
            self.rounds.lock().unwrap().push((test, seed));
            let mut round = Round::default();
            round.planted(!self.blind);
            round.tally.wrong =
                u64::from(test == Test::March && self.wrong_in_round == Some(number));
            Ok(round)
        }
    }

    impl Bench {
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
        rounds.iter().filter(|round| round.0 == test).count()
    }

    #[test]
    fn every_test_gets_its_rounds_whatever_the_budget() {
        let rounds = Bench::new(|_| 60)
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
        let bench = Bench::new(|second| (40 + 3 * second).min(70));
        let rounds = bench
            .run(&stress(60, &[(Test::Heat, 1), (Test::March, 1)]))
            .unwrap();
        assert_eq!((count(&rounds[..12], Test::March), rounds.len()), (0, 60));
        let heated = Fact::Heated(Heated {
            temperature_c: 70,
            after_ms: 12_000,
            levelled: true,
            ..Heated::default()
        });
        assert!(bench.facts.lock().unwrap().contains(&heated));
    }

    #[test]
    fn the_heater_has_half_the_time_and_the_pulses_come_last() {
        let tests =
            [Test::Heat, Test::Pulse, Test::March, Test::Vote, Test::Int].map(|test| (test, 1));
        let rounds = Bench::new(|_| 60).run(&stress(700, &tests)).unwrap();
        let (steady, pulses) = rounds.split_at(630);
        assert!(
            (310..=320).contains(&count(steady, Test::Heat)) && count(steady, Test::Pulse) == 0
        );
        assert_eq!((pulses.len(), count(pulses, Test::Pulse)), (10, 10));
    }

    #[test]
    fn a_card_that_is_still_heating_is_watched_past_its_budget() {
        let rounds = Bench::new(|second| (40 + 2 * second).min(80))
            .run(&stress(3, &[(Test::March, 1)]))
            .unwrap();
        assert_eq!(rounds.len(), 22);
    }

    #[test]
    fn a_heavy_heat_sink_that_creeps_upward_is_neither_level_nor_let_go() {
        let bench = Bench::new(|second| (50 + second / 3).min(85));
        let mut stress = stress(60, &[(Test::Heat, 1), (Test::March, 1)]);
        stress.heating = Some(Heating {
            window_ms: 15_000,
            limit_ms: 30_000,
            until_c: None,
        });
        assert!(bench.run(&stress).unwrap().len() > 105);
        assert!(
            bench
                .facts
                .lock()
                .unwrap()
                .iter()
                .any(|fact| matches!(fact, Fact::Heated(heated) if !heated.levelled))
        );
    }

    #[test]
    fn a_retest_replays_the_failed_seed_and_ends_at_its_answer() {
        let faulty = || Bench {
            wrong_in_round: Some(4),
            ..Bench::new(|_| 60)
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
        let ending = Bench {
            blind: true,
            ..Bench::new(|_| 60)
        }
        .run(&stress(9, &[(Test::Vote, 1)]))
        .unwrap_err();
        assert_eq!(ending.kind(), ending::Kind::ToolFailed);
    }
}
