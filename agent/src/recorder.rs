//! Thins a task's readings and tallies to what is worth storing. Pure.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::{
    HARDWARE_SLOWDOWN, IDLE, POWER_BRAKE, RawTelemetry, Reading, Spread, THERMAL_CAP,
    THERMAL_SLOWDOWN, Tally, TelemetryWindow,
};

/// About three seconds' worth.
const RAW_READINGS: usize = 30;

/// Thirty windows show the shape of a short run. A long one gets two a minute.
pub fn window_length(budget: Duration) -> Duration {
    (budget / 30).clamp(Duration::from_secs(1), Duration::from_secs(30))
}

#[derive(Default)]
pub struct Recorder {
    window: Vec<Reading>,
    recent: VecDeque<Reading>,
    tallies: BTreeMap<i32, Tally>,
    /// The test whose tally was sent last.
    turn: i32,
}

impl Recorder {
    pub fn reading(&mut self, reading: Reading) {
        self.window.push(reading);
        self.recent.push_back(reading);
        if self.recent.len() > RAW_READINGS {
            self.recent.pop_front();
        }
    }

    /// Returns what must be sent at once.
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

    /// The readings just before an error. Each is given once.
    pub fn lead_up(&mut self) -> Option<Fact> {
        (!self.recent.is_empty()).then(|| {
            Fact::RawTelemetry(RawTelemetry {
                readings: self.recent.drain(..).collect(),
            })
        })
    }

    /// Closes a window of a task that goes on. Each tally replaces the one before, so they take turns: all of them in
    /// every window would be most of a fleet's events.
    pub fn next_window(&mut self) -> Vec<Fact> {
        let next = self
            .tallies
            .range(self.turn.saturating_add(1)..)
            .chain(&self.tallies)
            .next()
            .map(|it| *it.0);
        self.turn = next.unwrap_or(0);
        let tally = self.tallies.remove(&self.turn).map(Fact::Tally);
        summarise(&std::mem::take(&mut self.window))
            .map(Fact::Telemetry)
            .into_iter()
            .chain(tally)
            .collect()
    }

    /// Closes the window, and gives all that waits.
    pub fn flush(&mut self) -> Vec<Fact> {
        let tallies = std::mem::take(&mut self.tallies)
            .into_values()
            .map(Fact::Tally);
        summarise(&std::mem::take(&mut self.window))
            .map(Fact::Telemetry)
            .into_iter()
            .chain(tallies)
            .collect()
    }
}

/// Some laptops show the cap while idle, when low clocks mean nothing.
fn capped(reading: &Reading) -> bool {
    reading
        .throttle_reasons
        .is_some_and(|reasons| reasons & (THERMAL_CAP | IDLE) == THERMAL_CAP)
}

fn summarise(readings: &[Reading]) -> Option<TelemetryWindow> {
    let spread = |field: fn(&Reading) -> Option<f32>| {
        let values: Vec<f32> = readings.iter().filter_map(field).collect();
        let min = values.iter().copied().reduce(f32::min)?;
        let max = values.iter().copied().reduce(f32::max)?;
        Some(Spread {
            min,
            mean: values.iter().sum::<f32>() / values.len() as f32,
            max,
        })
    };
    let reasons = || {
        readings
            .iter()
            .filter_map(|reading| reading.throttle_reasons)
    };
    Some(TelemetryWindow {
        start_unix_ms: readings.first()?.unix_ms,
        end_unix_ms: readings.last()?.unix_ms,
        readings: readings.len() as u32,
        temperature_c: spread(|reading| Some(reading.temperature_c? as f32)),
        power_w: spread(|reading| Some(reading.power_w? as f32)),
        sm_clock_mhz: spread(|reading| Some(reading.sm_clock_mhz? as f32)),
        memory_clock_mhz: spread(|reading| Some(reading.memory_clock_mhz? as f32)),
        fan_percent: spread(|reading| Some(reading.fan_percent? as f32)),
        power_brake_readings: reasons()
            .filter(|reasons| reasons & POWER_BRAKE != 0)
            .count() as u32,
        used_mib: spread(|reading| Some(reading.usage?.used_mib? as f32)),
        thermal_cap_readings: readings.iter().filter(|reading| capped(reading)).count() as u32,
        thermal_cap_sm_clock_mhz: spread(|reading| {
            Some(reading.sm_clock_mhz.filter(|_| capped(reading))? as f32)
        }),
        other_slowdown_readings: reasons()
            .filter(|reasons| {
                reasons & (HARDWARE_SLOWDOWN | THERMAL_SLOWDOWN | POWER_BRAKE | IDLE)
                    == HARDWARE_SLOWDOWN
            })
            .count() as u32,
        max_memory_temperature_c: readings
            .iter()
            .filter_map(|reading| reading.memory_temperature_c)
            .max(),
        min_margin_c: readings.iter().filter_map(|reading| reading.margin_c).min(),
        throttle_reasons: reasons().reduce(|all, more| all | more),
        thermal_slowdown_readings: reasons()
            .filter(|reasons| reasons & THERMAL_SLOWDOWN != 0)
            .count() as u32,
    })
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
        assert_eq!(
            (
                window.power_w,
                window.throttle_reasons,
                window.thermal_slowdown_readings
            ),
            (None, Some(0x4c), 1)
        );
        assert_eq!((tally.rounds, recorder.flush()), (66, vec![]));
        assert!(matches!(
            recorder.fact(Fact::Miscompares(Default::default()))[..],
            [Fact::RawTelemetry(_), Fact::Miscompares(_)]
        ));
    }

    #[test]
    fn tallies_take_turns_and_the_end_brings_the_rest() {
        let mut recorder = Recorder::default();
        let sent = [(); 4].map(|()| {
            (1..=3).for_each(|test| {
                drop(recorder.fact(Fact::Tally(Tally {
                    test,
                    ..Tally::default()
                })))
            });
            let [Fact::Tally(tally)] = recorder.next_window()[..] else {
                panic!()
            };
            tally.test
        });
        assert_eq!((sent, recorder.flush().len()), ([1, 2, 3, 1], 2));
    }
}
