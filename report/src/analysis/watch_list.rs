//! The nodes that are worth a burn-in, and the commands that give them one.

use fleet_diagnosis::{WatchedNode, standard_burn_in};
use fleet_proto::hostlist;

/// What stands above the watch list.
pub(crate) const CAPTION: &str = "Suspected but not proven, the likeliest first.";

/// A command for more nodes would be too long to read before it is pasted.
const MOST_NODES_IN_A_COMMAND: usize = 100;

/// Neighbours on the watch list that are there for the same reason.
pub(crate) struct Entry<'a> {
    /// The nodes, or their cards where the failures point to some.
    pub places: String,
    pub reason: &'a str,
}

/// As much of a watch list as a format has room for.
pub(crate) struct Excerpt<'a> {
    pub entries: Vec<Entry<'a>>,
    /// Says how many nodes have no entry, if some have none.
    pub left_out: Option<String>,
    /// The burn-ins to run, each after its label.
    pub commands: Vec<(String, String)>,
}

/// The first `most_entries` entries of a watch list.
pub(crate) fn excerpt(list: &[WatchedNode], most_entries: usize) -> Excerpt<'_> {
    // Without this limit, one entry could name thousands of nodes.
    let most_nodes = most_entries.max(MOST_NODES_IN_A_COMMAND);
    let listed = list.get(..most_nodes).unwrap_or(list);
    let alike = listed.chunk_by(|left, right| left.reason == right.reason);
    let groups: Vec<_> = alike.take(most_entries).collect();
    let nodes_shown = groups.iter().map(|group| group.len()).sum();
    let commands = match combined_burn_in(list) {
        Some(command) => vec![command],
        None => list.iter().take(most_entries).map(own_burn_in).collect(),
    };
    Excerpt {
        entries: groups.into_iter().map(entry).collect(),
        left_out: super::left_out(list.len(), nodes_shown),
        commands,
    }
}

fn entry(group: &[WatchedNode]) -> Entry<'_> {
    let mut devices = Vec::new();
    let mut nodes = Vec::new();
    for watched in group {
        if watched.devices.is_empty() {
            nodes.push(watched.node.clone());
        }
        devices.extend_from_slice(&watched.devices);
    }
    Entry {
        places: super::places(&devices, &nodes),
        reason: &group[0].reason,
    }
}

fn own_burn_in(watched: &WatchedNode) -> (String, String) {
    ("Burn-in".into(), watched.burn_in.clone())
}

/// One command for many nodes. `None` unless their own commands differ only in the node.
fn combined_burn_in(list: &[WatchedNode]) -> Option<(String, String)> {
    let is_standard = |watched: &WatchedNode| watched.burn_in == standard_burn_in(&watched.node);
    if list.len() < 2 || !list.iter().all(is_standard) {
        return None;
    }
    let label = match list.len() {
        2 => "Burn-in of both".into(),
        nodes @ ..=MOST_NODES_IN_A_COMMAND => format!("Burn-in of all {nodes}"),
        _ => format!("Burn-in of the first {MOST_NODES_IN_A_COMMAND}"),
    };
    let covered = list.iter().take(MOST_NODES_IN_A_COMMAND);
    let nodes = hostlist::fold(covered.map(|watched| &watched.node));
    Some((label, standard_burn_in(&nodes)))
}
