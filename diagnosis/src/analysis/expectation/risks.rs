//! Scales what is expected of runs by how their like fared on other nodes.
//!
//! A group's risk is its failures over those expected of it, drawn towards 1 as far as the groups
//! turn out to be alike. A run's own home never counts, so a bad node does not excuse itself.

use std::ops::{AddAssign, SubAssign};

use crate::attribution::Mark;

/// A group starts from at least this many failures' worth of being ordinary, ...
const LEAST_PRIOR_FAILURES: f64 = 0.5;
/// ... and from at most this many.
const MOST_PRIOR_FAILURES: f64 = 20.0;
/// Groups differ if their chi-squared is this many standard deviations above what chance gives.
const DEVIATIONS_THAT_DIFFER: f64 = 2.0;

/// One run in one phase. A list of them has those of one home together.
pub(super) struct Sample {
    pub(super) home: Mark,
    pub(super) weight: f32,
    pub(super) failed: bool,
    /// How many failures an ordinary run would have.
    pub(super) baseline: f32,
    /// How many times as many this one should have.
    pub(super) risk: f32,
}

impl Sample {
    pub(super) fn expected(&self) -> f32 {
        self.baseline * self.risk
    }

    fn failures(&self) -> Failures {
        Failures {
            seen: if self.failed { self.weight.into() } else { 0.0 },
            expected: f64::from(self.weight * self.expected()),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Failures {
    seen: f64,
    expected: f64,
}

impl AddAssign for Failures {
    fn add_assign(&mut self, other: Self) {
        self.seen += other.seen;
        self.expected += other.expected;
    }
}

impl SubAssign for Failures {
    fn sub_assign(&mut self, other: Self) {
        self.seen -= other.seen;
        self.expected -= other.expected;
    }
}

impl Failures {
    fn of(samples: &[Sample]) -> Self {
        let mut total = Self::default();
        for sample in samples {
            total += sample.failures();
        }
        total
    }

    /// The ratio of seen to expected among all of these but one home's.
    fn ratio_without(mut self, of_home: &[Sample]) -> f64 {
        self -= Self::of(of_home);
        (self.seen + LEAST_PRIOR_FAILURES) / (self.expected + LEAST_PRIOR_FAILURES)
    }
}

fn by_home(samples: &mut [Sample]) -> impl Iterator<Item = &mut [Sample]> {
    samples.chunk_by_mut(|left, right| left.home == right.home)
}

/// Gives every sample the share of all samples that failed.
pub(super) fn set_one_baseline(samples: &mut [Sample]) {
    let witnesses: f64 = samples.iter().map(|sample| f64::from(sample.weight)).sum();
    let rate = (Failures::of(samples).seen + LEAST_PRIOR_FAILURES) / (witnesses + 1.0);
    for sample in samples {
        sample.baseline = rate as f32;
    }
}

/// Scales each sample by the risk of its group, relative to all groups. `groups` has each sample's.
pub(super) fn adjust(samples: &mut [Sample], groups: &[u32]) {
    let count = groups.iter().max().map_or(0, |&last| last as usize + 1);
    let mut by_group = vec![Failures::default(); count];
    for (sample, &group) in samples.iter().zip(groups) {
        by_group[group as usize] += sample.failures();
    }
    let total = Failures::of(samples);
    let Some(prior) = prior_failures(&by_group, total) else {
        return;
    };
    let mut later_groups = groups;
    let mut own = Vec::new();
    for of_home in by_home(samples) {
        let groups;
        (groups, later_groups) = later_groups.split_at(of_home.len());
        let overall = total.ratio_without(of_home);
        own.clear();
        own.extend(of_home.iter().map(Sample::failures));

        for (&failures, &group) in own.iter().zip(groups) {
            by_group[group as usize] -= failures;
        }
        for (sample, &group) in of_home.iter_mut().zip(groups) {
            let elsewhere = by_group[group as usize];
            let risk = (elsewhere.seen + prior) / (overall * elsewhere.expected + prior);
            sample.risk *= risk as f32;
        }
        for (&failures, &group) in own.iter().zip(groups) {
            by_group[group as usize] += failures;
        }
    }
}

/// Scales each home's samples so that the other homes have as many failures as are expected.
pub(super) fn scale_to_other_homes(samples: &mut [Sample]) {
    let total = Failures::of(samples);
    for of_home in by_home(samples) {
        let ratio = total.ratio_without(of_home) as f32;
        for sample in of_home {
            sample.risk *= ratio;
        }
    }
}

/// How firmly a group is taken to be ordinary, in failures. `None` if the groups do not differ.
///
/// That is the shape of a gamma distribution of their risks, estimated from its moments.
fn prior_failures(by_group: &[Failures], total: Failures) -> Option<f64> {
    let overall = total.seen / total.expected;
    let mut chi_squared = 0.0;
    let mut groups = 0.0_f64;
    for group in by_group {
        let expected = overall * group.expected;
        if expected > 0.0 {
            chi_squared += (group.seen - expected).powi(2) / expected;
            groups += 1.0;
        }
    }
    let by_chance = (groups - 1.0).max(1.0);
    let excess = chi_squared - by_chance;
    let differ = excess > DEVIATIONS_THAT_DIFFER * (2.0 * by_chance).sqrt();
    differ.then(|| (total.seen / excess).clamp(LEAST_PRIOR_FAILURES, MOST_PRIOR_FAILURES))
}
