//! The state of the fleet: for each card, host, port and node, its last test and the findings that no
//! retest has cleared.
//!
//! A run that ends, or a fault that a driver logs, becomes a list of [`StateUpdate`]s.
//! [`FleetState`] applies them, and returns the [`Changes`] that the coordinator has to store and
//! announce. Its views are a report with a row for each card, which can be held to a
//! [`Requirement`], and a verdict and a [`NodeStanding`] for each node.

mod acknowledge;
mod criteria;
mod device_state;
mod fault;
mod gaps;
mod key;
#[cfg(test)]
pub(crate) mod network_fixture;
mod network_report;
#[cfg(test)]
mod network_tests;
mod new_baseline;
mod outages;
mod ports;
mod presence;
mod records;
mod report;
mod rows;
mod shortfalls;
mod sign_off;
#[cfg(test)]
mod sign_off_tests;
mod standing;
mod terms;
#[cfg(test)]
mod tests;
mod time;
mod traffic;
mod update;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ids;

pub(crate) use self::criteria::ENOUGH_PEERS;
pub use self::device_state::DeviceState;
pub use self::key::{StateKey, UnknownStateKey};
pub use self::ports::ForgetPortError;
pub use self::shortfalls::age_text;
pub use self::sign_off::Requirement;
pub use self::standing::NodeStanding;
pub use self::terms::retention_hold_ms;
pub(crate) use self::traffic::RunTraffic;
pub use self::update::{StateUpdate, update_of_fault, updates_of_run};
use crate::Finding;

/// What is known of every card, host, port, node and leaf switch, across all runs.
#[derive(Default)]
pub struct FleetState {
    states: BTreeMap<StateKey, DeviceState>,
}

/// The effect of a change to the fleet's state.
#[derive(Default)]
pub struct Changes {
    /// The states that have to be stored again.
    pub states: Vec<(StateKey, DeviceState)>,
    /// The states that have to be deleted from the store.
    pub removed: Vec<StateKey>,
    /// The findings that the change opened, made graver, silenced or reopened.
    pub findings: Vec<Finding>,
}

impl FleetState {
    /// Restores the fleet's state from what was stored.
    pub fn new(states: impl IntoIterator<Item = (StateKey, DeviceState)>) -> Self {
        Self {
            states: states.into_iter().collect(),
        }
    }

    /// Opens and clears findings. The result lists those that were not open before, or not as
    /// grave.
    pub fn apply(&mut self, updates: Vec<StateUpdate>) -> Changes {
        let mut changed = BTreeSet::new();
        let mut new_faults = Vec::new();
        let mut removed = Vec::new();
        let mut has_lost_links = false;
        for update in updates {
            let key = update.key.clone();
            if let Some(node) = update
                .listing
                .as_ref()
                .filter(|_| !self.states.contains_key(&key))
            {
                for (old_key, new_key) in self.follow_renamed_ports(node) {
                    removed.push(old_key);
                    changed.insert(new_key);
                }
            }
            has_lost_links |= update.port.is_some() && update.verdict.is_none();
            let state = match self.states.get_mut(&key) {
                Some(state) if state.was_tested_since(&update) => continue,
                Some(state) => state,
                None if update.leaves_nothing() => continue,
                None => self.states.entry(key.clone()).or_default(),
            };
            new_faults.extend(state.apply(update));
            changed.insert(key);
        }
        if has_lost_links {
            let regrouping = self.regroup_outages();
            new_faults.retain(|fault| {
                let open = fault.finding.open.as_ref();
                open.is_none_or(|open| !regrouping.withdrawn.contains(&open.id))
            });
            new_faults.extend(regrouping.new_faults);
            changed.extend(regrouping.changed);
        }
        let with_state = |key: StateKey| {
            let state = self.states.get(&key)?;
            Some((key, state.clone()))
        };
        Changes {
            states: changed.into_iter().filter_map(with_state).collect(),
            removed,
            findings: fault::join(new_faults),
        }
    }

    /// Drops these nodes, their hosts and their ports. A card may turn up again elsewhere, so it keeps its
    /// findings, but no longer counts as missing.
    pub fn forget(&mut self, nodes: &BTreeSet<String>) -> Changes {
        let mut changes = Changes::default();
        for (key, state) in &mut self.states {
            if !nodes.contains(ids::node_of(&state.place)) {
                continue;
            }
            if let StateKey::Card(_) = key {
                state.place.clear();
                changes.states.push((key.clone(), state.clone()));
            } else {
                changes.removed.push(key.clone());
            }
        }
        for key in &changes.removed {
            self.states.remove(key);
        }
        changes
    }
}
