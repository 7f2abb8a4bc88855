//! The map of the fleet, by rack, node and device, and the filters that the script applies to it.

use std::collections::HashMap;

use fleet_diagnosis::{Device, DeviceKind, Node, Report, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::device_fragment;
use crate::network::{self, is_port};
use crate::wording::{VERDICTS, sign};

/// The rack that a node is in, going by its labels.
pub(super) fn rack(node: &Node) -> Option<&str> {
    node.labels.get("rack").map(String::as_str)
}

/// The name of a node's rack, which is empty if it has none.
fn rack_name(node: &Node) -> &str {
    rack(node).unwrap_or_default()
}

fn device_cell(device: &Device) -> Markup {
    let shape = match device.kind {
        DeviceKind::Gpu => "",
        DeviceKind::Host => " host",
        DeviceKind::Port => " port",
    };
    html! {
        a class={ "cell " (device.verdict) (shape) }
            href=(device_fragment(&device.id))
            title={ (printable(&device.id)) ": " (device.verdict) } { (sign(device.verdict)) }
    }
}

fn node_row(node: &Node, devices: &[Device]) -> Markup {
    let name = printable(&node.name);
    let has_problem = node.verdict != Verdict::Pass;
    // Worse verdicts sort first. If no device is as bad as the node, the fault is the node's own.
    let is_own_problem = has_problem && devices.iter().all(|device| device.verdict > node.verdict);
    // The network's own map has every port. Here one only explains its node's verdict.
    let is_shown = |device: &&Device| !is_port(device) || device.verdict != Verdict::Pass;
    html! {
        div.node data-name=(node.name) data-verdict=(node.verdict) {
            span.blamed[has_problem] title=(name) { (name) }
            @for device in devices.iter().filter(is_shown) { (device_cell(device)) }
            @if is_own_problem { small { "node: " (node.verdict) } }
            @if node.online == Some(false) { small { "offline" } }
        }
    }
}

/// They stay hidden until the script, which makes them work, has started.
fn filters(placeholder: &str) -> Markup {
    html! {
        div #filters hidden {
            input #search type="search" aria-label="Search" placeholder=(placeholder);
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

/// The map, which only a report with verdicts has. One of the network alone keeps just the search.
pub(super) fn section(report: &Report) -> Markup {
    let has_ports = network::ports(report).next().is_some();
    html! {
        @if network::is_only_subject(report) {
            @if has_ports {
                section #port-search { (filters("Node, port, leaf, rail, address or code")) }
            }
        } @else if report.has_verdicts() && !report.nodes.is_empty() {
            section {
                h2 { "Map" }
                (filters("Node, label, model, serial, UUID or code"))
                p {
                    small {
                        "Each square is a card, in nvidia-smi's order, and each circle is a host. "
                        @if has_ports { "An oval is a port that did not pass. " }
                        "Click one for its details."
                    }
                }
                (racks(report))
            }
        }
    }
}
