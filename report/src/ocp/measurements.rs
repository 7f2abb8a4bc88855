//! The `measurement` artifacts: each device's figures, and those of links, all-reduces and trials.

use fleet_diagnosis::{Device, Measurements, PortDetails, Report, Speeds};
use serde_json::{Value, json};

use super::without_nulls;
use crate::speeds;

/// The name and the unit of each of [`Speeds::all`].
const SPEEDS: [(&str, &str); 5] = [
    ("memory-speed", "GB/s"),
    ("fp32-speed", "GFLOP/s"),
    ("tensor-speed", "GFLOP/s"),
    ("pcie-speed", "GB/s"),
    ("peer-speed", "GB/s"),
];

/// A measurement, unless its value is not known. A count has no unit.
fn measurement(name: &str, unit: Option<&str>, value: Value) -> Option<Value> {
    (!value.is_null()).then(|| json!({"name": name, "unit": unit, "value": value}))
}

/// Only a count that must be zero has a validator. The other limits depend on a card's peers.
fn wrong_values(wrong: u64, metadata: Value) -> Value {
    json!({
        "name": "wrong-values",
        "value": wrong,
        "validators": [{"type": "EQUAL", "value": 0}],
        "metadata": metadata,
    })
}

fn of_speeds(all: &Speeds) -> Vec<Value> {
    let mut measurements = Vec::new();
    for ((name, unit), speed) in SPEEDS.into_iter().zip(all.all()) {
        let Some(speed) = speed else { continue };
        let others = json!({
            "rated": speed.rated.map(speeds::exactly),
            "peers": speed.peers.map(speeds::exactly),
        });
        let value = json!(speeds::exactly(speed.measured));
        if let Some(mut measured) = measurement(name, Some(unit), value) {
            measured["metadata"] = without_nulls(others);
            measurements.push(measured);
        }
    }
    measurements
}

fn of_card(card: &Measurements) -> [Option<Value>; 6] {
    [
        measurement(
            "peak-temperature",
            Some("C"),
            json!(card.peak_temperature_c),
        ),
        measurement("heating-power", Some("W"), json!(card.heating_power_w)),
        measurement("ecc-corrected", None, json!(card.ecc_corrected)),
        measurement("ecc-uncorrected", None, json!(card.ecc_uncorrected)),
        measurement("remapped-rows", None, json!(card.remapped_rows)),
        measurement("pcie-replays", None, json!(card.pcie_replays)),
    ]
}

fn of_port(port: &PortDetails) -> [Option<Value>; 6] {
    [
        measurement("port-speed", Some("Gbit/s"), json!(port.gbit_per_s)),
        measurement(
            "port-speed-from-gpu",
            Some("Gbit/s"),
            json!(port.gpu_gbit_per_s),
        ),
        measurement("latency", Some("us"), json!(port.latency_us)),
        measurement(
            "retransmitted",
            Some("%"),
            json!(port.retransmitted_percent),
        ),
        measurement("port-errors", None, json!(port.errors)),
        measurement("link-downs", None, json!(port.link_downs)),
    ]
}

/// The wrong values of all of a device's tests, with the count of each test beside the sum.
fn of_tests(device: &Device) -> Option<Value> {
    let mut by_test = std::collections::BTreeMap::<&str, u64>::new();
    for test in &device.tests {
        let wrong = by_test.entry(&test.name).or_default();
        *wrong = wrong.saturating_add(test.wrong);
    }
    match by_test.values().copied().reduce(u64::saturating_add) {
        Some(wrong) => Some(wrong_values(wrong, json!(by_test))),
        None => Some(wrong_values(
            device.measured.as_ref()?.wrong_values?,
            Value::Null,
        )),
    }
}

/// All that was measured on a card, a host or a port.
pub(super) fn of_device(device: &Device) -> Vec<Value> {
    let mut measurements = Vec::from_iter(of_tests(device));
    measurements.extend(device.speeds.iter().flat_map(|all| of_speeds(all)));
    measurements.extend(device.measurements().iter().flat_map(of_card).flatten());
    measurements.extend(device.port.iter().flat_map(|port| of_port(port)).flatten());
    for measurement in &mut measurements {
        measurement["hardwareInfoId"] = json!(device.id);
    }
    measurements
}

/// Says what a measurement is of, where that is more than one part.
fn about(measurement: Option<Value>, metadata: &Value) -> Option<Value> {
    let mut measurement = measurement?;
    measurement["metadata"] = without_nulls(metadata.clone());
    Some(measurement)
}

/// The steps for what takes several devices at once, each with its name. None is empty.
pub(super) fn of_other_tests(report: &Report) -> Vec<(&'static str, Vec<Value>)> {
    let mut links = Vec::new();
    for link in &report.links {
        let metadata = json!({"devices": link.devices, "direct": link.direct, "wrong": link.wrong});
        let speed = measurement("link-speed", Some("GB/s"), json!(link.gb_per_s));
        links.extend(about(speed, &metadata));
    }
    let mut all_reduces = Vec::new();
    for result in report
        .network
        .iter()
        .flat_map(|network| &network.collectives)
    {
        let metadata = json!({"nodes": result.nodes, "outcome": result.outcome});
        let speed = measurement("bus-bandwidth", Some("GB/s"), json!(result.bus_gb_per_s));
        all_reduces.extend(about(speed, &metadata));
    }
    let mut trials = Vec::new();
    for trial in &report.trials {
        let metadata =
            json!({"number": trial.number, "devices": trial.devices, "seconds": trial.seconds});
        let outcome = measurement("trial-outcome", None, json!(trial.outcome));
        trials.extend(about(outcome, &metadata));
    }
    let mut steps = vec![
        ("links", links),
        ("all-reduces", all_reduces),
        ("trials", trials),
    ];
    steps.retain(|(_, measurements)| !measurements.is_empty());
    steps
}
