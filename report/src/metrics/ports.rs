//! The metrics of network ports.

use fleet_diagnosis::{Device, PortDetails, Report};

use super::{Labels, count_series, gauge, node_labels, tested_series, verdict_series};
use crate::blame::name_on_node;
use crate::network::{self, is_port};
use crate::wording::or_blank;

const BYTES_IN_A_GBIT: f64 = 1e9 / 8.0;

/// The labels of every series that is about one port.
pub(super) fn port_labels(port: &Device) -> Labels {
    let mut labels = node_labels(&port.node);
    labels.extend([
        ("port", name_on_node(port).into()),
        ("link", or_blank(port.port.as_ref().map(|port| port.link))),
        ("rail", or_blank(network::rail(port))),
        ("leaf", or_blank(network::leaf(port))),
    ]);
    labels
}

/// The metrics of ports, of which a report with no port has none.
pub(super) fn of_ports(judged: &[Device], report: &Report) -> String {
    let ports = || judged.iter().filter(|device| is_port(device));
    if ports().next().is_none() {
        return String::new();
    }
    let speeds = |gbit_per_s: fn(&PortDetails) -> Option<f64>| {
        ports().filter_map(move |port| {
            let bytes_per_s = gbit_per_s(port.port.as_ref()?)? * BYTES_IN_A_GBIT;
            Some((port_labels(port), bytes_per_s.round() as u64))
        })
    };
    [
        gauge(
            "port_verdict",
            "1 for the verdict that the port has",
            ports().map(verdict_series),
        ),
        gauge(
            "port_tested_timestamp_seconds",
            "When a burn-in last tested the port",
            ports().filter_map(|port| tested_series(port, report)),
        ),
        gauge(
            "port_speed_bytes_per_second",
            "The speed of the port's best flow, in its slower direction",
            speeds(|port| port.gbit_per_s),
        ),
        gauge(
            "port_rate_bytes_per_second",
            "The rate that the port's link has agreed on",
            speeds(|port| port.rate_gbit_per_s),
        ),
        gauge("ports", "Network ports, by verdict", count_series(ports())),
    ]
    .concat()
}
