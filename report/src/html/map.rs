//! The fleet by rack, node and card.

use std::collections::HashMap;

use fleet_diagnosis::{Device, DeviceKind, Node, Report, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::{encoded, sign};
use crate::wording::VERDICTS;

fn node(node: &Node, devices: &[Device]) -> Markup {
    let is_blamed_itself =
        node.verdict < Verdict::Pass && devices.iter().all(|it| it.verdict > node.verdict);
    html! {
        div.node data-name=(node.name) data-verdict=(node.verdict) {
            span.blamed[node.verdict < Verdict::Pass] title=(printable(&node.name)) { (printable(&node.name)) }
            @for device in devices {
                a class={ "cell " (device.verdict) @if device.kind == DeviceKind::Host { " host" } }
                    href={ "#device=" (encoded(&device.id)) } title={ (printable(&device.id)) ": " (device.verdict) } { (sign(device.verdict)) }
            }
            @if is_blamed_itself { small { "node " (node.verdict) } }
        }
    }
}

pub fn section(report: &Report) -> Markup {
    let devices: HashMap<_, _> = report
        .devices
        .chunk_by(|left, right| left.node == right.node)
        .map(|it| (&it[0].node, it))
        .collect();
    let mut nodes: Vec<_> = report
        .nodes
        .iter()
        .map(|node| (node.labels.get("rack").map_or("", String::as_str), node))
        .collect();
    nodes.sort_by(|left, right| hostlist::compare(left.0, right.0));
    let has_racks = nodes.iter().any(|it| !it.0.is_empty());
    html! {
        @if report.has_verdicts() && !nodes.is_empty() { section {
            h2 { "Map" }
            div #filters hidden {
                input #search type="search" placeholder="Node, label, model, serial, UUID or code" aria-label="Search";
                @for verdict in VERDICTS { label { input type="checkbox" value=(verdict) checked; (verdict) } }
                output #matches {}
            }
            p { small { "A square is a card, in the order of nvidia-smi, and a circle is a host. Choose one for its details." } }
            div #map.racks[has_racks] { @for rack in nodes.chunk_by(|left, right| left.0 == right.0) { div.rack {
                @if has_racks { h3 { @if rack[0].0.is_empty() { "No rack" } @else { "Rack " (printable(rack[0].0)) } } }
                @for (_, it) in rack { (node(it, devices.get(&it.name).copied().unwrap_or_default())) }
            } } }
        } }
    }
}
