//! CSV: a row for each device, and one for each finding that is about none of them.

use fleet_diagnosis::{Device, Finding, Report, Speeds};
use fleet_proto::hostlist;
use fleet_proto::text::printable;

use crate::blame::{Blame, brief};

const HEADER: [&str; 20] = [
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

/// A spreadsheet would run a cell that starts like a formula, even where it splits the row at semicolons.
fn cell(text: String) -> String {
    let inert = |part: &str| {
        let is_formula = part
            .trim_start_matches([' ', '"'])
            .starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    printable(&text)
        .split(';')
        .map(inert)
        .collect::<Vec<_>>()
        .join(";")
}

fn row(
    report: &Report,
    device: Option<&Device>,
    finding: Option<&Finding>,
) -> impl Iterator<Item = String> {
    let of_device = |field: fn(&Device) -> &Option<String>| device.and_then(|it| field(it).clone());
    let tested = device.and_then(|it| it.tested.as_ref());
    let run = report.run.as_ref();
    [
        device
            .map(|it| it.node.clone())
            .or_else(|| finding.map(|it| hostlist::fold(it.places()))),
        device
            .map(|it| it.id.clone())
            .or_else(|| finding.map(|it| it.devices.join(" "))),
        device
            .filter(|_| report.has_verdicts())
            .map(|it| it.verdict.to_string()),
        finding.map(|it| it.code.clone()),
        finding.map(|it| it.cause.to_string()),
        finding.map(|it| it.confidence.to_string()),
        finding.map(|it| it.action.to_string()),
        of_device(|it| &it.model),
        of_device(|it| &it.uuid),
        of_device(|it| &it.serial),
        of_device(|it| &it.pci_address),
        of_device(|it| &it.slot),
        of_device(|it| &it.vbios),
        device.and_then(Device::peak_c).map(|it| it.to_string()),
        tested
            .map(|it| it.run)
            .or(run.map(|it| it.id))
            .map(|it| it.to_string()),
        tested
            .map(|it| it.time.clone())
            .or(run.and_then(|it| it.ended.clone())),
        finding.and_then(|it| Some(it.open.as_ref()?.acknowledgement.as_ref()?.until.clone())),
        Some(report.simulated.to_string()),
        finding.map(|it| brief(&it.summary)),
        finding.map(|it| brief(&it.next_step)),
    ]
    .into_iter()
    .map(|text| cell(text.unwrap_or_default()))
    .chain(speed_cells(device))
}

/// Each speed is followed by the card's rating and by the median of its peers.
fn speed_header() -> impl Iterator<Item = String> {
    let three = |name| ["", "rated_", "peers_"].map(|prefix| format!("{prefix}{name}"));
    Speeds::NAMES
        .into_iter()
        .flat_map(three)
        .chain(["heating_power_percent".into()])
}

fn speed_cells(device: Option<&Device>) -> impl Iterator<Item = String> {
    let speeds = device
        .and_then(|it| it.speeds.as_deref())
        .map(Speeds::all)
        .unwrap_or_default();
    let figures = speeds.into_iter().flat_map(|speed| match speed {
        Some(speed) => [Some(speed.measured), speed.rated, speed.peers],
        None => [None; 3],
    });
    let power = device
        .and_then(Device::heating_power_percent)
        .map(|percent| percent as f32);
    figures
        .chain([power])
        .map(|figure| figure.map(|it| it.to_string()).unwrap_or_default())
}

pub fn csv(report: &Report) -> std::io::Result<Vec<u8>> {
    let blame = Blame::of(report);
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(HEADER.map(String::from).into_iter().chain(speed_header()))?;
    for device in &report.devices {
        out.write_record(row(report, Some(device), blame.behind(device)))?;
    }
    for finding in blame.others() {
        out.write_record(row(report, None, Some(finding)))?;
    }
    out.into_inner().map_err(|error| error.into_error())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_cell_starts_a_formula() {
        let cells = ["=1+1", "\t@SUM(A1)", "a;-2", "x = 1"].map(|text| super::cell(text.into()));
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "a;'-2", "x = 1"]);
    }
}
