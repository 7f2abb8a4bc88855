//! When several cards have the same problem, finds what they share: a node, a label or a version.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use fleet_proto::{Gpu, Inventory};

use super::Case;
use super::case::nodes_of;
use crate::Target;

/// Two bad cards on two nodes may well be chance, so it takes this many.
const FEWEST_ACROSS_NODES: usize = 3;
/// When this share of all cards is affected, no factor can set them apart from the rest.
const NEARLY_ALL_PERCENT: usize = 90;
/// A factor explains the problem only if this share of the cards that have it is affected.
const AFFECTED_IN_A_FACTOR_PERCENT: usize = 75;

/// What the cards of a cluster have in common.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Shared {
    /// The cluster is a single card.
    Nothing,
    /// They are most of the cards of one node.
    Node,
    /// They are a few cards of one node, and none of its other cards did better.
    PerhapsNode,
    /// They have the same value of a label, or the same driver or VBIOS.
    Factor { name: String, value: String },
    /// They are most of the run.
    Run,
}

/// Affected cards that probably have one cause. It is never empty.
pub(super) struct Cluster<'t, 'a> {
    pub(super) shared: Shared,
    pub(super) cards: Vec<&'t Target<'a>>,
    /// How many cards have what they share, affected or not.
    among: usize,
}

/// Which factors could cause the problem.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Factors {
    Labels,
    LabelsAndVersions,
}

impl Factors {
    /// The name and the value of each of a card's factors.
    fn of<'a>(self, node: &'a Inventory, gpu: &'a Gpu) -> impl Iterator<Item = (&'a str, &'a str)> {
        let labels = node.labels.iter();
        let labels = labels.map(|(name, value)| (name.as_str(), value.as_str()));
        let versions = [("driver", node.driver_version()), ("vbios", &gpu.vbios)];
        let versions = versions.into_iter().filter(move |&(name, value)| {
            let repeats_a_label = node.labels.get(name).is_some_and(|label| label == value);
            self == Self::LabelsAndVersions && !repeats_a_label
        });
        labels.chain(versions)
    }
}

/// Sorts `affected` cards, which are in the order of their nodes, into clusters.
///
/// `is_comparable` says which cards could have had the problem too. `does_better(neighbour, card)`
/// says whether a neighbour shows that an affected card's node is not to blame.
pub(super) fn find<'t, 'a>(
    case: &Case<'_>,
    mut affected: Vec<&'t Target<'a>>,
    factors: Factors,
    is_comparable: impl Fn(&Gpu) -> bool,
    does_better: impl Fn(&Target<'_>, &Target<'_>) -> bool,
) -> Vec<Cluster<'t, 'a>> {
    let mut clusters = Vec::new();
    if spans_nodes(&affected) {
        let population = population(case, &is_comparable);
        clusters = take_across_nodes(&mut affected, &population, factors);
    }
    if affected.is_empty() {
        return clusters;
    }

    let targets_by_node: HashMap<_, _> = case
        .nodes()
        .map(|(node, targets)| (node.name(), targets))
        .collect();
    let has_neighbours_but_none_better = |card: &&Target<'_>| {
        let is_neighbour = |other: &&Target<'_>| {
            let was_tested = other.attempts().next().is_some();
            other.id != card.id && other.gpu.as_ref().is_some_and(&is_comparable) && was_tested
        };
        let on_its_node = targets_by_node[card.node.name()].iter();
        let neighbours: Vec<_> = on_its_node.filter(is_neighbour).collect();
        !neighbours.is_empty() && !neighbours.iter().any(|other| does_better(other, card))
    };
    for cards in affected.chunk_by(|left, right| left.node.name() == right.node.name()) {
        let gpus = cards[0].node.inventory.gpus.iter();
        let among = gpus.filter(|gpu| is_comparable(gpu)).count();
        let shared = if cards.len() > 1 && 2 * cards.len() > among {
            Shared::Node
        } else if cards.iter().all(has_neighbours_but_none_better) {
            Shared::PerhapsNode
        } else {
            clusters.extend(cards.iter().copied().map(Cluster::alone));
            continue;
        };
        clusters.push(Cluster {
            shared,
            cards: cards.into(),
            among,
        });
    }
    clusters
}

fn spans_nodes(cards: &[&Target<'_>]) -> bool {
    let is_on_another_node = |card: &&Target<'_>| card.node.name() != cards[0].node.name();
    cards.len() >= FEWEST_ACROSS_NODES && cards.iter().any(is_on_another_node)
}

/// Every comparable card of every node that was loaded, whether the run tested that card or not.
/// Otherwise a retest of only the affected cards would find that all cards are affected.
fn population<'a>(
    case: &Case<'a>,
    is_comparable: impl Fn(&Gpu) -> bool,
) -> Vec<(&'a Inventory, &'a Gpu)> {
    let mut cards = Vec::new();
    for node in case.evidence.nodes.values() {
        if node.attempts.iter().any(|attempt| attempt.gpu().is_some()) {
            let gpus = node.inventory.gpus.iter().filter(|gpu| is_comparable(gpu));
            cards.extend(gpus.map(|gpu| (&node.inventory, gpu)));
        }
    }
    cards
}

/// Takes out of `affected` the cards that share a factor, and the rest if they are most of the run.
fn take_across_nodes<'t, 'a>(
    affected: &mut Vec<&'t Target<'a>>,
    population: &[(&Inventory, &Gpu)],
    factors: Factors,
) -> Vec<Cluster<'t, 'a>> {
    let mut clusters = Vec::new();
    if 100 * affected.len() < NEARLY_ALL_PERCENT * population.len() {
        clusters = by_best_factor(affected, population, factors);
    }
    let clustered = clusters.iter().flat_map(|cluster| &cluster.cards);
    let clustered: HashSet<_> = clustered.map(|card| &card.id).collect();
    affected.retain(|card| !clustered.contains(&card.id));

    let with_those_factors = clusters.iter().map(|cluster| cluster.among).sum();
    let others = population.len().saturating_sub(with_those_factors);
    if spans_nodes(affected) && 2 * affected.len() > others {
        clusters.push(Cluster {
            shared: Shared::Run,
            cards: std::mem::take(affected),
            among: others,
        });
    }
    clusters
}

/// The clusters of the one factor that explains the most cards.
fn by_best_factor<'t, 'a>(
    affected: &[&'t Target<'a>],
    population: &[(&Inventory, &Gpu)],
    factors: Factors,
) -> Vec<Cluster<'t, 'a>> {
    let mut population_by_factor = BTreeMap::<_, usize>::new();
    for (node, gpu) in population {
        for factor in factors.of(node, gpu) {
            *population_by_factor.entry(factor).or_default() += 1;
        }
    }
    let mut affected_by_factor = BTreeMap::<_, Vec<_>>::new();
    for &card in affected {
        let Some(gpu) = &card.gpu else { continue };
        for factor in factors.of(&card.node.inventory, gpu) {
            affected_by_factor.entry(factor).or_default().push(card);
        }
    }

    let mut clusters_by_name = BTreeMap::<_, Vec<_>>::new();
    for (factor, cards) in affected_by_factor {
        let among = population_by_factor.get(&factor).copied().unwrap_or(0);
        let outside = population.len().saturating_sub(among);
        let affected_outside = affected.len() - cards.len();
        let is_rare_outside = outside > 0 && 2 * affected_outside <= outside;
        let is_common_inside = 100 * cards.len() >= AFFECTED_IN_A_FACTOR_PERCENT * among;
        if is_rare_outside && is_common_inside && spans_nodes(&cards) {
            let (name, value) = factor;
            let shared = Shared::Factor {
                name: name.into(),
                value: value.into(),
            };
            clusters_by_name.entry(name).or_default().push(Cluster {
                shared,
                cards,
                among,
            });
        }
    }
    // Among factors that explain as many cards, the one that takes in the fewest others is best.
    let fit = |clusters: &Vec<Cluster<'_, '_>>| {
        let explained: usize = clusters.iter().map(|cluster| cluster.cards.len()).sum();
        let taken_in: usize = clusters.iter().map(|cluster| cluster.among).sum();
        (explained, Reverse(taken_in), Reverse(clusters.len()))
    };
    let best = clusters_by_name.into_values().max_by_key(fit);
    best.unwrap_or_default()
}

impl<'t, 'a> Cluster<'t, 'a> {
    fn alone(card: &'t Target<'a>) -> Self {
        Self {
            shared: Shared::Nothing,
            cards: vec![card],
            among: 1,
        }
    }

    /// The names of its nodes, in alphabetical order.
    pub(super) fn nodes(&self) -> Vec<String> {
        let sorted = BTreeSet::from_iter(nodes_of(&self.cards));
        sorted.into_iter().collect()
    }

    /// The value of `follows` for a finding about it.
    pub(super) fn follows(&self) -> Vec<String> {
        match &self.shared {
            Shared::Nothing => vec!["device".into()],
            Shared::Node | Shared::PerhapsNode => vec!["node".into()],
            Shared::Factor { name, .. } => vec![name.clone()],
            Shared::Run => Vec::new(),
        }
    }

    /// The subject of a sentence, such as "6 of the 8 cards with rack r1".
    pub(super) fn describe(&self) -> String {
        let place = match &self.shared {
            Shared::Nothing | Shared::Node | Shared::PerhapsNode => {
                format!("of {}", self.cards[0].node.name())
            }
            Shared::Factor { name, value } => format!("with {name} {value}"),
            Shared::Run => "in this run".into(),
        };
        let affected = self.cards.len();
        if affected >= self.among {
            format!("All {affected} cards {place}")
        } else {
            format!("{affected} of the {} cards {place}", self.among)
        }
    }
}
