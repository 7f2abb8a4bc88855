//! Prometheus's text format. A card's labels are dcgm-exporter's, so the two join on `UUID`.

use std::collections::{BTreeMap, HashMap};

use fleet_diagnosis::{Device, DeviceKind, Finding, Report};
use fleet_proto::text::{printable, shorten};
use fleet_proto::{Node, ids};

use crate::wording::VERDICTS;

type Labels = Vec<(&'static str, String)>;

/// A series may appear only once, so a repeat is dropped.
fn gauge(name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) -> String {
    let label = |(name, value): &(&str, String)| {
        format!(
            "{name}=\"{}\"",
            printable(&shorten(value, 300))
                .replace('\\', "\\\\")
                .replace('"', "\\\"")
        )
    };
    let series = |(labels, value): (Labels, f64)| {
        let labels: Vec<_> = labels
            .iter()
            .filter(|it| !it.1.is_empty())
            .map(label)
            .collect();
        (
            if labels.is_empty() {
                String::new()
            } else {
                format!("{{{}}}", labels.join(","))
            },
            value,
        )
    };
    let samples: BTreeMap<_, _> = samples.into_iter().map(series).collect();
    let mut out = format!("# HELP fleetctl_{name} {help}\n# TYPE fleetctl_{name} gauge\n");
    out.extend(
        samples
            .iter()
            .map(|(labels, value)| format!("fleetctl_{name}{labels} {value}\n")),
    );
    if samples.is_empty() {
        String::new()
    } else {
        out
    }
}

/// dcgm-exporter has had both spellings.
fn of_node(name: &str) -> Labels {
    vec![("Hostname", name.into()), ("hostname", name.into())]
}

fn of_id(id: &str) -> Labels {
    let index = id.rsplit_once("/gpu").map(|it| it.1);
    [
        of_node(ids::node_of(id)),
        index.map(|it| ("gpu", it.into())).into_iter().collect(),
    ]
    .concat()
}

fn of_device(device: &Device) -> Labels {
    let mut labels = of_id(&device.id);
    if device.kind == DeviceKind::Gpu {
        let name = labels.get(2).map(|index| format!("nvidia{}", index.1));
        let bus = device
            .pci_address
            .as_ref()
            .map(|it| format!("{:0>16}", it.to_uppercase()));
        let more = [
            ("UUID", device.uuid.clone()),
            ("pci_bus_id", bus),
            ("device", name),
            ("modelName", device.model.clone()),
        ];
        labels.extend(more.map(|(name, value)| (name, value.unwrap_or_default())));
    }
    labels
}

fn of_finding(finding: &Finding, devices: &HashMap<&str, &Device>) -> Vec<(Labels, f64)> {
    let cards = finding.devices.iter().map(|id| {
        devices
            .get(&**id)
            .map_or_else(|| of_id(id), |it| of_device(it))
    });
    let mut culprits: Vec<_> = cards
        .chain(finding.nodes.iter().map(|name| of_node(name)))
        .collect();
    culprits.resize(culprits.len().max(1), Vec::new());
    let silenced = finding
        .open
        .as_ref()
        .is_some_and(|open| open.acknowledgement.is_some());
    let own = vec![
        ("code", finding.code.clone()),
        ("cause", finding.cause.to_string()),
        ("confidence", finding.confidence.to_string()),
        ("action", finding.action.to_string()),
        ("acknowledged", silenced.to_string()),
    ];
    culprits
        .into_iter()
        .map(|labels| ([labels, own.clone()].concat(), 1.0))
        .collect()
}

pub fn of_report(report: &Report, now_ms: u64) -> String {
    let devices = || report.devices.iter().filter(|_| report.has_verdicts());
    let verdicts = |kind| {
        let sample = |it: &Device| {
            (
                [of_device(it), vec![("verdict", it.verdict.to_string())]].concat(),
                1.0,
            )
        };
        devices().filter(move |it| it.kind == kind).map(sample)
    };
    let tested = |device: &Device| {
        let of_run = report
            .run
            .as_ref()
            .filter(|_| device.verdict != fleet_diagnosis::Verdict::Untested);
        let time = device
            .tested
            .as_ref()
            .map(|it| &it.time)
            .or(of_run.and_then(|run| run.ended.as_ref()))?;
        let since = humantime::parse_rfc3339(time)
            .ok()?
            .duration_since(std::time::UNIX_EPOCH)
            .ok()?;
        Some((of_device(device), since.as_secs() as f64))
    };
    let count = |verdict: fleet_diagnosis::Verdict| {
        (
            vec![("verdict", verdict.to_string())],
            devices().filter(|it| it.verdict == verdict).count() as f64,
        )
    };
    let by_id = report.devices.iter().map(|it| (&*it.id, it)).collect();
    let findings = report
        .findings
        .iter()
        .chain(&report.acknowledged)
        .flat_map(|it| of_finding(it, &by_id));
    [
        gauge(
            "gpu_verdict",
            "1 for the verdict that the card has.",
            verdicts(DeviceKind::Gpu),
        ),
        gauge(
            "host_verdict",
            "1 for the verdict that the host's memory and cores have.",
            verdicts(DeviceKind::Host),
        ),
        gauge(
            "gpu_tested_timestamp_seconds",
            "When a burn-in last tested the card.",
            devices()
                .filter(|it| it.kind == DeviceKind::Gpu)
                .filter_map(tested),
        ),
        gauge("finding", "1 for each culprit of each finding.", findings),
        gauge(
            "devices",
            "Cards and hosts, by verdict.",
            VERDICTS.map(count),
        ),
        gauge(
            "simulated",
            "1 if any of these GPUs is simulated.",
            [(Vec::new(), u8::from(report.simulated).into())],
        ),
        gauge(
            "report_timestamp_seconds",
            "When these figures were made.",
            [(Vec::new(), (now_ms / 1000) as f64)],
        ),
    ]
    .concat()
}

pub fn of_coordinator(nodes: &[Node], active_runs: usize, waiting_webhooks: u64) -> String {
    let online = |node: &Node| {
        Some((
            of_node(&node.inventory.as_ref()?.node),
            u8::from(node.online).into(),
        ))
    };
    [
        gauge(
            "node_online",
            "1 while the node's agent is connected.",
            nodes.iter().filter_map(online),
        ),
        gauge(
            "runs_active",
            "Runs that have not ended.",
            [(Vec::new(), active_runs as f64)],
        ),
        gauge(
            "webhooks_waiting",
            "Messages that the webhook has not yet taken.",
            [(Vec::new(), waiting_webhooks as f64)],
        ),
    ]
    .concat()
}
