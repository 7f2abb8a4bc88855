//! Tells what within a node a fault is in: one card, a few, or the node as a whole.

use std::collections::BTreeMap;

use fleet_proto::outcome::Result as RunResult;

use super::scan::{Lead, PROVEN, Scan};
use super::votes::Totals;
use super::{Culprit, Fault, Symptom, TOLD_APART};
use crate::attribution::{Count, Kind, LEAST_RATIO, Looks, Mark, contrast};

/// Odds of 10 to 1, as a log, tell a card from its node. The burn-in that follows tests both.
const CARD_OR_NODE: f64 = 2.3;
/// Heat is named at odds of 1,000 to 1, as a log, which also pays for the choice of a temperature.
const HEAT_MATTERS: f64 = 6.9;

impl Scan<'_> {
    /// Whom a lead points to. There is more than one only where several cards are each at fault.
    pub(super) fn culprits(&self, lead: &Lead) -> Vec<Culprit> {
        let of_node = self.runs_that_tell_cards_apart(lead);
        let mut cards = self.cards_in(lead.node).to_vec();
        cards.retain(|&card| of_node.iter().any(|&run| self.runs.used(run, card)));
        let Some((first, _)) = self.worst_card(&cards, &of_node) else {
            return vec![Culprit::Node];
        };
        let for_card = self.odds_against_node(&[first], &cards, &of_node);
        if for_card < CARD_OR_NODE
            && let Some(several) = self.several_bad_cards(first, &cards, &of_node)
        {
            return several.into_iter().map(Culprit::Card).collect();
        }
        if for_card <= -CARD_OR_NODE {
            return vec![Culprit::Node];
        }
        let (of_card, _) = self.split_by_cards(&of_node, &[first]);
        let is_twin = |&other: &Mark| other != first && !self.is_told_from(first, &of_card, other);
        let culprit = if cards.iter().any(is_twin) {
            Culprit::CardsTogether
        } else if for_card < CARD_OR_NODE {
            Culprit::CardOrNode(first)
        } else {
            Culprit::Card(first)
        };
        vec![culprit]
    }

    /// The node's runs while the fault lasted. One that names no card would pass for another card's,
    /// so those are left out where the rest single out a card by themselves.
    fn runs_that_tell_cards_apart(&self, lead: &Lead) -> Vec<u32> {
        let of_node = self.open_runs_during(lead.node, &lead.runs);
        let mut with_cards = of_node.clone();
        with_cards.retain(|&run| !self.runs.cards_of(run).is_empty());
        if with_cards.len() == of_node.len() {
            return of_node;
        }
        let cards = self.cards_in(lead.node);
        let is_singled_out = |(card, log_odds): (Mark, f64)| {
            log_odds >= PROVEN
                && self.odds_against_node(&[card], cards, &with_cards) >= CARD_OR_NODE
        };
        if self
            .worst_card(cards, &with_cards)
            .is_some_and(is_singled_out)
        {
            with_cards
        } else {
            of_node
        }
    }

    fn is_told_from(&self, place: Mark, listed: &[u32], rival: Mark) -> bool {
        self.odds_against_rival(place, listed, rival) >= TOLD_APART
    }

    /// The log of the odds that a place has the fault in these runs, against a rival having it.
    pub(super) fn odds_against_rival(&self, place: Mark, listed: &[u32], rival: Mark) -> f64 {
        let mut own_runs = listed.to_vec();
        let mut rival_runs = self.open_runs_during(rival, listed);
        // A crash that both met says the same of each.
        if self.testimony.symptom() == Symptom::Crash {
            return self.testimony.log_odds(place, listed)
                - self.testimony.log_odds(rival, &rival_runs);
        }
        // A run that both had may fall into unlike witnesses, so it is left out.
        own_runs.retain(|&run| !self.runs.used(run, rival));
        rival_runs.retain(|&run| !self.runs.used(run, place));
        let hypothesis = self.totals(place, listed).best_hypothesis();
        self.totals(place, &own_runs).on(hypothesis)
            - self.totals(rival, &rival_runs).on(hypothesis)
    }

    /// The runs that used any of these cards, and those that used none.
    fn split_by_cards(&self, listed: &[u32], cards: &[Mark]) -> (Vec<u32>, Vec<u32>) {
        let used_any = |&run: &u32| cards.iter().any(|&card| self.runs.used(run, card));
        listed.iter().copied().partition(used_any)
    }

    /// The card whose runs among these speak most strongly for a fault, with the log of those odds.
    fn worst_card(&self, cards: &[Mark], listed: &[u32]) -> Option<(Mark, f64)> {
        let with_odds = |&card: &Mark| {
            let (of_card, _) = self.split_by_cards(listed, &[card]);
            (card, self.totals(card, &of_card).log_odds())
        };
        let scored = cards.iter().map(with_odds);
        scored.max_by(|(_, left), (_, right)| left.total_cmp(right))
    }

    /// The log of the odds that only the chosen cards have the fault, against the whole node.
    fn odds_against_node(&self, chosen: &[Mark], cards: &[Mark], of_node: &[u32]) -> f64 {
        let (inside, rest) = self.split_by_cards(of_node, chosen);
        let card = chosen[0];
        let node = self.runs.node_of(card).unwrap_or(card);
        let against_node = |of_chosen: Totals, of_rest: Totals| {
            of_chosen.log_odds() - of_chosen.with(&of_rest).log_odds()
        };
        let by_votes = against_node(self.totals(card, &inside), self.totals(node, &rest));
        // The votes make little of short passes, which are most of what clears the other cards.
        let of_chosen = self.testimony.totals_by_number(card, &inside);
        let by_number = match of_chosen.zip(self.testimony.totals_by_number(node, &rest)) {
            Some((of_chosen, of_rest)) => against_node(of_chosen, of_rest),
            None => by_votes,
        };
        let choices = chosen.len() as f64 * (cards.len() as f64).ln();
        by_votes.max(by_number) - choices
    }

    /// Up to half of a node's cards, if each fails without the others and the rest are sound.
    fn several_bad_cards(&self, first: Mark, cards: &[Mark], of_node: &[u32]) -> Option<Vec<Mark>> {
        let mut chosen = vec![first];
        while 2 * (chosen.len() + 1) <= cards.len() {
            let (_, rest) = self.split_by_cards(of_node, &chosen);
            let (next, log_odds) = self.worst_card(cards, &rest)?;
            if log_odds < PROVEN {
                return None;
            }
            chosen.push(next);
            if self.odds_against_node(&chosen, cards, of_node) >= PROVEN {
                let fails_alone = |&card: &Mark| self.fails_without_others(card, &chosen, of_node);
                return chosen.iter().all(fails_alone).then_some(chosen);
            }
        }
        None
    }

    fn fails_without_others(&self, card: Mark, chosen: &[Mark], of_node: &[u32]) -> bool {
        let others: Vec<Mark> = chosen
            .iter()
            .copied()
            .filter(|&other| other != card)
            .collect();
        let (_, without_others) = self.split_by_cards(of_node, &others);
        let (alone, _) = self.split_by_cards(&without_others, &[card]);
        let is_told_apart = |&other: &Mark| other == card || self.is_told_from(card, &alone, other);
        let mut cards = self
            .runs
            .node_of(card)
            .into_iter()
            .flat_map(|node| self.cards_in(node));
        self.totals(card, &alone).log_odds() >= PROVEN
            && cards.all(|other| others.contains(other) || is_told_apart(other))
    }

    /// The temperature from which the culprit fails, if it does far less often below that.
    pub(super) fn hot_from(&self, fault: &Fault) -> Option<Mark> {
        let table = self.runs.table;
        let axis = table.axis_of_kind(Kind::Heat)?;
        if fault.symptom != Symptom::Failure || !axis.is_ordered() {
            return None;
        }
        let mut by_level = BTreeMap::<Mark, Count>::new();
        for &run in &fault.runs {
            let is_hit = self.testimony.is_hit(run, fault.place());
            let is_counted = is_hit || self.runs.get(run).result == RunResult::Pass;
            if let (true, [level]) = (is_counted, table.marks_in(run, &axis.marks)) {
                *by_level.entry(*level).or_default() += Count::of_one(is_hit);
            }
        }
        let all: Count = by_level.values().copied().sum();
        // Retries are as hot as each other, so only as many runs count as there are witnesses.
        let strength = fault.tally.witnesses as f64 / fault.runs.len() as f64;
        let mut hot = Count::default();
        let mut best = None;
        let mut odds_to_beat = HEAT_MATTERS;
        for (&level, &count) in by_level.iter().rev() {
            hot += count;
            let cool = all - hot;
            let log_odds = strength * contrast(hot, cool, Looks::Once);
            if log_odds > odds_to_beat && hot.rate() >= LEAST_RATIO * cool.rate() {
                odds_to_beat = log_odds;
                best = Some(level);
            }
        }
        best
    }
}
