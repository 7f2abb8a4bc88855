//! The ways in which a trial on one node could be run.

use fleet_proto::{Gpu, ReproduceSpec};

use crate::Evidence;
use crate::experiment::placement::settings;
use crate::experiment::{Placement, Share, nodes};

/// No more nodes are added past this many, which is far more than the trials of a run can cover.
const MOST_PLACEMENTS: usize = 1024;

/// Every placement: those that start at each node's first card, then at its second, and so on.
pub(super) fn all<'a>(spec: &ReproduceSpec, evidence: &'a Evidence) -> Vec<Placement<'a>> {
    let settings = settings(spec);
    let heating: &[bool] = if spec.heat { &[false, true] } else { &[false] };
    let mut by_start = Vec::new();
    for node in nodes::ranked(spec, evidence) {
        if by_start.len() >= MOST_PLACEMENTS {
            break;
        }
        for group in groups(&node.cards, spec.gpus.max(1) as usize) {
            for varied in &settings {
                for &heat_first in heating {
                    let share = Share {
                        node: node.inventory,
                        gpus: group.gpus.clone(),
                    };
                    let placement = Placement {
                        shares: vec![share],
                        varied: varied.clone(),
                        heat_first,
                        sanitize: false,
                    };
                    by_start.push((group.start, placement));
                }
            }
        }
    }
    by_start.sort_by_key(|(start, _)| *start);
    by_start
        .into_iter()
        .map(|(_, placement)| placement)
        .collect()
}

/// Neighbouring cards of one node, where the last card's neighbour is the first.
struct Group<'a> {
    /// The position of the card that it starts at.
    start: usize,
    gpus: Vec<&'a Gpu>,
}

/// The groups of the size asked for, of half that size, and so on down to single cards. So any two
/// cards are apart in some of them.
fn groups<'a>(cards: &[&'a Gpu], mut size: usize) -> Vec<Group<'a>> {
    let mut groups = Vec::new();
    while size > 0 {
        let starts = if size == cards.len() { 1 } else { cards.len() };
        for start in 0..starts {
            let from_start = cards.iter().copied().cycle().skip(start);
            let mut gpus: Vec<_> = from_start.take(size).collect();
            gpus.sort_by_key(|gpu| gpu.index);
            groups.push(Group { start, gpus });
        }
        size /= 2;
    }
    groups
}
