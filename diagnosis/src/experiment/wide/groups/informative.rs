//! The group that would teach the most. It is the best of the first nodes of a few orders.

use std::collections::BTreeMap;

use super::{Groups, Side};
use crate::experiment::Placement;
use crate::experiment::wide::accounts::Culprit;
use crate::experiment::wide::pool::{Factor, FactorId};

/// Groups are packed by this many labels, those that the failures most likely follow.
const LABELS_PACKED: usize = 3;

impl<'w, 'a> Groups<'w, 'a> {
    /// The best of a few groups, all on one side of a culprit if that is `wanted`.
    pub(super) fn most_informative(
        &mut self,
        wanted: Option<(Culprit, Side)>,
    ) -> Option<Placement<'a>> {
        let mut best: Option<(f64, Placement<'a>)> = None;
        for mut order in self.orders() {
            match wanted {
                Some((culprit, Side::With)) => self.bring_forward(culprit, &mut order),
                Some((culprit, Side::Without)) => self.leave_out(culprit, &mut order),
                None => {}
            }
            let Some(placement) = self.placement(&order, wanted) else {
                continue;
            };
            let factors = self.wide.pool.factors_of(&placement);
            let gain = self.wide.beliefs.information_gain(&factors);
            if best.as_ref().is_none_or(|(best_gain, _)| gain > *best_gain) {
                best = Some((gain, placement));
            }
        }
        best.map(|(_, placement)| placement)
    }

    /// Several orders of the free nodes: at random, the safest first, some of the riskiest and then
    /// the safest, and packed by label.
    fn orders(&mut self) -> Vec<Vec<FactorId>> {
        let mut safest_first = self.shuffled();
        let risks: Vec<_> = (0..self.wide.pool.nodes.len())
            .map(|node| self.risk_of_node(node))
            .collect();
        safest_first.sort_by(|&left, &right| risks[left].total_cmp(&risks[right]));

        let width = self.shape.nodes;
        let mut risky_counts = vec![0, 1, 2, width / 4, width / 2, 3 * width / 4, width];
        risky_counts.retain(|&count| count <= width.min(safest_first.len()));
        risky_counts.sort_unstable();
        risky_counts.dedup();
        let mut orders = vec![self.shuffled(), self.shuffled()];
        for count in risky_counts {
            let mut order = safest_first.clone();
            order.rotate_right(count);
            orders.push(order);
        }
        for parts in self.likeliest_divisions() {
            orders.push(self.packed(parts));
        }
        orders
    }

    /// The ways in which labels divide the nodes, each as the part of every node.
    fn likeliest_divisions(&self) -> Vec<&'w [usize]> {
        let beliefs = &self.wide.beliefs;
        let mut divisions = Vec::new();
        for (id, factor) in self.wide.pool.factors.iter().enumerate() {
            if let Factor::Mixture { parts, .. } = factor {
                divisions.push((beliefs.weight_of(id), parts.as_slice()));
            }
        }
        divisions.sort_by(|(left, _), (right, _)| right.total_cmp(left));
        divisions.truncate(LABELS_PACKED);
        divisions.into_iter().map(|(_, parts)| parts).collect()
    }

    /// The free nodes part by part, at random, but with parts that can fill a group first.
    fn packed(&mut self, parts: &[usize]) -> Vec<FactorId> {
        let mut by_part = BTreeMap::<_, Vec<_>>::new();
        for node in self.shuffled() {
            by_part.entry(parts[node]).or_default().push(node);
        }
        let mut by_part: Vec<_> = by_part.into_values().collect();
        self.random.shuffle(&mut by_part);
        by_part.sort_by_key(|nodes| nodes.len() < self.shape.nodes);
        by_part.concat()
    }

    fn bring_forward(&mut self, culprit: Culprit, order: &mut [FactorId]) {
        let needed = match culprit {
            Culprit::Pair(nodes) => nodes.to_vec(),
            Culprit::Factor(_) => {
                let mut bringers = order.to_vec();
                bringers.retain(|&node| self.wide.brings(node, culprit));
                self.random.choice(bringers).into_iter().collect()
            }
        };
        order.sort_by_key(|node| !needed.contains(node));
    }

    fn leave_out(&mut self, culprit: Culprit, order: &mut Vec<FactorId>) {
        let culprit = match culprit {
            // Either may stay, which shows that it does no harm alone.
            Culprit::Pair(nodes) => Culprit::Factor(nodes[self.random.usize(..2)]),
            Culprit::Factor(_) => culprit,
        };
        order.retain(|&node| !self.wide.brings(node, culprit));
    }

    fn risk_of_node(&self, node: FactorId) -> f64 {
        let cards = self.wide.pool.nodes[node].cards.iter();
        let of_cards = cards
            .map(|card| self.risk_of_card(card))
            .fold(0.0, f64::max);
        self.wide.beliefs.weight_of(node) + of_cards
    }
}
