//! When several cards are unwell alike, looks for what they share: a label, a driver, a room or a box.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use fleet_proto::{Gpu, Inventory};

use super::Case;
use crate::Target;

/// Two bad cards on two nodes may well be chance.
const FEWEST_ACROSS_NODES: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Shared {
    /// It is one card.
    Nothing,
    Node,
    /// The node or not: none of its other cards did better, and none is unwell in quite this way.
    PerhapsNode,
    /// A label, the driver or the VBIOS, with its value.
    Factor(String, String),
    /// They are most of the run.
    Run,
}

pub struct Company<'t, 'a> {
    pub shared: Shared,
    pub cards: Vec<&'t Target<'a>>,
    /// How many cards share that, well or unwell.
    pub among: usize,
}

/// What could make cards unwell in one way.
#[derive(Clone, Copy, PartialEq)]
pub enum Factors {
    Labels,
    LabelsAndVersions,
}

impl Factors {
    fn of<'a>(self, node: &'a Inventory, gpu: &'a Gpu) -> impl Iterator<Item = (&'a str, &'a str)> {
        let versions = [("driver", node.driver_version()), ("vbios", &gpu.vbios)];
        let versions = versions
            .into_iter()
            .filter(move |_| self == Self::LabelsAndVersions);
        // A label may say the same.
        let versions = versions
            .filter(|&(name, value)| node.labels.get(name).is_none_or(|label| label != value));
        node.labels
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .chain(versions)
    }
}

fn spans_nodes(cards: &[&Target<'_>]) -> bool {
    cards.len() >= FEWEST_ACROSS_NODES
        && cards
            .iter()
            .any(|card| card.node.name() != cards[0].node.name())
}

/// Sorts `unwell`, which are in the order of their nodes, by what they share.
///
/// They are set against every card that `is_like` them on a node that was loaded, in the run or not. Otherwise a retest
/// of only the unwell cards would find that all cards are unwell. `does_better` says whether a neighbour, which comes
/// first, shows that an unwell card's node is not to blame.
pub fn sort<'t, 'a>(
    case: &Case<'_>,
    mut unwell: Vec<&'t Target<'a>>,
    factors: Factors,
    is_like: impl Fn(&Gpu) -> bool,
    does_better: impl Fn(&Target<'_>, &Target<'_>) -> bool,
) -> Vec<Company<'t, 'a>> {
    let mut companies = Vec::new();
    if unwell.is_empty() {
        return companies;
    }
    if spans_nodes(&unwell) {
        let loaded = case
            .evidence
            .nodes
            .values()
            .filter(|node| node.attempts.iter().any(|it| it.gpu().is_some()));
        let cards =
            loaded.flat_map(|node| node.inventory.gpus.iter().map(|gpu| (&node.inventory, gpu)));
        let all: Vec<_> = cards.filter(|(_, gpu)| is_like(gpu)).collect();
        // A factor that nearly all cards share explains nothing.
        if 10 * unwell.len() < 9 * all.len() {
            companies = by_best_factor(&unwell, &all, factors);
        }
        let explained: HashSet<_> = companies
            .iter()
            .flat_map(|it| &it.cards)
            .map(|card| &card.id)
            .collect();
        unwell.retain(|card| !explained.contains(&card.id));
        let others = all
            .len()
            .saturating_sub(companies.iter().map(|it| it.among).sum());
        if spans_nodes(&unwell) && 2 * unwell.len() > others {
            companies.push(Company {
                shared: Shared::Run,
                cards: std::mem::take(&mut unwell),
                among: others,
            });
        }
    }
    let by_node: HashMap<_, _> = case
        .nodes()
        .map(|(node, targets)| (node.name(), targets))
        .collect();
    let has_no_witness = |card: &&Target<'_>| {
        let is_neighbour = |other: &&Target<'_>| {
            other.id != card.id
                && other.gpu.as_ref().is_some_and(&is_like)
                && other.attempts().next().is_some()
        };
        let mut neighbours = by_node[card.node.name()]
            .iter()
            .filter(is_neighbour)
            .peekable();
        neighbours.peek().is_some() && !neighbours.any(|other| does_better(other, card))
    };
    for cards in unwell.chunk_by(|left, right| left.node.name() == right.node.name()) {
        let among = cards[0]
            .node
            .inventory
            .gpus
            .iter()
            .filter(|gpu| is_like(gpu))
            .count();
        if cards.len() > 1 && 2 * cards.len() > among {
            companies.push(Company {
                shared: Shared::Node,
                cards: cards.into(),
                among,
            });
        } else if cards.iter().all(has_no_witness) {
            companies.push(Company {
                shared: Shared::PerhapsNode,
                cards: cards.into(),
                among,
            });
        } else {
            companies.extend(cards.iter().map(|&card| Company {
                shared: Shared::Nothing,
                cards: vec![card],
                among: 1,
            }));
        }
    }
    companies
}

/// The groups of the one factor that explains the most. In a group three cards of four are unwell, and outside it at
/// most half.
fn by_best_factor<'t, 'a>(
    unwell: &[&'t Target<'a>],
    all: &[(&Inventory, &Gpu)],
    factors: Factors,
) -> Vec<Company<'t, 'a>> {
    let mut sizes = BTreeMap::<_, usize>::new();
    for factor in all.iter().flat_map(|(node, gpu)| factors.of(node, gpu)) {
        *sizes.entry(factor).or_default() += 1;
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &card in unwell {
        for factor in card
            .gpu
            .iter()
            .flat_map(|gpu| factors.of(&card.node.inventory, gpu))
        {
            groups.entry(factor).or_default().push(card);
        }
    }
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for ((name, value), cards) in groups {
        let among = sizes.get(&(name, value)).copied().unwrap_or(0);
        let outside = all.len().saturating_sub(among);
        let stands_out = outside > 0 && 2 * (unwell.len() - cards.len()) <= outside;
        if stands_out && spans_nodes(&cards) && 4 * cards.len() >= 3 * among {
            by_name.entry(name).or_default().push(Company {
                shared: Shared::Factor(name.into(), value.into()),
                cards,
                among,
            });
        }
    }
    let fit = |companies: &Vec<Company<'_, '_>>| {
        let explained: usize = companies.iter().map(|it| it.cards.len()).sum();
        let taken_in: usize = companies.iter().map(|it| it.among).sum();
        (explained, std::cmp::Reverse((taken_in, companies.len())))
    };
    by_name.into_values().max_by_key(fit).unwrap_or_default()
}

impl Company<'_, '_> {
    pub fn nodes(&self) -> Vec<String> {
        let names: BTreeSet<_> = self
            .cards
            .iter()
            .map(|card| card.node.name().to_owned())
            .collect();
        names.into_iter().collect()
    }

    pub fn devices(&self) -> Vec<String> {
        self.cards.iter().map(|card| card.id.clone()).collect()
    }

    pub fn follows(&self) -> Vec<String> {
        match &self.shared {
            Shared::Nothing => vec!["device".into()],
            Shared::Node | Shared::PerhapsNode => vec!["node".into()],
            Shared::Factor(name, _) => vec![name.clone()],
            Shared::Run => Vec::new(),
        }
    }

    /// "6 of the 8 cards with rack r1".
    pub fn describe(&self) -> String {
        let place = match &self.shared {
            Shared::Nothing | Shared::Node | Shared::PerhapsNode => {
                format!("of {}", self.cards[0].node.name())
            }
            Shared::Factor(name, value) => format!("with {name} {value}"),
            Shared::Run => "in this run".into(),
        };
        match self.cards.len() {
            unwell if unwell >= self.among => format!("All {unwell} cards {place}"),
            unwell => format!("{unwell} of the {} cards {place}", self.among),
        }
    }
}
