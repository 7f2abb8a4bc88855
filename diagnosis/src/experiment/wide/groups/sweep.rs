//! Groups that spread the trials over the nodes.

use super::{Groups, placed};
use crate::experiment::wide::pool::{FactorId, PoolCard};
use crate::experiment::{CLEAN_ON_A_SUSPECT, CLEAN_ON_EACH, Placement, SUSPECTS_HEAD_START};

impl<'a> Groups<'_, 'a> {
    /// A group for the nodes that have not had their share of trials, while nothing has failed.
    pub(super) fn sweep(&mut self) -> Option<Placement<'a>> {
        let pool = &self.wide.pool;
        let is_suspect = |node: &FactorId| pool.suspects.contains(node);
        let mut due = self.free.clone();
        due.retain(|&node| pool.nodes[node].cards.iter().any(|card| self.is_due(card)));
        let is_variant_due = self.trial_count < 2 * self.variants.len();
        if due.is_empty() && !is_variant_due {
            return None;
        }
        let suspects = pool.suspects.iter().filter(|&&factor| pool.is_node(factor));
        let on_suspects = suspects.map(|&node| self.tries[node]).max().unwrap_or(0);
        let on_others = self.trial_count as u32 - on_suspects;
        let is_suspects_turn = on_suspects < on_others + SUSPECTS_HEAD_START;
        let only_suspects_due = due.iter().all(is_suspect);
        let wants_suspects = due.iter().any(is_suspect) && (is_suspects_turn || only_suspects_due);
        self.least_tried(wants_suspects)
    }

    fn is_due(&self, card: &PoolCard<'_>) -> bool {
        let suspects = &self.wide.pool.suspects;
        let share = if suspects.contains(&card.factor) {
            CLEAN_ON_A_SUSPECT
        } else if suspects.is_empty() {
            CLEAN_ON_EACH
        } else {
            CLEAN_ON_EACH / 2
        };
        self.tries[card.factor] < share
    }

    /// The nodes and cards that have had the fewest trials of this size.
    pub(in crate::experiment::wide) fn least_tried(
        &mut self,
        suspects_first: bool,
    ) -> Option<Placement<'a>> {
        let suspects = &self.wide.pool.suspects;
        let mut order = self.shuffled();
        let tries = self.tries.clone();
        let priority = |factor: FactorId| {
            let must_wait = suspects_first && !suspects.contains(&factor);
            (must_wait, tries[factor])
        };
        order.sort_by_key(|&node| priority(node));
        let shares = self.shares(&order, |cards| {
            cards.sort_by_key(|card| priority(card.factor))
        })?;
        let variant = &self.variants[self.trial_count % self.variants.len()];
        Some(placed(shares, variant))
    }

    /// A group without the few nodes that were in all the failures.
    pub(super) fn away_from_cover(&mut self) -> Option<Placement<'a>> {
        let cover = &self.wide.beliefs.cover;
        let mut order = self.shuffled();
        // If the group cannot do without them all, it does without the commonest.
        let place_in_cover = |node: &FactorId| cover.iter().rev().position(|other| other == node);
        order.sort_by_key(place_in_cover);
        self.placement(&order, None)
    }
}
