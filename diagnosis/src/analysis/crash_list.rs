//! Groups the runs that ended as `NODE_FAIL` into crashes, since one crash ends many runs.

use foldhash::HashMap;

use super::runs::{MINUTE, Runs, Seconds};
use crate::attribution::Mark;

/// Runs that share a node and were ended within this time of each other met one crash.
const ONE_CRASH: Seconds = 15 * MINUTE;

/// One time that a node went down.
struct Crash {
    /// The time of its earliest run.
    time: Seconds,
    /// The nodes that it may have been, in rising order.
    suspects: Vec<Mark>,
}

/// The crashes of a table, which are numbered from the earliest.
#[derive(Default)]
pub(super) struct CrashList {
    crashes: Vec<Crash>,
    /// The number of the crash that ended a run.
    of_runs: HashMap<u32, usize>,
    /// The number of the last crash that each node was suspected of.
    latest_by_node: HashMap<Mark, usize>,
}

impl CrashList {
    /// The crashes that ended the chosen runs.
    pub(super) fn find(runs: &Runs<'_>, is_chosen: impl Fn(u32) -> bool) -> Self {
        let mut list = Self::default();
        for &run in &runs.in_order {
            if runs.get(run).crashed() && is_chosen(run) {
                list.add(runs, run);
            }
        }
        list
    }

    pub(super) fn count(&self) -> usize {
        self.crashes.len()
    }

    /// The number of the crash that ended a run, if one did.
    pub(super) fn of_run(&self, run: u32) -> Option<usize> {
        self.of_runs.get(&run).copied()
    }

    /// The nodes that a crash may have been, in rising order.
    pub(super) fn suspects(&self, crash: usize) -> &[Mark] {
        &self.crashes[crash].suspects
    }

    /// Adds a run to a crash that is already known, or else to a new one.
    fn add(&mut self, runs: &Runs<'_>, number: u32) {
        let time = runs.get(number).time.unwrap_or(0);
        let named = runs.failed_nodes.get(&number);
        let nodes = named.map_or(runs.nodes_of(number), std::slice::from_ref);
        let same_crash_on = |node: &Mark| {
            let index = *self.latest_by_node.get(node)?;
            let crash = &self.crashes[index];
            let is_suspect = crash.suspects.binary_search(node).is_ok();
            (is_suspect && time - crash.time <= ONE_CRASH).then_some(index)
        };
        let index = match nodes.iter().find_map(same_crash_on) {
            Some(index) => index,
            None => self.begin_crash(time, nodes),
        };

        let crash = &mut self.crashes[index];
        crash
            .suspects
            .retain(|node| nodes.binary_search(node).is_ok());
        self.of_runs.insert(number, index);
    }

    fn begin_crash(&mut self, time: Seconds, nodes: &[Mark]) -> usize {
        let index = self.crashes.len();
        self.crashes.push(Crash {
            time,
            suspects: nodes.to_vec(),
        });
        self.latest_by_node
            .extend(nodes.iter().map(|&node| (node, index)));
        index
    }
}
