//! Builds the groups of one wave. For each, it draws a few orders of the free nodes, takes the first
//! nodes of each order, and keeps the group that would teach the most.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::accounts::Culprit;
use super::choice::Aim;
use super::pool::{Factor, FactorId, PoolCard};
use super::{Wide, is_explained};
use crate::experiment::placement::{self, Shape};
use crate::experiment::{CLEAN_ON_A_SUSPECT, CLEAN_ON_EACH, Placement, SUSPECTS_HEAD_START, Share};

/// A culprit can be in only one trial of a wave. More controls than this beside it would use up the
/// trials.
const MOST_IN_A_WAVE_WITH_CONTROLS: usize = 4;
/// While a card is sought, one trial in this many is a control without its node.
const TRIALS_A_CONTROL: usize = 4;
/// Groups are packed by this many labels, those that the failures most likely follow.
const LABELS_PACKED: usize = 3;

/// Which side of a culprit a trial is on.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    With,
    Without,
}

impl Side {
    fn of(culprit: Culprit, factors: &[FactorId]) -> Self {
        if culprit.is_in(factors) {
            Self::With
        } else {
            Self::Without
        }
    }

    fn other(self) -> Self {
        match self {
            Self::With => Self::Without,
            Self::Without => Self::With,
        }
    }
}

/// The values of the varied variables, and whether the cards are heated.
type Variant = (BTreeMap<String, String>, bool);

pub(super) struct Groups<'w, 'a> {
    wide: &'w Wide<'a>,
    shape: Shape,
    /// The nodes that no trial of this wave has yet.
    free: Vec<FactorId>,
    /// How many trials have had each factor.
    tries: Vec<u32>,
    variants: Vec<Variant>,
    /// How many trials there are, with those of this wave.
    trial_count: usize,
    /// Its seed is the number of trials, so the same evidence always gives the same plan.
    random: Rng,
}

impl<'w, 'a> Groups<'w, 'a> {
    pub(super) fn new(wide: &'w Wide<'a>, shape: Shape, free: Vec<FactorId>) -> Self {
        let mut tries = vec![0; wide.pool.factors.len()];
        for trial in wide
            .trials
            .iter()
            .filter(|trial| trial.placement.shape() == shape)
        {
            for factor in wide.pool.factors_of(&trial.placement) {
                tries[factor] += 1;
            }
        }
        let mut variants = Vec::new();
        for varied in placement::settings(wide.spec) {
            variants.push((varied.clone(), false));
            if wide.spec.heat {
                variants.push((varied, true));
            }
        }
        Self {
            wide,
            shape,
            free,
            tries,
            variants,
            trial_count: wide.trials.len(),
            random: Rng::with_seed(wide.trials.len() as u64),
        }
    }

    /// Up to `most` groups that share no node.
    pub(super) fn wave(mut self, mut aim: Aim, most: usize) -> Vec<Placement<'a>> {
        let most = match aim {
            Aim::Test(_) | Aim::FindCard(_) => most.min(MOST_IN_A_WAVE_WITH_CONTROLS),
            _ => most,
        };
        let mut wave = Vec::new();
        while wave.len() < most {
            let Some(placement) = self.group_for(aim, wave.is_empty()) else {
                break;
            };
            let taken = self.wide.pool.factors_of(&placement);
            self.free.retain(|node| !taken.contains(node));
            self.trial_count += 1;
            wave.push(placement);
            if matches!(aim, Aim::FollowHint(_)) {
                aim = Aim::Learn;
            }
        }
        wave
    }

    fn group_for(&mut self, aim: Aim, is_first: bool) -> Option<Placement<'a>> {
        match aim {
            Aim::Sweep => self.sweep(),
            Aim::Sample => self.least_tried(false),
            Aim::Learn => self.most_informative(None),
            Aim::Spread => self.away_from_cover(),
            Aim::FollowHint(node) => {
                self.most_informative(Some((Culprit::Factor(node), Side::With)))
            }
            Aim::Test(culprit) => {
                let side = if is_first {
                    self.side_in_turn(culprit)
                } else {
                    Side::With
                };
                self.most_informative(Some((culprit, side)))
                    .or_else(|| self.most_informative(Some((culprit, side.other()))))
            }
            Aim::FindCard(node) if is_first => self.tell_cards_apart(node),
            Aim::FindCard(_) => None,
        }
    }

    /// A side by lot, but never the same three times running. Strict turns could fall in with a job
    /// that fails every second time.
    fn side_in_turn(&mut self, culprit: Culprit) -> Side {
        let side_of = |position: usize| {
            let sample = self.wide.samples.iter().nth_back(position)?;
            Some(Side::of(culprit, &sample.factors))
        };
        match (side_of(0), side_of(1)) {
            (Some(last), Some(before)) if last == before => last.other(),
            _ if self.random.bool() => Side::With,
            _ => Side::Without,
        }
    }

    /// A group for the nodes that have not had their share of trials, while nothing has failed.
    fn sweep(&mut self) -> Option<Placement<'a>> {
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
    pub(super) fn least_tried(&mut self, suspects_first: bool) -> Option<Placement<'a>> {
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

    fn away_from_cover(&mut self) -> Option<Placement<'a>> {
        let cover = &self.wide.beliefs.cover;
        let mut order = self.shuffled();
        // If the group cannot do without them all, it does without the commonest.
        let place_in_cover = |node: &FactorId| cover.iter().rev().position(|other| other == node);
        order.sort_by_key(place_in_cover);
        self.placement(&order, None)
    }

    /// The best of a few groups, all on one side of a culprit if that is `wanted`.
    fn most_informative(&mut self, wanted: Option<(Culprit, Side)>) -> Option<Placement<'a>> {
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

    /// The free nodes at random, from the safest, with some of the riskiest before those, and packed
    /// by labels.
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

    /// Gives a proven node half of its likeliest cards, among nodes that have passed.
    fn tell_cards_apart(&mut self, node: FactorId) -> Option<Placement<'a>> {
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

    /// The free nodes that bring no proven culprit, at random.
    fn shuffled(&mut self) -> Vec<FactorId> {
        let mut nodes = self.wide.without_culprits(&self.free);
        self.random.shuffle(&mut nodes);
        nodes
    }

    /// The weight of the accounts by which this card makes a trial fail, whatever its node does.
    fn risk_of_card(&self, card: &PoolCard<'_>) -> f64 {
        let factors = card.shared.iter().chain([&card.factor]);
        factors
            .map(|&factor| self.wide.beliefs.weight_of(factor))
            .sum()
    }

    fn risk_of_node(&self, node: FactorId) -> f64 {
        let cards = self.wide.pool.nodes[node].cards.iter();
        let of_cards = cards
            .map(|card| self.risk_of_card(card))
            .fold(0.0, f64::max);
        self.wide.beliefs.weight_of(node) + of_cards
    }

    /// The first nodes of an order with their riskiest cards, and a variant by lot. It gives `None` if
    /// no variant puts the trial on the `wanted` side and keeps it free of proven culprits.
    fn placement(
        &mut self,
        order: &[FactorId],
        wanted: Option<(Culprit, Side)>,
    ) -> Option<Placement<'a>> {
        let mut risks = BTreeMap::new();
        for &node in order.iter().take(self.shape.nodes) {
            let cards = self.wide.pool.nodes[node].cards.iter();
            risks.extend(cards.map(|card| (card.factor, self.risk_of_card(card))));
        }
        let shares = self.shares(order, |cards| {
            cards.sort_by(|left, right| risks[&right.factor].total_cmp(&risks[&left.factor]));
        })?;
        self.random.shuffle(&mut self.variants);
        let mut placements = self
            .variants
            .iter()
            .map(|variant| placed(shares.clone(), variant));
        placements.find(|placement| {
            let factors = self.wide.pool.factors_of(placement);
            let is_as_wanted =
                wanted.is_none_or(|(culprit, side)| Side::of(culprit, &factors) == side);
            is_as_wanted && !is_explained(&self.wide.proven, &factors)
        })
    }

    /// The first nodes of an order, each with the cards that `prefer` puts first. Their ranks follow
    /// their names, as under a scheduler.
    fn shares(
        &mut self,
        order: &[FactorId],
        prefer: impl Fn(&mut Vec<&PoolCard<'a>>),
    ) -> Option<Vec<Share<'a>>> {
        let mut nodes = order.get(..self.shape.nodes)?.to_vec();
        nodes.sort_unstable();
        let mut shares = Vec::new();
        for node in nodes {
            let node = &self.wide.pool.nodes[node];
            let mut cards: Vec<_> = node.cards.iter().collect();
            self.random.shuffle(&mut cards);
            prefer(&mut cards);
            cards.truncate(self.shape.cards);
            cards.sort_by_key(|card| card.gpu.index);
            shares.push(Share {
                node: node.inventory,
                gpus: cards.into_iter().map(|card| card.gpu).collect(),
            });
        }
        Some(shares)
    }
}

fn placed<'a>(shares: Vec<Share<'a>>, (varied, heat_first): &Variant) -> Placement<'a> {
    Placement {
        shares,
        varied: varied.clone(),
        heat_first: *heat_first,
        sanitize: false,
    }
}
