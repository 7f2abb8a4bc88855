//! How likely each account is after the trials so far, and whether any culprit is proven.

use std::collections::BTreeMap;

use super::accounts::{self, Account, Candidate, Culprit};
use super::pool::{FactorId, Pool};
use super::samples::Strata;
use crate::attribution::{Count, LEAST_RATIO, PROVEN, log_chance_of_ratio};
use crate::experiment::odds::{self, LEADING, SURE};

/// A node or a card is named only if all other accounts together have less weight than this.
pub(super) const DOUBT_ALLOWED: f64 = 0.002;
/// By the time that its proof is this strong, trials have told apart whatever they can.
const OVERWHELMING: f64 = 2.0 * PROVEN;
/// A finding mentions a rival that still has this weight.
const WORTH_MENTIONING: f64 = 0.05;

struct Belief {
    account: Account,
    weight: f64,
    /// The chance of a failure in a trial that it covers, and in any other.
    inside: f64,
    outside: f64,
}

/// What speaks for one culprit.
#[derive(Default)]
struct Support {
    /// The weight of all accounts that have it.
    weight: f64,
    /// For each of those, the log of its prior times its odds against one rate for all trials.
    proofs: Vec<f64>,
}

impl Support {
    /// If the failures follow nothing, the chance that any culprit's proof ever reaches x is at most
    /// e^-x, however the groups are chosen and whenever the trials stop.
    fn proof(&self) -> f64 {
        odds::log_sum(self.proofs.iter().copied())
    }
}

/// Every account of the failures that no proven culprit explains.
pub(super) struct Beliefs {
    /// The first is that the failures follow nothing.
    beliefs: Vec<Belief>,
    support: BTreeMap<Culprit, Support>,
    /// For each factor, the weight of the accounts that have it.
    by_factor: Vec<f64>,
    /// The trials that were weighed.
    pub(super) all: Count,
    /// A few nodes, of which every failed trial held at least one.
    pub(super) cover: Vec<FactorId>,
}

impl Beliefs {
    pub(super) fn new(pool: &Pool<'_>, strata: &Strata<'_>) -> Self {
        let candidates = accounts::candidates(pool, strata);
        let log_weights: Vec<_> = candidates.iter().map(log_weight).collect();
        let log_total = odds::log_sum(log_weights.iter().copied());
        let mut this = Self {
            beliefs: Vec::new(),
            support: BTreeMap::new(),
            by_factor: vec![0.0; pool.factors.len()],
            all: candidates[0].fit.inside,
            cover: accounts::cover_of_failures(strata),
        };
        for (candidate, log_weight) in candidates.into_iter().zip(log_weights) {
            this.add(pool, candidate, (log_weight - log_total).exp());
        }
        this
    }

    fn add(&mut self, pool: &Pool<'_>, candidate: Candidate, weight: f64) {
        let Candidate {
            account,
            log_prior,
            fit,
        } = candidate;
        for culprit in account.culprits(pool) {
            let support = self.support.entry(culprit).or_default();
            support.weight += weight;
            support.proofs.push(log_prior + fit.proof);
        }
        let factors: &[FactorId] = match &account {
            Account::Nothing => &[],
            Account::Any(factors) => factors,
            Account::Pair(nodes) => nodes,
            Account::Conditional { part, .. } => std::slice::from_ref(part),
        };
        for &factor in factors {
            self.by_factor[factor] += weight;
        }
        self.beliefs.push(Belief {
            account,
            weight,
            inside: fit.inside.if_any().chance_of_failure,
            outside: fit.outside.if_sound().chance_of_failure,
        });
    }

    pub(super) fn weight_of_nothing(&self) -> f64 {
        self.beliefs[0].weight
    }

    pub(super) fn weight_of(&self, factor: FactorId) -> f64 {
        self.by_factor[factor]
    }

    /// The culprit with the most weight, and that weight.
    pub(super) fn likeliest(&self) -> Option<(Culprit, f64)> {
        let weights = self
            .support
            .iter()
            .map(|(&culprit, support)| (culprit, support.weight));
        weights.max_by(|(_, left), (_, right)| left.total_cmp(right))
    }

    /// The culprit that is worth setting against controls, if there is one.
    pub(super) fn leader(&self, pool: &Pool<'_>) -> Option<Culprit> {
        let (culprit, weight) = self.likeliest()?;
        (weight > LEADING || self.surely_blame_no_node(pool)).then_some(culprit)
    }

    /// Whether the failures all but surely follow something, and that is no node or card.
    fn surely_blame_no_node(&self, pool: &Pool<'_>) -> bool {
        let is_other = |factor: &FactorId| *factor >= pool.first_other;
        let blames_other = |belief: &&Belief| match &belief.account {
            Account::Any(factors) => factors.iter().any(is_other),
            Account::Nothing | Account::Pair(_) | Account::Conditional { .. } => false,
        };
        let beliefs = self.beliefs.iter().filter(blames_other);
        beliefs.map(|belief| belief.weight).sum::<f64>() >= SURE
    }

    /// The culprits that have beaten both chance and every rival.
    pub(super) fn proven(&self, pool: &Pool<'_>) -> Vec<Culprit> {
        let likeliest = self.likeliest().map(|(culprit, _)| culprit);
        let mut proven = Vec::new();
        for (&culprit, support) in &self.support {
            let is_proven = if culprit.node(pool).is_some() {
                support.weight >= 1.0 - DOUBT_ALLOWED && support.proof() >= PROVEN
            } else if support.weight >= SURE {
                support.proof() >= PROVEN
            } else {
                // Two labels may hold in the same groups, whichever are built.
                Some(culprit) == likeliest
                    && support.proof() >= OVERWHELMING
                    && self.surely_blame_no_node(pool)
            };
            if is_proven {
                proven.push(culprit);
            }
        }
        proven
    }

    /// The factors, other than nodes and cards, that may yet be the cause in place of a culprit.
    pub(super) fn rivals_of(&self, pool: &Pool<'_>, culprit: Culprit) -> Vec<FactorId> {
        let mut rivals = Vec::new();
        for belief in &self.beliefs {
            if let Account::Any(factors) = &belief.account
                && let [factor] = factors[..]
                && factor >= pool.first_other
                && culprit != Culprit::Factor(factor)
                && belief.weight >= WORTH_MENTIONING
            {
                rivals.push(factor);
            }
        }
        rivals
    }

    /// How much a trial with these factors is expected to teach, in nats.
    pub(super) fn information_gain(&self, factors: &[FactorId]) -> f64 {
        odds::information_gain(self.beliefs.iter().map(|belief| {
            let is_covered = belief.account.covers(factors);
            let chance = if is_covered {
                belief.inside
            } else {
                belief.outside
            };
            (belief.weight, chance)
        }))
    }
}

/// The log of a multiple of its probability. A cause has to double the rate of failure to count.
fn log_weight(candidate: &Candidate) -> f64 {
    let fit = &candidate.fit;
    let matters = match candidate.account {
        Account::Nothing => 0.0,
        _ => log_chance_of_ratio(LEAST_RATIO, fit.inside, fit.outside),
    };
    candidate.log_prior + fit.log_likelihood + matters
}
