//! The scheduler: first fit from a job's first choice of node, and one job at a time on a card.

use std::ops::Range;

use super::job::{Allocation, Job, Size};
use super::time::Seconds;
use super::world::World;

/// The hardware, and how its cards are handed out.
#[derive(Clone, Copy)]
pub struct Cluster {
    pub nodes: usize,
    pub cards_a_node: usize,
    /// Whether a job gets a node's first free cards, as from Slurm, or those idle for longest.
    pub packs_cards: bool,
}

pub struct Scheduler<'a> {
    world: &'a World,
    /// For each card of each node, when the last job that it was given ends.
    free_from: Vec<Vec<Seconds>>,
    /// The same times for each node, the earliest first.
    sorted_free_from: Vec<Vec<Seconds>>,
}

impl<'a> Scheduler<'a> {
    pub fn new(world: &'a World) -> Self {
        let all_free = vec![vec![0; world.cluster.cards_a_node]; world.cluster.nodes];
        Self {
            world,
            free_from: all_free.clone(),
            sorted_free_from: all_free,
        }
    }

    /// Finds room for a job, now or as soon as there is some.
    ///
    /// A job of many nodes takes as many as are then idle, so it never holds up the queue.
    pub fn place(&self, job: &Job, now: Seconds) -> Allocation {
        let cards = match job.size {
            Size::Cards(cards) => cards,
            Size::Nodes(_) => self.world.cluster.cards_a_node,
        };
        let most_nodes = match job.size {
            Size::Cards(_) => 1,
            Size::Nodes(nodes) => nodes,
        };
        let allowed = job.only_on.clone().unwrap_or(0..self.world.shared_nodes);
        let candidates = in_order_of_choice(allowed, job.first_choice);
        let room_from = |node| self.room_from(node, cards, now);
        let start = if candidates.clone().any(|node| room_from(node) == now) {
            now
        } else {
            candidates.clone().map(room_from).min().unwrap_or(now)
        };
        let nodes: Vec<_> = candidates
            .filter(|&node| self.room_from(node, cards, start) == start)
            .take(most_nodes)
            .collect();
        Allocation {
            start,
            cards: self.free_cards(nodes[0], cards, start),
            nodes,
        }
    }

    /// Keeps the cards from other jobs until `end`.
    pub fn hold(&mut self, allocation: &Allocation, end: Seconds) {
        for &node in &allocation.nodes {
            for &card in &allocation.cards {
                self.free_from[node][card] = end;
            }
            self.sorted_free_from[node].copy_from_slice(&self.free_from[node]);
            self.sorted_free_from[node].sort_unstable();
        }
    }

    /// The first moment from `now` on at which the node is up and has so many free cards.
    fn room_from(&self, node: usize, cards: usize, now: Seconds) -> Seconds {
        let free = self.sorted_free_from[node][cards - 1].max(now);
        self.world.faults.up_from(node, free)
    }

    fn free_cards(&self, node: usize, count: usize, start: Seconds) -> Vec<usize> {
        let free_from = &self.free_from[node];
        let mut cards: Vec<_> = (0..free_from.len())
            .filter(|&card| free_from[card] <= start)
            .collect();
        if !self.world.cluster.packs_cards {
            cards.sort_by_key(|&card| free_from[card]);
        }
        cards.truncate(count);
        cards.sort_unstable();
        cards
    }
}

/// The allowed nodes from the first choice on, and then those before it.
fn in_order_of_choice(
    allowed: Range<usize>,
    first_choice: Option<usize>,
) -> impl Iterator<Item = usize> + Clone {
    let first = first_choice.filter(|node| allowed.contains(node));
    let first = first.unwrap_or(allowed.start);
    (first..allowed.end).chain(allowed.start..first)
}
