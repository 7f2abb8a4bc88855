//! Ports in the fleet's state: what is kept of each, and their rows in the report.
//!
//! A port has a row once a test has taken it, or while the watch has a finding against it.

use std::collections::BTreeSet;

use fleet_proto::ids::DeviceId;
use fleet_proto::{Capability, Inventory, NetworkPort};
use serde::{Deserialize, Serialize};

use super::rows::{Presence, Row};
use super::{Changes, DeviceState, FleetState, StateKey};
use crate::device::known;
use crate::{Device, DeviceKind, PortDetails, Verdict};

/// A port's description, as of its last test.
///
/// It is stored as JSON, so a field keeps its name and its meaning. It is no [`Device`], because
/// the first release could not read one of that kind.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct PortRecord {
    model: Option<String>,
    pci_address: Option<String>,
    pub details: PortDetails,
    /// Whether that test's rate was capped.
    pub was_capped: bool,
}

/// Why a port cannot be forgotten.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ForgetPortError {
    /// It has no state.
    #[error("the fleet's state has no port {0}; `fleetctl report --fleet` lists them")]
    Unknown(String),
    /// Forgetting it would put a node with a failed port back into service.
    #[error("{0} has failed, and its node still has it: retest it, or silence its finding")]
    Failed(String),
}

impl PortRecord {
    pub(super) fn of_device(device: &Device, was_capped: bool) -> Option<Box<Self>> {
        Some(Box::new(Self {
            model: device.model.clone(),
            pci_address: device.pci_address.clone(),
            details: device.port.as_deref()?.clone(),
            was_capped,
        }))
    }

    /// The record of a port that no test has described.
    pub(super) fn of_listed(port: &NetworkPort) -> Box<Self> {
        let details = PortDetails {
            link: port.link().into(),
            rail: None,
            leaf: None,
            address: None,
            hardware_address: known(&port.hardware_address),
            rate_gbit_per_s: (port.mbit_per_s > 0).then_some(port.mbit_per_s as f64 / 1000.0),
            mtu: (port.mtu > 0).then_some(port.mtu),
            gbit_per_s: None,
            gpu_gbit_per_s: None,
            latency_us: None,
            retransmitted_percent: None,
            errors: None,
            link_downs: None,
        };
        Box::new(Self {
            model: known(&port.model),
            pci_address: known(&port.pci_address),
            details,
            was_capped: false,
        })
    }

    /// Whether it describes this port, whatever the port is called now.
    fn describes(&self, port: &NetworkPort) -> bool {
        self.details.link == port.link().into()
            && self.details.hardware_address.as_ref() == Some(&port.hardware_address)
    }

    /// Whether another adapter has taken its name. A virtual port may get any address at a boot.
    fn is_replaced_by(&self, port: &NetworkPort) -> bool {
        let has_addresses =
            self.details.hardware_address.is_some() && !port.hardware_address.is_empty();
        has_addresses && self.pci_address.is_some() && !self.describes(port)
    }

    /// The same question, for the description that a later test has given.
    pub(super) fn is_other_adapter(&self, later: &Self) -> bool {
        let before = &self.details.hardware_address;
        let now = &later.details.hardware_address;
        before.is_some() && now.is_some() && self.pci_address.is_some() && before != now
    }

    fn device(&self, node: &str, name: &str) -> Device {
        Device {
            model: self.model.clone(),
            pci_address: self.pci_address.clone(),
            port: Some(Box::new(self.details.clone())),
            ..Device::bare(
                &DeviceId::port(node, name),
                DeviceKind::Port,
                Verdict::Untested,
            )
        }
    }
}

/// One port's state.
struct KnownPort<'a> {
    key: &'a StateKey,
    name: &'a str,
    state: &'a DeviceState,
    record: &'a PortRecord,
}

pub(super) fn listed<'a>(node: &'a Inventory, name: &str) -> Option<&'a NetworkPort> {
    node.network_ports.iter().find(|port| port.name == name)
}

impl FleetState {
    fn known_ports(&self, node: &str) -> Vec<KnownPort<'_>> {
        let prefix = DeviceId::port(node, "");
        let mut ports = Vec::new();
        for (key, state) in self.states.range(StateKey::Device(prefix.clone())..) {
            let StateKey::Device(id) = key else {
                break;
            };
            let Some(name) = id.strip_prefix(&*prefix) else {
                break;
            };
            if let Some(record) = &state.port {
                ports.push(KnownPort {
                    key,
                    name,
                    state,
                    record,
                });
            }
        }
        ports
    }

    /// Each of the node's known ports, with its entry in the inventory if it has one.
    fn ports_now<'a>(
        &'a self,
        node: &'a Inventory,
    ) -> Vec<(KnownPort<'a>, Option<&'a NetworkPort>)> {
        let known = self.known_ports(&node.node);
        let mut names_taken: BTreeSet<&str> = known.iter().map(|port| port.name).collect();
        let mut ports = Vec::new();
        for port in known {
            let now = listed(node, port.name).or_else(|| {
                let mut candidates = node.network_ports.iter();
                candidates.find(|now| port.record.describes(now) && names_taken.insert(&now.name))
            });
            ports.push((port, now));
        }
        ports
    }

    /// The rows of a node's ports.
    pub(super) fn port_rows(&self, node: &Inventory) -> Vec<Row> {
        let lists_ports = node.capabilities().any(|has| has == Capability::Traffic);
        let mut rows = Vec::new();
        for (port, now) in self.ports_now(node) {
            if port.state.tested.is_none() && port.state.faults.is_empty() {
                continue;
            }
            let name = now.map_or(port.name, |now| &now.name);
            let mut device = port.record.device(&node.node, name);
            let presence = match now {
                Some(now) if port.record.is_replaced_by(now) => {
                    let mut record = PortRecord::of_listed(now);
                    record.details.leaf.clone_from(&port.record.details.leaf);
                    device = record.device(&node.node, name);
                    Presence::NewAdapter
                }
                None if lists_ports => Presence::MissingPort,
                _ => Presence::Listed,
            };
            rows.push(Row {
                device,
                keys: vec![port.key.clone()],
                presence,
            });
        }
        rows.sort_by(|left, right| {
            fleet_proto::hostlist::compare(&left.device.id, &right.device.id)
        });
        rows
    }

    /// Files the states of a node's renamed ports under their new names, and returns the old keys
    /// with the new ones.
    pub(super) fn follow_renamed_ports(&mut self, node: &Inventory) -> Vec<(StateKey, StateKey)> {
        let mut moves = Vec::new();
        for (port, now) in self.ports_now(node) {
            if let Some(now) = now.filter(|now| now.name != port.name) {
                let new_key = StateKey::Device(DeviceId::port(&node.node, &now.name));
                moves.push((port.key.clone(), new_key));
            }
        }
        for (old_key, new_key) in &moves {
            if let Some(state) = self.states.remove(old_key) {
                self.states.insert(new_key.clone(), state);
            }
        }
        moves
    }

    /// Drops ports that are gone for good or no longer used, with their findings. It drops all of
    /// them or none.
    pub fn forget_ports(
        &mut self,
        nodes: &[Inventory],
        ids: &BTreeSet<String>,
    ) -> Result<Changes, ForgetPortError> {
        let mut changes = Changes::default();
        for id in ids {
            let unknown = || ForgetPortError::Unknown(id.clone());
            let (node, name) = id.split_once('/').ok_or_else(unknown)?;
            let node = nodes.iter().find(|known| known.node == node);
            let mut ports = self.ports_now(node.ok_or_else(unknown)?).into_iter();
            let (port, now) = ports
                .find(|(port, now)| now.map_or(port.name, |now| &now.name) == name)
                .ok_or_else(unknown)?;
            let mut faults = port.state.faults.iter();
            if now.is_some() && faults.any(|fault| fault.verdict == Verdict::Fail) {
                return Err(ForgetPortError::Failed(id.clone()));
            }
            changes.removed.push(port.key.clone());
        }
        for key in &changes.removed {
            self.states.remove(key);
        }
        Ok(changes)
    }
}
