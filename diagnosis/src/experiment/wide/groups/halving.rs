//! Groups that tell the cards of a proven node apart.

use super::{Groups, placed};
use crate::experiment::Placement;
use crate::experiment::wide::pool::FactorId;

/// While a card is sought, one trial in this many is a control without its node.
const TRIALS_A_CONTROL: usize = 4;

impl<'a> Groups<'_, 'a> {
    /// Gives a proven node half of its likeliest cards, among nodes that have passed.
    pub(super) fn tell_cards_apart(&mut self, node: FactorId) -> Option<Placement<'a>> {
        let mut order = self.shuffled();
        order.sort_by_key(|&other| self.tries[other]);
        // Until a control has passed, it is not known whether the job runs at this size.
        let is_size_new = self.wide.count_at(self.shape).runs == 0;
        if (is_size_new || self.trial_count.is_multiple_of(TRIALS_A_CONTROL))
            && let Some(control) = self.placement(&order, None)
        {
            return Some(control);
        }

        let own = &self.wide.pool.nodes[node];
        let weights = self.wide.card_odds(node).cards;
        let mut likeliest_first: Vec<_> = (0..own.cards.len()).collect();
        self.random.shuffle(&mut likeliest_first);
        likeliest_first.sort_by(|&left, &right| weights[right].total_cmp(&weights[left]));
        // Every second card has about half of the weight. The likeliest is left out half the time.
        let first = self.random.usize(..2);
        let mut ranks: Vec<_> = (0..likeliest_first.len()).collect();
        ranks.sort_by_key(|&rank| (rank % 2 != first, rank == 0 && first == 1));
        let mut places: Vec<_> = ranks.iter().map(|&rank| likeliest_first[rank]).collect();
        places.truncate(self.shape.cards);
        places.sort_unstable();

        order.insert(0, node);
        let mut shares = self.shares(&order, |_| {})?;
        let share = shares
            .iter_mut()
            .find(|share| share.node.node == own.name())?;
        share.gpus = places
            .into_iter()
            .map(|place| own.cards[place].gpu)
            .collect();
        let variant = self.random.choice(&self.variants)?;
        Some(placed(shares, variant))
    }
}
