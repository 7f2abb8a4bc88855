//! What similar nodes are held to: their number of ports, and each port's rate.

use std::collections::BTreeMap;

use fleet_proto::Port;

use super::family::NodePorts;
use crate::rules::stats::majority;

/// Nodes that differ by more ports than one adapter has are of different builds.
const MOST_PORTS_OF_AN_ADAPTER: usize = 2;
/// Adapters seldom die. So nodes with fewer ports were built that way if they are this many...
const LEAST_NODES_OF_A_BUILD: usize = 3;
/// ...and at least one in this many of the similar nodes.
const ONE_IN_FOR_A_BUILD: usize = 5;
/// Among fewer nodes, no majority could show that one has lost an adapter.
const LEAST_NODES_TO_COMPARE: usize = 3;

/// How many sound nodes have to run beside `odd` ones, so that the odd ones are neither the
/// majority nor taken for a build of their own.
pub(crate) fn sound_nodes_needed(odd: usize) -> usize {
    if odd < LEAST_NODES_OF_A_BUILD {
        return odd + 1;
    }
    odd * (ONE_IN_FOR_A_BUILD - 1) + 1
}

/// A port's rate in Gbit/s, which is 0 if it is down.
fn rate(port: &Port) -> u32 {
    if port.active { port.gbit_per_s } else { 0 }
}

/// What similar nodes with one number of ports are held to.
pub(super) struct Norm<'a> {
    /// How many ports they should have, if they have lost an adapter.
    pub ports_before_loss: Option<usize>,
    /// How many ports the nodes that have lost none use, as a rule.
    pub used_before_loss: usize,
    /// Their number of ports was compared with enough others, and not faulted.
    pub is_count_accepted: bool,
    /// Some larger number of ports is more common.
    pub is_outnumbered: bool,
    /// The rate that each port has on most of them, by its name.
    rates: BTreeMap<&'a str, u32>,
}

impl<'a> Norm<'a> {
    /// The norm for those of `nodes` that have `count` ports. `counts` are the numbers to compare.
    pub(super) fn of(nodes: &'a [NodePorts<'_>], count: usize, counts: &[usize]) -> Self {
        // The kernel numbers adapters as it finds them, so a name means the same port only among
        // nodes with as many.
        let mut all_rates = BTreeMap::<&str, Vec<_>>::new();
        for node in nodes {
            if node.ports.len() == count {
                for port in &node.ports {
                    let rate = if node.is_unused(port) { 0 } else { rate(port) };
                    all_rates.entry(&port.name).or_default().push(rate);
                }
            }
        }
        let rates = all_rates
            .into_iter()
            .filter_map(|(name, rates)| Some((name, majority(rates)?)))
            .collect();
        let ports_before_loss = ports_before_loss(count, counts);
        let is_whole = |node: &&NodePorts<'_>| Some(node.ports.len()) == ports_before_loss;
        let whole_nodes = nodes.iter().filter(is_whole);
        let mut used: Vec<_> = whole_nodes.map(NodePorts::used_count).collect();
        used.sort_unstable();
        let was_compared = counts.len() >= LEAST_NODES_TO_COMPARE && counts.contains(&count);
        Self {
            ports_before_loss,
            used_before_loss: used.get(used.len() / 2).copied().unwrap_or(0),
            is_count_accepted: was_compared && ports_before_loss.is_none(),
            is_outnumbered: is_outnumbered(count, counts),
            rates,
        }
    }

    pub(super) fn usual_rate(&self, port: &Port) -> Option<u32> {
        self.rates.get(&*port.name).copied()
    }

    /// A line of evidence, if the port is down or slower than on most nodes.
    pub(super) fn shortfall(&self, port: &Port) -> Option<String> {
        let usual = self.usual_rate(port)?;
        let name = &port.name;
        if rate(port) >= usual {
            None
        } else if port.active {
            let rate = port.gbit_per_s;
            Some(format!(
                "{name} runs at {rate} Gbit/s, and at {usual} on most nodes"
            ))
        } else {
            Some(format!("{name} is down, and up on most nodes"))
        }
    }
}

/// The usual number of ports, if a node with `own` ports has lost an adapter.
fn ports_before_loss(own: usize, counts: &[usize]) -> Option<usize> {
    // With none at all, it is on Ethernet or has not loaded the adapters' driver.
    if own == 0 {
        return None;
    }
    let is_near = |count: &usize| count.abs_diff(own) <= MOST_PORTS_OF_AN_ADAPTER;
    let near: Vec<_> = counts.iter().copied().filter(is_near).collect();
    let alike = near.iter().filter(|&&count| count == own).count();
    if alike >= LEAST_NODES_OF_A_BUILD && alike * ONE_IN_FOR_A_BUILD >= near.len() {
        return None;
    }
    majority(near).filter(|&usual| usual > own)
}

/// Whether some larger number of ports than `own` is more common.
fn is_outnumbered(own: usize, counts: &[usize]) -> bool {
    let mut nodes_by_count = BTreeMap::<_, usize>::new();
    for &count in counts {
        *nodes_by_count.entry(count).or_default() += 1;
    }
    let alike = nodes_by_count.get(&own).copied().unwrap_or(0);
    nodes_by_count.range(own..).any(|(_, &nodes)| nodes > alike)
}
