//! Finds a small set of nodes with at least one node in each of the given groups.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Takes the node that is in the most groups, and then does the same for the groups that are left.
pub(in crate::experiment) fn of<Node: Copy + Ord>(mut groups: Vec<Vec<Node>>) -> Vec<Node> {
    let mut cover = Vec::new();
    loop {
        let mut groups_by_node = BTreeMap::<Node, usize>::new();
        for &node in groups.iter().flatten() {
            *groups_by_node.entry(node).or_default() += 1;
        }
        let commonest = groups_by_node
            .into_iter()
            .min_by_key(|&(_, count)| Reverse(count));
        let Some((node, _)) = commonest else {
            return cover;
        };
        groups.retain(|group| !group.contains(&node));
        cover.push(node);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn groups_that_share_a_node_need_only_that_one() {
        assert_eq!(super::of(vec![vec![1, 7], vec![2, 7], vec![3, 7]]), [7]);
        assert_eq!(super::of(vec![vec![1, 7], vec![2, 7], vec![3, 4]]), [7, 3]);
        assert!(super::of(Vec::<Vec<u8>>::new()).is_empty());
    }
}
