//! The map of ports: a row for each node, a column for each rail, and a block for each leaf.
//!
//! Where nodes are too many, those that fared alike share a row, and leaves with nothing to show
//! share a block. Every port is still in some cell, and no node shares a row with a sounder one.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use fleet_diagnosis::{Device, Report, Verdict};
use fleet_proto::text::count;

use super::columns::{Column, Node, arrange};
use super::{NamedLeaves, by_leaf_and_node, figure, is_culprit, label, leaf, leaves_label};
use crate::wording::sign;

/// How much a format can show.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// The most nodes that get a row each.
    pub nodes: usize,
    /// The most leaves that get a block each.
    pub leaves: usize,
}

/// The whole map.
pub(crate) struct Map<'a> {
    pub columns: Vec<Column<'a>>,
    pub blocks: Vec<Block<'a>>,
}

/// The nodes of one leaf, or of several.
pub(crate) struct Block<'a> {
    /// It is empty if the topology is unknown.
    pub title: String,
    /// The code of the finding that names its leaf.
    pub finding: Option<&'a str>,
    pub rows: Vec<Row<'a>>,
}

/// One node, or several that fared alike.
pub(crate) struct Row<'a> {
    pub nodes: Vec<&'a str>,
    /// The worst verdict of its ports.
    pub verdict: Verdict,
    /// One for each column.
    pub cells: Vec<Cell<'a>>,
}

/// The ports that a row has in a column.
#[derive(Clone, Default)]
pub(crate) struct Cell<'a> {
    pub ports: Vec<&'a Device>,
}

impl Cell<'_> {
    /// The worst verdict of its ports. An empty cell has none.
    pub fn verdict(&self) -> Option<Verdict> {
        self.ports.iter().map(|port| port.verdict).min()
    }

    /// The sign of its verdict and its lowest speed, as in "X 190".
    pub fn text(&self) -> String {
        let Some(verdict) = self.verdict() else {
            return "-".into();
        };
        let speeds = self.ports.iter().filter_map(|port| super::speed(port));
        match (verdict, speeds.reduce(f64::min)) {
            (Verdict::Pass, None) => "ok".into(),
            (Verdict::Pass, Some(speed)) => figure(speed),
            (_, None) => sign(verdict).into(),
            (_, Some(speed)) => format!("{} {}", sign(verdict), figure(speed)),
        }
    }
}

impl<'a> Row<'a> {
    fn of(nodes: &[&Node<'a>], columns: usize) -> Self {
        let mut cells = vec![Cell::default(); columns];
        for &(column, port) in nodes.iter().flat_map(|node| &node.ports) {
            cells[column].ports.push(port);
        }
        let worst = nodes.iter().map(|node| node.verdict).min();
        Self {
            nodes: nodes.iter().map(|node| &*node.first.node).collect(),
            verdict: worst.unwrap_or(Verdict::Pass),
            cells,
        }
    }

    /// A short name for its nodes, which may be only their number.
    pub fn label(&self) -> String {
        label(&self.nodes, count(self.nodes.len(), "node"))
    }
}

/// Which nodes share a row, from the most detail to the least.
#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    None,
    /// Those that have no blamed port, if they fared alike on each rail.
    AllButCulprits,
    /// All that fared alike on each rail.
    Alike,
    /// All with the same worst verdict.
    SameVerdict,
}

impl Sharing {
    fn for_room(nodes: &[Node<'_>], room: Room) -> Self {
        let culprits = nodes.iter().filter(|node| is_culprit(node.verdict));
        let patterns: BTreeSet<_> = nodes.iter().map(Node::troubles).collect();
        if nodes.len() <= room.nodes {
            Self::None
        } else if culprits.count() <= room.nodes && patterns.len() <= 2 * room.nodes {
            Self::AllButCulprits
        } else if patterns.len() <= room.nodes {
            Self::Alike
        } else {
            Self::SameVerdict
        }
    }

    /// The rows of one block. Where rows are shared, the worst come first.
    fn rows<'a>(self, nodes: &[&Node<'a>], columns: usize) -> Vec<Row<'a>> {
        if self == Self::None {
            return nodes.iter().map(|node| Row::of(&[node], columns)).collect();
        }
        let mut rows = BTreeMap::<_, Vec<&Node<'a>>>::new();
        for (position, node) in nodes.iter().enumerate() {
            let is_alone = self == Self::AllButCulprits && is_culprit(node.verdict);
            let troubles = (self != Self::SameVerdict).then(|| node.troubles());
            let key = (node.verdict, is_alone.then_some(position), troubles);
            rows.entry(key).or_default().push(node);
        }
        rows.values().map(|row| Row::of(row, columns)).collect()
    }
}

/// Puts the nodes into blocks. Leaves that a finding names are the first to get one of their own,
/// and then those with a blamed port. A named leaf never shares with one that is not named.
fn blocks<'n, 'a>(
    nodes: &'n [Node<'a>],
    named: &NamedLeaves<'_>,
    room: Room,
) -> Vec<Vec<&'n Node<'a>>> {
    const NAMED: u8 = 0;
    const HAS_CULPRIT: u8 = 1;
    const SOUND: u8 = 2;
    let interest = |leaf: &[Node<'_>]| {
        if named.code(leaf[0].first).is_some() {
            NAMED
        } else if leaf.iter().any(|node| is_culprit(node.verdict)) {
            HAS_CULPRIT
        } else {
            SOUND
        }
    };
    let leaves = || nodes.chunk_by(|left, right| leaf(left.first) == leaf(right.first));
    let up_to = |least: u8| leaves().filter(|leaf| interest(leaf) <= least).count();
    let has_room = [NAMED, HAS_CULPRIT, SOUND]
        .map(|least| nodes.len() <= room.nodes || up_to(least) <= room.leaves);

    let mut blocks = Vec::new();
    let mut mixed = BTreeMap::<_, Vec<&Node<'a>>>::new();
    for of_leaf in leaves() {
        let first = of_leaf[0].first;
        if has_room[usize::from(interest(of_leaf))] {
            blocks.push(of_leaf.iter().collect());
        } else {
            let key = (leaf(first).is_none(), named.code(first));
            mixed.entry(key).or_default().extend(of_leaf);
        }
    }
    blocks.extend(mixed.into_values());
    blocks
}

impl<'a> Map<'a> {
    /// Lays out the ports of a report, if it has any.
    pub fn of(report: &'a Report, room: Room) -> Option<Self> {
        let ports: Vec<&Device> = super::ports(report).collect();
        if ports.is_empty() || !report.has_verdicts() {
            return None;
        }
        let by_node = ports.chunk_by(|left, right| left.node == right.node);
        let (columns, mut nodes) = arrange(&by_node.collect::<Vec<_>>());
        nodes.sort_by(|left, right| by_leaf_and_node(left.first, right.first));

        let named = NamedLeaves::of(report);
        let has_leaves = nodes.iter().any(|node| leaf(node.first).is_some());
        let sharing = Sharing::for_room(&nodes, room);
        let block = |nodes: Vec<&Node<'a>>| Block {
            title: match leaf(nodes[0].first) {
                None if has_leaves => "no known leaf".into(),
                _ => leaves_label(nodes.iter().map(|node| node.first)),
            },
            finding: named.code(nodes[0].first),
            rows: sharing.rows(&nodes, columns.len()),
        };
        let blocks = blocks(&nodes, &named, room).into_iter().map(block);
        Some(Self {
            blocks: blocks.collect(),
            columns,
        })
    }

    fn rows(&self) -> impl Iterator<Item = &Row<'a>> {
        self.blocks.iter().flat_map(|block| &block.rows)
    }

    /// Whether some nodes share a row.
    pub fn is_folded(&self) -> bool {
        self.rows().any(|row| row.nodes.len() > 1)
    }

    /// Says how to read the map, and what it leaves out.
    pub fn caption(&self, report: &Report) -> String {
        let mut caption = String::from("Each cell is a port");
        if super::ports(report).any(|port| super::speed(port).is_some()) {
            caption += ", with the speed of its best flow in Gbit/s";
        }
        caption += ". X is fail, ! is suspect and ? is untested.";
        if self.is_folded() {
            caption += " A row of several nodes gives only their worst verdict and lowest speed.";
        }
        let on_map: HashSet<&str> = self.rows().flat_map(|row| &row.nodes).copied().collect();
        let names = report.nodes.iter().map(|node| &*node.name);
        let absent: Vec<&str> = names.filter(|name| !on_map.contains(name)).collect();
        if !absent.is_empty() {
            let nodes = label(&absent, count(absent.len(), "node"));
            caption += &format!(" The report has no port of {nodes}.");
        }
        caption
    }
}
