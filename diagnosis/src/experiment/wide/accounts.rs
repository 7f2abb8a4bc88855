//! The accounts that could be given of the failures, and how likely each is before any trial.

use super::cover;
use super::pool::{Factor, FactorId, Pool};
use super::samples::{Fit, Strata};

// The shares of the prior. They add up to 1, which is what lets one proof pay for the whole search.
const PRIOR_OF_NODES: f64 = 0.35;
const PRIOR_OF_CARDS: f64 = 0.25;
const PRIOR_OF_OTHER_FACTORS: f64 = 0.23;
const PRIOR_OF_CONDITIONS: f64 = 0.05;
const PRIOR_OF_TWO_CAUSES: f64 = 0.07;
const PRIOR_OF_MORE_BAD_NODES: f64 = 0.02;
const PRIOR_OF_PAIRS: f64 = 0.03;
/// That the failures follow nothing is this likely, against all of those together.
const ODDS_OF_NOTHING: f64 = 0.5;

/// Two causes, or a pair, are sought among this many of the factors that fit best.
const FACTORS_COMBINED: usize = 8;
/// An account may have up to this many bad nodes. More are found one after another.
const MOST_BAD_NODES: usize = 6;

/// What the failures follow.
#[derive(Clone)]
pub(super) enum Account {
    Nothing,
    /// A trial fails if it has any of these factors.
    Any(Vec<FactorId>),
    /// It fails if it has both of these nodes.
    Pair([FactorId; 2]),
    /// It fails if it has this node or card, but only when heated or with one value of a variable.
    Conditional {
        part: FactorId,
        condition: FactorId,
    },
}

/// What a finding can name. A card counts towards its node, until the node is proven.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Culprit {
    Factor(FactorId),
    Pair([FactorId; 2]),
}

fn has(factors: &[FactorId], factor: &FactorId) -> bool {
    factors.binary_search(factor).is_ok()
}

impl Culprit {
    /// Whether a trial with these factors has it.
    pub(super) fn is_in(self, factors: &[FactorId]) -> bool {
        match self {
            Self::Factor(factor) => has(factors, &factor),
            Self::Pair(nodes) => nodes.iter().all(|node| has(factors, node)),
        }
    }

    /// The node that it is, if it is one.
    pub(super) fn node(self, pool: &Pool<'_>) -> Option<FactorId> {
        match self {
            Self::Factor(factor) if pool.is_node(factor) => Some(factor),
            Self::Factor(_) | Self::Pair(_) => None,
        }
    }
}

impl Account {
    /// Whether it expects a trial with these factors to fail.
    pub(super) fn covers(&self, factors: &[FactorId]) -> bool {
        match self {
            Self::Nothing => true,
            Self::Any(causes) => causes.iter().any(|cause| has(factors, cause)),
            Self::Pair(nodes) => Culprit::Pair(*nodes).is_in(factors),
            Self::Conditional { part, condition } => has(factors, part) && has(factors, condition),
        }
    }

    pub(super) fn culprits(&self, pool: &Pool<'_>) -> Vec<Culprit> {
        let culprit = |&cause: &FactorId| match pool.factors[cause] {
            Factor::Card { node } => Culprit::Factor(node),
            _ => Culprit::Factor(cause),
        };
        match self {
            Self::Nothing => Vec::new(),
            Self::Any(causes) => causes.iter().map(culprit).collect(),
            Self::Pair(nodes) => vec![Culprit::Pair(*nodes)],
            Self::Conditional { part, .. } => vec![culprit(part)],
        }
    }
}

/// An account, with its prior as a log, and what the samples say of it.
pub(super) struct Candidate {
    pub(super) account: Account,
    pub(super) log_prior: f64,
    pub(super) fit: Fit,
}

/// Every account that is worth weighing. The first is that the failures follow nothing.
pub(super) fn candidates(pool: &Pool<'_>, strata: &Strata<'_>) -> Vec<Candidate> {
    let candidate = |account: Account, log_prior: f64| Candidate {
        fit: strata.fit(|factors| account.covers(factors)),
        account,
        log_prior,
    };
    let mut candidates = vec![candidate(Account::Nothing, ODDS_OF_NOTHING.ln())];
    let priors = priors(pool);
    let mut best_fitting = Vec::new();
    for (factor, prior) in priors.iter().enumerate() {
        let fit = strata.fit_factor(factor);
        let is_card = matches!(pool.factors[factor], Factor::Card { .. });
        if !is_card && fit.inside.failed > 0 {
            best_fitting.push((factor, fit.log_likelihood));
        }
        candidates.push(Candidate {
            account: Account::Any(vec![factor]),
            log_prior: prior.ln(),
            fit,
        });
    }

    best_fitting.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    best_fitting.truncate(FACTORS_COMBINED);
    for &(node, _) in best_fitting
        .iter()
        .filter(|(factor, _)| pool.is_node(*factor))
    {
        let cards = pool.nodes[node].cards.iter().map(|card| card.factor);
        for part in cards.chain([node]) {
            candidates.extend(conditional(pool, strata, part, priors[part]));
        }
    }

    let node_count = pool.nodes.len();
    let cause_count = node_count + pool.factors.len() - pool.first_other;
    // Only a few sets are weighed, but each pays for having been picked from all of its size.
    let of_two_causes = PRIOR_OF_TWO_CAUSES.ln() - log_choices(cause_count, 2);
    let of_pair = PRIOR_OF_PAIRS.ln() - log_choices(node_count, 2);
    for (position, &(first, _)) in best_fitting.iter().enumerate() {
        for &(second, _) in &best_fitting[position + 1..] {
            candidates.push(candidate(Account::Any(vec![first, second]), of_two_causes));
            if pool.is_node(first) && pool.is_node(second) {
                let pair = [first.min(second), first.max(second)];
                candidates.push(candidate(Account::Pair(pair), of_pair));
            }
        }
    }

    let bad_nodes = cover_of_failures(strata);
    if (3..=MOST_BAD_NODES).contains(&bad_nodes.len()) {
        let of_this_size = PRIOR_OF_MORE_BAD_NODES / MOST_BAD_NODES as f64;
        let log_prior = of_this_size.ln() - log_choices(node_count, bad_nodes.len());
        candidates.push(candidate(Account::Any(bad_nodes), log_prior));
    }
    candidates
}

/// The accounts by which a node or a card with that prior fails under one condition alone.
pub(super) fn conditional(
    pool: &Pool<'_>,
    strata: &Strata<'_>,
    part: FactorId,
    prior: f64,
) -> Vec<Candidate> {
    let mut conditions: Vec<_> = (pool.first_other..pool.factors.len()).collect();
    conditions.retain(|&id| matches!(pool.factors[id], Factor::Setting(_) | Factor::Heated));
    let share_of_part = prior / (PRIOR_OF_NODES + PRIOR_OF_CARDS);
    let log_prior = (PRIOR_OF_CONDITIONS * share_of_part / conditions.len() as f64).ln();
    let candidate = |&condition: &FactorId| {
        let account = Account::Conditional { part, condition };
        Candidate {
            fit: strata.fit(|factors| account.covers(factors)),
            account,
            log_prior,
        }
    };
    conditions.iter().map(candidate).collect()
}

/// A few nodes, of which every failed trial held at least one.
pub(super) fn cover_of_failures(strata: &Strata<'_>) -> Vec<FactorId> {
    let failures = strata.samples().filter(|sample| sample.failed);
    cover::of(failures.map(|sample| sample.nodes().into()).collect())
}

/// Each factor's share of the prior.
pub(super) fn priors(pool: &Pool<'_>) -> Vec<f64> {
    let kinds = [
        (0..pool.nodes.len(), PRIOR_OF_NODES),
        (pool.nodes.len()..pool.first_other, PRIOR_OF_CARDS),
        (pool.first_other..pool.factors.len(), PRIOR_OF_OTHER_FACTORS),
    ];
    let mut priors = Vec::new();
    for (factors, of_kind) in kinds {
        let suspects = pool.suspects.range(factors.clone()).count();
        // Those that were named beforehand share half.
        let of_suspects = if suspects > 0 { of_kind / 2.0 } else { 0.0 };
        let of_each = (of_kind - of_suspects) / factors.len() as f64;
        for factor in factors {
            if pool.suspects.contains(&factor) {
                priors.push(of_each + of_suspects / suspects as f64);
            } else {
                priors.push(of_each);
            }
        }
    }
    priors
}

/// The log of the number of ways to pick `picked` out of `all`.
fn log_choices(all: usize, picked: usize) -> f64 {
    let log_step = |step: usize| (all.saturating_sub(step).max(1) as f64 / (step + 1) as f64).ln();
    (0..picked).map(log_step).sum()
}
