//! A task's readings over time, in bounded room however long it runs.

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Spread, TelemetryWindow};

use crate::Series;

const MOST_STEPS: usize = 40;
const MOST_ERRORS: usize = 64;

#[derive(Clone, Copy, Debug)]
struct Step {
    end_ms: u32,
    windows: u32,
    temperature_c: Option<u16>,
    power_w: Option<u16>,
    sm_clock_mhz: Option<u16>,
}

impl Step {
    fn then(self, next: Self) -> Self {
        let windows = self.windows.saturating_add(next.windows);
        let share = next.windows as f32 / windows as f32;
        let mean = |old: Option<u16>, new: Option<u16>| {
            let both = |(old, new)| {
                (f32::from(old) * (1.0 - share) + f32::from(new) * share).round() as u16
            };
            old.zip(new).map(both).or(old).or(new)
        };
        Self {
            end_ms: next.end_ms.max(self.end_ms),
            windows,
            temperature_c: self.temperature_c.max(next.temperature_c),
            power_w: mean(self.power_w, next.power_w),
            sm_clock_mhz: mean(self.sm_clock_mhz, next.sm_clock_mhz),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// These times are by the node's clock.
    start_unix_ms: u64,
    errors_unix_ms: Vec<u64>,
    steps: Vec<Step>,
}

impl Trace {
    pub(crate) fn observe(&mut self, fact: &Fact, unix_ms: u64) {
        let is_error = match fact {
            Fact::Telemetry(window) => return self.add(window),
            Fact::Miscompares(_) => true,
            Fact::Clue(clue) => clue.code == "xid",
            Fact::Ending(ending) => {
                [Kind::TooHot, Kind::Hung, Kind::Crashed, Kind::CardLost].contains(&ending.kind())
            }
            _ => false,
        };
        if is_error && self.errors_unix_ms.len() < MOST_ERRORS {
            self.errors_unix_ms.push(unix_ms);
        }
    }

    fn add(&mut self, window: &TelemetryWindow) {
        if self.steps.is_empty() {
            self.start_unix_ms = window.start_unix_ms;
        }
        let mean = |spread: Option<Spread>| spread.map(|it| it.mean.round() as u16);
        let end_ms = window
            .end_unix_ms
            .saturating_sub(self.start_unix_ms)
            .try_into()
            .unwrap_or(u32::MAX);
        let step = Step {
            end_ms: end_ms.max(self.steps.last().map_or(0, |last| last.end_ms)),
            windows: 1,
            temperature_c: window.temperature_c.map(|it| it.max.round() as u16),
            power_w: mean(window.power_w),
            sm_clock_mhz: mean(window.sm_clock_mhz),
        };
        let whole = self.steps.first().map_or(1, |first| first.windows);
        if let Some(last) = self.steps.last_mut().filter(|last| last.windows < whole) {
            *last = last.then(step);
            return;
        }
        if self.steps.len() == MOST_STEPS {
            self.steps = self
                .steps
                .as_chunks()
                .0
                .iter()
                .map(|&[first, second]| first.then(second))
                .collect();
        }
        self.steps.push(step);
    }

    pub(crate) fn series(&self) -> Series {
        let seconds = |ms: u64| (ms / 100) as f32 / 10.0;
        let column = |field: fn(&Step) -> Option<u16>| self.steps.iter().map(field).collect();
        let errors = self
            .errors_unix_ms
            .iter()
            .map(|at| at.saturating_sub(self.start_unix_ms));
        Series {
            seconds: self
                .steps
                .iter()
                .map(|step| seconds(step.end_ms.into()))
                .collect(),
            temperature_c: column(|step| step.temperature_c),
            power_w: column(|step| step.power_w),
            sm_clock_mhz: column(|step| step.sm_clock_mhz),
            errors_at: errors.map(seconds).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_any_length_keeps_its_peak_its_end_and_even_steps() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let windows = random.u64(1..3000);
            let mut trace = Trace::default();
            let peak_at = random.u64(..windows);
            for number in 0..windows {
                let max = if number == peak_at { 93.0 } else { 70.0 };
                let window = TelemetryWindow {
                    start_unix_ms: 5000 + 1000 * number,
                    end_unix_ms: 6000 + 1000 * number,
                    temperature_c: Some(Spread {
                        min: 60.0,
                        mean: 65.0,
                        max,
                    }),
                    ..TelemetryWindow::default()
                };
                trace.observe(&Fact::Telemetry(window), 0);
            }
            trace.observe(&Fact::Miscompares(Default::default()), 5500);
            let Series {
                seconds,
                temperature_c,
                power_w,
                errors_at,
                ..
            } = trace.series();
            assert!(seconds.len() <= MOST_STEPS && seconds.len() as u64 >= windows.min(20));
            assert!(
                seconds
                    .windows(2)
                    .all(|pair| pair[1] - pair[0] <= seconds[0])
            );
            assert_eq!(
                (seconds.last(), errors_at),
                (Some(&(windows as f32)), vec![0.5])
            );
            assert_eq!(
                (temperature_c.iter().max(), power_w.iter().max()),
                (Some(&Some(93)), Some(&None))
            );
        }
    }
}
