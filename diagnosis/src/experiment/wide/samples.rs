//! The trials that bear on one kind of failure, and how well a division of them fits their results.

use fleet_proto::outcome::Result as RunResult;

use super::pool::{FactorId, Pool};
use crate::attribution::{Count, Looks, contrast};
use crate::experiment::placement::Shape;
use crate::experiment::trials::EndedTrial;

/// A trial that passed, or failed in the way that is being explained.
pub(super) struct Sample {
    /// Its place among all trials.
    pub(super) position: usize,
    pub(super) shape: Shape,
    /// In rising order.
    pub(super) factors: Vec<FactorId>,
    pub(super) failed: bool,
}

impl Sample {
    pub(super) fn all(pool: &Pool<'_>, trials: &[EndedTrial<'_>], failure: RunResult) -> Vec<Self> {
        let mut samples = Vec::new();
        for (position, trial) in trials.iter().enumerate() {
            if [RunResult::Pass, failure].contains(&trial.result) {
                samples.push(Self {
                    position,
                    shape: trial.placement.shape(),
                    factors: pool.factors_of(&trial.placement),
                    failed: trial.result == failure,
                });
            }
        }
        samples
    }

    pub(super) fn has(&self, factor: FactorId) -> bool {
        self.factors.binary_search(&factor).is_ok()
    }

    /// Its nodes, which are the first of its factors.
    pub(super) fn nodes(&self) -> &[FactorId] {
        &self.factors[..self.shape.nodes.min(self.factors.len())]
    }
}

pub(super) fn count<'s>(samples: impl IntoIterator<Item = &'s Sample>) -> Count {
    let samples = samples.into_iter();
    samples.map(|sample| Count::of_one(sample.failed)).sum()
}

/// What the samples say of the claim that those inside a division fail, and the others seldom do.
#[derive(Clone, Copy, Default)]
pub(super) struct Fit {
    pub(super) inside: Count,
    pub(super) outside: Count,
    pub(super) log_likelihood: f64,
    /// The log of the odds against one rate for both sides. It holds whenever the trials stop.
    pub(super) proof: f64,
}

/// Samples, sorted by their shapes. A smaller job may fail at another rate, so only trials of one
/// shape are compared with each other.
pub(super) struct Strata<'s> {
    strata: Vec<Stratum<'s>>,
}

struct Stratum<'s> {
    samples: Vec<&'s Sample>,
    all: Count,
    by_factor: Vec<Count>,
}

impl<'s> Strata<'s> {
    pub(super) fn new(pool: &Pool<'_>, samples: impl Iterator<Item = &'s Sample>) -> Self {
        let mut samples: Vec<_> = samples.collect();
        samples.sort_by_key(|sample| sample.shape);
        let mut strata = Vec::new();
        for alike in samples.chunk_by(|left, right| left.shape == right.shape) {
            let mut by_factor = vec![Count::default(); pool.factors.len()];
            for sample in alike {
                for &factor in &sample.factors {
                    by_factor[factor] += Count::of_one(sample.failed);
                }
            }
            strata.push(Stratum {
                samples: alike.into(),
                all: count(alike.iter().copied()),
                by_factor,
            });
        }
        Self { strata }
    }

    pub(super) fn samples(&self) -> impl Iterator<Item = &'s Sample> {
        let strata = self.strata.iter();
        strata.flat_map(|stratum| &stratum.samples).copied()
    }

    /// The fit if the trials with this factor are inside.
    pub(super) fn fit_factor(&self, factor: FactorId) -> Fit {
        self.fit_with(|stratum| stratum.by_factor[factor])
    }

    /// The fit if the trials whose factors pass this test are inside.
    pub(super) fn fit(&self, is_inside: impl Fn(&[FactorId]) -> bool) -> Fit {
        self.fit_with(|stratum| {
            let samples = stratum.samples.iter().copied();
            count(samples.filter(|sample| is_inside(&sample.factors)))
        })
    }

    fn fit_with(&self, count_inside: impl Fn(&Stratum<'_>) -> Count) -> Fit {
        let mut fit = Fit::default();
        for stratum in &self.strata {
            let inside = count_inside(stratum);
            let outside = stratum.all - inside;
            fit.inside += inside;
            fit.outside += outside;
            fit.log_likelihood += inside.if_any().log_likelihood;
            fit.log_likelihood += outside.if_sound().log_likelihood;
            fit.proof += contrast(inside, outside, Looks::Repeated);
        }
        fit
    }
}
