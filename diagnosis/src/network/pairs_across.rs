//! Chooses the pairs of the round across leaves.

use std::collections::BTreeSet;

use super::{NetworkTest, PortIndex};

impl NetworkTest<'_> {
    /// Pairs ports of one rail, which are in order, so that each pair crosses leaves.
    pub(super) fn pairs_across(&self, ports: &[PortIndex]) -> Vec<[PortIndex; 2]> {
        let leaf_of = |port: &PortIndex| self.layout.ports[*port].leaf;
        let leaves: Vec<_> = ports.chunk_by(|a, b| leaf_of(a) == leaf_of(b)).collect();
        if leaves.len() < 2 {
            return self.pairs_far_apart(ports);
        }
        // Every other leaf sends first, so that all of a leaf's flows load one direction together.
        let mut left: Vec<_> = (0..).zip(leaves).collect();
        let turn_of = |number: usize| (number % 2, number);
        let mut pairs = Vec::new();
        for pass in 0.. {
            left.retain(|(_, ports)| !ports.is_empty());
            let count = left.len();
            if count < 2 {
                break;
            }
            // Each leaf meets several others, near and far.
            let distances = [1, (count / 2) | 1, 3, (count / 4) | 1];
            let distance = (distances[pass % distances.len()] % count).max(1);
            for near in 0..count {
                let far = (near + distance) % count;
                let Some([own, other]) = self.take_pair(&mut left, near, far) else {
                    continue;
                };
                let goes_first = turn_of(left[near].0) < turn_of(left[far].0);
                pairs.push(if goes_first {
                    [own, other]
                } else {
                    [other, own]
                });
            }
        }
        pairs
    }

    /// Takes a port off each of two leaves, if both have one left.
    fn take_pair(
        &self,
        leaves: &mut [(usize, &[PortIndex])],
        near: usize,
        far: usize,
    ) -> Option<[PortIndex; 2]> {
        let (&own, own_rest) = leaves[near].1.split_first()?;
        let (mut other, mut other_rest) = leaves[far].1.split_first()?;
        if self.have_met(own, *other) {
            (other, other_rest) = leaves[far].1.split_last()?;
        }
        leaves[near].1 = own_rest;
        leaves[far].1 = other_rest;
        Some([own, *other])
    }

    /// With no leaves to go by, the first half of the nodes meets the second.
    fn pairs_far_apart(&self, ports: &[PortIndex]) -> Vec<[PortIndex; 2]> {
        let (near, far) = ports.split_at(ports.len() / 2);
        let mut free: BTreeSet<_> = far.iter().copied().collect();
        let mut pairs = Vec::new();
        for &own in near {
            let is_new = |other: &PortIndex| !self.have_met(own, *other);
            if let Some(other) = free.iter().copied().find(is_new) {
                free.remove(&other);
                pairs.push([own, other]);
            }
        }
        pairs
    }
}
