//! The device under test: every part that a later line may refer to, and the software on it.

use std::collections::HashSet;

use fleet_diagnosis::{Device, Finding, Report};
use fleet_proto::hostlist;
use serde_json::{Value, json};

use super::without_nulls;
use crate::blame::all_findings;
use crate::network::whereabouts;

/// A switch may have a node's name, and no node's has a colon.
fn switch_id(name: &str) -> String {
    format!("switch:{name}")
}

/// The `hardwareInfoId` of each device, node and switch that a finding names.
pub(super) fn culprit_ids(finding: &Finding) -> Vec<String> {
    let mut ids = [finding.devices.as_slice(), finding.nodes.as_slice()].concat();
    ids.extend(finding.switches.iter().map(|name| switch_id(name)));
    ids
}

fn of_device(device: &Device) -> Value {
    let location = whereabouts(device);
    without_nulls(json!({
        "hardwareInfoId": device.id,
        "name": device.id,
        "partType": device.kind,
        "partNumber": device.model,
        // A GeForce card has no serial, and its UUID is what follows it.
        "serialNumber": device.serial.as_ref().or(device.uuid.as_ref()),
        "version": device.vbios,
        "location": (!location.is_empty()).then_some(location),
        "computerSystem": device.node,
    }))
}

fn hardware_infos(report: &Report) -> Vec<Value> {
    let mut declared = HashSet::new();
    let mut infos = Vec::new();
    for device in &report.devices {
        if declared.insert(device.id.clone()) {
            infos.push(of_device(device));
        }
    }
    let nodes = report.nodes.iter().map(|node| &node.name);
    for name in nodes.chain(report.devices.iter().map(|device| &device.node)) {
        if declared.insert(name.clone()) {
            infos.push(json!({"hardwareInfoId": name, "name": name, "partType": "node"}));
        }
    }
    // Of a part that only a log or a table names, nothing else is known.
    for id in all_findings(report).flat_map(culprit_ids) {
        if declared.insert(id.clone()) {
            infos.push(json!({"hardwareInfoId": id, "name": id}));
        }
    }
    infos
}

fn software_infos(report: &Report) -> Vec<Value> {
    let drivers = report.nodes.iter().filter_map(|node| {
        Some(json!({
            "softwareInfoId": format!("{}/driver", node.name),
            "name": "NVIDIA driver",
            "softwareType": "SYSTEM",
            "version": node.driver.as_ref()?,
            "computerSystem": node.name,
        }))
    });
    drivers.collect()
}

/// The `dutInfo` of a report. Its id is a hostlist of the nodes, if it knows any.
pub(super) fn dut_info(report: &Report) -> Value {
    let mut id = hostlist::fold(report.nodes.iter().map(|node| &node.name));
    if id.is_empty() {
        id = hostlist::fold(all_findings(report).flat_map(Finding::places));
    }
    json!({
        "dutInfoId": if id.is_empty() { "unknown" } else { &id },
        "hardwareInfos": hardware_infos(report),
        "softwareInfos": software_infos(report),
    })
}
