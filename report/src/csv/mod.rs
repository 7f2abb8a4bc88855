//! The report as CSV: a row for each device, and one for each finding that belongs to no device.
//!
//! The columns are a public contract, and a new one goes at the end.

mod given;

use std::io;

use fleet_diagnosis::{Device, Finding, Report, Speeds};
use fleet_proto::hostlist;
use fleet_proto::text::printable;

use self::given::Given;
use crate::blame::{Blame, acknowledgement, all_findings, brief};
use crate::network;
use crate::wording::or_blank;

/// The columns that hold text. Those of [`figure_header`] follow them, and then [`IMPACT_HEADER`].
const TEXT_HEADER: [&str; 20] = [
    "node",
    "device",
    "verdict",
    "code",
    "cause",
    "confidence",
    "action",
    "model",
    "uuid",
    "serial",
    "pci_address",
    "slot",
    "vbios",
    "peak_c",
    "run",
    "tested",
    "silenced_until",
    "simulated",
    "summary",
    "next_step",
];

/// What a finding of `analyze` has cost, and when. Other reports leave these empty.
const IMPACT_HEADER: [&str; 4] = ["failed_runs", "gpu_hours_lost", "began", "last_seen"];

/// What is particular to a port, and the switches that a finding names. Only a report that is about
/// the network has these columns.
const NETWORK_HEADER: [&str; 14] = [
    "link",
    "rail",
    "leaf",
    "address",
    "hardware_address",
    "rate_gbit_per_s",
    "mtu",
    "gbit_per_s",
    "gpu_gbit_per_s",
    "latency_us",
    "retransmitted_percent",
    "port_errors",
    "link_downs",
    "switches",
];

/// A spreadsheet runs a cell that starts like a formula, so such a cell gets a `'` in front.
/// Some locales split a row at semicolons, so each of them counts as the start of a cell too.
fn escape_formulas(text: &str) -> String {
    let escape = |part: &str| {
        let start = part.trim_start_matches([' ', '"']);
        if start.starts_with(['=', '+', '-', '@']) {
            format!("'{part}")
        } else {
            part.to_owned()
        }
    };
    let parts: Vec<_> = printable(text).split(';').map(escape).collect();
    parts.join(";")
}

/// The cells under [`TEXT_HEADER`], for a device, a finding, or a device and its finding.
fn text_cells(report: &Report, device: Option<&Device>, finding: Option<&Finding>) -> [String; 20] {
    let of_device = |field: fn(&Device) -> &Option<String>| {
        or_blank(device.and_then(|device| field(device).as_ref()))
    };
    let of_finding = |text: fn(&Finding) -> String| or_blank(finding.map(text));
    let node = match device {
        Some(device) => device.node.clone(),
        None => of_finding(|finding| hostlist::fold(finding.places())),
    };
    let id = match device {
        Some(device) => device.id.clone(),
        None => of_finding(|finding| finding.devices.join(" ")),
    };
    let verdict = match device {
        Some(device) if report.has_verdicts() => Some(device.verdict),
        _ => None,
    };
    // In the fleet's state each device has its own last run. Otherwise it is the report's run.
    let (run, tested) = match (
        device.and_then(|device| device.tested.as_ref()),
        &report.run,
    ) {
        (Some(tested), _) => (Some(tested.run), Some(&tested.time)),
        (None, Some(run)) => (Some(run.id), run.ended.as_ref()),
        (None, None) => (None, None),
    };
    let silence = finding.and_then(acknowledgement);
    [
        node,
        id,
        or_blank(verdict),
        of_finding(|finding| finding.code.to_string()),
        of_finding(|finding| finding.cause.to_string()),
        of_finding(|finding| finding.confidence.to_string()),
        of_finding(|finding| finding.action.to_string()),
        of_device(|device| &device.model),
        of_device(|device| &device.uuid),
        of_device(|device| &device.serial),
        of_device(|device| &device.pci_address),
        of_device(|device| &device.slot),
        of_device(|device| &device.vbios),
        or_blank(device.and_then(Device::peak_c)),
        or_blank(run),
        or_blank(tested),
        or_blank(silence.map(|silence| &silence.until)),
        report.simulated.to_string(),
        of_finding(|finding| brief(&finding.summary)),
        of_finding(|finding| brief(&finding.next_step)),
    ]
}

/// Each speed is followed by the card's rating and by the median of its peers.
fn figure_header() -> Vec<String> {
    let mut header = Vec::new();
    for name in Speeds::NAMES {
        header.extend([
            name.into(),
            format!("rated_{name}"),
            format!("peers_{name}"),
        ]);
    }
    header.push("heating_power_percent".into());
    header
}

fn figure_cells(device: Option<&Device>) -> Vec<String> {
    let speeds = device.and_then(|device| device.speeds.as_deref());
    let mut cells = Vec::new();
    for speed in speeds.map(Speeds::all).unwrap_or_default() {
        cells.push(or_blank(speed.map(|speed| speed.measured)));
        cells.push(or_blank(speed.and_then(|speed| speed.rated)));
        cells.push(or_blank(speed.and_then(|speed| speed.peers)));
    }
    cells.push(or_blank(device.and_then(Device::heating_power_percent)));
    cells
}

fn impact_cells(finding: Option<&Finding>) -> [String; 4] {
    let Some(impact) = finding.and_then(|finding| finding.impact.as_ref()) else {
        return Default::default();
    };
    [
        impact.failed_runs.to_string(),
        or_blank(impact.gpu_hours_lost),
        or_blank(impact.began.as_ref()),
        or_blank(impact.last_seen.as_ref()),
    ]
}

fn network_cells(device: Option<&Device>, finding: Option<&Finding>) -> [String; 14] {
    let port = device.and_then(|device| device.port.as_deref());
    [
        or_blank(port.map(|port| port.link)),
        or_blank(port.and_then(|port| port.rail.as_ref())),
        or_blank(port.and_then(|port| port.leaf.as_ref())),
        or_blank(port.and_then(|port| port.address.as_ref())),
        or_blank(port.and_then(|port| port.hardware_address.as_ref())),
        or_blank(port.and_then(|port| port.rate_gbit_per_s)),
        or_blank(port.and_then(|port| port.mtu)),
        or_blank(port.and_then(|port| port.gbit_per_s)),
        or_blank(port.and_then(|port| port.gpu_gbit_per_s)),
        or_blank(port.and_then(|port| port.latency_us)),
        or_blank(port.and_then(|port| port.retransmitted_percent)),
        or_blank(port.and_then(|port| port.errors)),
        or_blank(port.and_then(|port| port.link_downs)),
        or_blank(finding.map(|finding| brief(&finding.switches.join(" ")))),
    ]
}

fn has_network(report: &Report) -> bool {
    let names_switch = all_findings(report).any(|finding| !finding.switches.is_empty());
    names_switch || report.network.is_some() || network::ports(report).next().is_some()
}

fn row(
    report: &Report,
    device: Option<&Device>,
    finding: Option<&Finding>,
    has_network: bool,
    given: Option<&Given<'_>>,
) -> impl Iterator<Item = String> {
    let texts = text_cells(report, device, finding).map(|text| escape_formulas(&text));
    let impact = impact_cells(finding).map(|text| escape_formulas(&text));
    let network = has_network.then(|| network_cells(device, finding));
    let network = network
        .into_iter()
        .flatten()
        .map(|text| escape_formulas(&text));
    let given = given.map(|given| given.cells(device)).into_iter().flatten();
    texts
        .into_iter()
        .chain(figure_cells(device))
        .chain(impact)
        .chain(given.map(|text| escape_formulas(&text)))
        .chain(network)
}

/// Writes the report as CSV, with a header.
pub fn csv(report: &Report) -> io::Result<Vec<u8>> {
    let blame = Blame::of(report);
    let has_network = has_network(report);
    let network_header = has_network.then_some(NETWORK_HEADER);
    let given = report.has_verdicts().then(|| Given::of(report));
    let given_header = given.is_some().then_some(given::HEADER);
    let mut out = ::csv::Writer::from_writer(Vec::new());
    out.write_record(
        TEXT_HEADER
            .map(String::from)
            .into_iter()
            .chain(figure_header())
            .chain(IMPACT_HEADER.map(String::from))
            .chain(given_header.into_iter().flatten().map(String::from))
            .chain(network_header.into_iter().flatten().map(String::from)),
    )?;
    for device in &report.devices {
        out.write_record(row(
            report,
            Some(device),
            blame.behind(device),
            has_network,
            given.as_ref(),
        ))?;
    }
    for finding in blame.without_a_device() {
        out.write_record(row(
            report,
            None,
            Some(finding),
            has_network,
            given.as_ref(),
        ))?;
    }
    out.into_inner().map_err(|error| error.into_error())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_cell_starts_a_formula() {
        let cells = ["=1+1", "\t@SUM(A1)", "a;-2", "x = 1"].map(super::escape_formulas);
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "a;'-2", "x = 1"]);
    }
}
