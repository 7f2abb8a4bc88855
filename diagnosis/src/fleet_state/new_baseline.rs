//! Accepting what a card does now as its new normal, as `fleetctl ack --new-baseline` does.

use fleet_proto::Inventory;

use super::fault::{self, Fault};
use super::{Changes, FleetState, StateKey};
use crate::{Device, Property};

impl FleetState {
    /// Closes the findings of drift of the cards that a name means, and gives those cards.
    ///
    /// `name` is such a finding's id, a card's id or UUID, or a node.
    pub fn close_drifts(&mut self, nodes: &[Inventory], name: &str) -> (Vec<Device>, Changes) {
        let rows = self.rows(nodes).flat_map(|(_, rows)| rows);
        let devices = rows.map(|row| row.device);
        let cards: Vec<_> = devices.filter(|card| self.is_meant(card, name)).collect();

        let mut changes = Changes::default();
        let mut closed = Vec::new();
        for card in &cards {
            let key = StateKey::of_device(card);
            if let Some(state) = self.states.get_mut(&key)
                && state.faults.iter().any(is_of_drift)
            {
                closed.extend(state.faults.extract_if(.., |fault| is_of_drift(fault)));
                if state.faults.is_empty() {
                    state.card = None;
                }
                changes.states.push((key, state.clone()));
            }
        }
        changes.findings = fault::join(closed);
        (cards, changes)
    }

    fn is_meant(&self, card: &Device, name: &str) -> bool {
        let Some(uuid) = &card.uuid else {
            return false;
        };
        let state = self.states.get(&StateKey::of_device(card));
        let faults = state.into_iter().flat_map(|state| &state.faults);
        let drifts = faults.filter(|fault| is_of_drift(fault));
        let mut open = drifts.filter_map(|fault| fault.finding.open.as_ref());
        card.id == name
            || card.node == name
            || uuid.eq_ignore_ascii_case(name)
            || open.any(|open| open.id == name)
    }
}

fn is_of_drift(fault: &Fault) -> bool {
    fault.finding.has(Property::NeedsBaseline)
}
