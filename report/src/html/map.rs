//! The map of the fleet, by rack, node and device, and the filters that the script applies to it.

use std::collections::HashMap;

use fleet_diagnosis::{Device, DeviceKind, Node, Report, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::{device_fragment, sign};
use crate::wording::VERDICTS;

/// The rack that a node is in, going by its labels.
pub(super) fn rack(node: &Node) -> Option<&str> {
    node.labels.get("rack").map(String::as_str)
}

/// The name of a node's rack, which is empty if it has none.
fn rack_name(node: &Node) -> &str {
    rack(node).unwrap_or_default()
}

fn device_cell(device: &Device) -> Markup {
    html! {
        a class={ "cell " (device.verdict) @if device.kind == DeviceKind::Host { " host" } }
            href=(device_fragment(&device.id))
            title={ (printable(&device.id)) ": " (device.verdict) } { (sign(device.verdict)) }
    }
}

fn node_row(node: &Node, devices: &[Device]) -> Markup {
    let name = printable(&node.name);
    let has_problem = node.verdict != Verdict::Pass;
    // Worse verdicts sort first. If no device is as bad as the node, the fault is the node's own.
    let is_own_problem = has_problem && devices.iter().all(|device| device.verdict > node.verdict);
    html! {
        div.node data-name=(node.name) data-verdict=(node.verdict) {
            span.blamed[has_problem] title=(name) { (name) }
            @for device in devices { (device_cell(device)) }
            @if is_own_problem { small { "node: " (node.verdict) } }
        }
    }
}

/// They stay hidden until the script, which makes them work, has started.
fn filters() -> Markup {
    html! {
        div #filters hidden {
            input #search type="search" aria-label="Search"
                placeholder="Node, label, model, serial, UUID or code";
            @for verdict in VERDICTS {
                label { input type="checkbox" value=(verdict) checked; (verdict) }
            }
            output #matches {}
        }
    }
}

fn racks(report: &Report) -> Markup {
    let devices_by_node: HashMap<&str, &[Device]> = report
        .devices
        .chunk_by(|left, right| left.node == right.node)
        .map(|devices| (&*devices[0].node, devices))
        .collect();
    let devices_of = |node: &Node| {
        devices_by_node
            .get(&*node.name)
            .copied()
            .unwrap_or_default()
    };
    let mut nodes: Vec<&Node> = report.nodes.iter().collect();
    nodes.sort_by(|left, right| hostlist::compare(rack_name(left), rack_name(right)));
    let has_racks = nodes.iter().any(|node| !rack_name(node).is_empty());
    html! {
        div #map.racks[has_racks] {
            @for rack in nodes.chunk_by(|left, right| rack_name(left) == rack_name(right)) {
                div.rack {
                    @if has_racks {
                        @match rack_name(rack[0]) {
                            "" => { h3 { "No rack label" } }
                            name => { h3 { "Rack " (printable(name)) } }
                        }
                    }
                    @for node in rack { (node_row(node, devices_of(node))) }
                }
            }
        }
    }
}

/// The map, which only a report with verdicts has.
pub(super) fn section(report: &Report) -> Markup {
    html! {
        @if report.has_verdicts() && !report.nodes.is_empty() {
            section {
                h2 { "Map" }
                (filters())
                p {
                    small {
                        "Each square is a card, in nvidia-smi's order, and each circle is a host. "
                        "Click one for its details."
                    }
                }
                (racks(report))
            }
        }
    }
}
