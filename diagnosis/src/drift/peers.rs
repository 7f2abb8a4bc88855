//! The change that a card shares with its peers, such as that of a warm room or a new driver.

use std::collections::HashMap;

use fleet_proto::usual::Figure;

use super::{Sample, usual};

/// Cards whose changes can be set against each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Group<'a> {
    /// `None` stands for the whole run.
    node: Option<&'a str>,
    setup: u64,
    software: u32,
    /// That of the baseline. Peers that have already had the new driver cannot show what it does.
    earlier_software: u32,
    figure: Figure,
}

/// What the other cards of a group have in common.
#[derive(Clone, Copy)]
pub(super) struct Shared {
    /// The median of their changes, each from its own baseline.
    pub worse_by: f32,
    /// How many they are.
    pub peers: usize,
    /// Whether they are in the card's own node, and so breathe the same air.
    pub is_of_its_node: bool,
}

/// The changes of each group's cards, in rising order.
pub(super) struct Peers<'a>(HashMap<Group<'a>, Vec<f32>>);

/// A card's group in its node, and its group in the whole run.
fn groups_of<'a>(sample: &Sample<'a>, figure: Figure) -> [Group<'a>; 2] {
    [Some(sample.node), None].map(|node| Group {
        node,
        setup: sample.setup,
        software: sample.software,
        earlier_software: sample
            .baseline
            .map_or(sample.software, |baseline| baseline.software),
        figure,
    })
}

fn change_of(sample: &Sample<'_>, figure: Figure) -> Option<f32> {
    let change = usual::worse_by(sample.usual(figure)?, sample.value(figure)?);
    change.is_finite().then_some(change)
}

impl<'a> Peers<'a> {
    pub(super) fn of(samples: &[Sample<'a>]) -> Self {
        let mut changes = HashMap::<_, Vec<_>>::new();
        for sample in samples {
            for &(figure, _) in &sample.values {
                for group in groups_of(sample, figure) {
                    let of_group = changes.entry(group).or_default();
                    of_group.extend(change_of(sample, figure));
                }
            }
        }
        for of_group in changes.values_mut() {
            of_group.sort_by(f32::total_cmp);
        }
        Self(changes)
    }

    /// What the other cards of its node share or, if it has none, the other cards of the run.
    pub(super) fn shared(&self, sample: &Sample<'a>, figure: Figure) -> Option<Shared> {
        let own = change_of(sample, figure);
        let of_group = |group: Group<'a>| {
            let changes = self.0.get(&group)?;
            Some(Shared {
                worse_by: median_without(changes, own)?,
                peers: changes.len() - usize::from(own.is_some()),
                is_of_its_node: group.node.is_some(),
            })
        };
        groups_of(sample, figure).into_iter().find_map(of_group)
    }
}

/// The median of sorted values, with one that equals `own` left out. Of the two in the middle, it
/// is the greater, which excuses more.
fn median_without(sorted: &[f32], own: Option<f32>) -> Option<f32> {
    let Some(own) = own else {
        return sorted.get(sorted.len() / 2).copied();
    };
    let middle = sorted.len().checked_sub(1)? / 2;
    let own_position = sorted.partition_point(|&value| value < own);
    let position = middle + usize::from(own_position <= middle);
    sorted.get(position).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaving_a_value_out_gives_the_median_of_the_rest() {
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let count = dice.usize(1..10);
            let mut values: Vec<f32> = (0..count).map(|_| dice.i8(-3..4).into()).collect();
            values.sort_by(f32::total_cmp);
            let mut rest = values.clone();
            let own = rest.remove(dice.usize(..count));
            assert_eq!(
                median_without(&values, Some(own)),
                median_without(&rest, None)
            );
        }
    }
}
