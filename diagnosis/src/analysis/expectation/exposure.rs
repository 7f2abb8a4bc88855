//! How often runs fail for each second that they run, which changes as they get older.

use super::START;
use super::risks::Sample;
use crate::analysis::runs::Seconds;

/// Each band of ages is this many times as long as the one before.
const BAND_RATIO: f64 = 4.0;
/// The last band begins after about three days, and has no end.
const BANDS: usize = 7;

/// The failures for each second of running, in each band of ages after a run's start.
pub(super) struct Hazard([f64; BANDS]);

impl Hazard {
    /// Each sample comes with the length of its run.
    pub(super) fn fit<'a>(samples: impl Iterator<Item = (Seconds, &'a Sample)>) -> Self {
        let mut failures = [0.0; BANDS];
        let mut seconds = [0.0; BANDS];
        for (length, sample) in samples {
            let weight = f64::from(sample.weight);
            let mut last_band = 0;
            for (band, spent) in seconds_by_band(length).enumerate() {
                seconds[band] += weight * spent;
                last_band = band;
            }
            if sample.failed {
                failures[last_band] += weight;
            }
        }
        // Each band starts from one failure's worth of the band before, so that a band with little
        // running has a rate too. The first starts from the rate over all ages.
        let mut before = (failures.iter().sum::<f64>() + 0.5) / seconds.iter().sum::<f64>();
        Self(std::array::from_fn(|band| {
            before = (failures[band] + 1.0) / (seconds[band] + 1.0 / before);
            before
        }))
    }

    /// How many failures an ordinary run would have by that length.
    pub(super) fn exposure(&self, length: Seconds) -> f64 {
        let bands = seconds_by_band(length).zip(self.0);
        bands.map(|(seconds, rate)| seconds * rate).sum()
    }
}

/// The time that a run spent in each band that it reached.
fn seconds_by_band(length: Seconds) -> impl Iterator<Item = f64> {
    let length = f64::from(length);
    let mut begins = f64::from(START);
    (0..BANDS).map_while(move |band| {
        let is_last = band + 1 == BANDS;
        let ends = if is_last { length } else { begins * BAND_RATIO };
        let spent = length.min(ends) - begins;
        begins = ends;
        (spent > 0.0).then_some(spent)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bands_take_in_all_of_a_run_after_its_start() {
        for length in [61, 240, 241, 100_000, Seconds::MAX] {
            let spent: f64 = seconds_by_band(length).sum();
            assert_eq!(spent, f64::from(length - START));
        }
    }
}
