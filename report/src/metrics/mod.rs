//! Metrics in Prometheus's text format, for `/metrics` and for node_exporter's textfile collector.
//!
//! Their names and labels are a public contract. A card's labels are those of dcgm-exporter, so
//! that a query can join the two on `UUID`.

mod cards;
mod passes;
mod ports;

use std::sync::atomic::AtomicU64;
use std::time::UNIX_EPOCH;

use fleet_diagnosis::{Device, DeviceKind, Finding, Node, Report, Verdict};
use fleet_proto::ids;
use fleet_proto::text::{printable, shorten};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use self::cards::of_cards;
use self::passes::of_passes;
use self::ports::{of_ports, port_labels};
use crate::blame::{DevicesById, acknowledgement, all_findings, devices_by_id};
use crate::network::is_port;
use crate::wording::{VERDICTS, or_blank};

/// The `Content-Type` of this format.
pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

const MOST_LABEL_CHARACTERS: usize = 300;

/// The names and values that tell one series of a metric from the others.
type Labels = Vec<(&'static str, String)>;

const NO_LABELS: Labels = Vec::new();

/// Writes one metric. Labels with no value are left out, and a repeated series counts once.
fn gauge(name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) -> String {
    let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
    for (mut labels, value) in series {
        labels.retain(|(_, text)| !text.is_empty());
        for (_, text) in &mut labels {
            *text = printable(&shorten(text, MOST_LABEL_CHARACTERS));
        }
        family.get_or_create(&labels).set(value);
    }
    let mut registry = Registry::with_prefix("fleetctl");
    registry.register(name, help, family);
    let mut text = String::new();
    // Writing to a string cannot fail.
    prometheus_text::encode(&mut text, &registry).ok();

    // The series come in a new order each time. Sorting leaves `# HELP` and `# TYPE` in front.
    let mut lines: Vec<_> = text.split_inclusive('\n').collect();
    lines.sort_unstable();
    lines.concat()
}

/// Different versions of dcgm-exporter use different spellings, so both are given.
fn node_labels(name: &str) -> Labels {
    vec![("Hostname", name.into()), ("hostname", name.into())]
}

fn gpu_index(device_id: &str) -> Option<&str> {
    let (_node, index) = device_id.rsplit_once("/gpu")?;
    Some(index)
}

/// The labels that a device's id alone gives.
fn id_labels(device_id: &str) -> Labels {
    let mut labels = node_labels(ids::node_of(device_id));
    labels.push(match device_id.split_once('/') {
        Some((_, name)) if ids::is_port(device_id) => ("port", name.into()),
        _ => ("gpu", or_blank(gpu_index(device_id))),
    });
    labels
}

fn device_labels(device: &Device) -> Labels {
    if is_port(device) {
        return port_labels(device);
    }
    let mut labels = id_labels(&device.id);
    if device.kind == DeviceKind::Gpu {
        // dcgm-exporter writes a PCI address in capitals, with eight digits for its domain.
        let address = device.pci_address.as_ref();
        let bus_id = address.map(|address| format!("{:0>16}", address.to_uppercase()));
        let device_file = gpu_index(&device.id).map(|index| format!("nvidia{index}"));
        labels.extend([
            ("UUID", or_blank(device.uuid.as_ref())),
            ("pci_bus_id", or_blank(bus_id)),
            ("device", or_blank(device_file)),
            ("modelName", or_blank(device.model.as_ref())),
        ]);
    }
    labels
}

fn verdict_series(device: &Device) -> (Labels, u64) {
    let mut labels = device_labels(device);
    labels.push(("verdict", device.verdict.to_string()));
    (labels, 1)
}

/// When the device was last tested. In the report of one run, that is when the run ended.
fn tested_series(device: &Device, report: &Report) -> Option<(Labels, u64)> {
    let time = match &device.tested {
        Some(tested) => &tested.time,
        None if device.verdict == Verdict::Untested => return None,
        None => report.run.as_ref()?.ended.as_ref()?,
    };
    Some((device_labels(device), unix_seconds(time)?))
}

fn unix_seconds(rfc3339: &str) -> Option<u64> {
    let time = humantime::parse_rfc3339(rfc3339).ok()?;
    Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// One series for each device, node and switch that a finding blames, or one if it blames none.
fn finding_series(finding: &Finding, devices: &DevicesById<'_>) -> Vec<(Labels, u64)> {
    let mut culprits = Vec::new();
    for id in &finding.devices {
        culprits.push(match devices.get(id.as_str()) {
            Some(device) => device_labels(device),
            None => id_labels(id),
        });
    }
    culprits.extend(finding.nodes.iter().map(|name| node_labels(name)));
    let switches = finding.switches.iter();
    culprits.extend(switches.map(|name| vec![("switch", name.clone())]));
    if culprits.is_empty() {
        culprits.push(NO_LABELS);
    }
    let finding_labels = [
        ("code", finding.code.to_string()),
        ("cause", finding.cause.to_string()),
        ("confidence", finding.confidence.to_string()),
        ("action", finding.action.to_string()),
        (
            "acknowledged",
            acknowledgement(finding).is_some().to_string(),
        ),
    ];
    culprits
        .into_iter()
        .map(|culprit| ([&culprit[..], &finding_labels].concat(), 1))
        .collect()
}

fn online_series(node: &Node) -> Option<(Labels, u64)> {
    Some((node_labels(&node.name), node.online?.into()))
}

/// How many of these devices have each verdict.
fn count_series<'a>(devices: impl Iterator<Item = &'a Device> + Clone) -> [(Labels, u64); 4] {
    VERDICTS.map(|verdict| {
        let with_verdict = devices.clone().filter(|device| device.verdict == verdict);
        (
            vec![("verdict", verdict.to_string())],
            with_verdict.count() as u64,
        )
    })
}

/// Writes the metrics of a report: verdicts, findings, measurements and times.
pub fn of_report(report: &Report, now_ms: u64) -> String {
    // The measurements are by far the largest part, so the rest is added to them.
    of_cards(judged_devices(report)) + &without_measurements(report, now_ms)
}

/// The devices whose verdicts come from tests.
fn judged_devices(report: &Report) -> &[Device] {
    if report.has_verdicts() {
        &report.devices
    } else {
        &[]
    }
}

/// The same without the cards' measurements, for a fleet that has too many of those.
pub fn without_measurements(report: &Report, now_ms: u64) -> String {
    let judged = judged_devices(report);
    let of_kind = |kind| judged.iter().filter(move |device| device.kind == kind);
    let devices = devices_by_id(report);
    [
        gauge(
            "gpu_verdict",
            "1 for the verdict that the card has",
            of_kind(DeviceKind::Gpu).map(verdict_series),
        ),
        gauge(
            "host_verdict",
            "1 for the verdict that the host's memory and cores have",
            of_kind(DeviceKind::Host).map(verdict_series),
        ),
        gauge(
            "gpu_tested_timestamp_seconds",
            "When a burn-in last tested the card",
            of_kind(DeviceKind::Gpu).filter_map(|card| tested_series(card, report)),
        ),
        gauge(
            "finding",
            "1 for each culprit of each finding",
            all_findings(report).flat_map(|finding| finding_series(finding, &devices)),
        ),
        gauge(
            "devices",
            "Cards and hosts, by verdict",
            count_series(judged.iter().filter(|device| !is_port(device))),
        ),
        of_passes(report),
        of_ports(judged, report),
        gauge(
            "node_online",
            "1 while the node's agent is connected",
            report.nodes.iter().filter_map(online_series),
        ),
        gauge(
            "simulated",
            "1 if any of these GPUs is simulated",
            [(NO_LABELS, report.simulated.into())],
        ),
        gauge(
            "report_timestamp_seconds",
            "When these figures were made",
            [(NO_LABELS, now_ms / 1000)],
        ),
    ]
    .concat()
}

/// Writes the metrics that only a running coordinator has.
pub fn of_coordinator(active_runs: usize, waiting_webhooks: u64) -> String {
    [
        gauge(
            "runs_active",
            "Runs that have not ended",
            [(NO_LABELS, active_runs as u64)],
        ),
        gauge(
            "webhooks_waiting",
            "Messages that the webhook has not yet taken",
            [(NO_LABELS, waiting_webhooks)],
        ),
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_are_sorted_escaped_and_unique_and_a_metric_with_none_is_left_out() {
        let series = |text: &str| (vec![("name", text.into()), ("blank", String::new())], 7);
        let expected = r#"# HELP fleetctl_example Some help.
# TYPE fleetctl_example gauge
fleetctl_example{name="a\"\\ "} 7
fleetctl_example{name="b"} 7
fleetctl_example{name="c"} 7
"#;
        let all = ["c", "b", "a\"\\\n", "b"].map(series);
        assert_eq!(gauge("example", "Some help", all), expected);
        assert_eq!(gauge("example", "Some help", []), "");
    }

    #[test]
    fn a_report_gives_plain_prometheus_text() {
        let text = of_report(&crate::fixture::one_failure(), 5000);
        let card =
            r#"Hostname="n1",hostname="n1",gpu="0",device="nvidia0",modelName="NVIDIA H200""#;
        for line in [
            format!("fleetctl_gpu_verdict{{{card},verdict=\"fail\"}} 1\n"),
            format!("fleetctl_gpu_tested_timestamp_seconds{{{card}}} 1767225660\n"),
            "fleetctl_devices{verdict=\"suspect\"} 0\n".into(),
        ] {
            assert!(text.contains(&line), "{line} is not in {text}");
        }
        assert!(text.ends_with("\nfleetctl_report_timestamp_seconds 5\n"));
    }
}
