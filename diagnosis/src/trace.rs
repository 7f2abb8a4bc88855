//! A task's readings over time, kept in bounded memory however long it runs.
//!
//! Each step starts as one telemetry window. When there are too many, neighbours are merged in
//! pairs, so all steps but the last always cover the same number of windows.

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Clue, Spread, TelemetryWindow};

use crate::Series;

/// This has to be even, so that steps merge in pairs.
const MOST_STEPS: usize = 40;
const FEW_STEPS: usize = 4;
const MOST_ERRORS: usize = 64;

/// The readings of one stretch of time.
#[derive(Clone, Copy, Debug)]
struct Step {
    /// Counted from the start of the trace.
    end_ms: u32,
    /// How many telemetry windows it covers.
    windows: u32,
    /// The highest temperature. The other two are means.
    temperature_c: Option<u16>,
    power_w: Option<u16>,
    sm_clock_mhz: Option<u16>,
}

impl Step {
    fn merged_with(self, next: Self) -> Self {
        let windows = self.windows.saturating_add(next.windows);
        let share = next.windows as f32 / windows as f32;
        let mean = |old: Option<u16>, new: Option<u16>| match (old, new) {
            (Some(old), Some(new)) => {
                Some((f32::from(old) * (1.0 - share) + f32::from(new) * share).round() as u16)
            }
            _ => old.or(new),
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

/// What a report's chart of one task is drawn from. Its times are by the node's clock.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    start_unix_ms: u64,
    errors_unix_ms: Vec<u64>,
    steps: Vec<Step>,
}

impl Trace {
    /// Takes in a fact of the task, if it is a reading or an error.
    pub(crate) fn observe(&mut self, fact: &Fact, unix_ms: u64) {
        if let Fact::Telemetry(window) = fact {
            self.add(window);
        } else if is_error(fact) && self.errors_unix_ms.len() < MOST_ERRORS {
            self.errors_unix_ms.push(unix_ms);
        }
    }

    fn add(&mut self, window: &TelemetryWindow) {
        if self.steps.is_empty() {
            self.start_unix_ms = window.start_unix_ms;
        }
        let step = self.step_of(window);
        let windows_per_step = self.steps.first().map_or(1, |first| first.windows);
        if let Some(last) = self.steps.last_mut()
            && last.windows < windows_per_step
        {
            *last = last.merged_with(step);
            return;
        }
        if self.steps.len() == MOST_STEPS {
            let (pairs, _) = self.steps.as_chunks();
            let merge = |&[first, second]: &[Step; 2]| first.merged_with(second);
            self.steps = pairs.iter().map(merge).collect();
        }
        // A vector that doubles would pass through many sizes, and end with room for 64.
        self.steps.reserve_exact(self.room_to_add());
        self.steps.push(step);
    }

    /// The test of a link has only a few windows, and any other has dozens.
    fn room_to_add(&self) -> usize {
        match self.steps.len() {
            few @ 0..FEW_STEPS => FEW_STEPS - few,
            many => MOST_STEPS - many,
        }
    }

    fn step_of(&self, window: &TelemetryWindow) -> Step {
        let since_start_ms = window.end_unix_ms.saturating_sub(self.start_unix_ms);
        let end_ms = u32::try_from(since_start_ms).unwrap_or(u32::MAX);
        // A node's clock may be set back, and a chart's time must not run backwards.
        let previous_end_ms = self.steps.last().map_or(0, |last| last.end_ms);
        let mean = |spread: Spread| spread.mean.round() as u16;
        Step {
            end_ms: end_ms.max(previous_end_ms),
            windows: 1,
            temperature_c: window.temperature_c.map(|heat| heat.max.round() as u16),
            power_w: window.power_w.map(mean),
            sm_clock_mhz: window.sm_clock_mhz.map(mean),
        }
    }

    /// The trace as the report gives it.
    pub(crate) fn series(&self) -> Series {
        let column = |field: fn(&Step) -> Option<u16>| self.steps.iter().map(field).collect();
        let ends = self.steps.iter().map(|step| seconds(step.end_ms.into()));
        let errors = self.errors_unix_ms.iter();
        let errors = errors.map(|unix_ms| seconds(unix_ms.saturating_sub(self.start_unix_ms)));
        Series {
            seconds: ends.collect(),
            temperature_c: column(|step| step.temperature_c),
            power_w: column(|step| step.power_w),
            sm_clock_mhz: column(|step| step.sm_clock_mhz),
            errors_at: errors.collect(),
        }
    }
}

/// Whether a chart marks the time of this fact.
fn is_error(fact: &Fact) -> bool {
    match fact {
        Fact::Miscompares(_) => true,
        Fact::Clue(clue) => clue.code == Clue::XID,
        Fact::Ending(ending) => matches!(
            ending.kind(),
            Kind::TooHot | Kind::Hung | Kind::Crashed | Kind::CardLost
        ),
        _ => false,
    }
}

/// Cut to a tenth of a second.
fn seconds(ms: u64) -> f32 {
    (ms / 100) as f32 / 10.0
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
