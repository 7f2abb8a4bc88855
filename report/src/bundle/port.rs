//! The sections of a return request that are particular to a network port.

use fleet_diagnosis::{Device, FlowSummary};

use super::{ReturnRequest, fact_row};
use crate::blame::{DevicesById, devices_by_id};
use crate::markdown::table;
use crate::network::figure;
use crate::wording::or_blank;

const FLOW_HEADER: [&str; 8] = [
    "Round",
    "Partner",
    "Partner's verdict",
    "Flow",
    "Sent, Gbit/s",
    "Received, Gbit/s",
    "Retransmitted, %",
    "Wrong words",
];

const OTHER_FILES: &str = "\n- `report.html` and `report.json`: the run, for this port and its \
    partners.\n- `history.json`: the port's verdicts, and the times that it lost its link.\n";

const CAVEAT: &str = "Traffic cannot tell an adapter from its cable, or from the switch's end of \
    that. Swap the cable and test again before you return the adapter.";

fn identity(device: &Device) -> String {
    let port = device.port.as_deref();
    let rows = [
        fact_row("Adapter", device.model.as_ref()),
        fact_row("Serial", Some("read it off the adapter's label")),
        fact_row("Device", Some(&device.id)),
        fact_row("PCI address", device.pci_address.as_ref()),
        fact_row("Hardware address", crate::network::hardware_address(device)),
        fact_row("Link", port.map(|port| port.link)),
        fact_row(
            "Link rate, Gbit/s",
            port.and_then(|port| port.rate_gbit_per_s),
        ),
        fact_row("MTU", port.and_then(|port| port.mtu)),
        fact_row("Errors in the test", port.and_then(|port| port.errors)),
        fact_row(
            "Link drops in the test",
            port.and_then(|port| port.link_downs),
        ),
    ];
    format!("{}\n{CAVEAT}\n", table(["Fact", "Value"], rows))
}

/// A flow as this port saw it, if it took part.
fn flow_row(flow: &FlowSummary, port: &Device, devices: &DevicesById<'_>) -> Option<[String; 8]> {
    let own = flow.ports.iter().position(|id| *id == port.id)?;
    let partner = &flow.ports[1 - own];
    Some([
        flow.round.to_string(),
        partner.clone(),
        or_blank(devices.get(partner.as_str()).map(|partner| partner.verdict)),
        flow.outcome.to_string(),
        or_blank(flow.gbit_per_s[own].map(figure)),
        or_blank(flow.gbit_per_s[1 - own].map(figure)),
        or_blank(flow.retransmitted_percent),
        flow.wrong.to_string(),
    ])
}

fn flows(request: &ReturnRequest<'_>) -> String {
    let devices = devices_by_id(request.report);
    let network = request.report.network.iter();
    let rows: Vec<_> = network
        .flat_map(|network| &network.flows)
        .filter_map(|flow| flow_row(flow, request.card, &devices))
        .collect();
    if rows.is_empty() {
        return "\nNone is on record.\n".into();
    }
    table(FLOW_HEADER, rows)
}

/// The cover's sections, each after its title.
pub(super) fn sections(request: &ReturnRequest<'_>) -> Vec<(&'static str, String)> {
    vec![
        ("The port", identity(request.card)),
        ("Findings", request.findings()),
        ("Flows", flows(request)),
        ("Other files", OTHER_FILES.into()),
    ]
}
