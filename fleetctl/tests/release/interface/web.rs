//! Lists the routes and the metrics, from a coordinator that serves a release's store.

use super::List;
use crate::harness::{Machine, Release, Store};

const ROUTES: [&str; 9] = [
    "/",
    "/runs",
    "/runs/",
    "/runs/1",
    "/runs/latest",
    "/runs/99",
    "/cards/n1/gpu0",
    "/cards/n1%2Fgpu0",
    "/metrics",
];

pub fn list(machine: &Machine, release: &Release) -> List {
    let store = Store::on_sqlite(release, machine);
    let coordinator = store.serve(machine);
    let origin = origin_in(&coordinator.log());
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false);
    let client: ureq::Agent = config.build().into();

    let mut list = List::new();
    for route in ROUTES {
        let mut response = client.get(format!("{origin}{route}")).call().unwrap();
        let status = response.status().as_u16();
        let media_type = response.body().mime_type().unwrap();
        list.insert(format!("route {route} gives {status} {media_type}"));
        if route == "/metrics" {
            let page = response.body_mut().read_to_string().unwrap();
            list.extend(page.lines().filter_map(fact_of_metric));
        }
    }
    list
}

/// The system chose the port, and the coordinator logged it.
fn origin_in(log: &str) -> String {
    const HOST: &str = "http://127.0.0.1:";
    let (_, rest) = log.split_once(HOST).unwrap();
    let port: String = rest.chars().take_while(char::is_ascii_digit).collect();
    format!("{HOST}{port}")
}

/// A metric's type, or a series with its labels in alphabetical order and its value.
fn fact_of_metric(line: &str) -> Option<String> {
    if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
        return Some(format!("metric {name_and_type}"));
    }
    if line.starts_with('#') {
        return None;
    }
    let (series, value) = line.rsplit_once(' ')?;
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    if name == "fleetctl_report_timestamp_seconds" {
        // Its value is the time of the request.
        return None;
    }
    let mut labels: Vec<_> = labels.trim_end_matches('}').split(',').collect();
    labels.sort_unstable();
    let value: f64 = value.parse().unwrap();
    Some(format!("series {name}{{{}}} {value}", labels.join(",")))
}
