//! What the views share about ports and the traffic between them.
//!
//! The map, the matrix and the table of collectives are laid out here, for the room that a format
//! has. Each format then only draws them.

pub(crate) mod axis;
pub(crate) mod collectives;
pub(crate) mod columns;
#[cfg(test)]
pub(crate) mod fixture;
#[cfg(test)]
mod format_tests;
pub(crate) mod map;
pub(crate) mod matrix;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};

use fleet_diagnosis::{Device, DeviceKind, Report, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::count;

use crate::blame::all_findings;
use crate::wording::{comma_list, or_blank};

/// A longer hostlist is no use as a label, and gives way to a count.
const MOST_LABEL_CHARACTERS: usize = 18;

/// Whether a device is a network port.
pub(crate) fn is_port(device: &Device) -> bool {
    device.kind == DeviceKind::Port
}

/// The ports among a report's devices.
pub(crate) fn ports(report: &Report) -> impl Iterator<Item = &Device> {
    report.devices.iter().filter(|device| is_port(device))
}

/// Whether the report is about the network, and has no card or host.
pub(crate) fn is_only_subject(report: &Report) -> bool {
    let scope = report.scope.as_ref();
    let was_asked_for = scope.is_some_and(|scope| scope.devices == [DeviceKind::Port]);
    let has_network = was_asked_for || report.network.is_some() || !report.devices.is_empty();
    has_network && report.devices.iter().all(is_port)
}

/// Whether a verdict blames the device. That of an untested one does not.
pub(crate) fn is_culprit(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Fail | Verdict::Suspect)
}

/// A port's leaf switch, if the topology is known.
pub(crate) fn leaf(port: &Device) -> Option<&str> {
    port.port.as_ref()?.leaf.as_deref()
}

/// The rail on which a port was tested.
pub(crate) fn rail(port: &Device) -> Option<&str> {
    port.port.as_ref()?.rail.as_deref()
}

/// The speed of a port's best flow. A bad partner does not lower it.
pub(crate) fn speed(port: &Device) -> Option<f64> {
    port.port.as_ref()?.gbit_per_s
}

/// A port's MAC address or GUID.
pub(crate) fn hardware_address(port: &Device) -> Option<&String> {
    port.port.as_ref()?.hardware_address.as_ref()
}

/// The value that all of these ports have, if they have the same one.
fn shared<'a>(ports: &[&'a Device], value: fn(&Device) -> Option<&str>) -> Option<&'a str> {
    let first = value(ports.first()?)?;
    let is_shared = ports.iter().all(|port| value(port) == Some(first));
    is_shared.then_some(first)
}

/// Orders ports by leaf and then by node, with those that have no leaf last.
fn by_leaf_and_node(left: &Device, right: &Device) -> Ordering {
    let by_leaf = match (leaf(left), leaf(right)) {
        (Some(left), Some(right)) if left != right => hostlist::compare(left, right),
        (left, right) => left.is_none().cmp(&right.is_none()),
    };
    by_leaf.then_with(|| hostlist::compare(&left.node, &right.node))
}

/// The leaf switches that findings name, each with the code of the first such finding.
struct NamedLeaves<'a>(HashMap<&'a str, &'a str>);

impl<'a> NamedLeaves<'a> {
    fn of(report: &'a Report) -> Self {
        let mut codes = HashMap::new();
        for finding in all_findings(report) {
            for switch in &finding.switches {
                codes.entry(switch.as_str()).or_insert(&*finding.code);
            }
        }
        Self(codes)
    }

    /// The code of the finding that names this port's leaf, if one does.
    fn code(&self, port: &Device) -> Option<&'a str> {
        self.0.get(leaf(port)?).copied()
    }
}

/// Writes a speed with about three significant digits.
pub(crate) fn figure(speed: f64) -> String {
    match speed {
        99.95.. => format!("{speed:.0}"),
        9.995.. => format!("{speed:.1}"),
        0.1.. => format!("{speed:.2}"),
        _ => format!("{speed:.3}"),
    }
}

/// The lowest and the highest of some speeds, as in "381 to 392". It is empty if there are none.
pub(crate) fn figure_range(speeds: impl Iterator<Item = f64> + Clone) -> String {
    let lowest = or_blank(speeds.clone().reduce(f64::min).map(figure));
    let highest = or_blank(speeds.reduce(f64::max).map(figure));
    if lowest == highest {
        lowest
    } else {
        format!("{lowest} to {highest}")
    }
}

/// One name as it is, several as a hostlist if that is short, and otherwise `counted`.
fn label(names: &[&str], counted: String) -> String {
    if let [only] = names {
        return (*only).into();
    }
    let folded = hostlist::fold(names);
    if folded.chars().count() <= MOST_LABEL_CHARACTERS {
        folded
    } else {
        counted
    }
}

/// Names the leaves of some ports, which are in the order of their leaves.
fn leaves_label<'a>(ports: impl Iterator<Item = &'a Device>) -> String {
    let mut leaves: Vec<&str> = ports.filter_map(leaf).collect();
    leaves.dedup();
    label(&leaves, format!("{} leaves", leaves.len()))
}

/// How to find a device. For a port that includes its leaf and its addresses.
pub(crate) fn whereabouts(device: &Device) -> String {
    let Some(port) = &device.port else {
        return device.whereabouts();
    };
    let named = |name: &str, value: &Option<String>| {
        or_blank(value.as_ref().map(|value| format!("{name} {value}")))
    };
    comma_list([
        device.whereabouts(),
        named("leaf", &port.leaf),
        named("address", &port.address),
        named("hardware address", &port.hardware_address),
    ])
}

/// What was measured on a port, as in "388 Gbit/s, latency 2.1 us". It is empty if nothing was.
pub(crate) fn measurements(device: &Device) -> String {
    let Some(port) = &device.port else {
        return String::new();
    };
    let from_gpu = port.gpu_gbit_per_s.map(figure);
    let retransmitted = port.retransmitted_percent.filter(|&percent| percent > 0.0);
    let counted = |number: Option<u64>, noun| {
        let number = number.filter(|&number| number > 0);
        number.map(|number| count(number, noun))
    };
    let parts = [
        speed(device).map(|speed| format!("{} Gbit/s", figure(speed))),
        from_gpu.map(|speed| format!("{speed} Gbit/s from GPU memory")),
        port.latency_us.map(|us| format!("latency {us:.1} us")),
        retransmitted.map(|percent| format!("{}% retransmitted", figure(percent))),
        counted(port.errors, "error"),
        counted(port.link_downs, "link drop"),
    ];
    comma_list(parts.into_iter().flatten())
}

/// Names the tests that ran between nodes, as in "nccl, rdma".
pub(crate) fn test_names(report: &Report) -> String {
    let tests = ports(report).flat_map(|port| &port.tests);
    let mut names: BTreeSet<&str> = tests.map(|test| &*test.name).collect();
    if !collectives::all(report).is_empty() {
        names.insert("nccl");
    }
    if names.is_empty() {
        return "network".into();
    }
    comma_list(names)
}

/// Says how much traffic there was, if there were flows.
pub(crate) fn traffic_summary(report: &Report) -> Option<String> {
    let network = report.network.as_ref()?;
    if network.flows.is_empty() {
        return None;
    }
    let mut summary = format!(
        "{} on {}, in {}.",
        count(network.flows.len(), "flow"),
        count(network.rails.len(), "rail"),
        count(network.rounds, "round")
    );
    if let Some(cap) = network.max_gbit_per_s {
        summary += &format!(" Each was capped at {} Gbit/s.", figure(cap));
    }
    Some(summary)
}
