//! The lines of a rail's matrix. Each is both a row and a column, and is one port or a group.
//!
//! A port that did not pass never shares a line with one that did, and a leaf that a finding names
//! never shares with one that none names. So their flows stay apart from all the others.

use fleet_diagnosis::{Device, Verdict};
use fleet_proto::text::count;

use super::{NamedLeaves, by_leaf_and_node, is_culprit, label, leaf, leaves_label};

/// A line of several leaves shows little, so a few such lines do as well as many.
const MOST_MIXED_GROUPS: usize = 4;

/// How many lines a format can show.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// A rail with no more ports than this has a line for each.
    pub ports: usize,
    /// On a larger rail, the most lines for ports that did not pass.
    pub troubled: usize,
    /// The most for the leaves that findings name.
    pub named_leaves: usize,
    /// The most for all other ports.
    pub sound: usize,
}

/// One port, or several, as the sender of a row and the receiver of a column.
pub(crate) struct Line<'a> {
    pub ports: Vec<&'a Device>,
    /// Its leaf or leaves. It is empty if the topology is unknown.
    pub leaf: String,
    /// Its node or nodes, or the number of its ports.
    pub name: String,
    /// The worst verdict of its ports.
    pub verdict: Verdict,
    /// The code of the finding that names the leaf of all its ports.
    pub leaf_finding: Option<&'a str>,
}

impl<'a> Line<'a> {
    fn of(ports: Vec<&'a Device>, named: &NamedLeaves<'a>) -> Self {
        let nodes: Vec<&str> = ports.iter().map(|port| &*port.node).collect();
        let leaf = leaves_label(ports.iter().copied());
        let counted = count(ports.len(), "port");
        let worst = ports.iter().map(|port| port.verdict).min();
        let verdict = worst.unwrap_or(Verdict::Pass);
        let is_told_by_leaf = ports.len() > 1 && !leaf.is_empty() && verdict == Verdict::Pass;
        let codes: Option<Vec<_>> = ports.iter().map(|port| named.code(port)).collect();
        Self {
            name: if is_told_by_leaf {
                counted
            } else {
                label(&nodes, counted)
            },
            leaf,
            verdict,
            leaf_finding: codes.and_then(|codes| codes.first().copied()),
            ports,
        }
    }

    /// Names it in a sentence.
    pub fn description(&self) -> String {
        match &self.ports[..] {
            [only] => only.id.clone(),
            _ if self.leaf.is_empty() => self.name.clone(),
            _ => format!("{} of {}", self.name, self.leaf),
        }
    }
}

/// Cuts ports into at most `most` groups of about the same size.
fn evenly<'a>(ports: &[&'a Device], most: usize) -> Vec<Vec<&'a Device>> {
    let size = ports.len().div_ceil(most.max(1)).max(1);
    ports.chunks(size).map(<[_]>::to_vec).collect()
}

/// Cuts ports into at most `most` groups of whole leaves, or evenly if none has a leaf.
fn by_leaves<'a>(ports: &[&'a Device], most: usize) -> Vec<Vec<&'a Device>> {
    if ports.iter().all(|port| leaf(port).is_none()) {
        return evenly(ports, most);
    }
    let leaves = ports.chunk_by(|left, right| leaf(left) == leaf(right));
    let leaves: Vec<_> = leaves.collect();
    let groups = if leaves.len() <= most {
        most
    } else {
        most.clamp(1, MOST_MIXED_GROUPS)
    };
    let size = leaves.len().div_ceil(groups);
    leaves.chunks(size).map(<[_]>::concat).collect()
}

/// Groups the ports of a rail that is too large for a line each.
fn grouped<'a>(ports: &[&'a Device], named: &NamedLeaves<'_>, room: Room) -> Vec<Vec<&'a Device>> {
    let mut culprits = Vec::new();
    let mut untested = Vec::new();
    let mut of_named_leaves = Vec::new();
    let mut sound = Vec::new();
    for &port in ports {
        if is_culprit(port.verdict) {
            culprits.push(port);
        } else if port.verdict == Verdict::Untested {
            untested.push(port);
        } else if named.code(port).is_some() {
            of_named_leaves.push(port);
        } else {
            sound.push(port);
        }
    }
    let mut groups = evenly(&culprits, room.troubled);
    let room_left = room.troubled.saturating_sub(groups.len());
    if untested.len() <= room_left {
        groups.extend(evenly(&untested, room_left));
    } else {
        groups.extend(by_leaves(&untested, room_left.min(room.sound)));
    }
    groups.extend(by_leaves(&of_named_leaves, room.named_leaves));
    groups.extend(by_leaves(&sound, room.sound));
    groups.sort_by(|left, right| by_leaf_and_node(left[0], right[0]));
    groups
}

/// The lines for the ports of one rail, by leaf and name.
pub(super) fn lines<'a>(
    mut ports: Vec<&'a Device>,
    named: &NamedLeaves<'a>,
    room: Room,
) -> Vec<Line<'a>> {
    ports.sort_by(|left, right| by_leaf_and_node(left, right));
    let groups = if ports.len() <= room.ports {
        evenly(&ports, room.ports)
    } else {
        grouped(&ports, named, room)
    };
    let line = |ports| Line::of(ports, named);
    groups.into_iter().map(line).collect()
}
