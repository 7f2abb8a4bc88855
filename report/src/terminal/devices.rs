//! The terminal's tables of devices and their verdicts.

use std::collections::BTreeMap;

use comfy_table::Color;
use fleet_diagnosis::{Coverage, Device, DeviceKind, Verdict};
use fleet_proto::text::bytes;
use fleet_proto::{Test, hostlist};

use crate::blame::name_on_node;
use crate::layout::{Style, Table};
use crate::network::{hardware_address, is_port};
use crate::state::date_of;
use crate::wording::{comma_list, counted_models, or_blank, short_model};

/// The colour in which a verdict is shown.
pub(super) fn colour(verdict: Verdict) -> Color {
    match verdict {
        Verdict::Fail => Color::Red,
        Verdict::Suspect | Verdict::Untested => Color::Yellow,
        Verdict::Pass => Color::Green,
    }
}

/// The state of the fleet, with a row for every device so that a delivery can be checked off.
pub(super) fn fleet_table(devices: &[Device], style: Style) -> String {
    let header = [
        "Device",
        "Model",
        "Serial or UUID",
        "Verdict",
        "Last tested",
        "Reason",
    ];
    let mut table = Table::new(header)
        .colouring("Verdict")
        .optional("Reason")
        .expendable("Model");
    for device in devices {
        let identity = device.serial.as_ref().or(device.uuid.as_ref());
        let cells = [
            device.id.clone(),
            or_blank(device.model.as_deref().map(short_model)),
            or_blank(identity.or(hardware_address(device))),
            device.verdict.to_string(),
            last_tested(device),
            or_blank(device.reason.as_ref()),
        ];
        table.add_coloured_row(cells, Some(colour(device.verdict)));
    }
    table.render(style)
}

fn last_tested(device: &Device) -> String {
    let Some(tested) = &device.tested else {
        return "never".into();
    };
    let date = date_of(&tested.time);
    format!("{date}, run {}", tested.run)
}

/// The verdicts of one run's cards and hosts. Those that are alike share a row, so a large run fits
/// a screen.
pub(super) fn run_table(devices: &[Device], style: Style) -> String {
    let devices: Vec<&Device> = devices.iter().filter(|device| !is_port(device)).collect();
    if devices.is_empty() {
        return String::new();
    }
    let mut groups = Groups::new();
    for node in devices.chunk_by(|left, right| left.node == right.node) {
        group_node(node, &mut groups);
    }
    let header = [
        "Nodes",
        "Devices",
        "Verdict",
        "Memory tested",
        "Max temp",
        "Reason",
    ];
    let mut table = Table::new(header).colouring("Verdict");
    for (key, devices) in groups {
        let cells = [
            hostlist::fold(devices.iter().map(|device| &device.node)),
            key.description,
            key.verdict.to_string(),
            memory_tested(&devices),
            highest_temperature(&devices),
            or_blank(key.reason),
        ];
        table.add_coloured_row(cells, Some(colour(key.verdict)));
    }
    table.render(style)
}

/// The devices of each row.
type Groups<'a> = BTreeMap<RowKey<'a>, Vec<&'a Device>>;

/// Devices with the same key share a row. Rows sort in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey<'a> {
    verdict: Verdict,
    reason: Option<&'a str>,
    is_whole_node: bool,
    /// Set for a device that needs attention, which keeps it on a row of its own.
    only_node: Option<&'a str>,
    /// Which of each node's devices the row is about.
    description: String,
}

impl<'a> RowKey<'a> {
    fn like(device: &'a Device, description: String) -> Self {
        Self {
            verdict: device.verdict,
            reason: device.reason.as_deref(),
            is_whole_node: false,
            only_node: None,
            description,
        }
    }
}

/// Puts the devices of one node into rows. They stay together if they all passed, or were all left
/// untested for one reason.
fn group_node<'a>(node: &[&'a Device], groups: &mut Groups<'a>) {
    let first = node[0];
    let is_faultless = matches!(first.verdict, Verdict::Pass | Verdict::Untested);
    if is_faultless && node.iter().all(|device| device.reason == first.reason) {
        let mut key = RowKey::like(first, describe_node(node));
        key.is_whole_node = true;
        groups.entry(key).or_default().extend(node);
        return;
    }
    let mut passed = Vec::new();
    for &device in node {
        if device.verdict == Verdict::Pass {
            passed.push(device);
        } else {
            let mut key = RowKey::like(device, describe_device(device));
            key.only_node = Some(&device.node);
            groups.insert(key, vec![device]);
        }
    }
    if let Some(first_passed) = passed.first() {
        let names = hostlist::fold(passed.iter().map(|device| name_on_node(device)));
        let key = RowKey::like(first_passed, names);
        groups.entry(key).or_default().extend(passed);
    }
}

/// Lists what a node has, as in "8 x H200, host".
fn describe_node(node: &[&Device]) -> String {
    let gpus = node.iter().filter(|device| device.kind == DeviceKind::Gpu);
    let models = counted_models(gpus.map(|gpu| gpu.model.as_deref().unwrap_or_default()));
    let has_host = node.iter().any(|device| device.kind == DeviceKind::Host);
    comma_list([&*models, if has_host { "host" } else { "" }])
}

/// Names a device on its node, as in "gpu1 (H200)".
fn describe_device(device: &Device) -> String {
    let name = name_on_node(device);
    match &device.model {
        Some(model) if device.kind == DeviceKind::Gpu => format!("{name} ({})", short_model(model)),
        _ => name.into(),
    }
}

fn highest_temperature(devices: &[&Device]) -> String {
    let highest = devices
        .iter()
        .filter_map(|device| device.peak_c())
        .reduce(f64::max);
    or_blank(highest.map(|celsius| format!("{celsius:.0} C")))
}

/// How much memory a device had tested, if any of its tests sweeps memory.
fn memory_coverage(device: &Device) -> Option<&Coverage> {
    let mut tests = device.tests.iter();
    if tests.any(|test| test.name.parse().is_ok_and(Test::sweeps_memory)) {
        device.coverage.as_ref()
    } else {
        None
    }
}

/// Rounds down to a tenth, so that 100.0 means all of it.
fn percent_of_free(coverage: &Coverage) -> f64 {
    let per_mille = 1000.0 * coverage.tested_bytes as f64 / coverage.free_bytes.max(1) as f64;
    per_mille.floor() / 10.0
}

/// The least memory tested on any of these devices: for cards a share, and for hosts a size.
fn memory_tested(devices: &[&Device]) -> String {
    let coverages = |kind| {
        let of_kind = devices.iter().filter(move |device| device.kind == kind);
        of_kind.filter_map(|device| memory_coverage(device))
    };
    let card_percent = coverages(DeviceKind::Gpu)
        .map(percent_of_free)
        .reduce(f64::min);
    let host_bytes = coverages(DeviceKind::Host)
        .map(|host| host.tested_bytes)
        .min();
    comma_list([
        or_blank(card_percent.map(|percent| format!("{percent:.1}% of free"))),
        or_blank(host_bytes.map(|tested| format!("host {}", bytes(tested)))),
    ])
}
