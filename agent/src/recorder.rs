//! Thins a task's readings and tallies to what is worth storing. This module does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::{
    HARDWARE_SLOWDOWN, Health, IDLE, POWER_BRAKE, RawTelemetry, Reading, Spread, THERMAL_CAP,
    THERMAL_SLOWDOWN, Tally, TelemetryWindow,
};

/// How many readings are sent as they are before an error. It is about three seconds' worth.
const RAW_READINGS: usize = 30;
/// This many windows are enough to show the shape of a run.
const WINDOWS_PER_BUDGET: u32 = 30;
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
const LONGEST_WINDOW: Duration = Duration::from_secs(30);
/// The window of the constant watch. At this length, 80,000 cards give under 300 windows a second.
pub const WATCH_WINDOW: Duration = Duration::from_secs(300);

/// How long each window of telemetry is in a test with this time budget.
pub fn window_length(budget: Duration) -> Duration {
    (budget / WINDOWS_PER_BUDGET).clamp(SHORTEST_WINDOW, LONGEST_WINDOW)
}

/// The readings and tallies of one device that have not been sent yet.
#[derive(Default)]
pub struct Recorder {
    window: Vec<Reading>,
    recent: VecDeque<Reading>,
    /// The newest of each test, by the test's number.
    tallies: BTreeMap<i32, Tally>,
    /// The number of the test whose tally was sent last.
    last_test_sent: i32,
    /// The counters that were sent last, since the load began.
    health_sent: Option<Health>,
}

impl Recorder {
    /// Adds a reading to the open window.
    pub fn reading(&mut self, reading: Reading) {
        self.window.push(reading);
        self.recent.push_back(reading);
        if self.recent.len() > RAW_READINGS {
            self.recent.pop_front();
        }
    }

    /// Takes a fact from a worker, and gives what must be sent at once.
    pub fn fact(&mut self, fact: Fact) -> Vec<Fact> {
        match fact {
            Fact::Tally(tally) => {
                self.tallies.insert(tally.test, tally);
                Vec::new()
            }
            Fact::Miscompares(_) => self.lead_up().into_iter().chain([fact]).collect(),
            other => vec![other],
        }
    }

    /// Takes the card's counters under load, and gives them unless they are those that it gave last.
    pub fn health(&mut self, health: Health) -> Option<Fact> {
        let is_news = self.health_sent.replace(health) != Some(health);
        is_news.then_some(Fact::Health(health))
    }

    /// The readings just before an error. Each is given only once.
    pub fn lead_up(&mut self) -> Option<Fact> {
        if self.recent.is_empty() {
            return None;
        }
        let readings = self.recent.drain(..).collect();
        Some(Fact::RawTelemetry(RawTelemetry { readings }))
    }

    /// Closes a window of a task that goes on, and gives it with one test's tally. The tests take
    /// turns, because all tallies in every window would be most of a fleet's events.
    pub fn next_window(&mut self) -> Vec<Fact> {
        let mut later = self.tallies.range(self.last_test_sent.saturating_add(1)..);
        let next = later.next().or(self.tallies.first_key_value());
        self.last_test_sent = next.map_or(0, |(&test, _)| test);

        let mut facts = Vec::from_iter(self.close_window());
        facts.extend(self.tallies.remove(&self.last_test_sent).map(Fact::Tally));
        facts
    }

    /// Closes the window, and gives it with every tally that waits.
    pub fn flush(&mut self) -> Vec<Fact> {
        let mut facts = Vec::from_iter(self.close_window());
        let tallies = std::mem::take(&mut self.tallies);
        facts.extend(tallies.into_values().map(Fact::Tally));
        facts
    }

    fn close_window(&mut self) -> Option<Fact> {
        let readings = std::mem::take(&mut self.window);
        summarise(&readings).map(Fact::Telemetry)
    }
}

/// The extremes, means and flags of some readings, unless there are none.
fn summarise(readings: &[Reading]) -> Option<TelemetryWindow> {
    let count_where = |holds: fn(u64) -> bool| {
        let reasons = readings
            .iter()
            .filter_map(|reading| reading.throttle_reasons);
        reasons.filter(|&reasons| holds(reasons)).count() as u32
    };
    let capped = readings
        .iter()
        .filter(|reading| reading.throttle_reasons.is_some_and(is_thermally_capped));
    Some(TelemetryWindow {
        start_unix_ms: readings.first()?.unix_ms,
        end_unix_ms: readings.last()?.unix_ms,
        readings: readings.len() as u32,
        temperature_c: spread(readings, |reading| Some(reading.temperature_c? as f32)),
        power_w: spread(readings, |reading| Some(reading.power_w? as f32)),
        sm_clock_mhz: spread(readings, |reading| Some(reading.sm_clock_mhz? as f32)),
        memory_clock_mhz: spread(readings, |reading| Some(reading.memory_clock_mhz? as f32)),
        fan_percent: spread(readings, |reading| Some(reading.fan_percent? as f32)),
        used_mib: spread(readings, |reading| Some(reading.usage?.used_mib? as f32)),
        max_memory_temperature_c: readings
            .iter()
            .filter_map(|reading| reading.memory_temperature_c)
            .max(),
        min_margin_c: readings.iter().filter_map(|reading| reading.margin_c).min(),
        throttle_reasons: readings
            .iter()
            .filter_map(|reading| reading.throttle_reasons)
            .reduce(|all, more| all | more),
        thermal_slowdown_readings: count_where(|reasons| reasons & THERMAL_SLOWDOWN != 0),
        power_brake_readings: count_where(|reasons| reasons & POWER_BRAKE != 0),
        other_slowdown_readings: count_where(is_slowed_for_no_stated_reason),
        thermal_cap_readings: count_where(is_thermally_capped),
        thermal_cap_sm_clock_mhz: spread(capped, |reading| Some(reading.sm_clock_mhz? as f32)),
    })
}

/// The spread of one field over the readings that have it.
fn spread<'a>(
    readings: impl IntoIterator<Item = &'a Reading>,
    field: fn(&Reading) -> Option<f32>,
) -> Option<Spread> {
    let values: Vec<f32> = readings.into_iter().filter_map(field).collect();
    Some(Spread {
        min: values.iter().copied().reduce(f32::min)?,
        mean: values.iter().sum::<f32>() / values.len() as f32,
        max: values.iter().copied().reduce(f32::max)?,
    })
}

/// Some laptops show the cap while idle, when low clocks mean nothing, so that does not count.
fn is_thermally_capped(reasons: u64) -> bool {
    reasons & THERMAL_CAP != 0 && reasons & IDLE == 0
}

fn is_slowed_for_no_stated_reason(reasons: u64) -> bool {
    let explanations = THERMAL_SLOWDOWN | POWER_BRAKE | IDLE;
    reasons & HARDWARE_SLOWDOWN != 0 && reasons & explanations == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_keeps_extremes_and_flags_and_leaves_out_what_the_card_lacks() {
        let mut recorder = Recorder::default();
        for (celsius, reasons) in [(60, 0x4), (90, 0x48), (66, 0)] {
            recorder.reading(Reading {
                temperature_c: Some(celsius),
                throttle_reasons: Some(reasons),
                ..Reading::default()
            });
            assert_eq!(
                recorder.fact(Fact::Tally(Tally {
                    rounds: celsius as u64,
                    ..Tally::default()
                })),
                []
            );
        }
        let [Fact::Telemetry(window), Fact::Tally(tally)] = recorder.flush()[..] else {
            panic!()
        };
        assert_eq!(
            window.temperature_c,
            Some(Spread {
                min: 60.0,
                mean: 72.0,
                max: 90.0
            })
        );
        assert_eq!(window.power_w, None);
        assert_eq!(window.throttle_reasons, Some(0x4c));
        assert_eq!(window.thermal_slowdown_readings, 1);
        assert_eq!(tally.rounds, 66);
        assert_eq!(recorder.flush(), []);
        assert!(matches!(
            recorder.fact(Fact::Miscompares(Default::default()))[..],
            [Fact::RawTelemetry(_), Fact::Miscompares(_)]
        ));
    }

    #[test]
    fn counters_are_sent_only_when_they_change() {
        let mut recorder = Recorder::default();
        let are_sent = [7, 7, 8, 8, 7].map(|replays| {
            let health = Health {
                pcie_replays: Some(replays),
                ..Health::default()
            };
            recorder.health(health).is_some()
        });
        assert_eq!(are_sent, [true, false, true, false, true]);
    }

    #[test]
    fn tallies_take_turns_and_the_end_brings_the_rest() {
        let mut recorder = Recorder::default();
        for expected in [1, 2, 3, 1] {
            for test in 1..=3 {
                recorder.fact(Fact::Tally(Tally {
                    test,
                    ..Tally::default()
                }));
            }
            let [Fact::Tally(tally)] = recorder.next_window()[..] else {
                panic!("a window brings one tally")
            };
            assert_eq!(tally.test, expected);
        }
        assert_eq!(recorder.flush().len(), 2);
    }
}
