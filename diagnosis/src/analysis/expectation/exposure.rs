//! How often runs fail for each second that they run, which changes as they get older.

use super::START;
use super::risks::Sample;
use crate::analysis::runs::{Run, Seconds};

/// Each band of ages is this many times as long as the one before.
const BAND_RATIO: f64 = 4.0;
/// The last band begins after about three days, and has no end.
const BANDS: usize = 7;

/// The runs of 1 node, of 2 to 7, of 8 to 31 and of more each have their own rates.
const LEAST_NODES: [u32; 3] = [2, 8, 32];
const WIDTHS: usize = LEAST_NODES.len() + 1;

/// The failures for each second of running, for each width and each band of ages.
///
/// A wide run meets the small risk of each of its nodes all the while, so its rate falls less with
/// its age than a narrow run's does.
pub(super) struct Hazards([[f64; BANDS]; WIDTHS]);

/// What the runs of one width did in each band.
#[derive(Clone, Copy, Default)]
struct Record {
    failures: [f64; BANDS],
    seconds: [f64; BANDS],
}

impl Hazards {
    /// Each sample comes with its run.
    pub(super) fn fit<'r, 's>(samples: impl Iterator<Item = (&'r Run, &'s Sample)>) -> Self {
        let mut all = Record::default();
        let mut by_width = [Record::default(); WIDTHS];
        for (run, sample) in samples {
            all.add(run, sample);
            by_width[width_of(run)].add(run, sample);
        }
        // Each rate starts from one failure's worth of a like one, so that a band with little
        // running has a rate too. For all widths that is the band before, or the rate over all ages.
        let mut before = (all.failures.iter().sum::<f64>() + 0.5) / all.seconds.iter().sum::<f64>();
        let of_all: [f64; BANDS] = std::array::from_fn(|band| {
            before = all.rate(band, before);
            before
        });
        Self(by_width.map(|record| std::array::from_fn(|band| record.rate(band, of_all[band]))))
    }

    /// How many failures an ordinary run of that width would have by that length.
    pub(super) fn exposure(&self, run: &Run) -> f64 {
        let bands = seconds_by_band(run.length.unwrap_or(0)).zip(self.0[width_of(run)]);
        bands.map(|(seconds, rate)| seconds * rate).sum()
    }
}

impl Record {
    fn add(&mut self, run: &Run, sample: &Sample) {
        let weight = f64::from(sample.weight);
        let mut last_band = 0;
        for (band, spent) in seconds_by_band(run.length.unwrap_or(0)).enumerate() {
            self.seconds[band] += weight * spent;
            last_band = band;
        }
        if sample.failed {
            self.failures[last_band] += weight;
        }
    }

    fn rate(&self, band: usize, prior_rate: f64) -> f64 {
        (self.failures[band] + 1.0) / (self.seconds[band] + 1.0 / prior_rate)
    }
}

fn width_of(run: &Run) -> usize {
    LEAST_NODES.partition_point(|&least| least <= run.nodes)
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
