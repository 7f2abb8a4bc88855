//! Whose fault it is that cards fall short in speed, lanes or NVLinks: each one's own, or that of what they share.

use fleet_proto::hostlist;

use super::company::{self, Factors, Shared};
use super::{Case, Judgement, counted};
use crate::{Component, Confidence, Finding, Target, Verdict, codes};

/// One way to fall short.
pub struct Shortfall<'s> {
    /// "have fewer PCIe lanes".
    pub what: &'s str,
    pub component: Option<Component>,
    /// What to check where many cards share it.
    pub settings: &'s str,
    /// A card's figures.
    pub line: &'s dyn Fn(&Target<'_>) -> String,
    /// Whether the first card did better in it than the second.
    pub does_better: &'s dyn Fn(&Target<'_>, &Target<'_>) -> bool,
    /// The finding for a card that is alone in it.
    pub of_card: &'s dyn Fn(&Target<'_>) -> Finding,
}

impl Shortfall<'_> {
    fn of_many(&self, finding: Finding, cards: &[&Target<'_>], follows: Vec<String>) -> Judgement {
        let mut nodes: Vec<String> = cards.iter().map(|card| card.node.name().into()).collect();
        nodes.dedup();
        let next_step = format!(
            "Replace no card. On {}, check {}. Then test again.",
            hostlist::fold(&nodes),
            self.settings
        );
        let finding = Finding {
            nodes,
            follows,
            next_step,
            component: self.component,
            ..finding
        };
        Judgement {
            finding: finding.citing(
                cards
                    .iter()
                    .map(|card| format!("{}: {}", card.id, (self.line)(card))),
            ),
            verdict: Verdict::Untested,
            devices: cards.iter().map(|card| card.id.clone()).collect(),
        }
    }

    /// For cards of one model that fall short alike, while others of it do not.
    pub fn beside_better(&self, case: &Case<'_>, cards: Vec<&Target<'_>>) -> Vec<Judgement> {
        let Some(model) = cards.first().map(|card| card.model()) else {
            return Vec::new();
        };
        let companies = company::sort(
            case,
            cards,
            Factors::LabelsAndVersions,
            |gpu| gpu.model == model,
            self.does_better,
        );
        let judge = |company: company::Company<'_, '_>| {
            if company.shared == Shared::Nothing {
                let card = company.cards[0];
                return Judgement::of_device(card, (self.of_card)(card), Verdict::Suspect);
            }
            let (confidence, reason) = match company.shared {
                Shared::PerhapsNode => (
                    Confidence::Possible,
                    ". No other card there did better, so it may be the node.",
                ),
                _ => (
                    Confidence::Likely,
                    ", and all alike. That points at what they share.",
                ),
            };
            let summary = format!(
                "{} {} than others of their model{reason}",
                company.describe(),
                self.what
            );
            self.of_many(
                codes::HELD_BACK_TOGETHER.finding(confidence, summary, ""),
                &company.cards,
                company.follows(),
            )
        };
        companies.into_iter().map(judge).collect()
    }

    /// For cards that are far below their rating, with none of their model that is not.
    /// `key` is how a suite states the figure to expect instead.
    pub fn below_rating(
        &self,
        case: &Case<'_>,
        cards: &[&Target<'_>],
        key: &str,
    ) -> Option<Judgement> {
        if cards.is_empty()
            || case
                .spec
                .expect
                .as_ref()
                .is_some_and(|expect| expect.stated.contains_key(key))
        {
            return None;
        }
        let summary = format!(
            "Far below the model's rating: {}. No card of that model did better, so this says nothing against any one of \
             them. If it is meant to be so, state expect.{key} in a suite of your own.",
            counted(cards)
        );
        Some(self.of_many(
            codes::BELOW_RATING.finding(Confidence::Likely, summary, ""),
            cards,
            vec!["model".into()],
        ))
    }
}
