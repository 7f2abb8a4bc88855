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
/// A difference counts from this many standard deviations above what chance gives.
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

fn share_home(left: &Sample, right: &Sample) -> bool {
    left.home == right.home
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
    let by_group = add_up(samples, groups);
    let Some(prior) = prior_failures(&by_group, Failures::of(samples)) else {
        return;
    };
    let risk_of = |group: Failures| (group.seen + prior) / (group.expected + prior);
    let risks = risks_elsewhere(samples, groups, by_group, risk_of);
    for (sample, risk) in samples.iter_mut().zip(risks) {
        sample.risk *= risk;
    }
}

/// Raises each sample's risk to that of its worst label, if any label's runs clearly fail more.
///
/// Labels overlap, as racks and drivers do, and each has few nodes. The product of their risks
/// would often be far too low by chance, and a sound node would then look bad.
pub(super) fn raise_to_worst_label(samples: &mut [Sample], labels: &[Vec<u32>]) {
    let risk_of = |group: Failures| {
        let is_clear =
            group.seen - group.expected >= DEVIATIONS_THAT_DIFFER * group.expected.sqrt();
        let risk = (group.seen + LEAST_PRIOR_FAILURES) / (group.expected + LEAST_PRIOR_FAILURES);
        if is_clear { risk } else { 1.0 }
    };
    let mut worst = vec![1.0_f32; samples.len()];
    for groups in labels {
        let risks = risks_elsewhere(samples, groups, add_up(samples, groups), risk_of);
        for (worst, risk) in worst.iter_mut().zip(risks) {
            *worst = worst.max(risk);
        }
    }
    for (sample, risk) in samples.iter_mut().zip(worst) {
        sample.risk *= risk;
    }
}

fn add_up(samples: &[Sample], groups: &[u32]) -> Vec<Failures> {
    let count = groups.iter().max().map_or(0, |&last| last as usize + 1);
    let mut by_group = vec![Failures::default(); count];
    for (sample, &group) in samples.iter().zip(groups) {
        by_group[group as usize] += sample.failures();
    }
    by_group
}

/// For each sample, what `risk_of` makes of its group's failures at the other homes.
fn risks_elsewhere(
    samples: &[Sample],
    groups: &[u32],
    mut by_group: Vec<Failures>,
    risk_of: impl Fn(Failures) -> f64,
) -> Vec<f32> {
    let total = Failures::of(samples);
    let mut risks = Vec::with_capacity(samples.len());
    for of_home in samples.chunk_by(share_home) {
        let groups = &groups[risks.len()..][..of_home.len()];
        let overall = total.ratio_without(of_home);
        for (sample, &group) in of_home.iter().zip(groups) {
            by_group[group as usize] -= sample.failures();
        }
        for &group in groups {
            let mut elsewhere = by_group[group as usize];
            // Rounding may leave a group that has no runs elsewhere just under zero.
            elsewhere.expected = (overall * elsewhere.expected).max(0.0);
            risks.push(risk_of(elsewhere) as f32);
        }
        for (sample, &group) in of_home.iter().zip(groups) {
            by_group[group as usize] += sample.failures();
        }
    }
    risks
}

/// Scales each home's samples so that the other homes have as many failures as are expected.
pub(super) fn scale_to_other_homes(samples: &mut [Sample]) {
    let total = Failures::of(samples);
    for of_home in samples.chunk_by_mut(share_home) {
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
