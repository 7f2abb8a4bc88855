//! Decides whose fault it is that cards fall short in speed, PCIe lanes or NVLinks: each card's
//! own, or that of something that they share.

use fleet_proto::{Gpu, hostlist};

use super::case::{ids_of, nodes_of};
use super::clusters::{self, Cluster, Factors, Shared};
use super::{Case, Judgement, counted};
use crate::{Code, Component, Confidence, Finding, Target, Verdict};

/// One way for cards to fall short, and how to word it.
pub(super) struct Shortfall<'s> {
    /// What such cards do, as in "have fewer PCIe lanes".
    pub(super) what: &'s str,
    pub(super) component: Option<Component>,
    /// What to check when many cards share it.
    pub(super) settings: &'s str,
    /// A card's figures, as a line of evidence.
    pub(super) line: &'s dyn Fn(&Target<'_>) -> String,
    /// Whether the first card did better in this than the second.
    pub(super) does_better: &'s dyn Fn(&Target<'_>, &Target<'_>) -> bool,
    /// The finding for a card that falls short alone.
    pub(super) of_card: &'s dyn Fn(&Target<'_>) -> Finding,
}

impl Shortfall<'_> {
    /// Judges cards of one model that fall equally short, while others of that model do not.
    pub(super) fn below_peers(&self, case: &Case<'_>, cards: Vec<&Target<'_>>) -> Vec<Judgement> {
        let Some(model) = cards.first().map(|card| card.model()) else {
            return Vec::new();
        };
        let is_same_model = |gpu: &Gpu| gpu.model == model;
        let factors = Factors::LabelsAndVersions;
        clusters::find(case, cards, factors, is_same_model, self.does_better)
            .iter()
            .map(|cluster| self.of_cluster(cluster))
            .collect()
    }

    /// Judges cards that are far below their rating, when no card of their model does better.
    /// A suite that states its own figure under `expect.KEY` is judged by that instead.
    pub(super) fn below_rating(
        &self,
        case: &Case<'_>,
        cards: &[&Target<'_>],
        key: &str,
    ) -> Option<Judgement> {
        let expect = case.spec.expect.as_ref();
        if cards.is_empty() || expect.is_some_and(|expect| expect.stated.contains_key(key)) {
            return None;
        }
        let summary = format!(
            "Far below the model's rating: {}. No card of that model did better, so this says \
             nothing against any one of them. If it is meant to be so, state expect.{key} in a \
             suite of your own.",
            counted(cards)
        );
        let next_step = self.check_settings(cards);
        let finding = Code::BelowRating.finding(Confidence::Likely, summary, next_step);
        Some(self.of_many(finding, cards, vec!["model".into()]))
    }

    fn of_cluster(&self, cluster: &Cluster<'_, '_>) -> Judgement {
        let (confidence, reasoning) = match cluster.shared {
            Shared::Nothing => {
                let card = cluster.cards[0];
                return Judgement::of_device(card, (self.of_card)(card), Verdict::Suspect);
            }
            Shared::PerhapsNode => (
                Confidence::Possible,
                "No other card there did better, so it may be the node.",
            ),
            Shared::Node | Shared::Factor { .. } | Shared::Run => (
                Confidence::Likely,
                "They fall equally short, which points at what they share.",
            ),
        };
        let summary = format!(
            "{} {} than others of their model. {reasoning}",
            cluster.describe(),
            self.what
        );
        let next_step = self.check_settings(&cluster.cards);
        let finding = Code::HeldBackTogether.finding(confidence, summary, next_step);
        self.of_many(finding, &cluster.cards, cluster.follows())
    }

    fn check_settings(&self, cards: &[&Target<'_>]) -> String {
        format!(
            "Replace no card. On {}, check {}. Then test again.",
            hostlist::fold(nodes_of(cards)),
            self.settings
        )
    }

    /// Names the cards' nodes, cites each card's figures, and leaves the cards untested.
    fn of_many(
        &self,
        mut finding: Finding,
        cards: &[&Target<'_>],
        follows: Vec<String>,
    ) -> Judgement {
        finding.nodes = nodes_of(cards);
        finding.follows = follows;
        finding.component = self.component;
        let lines = cards
            .iter()
            .map(|card| format!("{}: {}", card.id, (self.line)(card)));
        Judgement {
            finding: finding.citing(lines),
            verdict: Verdict::Untested,
            devices: ids_of(cards),
        }
    }
}
