//! The clock by which stored data grow old. It does no I/O.
//!
//! A system clock that leaps ahead would make everything old at once, and what is deleted does not
//! come back when the clock is corrected. So only the time that a coordinator has seen pass counts.
//! A long outage looks the same as a leap, and data are then kept longer by that much.

use crate::store::ClockSpan;

/// A longer step between two readings is a leap. A restart or a small correction is none.
const LONGEST_STEP_MS: u64 = 3600 * 1000;
/// Past this many spans, the oldest leap is forgotten.
const MOST_SPANS: usize = 1000;

pub struct RetentionClock {
    /// Oldest first. All time before the first counts too.
    spans: Vec<ClockSpan>,
}

impl RetentionClock {
    pub fn new(spans: Vec<ClockSpan>) -> Self {
        Self { spans }
    }

    pub fn spans(&self) -> &[ClockSpan] {
        &self.spans
    }

    /// Takes a reading of the system's clock. Returns the length of the leap ahead, if it is one.
    pub fn advance(&mut self, now_ms: u64) -> Option<u64> {
        // A clock that is set back takes back its leaps.
        while self.spans.last().is_some_and(|span| span.first_ms > now_ms) {
            self.spans.pop();
        }
        let Some(newest) = self.spans.last_mut() else {
            self.spans.push(ClockSpan {
                first_ms: 0,
                last_ms: now_ms,
            });
            return None;
        };
        let step_ms = now_ms.saturating_sub(newest.last_ms);
        if step_ms <= LONGEST_STEP_MS {
            newest.last_ms = now_ms;
            return None;
        }
        self.spans.push(ClockSpan {
            first_ms: now_ms,
            last_ms: now_ms,
        });
        if self.spans.len() > MOST_SPANS {
            self.spans.remove(0);
        }
        Some(step_ms)
    }

    /// The time before which data are older than `age_ms`, as of the last reading.
    pub fn horizon_ms(&self, age_ms: u64) -> u64 {
        let Some((oldest, later)) = self.spans.split_first() else {
            return 0;
        };
        let mut left_ms = age_ms;
        for span in later.iter().rev() {
            let length_ms = span.last_ms.saturating_sub(span.first_ms);
            if left_ms <= length_ms {
                return span.last_ms - left_ms;
            }
            left_ms -= length_ms;
        }
        oldest.last_ms.saturating_sub(left_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_MS: u64 = 24 * LONGEST_STEP_MS;
    const START_MS: u64 = 20_000 * DAY_MS;
    const KEPT_MS: u64 = 30 * DAY_MS;

    /// Reads the clock hourly for so many days, and returns the last reading.
    fn run(clock: &mut RetentionClock, from_ms: u64, days: u64) -> u64 {
        for hour in 0..=24 * days {
            clock.advance(from_ms + hour * LONGEST_STEP_MS);
        }
        from_ms + days * DAY_MS
    }

    #[test]
    fn a_leap_ages_nothing_and_leaves_no_lag_behind() {
        let mut clock = RetentionClock::new(Vec::new());
        let before_ms = run(&mut clock, START_MS, 2);
        assert_eq!(clock.horizon_ms(KEPT_MS), before_ms - KEPT_MS);

        let leapt_ms = before_ms + 400 * DAY_MS;
        assert_eq!(clock.advance(leapt_ms), Some(400 * DAY_MS));
        assert_eq!(clock.horizon_ms(KEPT_MS), before_ms - KEPT_MS);
        let now_ms = run(&mut clock, leapt_ms, 10);
        assert_eq!(clock.horizon_ms(KEPT_MS), before_ms - 20 * DAY_MS);
        let now_ms = run(&mut clock, now_ms, 25);
        assert_eq!(clock.horizon_ms(KEPT_MS), now_ms - KEPT_MS);
        assert_eq!(clock.horizon_ms(u64::MAX), 0);
    }

    #[test]
    fn a_leap_that_is_corrected_is_forgotten() {
        let mut clock = RetentionClock::new(Vec::new());
        clock.advance(START_MS);
        clock.advance(START_MS + 400 * DAY_MS);
        assert_eq!(clock.advance(START_MS + 1000), None);
        assert_eq!(clock.spans().len(), 1);
        assert_eq!(clock.horizon_ms(KEPT_MS), START_MS + 1000 - KEPT_MS);
    }

    #[test]
    fn no_leap_ahead_makes_anything_old_before_its_time() {
        for seed in 0..200 {
            let mut dice = fastrand::Rng::with_seed(seed);
            let mut clock = RetentionClock::new(Vec::new());
            let age_ms = dice.u64(1..2 * DAY_MS);
            let mut now_ms = START_MS;
            let mut true_ms = 0;
            // Each record has the clock's date, and the true time at which it was made.
            let mut records = Vec::new();
            for _ in 0..200 {
                let step_ms = dice.u64(..LONGEST_STEP_MS);
                true_ms += step_ms;
                now_ms += step_ms;
                if dice.u8(..20) == 0 {
                    now_ms += dice.u64(2 * LONGEST_STEP_MS..500 * DAY_MS);
                }
                clock.advance(now_ms);
                records.push((now_ms, true_ms));
                let horizon_ms = clock.horizon_ms(age_ms);
                for &(dated_ms, made_ms) in &records {
                    let is_old = true_ms - made_ms >= age_ms;
                    assert!(dated_ms >= horizon_ms || is_old, "seed {seed}");
                }
            }
        }
    }
}
