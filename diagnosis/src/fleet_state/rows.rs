//! Matches the stored states to the devices that the nodes have now.
//!
//! Cards move, and drivers lose them, so a state's place at its last update may be out of date.

use std::collections::{HashMap, HashSet};

use fleet_proto::{BurnInSpec, Inventory, Test, TestPlan, ids};

use super::fault::Fault;
use super::time::Time;
use super::{FleetState, StateKey};
use crate::device::describe;
use crate::{Device, DeviceKind, Finding, NodeEvidence, Tested, Verdict};

/// A device as the fleet's report lists it.
pub(super) struct Row {
    pub device: Device,
    /// The states that apply to it: its own, and that of a lost card which it may be.
    pub keys: Vec<StateKey>,
    pub presence: Presence,
}

/// How a row's device stands in its node's inventory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    /// It is there, so a command can name it by its id.
    Listed,
    /// A faulty card that its driver has lost.
    LostCard,
    /// A port that its node no longer has.
    MissingPort,
    /// A port whose adapter has been replaced. Its findings stay, since its cable may be at fault.
    NewAdapter,
}

/// A faulty card that no node's driver lists any more.
struct LostCard<'a> {
    key: &'a StateKey,
    card: &'a Device,
}

/// A node's cards and its host, with no results.
pub(super) fn devices_of(inventory: &Inventory) -> Vec<Device> {
    // The targets of a burn-in that takes everything. The test only has to apply to a host.
    let plan = TestPlan {
        test: Test::March.into(),
        ..TestPlan::default()
    };
    let spec = BurnInSpec {
        gpus: true,
        host: true,
        tests: vec![plan],
        ..BurnInSpec::default()
    };
    let node = NodeEvidence {
        inventory: inventory.clone(),
        ..NodeEvidence::default()
    };
    let targets = node.targets(&spec);
    targets
        .iter()
        .map(|target| describe(target, Verdict::Untested, None))
        .collect()
}

impl FleetState {
    /// Each node with its rows. `nodes` must be the whole fleet, or a card that has moved would
    /// seem lost.
    pub(super) fn rows<'n>(
        &self,
        nodes: &'n [Inventory],
    ) -> impl Iterator<Item = (&'n Inventory, Vec<Row>)> {
        self.rows_with_hosts(nodes, false)
    }

    /// The same. With `every_host`, even a host that nothing is known of has a row.
    pub(super) fn rows_with_hosts<'n>(
        &self,
        nodes: &'n [Inventory],
        every_host: bool,
    ) -> impl Iterator<Item = (&'n Inventory, Vec<Row>)> {
        let lost_cards = self.lost_cards(nodes);
        nodes.iter().map(move |node| {
            let mut rows = self.rows_of_inventory(node, every_host);
            for lost in lost_cards.get(node.node.as_str()).into_iter().flatten() {
                add_lost_card(&mut rows, &node.node, lost);
            }
            rows.extend(self.port_rows(node));
            (node, rows)
        })
    }

    /// The lost cards, by the node that they were last on.
    fn lost_cards(&self, nodes: &[Inventory]) -> HashMap<&str, Vec<LostCard<'_>>> {
        let cards = nodes.iter().flat_map(|node| &node.gpus);
        let present: HashSet<&str> = cards.map(|gpu| gpu.uuid.as_str()).collect();
        let mut lost = HashMap::<_, Vec<_>>::new();
        for (key, state) in &self.states {
            if let Some(card) = state.card.as_deref()
                && let Some(uuid) = &card.uuid
                && !present.contains(uuid.as_str())
            {
                let node = ids::node_of(&state.place);
                lost.entry(node).or_default().push(LostCard { key, card });
            }
        }
        lost
    }

    fn rows_of_inventory(&self, node: &Inventory, every_host: bool) -> Vec<Row> {
        let devices = devices_of(node);
        let has_cards = devices.iter().any(|device| device.kind == DeviceKind::Gpu);
        let mut rows = Vec::new();
        for device in devices {
            let key = StateKey::of_device(&device);
            let is_card = device.kind == DeviceKind::Gpu;
            // Many sites test only their cards, so a host that nothing is known of is left out.
            if is_card || every_host || !has_cards || self.states.contains_key(&key) {
                rows.push(Row {
                    device,
                    keys: vec![key],
                    presence: Presence::Listed,
                });
            }
        }
        rows
    }

    /// The last burn-in that tested a row's device.
    pub(super) fn last_test(&self, row: &Row) -> Option<&Tested> {
        if row.presence == Presence::NewAdapter {
            return None;
        }
        let mut states = row.keys.iter().filter_map(|key| self.states.get(key));
        states.find_map(|state| state.tested.as_ref())
    }

    /// The open faults that name the node itself.
    pub(super) fn faults_of_node(&self, node: &str, now: Time) -> Vec<Fault> {
        self.current_faults(&StateKey::of_node(node), node, now)
    }

    /// The open faults of a row's device, which name it by the id that it has now.
    pub(super) fn faults_of_row(&self, row: &Row, now: Time) -> Vec<Fault> {
        let id = &row.device.id;
        let mut faults = Vec::new();
        for key in &row.keys {
            faults.extend(self.current_faults(key, ids::node_of(id), now));
        }
        for fault in &mut faults {
            if row.presence != Presence::LostCard {
                point_commands_at(id, &mut fault.finding);
            }
            fault.finding.devices.fill(id.clone());
        }
        faults
    }

    /// A state's faults as they apply on `node`, with no acknowledgement that has ended.
    pub(super) fn current_faults(&self, key: &StateKey, node: &str, now: Time) -> Vec<Fault> {
        let Some(state) = self.states.get(key) else {
            return Vec::new();
        };
        let mut faults = state.faults.clone();
        // A node's fault does not go with a card into another node.
        faults.retain(|fault| fault.finding.nodes.iter().all(|blamed| blamed == node));
        for fault in &mut faults {
            if let Some(open) = &mut fault.finding.open
                && let Some(acknowledgement) = &open.acknowledgement
                && !acknowledgement
                    .until
                    .parse()
                    .is_ok_and(|end: Time| now < end)
            {
                open.acknowledgement = None;
            }
        }
        faults
    }
}

/// A lost card keeps a row, named by its PCI address, until another card takes its place.
fn add_lost_card(rows: &mut Vec<Row>, node: &str, lost: &LostCard<'_>) {
    let in_its_slot = rows.iter_mut().find(|row| {
        row.device.kind == DeviceKind::Gpu && row.device.pci_address == lost.card.pci_address
    });
    match in_its_slot {
        // The driver gives no UUID for the card there, so that may well be the lost one.
        Some(row) if row.device.uuid.is_none() => row.keys.push(lost.key.clone()),
        Some(_replacement) => {}
        None => {
            let address = lost.card.pci_address.as_deref();
            let name = address.or(lost.card.uuid.as_deref()).unwrap_or_default();
            rows.push(Row {
                device: Device {
                    id: format!("{node}/{name}"),
                    ..lost.card.clone()
                },
                keys: vec![lost.key.clone()],
                presence: Presence::LostCard,
            });
        }
    }
}

/// Has the commands that a finding suggests name its device by the id that it has now.
fn point_commands_at(id: &str, finding: &mut Finding) {
    let Some(old_id) = finding.devices.first() else {
        return;
    };
    let retest = finding.open.as_mut().and_then(|open| open.retest.as_mut());
    for command in retest.into_iter().chain(&mut finding.replay) {
        let rename = |argument| if argument == old_id { id } else { argument };
        let arguments: Vec<&str> = command.split(' ').map(rename).collect();
        *command = arguments.join(" ");
    }
}
