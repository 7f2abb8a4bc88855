//! The experiment for a job that runs on several nodes at once.
//!
//! A trial fails as a whole, so each says only that something in its group may be bad. `pool` lists
//! what that could be, `accounts` combines those factors, and `beliefs` weighs the accounts against
//! the `samples`. A proven culprit's trials are taken out, and the rest are weighed again.
//!
//! `choice` decides what the next trials are for, and `groups` builds them. `cards` goes from a
//! node to its card, `widths` tries the job on fewer nodes, and `verdict` words the findings.

mod accounts;
mod beliefs;
mod cards;
mod choice;
pub(super) mod cover;
mod dropouts;
mod groups;
mod pool;
mod samples;
mod verdict;
mod widths;

use fleet_proto::ReproduceSpec;
use fleet_proto::outcome::Result as RunResult;

use self::accounts::Culprit;
use self::beliefs::Beliefs;
use self::pool::{FactorId, Pool};
use self::samples::{Sample, Strata};
use super::controls::{self, Exposure};
use super::placement::Shape;
use super::trials::{self, EndedTrial};
use crate::Evidence;

/// A culprit that the failures have been shown to follow.
struct Proven {
    culprit: Culprit,
    /// Other factors that would explain its failures as well.
    rivals: Vec<FactorId>,
}

/// The trials so far, and what explains their failures.
pub(super) struct Wide<'a> {
    spec: &'a ReproduceSpec,
    /// The trials that have ended, in the order of their numbers.
    pub(super) trials: Vec<EndedTrial<'a>>,
    pool: Pool<'a>,
    /// The size that the user asked for.
    full: Shape,
    /// The kind of failure that is being explained, once there is one.
    failure: Option<RunResult>,
    samples: Vec<Sample>,
    proven: Vec<Proven>,
    /// About the samples that hold no proven culprit.
    beliefs: Beliefs,
}

impl<'a> Wide<'a> {
    pub(super) fn new(
        spec: &'a ReproduceSpec,
        evidence: &'a Evidence,
        mut trials: Vec<EndedTrial<'a>>,
    ) -> Self {
        let full = Shape::full(spec);
        widths::set_aside_sizes_that_do_not_run(full, &mut trials);
        let pool = Pool::new(spec, evidence);
        let failure = trials::failure_to_explain(&trials);
        let samples = Sample::all(&pool, &trials, failure.unwrap_or(RunResult::Fail));
        let (proven, beliefs) = explain(&pool, &samples);
        Self {
            spec,
            trials,
            pool,
            full,
            failure,
            samples,
            proven,
            beliefs,
        }
    }

    /// The samples that hold no proven culprit.
    fn unexplained(&self) -> impl Iterator<Item = &Sample> + Clone {
        let samples = self.samples.iter();
        samples.filter(|sample| !is_explained(&self.proven, &sample.factors))
    }

    /// The samples that hold no proven culprit but perhaps this one.
    fn bearing_on(&self, culprit: Culprit) -> impl Iterator<Item = &Sample> + Clone {
        self.samples.iter().filter(move |sample| {
            let mut others = self
                .proven
                .iter()
                .filter(|proven| proven.culprit != culprit);
            !others.any(|other| other.culprit.is_in(&sample.factors))
        })
    }
}

fn is_explained(proven: &[Proven], factors: &[FactorId]) -> bool {
    proven.iter().any(|proven| proven.culprit.is_in(factors))
}

/// Proves one culprit after another. It also gives the beliefs about the samples that are left.
fn explain(pool: &Pool<'_>, samples: &[Sample]) -> (Vec<Proven>, Beliefs) {
    let mut proven = Vec::new();
    loop {
        let mut rest: Vec<_> = samples.iter().collect();
        rest.retain(|sample| !is_explained(&proven, &sample.factors));
        let beliefs = Beliefs::new(pool, &Strata::new(pool, rest.iter().copied()));
        let candidates = beliefs.proven(pool);
        let found_before = proven.len();
        for &culprit in &candidates {
            // Where there are two causes, the trials of one are no controls for the other.
            let others = || candidates.iter().filter(|&&other| other != culprit);
            let mut own = rest.clone();
            own.retain(|sample| !others().any(|other| other.is_in(&sample.factors)));
            if has_controls_between(culprit, &own) {
                let rivals = beliefs.rivals_of(pool, culprit);
                proven.push(Proven { culprit, rivals });
            }
        }
        if proven.len() == found_before {
            return (proven, beliefs);
        }
    }
}

fn has_controls_between(culprit: Culprit, samples: &[&Sample]) -> bool {
    let exposure = |sample: &&Sample| Exposure {
        has_culprit: culprit.is_in(&sample.factors),
        failed: sample.failed,
    };
    let trials: Vec<_> = samples.iter().map(exposure).collect();
    let own = samples
        .iter()
        .copied()
        .filter(|sample| culprit.is_in(&sample.factors));
    controls::pass_between_failures(&trials, samples::count(own))
}
