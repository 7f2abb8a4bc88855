//! Builds the groups of one wave. Each is the first nodes of some order of the free ones.

mod halving;
mod informative;
mod sweep;

use std::collections::BTreeMap;

use fastrand::Rng;

use super::accounts::Culprit;
use super::choice::Aim;
use super::pool::{FactorId, PoolCard};
use super::{Wide, is_explained};
use crate::experiment::placement::{self, Shape};
use crate::experiment::{Placement, Share};

/// A culprit can be in only one trial of a wave. More controls than this beside it would use up the
/// trials.
const MOST_IN_A_WAVE_WITH_CONTROLS: usize = 4;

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
            Aim::Avoid(_) | Aim::Test(_) | Aim::FindCard(_) => {
                most.min(MOST_IN_A_WAVE_WITH_CONTROLS)
            }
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
            Aim::Avoid(factor) => {
                self.most_informative(Some((Culprit::Factor(factor), Side::Without)))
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
