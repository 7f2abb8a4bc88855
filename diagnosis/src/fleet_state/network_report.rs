//! What the fleet's report says of the network, besides the rows of its ports.

use std::collections::{BTreeSet, HashSet};

use fleet_proto::ids::DeviceId;
use fleet_proto::text::{count, suggested_word};
use fleet_proto::{Inventory, hostlist};

use super::fault::Fault;
use super::time::Time;
use super::traffic::WHOLE_FABRIC;
use super::{FleetState, StateKey};
use crate::{Code, Confidence, Device, DeviceKind, Finding, commands};

/// The next step for missing ports names this many in its command.
const MOST_PORTS_NAMED: usize = 8;

fn ports(devices: &[Device]) -> impl Iterator<Item = &Device> {
    devices
        .iter()
        .filter(|device| device.kind == DeviceKind::Port)
}

/// The leaves that these devices' ports are on, and the whole fabric if there is any port.
pub(super) fn leaves_of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> BTreeSet<&'a str> {
    let mut leaves = BTreeSet::new();
    for device in devices {
        if device.kind == DeviceKind::Port {
            leaves.insert(WHOLE_FABRIC);
            leaves.extend(device.leaf());
        }
    }
    leaves
}

/// The finding for the tested ports that their nodes no longer list.
pub(super) fn missing_ports_finding(devices: &[Device]) -> Option<Finding> {
    let is_missing = |port: &&Device| port.reason.as_deref() == Some(Code::PortMissing.id());
    let ids: Vec<_> = ports(devices)
        .filter(is_missing)
        .map(|port| port.id.clone())
        .collect();
    let named = ids.get(..MOST_PORTS_NAMED).unwrap_or(&ids).join(",");
    let finding = Code::PortMissing.finding(
        Confidence::Confirmed,
        format!(
            "{} had been tested, and can no longer be found.",
            count(ids.len(), "port")
        ),
        format!(
            "Check each adapter with lspci and `ip address`. If a port is gone for good, run \
             `fleetctl forget {}`.",
            suggested_word(&named)
        ),
    );
    (!ids.is_empty()).then_some(Finding {
        devices: ids,
        ..finding
    })
}

/// The finding for the ports whose adapters have been replaced since their last test.
pub(super) fn new_ports_finding(devices: &[Device]) -> Option<Finding> {
    let is_new = |port: &&Device| port.reason.as_deref() == Some(Code::NeverTested.id());
    let nodes: Vec<_> = ports(devices)
        .filter(is_new)
        .map(|port| &port.node)
        .collect();
    let finding = Code::NeverTested.finding(
        Confidence::Confirmed,
        format!(
            "No burn-in has tested {} of {}.",
            count(nodes.len(), "new port"),
            hostlist::fold(&nodes)
        ),
        format!("Run `{}`.", commands::network_test_of_nodes(&nodes)),
    );
    (!nodes.is_empty()).then_some(finding)
}

impl FleetState {
    /// The open faults of the leaves that these devices' ports are on.
    pub(super) fn faults_of_leaves(&self, devices: &[Device], now: Time) -> Vec<Fault> {
        let keys = leaves_of(devices)
            .into_iter()
            .map(|leaf| StateKey::Leaf(leaf.into()));
        keys.flat_map(|key| self.current_faults(&key, "", now))
            .collect()
    }

    /// What is untested of a network that has been tested in part.
    pub(super) fn network_gaps(&self, nodes: &[&Inventory], devices: &[Device]) -> Vec<String> {
        let tested: Vec<_> = ports(devices)
            .filter(|port| port.tested.is_some())
            .collect();
        if tested.is_empty() {
            return Vec::new();
        }
        let tested_nodes: HashSet<_> = tested.iter().map(|port| port.node.as_str()).collect();
        let with_row: HashSet<_> = ports(devices).map(|port| port.id.as_str()).collect();
        let mut left_out = Vec::new();
        let mut with_other_ports = Vec::new();
        for node in nodes {
            if !tested_nodes.contains(node.node.as_str()) {
                left_out.push(&node.node);
                continue;
            }
            for port in node.network_ports.iter().filter(|port| port.up) {
                if !with_row.contains(&*DeviceId::port(&node.node, &port.name)) {
                    with_other_ports.push(&node.node);
                }
            }
        }
        let was_capped = |port: &&&Device| {
            let state = self.states.get(&StateKey::of_device(port));
            state.is_some_and(|state| state.port.as_ref().is_some_and(|port| port.was_capped))
        };
        let capped: Vec<_> = tested
            .iter()
            .filter(was_capped)
            .map(|port| &port.node)
            .collect();

        let mut gaps = Vec::new();
        if !left_out.is_empty() {
            gaps.push(format!("the network of {}", hostlist::fold(left_out)));
        }
        if !with_other_ports.is_empty() {
            let ports = count(with_other_ports.len(), "other port");
            gaps.push(format!("{ports} of {}", hostlist::fold(with_other_ports)));
        }
        if !capped.is_empty() {
            let ports = count(capped.len(), "port");
            gaps.push(format!(
                "the full speed of {ports} of {}",
                hostlist::fold(capped)
            ));
        }
        gaps
    }
}
