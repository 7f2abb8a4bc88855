//! Goes from a proven node to the one of its cards that the failures follow, if there is one.

use super::Wide;
use super::accounts::{self, Culprit};
use super::beliefs::DOUBT_ALLOWED;
use super::pool::FactorId;
use super::samples::{self, Strata};
use crate::experiment::odds::{self, SURE};
use crate::experiment::placement::Shape;

/// The search ends after this many trials on some of the node's cards, ...
const MOST_TRIALS: u32 = 48;
/// ... or this many, if the job has never failed on so few.
const MOST_PASSES_ON_FEWER_CARDS: u32 = 10;

/// How likely it is that a node's failures are those of each card, or of the whole.
pub(super) struct CardOdds {
    whole_node: f64,
    /// In the order of the node's cards.
    pub(super) cards: Vec<f64>,
}

impl CardOdds {
    /// The place of the card that is proven, among its node's.
    pub(super) fn proven_card(&self) -> Option<usize> {
        let mut weights = self.cards.iter();
        weights.position(|&weight| weight >= 1.0 - DOUBT_ALLOWED)
    }

    pub(super) fn follow_no_card(&self) -> bool {
        self.whole_node >= SURE
    }
}

impl Wide<'_> {
    pub(super) fn card_odds(&self, node: FactorId) -> CardOdds {
        let strata = Strata::new(&self.pool, self.bearing_on(Culprit::Factor(node)));
        let priors = accounts::priors(&self.pool);
        let log_weight = |part: FactorId| {
            let plain = priors[part].ln() + strata.fit_factor(part).log_likelihood;
            let accounts = accounts::conditional(&self.pool, &strata, part, priors[part]);
            let of_accounts = accounts
                .iter()
                .map(|account| account.log_prior + account.fit.log_likelihood);
            odds::log_sum(of_accounts.chain([plain]))
        };
        let whole_node = log_weight(node);
        let cards = self.pool.nodes[node].cards.iter();
        let cards: Vec<_> = cards.map(|card| log_weight(card.factor)).collect();
        let log_total = odds::log_sum(cards.iter().copied().chain([whole_node]));
        let scaled = |log_weight: f64| (log_weight - log_total).exp();
        CardOdds {
            whole_node: scaled(whole_node),
            cards: cards.into_iter().map(scaled).collect(),
        }
    }

    /// The size of the trials that could still tell a node's cards apart. If the job takes them all,
    /// that is half as many cards on each node.
    pub(super) fn shape_to_tell_cards(&self, node: FactorId) -> Option<Shape> {
        let card_count = self.pool.nodes[node].cards.len();
        let mut shape = self.on_nodes(self.narrowest_failed());
        let takes_all = shape.cards >= card_count;
        if takes_all {
            shape.cards /= 2;
        }
        if shape.cards == 0 || self.does_not_run_at(shape) {
            return None;
        }

        let own = self
            .samples
            .iter()
            .filter(|sample| sample.shape == shape && sample.has(node));
        let own = samples::count(own);
        let needs_all = takes_all && own.failed == 0 && own.runs >= MOST_PASSES_ON_FEWER_CARDS;
        let odds = self.card_odds(node);
        let is_settled = odds.proven_card().is_some() || odds.follow_no_card();
        (!is_settled && !needs_all && own.runs < MOST_TRIALS).then_some(shape)
    }
}
