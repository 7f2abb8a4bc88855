//! Chooses the columns of the map of ports, and puts each node's ports into them.

use std::collections::{HashMap, HashSet};

use fleet_diagnosis::{Device, Verdict};
use fleet_proto::hostlist;

use super::shared;
use crate::blame::name_on_node;

/// A map may have this many columns, even if no node has a port in most of them.
const MOST_SPARSE_COLUMNS: usize = 16;

/// The ports of one rail. Where rails are unknown or too many, it is those of one name.
pub(crate) struct Column<'a> {
    /// The name that its ports have on their nodes, or else the rail's.
    pub title: String,
    /// The rail of all its ports, if they have the same one.
    pub rail: Option<&'a str>,
}

/// A node's ports, each after the index of its column.
pub(super) struct Node<'a> {
    /// The port that gives the node's name and leaf.
    pub first: &'a Device,
    pub ports: Vec<(usize, &'a Device)>,
    pub verdict: Verdict,
}

impl Node<'_> {
    /// The columns in which it did not pass, with its verdict in each.
    pub fn troubles(&self) -> Vec<(usize, Verdict)> {
        let verdicts = self.ports.iter().map(|(at, port)| (*at, port.verdict));
        verdicts
            .filter(|&(_, verdict)| verdict != Verdict::Pass)
            .collect()
    }
}

/// Gives the key of a port's column, from the port and its position on its node.
type ColumnKey = fn(&Device, usize) -> String;

/// Chooses what the columns are. A routed fabric may have a rail for each rack, and some sites name
/// each interface after its MAC address, so neither rails nor names are always few enough.
fn column_key(nodes: &[&[&Device]]) -> ColumnKey {
    let by_rail: ColumnKey = |port, _| super::rail(port).unwrap_or(name_on_node(port)).into();
    let by_name: ColumnKey = |port, _| name_on_node(port).into();
    let by_position: ColumnKey = |_, position| format!("port {}", position + 1);

    let most_on_a_node = nodes.iter().map(|ports| ports.len()).max().unwrap_or(0);
    let most_columns = MOST_SPARSE_COLUMNS.max(2 * most_on_a_node);
    let fits = |key: &ColumnKey| {
        let ports = nodes.iter().flat_map(|ports| ports.iter().enumerate());
        let keys: HashSet<_> = ports.map(|(position, port)| key(port, position)).collect();
        keys.len() <= most_columns
    };
    let best = [by_rail, by_name].into_iter().find(fits);
    best.unwrap_or(by_position)
}

/// Makes the columns, and puts each node's ports into them.
pub(super) fn arrange<'a>(nodes: &[&[&'a Device]]) -> (Vec<Column<'a>>, Vec<Node<'a>>) {
    let key = column_key(nodes);
    let mut by_key = HashMap::<String, Vec<&Device>>::new();
    for (position, port) in nodes.iter().flat_map(|ports| ports.iter().enumerate()) {
        by_key.entry(key(port, position)).or_default().push(port);
    }
    let mut keyed: Vec<_> = by_key.into_iter().collect();
    keyed.sort_by(|(left, _), (right, _)| hostlist::compare(left, right));

    // People know a port by its name, so that is the title wherever it tells the columns apart.
    let name = |ports| shared(ports, |port| Some(name_on_node(port)));
    let names: HashSet<_> = keyed.iter().filter_map(|(_, ports)| name(ports)).collect();
    let mut columns = Vec::new();
    let mut indices = HashMap::new();
    for (key, ports) in &keyed {
        let name = name(ports).filter(|_| names.len() == keyed.len());
        indices.insert(key, columns.len());
        columns.push(Column {
            title: name.unwrap_or(key).into(),
            rail: shared(ports, super::rail),
        });
    }

    let node = |ports: &&[&'a Device]| {
        let placed = ports.iter().enumerate();
        let placed = placed.map(|(position, &port)| (indices[&key(port, position)], port));
        Some(Node {
            first: ports.first()?,
            ports: placed.collect(),
            verdict: ports.iter().map(|port| port.verdict).min()?,
        })
    };
    (columns, nodes.iter().filter_map(node).collect())
}
