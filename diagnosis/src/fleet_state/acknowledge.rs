//! Silencing open findings, as `fleetctl ack` does.

use std::collections::BTreeSet;

use fleet_proto::{Inventory, ids};

use super::network_report::leaves_of;
use super::{Changes, FleetState, StateKey, fault};
use crate::Acknowledgement;

impl FleetState {
    /// Silences findings, or with no `acknowledgement` ends their silence.
    ///
    /// `name` is a finding's id, a device's id or UUID, a node or a leaf switch. A `code` narrows that down.
    pub fn acknowledge(
        &mut self,
        nodes: &[Inventory],
        name: &str,
        code: Option<&str>,
        acknowledgement: Option<&Acknowledgement>,
    ) -> Changes {
        let mut states = Vec::new();
        let mut changed_faults = Vec::new();
        for (key, place) in self.places(nodes) {
            let Some(state) = self.states.get_mut(&key) else {
                continue;
            };
            let is_named = goes_by(name, &key, &place);
            let mut has_changed = false;
            for fault in &mut state.faults {
                let has_code = code.is_none_or(|code| fault.finding.code == code);
                let names_its_leaf = fault.finding.switches.iter().any(|leaf| leaf == name);
                let Some(open) = &mut fault.finding.open else {
                    continue;
                };
                let is_meant = has_code && (is_named || names_its_leaf || open.id == name);
                let has_effect = acknowledgement.is_some() || open.acknowledgement.is_some();
                if is_meant && has_effect {
                    open.acknowledgement = acknowledgement.cloned();
                    changed_faults.push(fault.clone());
                    has_changed = true;
                }
            }
            if has_changed {
                states.push((key, state.clone()));
            }
        }
        Changes {
            states,
            findings: fault::join(changed_faults),
            ..Changes::default()
        }
    }

    /// Each state that the fleet's report shows, with the name or the id that it has there.
    fn places(&self, nodes: &[Inventory]) -> Vec<(StateKey, String)> {
        let mut places = Vec::new();
        for node in nodes {
            places.push((StateKey::of_node(&node.node), node.node.clone()));
        }
        let mut leaves = BTreeSet::new();
        for row in self.rows(nodes).flat_map(|(_, rows)| rows) {
            leaves.extend(leaves_of([&row.device]).into_iter().map(String::from));
            for key in row.keys {
                places.push((key, row.device.id.clone()));
            }
        }
        for leaf in leaves {
            places.push((StateKey::Leaf(leaf), String::new()));
        }
        places
    }
}

fn goes_by(name: &str, key: &StateKey, place: &str) -> bool {
    let is_its_uuid = matches!(key, StateKey::Card(uuid) if uuid.eq_ignore_ascii_case(name));
    let is_its_place = name == place || name == ids::node_of(place);
    is_its_uuid || (is_its_place && !place.is_empty())
}
